//! Closing a broker to new messages, and seeing what it still holds for its readers.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq_remoting::protocol::command::{GetTopicConfigs, TopicConfig, message_model, perm};
use liftmq_remoting::protocol::names;

use super::broker_config::{BrokerConfig, Config};
use super::fan_out::{Server, ask_each};
use super::offsets::{PARALLEL_QUEUES, QueueLag};
use super::system::is_system_group;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Result};

const PERMISSION: &str = "brokerPermission";

/// What a broker still holds for its readers, in every namespace.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DrainStatus {
    /// Whether it is closed to new messages.
    pub is_closed: bool,
    /// What each group has yet to read, by group and topic.
    pub unread: Vec<Unread>,
    /// The retries, delayed messages and timed messages that are not yet due.
    pub delayed: u64,
    /// The transactions that it has not yet checked off as ended, which by default it does every minute or less.
    pub transactions: u64,
    /// The dead letters that have not been replayed. They will never leave by themselves.
    pub dead_letters: u64,
    /// Where its commit log ends. While this grows, something still writes to it.
    pub log_end: u64,
}

/// A group's lag on one topic of a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unread {
    /// The group.
    pub group: String,
    /// The topic.
    pub topic: String,
    /// The lag.
    pub messages: u64,
    /// The group's live members. With none, the lag stays.
    pub members: usize,
}

fn permission(config: &Config) -> Result<i32> {
    let bits = config.get(PERMISSION).and_then(|bits| bits.parse().ok());
    bits.ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("it has no setting {PERMISSION}")))
}

impl BrokerConfig {
    /// Whether it is [closed](Admin::set_broker_writable) to new messages.
    pub fn is_closed(&self) -> bool {
        permission(&self.settings).is_ok_and(|bits| bits & perm::WRITE == 0)
    }
}

impl Admin {
    /// Closes a broker to new messages, or opens it again. Consumers go on reading it, and producers leave it
    /// when they next look up their routes. That moves their order keys.
    ///
    /// The broker and its replicas keep this in their settings, so it outlasts a restart or an election.
    pub async fn set_broker_writable(&self, broker: &str, writable: bool) -> Result<()> {
        let session = self.0.lifecycle.running("close or open a broker")?;
        let set = |server: Server| async move {
            let old = permission(&session.config(&server.address).await?)?;
            let new = if writable { old | perm::WRITE } else { old & !perm::WRITE };
            let change = server.change(PERMISSION, &old.to_string(), new.to_string());
            session.change_config(&server.address, change.as_slice()).await
        };
        let name = session.broker(broker).await?.name.to_string();
        ask_each(&session.servers(&[name]).await?, set).await?.complete().map(drop)
    }

    /// The applications' topics that no other broker takes messages for, sorted. Sends to them fail while
    /// this one is closed.
    pub async fn topics_only_on(&self, broker: &str) -> Result<Vec<String>> {
        let session = self.0.lifecycle.running("examine a broker")?;
        let (broker, system) = tokio::try_join!(session.broker(broker), session.system_topics())?;
        let own = &broker.name;
        let writable = |other: Arc<Broker>| async move {
            let is_open = !session.is_closed(&other).await?;
            let takes = |config: &TopicConfig| config.perm & perm::WRITE != 0 && config.write_queue_nums > 0;
            let mut topics = session.instance.remoting.call_master(&other, &GetTopicConfigs {}).await?.0;
            topics.topic_config_table.retain(|_, config| takes(config) && (is_open || other.name == *own));
            Ok((other.name == *own, topics.topic_config_table.into_keys()))
        };
        // A broker that does not answer takes no messages either.
        let mut answers = ask_each(&session.brokers().await?, writable).await?;
        answers.missing.retain(|missing| missing.broker == *own);
        let (here, others): (Vec<_>, Vec<_>) =
            answers.complete()?.into_iter().partition(|(is_own, _)| *is_own);
        let elsewhere = BTreeSet::from_iter(others.into_iter().flat_map(|(_, topics)| topics));
        let here = here.into_iter().flat_map(|(_, topics)| topics);
        Ok(here.filter(|topic| !system.contains(topic) && !elsewhere.contains(topic)).collect())
    }

    /// What would be lost if a broker were taken away now, by what is known of groups' offsets. It leaves out
    /// topics that no group reads, and broadcast groups, whose members keep their own offsets.
    pub async fn drain_status(&self, broker: &str) -> Result<DrainStatus> {
        let session = self.0.lifecycle.running("examine a broker")?;
        let broker = &session.broker(broker).await?;
        let master = broker.require_master()?;
        // Messages move from the first of these to the last, so in this order none is missed.
        let checked = session.lags(broker, names::TRANSACTION_CHECK_GROUP, names::HALF_TOPIC).await?;
        let (status, levels) = tokio::try_join!(session.status(&master), session.delayed(broker))?;
        let groups = session.group_configs(broker).await?.into_keys().filter(|group| !is_system_group(group));
        let unread = stream::iter(groups).map(|group| session.unread(broker, group));
        let unread = unread.buffered(PARALLEL_QUEUES).try_concat().await?;

        let topics =
            session.instance.remoting.call_master(broker, &GetTopicConfigs {}).await?.0.topic_config_table;
        let dead = topics.into_keys().filter(|topic| topic.starts_with(names::DEAD_LETTER_PREFIX));
        let dead = stream::iter(dead).map(|topic| async move { session.dead_letters(broker, &topic).await });
        let dead = dead.buffered(PARALLEL_QUEUES).try_concat().await?;
        let figure = |name: &str| status.get(name).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
        let timed = figure("timerCongestNum") + figure("timerOffsetBehind");
        Ok(DrainStatus {
            is_closed: session.is_closed(broker).await?,
            unread,
            delayed: timed + levels.values().map(|waiting| waiting.end - waiting.start).sum::<u64>(),
            transactions: session.without_expired(broker, checked).await?.iter().map(QueueLag::lag).sum(),
            dead_letters: dead.iter().map(|letters| letters.unreplayed()).sum(),
            log_end: figure("commitLogMaxOffset"),
        })
    }
}

impl Session {
    pub(super) async fn is_closed(&self, broker: &Broker) -> Result<bool> {
        Ok(permission(&self.config(&broker.require_master()?).await?)? & perm::WRITE == 0)
    }

    async fn unread(&self, broker: &Arc<Broker>, group: String) -> Result<Vec<Unread>> {
        let (lags, view) = self.all_lags(broker, &group).await?;
        if view.message_model == message_model::BROADCASTING {
            return Ok(Vec::new());
        }
        let mut lags = self.without_expired(broker, lags).await?;
        lags.sort_by(|one, other| one.wire_topic.cmp(&other.wire_topic));
        let topics = lags.chunk_by(|one, next| one.wire_topic == next.wire_topic).map(|lags| Unread {
            group: self.unwrap(&group),
            topic: lags[0].queue.topic().into(),
            messages: lags.iter().map(QueueLag::lag).sum(),
            members: view.connection_set.len(),
        });
        Ok(topics.filter(|unread| unread.messages > 0).collect())
    }
}
