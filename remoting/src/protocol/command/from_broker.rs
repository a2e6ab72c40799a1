//! Requests that a broker sends to a client.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::wire::{JsonBody, RawBody};
use super::{Json, SubscriptionData};
use crate::protocol::QueueMap;

wire! {
    /// Oneway; answered with a new [`EndTransaction`](super::EndTransaction) that echoes the offsets.
    struct CheckTransaction = 39 => (); {
        queue_offset: i64 = "tranStateTableOffset",
        commit_log_offset: i64 = "commitLogOffset",
        message_id: String = "msgId",
        transaction_id: String = "transactionId",
        offset_id: String = "offsetMsgId",
        broker_name: String = "bname",
        record: Bytes = RawBody,
    }

    /// Oneway, and best effort.
    struct MembersChanged = 40 => (); {
        group: String = "consumerGroup",
    }

    /// Oneway.
    struct AdoptOffsets = 220 => (); {
        topic: String = "topic",
        group: String = "group",
        timestamp: i64 = "timestamp",
        force: bool = "isForce",
        offsets: OffsetTable = JsonBody,
    }

    struct GetConsumerStatus = 221 => Json<ConsumerStatus>; {
        topic: String = "topic",
        group: String = "group",
    }

    /// Also what an operator sends to the broker, which passes it on.
    struct GetRunningInfo = 307 => Json<RunningInfo>; {
        group: String = "consumerGroup",
        client_id: String = "clientId",
        stack_traces: bool = "jstackEnable",
    }

    /// Also what an operator sends to the broker, which adds the record and passes it on.
    struct ConsumeDirectly = 309 => Json<DirectResult>; {
        group: String = "consumerGroup",
        client_id: String = "clientId",
        message_id: String = "msgId",
        broker_name: String = "brokerName",
        record: Bytes = RawBody,
    }

    /// The reply to a request message. A broker thread waits for the answer.
    struct PushReply = 326 => (); {
        group: String = "producerGroup",
        topic: String = "topic",
        default_topic: String = "defaultTopic",
        default_queue_count: i32 = "defaultTopicQueueNums",
        queue_id: i32 = "queueId",
        sys_flag: i32 = "sysFlag",
        born_timestamp: i64 = "bornTimestamp",
        flag: i32 = "flag",
        properties: String = "properties",
        reconsume_times: Option<i32> = "reconsumeTimes",
        born_host: String = "bornHost",
        store_host: String = "storeHost",
        store_timestamp: i64 = "storeTimestamp",
        body: Bytes = RawBody,
    }
}

/// Has no default, so that a body cut down to `{}` is refused rather than applied.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OffsetTable {
    pub offset_table: QueueMap<i64>,
}

body! {
    struct ConsumerStatus {
        message_queue_table: QueueMap<i64>,
        /// Filled in by the broker, by client id.
        consumer_table: BTreeMap<String, QueueMap<i64>>,
    }

    struct RunningInfo {
        properties: BTreeMap<String, serde_json::Value>,
        subscription_set: Vec<SubscriptionData>,
        mq_table: QueueMap<QueueProgress>,
        mq_pop_table: Option<QueueMap<serde_json::Value>>,
        status_table: BTreeMap<String, serde_json::Value>,
    }

    struct QueueProgress {
        commit_offset: i64,
        cached_msg_min_offset: i64,
        cached_msg_max_offset: i64,
        cached_msg_count: i32,
        #[serde(rename = "cachedMsgSizeInMiB")]
        cached_mebibytes: i32,
        locked: bool,
        last_lock_timestamp: i64,
        #[serde(rename = "droped")]
        dropped: bool,
        last_pull_timestamp: i64,
        last_consume_timestamp: i64,
    }

    struct DirectResult {
        /// `CR_SUCCESS`, `CR_LATER` or `CR_THROW_EXCEPTION`, among others.
        consume_result: String,
        order: bool,
        auto_commit: bool,
        remark: Option<String>,
        #[serde(rename = "spentTimeMills")]
        spent_millis: i64,
    }
}
