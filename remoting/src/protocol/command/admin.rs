//! Operators' requests to a broker.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::wire::{JsonBody, RawBody};
use super::{Json, OffsetTable, SubscriptionData};
use crate::protocol::QueueMap;

wire! {
    /// Creates the topic, or replaces its settings.
    struct PutTopic = 17 => (); {
        topic: String = "topic",
        default_topic: String = "defaultTopic",
        read_queues: i32 = "readQueueNums",
        write_queues: i32 = "writeQueueNums",
        perm: i32 = "perm",
        filter_type: String = "topicFilterType",
        sys_flag: Option<i32> = "topicSysFlag",
        order: bool = "order",
        /// On 5.x, such as `+message.type=FIFO`.
        attributes: String = "attributes",
    }

    struct DeleteTopic = 215 => (); {
        topic: String = "topic",
    }

    /// Creates the group, or replaces its settings.
    struct PutGroup = 200 => (); {
        config: GroupConfig = JsonBody,
    }

    struct DeleteGroup = 207 => (); {
        group: String = "groupName",
        /// 4.9's name for `clean_offsets`.
        remove_offsets: bool = "removeOffset",
        clean_offsets: bool = "cleanOffset",
    }

    /// From 5.0.
    struct GetTopicConfig = 351 => Json<TopicConfig>; {
        topic: String = "topic",
    }

    struct GetTopicConfigs = 21 => Json<TopicConfigs>; {}

    /// Unlike asking for one group, this creates none.
    struct GetGroupConfigs = 201 => Json<GroupConfigs>; {}

    /// The reply is a Java properties file.
    struct GetBrokerConfig = 26 => Bytes; {}

    struct GetRuntimeInfo = 28 => Json<RuntimeInfo>; {}

    struct GetTopicStats = 202 => Json<TopicStats>; {
        topic: String = "topic",
    }

    /// Fails with `CONSUMER_NOT_ONLINE` if the group is empty.
    struct GetGroupConnections = 203 => Json<GroupConnections>; {
        group: String = "consumerGroup",
        broker_name: String = "bname",
    }

    /// Fails if the group has no connection.
    struct GetProducerConnections = 204 => Json<ProducerConnections>; {
        group: String = "producerGroup",
    }

    /// From 4.9.4.
    struct GetProducers = 328 => Json<ProducerTable>; {}

    struct GetDelayOffsets = 45 => Json<DelayOffsets>; {}

    struct GetConsumeStats = 208 => Json<ConsumeStats>; {
        group: String = "consumerGroup",
        topic: String = "topic",
    }

    /// The groups that have an offset for the topic, or a member subscribed to it.
    struct GetTopicGroups = 300 => Json<GroupList>; {
        topic: String = "topic",
    }

    struct ResetOffsets = 222 => Json<OffsetTable>; {
        topic: String = "topic",
        group: String = "group",
        /// -1 for the end.
        timestamp: i64 = "timestamp",
        force: bool = "isForce",
        queue_id: Option<i32> = "queueId",
        offset: Option<i64> = "offset",
    }

    /// Looks in a hash index, so the records found need checking.
    struct QueryByKey = 12 => QueryReply; {
        topic: String = "topic",
        key: String = "key",
        max_messages: i32 = "maxNum",
        begin_timestamp: i64 = "beginTimestamp",
        end_timestamp: i64 = "endTimestamp",
    }

    struct QueryReply {
        index_timestamp: i64 = "indexLastUpdateTimestamp",
        index_offset: i64 = "indexLastUpdatePhyoffset",
        records: Bytes = RawBody,
    }

    struct ViewMessage = 33 => Bytes; {
        topic: String = "topic",
        commit_log_offset: i64 = "offset",
    }
}

body! {
    /// Members left at `None` take the broker's defaults.
    struct GroupConfig {
        group_name: String,
        consume_enable: Option<bool>,
        consume_broadcast_enable: Option<bool>,
        consume_message_orderly: Option<bool>,
        retry_queue_nums: Option<i32>,
        retry_max_times: Option<i32>,
        #[serde(flatten)]
        others: BTreeMap<String, serde_json::Value>,
    }

    struct GroupConfigs {
        subscription_group_table: BTreeMap<String, GroupConfig>,
    }

    struct TopicConfig {
        read_queue_nums: i32,
        write_queue_nums: i32,
        perm: i32,
        topic_filter_type: String,
        topic_sys_flag: i32,
        order: bool,
        attributes: BTreeMap<String, String>,
    }

    struct TopicConfigs {
        topic_config_table: BTreeMap<String, TopicConfig>,
    }

    struct RuntimeInfo {
        table: BTreeMap<String, String>,
    }

    struct TopicStats {
        offset_table: QueueMap<QueueRange>,
    }

    struct QueueRange {
        min_offset: i64,
        max_offset: i64,
        last_update_timestamp: i64,
    }

    struct GroupConnections {
        connection_set: Vec<MemberConnection>,
        subscription_table: BTreeMap<String, SubscriptionData>,
        consume_type: String,
        message_model: String,
        consume_from_where: String,
    }

    struct MemberConnection {
        client_id: String,
        client_addr: String,
        language: String,
        version: i32,
    }

    struct ProducerConnections {
        connection_set: Vec<MemberConnection>,
    }

    struct ProducerTable {
        /// By group.
        data: BTreeMap<String, Vec<ProducerConnection>>,
    }

    struct ProducerConnection {
        client_id: String,
        /// An address and port, after a slash.
        #[serde(rename = "remoteIP")]
        remote_address: String,
        language: String,
    }

    struct DelayOffsets {
        /// By delay level, from 1: the first offset of that level's queue that has not been delivered.
        offset_table: BTreeMap<i32, i64>,
    }

    struct ConsumeStats {
        offset_table: QueueMap<QueueLag>,
        consume_tps: f64,
    }

    struct QueueLag {
        broker_offset: i64,
        /// 0 also where the group has no offset.
        consumer_offset: i64,
        last_timestamp: i64,
    }

    struct GroupList {
        group_list: Vec<String>,
    }
}
