//! Has a broker store a delivered message again: for a retry, as a dead letter, or as a replay.

use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::command::{SendBack, SendMessage};
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::pop::Source;
use liftmq_remoting::protocol::properties::{self, key};

use super::Remoting;
use super::queue::RemoteQueue;
use crate::model::{Broker, Error, Queue, Received, Refusal, Result, unless};

/// What would delay a copy, hold it back, or tie it to an earlier delivery.
const SPENT_PROPERTIES: [&str; 10] = [
    Received::DEAD_LETTER_CAUSE,
    key::DELAY_LEVEL,
    key::LITE_OFFSET,
    key::LITE_QUEUE,
    key::POP_CHECKPOINT,
    key::REAL_QUEUE_ID,
    key::REAL_TOPIC,
    key::TRANSACTION,
    "MAX_RECONSUME_TIMES",
    "RECONSUME_TIME",
];

const MAX_CAUSE_CHARS: usize = 512;
/// Well short of a broker's limit, as it adds properties of its own.
const MAX_PROPERTIES_WITH_CAUSE: usize = 30_000;

/// A send of a record's stored bytes to a group's retry topic.
pub(crate) struct RecordCopy(SendMessage);

impl RecordCopy {
    /// `origin` is the topic that the message was first sent to. Its count of retries starts again.
    pub fn new(record: &Record, group: &str, origin: &str) -> Self {
        let mut encoded = String::from_utf8_lossy(record.properties()).into_owned();
        properties::retain(&mut encoded, |name| {
            !name.starts_with("TIMER_") && !SPENT_PROPERTIES.contains(&name)
        });
        properties::set(&mut encoded, key::RETRY_TOPIC, origin);
        let request = SendMessage::retry_copy(record, group, encoded);
        Self(SendMessage { reconsume_times: Some(0), max_reconsume_times: Some(i32::MAX), ..request })
    }

    /// Sends it to this queue instead, as a new message.
    pub fn into_queue(mut self, queue: &Queue) -> Self {
        properties::set(&mut self.0.properties, key::RETRY_TOPIC, "");
        // Named as its own template, a topic that has been deleted is not made again.
        self.0.default_topic = queue.wire_topic().into();
        Self(SendMessage { topic: queue.wire_topic().into(), queue_id: Some(queue.id() as i32), ..self.0 })
    }

    /// Returns where the broker has stored it, if it says. One that is not yet flushed or replicated counts
    /// as stored, as it does for a send-back, which waits for neither.
    pub async fn send(self, wire: &Remoting, broker: &Broker) -> Result<Option<OffsetId>> {
        let reply =
            wire.call_master(broker, &SendMessage { broker_name: broker.name.to_string(), ..self.0 }).await?;
        Ok(reply.offset_ids.parse().ok())
    }
}

/// The topic that a retry or a dead letter of `group` was first sent to.
///
/// A broker fills this in from the stored record. For a message that was popped again, that names the
/// group's POP retry topic, as it does in the dead letters of liftmq 0.1.0.
pub(crate) fn origin_topic<'a>(record: &'a Record, group: &str) -> Option<&'a str> {
    let named = record.property(key::RETRY_TOPIC)?;
    let mut prefixes = [Source::RetryV1, Source::RetryV2].into_iter().map(|source| source.topic(group, ""));
    Some(prefixes.find_map(|prefix| named.strip_prefix(&prefix)).unwrap_or(named))
}

impl RemoteQueue<'_> {
    /// Has `message` stored for a retry at this delay level or, with none, as a dead letter.
    ///
    /// A broker confirms, and then discards, what is sent back for a group with no retry queue. So
    /// unless the caller knows of one, a copy is sent instead, which is either stored or refused.
    pub async fn send_back(
        self,
        message: &Received,
        level: Option<u32>,
        has_retry_queue: bool,
    ) -> Result<()> {
        let (broker, record) = (self.queue.host(), message.record());
        let origin = origin_topic(record, self.group).unwrap_or(self.queue.wire_topic());
        // A send-back names a place in the commit log, which must hold this message and no other.
        let is_static = self.queue.is_static();
        // It counts one more retry than the stored record has, so it would forget those made in place.
        let keeps_count = level.is_none() || message.failures == 0;
        if has_retry_queue && !is_static && !message.needs_copy() && keeps_count {
            let request = SendBack {
                group: self.group.into(),
                commit_log_offset: record.commit_log_offset(),
                delay_level: level.map_or(-1, |level| level as i32),
                origin_message_id: message.id().to_owned(),
                origin_topic: origin.to_owned(),
                unit_mode: false,
                // The consumer applies the limit, as it also knows of deliveries that the broker never saw.
                max_reconsume_times: Some(i32::MAX),
                broker_name: broker.name.to_string(),
            };
            if unless(Refusal::Expired, self.wire.call_master(broker, &request).await)?.is_some() {
                return Ok(());
            }
        }
        self.copy_of(message, level).send(self.wire, broker).await.map(drop)
    }

    /// Stores a dead letter that says why it is one. That takes a copy, as a send-back carries no
    /// properties. Returns false if the copy would not do, or the broker does not confirm it.
    pub async fn dead_letter_with_cause(self, message: &Received, cause: &Error) -> bool {
        let mut copy = self.copy_of(message, None);
        let cause = String::from_iter(cause.to_string().chars().take(MAX_CAUSE_CHARS));
        let cause = cause.replace(char::is_control, " ");
        properties::set(&mut copy.0.properties, Received::DEAD_LETTER_CAUSE, &cause);
        // A body may have been damaged on its way here, and then only the broker has the sound one.
        copy.0.properties.len() <= MAX_PROPERTIES_WITH_CAUSE
            && message.record().crc_matches()
            && copy.send(self.wire, self.queue.host()).await.is_ok()
    }

    fn copy_of(&self, message: &Received, level: Option<u32>) -> RecordCopy {
        let record = message.record();
        let origin = origin_topic(record, self.group).unwrap_or(self.queue.wire_topic());
        let mut copy = RecordCopy::new(record, self.group, origin);
        let first_id = record.property(key::ORIGIN_MESSAGE_ID).unwrap_or(message.offset_id());
        properties::set(&mut copy.0.properties, key::ORIGIN_MESSAGE_ID, first_id);
        copy.0.reconsume_times =
            Some(message.reconsume_times().saturating_add(1).try_into().unwrap_or(i32::MAX));
        match level {
            Some(level) => properties::set(&mut copy.0.properties, key::DELAY_LEVEL, &level.to_string()),
            // The broker files a send to the retry topic as a dead letter if it is past its limit.
            None => copy.0.max_reconsume_times = Some(0),
        }
        copy
    }
}
