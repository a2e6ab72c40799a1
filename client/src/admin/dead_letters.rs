//! A group's dead letters, and sending them round again.

use std::sync::Arc;
use std::time::SystemTime;

use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, java, names};

use super::fan_out::{Partial, ask_each};
use super::messages::{MAX_INFLATED, MessagePage, PAGE, has_key};
use super::offsets::QueueRange;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Generation, Item, Queue, Received, Result};
use crate::support::clock;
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
    /// When the newest was stored.
    pub last_stored_at: Option<SystemTime>,
}

impl DeadLetters {
    /// How many there are from `replayed` on.
    pub fn unreplayed(&self) -> u64 {
        self.end.saturating_sub(self.replayed)
    }
}

/// Which dead letters to take: those that meet all that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct DeadLetterFilter {
    key: Option<String>,
    topic: Option<String>,
    since: Option<SystemTime>,
    until: Option<SystemTime>,
}

impl DeadLetterFilter {
    /// Takes all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Those with this among their keys, or as their order key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Those that were first sent to this topic.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Those that became dead letters at or after this time.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Those that became dead letters before this time.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }

    fn takes(&self, record: &Record, session: &Session) -> bool {
        let has = |wanted: &str| has_key(record, wanted) || record.property(key::ORDER_KEY) == Some(wanted);
        let is_from = |topic: &str| {
            origin(record).is_some_and(|(_, first)| session.unwrap(first) == session.unwrap(topic))
        };
        self.key.as_deref().is_none_or(has)
            && self.topic.as_deref().is_none_or(is_from)
            && self.since.is_none_or(|since| record.store_timestamp() >= clock::whole_millis(since))
            && self.until.is_none_or(|until| record.store_timestamp() < clock::whole_millis(until))
    }
}

/// A dead letter's group, and the topic that it was first sent to.
fn origin(record: &Record) -> Option<(&str, &str)> {
    let group = record.topic().strip_prefix(names::DEAD_LETTER_PREFIX)?;
    Some((group, origin_topic(record, group)?))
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
            Err(error) if error.kind() == ErrorKind::NoRoute => Vec::new(),
            brokers => brokers?,
        };
        let ask = |broker: Arc<Broker>| async move { session.dead_letters(&broker, topic).await };
        Ok(ask_each(&brokers, ask).await?.merged(|letters: &DeadLetters| letters.queue.clone()))
    }

    /// The groups that have or have had dead letters, sorted.
    pub async fn dead_letter_groups(&self) -> Result<Vec<String>> {
        let topics = self.topics().await?;
        Ok(topics
            .iter()
            .filter_map(|topic| Some(topic.strip_prefix(names::DEAD_LETTER_PREFIX)?.into()))
            .collect())
    }

    /// The topic that a dead letter was first sent to, without any namespace, if it names one.
    pub fn origin_topic(&self, letter: &Received) -> Option<String> {
        origin(letter.record()).map(|(_, topic)| self.0.settings.namespace.unwrap(topic))
    }

    /// Looks at up to 32 dead letters from `offset` on, and returns those that `filter` takes. Start at
    /// `letters.replayed`, and go on from each page's `next` until that is `letters.end`.
    pub async fn read_dead_letters(
        &self,
        letters: &DeadLetters,
        filter: &DeadLetterFilter,
        offset: u64,
    ) -> Result<MessagePage> {
        let session = self.0.lifecycle.running("read dead letters")?;
        let offset =
            if offset == letters.replayed { self.first_taken(letters, filter).await? } else { offset };
        let most = letters.end.saturating_sub(offset).clamp(1, PAGE.into()) as u32;
        let mut page = self.read(&letters.queue, offset, most).await?;
        page.messages
            .retain(|letter| letter.offset() < letters.end && filter.takes(letter.record(), session));
        page.next = if page.next > offset { page.next.min(letters.end) } else { letters.end };
        Ok(page)
    }

    /// The offset before which `filter` takes none.
    async fn first_taken(&self, letters: &DeadLetters, filter: &DeadLetterFilter) -> Result<u64> {
        let Some(since) = filter.since else { return Ok(letters.replayed) };
        Ok(self.offset_at(&letters.queue, since).await?.max(letters.replayed))
    }

    /// Sends again the dead letters from `letters.replayed` to `letters.end`, with their ids and a fresh
    /// count of retries, and returns how many.
    ///
    /// The broker keeps them, so each is marked as replayed: as an offset of its group `TOOLS_CONSUMER`.
    /// After a failure, or if the future is dropped, the next replay repeats at most one.
    pub async fn replay_dead_letters(&self, letters: &DeadLetters, to: ReplayTo) -> Result<u64> {
        self.replay_dead_letters_with(letters, &DeadLetterFilter::new(), to, |_| {}).await
    }

    /// Like [`replay_dead_letters`](Self::replay_dead_letters), for those that `filter` takes, and calls
    /// `replayed` after each.
    ///
    /// The mark is one offset, so it stops at the first letter that the filter leaves. Those beyond it are sent,
    /// but still count as not replayed.
    pub async fn replay_dead_letters_with(
        &self,
        letters: &DeadLetters,
        filter: &DeadLetterFilter,
        to: ReplayTo,
        mut replayed: impl FnMut(&Received),
    ) -> Result<u64> {
        let (session, topic) = self.for_topic("replay dead letters", letters.queue.topic())?;
        let (queue, end) = (session.routed(&topic, &letters.queue).await?, letters.end);
        let takes_all = *filter == DeadLetterFilter::new();
        // `letters.replayed` may have been moved back, to include those that are marked.
        let stored = if takes_all { Vec::new() } else { session.dead_letters(queue.host(), &topic).await? };
        let mut mark = stored.iter().find(|stored| stored.queue == queue).map(|stored| stored.replayed);
        let (mut next, mut count) = (self.first_taken(letters, filter).await?, 0);
        while next < end {
            let (records, after) = session.pull(&queue, next, (end - next).min(PAGE.into()) as u32).await?;
            if records.is_empty() {
                break;
            }
            for (offset, record) in records.into_iter().take_while(|(offset, _)| *offset < end) {
                let record = record?;
                if !filter.takes(&record, session) {
                    continue;
                }
                let stayed_out = session.replay(&queue, &record, to).await?;
                // If the broker dead-lettered the copy again, still mark the original as replayed, or the
                // next replay sends both.
                if takes_all || mark == Some(offset) {
                    session.remote(names::TOOLS_GROUP, &queue).commit(offset + 1).await?;
                    mark = Some(offset + 1);
                }
                stayed_out?;
                let item = Item::new(record, offset, MAX_INFLATED);
                replayed(&Received::alone(item, Generation::new(letters.queue.clone())));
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
    pub(super) async fn dead_letters(&self, broker: &Arc<Broker>, topic: &str) -> Result<Vec<DeadLetters>> {
        let (ranges, marks) =
            tokio::try_join!(self.ranges(broker, topic), self.lags(broker, names::TOOLS_GROUP, topic))?;
        let describe = |QueueRange { queue, first, end, last_stored_at }| {
            let mark = marks.iter().find(|mark| mark.queue == queue).map_or(0, |mark| mark.committed);
            // A replay offset past the end is from before the topic was deleted, and is ignored.
            let replayed = if mark > end { first } else { mark.max(first) };
            DeadLetters { queue, first, replayed, end, last_stored_at }
        };
        Ok(ranges.into_iter().map(describe).collect())
    }

    /// The outer result says whether a copy was stored. The inner one fails if that is a dead letter again.
    async fn replay(&self, letters: &Queue, record: &Record, to: ReplayTo) -> Result<Result<()>> {
        let remoting = &self.instance.remoting;
        let replayed = async {
            let (group, origin) = origin(record).ok_or_else(|| {
                Error::new(ErrorKind::InvalidMessage, "it is not a dead letter that names its topic")
            })?;
            let copy = RecordCopy::new(record, group, origin);
            if to == ReplayTo::Topic {
                let queue = self.queue_for(origin, record).await?;
                return copy.into_queue(&queue).send(remoting, queue.host()).await.map(|_| Ok(()));
            }
            // While the group holds a queue lock, 5.x confirms the copy but files it as a dead letter.
            // From 5.5.1 it shows a record only when asked under the right topic.
            if let Some(id) = copy.send(remoting, letters.host()).await?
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
