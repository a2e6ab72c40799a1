//! Batches that fill over time, and from several queues.
//!
//! Free workers move waiting messages into their route's next batch, which the first worker to find it
//! full or due takes. Until then its messages can be put back, as when their queue is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::pages::position;
use super::{Deliverer, QueueId, open_queue};
use crate::model::{Handler, Received};
use crate::settings::ConsumerOptions;
use crate::support::clock;

/// One route's next batch.
pub(super) struct NextBatch {
    size: usize,
    /// Without one, the batch takes from one queue and leaves at once.
    wait: Option<Duration>,
    by_queue: BTreeMap<QueueId, Vec<Received>>,
    count: usize,
    due: Option<Instant>,
    /// Another route's message waits for it, so it leaves as soon as no more can be gathered.
    is_in_the_way: bool,
}

impl NextBatch {
    /// None if the handler's calls are taken straight from a queue's waiting messages.
    pub fn new(handler: &Handler, options: &ConsumerOptions) -> Option<Self> {
        let is_gathered =
            handler.batch_size > 1 && (handler.batch_wait.is_some() || options.is_orderly_by_key());
        is_gathered.then(|| Self {
            size: handler.batch_size,
            wait: handler.batch_wait,
            by_queue: BTreeMap::new(),
            count: 0,
            due: None,
            is_in_the_way: false,
        })
    }

    fn is_ready(&self, now: Instant) -> bool {
        self.count >= self.size || self.due.is_some_and(|due| due <= now)
    }
}

/// Whether waiting cannot fill a batch: a broker gives no more of an ordered queue until what was popped
/// from it is acknowledged.
pub(super) fn waits_in_vain(options: &ConsumerOptions) -> bool {
    options.orderly && options.is_leased
}

impl Deliverer {
    /// Whether the queue's next message goes into a batch here.
    #[inline]
    pub(super) fn gathers(&self, id: QueueId) -> bool {
        !self.batches.is_empty() && self.batches.contains_key(&self.queues[&id].waiting[0].item().route)
    }

    /// Moves the queue's first waiting messages into their route's batch, which is not full.
    pub(super) fn gather(&mut self, id: QueueId, now: Instant) {
        let queue = open_queue(&mut self.queues, id);
        let route = queue.waiting[0].item().route;
        let batch = self.batches.get_mut(&route).expect("the route gathers");
        let part = batch.by_queue.entry(id).or_default();
        while batch.count < batch.size
            && queue.waiting.front().is_some_and(|next| next.item().route == route && queue.is_wanted(next))
            && let Some(message) = queue.waiting.pop_front()
        {
            queue.last_started = queue.last_started.max(Some(position(&message)));
            if let Some(lanes) = &mut queue.lanes {
                batch.is_in_the_way |= !lanes.let_follow(&message, &mut queue.waiting);
            }
            part.push(message);
            batch.count += 1;
        }
        if self.is_orderly_by_queue {
            queue.gathering_for = Some(route);
        }
        batch.is_in_the_way |= self.waits_in_vain || queue.is_leaving;
        if batch.due.is_none() {
            batch.due = Some(batch.wait.map_or(now, |wait| clock::after(now, wait)));
            self.output.wake_timer |= batch.due > Some(now) && batch.count < batch.size;
        }
        self.note_taken(id);
    }

    /// The route of a batch that is to leave now. `is_idle` says that no more can be gathered.
    #[inline]
    pub(super) fn ready_batch(&self, is_idle: bool, now: Instant) -> Option<u32> {
        if self.batches.is_empty() {
            return None;
        }
        let is_blocking = |route: u32, batch: &NextBatch| {
            let blocks =
                |id: &QueueId| self.queues[id].waiting.front().is_some_and(|next| next.item().route != route);
            batch.is_in_the_way || (self.is_orderly_by_queue && batch.by_queue.keys().any(blocks))
        };
        let ready = self.batches.iter().filter(|(route, batch)| {
            batch.count > 0 && (batch.is_ready(now) || (is_idle && is_blocking(**route, batch)))
        });
        ready.min_by_key(|(_, batch)| batch.due).map(|(route, _)| *route)
    }

    /// Empties a batch. Returns its messages by queue, but for queues that may no longer be ours.
    pub(super) fn take_batch(&mut self, route: u32, now: Instant) -> Vec<(QueueId, Vec<Received>)> {
        let ids = Vec::from_iter(self.batches[&route].by_queue.keys().copied());
        let mut parts = Vec::new();
        for id in ids {
            let part = self.take_part(route, id);
            if self.queues[&id].is_valid(now) {
                parts.push((id, part));
            } else {
                open_queue(&mut self.queues, id).put_back(part);
            }
        }
        parts
    }

    fn take_part(&mut self, route: u32, id: QueueId) -> Vec<Received> {
        let batch = self.batches.get_mut(&route).expect("the route gathers");
        let Some(part) = batch.by_queue.remove(&id) else { return Vec::new() };
        batch.count -= part.len();
        if batch.count == 0 {
            (batch.due, batch.is_in_the_way) = (None, false);
        }
        let queue = open_queue(&mut self.queues, id);
        queue.gathering_for = None;
        queue.lanes.iter_mut().for_each(|lanes| lanes.stop_following(&part, &mut queue.waiting));
        part
    }

    /// Has the queue's gathered messages wait in the queue again.
    pub(super) fn scatter(&mut self, id: QueueId) {
        while let Some(route) =
            self.batches.iter().find(|(_, batch)| batch.by_queue.contains_key(&id)).map(|(route, _)| *route)
        {
            let part = self.take_part(route, id);
            open_queue(&mut self.queues, id).put_back(part);
            self.offer(id);
        }
    }

    pub(super) fn has_gathered(&self) -> bool {
        self.batches.values().any(|batch| batch.count > 0)
    }

    /// Wakes a worker for a batch that is due, and returns when the next one is.
    pub(super) fn watch_batches(&mut self, now: Instant) -> Option<Instant> {
        self.output.wake_taker |= self.ready_batch(false, now).is_some();
        self.batches.values().filter_map(|batch| batch.due).filter(|due| now < *due).min()
    }
}
