//! Requests to a name server.

use std::collections::BTreeMap;

use super::Json;

pub const MASTER_ID: i64 = 0;

/// Bits of a topic's `perm`.
pub mod perm {
    pub const INHERIT: i32 = 1;
    pub const WRITE: i32 = 2;
    pub const READ: i32 = 4;
}

wire! {
    struct GetRoute = 105 => Json<TopicRoute>; {
        topic: String = "topic",
        zone_mode: Option<bool> = "__ZONE_MODE",
        zone: String = "__ZONE_NAME",
    }

    struct GetClusterInfo = 106 => Json<ClusterInfo>; {}

    struct ListTopics = 206 => Json<TopicList>; {}

    struct ListClusterTopics = 224 => Json<TopicList>; {
        cluster: String = "cluster",
    }

    struct DeleteRoute = 216 => (); {
        topic: String = "topic",
        cluster: String = "clusterName",
    }
}

body! {
    struct TopicRoute {
        queue_datas: Vec<QueueData>,
        broker_datas: Vec<BrokerData>,
        order_topic_conf: Option<String>,
        filter_server_table: BTreeMap<String, Vec<String>>,
        topic_queue_mapping_by_broker: Option<BTreeMap<String, QueueMapping>>,
    }

    struct QueueData {
        broker_name: String,
        read_queue_nums: i32,
        write_queue_nums: i32,
        perm: i32,
        topic_sys_flag: i32,
    }

    struct BrokerData {
        cluster: String,
        broker_name: String,
        broker_addrs: BTreeMap<i64, String>,
        zone_name: Option<String>,
        /// Whether a replica is listed as id 0, without the write bit, while there is no master.
        enable_acting_master: Option<bool>,
    }

    /// The queues of a static topic that one broker hosts.
    struct QueueMapping {
        topic: String,
        scope: Option<String>,
        total_queues: i32,
        bname: String,
        epoch: i64,
        /// From a queue's id in the topic to its id on this broker.
        curr_id_map: BTreeMap<i32, i32>,
    }

    struct ClusterInfo {
        broker_addr_table: BTreeMap<String, BrokerData>,
        cluster_addr_table: BTreeMap<String, Vec<String>>,
    }

    struct TopicList {
        topic_list: Vec<String>,
    }
}
