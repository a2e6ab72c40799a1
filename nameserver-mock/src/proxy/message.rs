//! Messages between their two forms: gRPC's fields, and a broker's properties.

use std::net::SocketAddr;

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{Record, names, sys_flag};
use md5::{Digest as _, Md5};

use super::check::{self, require};
use super::{Answer, refusal};

pub(super) const MAX_BODY_BYTES: usize = 4 << 20;
pub(super) const BORN_TIMESTAMP: &str = "BORN_TIMESTAMP";
const BORN_HOST: &str = "__BORNHOST";
const TRACE_CONTEXT: &str = "TRACE_CONTEXT";
const MAX_PROPERTIES: usize = 128;
const MAX_PROPERTY_BYTES: usize = 16 << 10;
const MAX_MESSAGE_GROUP_BYTES: usize = 63;
const MAX_DELAY_MILLIS: i64 = 86_400_000;
const MAX_IMMUNITY_SECONDS: i64 = 3600;

/// Whether a proxy refuses the name in a send, and hides it in a delivery. Apache's list leaves out some
/// names that its brokers write, so those reach consumers as the application's.
fn is_reserved(name: &str) -> bool {
    match name {
        "DUP_INFO" => true,
        key::ORDER_KEY | key::IMMUNITY | key::LITE_QUEUE => false,
        "TRANSACTION_CHECK_TIMES" | "__transactionId__" | "INNER_BASE" | "INNER_NUM" => false,
        _ => properties::is_system(name),
    }
}

/// A message's type follows from its properties, whatever its `message_type` said.
pub(super) fn type_of(encoded: &[u8]) -> MessageType {
    let get = |name| properties::get(encoded, name);
    let delays = [key::DELAY_LEVEL, key::TIMER_DELIVER_MS, key::TIMER_DELAY_SEC, key::TIMER_DELAY_MS];
    let marks = [
        (
            get(key::TRANSACTION).is_some_and(|mark| mark.eq_ignore_ascii_case("true")),
            MessageType::Transaction,
        ),
        (delays.into_iter().any(|name| get(name).is_some()), MessageType::Delay),
        (get(key::ORDER_KEY).is_some(), MessageType::Fifo),
        (get(key::PRIORITY).is_some(), MessageType::Priority),
        (get(key::LITE_TOPIC).is_some(), MessageType::Lite),
    ];
    marks.into_iter().find(|(is_marked, _)| *is_marked).map_or(MessageType::Normal, |(_, kind)| kind)
}

fn check_message(
    Message { user_properties, body, .. }: &Message,
    system: &SystemProperties,
    now: i64,
) -> Answer {
    require(!body.is_empty(), status::BODY_EMPTY, "message body cannot be empty")?;
    require(
        body.len() <= MAX_BODY_BYTES,
        status::BODY_TOO_LARGE,
        "message body cannot exceed the max 4194304",
    )?;
    let is_few = user_properties.len() <= MAX_PROPERTIES;
    require(is_few, status::PROPERTIES_TOO_LARGE, "too many user properties, max is 128")?;
    for (name, value) in user_properties {
        if is_reserved(name) {
            return Err(refusal(status::ILLEGAL_PROPERTY, format!("property is used by system: {name}")));
        }
        let is_text = !name.contains(char::is_control) && !value.contains(char::is_control);
        require(is_text, status::ILLEGAL_PROPERTY, "a property cannot contain control character")?;
    }
    check::label(system.tag(), status::ILLEGAL_TAG, "tag")?;
    require(!system.tag().contains('|'), status::ILLEGAL_TAG, "tag cannot contain '|'")?;
    system.keys.iter().try_for_each(|key| check::label(key, status::ILLEGAL_KEY, "key"))?;
    let texts = user_properties.keys().chain(user_properties.values()).chain(&system.keys).chain(&system.tag);
    let is_small = texts.map(String::len).sum::<usize>() <= MAX_PROPERTY_BYTES;
    require(
        is_small,
        status::PROPERTIES_TOO_LARGE,
        "the total size of user property is too large, max is 16384",
    )?;
    require(!system.message_id.trim().is_empty(), status::ILLEGAL_MESSAGE_ID, "message id cannot be empty")?;
    let is_soon = system.check_immunity.as_ref().is_none_or(|time| time.seconds <= MAX_IMMUNITY_SECONDS);
    require(
        is_soon,
        status::BAD_REQUEST,
        "the max transaction recovery time of message is too large, max is 3600",
    )?;
    let is_soon = system.deliver_at.as_ref().is_none_or(|time| time.millis() <= now + MAX_DELAY_MILLIS);
    require(
        is_soon,
        status::ILLEGAL_DELIVERY_TIME,
        "the max delay time of message is too large, max is 86400000",
    )?;
    require(
        system.priority() >= 0,
        status::INTERNAL_SERVER_ERROR,
        "The priority must be greater than or equal to 0",
    )?;
    check::label(system.message_group(), status::ILLEGAL_MESSAGE_GROUP, "message group")?;
    let is_short = system.message_group().len() <= MAX_MESSAGE_GROUP_BYTES;
    require(is_short, status::ILLEGAL_MESSAGE_GROUP, "message group exceed the max size 64")?;
    if system.lite_topic().is_empty() { Ok(()) } else { check::lite_topic(system.lite_topic()) }
}

/// Checks a message, and encodes the properties that a broker is to store.
pub(super) fn properties_of(message: &Message, client: SocketAddr, now: i64) -> Answer<String> {
    let none = SystemProperties::default();
    let system = message.system_properties.as_ref().unwrap_or(&none);
    check_message(message, system, now)?;
    let mut encoded = String::new();
    let mut set = |name: &str, value: &str| properties::set(&mut encoded, name, value);
    message.user_properties.iter().for_each(|(name, value)| set(name, value));
    if system.message_type() == MessageType::Transaction {
        set(key::TRANSACTION, "true");
        system.check_immunity.as_ref().inspect(|time| set(key::IMMUNITY, &time.seconds.to_string()));
    }
    let born_host = if system.born_host.trim().is_empty() { &client.to_string() } else { &system.born_host };
    let own = [
        (key::TAG, system.tag()),
        (key::KEYS, &system.keys.join(" ")),
        (key::UNIQUE_ID, &system.message_id),
        (
            key::TIMER_DELIVER_MS,
            &system.deliver_at.as_ref().map(|time| time.millis().to_string()).unwrap_or_default(),
        ),
        (key::PRIORITY, &system.priority.map(|priority| priority.to_string()).unwrap_or_default()),
        ("RECONSUME_TIME", &system.delivery_attempt().to_string()),
        // Brokers ask a group about its transactions, and here each topic is one.
        (key::PRODUCER_GROUP, check::name(&message.topic)),
        (key::ORDER_KEY, system.message_group()),
        (key::LITE_TOPIC, system.lite_topic()),
        (TRACE_CONTEXT, system.trace_context()),
        (BORN_HOST, born_host),
        (BORN_TIMESTAMP, &system.born_at.as_ref().map_or(0, Time::millis).to_string()),
    ];
    own.into_iter().filter(|(_, value)| !value.is_empty()).for_each(|(name, value)| set(name, value));
    Ok(encoded)
}

/// Splits `namespace%name`, also behind the prefix of a retry or dead-letter topic.
fn resource(topic: &str) -> Resource {
    let prefixes = [names::RETRY_PREFIX, names::DEAD_LETTER_PREFIX];
    let prefix = prefixes.into_iter().find(|prefix| topic.starts_with(prefix)).unwrap_or_default();
    match topic[prefix.len()..].split_once('%').filter(|(namespace, _)| !namespace.is_empty()) {
        Some((namespace, name)) => Resource { namespace: namespace.into(), name: format!("{prefix}{name}") },
        None => Resource { namespace: String::new(), name: topic.into() },
    }
}

/// A stored message as a client gets it, without a receipt handle.
pub(super) fn from_record(record: &Record, topic: &str) -> Message {
    let text = |name| record.property(name).map(str::to_owned);
    let number = |name| record.property(name)?.parse::<i64>().ok();
    let is_compressed = record.sys_flag() & sys_flag::COMPRESSED != 0;
    let origin = text("DLQ_ORIGIN_TOPIC").zip(text("DLQ_ORIGIN_MESSAGE_ID"));
    let system = SystemProperties {
        tag: text(key::TAG),
        keys: record
            .property(key::KEYS)
            .into_iter()
            .flat_map(|keys| keys.split(' '))
            .map(Into::into)
            .collect(),
        message_id: text(key::UNIQUE_ID).unwrap_or_else(|| record.offset_id().to_string()),
        body_digest: Some(Digest {
            digest_type: DigestType::Md5 as i32,
            checksum: format!("{:X}", Md5::digest(record.body())),
        }),
        body_encoding: if is_compressed { BodyEncoding::Gzip } else { BodyEncoding::Identity } as i32,
        message_type: type_of(record.properties()) as i32,
        born_at: Some(Time::from_millis(record.born_timestamp())),
        born_host: text(BORN_HOST).unwrap_or_else(|| record.born_host().ip().to_string()),
        stored_at: Some(Time::from_millis(record.store_timestamp())),
        store_host: record.store_host().to_string(),
        deliver_at: number(key::TIMER_DELIVER_MS).map(Time::from_millis),
        queue_id: record.queue_id(),
        queue_offset: Some(record.queue_offset()),
        delivery_attempt: Some(record.reconsume_times().saturating_add(1)),
        message_group: text(key::ORDER_KEY),
        trace_context: text(TRACE_CONTEXT),
        dead_letter_origin: origin.map(|(topic, message_id)| DeadLetterOrigin { topic, message_id }),
        lite_topic: text(key::LITE_TOPIC),
        priority: number(key::PRIORITY).and_then(|priority| priority.try_into().ok()).filter(|own| *own >= 0),
        ..SystemProperties::default()
    };
    let own = properties::iter(record.properties()).filter(|(name, _)| !is_reserved(name));
    Message {
        topic: Some(resource(topic)),
        user_properties: own.map(|(name, value)| (name.into(), value.into())).collect(),
        system_properties: Some(system),
        body: record.shared_body(),
    }
}
