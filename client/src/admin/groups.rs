//! Consumer groups and their settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use liftmq_remoting::protocol::command::{DeleteGroup, GetGroupConfigs, GroupConfig, PutGroup};

use super::fan_out::{Partial, ask_each};
use super::topics::MAX_QUEUES_PER_BROKER;
use super::{Admin, Session};
use crate::model::{Broker, Error, Result};

const DEFAULT_MAX_RETRIES: i32 = 16;

/// Changes to a group. What is not set keeps its value or, in a new group, takes the broker's default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupSettings {
    pub(super) enabled: Option<bool>,
    pub(super) may_broadcast: Option<bool>,
    pub(super) max_retries: Option<u32>,
    pub(super) retry_queues: Option<u32>,
    pub(super) orderly: Option<bool>,
}

impl GroupSettings {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the brokers give its members messages.
    pub fn enabled(self, enabled: bool) -> Self {
        Self { enabled: Some(enabled), ..self }
    }

    /// Whether its members may consume in broadcast mode.
    pub fn may_broadcast(self, allowed: bool) -> Self {
        Self { may_broadcast: Some(allowed), ..self }
    }

    /// Sets the retries before a dead letter, for members that bring no limit of their own.
    pub fn max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.max_retries > Some(i32::MAX as u32) {
            return Err(Error::invalid(format!("`max_retries` is at most {}", i32::MAX)));
        }
        if self.retry_queues > Some(MAX_QUEUES_PER_BROKER) {
            return Err(Error::invalid(format!("`retry_queues` is at most {MAX_QUEUES_PER_BROKER}")));
        }
        Ok(())
    }
}

/// A group's settings on one broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The broker's name.
    pub broker: String,
    /// Whether the broker gives its members messages.
    pub enabled: bool,
    /// Whether its members may consume in broadcast mode.
    pub may_broadcast: bool,
    /// The retries before a dead letter, for members that bring no limit of their own.
    pub max_retries: u32,
    /// The queues of its retry topic. With none, the broker discards failed messages.
    pub retry_queues: u32,
    /// Whether a 5.x proxy gives its members each queue's messages in order.
    pub orderly: bool,
}

impl GroupInfo {
    pub(super) fn new(broker: &Broker, config: &GroupConfig) -> Self {
        Self {
            broker: broker.name.to_string(),
            enabled: config.consume_enable.unwrap_or(true),
            may_broadcast: config.consume_broadcast_enable.unwrap_or(true),
            max_retries: config.retry_max_times.unwrap_or(DEFAULT_MAX_RETRIES).max(0) as u32,
            retry_queues: config.retry_queue_nums.unwrap_or(1).max(0) as u32,
            orderly: config.consume_message_orderly.unwrap_or(false),
        }
    }
}

impl Admin {
    /// The consumer groups of all brokers, sorted, RocketMQ's own included. Under a namespace, only its groups.
    pub async fn groups(&self) -> Result<Partial<Vec<String>>> {
        let session = self.0.lifecycle.running("list groups")?;
        let ask = |broker: Arc<Broker>| async move { session.group_configs(&broker).await };
        let answers = ask_each(&session.brokers().await?, ask).await?;
        Ok(answers.map(|tables| session.own_names(tables.into_iter().flat_map(BTreeMap::into_keys))))
    }

    /// A group's settings on each broker that has it; none if it does not exist.
    pub async fn describe_group(&self, group: &str) -> Result<Partial<Vec<GroupInfo>>> {
        let (session, group) = &self.for_group("describe a group", group)?;
        let describe = |broker: Arc<Broker>| async move {
            let configs = session.group_configs(&broker).await?;
            Ok(Vec::from_iter(configs.get(group).map(|config| GroupInfo::new(&broker, config))))
        };
        Ok(ask_each(&session.brokers().await?, describe).await?.merged(|info| info.broker.clone()))
    }

    /// Creates a consumer group with the broker's default settings, for clusters that do not
    /// create groups on first use. An existing group keeps its offsets and settings.
    pub async fn create_group(&self, group: &str) -> Result<()> {
        self.update_group(group, &GroupSettings::new()).await
    }

    /// Changes a group's settings on every broker, creating it where it is missing.
    pub async fn update_group(&self, group: &str, settings: &GroupSettings) -> Result<()> {
        let (session, group) = &self.for_group("set up a group", group)?;
        settings.check()?;
        let updated = async { session.put_group(group, settings, &session.brokers().await?).await };
        updated.await.map_err(|error| error.context(format_args!("cannot set up group {group}")))
    }

    /// Deletes a consumer group and its offsets. Its retry and dead-letter topics stay, as they may
    /// hold messages. The group need not exist. A broker before 4.9 keeps the offsets.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let (session, group) = self.for_group("delete a group", group)?;
        let request = DeleteGroup { group: group.clone(), remove_offsets: true, clean_offsets: true };
        session
            .tell_all(&request)
            .await
            .map_err(|error| error.context(format_args!("cannot delete group {group}")))
    }
}

impl Session {
    pub(super) async fn put_group(
        &self,
        group: &str,
        settings: &GroupSettings,
        on: &[Arc<Broker>],
    ) -> Result<()> {
        let put = |broker: Arc<Broker>| async move {
            let mut old = self.group_configs(&broker).await?.remove(group).unwrap_or_default();
            // The broker's reply has the attributes' values, but a request must list changes to them, so
            // they are left out.
            old.others.remove("attributes");
            let config = GroupConfig {
                group_name: group.into(),
                consume_enable: settings.enabled.or(old.consume_enable),
                consume_broadcast_enable: settings.may_broadcast.or(old.consume_broadcast_enable),
                consume_message_orderly: settings.orderly.or(old.consume_message_orderly),
                retry_queue_nums: settings.retry_queues.map(|queues| queues as i32).or(old.retry_queue_nums),
                retry_max_times: settings.max_retries.map(|retries| retries as i32).or(old.retry_max_times),
                others: old.others,
            };
            self.instance.remoting.call_master(&broker, &PutGroup { config }).await
        };
        ask_each(on, put).await?.complete().map(drop)
    }

    pub(super) async fn group_configs(&self, broker: &Broker) -> Result<BTreeMap<String, GroupConfig>> {
        Ok(self.instance.remoting.call_master(broker, &GetGroupConfigs {}).await?.0.subscription_group_table)
    }
}
