//! Group membership, subscriptions and queue locks.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Json;
use super::wire::JsonBody;
use crate::protocol::MessageQueue;

/// Values of a subscription's `expression_type`.
pub mod expression_type {
    pub const TAG: &str = "TAG";
    pub const SQL92: &str = "SQL92";
}

/// Values of a consumer's `message_model`.
pub mod message_model {
    pub const CLUSTERING: &str = "CLUSTERING";
    pub const BROADCASTING: &str = "BROADCASTING";
    pub const LITE: &str = "LITE_SELECTIVE";
}

/// Values of a consumer's `consume_type`.
pub mod consume_type {
    pub const PUSH: &str = "CONSUME_PASSIVELY";
    pub const PULL: &str = "CONSUME_ACTIVELY";
    pub const POP: &str = "CONSUME_POP";
}

wire! {
    struct Heartbeat = 34 => (); {
        broker_name: String = "bname",
        data: HeartbeatData = JsonBody,
    }

    struct Unregister = 35 => (); {
        client_id: String = "clientID",
        producer_group: String = "producerGroup",
        consumer_group: String = "consumerGroup",
        broker_name: String = "bname",
    }

    /// Fails with `SYSTEM_ERROR` if the group is empty.
    struct GetMembers = 38 => Json<MemberList>; {
        group: String = "consumerGroup",
        broker_name: String = "bname",
    }

    struct CheckSubscription = 46 => (); {
        broker_name: String = "bname",
        check: SubscriptionCheck = JsonBody,
    }

    /// Succeeds even when it grants nothing.
    struct LockQueues = 41 => Json<LockedQueues>; {
        broker_name: String = "bname",
        locks: QueueLocks = JsonBody,
    }

    struct UnlockQueues = 42 => (); {
        broker_name: String = "bname",
        locks: QueueLocks = JsonBody,
    }
}

body! {
    struct HeartbeatData {
        #[serde(rename = "clientID")]
        client_id: String,
        producer_data_set: Vec<ProducerData>,
        consumer_data_set: Vec<ConsumerData>,
    }

    struct ProducerData {
        group_name: String,
    }

    struct ConsumerData {
        group_name: String,
        consume_type: String,
        message_model: String,
        consume_from_where: String,
        unit_mode: bool,
        subscription_data_set: Vec<SubscriptionData>,
    }

    struct SubscriptionData {
        topic: String,
        sub_string: String,
        tags_set: Vec<String>,
        /// Java's hash of each tag, which is all that the broker compares.
        #[serde(deserialize_with = "numbers_quoted_or_not")]
        code_set: Vec<i32>,
        sub_version: i64,
        expression_type: String,
        class_filter_mode: bool,
    }

    struct MemberList {
        consumer_id_list: Vec<String>,
    }

    struct SubscriptionCheck {
        client_id: String,
        group: String,
        subscription_data: SubscriptionData,
    }

    struct QueueLocks {
        consumer_group: String,
        client_id: String,
        mq_set: Vec<MessageQueue>,
    }

    struct LockedQueues {
        #[serde(rename = "lockOKMQSet")]
        granted: Vec<MessageQueue>,
    }
}

/// Go writes tag hashes as strings.
fn numbers_quoted_or_not<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<i32>, D::Error> {
    let number = |value: Value| match value {
        Value::String(text) => text.parse().map_err(D::Error::custom),
        other => i32::deserialize(other).map_err(D::Error::custom),
    };
    Vec::deserialize(deserializer)?.into_iter().map(number).collect()
}
