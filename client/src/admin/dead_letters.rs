//! A group's dead letters, and sending them round again.

use std::sync::Arc;

use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, java, names};

use super::fan_out::{Partial, ask_each};
use super::offsets::QueueRange;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Queue, Received, Refusal, Result};
use crate::wire::remoting::{RecordCopy, origin_topic};

/// One queue of a group's dead letters, which [`Admin::read`] reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetters {
    /// The queue.
    pub queue: Queue,
    /// The offset of the oldest that the broker still has.
    pub first: u64,
    /// Those before this offset have been replayed.
    pub replayed: u64,
    /// The offset that the next one will have.
    pub end: u64,
}

/// Who gets a replayed dead letter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplayTo {
    /// Only the group that failed on it, through its retry topic, which push consumers read.
    #[default]
    Group,
    /// Its first topic, and so every group that subscribes to that. An order key is hashed as a
    /// string, so a message whose key was an integer may land in another queue.
    Topic,
}

impl Admin {
    /// The queues that hold a group's dead letters, sorted; none if it never had any.
    pub async fn dead_letters(&self, group: &str) -> Result<Partial<Vec<DeadLetters>>> {
        let (session, group) = self.for_group("list dead letters", group)?;
        let topic = &names::dead_letter_topic(&group);
        let brokers = match session.hosts(topic).await {
            Err(error) if error.is(Refusal::NoTopic) => Vec::new(),
            brokers => brokers?,
        };
        let ask = |broker: Arc<Broker>| async move {
            let (ranges, marks) = tokio::try_join!(
                session.ranges(&broker, topic),
                session.lags(&broker, names::TOOLS_GROUP, topic)
            )?;
            let describe = |QueueRange { queue, first, end, .. }| {
                let mark = marks.iter().find(|mark| mark.queue == queue).map_or(0, |mark| mark.committed);
                // A replay offset past the end is from before the topic was deleted, and is ignored.
                DeadLetters { queue, first, replayed: if mark > end { first } else { mark.max(first) }, end }
            };
            Ok(ranges.into_iter().map(describe).collect())
        };
        Ok(ask_each(&brokers, ask).await?.merged(|letters: &DeadLetters| letters.queue.clone()))
    }

    /// Sends again the dead letters from `letters.replayed` to `letters.end`, with their ids and a fresh
    /// count of retries, and returns how many.
    ///
    /// The broker keeps them, so each is marked as replayed: as an offset of its group `TOOLS_CONSUMER`.
    /// After a failure, or if the future is dropped, the next replay repeats at most one.
    pub async fn replay_dead_letters(&self, letters: &DeadLetters, to: ReplayTo) -> Result<u64> {
        let DeadLetters { queue, replayed, end, .. } = letters;
        let (session, topic) = self.for_topic("replay dead letters", queue.topic())?;
        let queue = session.routed(&topic, queue).await?;
        let (mut next, mut count) = (*replayed, 0);
        while next < *end {
            let (records, after) =
                session.pull(&queue, next, (end - next).try_into().unwrap_or(u32::MAX)).await?;
            if records.is_empty() {
                break;
            }
            for (offset, record) in records.into_iter().take_while(|(offset, _)| offset < end) {
                let replayed = session.replay(&queue, &record?, to).await?;
                // If the broker dead-lettered the copy again, still mark the original as replayed, or the
                // next replay sends both.
                session.remote(names::TOOLS_GROUP, &queue).commit(offset + 1).await?;
                replayed?;
                count += 1;
            }
            next = after;
        }
        Ok(count)
    }

    /// Sends one dead letter again, and leaves the mark of [`replay_dead_letters`](Self::replay_dead_letters) alone.
    pub async fn replay_dead_letter(&self, letter: &Received, to: ReplayTo) -> Result<()> {
        let (session, topic) = self.for_topic("replay a dead letter", letter.queue().topic())?;
        session.replay(&session.routed(&topic, letter.queue()).await?, letter.record(), to).await?
    }
}

impl Session {
    /// The outer result says whether a copy was stored. The inner one fails if that is a dead letter again.
    async fn replay(&self, letters: &Queue, record: &Record, to: ReplayTo) -> Result<Result<()>> {
        let wire = &self.instance.remoting;
        let replayed = async {
            let group = record.topic().strip_prefix(names::DEAD_LETTER_PREFIX);
            let (group, origin) =
                group.and_then(|group| Some((group, origin_topic(record, group)?))).ok_or_else(|| {
                    Error::new(ErrorKind::InvalidMessage, "it is not a dead letter that names its topic")
                })?;
            let copy = RecordCopy::new(record, group, origin);
            if to == ReplayTo::Topic {
                let queue = self.queue_for(origin, record).await?;
                return copy.into_queue(&queue).send(wire, queue.host()).await.map(|_| Ok(()));
            }
            // While the group holds a queue lock, 5.x confirms the copy but files it as a dead letter.
            // From 5.5.1 it shows a record only when asked under the right topic.
            if let Some(id) = copy.send(wire, letters.host()).await?
                && let Some(stored) = self.record_at(letters.host(), record.topic(), id).await?
                && stored.topic() == record.topic()
            {
                let text = "the broker made it a dead letter again, as it does while orderly members hold locks; \
                            stop them first, or replay to the topic";
                return Ok(Err(Error::new(ErrorKind::Unsupported, text)));
            }
            Ok(Ok(()))
        };
        let (offset, topic) = (record.queue_offset(), record.topic());
        let explain = |error: Error| error.context(format_args!("cannot replay offset {offset} of {topic}"));
        Ok(replayed.await.map_err(explain)?.map_err(explain))
    }

    /// An order key picks the queue as it does for a string. Other messages are spread.
    async fn queue_for(&self, topic: &str, record: &Record) -> Result<Queue> {
        let queues = &self.instance.routes.get(topic).await?.writable;
        let pick = match record.property(key::ORDER_KEY) {
            Some(key) => java::string_hash(key).unsigned_abs() as usize,
            None => record.queue_offset() as usize,
        };
        let no_queue = || Error::new(ErrorKind::NoRoute, format!("topic {topic} has no writable queue"));
        Ok(queues[pick.checked_rem(queues.len()).ok_or_else(no_queue)?].clone())
    }
}
