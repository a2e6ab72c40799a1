//! Topic and group names that RocketMQ gives a meaning.

pub const AUTO_CREATE_TOPIC: &str = "TBW102";
pub const TRACE_TOPIC: &str = "RMQ_SYS_TRACE_TOPIC";
/// Every broker has this group, so reading under it creates nothing.
pub const TOOLS_GROUP: &str = "TOOLS_CONSUMER";
/// Delayed messages and retries wait here, in a queue for each delay level.
pub const SCHEDULE_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
/// Transactions' messages wait here for their end.
pub const HALF_TOPIC: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
/// Its offset on [`HALF_TOPIC`] is how far the broker knows every transaction to have ended.
pub const TRANSACTION_CHECK_GROUP: &str = "CID_RMQ_SYS_TRANS";
pub const RETRY_PREFIX: &str = "%RETRY%";
pub const DEAD_LETTER_PREFIX: &str = "%DLQ%";
pub const LITE_QUEUE_PREFIX: &str = "%LMQ%$";
pub const REPLY_SUFFIX: &str = "_REPLY_TOPIC";

pub const MAX_TOPIC_LEN: usize = 127;
/// Leaves room for [`RETRY_PREFIX`] within a topic's limit.
pub const MAX_GROUP_LEN: usize = 120;

pub fn retry_topic(group: &str) -> String {
    format!("{RETRY_PREFIX}{group}")
}

pub fn dead_letter_topic(group: &str) -> String {
    format!("{DEAD_LETTER_PREFIX}{group}")
}

/// The queue in which a broker indexes a lite topic. A group's offset is kept under it, with queue id 0.
pub fn lite_queue(topic: &str, lite_topic: &str) -> String {
    format!("{LITE_QUEUE_PREFIX}{topic}${lite_topic}")
}

/// The first character that no topic or group name may hold.
pub fn illegal_character(name: &str) -> Option<char> {
    name.chars().find(|c| !(c.is_ascii_alphanumeric() || matches!(c, '%' | '|' | '_' | '-')))
}
