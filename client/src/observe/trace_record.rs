//! RocketMQ's trace records, in the layout that Apache's `TraceDataEncoder` reads.

use std::fmt::Display;
use std::time::Duration;

use liftmq_remoting::protocol::command::EndTransaction;
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::properties::{self, KEY_END, VALUE_END, key};
use liftmq_remoting::protocol::sys_flag;

use crate::model::{Kind, Message, Namespace, Receipt, Received};
use crate::support::clock;

const DEFAULT_REGION: &str = "DefaultRegion";

/// Ordinals of Java's `MessageType`.
mod message_type {
    pub const NORMAL: u8 = 0;
    pub const HALF: u8 = 1;
    pub const COMMIT: u8 = 2;
    pub const DELAYED: u8 = 3;
}

/// Ordinals of Java's `ConsumeReturnType`.
mod consume_result {
    pub const SUCCESS: u8 = 0;
    pub const FAILED: u8 = 4;
}

pub(crate) struct TraceRecord {
    pub(super) text: String,
    /// What the record can be found by: the message's id, then its keys, joined by spaces.
    pub(super) index: String,
}

/// What a record about a transaction says of its message.
#[derive(Clone)]
pub(crate) struct Subject {
    tag: String,
    keys: String,
}

impl Subject {
    pub fn new(encoded_properties: &[u8]) -> Self {
        let property = |name| properties::get(encoded_properties, name).unwrap_or_default().to_owned();
        Self { tag: property(key::TAG), keys: property(key::KEYS) }
    }
}

impl TraceRecord {
    /// None if the broker has tracing switched off.
    pub fn published(
        group: &str,
        message: &Message,
        receipt: Option<&Receipt>,
        took: Duration,
    ) -> Option<Self> {
        let reply = |name| receipt.and_then(|receipt| receipt.reply_field(name));
        let (id, keys) = (message.id()?, message.get_property(key::KEYS).unwrap_or_default());
        let offset_id = receipt.and_then(Receipt::offset_id).unwrap_or_default();
        let store_host =
            offset_id.parse::<OffsetId>().map(|id| id.store_host.to_string()).unwrap_or_default();
        let kind = match message.kind() {
            Kind::Half => message_type::HALF,
            Kind::Delayed | Kind::Timed => message_type::DELAYED,
            Kind::Plain | Kind::Reply | Kind::Priority | Kind::Lite => message_type::NORMAL,
        };
        let fields: [&dyn Display; 14] = [
            &"Pub",
            &(clock::now_millis() - clock::millis(took)),
            &reply(key::REGION).unwrap_or(DEFAULT_REGION),
            &group,
            &message.topic(),
            &id,
            &message.get_tag().unwrap_or_default(),
            &keys,
            &store_host,
            &message.body().len().min(i32::MAX as usize),
            &cost(took),
            &kind,
            &offset_id,
            &receipt.is_some(),
        ];
        (reply(key::TRACE_ON) != Some("false")).then(|| Self::new(id, keys, &fields))
    }

    /// None if the broker that stored the message has tracing switched off.
    pub fn delivered(group: &str, message: &Received, delivery_id: &str) -> Option<Self> {
        let (id, keys) = (message.id(), message.property(key::KEYS).unwrap_or_default());
        let fields: [&dyn Display; 8] = [
            &"SubBefore",
            &clock::now_millis(),
            &message.property(key::REGION).unwrap_or(DEFAULT_REGION),
            &group,
            &delivery_id,
            &id,
            &message.reconsume_times(),
            // Java writes this for no keys, and its decoder fails on an empty last field.
            &if keys.is_empty() { "null" } else { keys },
        ];
        (message.property(key::TRACE_ON) != Some("false")).then(|| Self::new(id, keys, &fields))
    }

    pub fn consumed(
        group: &str,
        message: &Received,
        delivery_id: &str,
        handled: bool,
        took: Duration,
    ) -> Self {
        let (id, keys) = (message.id(), message.property(key::KEYS).unwrap_or_default());
        let result = if handled { consume_result::SUCCESS } else { consume_result::FAILED };
        let now = clock::now_millis();
        Self::new(
            id,
            keys,
            &[&"SubAfter", &delivery_id, &id, &cost(took), &handled, &keys, &result, &now, &group],
        )
    }

    pub fn ended(end: &EndTransaction, subject: &Subject, address: &str, namespace: &Namespace) -> Self {
        let (id, commits) = (&end.message_id, end.decision == sys_flag::TRANSACTION_COMMIT);
        let fields: [&dyn Display; 13] = [
            &"EndTransaction",
            &clock::now_millis(),
            &DEFAULT_REGION,
            &namespace.unwrap(&end.group),
            &namespace.unwrap(&end.topic),
            &id,
            &subject.tag,
            &subject.keys,
            &address,
            &message_type::COMMIT,
            &id,
            &if commits { "COMMIT_MESSAGE" } else { "ROLLBACK_MESSAGE" },
            &end.from_check,
        ];
        Self::new(id, &subject.keys, &fields)
    }

    fn new(id: &str, keys: &str, fields: &[&dyn Display]) -> Self {
        let fields: Vec<_> = fields.iter().map(|field| without_separators(field.to_string())).collect();
        let mut text = fields.join(char::from(KEY_END).encode_utf8(&mut [0; 4]));
        text.push(char::from(VALUE_END));
        Self { text, index: without_separators(format!("{id} {keys}")) }
    }
}

/// Records use the properties' separators, and like them have no escape.
fn without_separators(text: String) -> String {
    if properties::has_separator(&text) {
        text.replace([KEY_END, VALUE_END].map(char::from), " ")
    } else {
        text
    }
}

/// Java reads it as an `int`.
fn cost(took: Duration) -> i32 {
    took.as_millis().try_into().unwrap_or(i32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_separator_in_a_field_starts_no_other() {
        let record = TraceRecord::new("id", "k\u{2}", &[&"Pub", &"a\u{1}b\u{2}", &7]);
        assert_eq!((&*record.text, &*record.index), ("Pub\u{1}a b \u{1}7\u{2}", "id k "));
    }
}
