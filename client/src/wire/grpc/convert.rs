//! Between a proxy's messages, which have a field for each of RocketMQ's properties, and stored records.

use bytes::Bytes;
use liftmq_remoting::grpc::{
    BodyEncoding, DigestType, Message, MessageType, Resource, SystemProperties, Time,
};
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{Record, RecordParts};
use md5::{Digest, Md5};

use crate::model::{Error, ErrorKind, Result};
use crate::support::clock;

/// `encoded` are the properties in their stored form.
pub(super) fn to_message(topic: Option<Resource>, encoded: &[u8], body: Bytes, born_millis: i64) -> Message {
    let mut message = Message { topic, body, ..Message::default() };
    let system = message.system_properties.insert(SystemProperties {
        body_encoding: BodyEncoding::Identity.into(),
        message_type: MessageType::Normal.into(),
        born_at: Some(Time::from_millis(born_millis)),
        ..SystemProperties::default()
    });
    for (name, value) in properties::iter(encoded) {
        let number = || value.parse::<i64>().unwrap_or_default();
        match name {
            key::TAG => system.tag = Some(value.into()),
            key::KEYS => system.keys = value.split(' ').map(str::to_owned).collect(),
            key::UNIQUE_ID => system.message_id = value.into(),
            key::ORDER_KEY => system.message_group = Some(value.into()),
            key::TIMER_DELIVER_MS => system.deliver_at = Some(Time::from_millis(number())),
            key::TIMER_DELAY_MS => {
                system.deliver_at = Some(Time::from_millis(clock::now_millis().saturating_add(number())))
            }
            key::PRIORITY => system.priority = value.parse().ok(),
            key::LITE_TOPIC => system.lite_topic = Some(value.into()),
            _ => drop(message.user_properties.insert(name.into(), value.into())),
        }
    }
    message
}

/// `commit_log_offset` comes from the receipt handle.
pub(super) fn to_record(
    message: &Message,
    system: &SystemProperties,
    commit_log_offset: i64,
) -> Result<Record> {
    let corrupt = |why| Error::new(ErrorKind::Corrupt, format!("a message cannot be read: {why}"));
    if let Some(digest) = system.body_digest.as_ref().filter(|digest| digest.digest_type() == DigestType::Md5)
        && u128::from_str_radix(&digest.checksum, 16)
            != Ok(u128::from_be_bytes(Md5::digest(&message.body).into()))
    {
        return Err(corrupt("its checksum does not match".to_owned()));
    }

    let mut encoded = String::with_capacity(256);
    let mut add = |name: &str, value: Option<&str>| match value {
        Some(value)
            if !value.is_empty() && !properties::has_separator(name) && !properties::has_separator(value) =>
        {
            properties::push(&mut encoded, name, value)
        }
        _ => {}
    };
    message.user_properties.iter().for_each(|(name, value)| add(name, Some(value)));
    add(key::UNIQUE_ID, Some(&system.message_id));
    add(key::TAG, system.tag.as_deref());
    add(key::KEYS, Some(&system.keys.join(" ")));
    add(key::ORDER_KEY, system.message_group.as_deref());
    add(key::LITE_TOPIC, system.lite_topic.as_deref());
    add(key::PRIORITY, system.priority.map(|priority| priority.to_string()).as_deref());
    add(key::TIMER_DELIVER_MS, system.deliver_at.as_ref().map(|time| time.millis().to_string()).as_deref());
    add("TRACE_CONTEXT", system.trace_context.as_deref());

    let topic = match &message.topic {
        Some(Resource { namespace, name }) if !namespace.is_empty() => format!("{namespace}%{name}"),
        topic => topic.as_ref().map(|topic| topic.name.clone()).unwrap_or_default(),
    };
    let (millis, nowhere) =
        (|time: &Option<Time>| time.as_ref().map_or(0, Time::millis), RecordParts::default());
    let is_compressed = system.body_encoding() == BodyEncoding::Gzip;
    let parts = RecordParts {
        topic: &topic,
        queue_id: system.queue_id,
        queue_offset: system.queue_offset.unwrap_or(0),
        commit_log_offset,
        // The proxy calls every codec gzip.
        sys_flag: if is_compressed { Codec::guess(&message.body).sys_flag() } else { 0 },
        born_timestamp: millis(&system.born_at),
        born_host: system.born_host.parse().unwrap_or(nowhere.born_host),
        store_timestamp: millis(&system.stored_at),
        store_host: system.store_host.parse().unwrap_or(nowhere.store_host),
        reconsume_times: system.delivery_attempt.map_or(0, |attempt| attempt.saturating_sub(1)),
        body: &message.body,
        properties: encoded.as_bytes(),
        ..nowhere
    };
    parts.to_record().map_err(|error| corrupt(error.to_string()))
}
