//! Stores messages again as they were, less what belonged to their first journey.

use bytes::Bytes;
use liftmq_remoting::protocol::batch::{BatchWriter, OVERHEAD};
use liftmq_remoting::protocol::command::SendMessage;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{Record, sys_flag};

use crate::admin::Session;
use crate::model::{Error, ErrorKind, Queue, Result};
use crate::wire::remoting::offset_of;

const GROUP: &str = "liftmq-copy";
/// The broker acts on these only in a message that is sent singly.
const ROUTING: [&str; 2] = [key::PRIORITY, key::LITE_TOPIC];
/// RocketMQ's other properties that describe the message. The rest would delay it or hold it back again, or
/// describe an earlier delivery.
const KEPT: [&str; 14] = [
    key::CORRELATION_ID,
    key::KEYS,
    key::MESSAGE_TYPE,
    key::ORDER_KEY,
    key::ORIGIN_MESSAGE_ID,
    key::REGION,
    key::REPLY_TO,
    key::TAG,
    key::TRACE_ON,
    key::TTL,
    key::UNIQUE_ID,
    "BUYER_ID",
    "EXTEND_UNIQ_INFO",
    "__BORNHOST",
];
const MAX_BATCH_BYTES: usize = 1024 * 1024;
const MAX_BATCH_MESSAGES: usize = 1024;
/// A 4.9 broker that a batch takes past its limit of properties stops showing new messages.
const MAX_BATCHED_PROPERTIES: usize = 30 * 1024;
/// A batch has one time of birth for all its messages, so only those born this close together share one.
const BIRTH_MILLIS: u64 = 1000;

pub(super) fn is_kept(property: &str) -> bool {
    !properties::is_system(property) || KEPT.contains(&property) || ROUTING.contains(&property)
}

/// Whether sending or reading again cannot help.
pub(super) fn is_lasting(error: &Error) -> bool {
    use ErrorKind::*;
    error.is_denial()
        || matches!(error.kind(), InvalidInput | InvalidMessage | Unsupported | Vetoed | WrongState)
}

pub(super) struct Outgoing {
    /// Still compressed, if `sys_flag` says so.
    pub body: Bytes,
    pub sys_flag: i32,
    pub flag: i32,
    pub born_millis: i64,
    pub properties: String,
}

impl Outgoing {
    pub fn copy_of(record: &Record) -> Self {
        let mut encoded = String::from_utf8_lossy(record.properties()).into_owned();
        properties::retain(&mut encoded, is_kept);
        // Consumers have known such a message by this id.
        if record.property(key::UNIQUE_ID).is_none() {
            let first = record.property(key::ORIGIN_MESSAGE_ID).map(str::to_owned);
            properties::push(
                &mut encoded,
                key::UNIQUE_ID,
                &first.unwrap_or_else(|| record.offset_id().to_string()),
            );
        }
        Self {
            body: record.shared_body(),
            sys_flag: record.sys_flag() & (sys_flag::COMPRESSED | sys_flag::CODEC_MASK),
            flag: record.flag(),
            born_millis: record.born_timestamp(),
            properties: encoded,
        }
    }

    fn may_batch(&self) -> bool {
        self.properties.len() <= MAX_BATCHED_PROPERTIES
            && ROUTING.iter().all(|name| properties::get(self.properties.as_bytes(), name).is_none())
    }
}

/// How many of `messages`, from the first on, one request takes.
pub(super) fn batch_len(messages: &[Outgoing]) -> usize {
    let (first, mut size) = (&messages[0], 0);
    let fits = |message: &&Outgoing| {
        size += OVERHEAD + message.body.len() + message.properties.len();
        size <= MAX_BATCH_BYTES
            && message.may_batch()
            && message.sys_flag == first.sys_flag
            && message.born_millis.abs_diff(first.born_millis) < BIRTH_MILLIS
    };
    messages.iter().take(MAX_BATCH_MESSAGES).take_while(fits).count().max(1)
}

pub(super) struct Stored {
    pub count: usize,
    /// The queue's end afterwards, or 0 if the broker chose another queue.
    pub end: u64,
}

impl Session {
    /// Whether `queue`'s topic takes batches. A compacted one confirms a batched message that has no key, and
    /// then drops it.
    pub(super) async fn takes_batches(&self, queue: &Queue) -> Result<bool> {
        let is_v5 = self.instance.remoting.is_v5(queue.host()).await?;
        Ok(!is_v5 || !self.is_compacted(queue.host(), queue.wire_topic()).await?)
    }

    /// Stores the first few of `messages` with one request. A queue keeps its order only if the next request
    /// waits for this one. What is not yet flushed or replicated counts as stored.
    pub(super) async fn store_some(
        &self,
        queue: &Queue,
        messages: &[Outgoing],
        may_batch: bool,
    ) -> Result<Stored> {
        let count = if may_batch { batch_len(messages) } else { 1 };
        match self.store(queue, &messages[..count]).await {
            // The broker's limit of size may be below ours, and only a single send shows which one is at fault.
            Err(error) if count > 1 && error.kind() == ErrorKind::InvalidMessage => {
                self.store(queue, &messages[..1]).await
            }
            stored => stored,
        }
    }

    async fn store(&self, queue: &Queue, messages: &[Outgoing]) -> Result<Stored> {
        let ((topic, queue_id, broker_name), first) = (queue.wire_parts(), &messages[0]);
        let (cluster, mut added) = (queue.host().cluster(), String::new());
        properties::set(&mut added, key::INSTANCE_ID, &self.instance.settings.namespace.0);
        let mut request = SendMessage {
            group: GROUP.into(),
            // Named as its own template, a topic that has been deleted is not made again.
            default_topic: topic.clone(),
            topic,
            default_queue_count: 1,
            queue_id: Some(queue_id),
            sys_flag: Some(first.sys_flag),
            born_timestamp: Some(first.born_millis),
            flag: Some(first.flag),
            max_reconsume_times: Some(i32::MAX),
            broker_name,
            ..SendMessage::default()
        };
        if let [only] = messages {
            (request.body, request.properties) = (only.body.clone(), only.properties.clone() + &added);
        } else {
            // 5.x adds this only to a single message, and Java needs it to reply.
            if cluster.len() <= 255 && !properties::has_separator(&cluster) {
                properties::set(&mut added, key::CLUSTER, &cluster);
            }
            let mut batch = BatchWriter::new(Vec::new());
            for message in messages {
                batch.push(message.flag, &message.body, [message.properties.as_bytes(), added.as_bytes()]);
            }
            (request.body, request.batch) = (batch.finish(Bytes::from).concat().into(), Some(true));
        }
        let reply = self.instance.remoting.call_master(queue.host(), &request).await?;
        let end = offset_of(reply.queue_offset) + messages.len() as u64;
        Ok(Stored { count: messages.len(), end: if reply.queue_id == queue_id { end } else { 0 } })
    }
}
