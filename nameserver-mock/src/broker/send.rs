//! Taking in messages, singly and in batches.

use std::borrow::Cow;
use std::fmt::Write;
use std::net::SocketAddr;

use bytes::Bytes;
use liftmq_remoting::protocol::command::{SendMessage, SendReply, perm};
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{Record, RecordParts, batch, code, names, sys_flag};

use super::dispatch::Serving;
use super::{Answer, State, TopicConfig, compaction, schedule, topics, transactions};
use crate::server::Refusal;

const MAX_BODY_SIZE: usize = 4 << 20;
const REGION: &str = "DefaultRegion";

/// A message that is about to be stored, for the first time or again.
pub(super) struct Draft {
    pub topic: String,
    pub queue_id: i32,
    pub flag: i32,
    pub sys_flag: i32,
    pub born_timestamp: i64,
    pub born_host: SocketAddr,
    pub reconsume_times: i32,
    pub prepared_offset: i64,
    pub body: Bytes,
    pub properties: String,
}

impl Draft {
    pub fn copy_of(record: &Record) -> Self {
        Self {
            topic: record.topic().into(),
            queue_id: record.queue_id(),
            flag: record.flag(),
            sys_flag: record.sys_flag(),
            born_timestamp: record.born_timestamp(),
            born_host: record.born_host(),
            reconsume_times: record.reconsume_times(),
            prepared_offset: 0,
            body: record.shared_body(),
            properties: String::from_utf8_lossy(record.properties()).into_owned(),
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        properties::get(self.properties.as_bytes(), name)
    }

    /// An empty value removes the property.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        properties::set(&mut self.properties, name, &value.to_string());
    }

    /// Redirects it to one of the broker's own topics, noting where it belongs.
    pub fn park(&mut self, topic: &str, queue_id: i32) {
        let real_topic = std::mem::replace(&mut self.topic, topic.into());
        let real_queue_id = std::mem::replace(&mut self.queue_id, queue_id);
        self.set(key::REAL_TOPIC, real_topic);
        self.set(key::REAL_QUEUE_ID, real_queue_id);
    }

    /// A parked message, addressed to where it belongs. `None` for any other.
    pub fn unparked(record: &Record) -> Option<Self> {
        let topic = record.property(key::REAL_TOPIC).filter(|_| topics::is_internal(record.topic()))?;
        let queue_id = record.property(key::REAL_QUEUE_ID)?.parse().ok()?;
        Some(Self { topic: topic.into(), queue_id, ..Self::copy_of(record) })
    }
}

/// Where a message, or a batch, was stored.
pub(super) struct Placed {
    /// Of the first message.
    pub queue_offset: i64,
    pub log_offsets: Vec<i64>,
}

fn illegal(remark: impl AsRef<str>) -> Refusal {
    Refusal::new(code::MESSAGE_ILLEGAL, remark)
}

fn too_large() -> Refusal {
    illegal(format!(
        "the message is illegal, maybe msg body or properties length not matched. \
         msg body length limit {MAX_BODY_SIZE}B, msg properties length limit 32KB."
    ))
}

impl State {
    pub(super) fn send_message(&mut self, request: SendMessage, serving: &Serving) -> Answer {
        serving.require_master()?;
        let mut draft = self.accept(&request, serving)?;
        let mut reply = SendReply {
            queue_id: draft.queue_id,
            region: REGION.into(),
            trace_on: Some(true),
            ..SendReply::default()
        };
        let is_reply = matches!(serving.call.code, SendMessage::CODE_REPLY | SendMessage::CODE_REPLY_V1);
        let placed = if is_reply {
            self.put_now(&draft)?
        } else if request.batch == Some(true) {
            self.put_batch(&draft)?
        } else {
            self.complete(&mut draft, &request)?;
            reply.queue_id = draft.queue_id;
            reply.transaction_id = draft.get(key::UNIQUE_ID).unwrap_or_default().into();
            if transactions::is_half(&draft)? { self.put_half(&mut draft)? } else { self.put(&mut draft)? }
        };
        reply.recall_handle = self.recall_handle(&draft).unwrap_or_default();
        (reply.queue_offset, reply.offset_ids) = (placed.queue_offset, self.offset_ids(&placed));
        if is_reply {
            self.push_reply_message(request, draft, reply, serving.call.clone());
        } else {
            serving.call.answer(Ok(reply));
        }
        Ok(())
    }

    /// Checks a send's header, and settles its queue. The topic's write bit is left to clients.
    fn accept(&mut self, request: &SendMessage, serving: &Serving) -> Answer<Draft> {
        let SendMessage {
            topic,
            queue_id: Some(queue_id),
            sys_flag: Some(sys_flag),
            born_timestamp: Some(born_timestamp),
            flag: Some(flag),
            ..
        } = request
        else {
            return Err(Refusal::system("a send needs queueId, sysFlag, bornTimestamp and flag"));
        };
        if request.body.is_empty() {
            return Err(Refusal::system("a send needs a body"));
        }
        // A read-only broker leaves the routes, and refuses only the sends that a fixed list still brings.
        if self.topics.get(topic).is_some_and(|config| config.order) {
            self.check_permission(perm::WRITE, "sending")?;
        }
        topics::check_name(topic)?;
        if topics::is_internal(topic) {
            return Err(Refusal::new(
                code::NO_PERMISSION,
                format!("Sending message to topic[{topic}] is forbidden."),
            ));
        }
        let config = self.topic_for_send(request)?;
        let (writable, known) = (config.write_queues, config.write_queues.max(config.read_queues));
        if *queue_id >= known || known == 0 {
            let remark = format!("request queueId[{queue_id}] is illegal, topic[{topic}] has {known} queues");
            return Err(Refusal::new(code::INVALID_PARAMETER, remark));
        }
        let queue_id = if *queue_id < 0 { self.pick(writable) } else { *queue_id };
        Ok(Draft {
            topic: topic.clone(),
            queue_id,
            flag: *flag,
            sys_flag: *sys_flag,
            born_timestamp: *born_timestamp,
            born_host: serving.call.peer.address(),
            reconsume_times: request.reconsume_times.unwrap_or(0),
            prepared_offset: 0,
            body: request.body.clone(),
            properties: request.properties.clone(),
        })
    }

    /// What the broker does to single messages, and not to those in a batch.
    fn complete(&mut self, draft: &mut Draft, request: &SendMessage) -> Answer {
        if self.topic(&draft.topic)?.is_compacted() && !compaction::is_key(draft.get(key::KEYS)) {
            return Err(illegal("Required message key is missing"));
        }
        if let Some(priority @ 0..) =
            draft.get(key::PRIORITY).and_then(|priority| priority.parse::<i32>().ok())
        {
            let has_other_type = [key::TRANSACTION, key::DELAY_LEVEL, key::ORDER_KEY]
                .iter()
                .any(|name| draft.get(name).is_some());
            if has_other_type || schedule::has_timer(draft) {
                draft.set(key::PRIORITY, "");
            } else {
                draft.queue_id = priority.min(self.topic(&draft.topic)?.write_queues - 1).max(0);
            }
        }
        if let Some(lite_topic) = draft.get(key::LITE_TOPIC) {
            draft.set(key::LITE_QUEUE, names::lite_queue(&draft.topic, lite_topic));
        }
        draft.set(key::POP_CHECKPOINT, "");
        draft.set(key::REGION, REGION);
        draft.set(key::TRACE_ON, true);
        draft.set(key::CLUSTER, self.cluster());
        if draft.get(key::UNIQUE_ID).is_none() {
            // No other message has this address and place in the log, and the id has the usual length.
            draft.set(key::UNIQUE_ID, self.offset_id(self.store.log_range().end));
        }
        self.dead_letter_if_spent(draft, request.max_reconsume_times)
    }

    /// Stores a message, in a topic of the broker's own for now if it is delayed.
    pub(super) fn put(&mut self, draft: &mut Draft) -> Answer<Placed> {
        let due = self.park_if_delayed(draft)?;
        let placed = self.put_now(draft)?;
        if let Some(due) = due {
            self.deliver_at(due, placed.log_offsets[0]);
        }
        Ok(placed)
    }

    pub(super) fn put_now(&mut self, draft: &Draft) -> Answer<Placed> {
        let is_lite = |queue: &&str| {
            queue.starts_with(names::LITE_QUEUE_PREFIX) && topics::is_ordinary(&draft.topic, self.cluster())
        };
        let lite_queue = draft.get(key::LITE_QUEUE).filter(is_lite);
        let mut properties = Cow::from(&draft.properties);
        if let Some(queue) = lite_queue {
            properties::set(
                properties.to_mut(),
                key::LITE_OFFSET,
                &self.store.range(queue, 0).end.to_string(),
            );
        }
        if draft.body.len() > MAX_BODY_SIZE || properties.len() > properties::MAX_SIZE {
            return Err(too_large());
        }
        let placed =
            self.append(draft, &[RecordParts { properties: properties.as_bytes(), ..self.parts(draft) }]);
        if let Some(queue) = lite_queue {
            self.store.index_latest(queue);
            self.raise_lite_event(queue, None, "");
            self.wake_lite_pops();
        }
        Ok(placed)
    }

    /// Stores a copy that nobody waits for. If the broker's additions overfill its properties, it
    /// goes without them rather than being lost.
    pub(super) fn put_again(&mut self, mut copy: Draft, original: &Record) {
        if copy.properties.len() > properties::MAX_SIZE {
            copy.properties = Draft::copy_of(original).properties;
        }
        drop(self.put_now(&copy));
    }

    fn put_batch(&mut self, header: &Draft) -> Answer<Placed> {
        if header.topic.starts_with(names::RETRY_PREFIX) {
            return Err(illegal(format!("batch request does not support retry group {}", header.topic)));
        }
        if header.sys_flag & sys_flag::TRANSACTION_MASK != 0 || schedule::delay_level(header)? > 0 {
            return Err(too_large());
        }
        if header.body.len() > MAX_BODY_SIZE {
            return Err(Refusal::system("message body size exceeded"));
        }
        let items = batch::decode(&header.body)?;
        if items.iter().any(|item| item.properties.len() > properties::MAX_SIZE) {
            return Err(Refusal::system("the properties of a message in the batch exceed 32767 bytes"));
        }
        // Apache reports success for these two, and damages its store.
        if items.len() > batch::MAX_MESSAGES || schedule::has_timer(header) {
            return Err(illegal(
                "the mock refuses a batch that has a timer in its header, or over 32767 messages",
            ));
        }
        let common = self.parts(header);
        if header.get(key::UNIQUE_ID).is_some() && self.topic(&header.topic)?.packs_batches() {
            let packed = RecordParts { sys_flag: common.sys_flag | sys_flag::PACKED_BATCH, ..common };
            return Ok(self.append(header, &[packed]));
        }
        let messages: Vec<_> = items
            .iter()
            .map(|item| RecordParts {
                flag: item.flag,
                body: &item.body,
                properties: &item.properties,
                ..common
            })
            .collect();
        Ok(self.append(header, &messages))
    }

    fn parts<'a>(&self, draft: &'a Draft) -> RecordParts<'a> {
        RecordParts {
            flag: draft.flag,
            sys_flag: draft.sys_flag,
            born_timestamp: draft.born_timestamp,
            born_host: draft.born_host,
            store_timestamp: self.now,
            store_host: self.address,
            reconsume_times: draft.reconsume_times,
            prepared_offset: draft.prepared_offset,
            body: &draft.body,
            properties: draft.properties.as_bytes(),
            ..RecordParts::default()
        }
    }

    fn append(&mut self, Draft { topic, queue_id, .. }: &Draft, messages: &[RecordParts<'_>]) -> Placed {
        let queue_offset = self.store.range(topic, *queue_id).end;
        let log_offsets = self.store.append(topic, *queue_id, messages);
        if self.topics.get(topic).is_some_and(TopicConfig::is_compacted) {
            self.store.tail(topic, *queue_id, queue_offset).for_each(|entry| self.compacted.add(entry));
        }
        self.wake_pulls(topic, *queue_id, queue_offset);
        self.wake_pops(topic);
        Placed { queue_offset, log_offsets }
    }

    pub(super) fn offset_id(&self, commit_log_offset: i64) -> OffsetId {
        OffsetId { store_host: self.address, commit_log_offset }
    }

    fn offset_ids(&self, placed: &Placed) -> String {
        // The ids differ only in their last 16 digits.
        let mut host = self.offset_id(0).to_string();
        host.truncate(host.len() - 16);
        let mut ids = String::with_capacity(placed.log_offsets.len() * (host.len() + 17));
        for offset in &placed.log_offsets {
            write!(ids, "{host}{offset:016X},").expect("a string takes any write");
        }
        ids.pop();
        ids
    }
}
