//! Decides who gets which message next, for every kind of consumer. It does no I/O and reads no clock.
//!
//! A source [opens](Deliverer::open) a queue and [adds](Deliverer::add) pages to it, as far as there is
//! [room](Deliverer::room_to_fetch). Workers or the application [claim](Deliverer::claim) messages and
//! [settle](Deliverer::settle) them. The source then learns how far the queue is finished, and which
//! failed messages to take back to the broker.

mod activity;
mod batches;
mod budget;
mod calls;
mod hand_over;
mod keys;
#[cfg(test)]
mod order_tests;
mod pages;
mod queue;
mod retry;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use activity::FailureStreak;
pub(crate) use activity::{ActivityReport, Counts};
use batches::NextBatch;
use budget::Budget;
use calls::Calls;
pub(crate) use calls::{BurstProgress, CallId};
use hand_over::Pace;
pub(crate) use hand_over::{Claim, Want};
pub(crate) use pages::PendingPages;
use queue::DeliveryQueue;
use retry::Retries;
pub(crate) use retry::{Failure, RetryDecision, RetryRules};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::Instant;
use workers::WorkerShares;

use crate::model::{ConsumerStats, Error, ErrorKind, Event, Generation, Queue, Received, Reject};
use crate::settings::ConsumerOptions;

/// How many messages, and how many bytes of them, are fetched ahead over all busy queues. More would leave the
/// processor's caches before they are handled. Each queue's part is kept within the next two bounds.
const PREFETCH_IN_ALL: usize = 4096;
const PREFETCH_BYTES: usize = 1536 * 1024;
const PREFETCH_EACH: (usize, usize) = (32, 512);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueId(u64);

/// What the driver has to do after a step, once it has let go of the lock.
#[derive(Default)]
pub(crate) struct Output {
    /// A message may be ready for a worker or a stream.
    pub wake_taker: bool,
    /// [`Deliverer::tick`] is due sooner than it last said.
    pub wake_timer: bool,
    pub wake_sources: Vec<Arc<Notify>>,
    pub events: Vec<Event>,
}

impl Output {
    fn wake(&mut self, queue: &DeliveryQueue) {
        if !self.wake_sources.last().is_some_and(|last| Arc::ptr_eq(last, &queue.source)) {
            self.wake_sources.push(queue.source.clone());
        }
    }
}

pub(crate) struct Deliverer {
    pub output: Output,
    pub stats: ConsumerStats,
    queues: FxHashMap<QueueId, DeliveryQueue>,
    last_id: u64,
    /// Queues that may have something to hand over, in turn.
    turns: VecDeque<QueueId>,
    /// Queues that have their share of the workers. They get only workers that no other queue wants.
    over_share: VecDeque<QueueId>,
    /// Queues that wait for room in the budget.
    starved: Vec<QueueId>,
    /// The first of them that holds nothing, and the weight of the page that it wants. Room is kept for
    /// it, or the other queues' smaller pages would always take the room first.
    first_starved: Option<(QueueId, usize)>,
    budget: Budget,
    /// Absent if the application takes the messages itself.
    workers: Option<WorkerShares>,
    calls: Calls,
    retries: Retries,
    rules: RetryRules,
    failures: Option<FailureStreak>,
    /// By route, for those whose batches are gathered.
    batches: BTreeMap<u32, NextBatch>,
    waits_in_vain: bool,
    pace: Option<Pace>,
    is_orderly_by_queue: bool,
    is_orderly_by_key: bool,
    max_span: usize,
    /// The messages are popped, so the source has to hear how each one ends.
    is_leased: bool,
    least_prefetch: usize,
    is_paused: bool,
    is_closed: bool,
}

/// What a source can see of one of its queues.
#[derive(Clone, Copy)]
pub(crate) struct QueueStatus {
    pub waiting: usize,
    pub running: usize,
    /// What its unfinished pages keep in memory.
    pub bytes: usize,
    /// A call has hung, or a message keeps failing with no way past it.
    pub is_stuck: bool,
}

impl Deliverer {
    pub fn new(options: &ConsumerOptions, now: Instant) -> Self {
        let routes = options.handlers.iter().flat_map(|handlers| &handlers.by_route).zip(0..);
        let batches = routes.filter_map(|(handler, route)| Some((route, NextBatch::new(handler, options)?)));
        Self {
            output: Output::default(),
            stats: ConsumerStats::default(),
            queues: FxHashMap::default(),
            last_id: 0,
            turns: VecDeque::new(),
            over_share: VecDeque::new(),
            starved: Vec::new(),
            first_starved: None,
            budget: Budget::new(options),
            workers: options.handlers.as_ref().map(|_| WorkerShares::new(options.concurrency)),
            calls: Calls::new(options.handler_timeout),
            retries: Retries::default(),
            rules: RetryRules::new(options),
            failures: None,
            batches: batches.collect(),
            waits_in_vain: batches::waits_in_vain(options),
            pace: options.rate_limit.map(|rate| Pace::new(rate, now)),
            is_orderly_by_queue: options.is_orderly_by_queue(),
            is_orderly_by_key: options.is_orderly_by_key(),
            max_span: if options.is_orderly_by_key() { options.max_span } else { usize::MAX },
            is_leased: options.is_leased,
            least_prefetch: options.largest_batch().saturating_mul(2).max(PREFETCH_EACH.0),
            is_paused: false,
            is_closed: false,
        }
    }

    /// `source` is notified whenever the queue has something new for it.
    pub fn open(&mut self, queue: Queue, is_retry: bool, source: Arc<Notify>, now: Instant) -> QueueId {
        let mut queue = DeliveryQueue::new(queue, is_retry, self.is_orderly_by_key, source, now);
        queue.is_leaving = self.is_closed;
        self.last_id += 1;
        self.queues.insert(QueueId(self.last_id), queue);
        self.workers.iter_mut().for_each(WorkerShares::queues_changed);
        QueueId(self.last_id)
    }

    /// Hands over only the queue's gaps from now on: the messages without which a commit would not cover
    /// all that has been handled. Only order by key leaves any that are worth waiting for.
    pub fn leave(&mut self, id: QueueId) {
        self.scatter(id);
        open_queue(&mut self.queues, id).is_leaving = true;
    }

    /// Whether the queue has gaps that may yet be finished.
    pub fn is_closing_gaps(&self, id: QueueId) -> bool {
        let queue = &self.queues[&id];
        queue.has_gaps() && (queue.running > 0 || !self.is_paused)
    }

    /// Stops handing over the queue's messages, and cancels those that are out.
    pub fn revoke(&mut self, id: QueueId) {
        self.end_bursts();
        self.scatter(id);
        let queue = open_queue(&mut self.queues, id);
        self.output.wake(queue);
        queue.is_revoked = true;
        queue.generation.ended.cancel();
    }

    /// Forgets everything fetched and reserved. Results for its messages have no effect from now on.
    pub fn restart(&mut self, id: QueueId) {
        self.end_bursts();
        self.scatter(id);
        self.retries.forget(id);
        self.first_starved.take_if(|(first, _)| *first == id);
        let queue = open_queue(&mut self.queues, id);
        let next = Generation::new(queue.generation.queue.clone());
        std::mem::replace(&mut queue.generation, next).ended.cancel();
        if queue.is_revoked {
            queue.generation.ended.cancel();
        }
        queue.pages.clear().for_each(|weight| self.budget.release(&mut queue.usage, weight));
        self.budget.unreserve(&mut queue.usage, usize::MAX);
        queue.waiting.clear();
        queue.failures.clear();
        queue.lanes.iter_mut().for_each(|lanes| lanes.clear());
        (queue.set_aside, queue.stuck_on, queue.last_started) = (0, None, None);
        (queue.restarts, queue.running_before_restart) = (queue.restarts.wrapping_add(1), queue.running);
        self.feed_starved();
    }

    pub fn remove(&mut self, id: QueueId) {
        self.restart(id);
        self.queues.remove(&id);
        self.workers.iter_mut().for_each(WorkerShares::queues_changed);
        // The workers that were kept free for it may go to others now.
        while let Some(id) = self.over_share.pop_front() {
            self.queues.entry(id).and_modify(|queue| queue.is_in_over_share = false);
            self.offer(id);
        }
    }

    pub fn generation(&self, id: QueueId) -> &Arc<Generation> {
        &self.queues[&id].generation
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn status(&self, id: QueueId) -> QueueStatus {
        let queue = &self.queues[&id];
        let (waiting, bytes) = (queue.waiting.len(), queue.usage.bytes());
        QueueStatus { waiting, running: queue.running, bytes, is_stuck: queue.is_stuck() }
    }

    pub fn pages(&self, id: QueueId) -> &PendingPages {
        &self.queues[&id].pages
    }

    pub fn waiting(&self, id: QueueId) -> impl Iterator<Item = &Received> {
        self.queues[&id].waiting.iter()
    }

    pub fn set_valid_until(&mut self, id: QueueId, until: Instant) {
        open_queue(&mut self.queues, id).valid_until = Some(until);
        self.offer(id);
    }

    /// Whether to ask for a reply of about this `weight`, beyond the `expected` messages that are on
    /// their way. If not, the source is woken once that may have changed.
    /// `for_distance` is how many more the source needs ahead, as its broker is far away.
    pub fn room_to_fetch(
        &mut self,
        id: QueueId,
        expected: usize,
        for_distance: usize,
        weight: usize,
    ) -> bool {
        let busy_queues = (self.turns.len() + self.over_share.len()).max(1);
        let queue = open_queue(&mut self.queues, id);
        let share = PREFETCH_IN_ALL.min(PREFETCH_BYTES / queue.pages.message_weight().max(1)) / busy_queues;
        let prefetch = share.min(PREFETCH_EACH.1).max(self.least_prefetch).saturating_add(for_distance);
        if queue.waiting.len() + expected >= prefetch {
            queue.refill_at = Some(prefetch / 2);
            return false;
        }
        queue.is_at_span = self.is_orderly_by_key && queue.pages.span() + expected >= self.max_span;
        if queue.is_at_span {
            self.report_if_held_up(id, "max_span");
            return false;
        }
        // Once no message waits for a worker, no more room may come, so none is kept.
        let kept_for = self.first_starved.filter(|(first, _)| *first != id && !self.turns.is_empty());
        let has_room = self.budget.has_room(&queue.usage, weight, kept_for.map(|(_, weight)| weight));
        if has_room {
            self.first_starved.take_if(|(first, _)| *first == id);
        } else if queue.usage.is_empty() {
            self.first_starved.get_or_insert((id, weight));
        }
        if !has_room && kept_for.is_some() {
            self.budget.note_kept_room();
        }
        if !has_room && !std::mem::replace(&mut queue.is_starved, true) {
            self.starved.push(id);
        }
        queue.is_held_up &= !has_room;
        if !has_room && self.is_orderly_by_key {
            self.report_if_held_up(id, "max_buffered_bytes");
        }
        has_room
    }

    /// A stuck key has held up only itself so far. Says so when this `limit` makes the rest wait too.
    fn report_if_held_up(&mut self, id: QueueId, limit: &str) {
        let queue = open_queue(&mut self.queues, id);
        if !queue.is_held_up
            && queue.waiting.is_empty()
            && queue.is_stuck()
            && let Some(first) = queue.pages.first_unfinished()
        {
            queue.is_held_up = true;
            let span = queue.pages.span();
            let text = format!(
                "its other keys now wait too, as the {span} messages fetched from there on reach `{limit}`"
            );
            let (queue, error) = (first.queue().clone(), Error::new(ErrorKind::Handler, text));
            self.output.events.push(Event::QueueStuck { queue, offset: first.offset(), error });
        }
    }

    /// Sets room aside for a reply of about this `weight`. Returns what to [`unreserve`](Self::unreserve).
    pub fn reserve(&mut self, id: QueueId, weight: usize) -> usize {
        self.budget.reserve(&mut open_queue(&mut self.queues, id).usage, weight)
    }

    pub fn unreserve(&mut self, id: QueueId, reserved: usize) {
        self.budget.unreserve(&mut open_queue(&mut self.queues, id).usage, reserved);
    }

    /// Whether a page that has arrived may be kept. `reserved` is what had been set aside for it.
    pub fn admits(&self, id: QueueId, weight: usize, reserved: usize) -> bool {
        self.budget.admits(&self.queues[&id].usage, weight, reserved)
    }

    /// How many more pages of this `weight` the budget has room for, beside `other` bytes.
    pub fn pages_that_fit(&self, weight: usize, other: usize) -> usize {
        self.budget.pages_that_fit(weight, other)
    }

    /// Takes a page's messages. `weight` is the memory that it keeps alive, and `reject` picks out those
    /// that fail without being handed over. A message with a corrupt body always does.
    pub fn add(
        &mut self,
        id: QueueId,
        messages: impl Iterator<Item = Received>,
        weight: usize,
        reject: impl Fn(&Received) -> Option<Reject>,
        now: Instant,
    ) {
        let (queue, mut rejected) = (open_queue(&mut self.queues, id), Vec::new());
        for message in messages {
            if message.index == 0 {
                self.stats.fetched_messages += message.page.items.len() as u64;
                queue.activity.minute.at(now).fetched += message.page.items.len() as u64;
                queue.pages.push(message.page.clone(), weight);
                self.budget.hold(&mut queue.usage, weight);
            }
            let reject = message.item().flaw().cloned().map(Reject::unreadable).or_else(|| reject(&message));
            let message = match &mut queue.lanes {
                Some(lanes) if reject.is_some() => Some(lanes.pass(message)),
                Some(lanes) => lanes.admit(message),
                None => Some(message),
            };
            let Some(message) = message else { continue };
            match reject {
                Some(reject) => rejected.push((message, reject)),
                None => queue.waiting.push_back(message),
            }
        }
        for (message, reject) in rejected {
            // Or later messages of its key could follow earlier ones into their batch.
            if self.is_orderly_by_key {
                self.scatter(id);
            }
            self.fail(id, message, reject, now);
        }
        self.offer(id);
        self.feed_starved();
    }

    /// Takes back a leased page that waits for a call, or for a retry. Returns whether it did.
    pub fn withdraw(&mut self, id: QueueId, page: u64) -> bool {
        self.scatter(id);
        let queue = open_queue(&mut self.queues, id);
        let found = queue.waiting.iter().position(|message| message.page.number == page);
        let message = found
            .and_then(|at| queue.waiting.remove(at))
            .or_else(|| queue.lanes.as_mut()?.withdraw(queue.pages.leased(page)?.key, page))
            .or_else(|| self.retries.withdraw(id, page).inspect(|_| queue.set_aside -= 1));
        message.inspect(|message| self.finish(id, message, 1)).inspect(|_| self.offer(id)).is_some()
    }

    pub fn take_handled(&mut self, id: QueueId) -> Vec<u64> {
        std::mem::take(&mut open_queue(&mut self.queues, id).handled)
    }

    /// Marks `count` messages of a page as finished, from `first` on.
    #[inline]
    fn finish(&mut self, id: QueueId, first: &Received, count: usize) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        if let Some(lanes) = queue.lanes.as_mut().filter(|_| queue.pages.contains(first)) {
            lanes.finish(first.item().key, &mut queue.waiting);
        }
        let Some(weight) = queue.pages.finish(first, count) else { return };
        self.budget.release(&mut queue.usage, weight);
        // A queue that holds nothing has first call on the budget, and a lease's source may pop more.
        let has_span = queue.is_at_span && queue.pages.span() < self.max_span;
        queue.is_at_span &= !has_span;
        if self.is_leased || has_span || (queue.is_starved && queue.usage.bytes() == 0) {
            self.output.wake(queue);
        }
        self.feed_starved();
    }

    /// Wakes the queues that wait for room, once enough has been freed to be worth it.
    pub fn feed_starved(&mut self) {
        self.stats.buffered_bytes = self.budget.bytes() as u64;
        if !self.starved.is_empty() && self.budget.take_freed(self.turns.is_empty()) {
            for id in self.starved.drain(..) {
                if let Some(queue) = self.queues.get_mut(&id) {
                    queue.is_starved = false;
                    self.output.wake(queue);
                }
            }
        }
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.end_bursts();
        self.output.wake_taker = true;
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Hands over nothing more, but for [gaps](Self::leave).
    pub fn close(&mut self) {
        self.is_closed = true;
        Vec::from_iter(self.queues.keys().copied()).into_iter().for_each(|id| self.leave(id));
        self.end_bursts();
        self.output.wake_taker = true;
    }
}

/// Only a queue's source removes it, so for the source it is always there.
fn open_queue(queues: &mut FxHashMap<QueueId, DeliveryQueue>, id: QueueId) -> &mut DeliveryQueue {
    queues.get_mut(&id).expect("the queue is open")
}
