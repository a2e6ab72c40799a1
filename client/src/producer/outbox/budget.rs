//! Bounds the sends that are pending, and gives their room back as they end.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::batch::{Batch, BrokenKeys};
use super::lane::{Lane, Load};
use super::plan::why_late;
use super::topic::Topic;
use crate::model::{Entry, Error, Outcome};
use crate::settings::ProducerOptions;

/// The lanes pinned to one broker may together hold this many times what remains free.
const BROKER_SHARE: usize = 4;

/// What some messages that precede the same flush take from the budget.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    messages: usize,
    bytes: usize,
    epoch: u32,
}

impl Tally {
    /// Nothing if a flush came between them.
    pub fn of(entries: &[Entry]) -> Option<Self> {
        let epoch = entries.first()?.epoch;
        let weight = |entry: &Entry| (entry.epoch == epoch).then(|| entry.weight());
        Some(Self { messages: entries.len(), bytes: entries.iter().map(weight).sum::<Option<_>>()?, epoch })
    }
}

/// What has been accepted and has not ended.
#[derive(Default)]
pub(crate) struct Budget {
    pub load: Load,
    /// Messages allowed beyond `max_pending_messages`.
    pub for_distance: usize,
    /// The part of it that cannot fail over, by broker index.
    pinned: Vec<Load>,
    /// The same messages, counted by the flush that they precede. The last count is the open one.
    epochs: VecDeque<usize>,
    first_epoch: u32,
}

impl Budget {
    /// A lane may hold no more than remains free, so that a stuck lane leaves room for the others. A
    /// stuck broker's many lanes could still each take half of what is left, so they also have a limit
    /// together.
    #[inline]
    pub fn has_room(&self, lane: Load, bytes: usize, options: &ProducerOptions) -> bool {
        let pinned = lane.broker.and_then(|broker| self.pinned.get(broker)).copied().unwrap_or_default();
        let spare_messages = lane.messages.max(pinned.messages / BROKER_SHARE);
        let spare_bytes = lane.bytes.max(pinned.bytes / BROKER_SHARE);
        self.load.messages == 0
            || (self.load.messages + spare_messages < options.max_pending_messages + self.for_distance
                && self.load.bytes + spare_bytes + bytes <= options.max_pending_bytes)
    }

    /// Notes that `entry` is joining the lane with this load.
    #[inline]
    pub fn pin(&mut self, lane: Load, entry: &Entry) {
        if let Some(broker) = lane.broker {
            if broker >= self.pinned.len() {
                self.pinned.resize(broker + 1, Load::default());
            }
            self.pinned[broker].add(entry.weight());
        }
    }

    #[inline]
    pub fn charge(&mut self, entry: &mut Entry) {
        self.load.add(entry.weight());
        match self.epochs.back_mut() {
            Some(count) => *count += 1,
            None => self.epochs.push_back(1),
        }
        entry.epoch = self.first_epoch.wrapping_add(self.epochs.len() as u32 - 1);
    }

    pub fn release(&mut self, lane: &mut Load, entry: &Entry) {
        self.release_tally(lane, Tally { messages: 1, bytes: entry.weight(), epoch: entry.epoch });
    }

    pub fn release_tally(&mut self, lane: &mut Load, Tally { messages, bytes, epoch }: Tally) {
        let pinned = lane.broker.map(|broker| &mut self.pinned[broker]);
        for load in [lane, &mut self.load].into_iter().chain(pinned) {
            load.remove(messages, bytes);
        }
        self.epochs[epoch.wrapping_sub(self.first_epoch) as usize] -= messages;
    }

    /// Marks off what has been accepted so far, and returns the mark.
    pub fn mark(&mut self) -> u32 {
        if self.epochs.back() != Some(&0) {
            self.epochs.push_back(0);
        }
        self.first_epoch.wrapping_add(self.epochs.len() as u32 - 1)
    }

    pub fn has_ended_before(&mut self, mark: u32) -> bool {
        while self.epochs.len() > 1 && self.epochs[0] == 0 {
            self.epochs.pop_front();
            self.first_epoch = self.first_epoch.wrapping_add(1);
        }
        self.load.messages == 0 || mark.wrapping_sub(self.first_epoch) as i32 <= 0
    }

    /// Fails the members of `batch` for which `verdict` has an error, and notes their order keys.
    pub fn fail_where(
        &mut self,
        lane: &mut Load,
        batch: &mut Batch,
        outcome: Outcome,
        broken: &mut BrokenKeys,
        mut verdict: impl FnMut(&mut Entry, &BrokenKeys) -> Option<Error>,
    ) {
        batch.fail_where(outcome, |entry| {
            verdict(entry, broken).inspect(|_| {
                broken.add(entry);
                self.release(lane, entry);
            })
        });
    }

    /// Fails what is queued in a lane behind a broken key.
    pub fn hold_back(&mut self, topic: &mut Topic, lane: usize, broken: BrokenKeys, now: Instant) {
        if !broken.is_empty() {
            self.sweep(topic, lane, broken, now);
        }
    }

    /// Fails what is queued in a lane past its deadline, or behind a broken key.
    pub fn sweep(&mut self, topic: &mut Topic, lane: usize, mut broken: BrokenKeys, now: Instant) {
        let Lane { queued, load, target, failed_at, .. } = &mut topic.lanes[lane];
        let (spread, route) = (&topic.spread, topic.route.as_deref().ok_or(topic.lookup_error.as_ref()));
        queued.retain_mut(|batch| {
            if batch.earliest <= now || !broken.is_empty() {
                let late = (batch.earliest <= now).then(|| why_late(target, spread, route, batch));
                *failed_at = late.as_ref().map_or(*failed_at, |_| Some(now));
                self.fail_where(load, batch, batch.history.outcome(), &mut broken, |entry, broken| {
                    let late = late.as_ref().filter(|_| entry.deadline <= now).cloned();
                    late.or_else(|| broken.holds_back(entry).then(BrokenKeys::error))
                });
            }
            !batch.entries.is_empty()
        });
    }
}
