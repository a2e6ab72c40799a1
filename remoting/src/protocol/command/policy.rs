//! What operators decide beyond a topic's or a group's own settings.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Json;
use super::wire::{JsonBody, RawBody};
use crate::protocol::MessageQueue;

/// The name servers' table that has, by topic, a fixed list of queues such as `broker-a:4;broker-b:4`.
pub const ORDER_LISTS: &str = "ORDER_TOPIC_CONFIG";

/// How a broker wants a group to read a topic.
pub mod request_mode {
    pub const PULL: &str = "PULL";
    pub const POP: &str = "POP";
}

wire! {
    struct PutValue = 100 => (); {
        table: String = "namespace",
        key: String = "key",
        value: String = "value",
    }

    /// Fails with `QUERY_NOT_FOUND` if the name server has none.
    struct GetValue = 101 => ValueReply; {
        table: String = "namespace",
        key: String = "key",
    }

    struct ValueReply {
        value: String = "value",
    }

    struct DeleteValue = 102 => (); {
        table: String = "namespace",
        key: String = "key",
    }

    struct UpdateBrokerConfig = 25 => (); {
        /// A Java properties file.
        changes: Bytes = RawBody,
    }

    /// From 5.0. Without `readable`, it only asks.
    struct ForbidGroup = 353 => Json<GroupAccess>; {
        group: String = "group",
        topic: String = "topic",
        readable: Option<bool> = "readable",
    }

    /// From 5.0.
    struct QueryAssignment = 400 => Json<Assignments>; {
        query: AssignmentQuery = JsonBody,
    }

    /// From 5.0. It changes only the replies to [`QueryAssignment`].
    struct SetRequestMode = 401 => (); {
        setting: RequestMode = JsonBody,
    }

    /// From 5.0.
    struct GetRequestModes = 402 => Json<RequestModes>; {}
}

body! {
    struct GroupAccess {
        group: String,
        topic: String,
        readable: bool,
    }

    struct AssignmentQuery {
        topic: String,
        consumer_group: String,
        client_id: String,
        strategy_name: String,
        message_model: String,
    }

    struct Assignments {
        message_queue_assignments: Option<Vec<QueueAssignment>>,
    }

    struct QueueAssignment {
        /// The id -1 stands for every queue of the broker.
        message_queue: MessageQueue,
        mode: String,
    }

    struct RequestModes {
        /// By topic, then group.
        message_request_mode_map: BTreeMap<String, BTreeMap<String, RequestMode>>,
    }

    struct RequestMode {
        topic: String,
        consumer_group: String,
        mode: String,
        pop_share_queue_num: i32,
    }
}
