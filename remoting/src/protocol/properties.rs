//! A message's properties: `key 0x01 value 0x02`, repeated, with no escaping.

pub const KEY_END: u8 = 1;
pub const VALUE_END: u8 = 2;
/// The most that a broker stores, its own additions included.
pub const MAX_SIZE: usize = i16::MAX as usize;

/// Names that RocketMQ gives a meaning.
pub mod key {
    pub const CLUSTER: &str = "CLUSTER";
    pub const CORRELATION_ID: &str = "CORRELATION_ID";
    pub const DELAY_LEVEL: &str = "DELAY";
    pub const IMMUNITY: &str = "CHECK_IMMUNITY_TIME_IN_SECONDS";
    pub const INSTANCE_ID: &str = "INSTANCE_ID";
    pub const KEYS: &str = "KEYS";
    /// The message's offset in its lite topic.
    pub const LITE_OFFSET: &str = "INNER_MULTI_QUEUE_OFFSET";
    /// The queue of the message's lite topic, as [`lite_queue`](crate::protocol::names::lite_queue) names it.
    pub const LITE_QUEUE: &str = "INNER_MULTI_DISPATCH";
    pub const LITE_TOPIC: &str = "__LITE_TOPIC";
    pub const MESSAGE_TYPE: &str = "MSG_TYPE";
    pub const ORDER_KEY: &str = "__SHARDINGKEY";
    pub const ORIGIN_MESSAGE_ID: &str = "ORIGIN_MESSAGE_ID";
    pub const POP_CHECKPOINT: &str = "POP_CK";
    pub const PRIORITY: &str = "_SYS_MSG_PRIORITY_";
    pub const PRODUCER_GROUP: &str = "PGROUP";
    pub const REAL_QUEUE_ID: &str = "REAL_QID";
    pub const REAL_TOPIC: &str = "REAL_TOPIC";
    pub const REGION: &str = "MSG_REGION";
    pub const REPLY_TO: &str = "REPLY_TO_CLIENT";
    pub const RETRY_TOPIC: &str = "RETRY_TOPIC";
    pub const TAG: &str = "TAGS";
    pub const TIMER_DELAY_MS: &str = "TIMER_DELAY_MS";
    pub const TIMER_DELAY_SEC: &str = "TIMER_DELAY_SEC";
    pub const TIMER_DELIVER_MS: &str = "TIMER_DELIVER_MS";
    pub const TRACE_ON: &str = "TRACE_ON";
    pub const TRANSACTION: &str = "TRAN_MSG";
    pub const TTL: &str = "TTL";
    pub const UNIQUE_ID: &str = "UNIQ_KEY";
    pub const WAIT: &str = "WAIT";
}

/// Whether `name` belongs to RocketMQ rather than to the application.
#[inline]
pub fn is_system(name: &str) -> bool {
    !name.as_bytes().first().is_some_and(u8::is_ascii_lowercase) && is_listed(name)
}

/// None of these starts with a small letter, as most of an application's names do.
fn is_listed(name: &str) -> bool {
    use key::*;
    name.starts_with("TIMER_")
        || matches!(
            name,
            CLUSTER
                | CORRELATION_ID
                | DELAY_LEVEL
                | IMMUNITY
                | INSTANCE_ID
                | KEYS
                | LITE_OFFSET
                | LITE_QUEUE
                | LITE_TOPIC
                | MESSAGE_TYPE
                | ORDER_KEY
                | ORIGIN_MESSAGE_ID
                | POP_CHECKPOINT
                | PRIORITY
                | PRODUCER_GROUP
                | REAL_QUEUE_ID
                | REAL_TOPIC
                | REGION
                | REPLY_TO
                | RETRY_TOPIC
                | TAG
                | TRACE_ON
                | TRANSACTION
                | TTL
                | UNIQUE_ID
                | WAIT
                | "1ST_POP_TIME"
                | "ARRIVE_TIME"
                | "BORN_TIMESTAMP"
                | "BUYER_ID"
                | "CONSUME_START_TIME"
                | "CORRECTION_FLAG"
                | "DLQ_ORIGIN_MESSAGE_ID"
                | "DLQ_ORIGIN_TOPIC"
                | "EXTEND_UNIQ_INFO"
                | "INNER_BASE"
                | "INNER_NUM"
                | "MAX_OFFSET"
                | "MAX_RECONSUME_TIMES"
                | "MIN_OFFSET"
                | "MQ2_FLAG"
                | "ORIGIN_GROUP"
                | "POP_CK_OFFSET"
                | "PUSH_REPLY_TIME"
                | "RECONSUME_TIME"
                | "TRANSACTION_CHECK_TIMES"
                | "TRANSFER_FLAG"
                | "TRAN_PREPARED_QUEUE_OFFSET"
                | "__BORNHOST"
                | "__CRC32#"
                | "__transactionId__"
        )
}

/// Whether `text` holds a byte that would end its property early and start another.
#[inline]
pub fn has_separator(text: &str) -> bool {
    // With no early exit, this compiles to a few vector instructions, or to nothing for a literal.
    text.bytes().fold(false, |found, byte| found | (byte == KEY_END) | (byte == VALUE_END))
}

/// Appends one property. The caller has checked both parts with [`has_separator`].
#[inline]
pub fn push(encoded: &mut String, name: &str, value: &str) {
    encoded.reserve(name.len() + value.len() + 2);
    encoded.push_str(name);
    encoded.push(char::from(KEY_END));
    encoded.push_str(value);
    encoded.push(char::from(VALUE_END));
}

/// Replaces one property; an empty value removes it.
#[inline]
pub fn set(encoded: &mut String, name: &str, value: &str) {
    if !encoded.is_empty() && get(encoded.as_bytes(), name).is_some() {
        retain(encoded, |other| other != name);
    }
    if !value.is_empty() {
        if encoded.as_bytes().last().is_some_and(|last| *last != VALUE_END) {
            encoded.push(char::from(VALUE_END));
        }
        push(encoded, name, value);
    }
}

pub fn retain(encoded: &mut String, keep: impl Fn(&str) -> bool) {
    let old = std::mem::take(encoded);
    for (name, value) in iter(old.as_bytes()).filter(|(name, _)| keep(name)) {
        push(encoded, name, value);
    }
}

/// The value of `name`. As in Java, the last duplicate wins and an empty value is no value.
#[inline]
pub fn get<'a>(encoded: &'a [u8], name: &str) -> Option<&'a str> {
    // Looking for one of the name's bytes passes over most other properties in one step.
    memchr::memrchr_iter(*name.as_bytes().first()?, encoded).find_map(|start| {
        if start > 0 && encoded[start - 1] != VALUE_END {
            return None;
        }
        let [KEY_END, rest @ ..] = encoded[start..].strip_prefix(name.as_bytes())? else { return None };
        let value = &rest[..memchr::memchr(VALUE_END, rest).unwrap_or(rest.len())];
        (!value.is_empty()).then(|| str::from_utf8(value).ok())
    })?
}

/// Every property in stored order, duplicates included.
pub fn iter(encoded: &[u8]) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    encoded
        .split(|byte| *byte == VALUE_END)
        .filter_map(|entry| str::from_utf8(entry).ok()?.split_once(char::from(KEY_END)))
        .filter(|(name, value)| !name.is_empty() && !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_as_java_does() {
        let encoded = b"a\x011\x02empty\x01\x02\x01nameless\x02ab\x01x\x02a\x012";
        assert_eq!(get(encoded, "a"), Some("2"));
        assert_eq!(get(encoded, "empty"), None);
        assert_eq!(iter(encoded).collect::<Vec<_>>(), [("a", "1"), ("ab", "x"), ("a", "2")]);
    }

    #[test]
    fn set_replaces_removes_and_ends_an_open_value() {
        let mut encoded = String::from("a\u{1}1\u{2}b\u{1}2");
        set(&mut encoded, "c", "3");
        set(&mut encoded, "a", "");
        set(&mut encoded, "b", "4");
        assert_eq!(encoded, "c\u{1}3\u{2}b\u{1}4\u{2}");
    }
}
