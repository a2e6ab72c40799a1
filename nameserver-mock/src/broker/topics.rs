//! Topics' settings, and how topics come to exist.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::command::{DeleteTopic, PutTopic, QueueData, SendMessage, perm};
pub(super) use liftmq_remoting::protocol::names::{HALF_TOPIC, SCHEDULE_TOPIC};
use liftmq_remoting::protocol::{code, names};

use super::dispatch::Serving;
use super::{Answer, State};
use crate::server::Refusal;

const MAX_TOPICS: usize = 100_000;
const MAX_QUEUES: i32 = 4096;
const MAX_RETRY_TOPIC_LEN: usize = 255;
const TEMPLATE_QUEUES: i32 = 8;
const MESSAGE_TYPES: [&str; 8] =
    ["UNSPECIFIED", "NORMAL", "FIFO", "DELAY", "TRANSACTION", "PRIORITY", "LITE", "MIXED"];

pub(super) const TIMER_TOPIC: &str = "rmq_sys_wheel_timer";
pub(super) const ABANDONED_TOPIC: &str = "TRANS_CHECK_MAX_TIME_TOPIC";

#[derive(Clone, Debug)]
pub(crate) struct TopicConfig {
    pub read_queues: i32,
    pub write_queues: i32,
    pub perm: i32,
    pub sys_flag: i32,
    pub order: bool,
    pub filter_type: String,
    pub attributes: BTreeMap<String, String>,
}

impl TopicConfig {
    /// Readable and writable.
    pub fn open(queues: i32) -> Self {
        Self {
            read_queues: queues,
            write_queues: queues,
            perm: perm::READ | perm::WRITE,
            sys_flag: 0,
            order: false,
            filter_type: "SINGLE_TAG".into(),
            attributes: BTreeMap::new(),
        }
    }

    pub fn message_type(&self) -> &str {
        self.attributes.get("message.type").map_or("NORMAL", String::as_str)
    }

    pub fn is_compacted(&self) -> bool {
        self.attributes.get("cleanup.policy").is_some_and(|policy| policy == "COMPACTION")
    }

    pub fn packs_batches(&self) -> bool {
        self.attributes.get("queue.type").is_some_and(|kind| kind == "BatchCQ")
    }
}

/// Topics that only the broker writes to.
pub(super) fn is_internal(topic: &str) -> bool {
    matches!(topic, SCHEDULE_TOPIC | HALF_TOPIC | TIMER_TOPIC)
}

pub(crate) fn is_system(topic: &str) -> bool {
    is_internal(topic)
        || topic.starts_with("rmq_sys_")
        || [names::AUTO_CREATE_TOPIC, names::TRACE_TOPIC].contains(&topic)
}

/// Topics of the application's own, not of a group or of the broker.
pub(super) fn is_ordinary(topic: &str, cluster: &str) -> bool {
    !(is_system(topic)
        || topic == ABANDONED_TOPIC
        || topic.starts_with(names::RETRY_PREFIX)
        || topic.starts_with(names::DEAD_LETTER_PREFIX)
        || matches!(topic.strip_prefix(cluster), Some("" | names::REPLY_SUFFIX)))
}

pub(crate) fn check_name(topic: &str) -> Answer {
    let is_groups = topic.starts_with(names::RETRY_PREFIX) || topic.starts_with(names::DEAD_LETTER_PREFIX);
    let limit = if is_groups { MAX_RETRY_TOPIC_LEN } else { names::MAX_TOPIC_LEN };
    let problem = if topic.trim().is_empty() {
        "The specified topic is blank.".to_owned()
    } else if names::illegal_character(topic).is_some() {
        format!("The specified topic: {topic}, contains illegal characters, allowing only ^[%|a-zA-Z0-9_-]+$")
    } else if topic.len() > limit {
        format!("The specified topic: {topic}, is longer than topic max length: {limit}")
    } else {
        return Ok(());
    };
    Err(invalid(problem))
}

fn invalid(remark: String) -> Refusal {
    Refusal::new(code::INVALID_PARAMETER, remark)
}

fn check_not_system(topic: &str) -> Answer {
    if is_system(topic) {
        Err(invalid(format!("The topic[{topic}] is conflict with system topic.")))
    } else {
        Ok(())
    }
}

fn unknown_message_type() -> Refusal {
    Refusal::system(format!("value is not in set: {MESSAGE_TYPES:?}"))
}

fn no_topic(topic: &str) -> Refusal {
    Refusal::new(code::TOPIC_NOT_EXIST, format!("topic[{topic}] not exist, apply first please!"))
}

impl State {
    pub(super) fn create_system_topics(&mut self) {
        let settings = &self.shared.settings;
        if settings.auto_create_topics {
            let perm = perm::READ | perm::WRITE | perm::INHERIT;
            self.topics.insert(
                names::AUTO_CREATE_TOPIC.into(),
                TopicConfig { perm, ..TopicConfig::open(TEMPLATE_QUEUES) },
            );
        }
        let cluster = settings.cluster_of(&self.name);
        let reply_topic = format!("{cluster}{}", names::REPLY_SUFFIX);
        // Apache's tools find a cluster's brokers through the topic that has its name.
        for topic in [names::TRACE_TOPIC, &reply_topic, cluster, HALF_TOPIC] {
            self.topics.insert(topic.into(), TopicConfig::open(1));
        }
        let levels = settings.delay_levels.len().min(MAX_QUEUES as usize) as i32;
        self.topics.insert(SCHEDULE_TOPIC.into(), TopicConfig::open(levels));
    }

    pub fn set_topic(&mut self, topic: &str, config: TopicConfig) -> Answer {
        check_name(topic)?;
        if ![config.read_queues, config.write_queues].iter().all(|count| (0..=MAX_QUEUES).contains(count)) {
            return Err(invalid(format!(
                "a topic of the mock has from 0 to {MAX_QUEUES} queues on a broker"
            )));
        }
        if self.topics.len() >= MAX_TOPICS && !self.topics.contains_key(topic) {
            return Err(Refusal::system(format!("a broker of the mock has at most {MAX_TOPICS} topics")));
        }
        self.topics.insert(topic.into(), config);
        self.register_topic(topic);
        Ok(())
    }

    pub fn set_message_type(&mut self, topic: &str, message_type: &str) -> Answer {
        if !MESSAGE_TYPES.contains(&message_type) {
            return Err(unknown_message_type());
        }
        let config = self.topics.get_mut(topic).ok_or_else(|| no_topic(topic))?;
        config.attributes.insert("message.type".into(), message_type.into());
        Ok(())
    }

    pub(super) fn register_topic(&self, topic: &str) {
        let Some(config) = self.topics.get(topic) else { return };
        let queues = QueueData {
            broker_name: self.name.to_string(),
            read_queue_nums: config.read_queues,
            write_queue_nums: config.write_queues,
            perm: config.perm & (self.policy.permission | perm::INHERIT),
            topic_sys_flag: config.sys_flag,
        };
        self.name_servers.iter().for_each(|name_server| name_server.register_topic(topic, queues.clone()));
    }

    pub(super) fn topic(&self, topic: &str) -> Answer<&TopicConfig> {
        self.topics.get(topic).ok_or_else(|| no_topic(topic))
    }

    /// For retry and dead-letter topics, which exist as soon as they are needed.
    pub(super) fn ensure_topic(&mut self, topic: &str, queues: i32) -> Answer {
        if self.topics.contains_key(topic) {
            Ok(())
        } else {
            self.set_topic(topic, TopicConfig::open(queues))
        }
    }

    /// The topic of a send, created from the template that the send names if that is allowed.
    pub(super) fn topic_for_send(&mut self, send: &SendMessage) -> Answer<&TopicConfig> {
        if !self.topics.contains_key(&send.topic) {
            let template =
                self.topics.get(&send.default_topic).filter(|config| config.perm & perm::INHERIT != 0);
            if let Some(template) = template {
                let queues = send.default_queue_count.clamp(0, template.write_queues);
                let perm = template.perm & !perm::INHERIT;
                self.set_topic(&send.topic, TopicConfig { perm, ..TopicConfig::open(queues) })?;
            } else if send.topic.starts_with(names::RETRY_PREFIX) {
                self.ensure_topic(&send.topic, 1)?;
            }
        }
        self.topic(&send.topic)
    }

    pub(super) fn put_topic(&mut self, request: PutTopic, _: &Serving) -> Answer {
        check_not_system(&request.topic)?;
        let mut attributes =
            self.topics.get(&request.topic).map(|old| old.attributes.clone()).unwrap_or_default();
        for change in request.attributes.split(',').filter(|change| !change.is_empty()) {
            match (change.split_at_checked(1), change.split_once('=')) {
                (_, Some(("+message.type", kind))) if !MESSAGE_TYPES.contains(&kind) => {
                    return Err(unknown_message_type());
                }
                (Some(("+", _)), Some((key, value))) => attributes.insert(key[1..].into(), value.into()),
                (Some(("-", key)), None) => attributes.remove(key),
                _ => return Err(Refusal::system(format!("kv string format wrong: {change}"))),
            };
        }
        let PutTopic { read_queues, write_queues, perm, order, filter_type, .. } = request;
        let sys_flag = request.sys_flag.unwrap_or(0);
        self.set_topic(
            &request.topic,
            TopicConfig { read_queues, write_queues, perm, sys_flag, order, filter_type, attributes },
        )
    }

    /// As with Apache, the route stays until it is deleted on each name server.
    pub(super) fn delete_topic(&mut self, DeleteTopic { topic }: DeleteTopic, _: &Serving) -> Answer {
        self.delete_topic_named(&topic)
    }

    pub fn delete_topic_named(&mut self, topic: &str) -> Answer {
        if topic.trim().is_empty() {
            return check_name(topic);
        }
        check_not_system(topic)?;
        self.remove_topic(topic);
        Ok(())
    }
}
