//! Consumer groups' settings.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::command::{DeleteGroup, PutGroup};
use liftmq_remoting::protocol::{code, names};
use serde_json::Value;

use super::dispatch::Serving;
use super::{Answer, State};
use crate::server::Refusal;

const MAX_GROUPS: usize = 100_000;
const ATTRIBUTES: [&str; 8] = [
    "priority.factor",
    "lite.bind.topic",
    "lite.sub.model",
    "lite.sub.client.quota",
    "lite.sub.client.max.event.cnt",
    "lite.sub.reset.offset.exclusive",
    "lite.sub.reset.offset.unsubscribe",
    "lite.sub.wildcard",
];

#[derive(Clone)]
pub(super) struct Group {
    pub may_consume: bool,
    pub may_broadcast: bool,
    pub orderly: bool,
    pub retry_queues: i32,
    pub max_retries: i32,
    /// As it was put. Only proxies read it.
    pub retry_policy: Option<Value>,
    pub attributes: BTreeMap<String, String>,
}

impl Group {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.get(name).map(String::as_str)
    }

    /// The topic whose lite topics it reads, if it is such a group.
    pub fn lite_parent(&self) -> Option<&str> {
        self.attribute("lite.bind.topic")
    }
}

const DEFAULT: Group = Group {
    may_consume: true,
    may_broadcast: true,
    orderly: false,
    retry_queues: 1,
    max_retries: 16,
    retry_policy: None,
    attributes: BTreeMap::new(),
};

fn no_group(name: &str) -> Refusal {
    Refusal::new(code::GROUP_NOT_EXIST, format!("subscription group [{name}] does not exist"))
}

/// `change` is `+` or `-`, and then the attribute's name.
fn change_attribute(attributes: &mut BTreeMap<String, String>, change: &str, value: &str) -> Answer {
    let problem = match change.split_at_checked(1) {
        Some((_, name)) if !ATTRIBUTES.contains(&name) => format!("unsupported key: {name}"),
        Some(("+", name)) => {
            attributes.insert(name.into(), value.into());
            return Ok(());
        }
        Some(("-", name)) if attributes.remove(name).is_some() => return Ok(()),
        Some(("-", name)) => format!("attempt to delete a nonexistent key: {name}"),
        _ => format!("wrong format key: {change}"),
    };
    Err(Refusal::system(problem))
}

impl State {
    /// A group's settings. Asking creates the group, where that is allowed.
    pub(super) fn group(&mut self, name: &str) -> Answer<Group> {
        if let Some(group) = self.groups.get(name) {
            return Ok(group.clone());
        }
        let is_built_in = name == names::TOOLS_GROUP || name.starts_with("CID_RMQ_SYS_");
        let may_create = self.shared.settings.auto_create_groups || is_built_in;
        if may_create && self.set_group(name, DEFAULT).is_ok() { Ok(DEFAULT) } else { Err(no_group(name)) }
    }

    pub(super) fn consuming_group(&mut self, name: &str) -> Answer<Group> {
        let group = self.group(name)?;
        if !group.may_consume {
            return Err(Refusal::new(
                code::NO_PERMISSION,
                format!("subscription group no permission, {name}"),
            ));
        }
        Ok(group)
    }

    /// One that exists keeps its settings.
    pub fn create_group(&mut self, name: &str) -> Answer {
        if self.groups.contains_key(name) { Ok(()) } else { self.set_group(name, DEFAULT) }
    }

    #[cfg(feature = "grpc")]
    pub fn make_fifo(&mut self, name: &str) {
        self.groups.get_mut(name).into_iter().for_each(|group| group.orderly = true);
    }

    fn set_group(&mut self, name: &str, group: Group) -> Answer {
        if !(1..=names::MAX_GROUP_LEN).contains(&name.len()) || names::illegal_character(name).is_some() {
            let limit = names::MAX_GROUP_LEN;
            let remark = format!("The specified group: {name}, is not 1 to {limit} of [%|a-zA-Z0-9_-]");
            return Err(Refusal::new(code::INVALID_PARAMETER, remark));
        }
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(name) {
            return Err(Refusal::system(format!("a broker of the mock has at most {MAX_GROUPS} groups")));
        }
        self.groups.insert(name.into(), group);
        Ok(())
    }

    pub(super) fn put_group(&mut self, PutGroup { config }: PutGroup, _: &Serving) -> Answer {
        let old = self.groups.get(&config.group_name);
        let mut attributes = old.map(|old| old.attributes.clone()).unwrap_or_default();
        for (change, value) in
            config.others.get("attributes").and_then(Value::as_object).into_iter().flatten()
        {
            change_attribute(&mut attributes, change, value.as_str().unwrap_or_default())?;
        }
        let group = Group {
            retry_policy: config.others.get("groupRetryPolicy").cloned(),
            attributes,
            may_consume: config.consume_enable.unwrap_or(DEFAULT.may_consume),
            may_broadcast: config.consume_broadcast_enable.unwrap_or(DEFAULT.may_broadcast),
            orderly: config.consume_message_orderly.unwrap_or(DEFAULT.orderly),
            retry_queues: config.retry_queue_nums.unwrap_or(DEFAULT.retry_queues),
            max_retries: config.retry_max_times.unwrap_or(DEFAULT.max_retries),
        };
        self.set_group(&config.group_name, group)
    }

    pub(super) fn delete_group(&mut self, request: DeleteGroup, _: &Serving) -> Answer {
        let was_lite = self.groups.remove(&request.group).is_some_and(|group| group.lite_parent().is_some());
        if request.clean_offsets || was_lite {
            self.offsets.delete_group(&request.group);
        } else {
            // 5.5.0 looks the group up afterwards, which creates it again with default settings.
            drop(self.group(&request.group));
        }
        Ok(())
    }
}
