//! A queue's range, and a group's place in it.

wire! {
    /// Fails with `QUERY_NOT_FOUND` if the group has no offset, but brokers often answer 0 instead.
    struct QueryOffset = 14 => OffsetReply; {
        group: String = "consumerGroup",
        topic: String = "topic",
        queue_id: i32 = "queueId",
        zero_if_not_found: Option<bool> = "setZeroIfNotFound",
        broker_name: String = "bname",
    }

    struct CommitOffset = 15 => (); {
        group: String = "consumerGroup",
        topic: String = "topic",
        queue_id: i32 = "queueId",
        offset: i64 = "commitOffset",
        broker_name: String = "bname",
    }

    struct SearchOffset = 29 => OffsetReply; {
        topic: String = "topic",
        queue_id: i32 = "queueId",
        timestamp: i64 = "timestamp",
        broker_name: String = "bname",
    }

    /// The next offset to be written.
    struct GetMaxOffset = 30 => OffsetReply; {
        topic: String = "topic",
        queue_id: i32 = "queueId",
        broker_name: String = "bname",
    }

    struct GetMinOffset = 31 => OffsetReply; {
        topic: String = "topic",
        queue_id: i32 = "queueId",
        broker_name: String = "bname",
    }

    struct OffsetReply {
        offset: i64 = "offset",
    }
}
