//! POP checkpoints: the receipts with which a popped message is acknowledged or extended.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use super::command::{PopLiteReply, PopReply};
use super::properties::key;
use super::{DecodeError, Record, names};

/// The `revive_queue` of an ordered pop.
pub const ORDERED: i32 = 999;

/// Which topic a popped message was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Source {
    Topic = 0,
    RetryV1 = 1,
    RetryV2 = 2,
}

impl Source {
    /// Tells the source from the topic in a record.
    pub fn of(record_topic: &str) -> Self {
        match record_topic.starts_with(names::RETRY_PREFIX) {
            false => Self::Topic,
            true if record_topic.contains('+') => Self::RetryV2,
            true => Self::RetryV1,
        }
    }

    /// The topic that an acknowledgement has to name.
    pub fn topic(self, group: &str, topic: &str) -> String {
        match self {
            Self::Topic => topic.to_owned(),
            Self::RetryV1 => format!("{}{group}_{topic}", names::RETRY_PREFIX),
            Self::RetryV2 => format!("{}{group}+{topic}", names::RETRY_PREFIX),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        [Self::Topic, Self::RetryV1, Self::RetryV2].get(text.parse::<usize>().ok()?).copied()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    /// The first offset of the pop that returned the message.
    pub start: i64,
    pub pop_time: i64,
    pub invisible_time: i64,
    pub revive_queue: i32,
    pub source: Source,
    pub broker_name: String,
    pub queue_id: i32,
    pub offset: i64,
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start, pop_time, invisible_time, revive_queue, source, broker_name, queue_id, offset } =
            self;
        let source = *source as u8;
        write!(
            f,
            "{start} {pop_time} {invisible_time} {revive_queue} {source} {broker_name} {queue_id} {offset}"
        )
    }
}

impl FromStr for Checkpoint {
    type Err = DecodeError;

    fn from_str(text: &str) -> Result<Self, DecodeError> {
        let mut words = text.split(' ');
        let mut parse = || {
            Some(Self {
                start: words.next()?.parse().ok()?,
                pop_time: words.next()?.parse().ok()?,
                invisible_time: words.next()?.parse().ok()?,
                revive_queue: words.next()?.parse().ok()?,
                source: Source::parse(words.next()?)?,
                broker_name: words.next()?.to_owned(),
                queue_id: words.next()?.parse().ok()?,
                offset: words.next()?.parse().ok()?,
            })
        };
        parse().ok_or_else(|| DecodeError::invalid("POP checkpoint", format!("{text:?}")))
    }
}

/// What a pop's reply says about each queue that it read.
#[derive(Debug, Default)]
pub struct PopInfo {
    starts: HashMap<(Source, i32), i64>,
    listed: Vec<(Source, i32, i64)>,
    /// Earlier deliveries of an ordered pop, by queue and offset, or for a whole queue.
    deliveries: HashMap<(Source, i32, Option<i64>), i32>,
}

impl PopInfo {
    pub fn parse(reply: &PopReply) -> Result<Self, DecodeError> {
        let mut info = Self::default();
        each_entry(&reply.start_offsets, |source, queue, start| {
            info.starts.insert((source, queue.parse().ok()?), start.parse().ok()?);
            Some(())
        })?;
        each_entry(&reply.message_offsets, |source, queue, offsets| {
            offsets.split(',').try_for_each(|offset| {
                info.listed.push((source, queue.parse().ok()?, offset.parse().ok()?));
                Some(())
            })
        })?;
        each_entry(&reply.order_counts, |source, key, count| {
            let (queue, offset) = match key.strip_prefix("qo").and_then(|key| key.split_once('%')) {
                Some((queue, offset)) => (queue, Some(offset.parse().ok()?)),
                None => (key, None),
            };
            info.deliveries.insert((source, queue.parse().ok()?, offset), count.parse().ok()?);
            Some(())
        })?;
        Ok(info)
    }

    /// The queue id and the offset of each popped message.
    pub fn listed(&self) -> impl Iterator<Item = (Source, i32, i64)> {
        self.listed.iter().copied()
    }

    pub fn start(&self, source: Source, queue_id: i32) -> Option<i64> {
        self.starts.get(&(source, queue_id)).copied()
    }

    /// How often an ordered pop has returned this message before.
    pub fn earlier_deliveries(&self, source: Source, queue_id: i32, offset: i64) -> Option<i32> {
        let lookup = |offset| self.deliveries.get(&(source, queue_id, offset)).copied();
        lookup(Some(offset)).or_else(|| lookup(None))
    }
}

/// Each message of a lite pop, with its checkpoint and how often it was delivered before.
pub fn lite_leases(
    reply: &PopLiteReply,
    broker_name: &str,
) -> Result<Vec<(Record, Checkpoint, i32)>, DecodeError> {
    let PopLiteReply { pop_time, invisible_time, revive_queue, .. } = *reply;
    let (mut rest, mut leases) = (reply.records.clone(), Vec::new());
    while !rest.is_empty() {
        let record = Record::split_from(&mut rest)?;
        // The record's own queue and offset are those in the parent topic.
        let offset = record.property(key::LITE_OFFSET).and_then(|offset| offset.parse().ok());
        let checkpoint = Checkpoint {
            start: 0,
            pop_time,
            invisible_time,
            revive_queue,
            source: Source::Topic,
            broker_name: broker_name.into(),
            queue_id: 0,
            offset: offset.ok_or_else(|| DecodeError::invalid("lite message", "it has no offset"))?,
        };
        leases.push((record, checkpoint, 0));
    }
    // A broker leaves out the counts of new messages that follow repeated ones, and the rest cannot be matched.
    if reply.order_counts.split(';').count() == leases.len() {
        for ((.., deliveries), entry) in leases.iter_mut().zip(reply.order_counts.split(';')) {
            *deliveries = entry.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0);
        }
    }
    Ok(leases)
}

fn each_entry(text: &str, mut read: impl FnMut(Source, &str, &str) -> Option<()>) -> Result<(), DecodeError> {
    for entry in text.split(';').filter(|entry| !entry.is_empty()) {
        let mut words = entry.split(' ');
        let mut parse = || read(Source::parse(words.next()?)?, words.next()?, words.next()?);
        parse().ok_or_else(|| DecodeError::invalid("POP offset information", format!("{entry:?}")))?;
    }
    Ok(())
}
