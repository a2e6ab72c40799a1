//! Counts the messages that wait out a delay level, where a failed one spends most of its time.
//!
//! A broker keeps them in a topic of its own, and no request counts them by group. So they are read, and
//! what was read is remembered until the broker has delivered it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::try_join_all;
use liftmq_remoting::protocol::command::{GetDelayOffsets, GetTopicStats};
use liftmq_remoting::protocol::names::{RETRY_PREFIX, SCHEDULE_TOPIC};
use liftmq_remoting::protocol::properties::key;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::Session;
use super::messages::PAGE;
use crate::model::{Broker, Queue, Result};
use crate::support::Mutex;
use crate::wire::remoting::offset_of;

/// How much of one level a look reads, at most. The next look goes on from there.
const MOST_READ: (u64, usize) = (4096, 16 * 1024 * 1024);
/// How many stretches of retries are remembered for one level.
const MOST_STRETCHES: usize = 16_384;

/// By broker.
#[derive(Default)]
pub(super) struct Schedules(Mutex<BTreeMap<SmolStr, Arc<tokio::sync::Mutex<Schedule>>>>);

#[derive(Default)]
struct Schedule {
    /// When the last look began, and whether it read all there was. Callers who waited for it share it.
    looked: Option<(Instant, Result<bool>)>,
    levels: BTreeMap<u32, Level>,
}

#[derive(Default)]
struct Level {
    read_up_to: u64,
    /// Consecutive retries of one group, in order.
    stretches: VecDeque<(Range<u64>, SmolStr)>,
}

impl Level {
    fn keep_only(&mut self, waiting: &Range<u64>) {
        // The broker has lost messages, so the offsets may now be those of others.
        if self.read_up_to > waiting.end {
            *self = Self::default();
        }
        self.read_up_to = self.read_up_to.max(waiting.start);
        self.stretches.retain_mut(|(offsets, _)| {
            offsets.start = offsets.start.max(waiting.start);
            !offsets.is_empty()
        });
    }

    fn add(&mut self, offset: u64, group: &str) {
        match self.stretches.back_mut() {
            Some((offsets, last)) if offsets.end == offset && last == group => offsets.end += 1,
            _ => self.stretches.push_back((offset..offset + 1, group.into())),
        }
    }
}

impl Session {
    /// The offsets that still wait in each level's queue, by its id.
    pub(super) async fn delayed(&self, broker: &Broker) -> Result<BTreeMap<u32, Range<u64>>> {
        let remoting = &self.instance.remoting;
        // In this order, or a message that came and went in between would put a start past its end.
        let delivered = remoting.call_master(broker, &GetDelayOffsets {}).await?.0.offset_table;
        let stats = remoting.call_master(broker, &GetTopicStats { topic: SCHEDULE_TOPIC.into() }).await?.0;
        let waiting = stats.offset_table.0.into_iter().map(|(queue, range)| {
            let delivered = delivered.get(&queue.queue_id.saturating_add(1)).copied().unwrap_or(0);
            let end = offset_of(range.max_offset);
            (queue.queue_id.max(0) as u32, offset_of(delivered.max(range.min_offset)).min(end)..end)
        });
        Ok(waiting.collect())
    }

    /// How many of a group's retries are not yet due, and whether that is all of them.
    pub(super) async fn delayed_retries(&self, broker: &Arc<Broker>, group: &str) -> Result<(u64, bool)> {
        let asked = Instant::now();
        let schedule = self.schedules.0.lock().entry(broker.name.clone()).or_default().clone();
        let mut schedule = schedule.lock().await;
        let is_whole = match &schedule.looked {
            Some((began, result)) if *began > asked => result.clone(),
            _ => {
                let looked = (Instant::now(), self.read_levels(broker, &mut schedule.levels).await);
                schedule.looked.insert(looked).1.clone()
            }
        }?;
        let stretches = schedule.levels.values().flat_map(|level| &level.stretches);
        let own = stretches.filter(|(_, owner)| owner == group);
        Ok((own.map(|(offsets, _)| offsets.end - offsets.start).sum(), is_whole))
    }

    async fn read_levels(&self, broker: &Arc<Broker>, levels: &mut BTreeMap<u32, Level>) -> Result<bool> {
        let waiting = self.delayed(broker).await?;
        waiting.iter().for_each(|(id, waiting)| levels.entry(*id).or_default().keep_only(waiting));
        levels.retain(|id, _| waiting.contains_key(id));
        let mut reads = Vec::new();
        for (id, level) in levels {
            let queue = Queue::on(broker, SCHEDULE_TOPIC, SCHEDULE_TOPIC, *id);
            reads.push(self.read_level(queue, level, waiting[id].end));
        }
        Ok(try_join_all(reads).await?.into_iter().all(|is_whole| is_whole))
    }

    async fn read_level(&self, queue: Queue, level: &mut Level, end: u64) -> Result<bool> {
        let (stop_at, mut bytes) = (end.min(level.read_up_to + MOST_READ.0), 0);
        while level.read_up_to < stop_at && bytes < MOST_READ.1 && level.stretches.len() < MOST_STRETCHES {
            let (records, next) = self.pull(&queue, level.read_up_to, PAGE).await?;
            for (offset, record) in &records {
                let Ok(record) = record else { continue };
                bytes += record.size();
                let due_in = record.property(key::REAL_TOPIC).unwrap_or_default();
                due_in.strip_prefix(RETRY_PREFIX).into_iter().for_each(|group| level.add(*offset, group));
            }
            if next <= level.read_up_to {
                break;
            }
            level.read_up_to = next;
        }
        Ok(level.read_up_to >= end)
    }
}
