//! Turns a batch into a send request, and reads what the reply says.

use std::borrow::Cow;
use std::sync::Arc;

use liftmq_remoting::protocol::batch::{BatchWriter, COPY_LIMIT, OVERHEAD};
use liftmq_remoting::protocol::command::{Command, SendMessage};
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{FieldValue, Fields, Frame, Header, code, names, sys_flag, version};
use liftmq_remoting::transport::{
    Buffers, CallError, CloseReason, Connection, Priority, Request, parse_reply,
};
use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::Remoting;
use super::queue::offset_of;
use super::refusal::call_error;
use crate::model::{
    AttemptResult, Broker, BrokerProperties, Entry, ErrorKind, KeyInHeader, Kind, MessageId, Refusal, Result,
};
use crate::observe::CallWatch;
use crate::settings::ProducerConfig;
use crate::wire::SendRequest;

const ID_PREFIX: &[u8] = b"UNIQ_KEY\x01";
/// A broker that adds more than this to each message gets no batches: the room left beside a
/// message's own properties would not hold it.
const MAX_ADDED_SIZE: usize = 512;

/// The part of a request that is the same for all of a topic's sends, encoded once.
struct TopicHeader {
    fields: Fields,
    /// Ends the id's property, and adds those that every message gets.
    properties_tail: String,
}

impl TopicHeader {
    fn new(wire_name: &str, config: &ProducerConfig) -> Self {
        let mut fields = Fields::default();
        fields.push("a", &config.group);
        fields.push("b", wire_name);
        // A broker makes a missing topic from the template named here, and so cannot if that is the topic.
        fields.push(
            "c",
            if config.options.auto_create_queues > 0 { names::AUTO_CREATE_TOPIC } else { wire_name },
        );
        i32::from(config.options.auto_create_queues.max(1)).push_to("d", &mut fields);
        fields.push("j", "0");
        // 5.2.0 throws on a send that lacks this or `m`.
        fields.push("k", "false");
        // Early 4.x throws on a send to a retry topic that names no limit. A new message is within any.
        if wire_name.starts_with(names::RETRY_PREFIX) {
            i32::MAX.push_to("l", &mut fields);
        }
        let mut properties_tail = char::from(properties::VALUE_END).to_string();
        properties::set(&mut properties_tail, key::INSTANCE_ID, &config.settings.namespace.0);
        Self { fields, properties_tail }
    }
}

/// A message's properties in pieces: its own, its id, and a `tail` that starts by ending the id.
#[inline(always)]
fn properties_of<'a>(entry: &'a Entry, tail: &'a str) -> [&'a [u8]; 4] {
    [entry.message.properties.as_bytes(), ID_PREFIX, entry.id().as_bytes(), tail.as_bytes()]
}

pub(crate) struct Sender {
    pub(in crate::wire) wire: Arc<Remoting>,
    config: Arc<ProducerConfig>,
    /// By wire topic.
    headers: FxHashMap<SmolStr, TopicHeader>,
    buffers: Buffers,
    /// The broker index and the connection of the last request.
    last: Option<(usize, Connection)>,
}

impl Sender {
    pub fn new(wire: Arc<Remoting>, config: Arc<ProducerConfig>) -> Self {
        let (headers, buffers, last) = Default::default();
        Self { wire, config, headers, buffers, last }
    }

    pub fn submit(
        &mut self,
        request: &SendRequest<'_>,
        follows: bool,
        reply: impl FnOnce(RawReply) + Send + 'static,
    ) -> Result<Submitted> {
        let (queue, broker) = (request.queue, request.queue.host());
        let header = self.headers.entry(queue.topic_broker.wire_topic.clone());
        let header = header.or_insert_with(|| TopicHeader::new(queue.wire_topic(), &self.config));
        let mut encoded = request.encode(header, &self.config, &self.buffers);
        if !follows || self.last.as_ref().is_none_or(|(index, _)| *index != broker.index) {
            self.last = broker.master().map(|address| (broker.index, self.wire.pool.connection(&address)));
        }
        let Some((_, connection)) = &self.last else {
            // The broker has no master.
            reply(RawReply(Err(CallError::Closed { reason: CloseReason::Local, sent: false })));
            return Ok(Submitted::default());
        };
        let watch = self.wire.finish(connection.address(), &mut encoded)?;
        let reply = Box::new(|result| reply(RawReply(result)));
        let opaque = connection.submit_by(encoded, request.leave_by, request.deadline, reply);
        Ok(Submitted { connection: Some(connection.clone()), opaque, watch })
    }
}

impl SendRequest<'_> {
    fn encode(&self, topic: &TopicHeader, config: &ProducerConfig, buffers: &Buffers) -> Request {
        let first = &self.entries[0];
        let is_batch = self.key_in_header.needs_batch_frame(self.entries) && !self.is_probe;
        let kind = first.message.kind();
        let mut header = Header::new(match kind {
            // ACL 1.0 checks no topic under this code. It is the field `m` that makes a request a batch.
            _ if is_batch && config.settings.identity.is_none() => SendMessage::CODE_BATCH,
            Kind::Reply => SendMessage::CODE_REPLY,
            _ => SendMessage::CODE,
        });
        let fields = &mut header.fields;
        *fields = Fields::with_capacity(320 + first.message.properties.len());
        fields.append(&topic.fields);
        self.queue.id().push_to("e", fields);
        let codec = config.options.codec.filter(|_| first.compressed_body().is_some());
        let transaction = if kind == Kind::Half { sys_flag::TRANSACTION_PREPARED } else { 0 };
        (codec.map_or(0, |codec| codec.sys_flag()) | transaction).push_to("f", fields);
        self.born_millis.push_to("g", fields);
        is_batch.push_to("m", fields);
        fields.push("n", &self.queue.host().name);

        let body = if is_batch {
            fields.push("h", "0");
            // Nothing else may go here: 4.9 copies it into every message, and a timer stalls 5.x.
            if self.key_in_header == KeyInHeader::Always {
                let mut only_key = String::new();
                properties::set(
                    &mut only_key,
                    key::ORDER_KEY,
                    first.message.get_order_key().unwrap_or_default(),
                );
                fields.push("i", &only_key);
            }
            self.batch_body(topic, buffers)
        } else if self.is_probe {
            // A broker looks for the key first, and then refuses properties that no record can hold.
            let mut too_long = String::new();
            properties::push(&mut too_long, "probe", &"?".repeat(properties::MAX_SIZE));
            fields.push("h", "0");
            fields.push("i", &too_long);
            vec![bytes::Bytes::from_static(b"?")]
        } else {
            first.message.get_flag().push_to("h", fields);
            let mut tail = Cow::from(&topic.properties_tail);
            if kind == Kind::Half {
                properties::push(tail.to_mut(), key::TRANSACTION, "true");
                properties::push(tail.to_mut(), key::PRODUCER_GROUP, &config.group);
            }
            fields.push_joined("i", &properties_of(first, &tail));
            vec![first.wire_body().clone()]
        };
        Request { header, body, priority: Priority::Bulk }
    }

    fn batch_body(&self, topic: &TopicHeader, buffers: &Buffers) -> Vec<bytes::Bytes> {
        let tail = [&topic.properties_tail, self.added.unwrap_or_default()].concat();
        let added = OVERHEAD + ID_PREFIX.len() + size_of::<MessageId>() + tail.len();
        let copied = |entry: &Entry| {
            added
                + entry.message.properties.len()
                + Some(entry.wire_body().len()).filter(|len| *len < COPY_LIMIT).unwrap_or(0)
        };
        let mut writer = BatchWriter::new(buffers.take(self.entries.iter().map(copied).sum()));
        for entry in self.entries {
            writer.push(entry.message.get_flag(), entry.wire_body(), properties_of(entry, &tail));
        }
        writer.finish(|buffer| buffers.lend(buffer))
    }
}

/// What a batched message must carry to look like a single one, judging by a broker's reply.
/// 5.x and early 4.x add these to single sends only, and Java needs them to reply and to trace.
fn added_properties(reply: &Header, cluster: &str) -> Option<BrokerProperties> {
    let mut added = String::new();
    if reply.version >= version::V5_0_0 {
        let field = |name| (name, reply.fields.get(name).unwrap_or_default());
        for (name, value) in [(key::CLUSTER, cluster), field(key::REGION), field(key::TRACE_ON)] {
            properties::set(&mut added, name, if properties::has_separator(value) { "" } else { value });
        }
    } else if reply.version < version::V4_9_4 && !properties::has_separator(cluster) {
        properties::set(&mut added, key::CLUSTER, cluster);
    }
    (added.len().max(cluster.len()) <= MAX_ADDED_SIZE).then(|| added.into())
}

/// A send request that has been handed to a connection.
#[derive(Default)]
pub(crate) struct Submitted {
    connection: Option<Connection>,
    /// The request's number on that connection.
    opaque: Option<i32>,
    watch: Option<Box<CallWatch>>,
}

/// What a connection makes of a send request, for [`Submitted::read`].
pub(crate) struct RawReply(Result<Frame, CallError>);

impl Submitted {
    pub fn awaits_reply(&self) -> bool {
        self.connection
            .as_ref()
            .zip(self.opaque)
            .is_some_and(|(connection, opaque)| connection.awaits_reply(opaque))
    }

    pub fn describe(&self, broker: &Broker) -> String {
        let name = broker.name.escape_debug();
        match &self.connection {
            Some(connection) => format!("broker {name} at {}", connection.address().escape_debug()),
            None => format!("broker {name}"),
        }
    }

    pub fn read(
        &mut self,
        wire: &Remoting,
        broker: &Broker,
        RawReply(result): RawReply,
        wanted: bool,
    ) -> AttemptResult {
        wire.finished(self.watch.take(), &result);
        let failed = |call: &CallError| {
            let error = call_error(&self.describe(broker), call);
            if error.is(Refusal::GoingAway) {
                self.connection.iter().for_each(Connection::retire);
            }
            AttemptResult::Failed { error, may_have_run: call.may_have_run() }
        };
        let frame = match result {
            Ok(frame) => frame,
            Err(error) => return failed(&error),
        };
        broker.answered(frame.header.version);
        let added = wanted.then(|| added_properties(&frame.header, &broker.cluster())).flatten();
        // The usual reply is read in place, so that its ids, 33 bytes a message, are not copied.
        if frame.header.code == code::SUCCESS
            && let Ok(first_offset) = frame.header.fields.parse::<i64>("queueOffset")
        {
            return AttemptResult::Stored {
                first_offset: offset_of(first_offset),
                reply: frame.header.fields,
                added,
            };
        }
        let (code, remark) = match parse_reply::<SendMessage>(&frame).map(|reply| reply.code) {
            Ok(code @ code::FLUSH_DISK_TIMEOUT) => (code, "the flush to disk timed out"),
            Ok(code @ code::REPLICA_NOT_AVAILABLE) => (code, "no replica is available"),
            Ok(code) => (code, "replication timed out"),
            Err(error) => return failed(&error),
        };
        let error =
            call_error(&self.describe(broker), &CallError::Refused { code, remark: remark.to_owned() });
        AttemptResult::Unconfirmed {
            error: error.recast(ErrorKind::Unconfirmed, "do not send it again"),
            added,
        }
    }
}
