//! Lite topics, from 5.5: named, ordered sub-queues of a topic whose type is `LITE`.

use bytes::Bytes;

use super::wire::{JsonBody, RawBody};

/// Values of a change's `action`.
pub mod lite_action {
    pub const ADD: &str = "PARTIAL_ADD";
    pub const REMOVE: &str = "PARTIAL_REMOVE";
    /// Replaces the client's whole set. It takes no lite topic from another client, as `ADD` can.
    pub const REPLACE: &str = "COMPLETE_ADD";
    pub const REMOVE_ALL: &str = "COMPLETE_REMOVE";
}

wire! {
    /// A broker keeps only the lite topics that it has, or that hash to it, so every broker must be told.
    struct SyncLiteTopics = 200_071 => (); {
        broker_name: String = "bname",
        changes: LiteChanges = JsonBody,
    }

    /// Pops from all of a client's lite topics. Finding nothing is a failure: `POLLING_TIMEOUT`.
    struct PopLite = 200_070 => PopLiteReply; {
        client_id: String = "clientId",
        group: String = "consumerGroup",
        topic: String = "topic",
        max_messages: i32 = "maxMsgNum",
        invisible_time: i64 = "invisibleTime",
        poll_time: i64 = "pollTime",
        /// Compared with the broker's clock; 0 makes the broker use its own time.
        born_time: i64 = "bornTime",
        attempt_id: String = "attemptId",
        broker_name: String = "bname",
    }

    /// [`lite_leases`](crate::protocol::pop::lite_leases) reads it.
    struct PopLiteReply {
        pop_time: i64 = "popTime",
        invisible_time: i64 = "invisibleTime",
        revive_queue: i32 = "reviveQid",
        order_counts: String = "orderCountInfo",
        records: Bytes = RawBody,
    }

    /// A broker queues only so many lite topics for a client, and looks for the others' messages 10 to 20 s
    /// later. This has it look now.
    struct FindLiteBacklog = 200_079 => (); {
        group: String = "group",
        /// Empty for each client of the group.
        client_id: String = "clientId",
    }

    /// From a broker, oneway: another client of an exclusive group has taken the lite topic.
    struct LiteTopicTaken = 200_073 => (); {
        lite_topic: String = "liteTopic",
        group: String = "consumerGroup",
        client_id: String = "clientId",
    }
}

body! {
    struct LiteChanges {
        subscription_set: Vec<LiteChange>,
    }

    struct LiteChange {
        action: String,
        client_id: String,
        group: String,
        topic: String,
        lite_topic_set: Vec<String>,
        /// Moves the group's offset in each lite topic that is added.
        offset_option: Option<serde_json::Value>,
    }
}
