//! A message's properties: `key 0x01 value 0x02`, repeated, with no escaping.

use std::ops::Range;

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
    // With no early exit and a fixed length, this compiles to a few vector instructions.
    let any =
        |bytes: &[u8]| bytes.iter().fold(false, |found, byte| found | matches!(*byte, KEY_END | VALUE_END));
    match text.as_bytes().last_chunk::<8>() {
        Some(last) => any(last) || text.as_bytes().as_chunks::<8>().0.iter().any(|chunk| any(chunk)),
        None => any(text.as_bytes()),
    }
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
    const WINDOW: usize = 16;
    // A name starts with its first byte and is followed by a separator. Few other places have both, and
    // a window of places is tested for them in a few vector instructions.
    let (first, ends) = (*name.as_bytes().first()?, encoded.get(name.len()..)?);
    let starts = &encoded[..ends.len()];
    let is_likely = |(start, end): (&u8, &u8)| (*start == first) & (*end == KEY_END);
    let search = |places: Range<usize>| {
        let likely = places.rev().filter(|at| is_likely((&starts[*at], &ends[*at])));
        likely.filter_map(|at| value_at(encoded, at, name)).next()
    };
    let ((front, starts), (_, ends)) = (starts.as_rchunks::<WINDOW>(), ends.as_rchunks::<WINDOW>());
    for (index, (starts, ends)) in starts.iter().zip(ends).enumerate().rev() {
        let from = front.len() + index * WINDOW;
        if starts.iter().zip(ends).fold(false, |found, pair| found | is_likely(pair))
            && let Some(value) = search(from..from + WINDOW)
        {
            return str::from_utf8(value).ok();
        }
    }
    str::from_utf8(search(0..front.len())?).ok()
}

/// The value of the property that starts at `start`, if that has this name.
#[inline]
fn value_at<'a>(encoded: &'a [u8], start: usize, name: &str) -> Option<&'a [u8]> {
    if start > 0 && encoded[start - 1] != VALUE_END {
        return None;
    }
    let [KEY_END, rest @ ..] = encoded[start..].strip_prefix(name.as_bytes())? else { return None };
    Some(&rest[..memchr::memchr(VALUE_END, rest).unwrap_or(rest.len())]).filter(|value| !value.is_empty())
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
    fn a_name_and_a_separator_are_found_at_every_place() {
        for (before, after) in (0..40).flat_map(|before| (0..40).map(move |after| (before, after))) {
            let (before, after) = ("a".repeat(before), "a".repeat(after));
            let encoded = format!("{before}ab\x01no\x02ab\x01yes\x02ax\x01{after}");
            assert_eq!(get(encoded.as_bytes(), "ab"), Some("yes"));
            assert_eq!(
                get(format!("ab\x01{before}!\x02{after}").as_bytes(), "ab"),
                Some(&*format!("{before}!"))
            );
            assert!(has_separator(&format!("{before}\x02{after}")) && !has_separator(&before));
        }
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
