//! Consuming without owning a queue, on 5.x.

use bytes::Bytes;

use super::wire::{JsonBody, RawBody};

wire! {
    /// Finding nothing is a failure: `POLLING_TIMEOUT` or `PULL_NOT_FOUND`.
    struct Pop = 200_050 => PopReply; {
        group: String = "consumerGroup",
        topic: String = "topic",
        /// -1 for every queue of the broker.
        queue_id: i32 = "queueId",
        max_messages: i32 = "maxMsgNums",
        invisible_time: i64 = "invisibleTime",
        poll_time: i64 = "pollTime",
        /// Compared with the broker's clock; 0 makes the broker use its own time.
        born_time: i64 = "bornTime",
        /// Where a new group starts: 0 at the first message, 1 at the last.
        init_mode: i32 = "initMode",
        expression_type: String = "expType",
        expression: String = "exp",
        ordered: bool = "order",
        attempt_id: String = "attemptId",
        broker_name: String = "bname",
    }

    struct PopReply {
        pop_time: i64 = "popTime",
        invisible_time: i64 = "invisibleTime",
        revive_queue: i32 = "reviveQid",
        remaining: i64 = "restNum",
        start_offsets: String = "startOffsetInfo",
        message_offsets: String = "msgOffsetInfo",
        order_counts: String = "orderCountInfo",
        records: Bytes = RawBody,
    }

    struct Ack = 200_051 => (); {
        group: String = "consumerGroup",
        topic: String = "topic",
        queue_id: i32 = "queueId",
        offset: i64 = "offset",
        checkpoint: String = "extraInfo",
        lite_topic: String = "liteTopic",
        broker_name: String = "bname",
    }

    struct BatchAck = 200_151 => (); {
        broker_name: String = "bname",
        batch: AckBatch = JsonBody,
    }

    struct ChangeInvisibleTime = 200_053 => InvisibleTimeReply; {
        group: String = "consumerGroup",
        topic: String = "topic",
        queue_id: i32 = "queueId",
        offset: i64 = "offset",
        checkpoint: String = "extraInfo",
        invisible_time: i64 = "invisibleTime",
        lite_topic: String = "liteTopic",
        /// From 5.5: the message's return is not counted as a retry.
        suspend: Option<bool> = "suspend",
        broker_name: String = "bname",
    }

    struct InvisibleTimeReply {
        pop_time: i64 = "popTime",
        invisible_time: i64 = "invisibleTime",
        revive_queue: i32 = "reviveQid",
    }
}

body! {
    struct AckBatch {
        broker_name: String,
        acks: Vec<AckRange>,
    }

    /// The acknowledged messages of one pop and one queue.
    struct AckRange {
        #[serde(rename = "c")]
        group: String,
        #[serde(rename = "t")]
        topic: String,
        #[serde(rename = "r")]
        source: String,
        #[serde(rename = "so")]
        start: i64,
        #[serde(rename = "q")]
        queue_id: i32,
        #[serde(rename = "rq")]
        revive_queue: i32,
        #[serde(rename = "pt")]
        pop_time: i64,
        #[serde(rename = "it")]
        invisible_time: i64,
        /// A little-endian bit set in base64; bit `i` acknowledges `start + i`.
        #[serde(rename = "b")]
        bits: String,
    }
}
