//! Stored messages: one log in the order of arrival, and the queues that index it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{Record, RecordParts, batch, java, names, sys_flag};
use rustc_hash::{FxHashMap, FxHashSet};

use super::filter::Filter;

pub(super) const MAX_READ_MESSAGES: usize = 32;
const MAX_READ_BYTES: usize = 256 * 1024;
/// A filtered read looks at this many messages, or at as many as it was asked for.
const MIN_SCAN: usize = 800;
/// What each message costs in the log and its queue, counted against retention.
const INDEX_BYTES: usize = 2 * size_of::<Entry>();

#[derive(Clone)]
pub(super) struct Entry {
    pub raw: Bytes,
    pub log_offset: i64,
    /// 0 without a tag.
    pub tag_hash: i32,
}

impl Entry {
    pub fn record(&self) -> Record {
        Record::split_from(&mut self.raw.clone()).expect("lengths are checked before a record is stored")
    }

    /// The record or, if that is a packed batch, those within it.
    pub fn messages(&self) -> Vec<Record> {
        let record = self.record();
        let unpacked = record.is_packed_batch().then(|| record.unpack().ok()).flatten();
        unpacked.unwrap_or_else(|| vec![record])
    }
}

#[derive(Default)]
struct Queue {
    min: i64,
    /// A packed batch is here once for each of its messages.
    entries: VecDeque<Entry>,
}

impl Queue {
    fn range(&self) -> Range<i64> {
        self.min..self.min + self.entries.len() as i64
    }
}

/// What a read found.
pub(super) struct Found {
    /// Each with its queue offset.
    pub entries: Vec<(i64, Entry)>,
    pub next_offset: i64,
}

impl Found {
    /// Reads `tail`, which is a queue from `offset` on, within a broker's limits for one reply. The first
    /// record always fits.
    pub fn among<'a>(
        tail: impl Iterator<Item = (i64, &'a Entry)>,
        offset: i64,
        wanted: usize,
        filter: &Filter,
    ) -> Self {
        let mut found = Self { entries: Vec::new(), next_offset: offset };
        let (mut bytes, mut previous) = (0, None);
        for (scanned, (offset, entry)) in tail.enumerate() {
            if previous.replace(entry.log_offset) != Some(entry.log_offset) {
                let is_full = found.entries.len() >= wanted.min(MAX_READ_MESSAGES)
                    || bytes + entry.raw.len() > MAX_READ_BYTES;
                if scanned >= wanted.max(MIN_SCAN) || (is_full && !found.entries.is_empty()) {
                    break;
                }
                if filter.matches(entry) {
                    bytes += entry.raw.len();
                    found.entries.push((offset, entry.clone()));
                }
            }
            found.next_offset = offset + 1;
        }
        found
    }
}

/// How many queue offsets a record takes.
fn width(parts: &RecordParts<'_>) -> usize {
    match parts.sys_flag & sys_flag::PACKED_BATCH {
        sys_flag::PACKED_BATCH => {
            batch::decode(&parts.body.to_vec().into()).map_or(1, |items| items.len().max(1))
        }
        _ => 1,
    }
}

pub(super) struct Store {
    log: VecDeque<Entry>,
    log_end: i64,
    bytes: usize,
    retention: usize,
    topics: FxHashMap<String, BTreeMap<i32, Queue>>,
}

impl Store {
    pub fn new(retention: usize) -> Self {
        Self { log: VecDeque::new(), log_end: 0, bytes: 0, retention, topics: FxHashMap::default() }
    }

    /// Appends messages to one queue, filling in their offsets, and returns their places in the log.
    ///
    /// The caller has checked that the topic and the properties fit their length fields. A packed batch
    /// comes alone.
    pub fn append(&mut self, topic: &str, queue_id: i32, messages: &[RecordParts<'_>]) -> Vec<i64> {
        let queue = self.topics.entry(topic.into()).or_default().entry(queue_id).or_default();
        let size_bound =
            |parts: &RecordParts<'_>| 116 + topic.len() + parts.body.len() + parts.properties.len();
        // One allocation for a whole batch.
        let mut encoded = Vec::with_capacity(messages.iter().map(size_bound).sum());
        let mut sizes = Vec::with_capacity(messages.len());
        for (parts, queue_offset) in messages.iter().zip(queue.range().end..) {
            let start = encoded.len();
            let commit_log_offset = self.log_end + start as i64;
            RecordParts { topic, queue_id, queue_offset, commit_log_offset, ..*parts }.encode(&mut encoded);
            sizes.push(encoded.len() - start);
        }
        let mut encoded = Bytes::from(encoded);
        let index = |(parts, size): (&RecordParts<'_>, usize)| {
            let log_offset = self.log_end;
            let tag_hash = properties::get(parts.properties, key::TAG).map_or(0, java::string_hash);
            let entry = Entry { raw: encoded.split_to(size), log_offset, tag_hash };
            self.log_end += size as i64;
            self.bytes += size + INDEX_BYTES;
            self.log.push_back(entry.clone());
            queue.entries.extend(std::iter::repeat_n(entry, width(parts)));
            log_offset
        };
        let log_offsets = messages.iter().zip(sizes).map(index).collect();
        self.drop_oldest(messages.len());
        log_offsets
    }

    /// Lists the newest message in a lite topic's queue too.
    pub fn index_latest(&mut self, lite_queue: &str) {
        let queue = self.topics.entry(lite_queue.into()).or_default().entry(0).or_default();
        queue.entries.extend(self.log.back().cloned());
    }

    fn drop_oldest(&mut self, keep: usize) {
        while self.bytes > self.retention
            && self.log.len() > keep
            && let Some(oldest) = self.log.pop_front()
        {
            self.bytes -= oldest.raw.len() + INDEX_BYTES;
            let record = oldest.record();
            let lite = record.property(key::LITE_QUEUE).map(|queue| (queue, 0));
            for (topic, queue_id) in lite.into_iter().chain([(record.topic(), record.queue_id())]) {
                // Its topic may have been deleted, and even created again.
                while let Some(queue) = self.topics.get_mut(topic).and_then(|t| t.get_mut(&queue_id))
                    && queue.entries.front().is_some_and(|first| first.log_offset == oldest.log_offset)
                {
                    queue.entries.pop_front();
                    queue.min += 1;
                }
            }
        }
    }

    /// The names of the queues of a topic's lite topics, in no order.
    pub fn lite_queues(&self, topic: &str) -> impl Iterator<Item = &String> {
        let prefix = names::lite_queue(topic, "");
        self.topics.keys().filter(move |name| name.starts_with(&prefix))
    }

    pub fn delete_topic(&mut self, topic: &str) {
        self.topics.remove(topic);
    }

    /// Empties the queues of the chosen topics. Their offsets go on from where they were.
    pub fn expire(&mut self, is_chosen: impl Fn(&str) -> bool) {
        self.take_from_queues(is_chosen, |queue| {
            queue.min = queue.range().end;
            std::mem::take(&mut queue.entries)
        });
    }

    /// Drops the last `count` messages of each queue of the chosen topics. Later messages take their
    /// queue offsets, but not their places in the log.
    pub fn truncate(&mut self, is_chosen: impl Fn(&str) -> bool, count: usize) {
        let is_lite = |topic: &str| topic.starts_with(names::LITE_QUEUE_PREFIX);
        self.take_from_queues(
            |topic| is_chosen(topic) && !is_lite(topic),
            |queue| queue.entries.split_off(queue.entries.len().saturating_sub(count)),
        );
        // A lite topic loses whatever its parent has lost.
        let is_kept =
            |entry: &Entry| self.log.binary_search_by_key(&entry.log_offset, |own| own.log_offset).is_ok();
        for (_, queues) in self.topics.iter_mut().filter(|(topic, _)| is_lite(topic)) {
            queues.values_mut().for_each(|queue| queue.entries.retain(is_kept));
        }
    }

    fn take_from_queues(
        &mut self,
        is_chosen: impl Fn(&str) -> bool,
        take: impl Fn(&mut Queue) -> VecDeque<Entry>,
    ) {
        let chosen = self.topics.iter_mut().filter(|(topic, _)| is_chosen(topic));
        let mut taken = FxHashSet::default();
        for entry in chosen.flat_map(|(_, queues)| queues.values_mut()).flat_map(take) {
            taken.insert(entry.log_offset);
        }
        self.log.retain(|entry| !taken.contains(&entry.log_offset));
        self.bytes = self.log.iter().map(|entry| entry.raw.len() + INDEX_BYTES).sum();
    }

    fn queue(&self, topic: &str, queue_id: i32) -> Option<&Queue> {
        self.topics.get(topic)?.get(&queue_id)
    }

    /// From the first offset kept to the next that will be written.
    pub fn range(&self, topic: &str, queue_id: i32) -> Range<i64> {
        self.queue(topic, queue_id).map_or(0..0, Queue::range)
    }

    /// A queue's messages from `offset` on; none if that is out of range.
    pub fn tail(&self, topic: &str, queue_id: i32, offset: i64) -> impl Iterator<Item = &Entry> + use<'_> {
        let queue = self.queue(topic, queue_id).filter(|queue| queue.range().contains(&offset));
        queue.into_iter().flat_map(move |queue| queue.entries.range((offset - queue.min) as usize..))
    }

    pub fn read(&self, topic: &str, queue_id: i32, offset: i64, wanted: usize, filter: &Filter) -> Found {
        let tail = self.tail(topic, queue_id, offset).zip(0..).map(|(entry, index)| (offset + index, entry));
        Found::among(tail, offset, wanted, filter)
    }

    /// The first offset stored at or after `time`, or the end of the queue.
    pub fn search(&self, topic: &str, queue_id: i32, time: i64) -> i64 {
        self.queue(topic, queue_id).map_or(0, |queue| {
            queue.min + queue.entries.partition_point(|entry| entry.record().store_timestamp() < time) as i64
        })
    }

    /// A topic's records, by queue and offset.
    pub fn entries(&self, topic: &str) -> impl Iterator<Item = &Entry> + use<'_> {
        let all = self.topics.get(topic).into_iter().flatten().flat_map(|(_, queue)| &queue.entries);
        let mut previous = None;
        all.filter(move |entry| previous.replace(entry.log_offset) != Some(entry.log_offset))
    }

    pub fn at(&self, log_offset: i64) -> Option<&Entry> {
        self.log.get(self.log.binary_search_by_key(&log_offset, |entry| entry.log_offset).ok()?)
    }

    pub fn log_range(&self) -> Range<i64> {
        self.log.front().map_or(self.log_end, |entry| entry.log_offset)..self.log_end
    }

    pub fn message_count(&self) -> usize {
        self.log.len()
    }
}

/// The body of a reply that carries these messages.
pub(super) fn join<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Bytes {
    match &entries.into_iter().map(|entry| &entry.raw).collect::<Vec<_>>()[..] {
        [only] => Bytes::clone(only),
        several => several.iter().map(|raw| &raw[..]).collect::<Vec<_>>().concat().into(),
    }
}
