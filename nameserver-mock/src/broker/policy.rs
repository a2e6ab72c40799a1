//! What operators set beside topics and groups: the broker's permission, bans, and request modes.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{MessageQueue, code, names};

use super::{Answer, State};
use crate::server::Refusal;

pub(super) struct Policy {
    pub permission: i32,
    /// Groups, each with a topic that it may not read.
    banned: BTreeSet<(String, String)>,
    modes: RequestModes,
}

impl Default for Policy {
    fn default() -> Self {
        Self { permission: perm::READ | perm::WRITE, banned: BTreeSet::new(), modes: RequestModes::default() }
    }
}

impl Policy {
    pub fn bans(&self, group: &str, topic: &str) -> bool {
        self.banned.contains(&(group.into(), topic.into()))
    }
}

impl State {
    /// `bit` is the permission that `doing` needs.
    pub(super) fn check_permission(&self, bit: i32, doing: &str) -> Answer {
        if self.policy.permission & bit != 0 {
            return Ok(());
        }
        let remark = format!("the broker[{}] {doing} message is forbidden", self.address.ip());
        Err(Refusal::new(code::NO_PERMISSION, remark))
    }

    pub(super) fn forbid_group(&mut self, request: ForbidGroup) -> Answer<Json<GroupAccess>> {
        let ForbidGroup { group, topic, readable } = request;
        let pair = (group.clone(), topic.clone());
        match readable {
            Some(true) => self.policy.banned.remove(&pair),
            Some(false) => self.policy.banned.insert(pair),
            None => false,
        };
        Ok(Json(GroupAccess { readable: !self.policy.bans(&group, &topic), group, topic }))
    }

    pub(super) fn set_request_mode(&mut self, SetRequestMode { setting }: SetRequestMode) -> Answer {
        if setting.topic.starts_with(names::RETRY_PREFIX) {
            return Err(Refusal::new(code::NO_PERMISSION, "retry topic is not allowed to set mode"));
        }
        self.topic(&setting.topic)?;
        self.group(&setting.consumer_group)?;
        let groups = self.policy.modes.message_request_mode_map.entry(setting.topic.clone()).or_default();
        groups.insert(setting.consumer_group.clone(), setting);
        Ok(())
    }

    pub(super) fn request_modes(&self) -> Json<RequestModes> {
        Json(self.policy.modes.clone())
    }

    /// A group that pops gets all of each broker's queues. The mock does not divide them for one that pulls.
    pub(super) fn query_assignment(&mut self, request: QueryAssignment) -> Answer<Json<Assignments>> {
        let AssignmentQuery { topic, consumer_group, .. } = request.query;
        let set =
            self.policy.modes.message_request_mode_map.get(&topic).and_then(|all| all.get(&consumer_group));
        if set.is_none_or(|set| set.mode != request_mode::POP) {
            return Err(Refusal::new(code::NOT_SUPPORTED, "the mock assigns queues only in POP mode"));
        }
        let brokers: BTreeSet<_> = self.name_servers.iter().flat_map(|server| server.hosts(&topic)).collect();
        let whole = brokers.into_iter().map(|broker_name| QueueAssignment {
            message_queue: MessageQueue { topic: topic.clone(), broker_name, queue_id: -1 },
            mode: request_mode::POP.into(),
        });
        Ok(Json(Assignments { message_queue_assignments: Some(whole.collect()) }))
    }
}
