//! Whether 5.x brokers tell a group's Java push consumers to pull a topic or to pop it.

use std::collections::BTreeSet;
use std::sync::Arc;

use liftmq_remoting::protocol::command::{GetRequestModes, RequestMode, SetRequestMode, request_mode};
use liftmq_remoting::protocol::names;

use super::fan_out::{Partial, ask_each};
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Result};

/// How a group's members are told to read a topic. It steers Java push consumers that leave rebalancing to
/// the brokers, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConsumeMode {
    /// Each queue has one owner.
    Pull,
    /// Members pop.
    Pop {
        /// With how many other members each shares its queues. With 0, all pop every queue.
        shared: u32,
    },
}

/// A group's mode for a topic on one broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModeInfo {
    /// The topic.
    pub topic: String,
    /// The broker's name.
    pub broker: String,
    /// The mode.
    pub mode: ConsumeMode,
    /// Whether it is the broker's default, rather than set for this group and topic.
    pub is_default: bool,
}

fn mode_of(name: &str, shared: i32) -> ConsumeMode {
    if name == request_mode::POP {
        ConsumeMode::Pop { shared: shared.max(0) as u32 }
    } else {
        ConsumeMode::Pull
    }
}

impl Admin {
    /// A group's mode on each broker, sorted: for `topic`, or else for every topic that it reads or has
    /// a mode for. Needs 5.x.
    pub async fn consume_modes(&self, group: &str, topic: Option<&str>) -> Result<Partial<Vec<ModeInfo>>> {
        let (session, group) = &self.for_group("read a group's mode", group)?;
        let (topic, brokers) = &self.hosts_or_all(session, topic).await?;
        let ask = |broker: Arc<Broker>| async move {
            session.require_modes(&broker).await?;
            let config = session.config(&broker.require_master()?).await?;
            let setting = |name: &str| config.get(name).map_or("", String::as_str);
            let default = mode_of(
                setting("defaultMessageRequestMode"),
                setting("defaultPopShareQueueNum").parse().unwrap_or(0),
            );
            let mut set = session.instance.remoting.call_master(&broker, &GetRequestModes {}).await?.0;
            set.message_request_mode_map.retain(|_, groups| groups.contains_key(group));
            let mut topics = BTreeSet::from_iter(topic.clone());
            if topics.is_empty() {
                topics
                    .extend(session.all_lags(&broker, group).await?.0.into_iter().map(|lag| lag.wire_topic));
                topics.extend(set.message_request_mode_map.keys().cloned());
                topics.retain(|topic| !topic.starts_with(names::RETRY_PREFIX));
            }
            let describe = |topic: &String| {
                let own = set.message_request_mode_map.get(topic).map(|groups| &groups[group]);
                let mode = own.map_or(default, |own| mode_of(&own.mode, own.pop_share_queue_num));
                let (topic, broker) = (session.unwrap(topic), broker.name.to_string());
                ModeInfo { topic, broker, mode, is_default: own.is_none() }
            };
            Ok(topics.iter().map(describe).collect())
        };
        Ok(ask_each(brokers, ask).await?.merged(|info: &ModeInfo| (info.topic.clone(), info.broker.clone())))
    }

    /// Sets a group's mode on every broker that has `topic`. Needs 5.x.
    pub async fn set_consume_mode(&self, group: &str, topic: &str, mode: ConsumeMode) -> Result<()> {
        let (session, consumer_group) = self.for_group("set a group's mode", group)?;
        let topic = self.0.settings.namespace.topic(topic)?;
        let (mode, shared) = match mode {
            ConsumeMode::Pull => (request_mode::PULL, 0),
            ConsumeMode::Pop { shared } => (request_mode::POP, shared.try_into().unwrap_or(i32::MAX)),
        };
        let setting = RequestMode { topic, consumer_group, mode: mode.into(), pop_share_queue_num: shared };
        let request = &SetRequestMode { setting };
        let brokers = session.hosts(&request.setting.topic).await?;
        ask_each(&brokers, |broker| async move { session.require_modes(&broker).await }).await?.complete()?;
        let set = |broker: Arc<Broker>| async move {
            session.instance.remoting.call_master(&broker, request).await
        };
        ask_each(&brokers, set).await?.complete().map(drop)
    }
}

impl Session {
    async fn require_modes(&self, broker: &Broker) -> Result<()> {
        match self.instance.remoting.is_v5(broker).await? {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Unsupported, "POP needs RocketMQ 5")),
        }
    }
}
