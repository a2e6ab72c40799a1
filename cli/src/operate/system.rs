//! The topics and groups that RocketMQ makes for itself, which lists leave out.

use liftmq::admin::NameServerInfo;

const TOPIC_PREFIXES: [&str; 4] = ["%RETRY%", "%DLQ%", "rmq_sys_", "RMQ_SYS_"];
const TOPICS: [&str; 7] = [
    "BenchmarkTest",
    "CHECKPOINT_TOPIC",
    "OFFSET_MOVED_EVENT",
    "SCHEDULE_TOPIC_XXXX",
    "SELF_TEST_TOPIC",
    "TBW102",
    "TRANS_CHECK_MAX_TIME_TOPIC",
];
const GROUP_PREFIXES: [&str; 2] = ["CID_RMQ_SYS_", "CID_ONS"];
const GROUPS: [&str; 5] =
    ["CID_SYS_RMQ_TRANS", "FILTERSRV_CONSUMER", "SCHEDULE_CONSUMER", "SELF_TEST_C_GROUP", "TOOLS_CONSUMER"];

/// Each broker also has a topic with its own name, and one with its cluster's.
pub fn is_topic(name: &str, name_servers: &[NameServerInfo]) -> bool {
    let mut listed = name_servers.iter().flat_map(|server| &server.brokers).flatten();
    TOPICS.contains(&name)
        || TOPIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.ends_with("_REPLY_TOPIC")
        || listed.any(|(broker, cluster)| name == broker || name == cluster)
}

pub fn is_group(name: &str) -> bool {
    GROUPS.contains(&name) || GROUP_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
