//! The broker's settings and status, in the JSON that Apache's tools read.

use liftmq_remoting::protocol::Frame;
use liftmq_remoting::protocol::command::{HaStatus, Json};
use serde_json::{Map, Value, json};

use super::groups::Group;
use super::topics::TIMER_TOPIC;
use super::{Answer, Role, State, TopicConfig};
use crate::server::json_reply;

fn topic_json(name: &str, config: &TopicConfig) -> Value {
    json!({
        "topicName": name,
        "readQueueNums": config.read_queues,
        "writeQueueNums": config.write_queues,
        "perm": config.perm,
        "topicFilterType": config.filter_type,
        "topicSysFlag": config.sys_flag,
        "order": config.order,
        "attributes": config.attributes,
    })
}

fn group_json(name: &str, group: &Group) -> Value {
    json!({
        "groupName": name,
        "consumeEnable": group.may_consume,
        "consumeBroadcastEnable": group.may_broadcast,
        "consumeMessageOrderly": group.orderly,
        "consumeFromMinEnable": true,
        "retryQueueNums": group.retry_queues,
        "retryMaxTimes": group.max_retries,
        "brokerId": 0,
        "whichBrokerWhenConsumeSlowly": 1,
        "notifyConsumerIdsChangedEnable": true,
        "groupRetryPolicy": group.retry_policy.clone().unwrap_or_else(|| json!({ "type": "CUSTOMIZED" })),
        "attributes": group.attributes,
    })
}

/// Everything comes in one page, so the version, which clients compare between pages, is constant.
fn listing(name: &str, total: &str, table: Map<String, Value>) -> Frame {
    let data_version = json!({ "counter": 1, "stateVersion": 0, "timestamp": 0 });
    json_reply(&json!({ total: table.len(), name: table, "dataVersion": data_version }))
}

impl State {
    pub(super) fn describe_topics(&self) -> Frame {
        let table = self.topics.iter().map(|(name, config)| (name.clone(), topic_json(name, config)));
        listing("topicConfigTable", "totalTopicNum", table.collect())
    }

    pub(super) fn describe_groups(&self) -> Frame {
        let table = self.groups.iter().map(|(name, group)| (name.clone(), group_json(name, group)));
        listing("subscriptionGroupTable", "totalGroupNum", table.collect())
    }

    pub(super) fn describe_topic(&self, name: &str) -> Answer<Frame> {
        Ok(json_reply(&topic_json(name, self.topic(name)?)))
    }

    pub(super) fn describe_group(&mut self, name: &str) -> Answer<Frame> {
        Ok(json_reply(&group_json(name, &self.group(name)?)))
    }

    /// Only the figures that the mock has: it measures no rates and has no disk.
    pub(super) fn describe_runtime(&self) -> Frame {
        let log = self.store.log_range();
        json_reply(&json!({ "table": {
            "brokerActive": "true",
            "brokerVersionDesc": "V5_5_0",
            "commitLogMinOffset": log.start.to_string(),
            "commitLogMaxOffset": log.end.to_string(),
            "timerCongestNum": self.parked(TIMER_TOPIC).count().to_string(),
        }}))
    }

    /// A replica that runs is never behind.
    pub(super) fn ha_status(&self, role: Role) -> Json<HaStatus> {
        let master = role == Role::Master;
        Json(HaStatus { master, in_sync_slave_nums: (master && self.replica_is_up).into() })
    }
}
