//! Topics and their settings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::command::{
    DeleteRoute, DeleteTopic, GetTopicConfig, GetTopicConfigs, GetTopicGroups, ListClusterTopics, ListTopics,
    PutTopic, QueueData, TopicConfig, perm,
};
use liftmq_remoting::protocol::names::AUTO_CREATE_TOPIC;

use super::fan_out::{Partial, ask_each};
use super::order_list::Resized;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Refusal, Result, unless};

pub(super) const MAX_QUEUES_PER_BROKER: u32 = 1024;
const DEFAULT_QUEUES: i32 = 8;
const ROUTE_POLL: Duration = Duration::from_millis(20);
pub(super) const MESSAGE_TYPE: &str = "message.type";

/// Changes to a topic. What is not set keeps its value or, in a new topic, takes its default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TopicSettings {
    pub(super) read_queues: Option<u32>,
    pub(super) write_queues: Option<u32>,
    pub(super) readable: Option<bool>,
    pub(super) writable: Option<bool>,
    pub(super) message_type: Option<String>,
    /// 5.x's other attributes.
    pub(super) attributes: BTreeMap<String, String>,
    brokers: Vec<String>,
}

impl TopicSettings {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the queues on each broker, 1 to 1,024. Default: 8. With fewer than before, the messages in
    /// the others can no longer be read.
    pub fn queues(self, queues: u32) -> Self {
        Self { read_queues: Some(queues), write_queues: Some(queues), ..self }
    }

    /// Sets only how many queues take new messages, so that the others can drain.
    pub fn write_queues(self, queues: u32) -> Self {
        Self { write_queues: Some(queues), ..self }
    }

    /// Whether consumers may read it. Default: true.
    pub fn readable(self, readable: bool) -> Self {
        Self { readable: Some(readable), ..self }
    }

    /// Whether producers may send to it. Default: true.
    pub fn writable(self, writable: bool) -> Self {
        Self { writable: Some(writable), ..self }
    }

    /// Sets the type that a 5.x proxy enforces: `NORMAL`, `FIFO`, `DELAY`, `TRANSACTION`, from 5.4 `PRIORITY`, or
    /// from 5.5 `LITE`.
    pub fn message_type(self, message_type: impl Into<String>) -> Self {
        Self { message_type: Some(message_type.into()), ..self }
    }

    /// Applies the changes on this broker, and any others named. Default: all when creating, and
    /// those that have the topic when updating.
    pub fn on_broker(mut self, broker: impl Into<String>) -> Self {
        self.brokers.push(broker.into());
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let mut counts = self.read_queues.into_iter().chain(self.write_queues);
        if let Some(queues) = counts.find(|queues| !(1..=MAX_QUEUES_PER_BROKER).contains(queues)) {
            let text =
                format!("a topic has 1 to {MAX_QUEUES_PER_BROKER} queues on each broker, not {queues}");
            return Err(Error::invalid(text));
        }
        // Attributes travel as one list, so text with other characters could add more of them.
        let is_plain = |text: &str| {
            !text.is_empty()
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if let Some((name, value)) =
            self.attributes.iter().find(|(name, value)| !is_plain(name) || !is_plain(value))
        {
            let text =
                format!("the attribute {name:?} = {value:?} needs letters, digits and . _ - on both sides");
            return Err(Error::invalid(text));
        }
        match &self.message_type {
            Some(name) if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphabetic()) => Err(
                Error::invalid(format!("the message type {name:?} is not a word, such as NORMAL or FIFO")),
            ),
            _ => Ok(()),
        }
    }

    pub(super) fn request(&self, topic: &str, old: Option<TopicConfig>) -> Result<PutTopic> {
        let old = old.unwrap_or(TopicConfig {
            read_queue_nums: DEFAULT_QUEUES,
            write_queue_nums: DEFAULT_QUEUES,
            perm: perm::READ | perm::WRITE,
            ..TopicConfig::default()
        });
        let bit =
            |bit: i32, wanted: Option<bool>| wanted.map_or(old.perm & bit, |on| if on { bit } else { 0 });
        let other_bits = old.perm & !(perm::READ | perm::WRITE);
        let type_change =
            self.message_type.iter().map(|name| format!("+{MESSAGE_TYPE}={}", name.to_uppercase()));
        let others = self.attributes.iter().map(|(name, value)| format!("+{name}={value}"));
        let request = PutTopic {
            topic: topic.into(),
            default_topic: AUTO_CREATE_TOPIC.into(),
            read_queues: self.read_queues.map_or(old.read_queue_nums, |queues| queues as i32),
            write_queues: self.write_queues.map_or(old.write_queue_nums, |queues| queues as i32),
            perm: other_bits | bit(perm::READ, self.readable) | bit(perm::WRITE, self.writable),
            filter_type: if old.topic_filter_type.is_empty() {
                "SINGLE_TAG".into()
            } else {
                old.topic_filter_type
            },
            sys_flag: Some(old.topic_sys_flag),
            order: old.order,
            attributes: Vec::from_iter(type_change.chain(others)).join(","),
        };
        if self.write_queues.is_some() && request.write_queues > request.read_queues {
            return Err(Error::invalid(format!(
                "{} queues would be written and only {} read, which strands messages",
                request.write_queues, request.read_queues
            )));
        }
        Ok(request)
    }
}

/// A topic's settings on one broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicInfo {
    /// The broker's name.
    pub broker: String,
    /// The broker's cluster.
    pub cluster: String,
    /// How many queues consumers read.
    pub read_queues: u32,
    /// How many queues producers send to.
    pub write_queues: u32,
    /// Whether consumers may read it.
    pub readable: bool,
    /// Whether producers may send to it.
    pub writable: bool,
    /// On 5.x, such as `FIFO`.
    pub message_type: Option<String>,
}

impl Admin {
    /// The topics that the name servers list, sorted, RocketMQ's own included. Under a namespace, only its topics.
    pub async fn topics(&self) -> Result<Vec<String>> {
        let session = self.0.lifecycle.running("list topics")?;
        let (name_servers, cluster) = (&session.instance.name_servers, self.0.settings.cluster.clone());
        let answers = if cluster.is_empty() {
            name_servers.ask(&ListTopics {}).await?
        } else {
            // A name server gives a cluster that it does not know an empty list.
            session.brokers().await?;
            name_servers.ask(&ListClusterTopics { cluster }).await?
        };
        Ok(session.own_names(answers.into_iter().flat_map(|list| list.0.topic_list)))
    }

    /// A topic's settings on each broker that has it. [`queue_ranges`](Self::queue_ranges) has its contents.
    pub async fn describe_topic(&self, topic: &str) -> Result<Partial<Vec<TopicInfo>>> {
        let (session, topic) = &self.for_topic("describe a topic", topic)?;
        let describe = |broker: Arc<Broker>| async move {
            Ok(Vec::from_iter(session.topic_config(&broker, topic).await?.map(|mut config| TopicInfo {
                broker: broker.name.to_string(),
                cluster: broker.cluster().to_string(),
                read_queues: config.read_queue_nums.max(0) as u32,
                write_queues: config.write_queue_nums.max(0) as u32,
                readable: config.perm & perm::READ != 0,
                writable: config.perm & perm::WRITE != 0,
                message_type: config.attributes.remove(MESSAGE_TYPE),
            })))
        };
        Ok(ask_each(&session.hosts(topic).await?, describe).await?.merged(|info| info.broker.clone()))
    }

    /// The groups that have offsets on a topic or subscribe to it, sorted.
    pub async fn topic_groups(&self, topic: &str) -> Result<Partial<Vec<String>>> {
        let (session, topic) = self.for_topic("list a topic's groups", topic)?;
        let request = &GetTopicGroups { topic };
        let ask = |broker: Arc<Broker>| async move {
            session.instance.remoting.call_master(&broker, request).await
        };
        let answers = ask_each(&session.hosts(&request.topic).await?, ask).await?;
        Ok(answers.map(|lists| session.own_names(lists.into_iter().flat_map(|list| list.0.group_list))))
    }

    /// Creates a topic with `queues` queues, 1 to 1,024, on each broker, and waits until the name
    /// servers list them. An existing topic gets that many queues.
    pub async fn create_topic(&self, topic: &str, queues: u32) -> Result<()> {
        self.create_topic_with(topic, &TopicSettings::new().queues(queues)).await
    }

    /// Like [`create_topic`](Self::create_topic), with any settings.
    pub async fn create_topic_with(&self, topic: &str, settings: &TopicSettings) -> Result<()> {
        let (session, topic) = self.for_topic("create a topic", topic)?;
        settings.check()?;
        let created = async { session.put_topic(&topic, settings, session.brokers().await?).await };
        created.await.map_err(|error| error.context(format_args!("cannot create topic {topic}")))
    }

    /// Changes a topic that exists, and waits until the name servers show the change.
    pub async fn update_topic(&self, topic: &str, settings: &TopicSettings) -> Result<()> {
        let (session, topic) = self.for_topic("update a topic", topic)?;
        settings.check()?;
        let updated = async { session.put_topic(&topic, settings, session.hosts(&topic).await?).await };
        updated.await.map_err(|error| error.context(format_args!("cannot update topic {topic}")))
    }

    /// Deletes a topic, and so its messages, from every broker and name server. It need not exist.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        let (session, topic) = self.for_topic("delete a topic", topic)?;
        let deleted = async {
            session.tell_all(&DeleteTopic { topic: topic.clone() }).await?;
            let request = DeleteRoute { topic: topic.clone(), cluster: self.0.settings.cluster.clone() };
            session.tell(&session.instance.name_servers.addresses().await?, &request).await?;
            session.delete_order_list(&topic).await
        };
        deleted.await.map_err(|error| error.context(format_args!("cannot delete topic {topic}")))
    }
}

impl Session {
    async fn topic_config(&self, broker: &Broker, topic: &str) -> Result<Option<TopicConfig>> {
        let remoting = &self.instance.remoting;
        if remoting.is_v5(broker).await? {
            let one = remoting.call_master(broker, &GetTopicConfig { topic: topic.into() }).await;
            match unless(Refusal::NoTopic, one) {
                // Early 5.x has no code of its own for a missing topic.
                Err(error) if error.code().is_some() && !error.is_denial() => {}
                config => return Ok(config?.map(|config| config.0)),
            }
        }
        Ok(remoting.call_master(broker, &GetTopicConfigs {}).await?.0.topic_config_table.remove(topic))
    }

    pub(super) async fn require_type(&self, broker: &Broker, name: &str) -> Result<()> {
        let lacking = |text| Err(Error::new(ErrorKind::Unsupported, text));
        match (name, self.version(broker).await?) {
            (_, (..5, _)) => lacking("a message type needs RocketMQ 5"),
            ("PRIORITY", (5, ..4)) => lacking("the type PRIORITY needs RocketMQ 5.4"),
            ("LITE", _) => self.require_lite_topics(broker).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn require_lite_topics(&self, broker: &Broker) -> Result<()> {
        let has_them =
            self.version(broker).await? >= (5, 5) && self.instance.remoting.has_lite_topics(broker).await?;
        if has_them { Ok(()) } else { Err(Error::no_lite_topics(broker)) }
    }

    pub(super) async fn put_topic(
        &self,
        topic: &str,
        settings: &TopicSettings,
        mut brokers: Vec<Arc<Broker>>,
    ) -> Result<()> {
        if !settings.brokers.is_empty() {
            brokers.retain(|broker| settings.brokers.iter().any(|name| broker.name == *name));
        }
        if let Some(name) =
            settings.brokers.iter().find(|name| brokers.iter().all(|broker| broker.name != **name))
        {
            return Err(Error::new(
                ErrorKind::NoRoute,
                format!("the name servers list no broker {name:?} for it"),
            ));
        }
        let put = |broker: Arc<Broker>| async move {
            if let Some(name) = &settings.message_type {
                self.require_type(&broker, &name.to_uppercase()).await?;
            }
            let old = self.topic_config(&broker, topic).await?;
            let (is_new, request) = (old.is_none(), settings.request(topic, old)?);
            self.instance.remoting.call_master(&broker, &request).await?;
            Ok((broker, request, is_new))
        };
        let stored = ask_each(&brokers, put).await?;
        // Also where another broker failed, or keys would go to queues that these no longer have.
        let resized = stored.value.iter().filter(|(.., is_new)| *is_new || settings.write_queues.is_some());
        let resized = resized.map(|(broker, request, is_new)| Resized {
            broker: &broker.name,
            queues: request.write_queues,
            is_new: *is_new,
        });
        let listed = self.update_order_list(topic, &Vec::from_iter(resized)).await;
        let stored = stored.complete()?;
        listed?;

        let deadline = self.instance.remoting.request_deadline();
        loop {
            let route = self.instance.routes.fresh(topic).await;
            let listed = route.as_ref().map_or(&[][..], |route| &route.raw.queue_datas);
            if stored
                .iter()
                .all(|(broker, request, _)| listed.iter().any(|data| shows(data, broker, request)))
            {
                return Ok(());
            }
            if tokio::time::Instant::now() >= deadline {
                let text = "the brokers have it, but the name servers do not list it yet";
                return Err(Error::new(ErrorKind::Timeout, text));
            }
            tokio::time::sleep(ROUTE_POLL).await;
        }
    }
}

/// A broker that is itself read-only takes that permission off its topics' routes.
fn shows(data: &QueueData, broker: &Broker, request: &PutTopic) -> bool {
    data.broker_name == broker.name
        && (data.read_queue_nums, data.write_queue_nums) == (request.read_queues, request.write_queues)
        && data.perm & !request.perm == 0
}
