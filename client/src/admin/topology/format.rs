//! The form of a topology, and its entries as flat tables of settings, which are easy to compare.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::command::{TopicConfig, perm};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::admin::topics::MESSAGE_TYPE;
use crate::admin::{GroupInfo, GroupSettings, TopicSettings};
use crate::model::{Error, Result};

pub(super) const QUEUES: &str = "queues";
pub(super) const WRITE_QUEUES: &str = "write_queues";
const ATTRIBUTES: &str = "attributes";
/// By the bits for reading and writing.
const PERMISSIONS: [(&str, (bool, bool)); 4] =
    [("rw", (true, true)), ("r", (true, false)), ("w", (false, true)), ("none", (false, false))];

/// An entry's settings on one broker. Each attribute is one, named `attributes.NAME`.
pub(super) type Values = BTreeMap<String, Value>;

/// A cluster's topics and groups with their settings, to keep in a file of any format that serde supports.
///
/// ```toml
/// version = 1
///
/// [topics.orders]
/// queues = 8
/// on.broker-b.permission = "r"
///
/// [groups.billing]
/// max_retries = 5
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Topology {
    pub(super) version: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) topics: BTreeMap<String, TopicEntry>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) groups: BTreeMap<String, GroupEntry>,
}

impl Topology {
    /// The version of the form that this release reads and writes.
    pub const VERSION: u32 = 1;
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of a topic's settings")]
pub(super) struct TopicEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    queues: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    write_queues: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    permission: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    message_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    brokers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    on: BTreeMap<String, Self>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of a group's settings")]
pub(super) struct GroupEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    enabled: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    may_broadcast: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_retries: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_queues: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    orderly: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    brokers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    on: BTreeMap<String, Self>,
}

pub(super) trait Entry: Clone + Serialize + DeserializeOwned {
    /// The brokers that are to have it, if not all, and the settings in which some of them differ.
    fn placement(&mut self) -> (&mut Option<Vec<String>>, &mut BTreeMap<String, Self>);

    /// In the one spelling that brokers use.
    fn normalised(self) -> Result<Self> {
        Ok(self)
    }

    /// Its own settings, without its placement.
    fn values(&self) -> Values {
        let Ok(Value::Object(mut members)) = serde_json::to_value(self) else {
            unreachable!("it is plain data")
        };
        members.retain(|name, _| name != "brokers" && name != "on");
        let Some(Value::Object(attributes)) = members.remove(ATTRIBUTES) else {
            return Values::from_iter(members);
        };
        let attributes = attributes.into_iter().map(|(name, value)| (format!("{ATTRIBUTES}.{name}"), value));
        members.into_iter().chain(attributes).collect()
    }

    fn from_values(values: &Values) -> Self {
        let mut entry = Value::Object(Map::new());
        for (name, value) in values {
            match name.split_once('.') {
                Some((table, name)) => entry[table][name] = value.clone(),
                None => entry[name] = value.clone(),
            }
        }
        serde_json::from_value(entry).expect("the values came from such an entry")
    }
}

impl Entry for TopicEntry {
    fn placement(&mut self) -> (&mut Option<Vec<String>>, &mut BTreeMap<String, Self>) {
        (&mut self.brokers, &mut self.on)
    }

    fn normalised(self) -> Result<Self> {
        let permission = self.permission.map(|name| name.trim().to_lowercase());
        if let Some(name) =
            permission.as_ref().filter(|name| PERMISSIONS.iter().all(|(known, _)| known != name))
        {
            return Err(Error::invalid(format!("the permission {name:?} is none of rw, r, w and none")));
        }
        if self.attributes.contains_key(MESSAGE_TYPE) {
            return Err(Error::invalid(format!("write the attribute {MESSAGE_TYPE} as `type`")));
        }
        let message_type = self.message_type.map(|name| name.trim().to_uppercase());
        Ok(Self { permission, message_type, write_queues: self.write_queues.or(self.queues), ..self })
    }
}

impl Entry for GroupEntry {
    fn placement(&mut self) -> (&mut Option<Vec<String>>, &mut BTreeMap<String, Self>) {
        (&mut self.brokers, &mut self.on)
    }
}

impl TopicEntry {
    pub fn of(config: &TopicConfig) -> Self {
        let (mut attributes, bits) = (config.attributes.clone(), config.perm);
        let allowed = (bits & perm::READ != 0, bits & perm::WRITE != 0);
        Self {
            queues: Some(config.read_queue_nums.max(0) as u32),
            write_queues: Some(config.write_queue_nums.max(0) as u32),
            permission: PERMISSIONS.iter().find(|(_, bits)| *bits == allowed).map(|(name, _)| (*name).into()),
            message_type: attributes.remove(MESSAGE_TYPE),
            attributes,
            ..Self::default()
        }
    }

    pub fn settings(self) -> TopicSettings {
        let allowed = PERMISSIONS.iter().find(|(name, _)| Some(*name) == self.permission.as_deref());
        let mut settings = TopicSettings::new();
        (settings.readable, settings.writable) = allowed.map(|(_, allowed)| *allowed).unzip();
        (settings.read_queues, settings.write_queues) = (self.queues, self.write_queues);
        (settings.message_type, settings.attributes) = (self.message_type, self.attributes);
        settings
    }
}

impl GroupEntry {
    pub fn of(info: &GroupInfo) -> Self {
        Self {
            enabled: Some(info.enabled),
            may_broadcast: Some(info.may_broadcast),
            max_retries: Some(info.max_retries),
            retry_queues: Some(info.retry_queues),
            orderly: Some(info.orderly),
            ..Self::default()
        }
    }

    pub fn settings(self) -> GroupSettings {
        let Self { enabled, may_broadcast, max_retries, retry_queues, orderly, .. } = self;
        GroupSettings { enabled, may_broadcast, max_retries, retry_queues, orderly }
    }
}
