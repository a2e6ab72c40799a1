//! The batches bound for one destination, in the order accepted.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::time::Instant;

use super::batch::Batch;
use crate::model::{Entry, FailedSends, Queue};
use crate::settings::ProducerOptions;

/// How far back an unordered message looks for a batch, past ones that cannot take it.
const LOOK_BACK: usize = 4;

/// How firmly a message is tied to the queue chosen for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Affinity {
    /// Goes elsewhere if the queue's broker fails.
    Preferred,
    Pinned,
    /// Pinned, with one request in flight: a broker can reorder requests, even from one connection.
    Ordered,
}

#[derive(Clone)]
pub(crate) enum Target {
    /// The topic's route is not known yet, or has no master.
    Unrouted,
    Any,
    Queue(Queue, Affinity),
}

/// An amount of the producer's budget.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub messages: usize,
    pub bytes: usize,
    /// For a lane whose messages can go to only one broker, that broker's index.
    pub broker: Option<usize>,
}

impl Load {
    #[inline]
    pub fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes;
    }

    #[inline]
    pub fn remove(&mut self, messages: usize, bytes: usize) {
        self.messages -= messages;
        self.bytes -= bytes;
    }
}

pub(crate) struct Lane {
    pub target: Target,
    pub queued: VecDeque<Batch>,
    /// Queued and in flight.
    pub load: Load,
    /// The broker index of each request in flight, with a count.
    in_flight: Vec<(usize, usize)>,
    /// Whether the lane is in the outbox's list of those with work.
    pub is_listed: bool,
    /// Whether it stands in a broker's line of lanes that wait for a reply.
    pub is_in_line: bool,
    /// Senders that wait for room take this lock in order of arrival, so that none overtakes another.
    pub turnstile: Arc<tokio::sync::Mutex<()>>,
    /// The size of the larger recent batches, which the next is given room for.
    pub usual_batch: usize,
    /// When the cluster last failed a send, unless one has been stored since.
    pub failed_at: Option<Instant>,
}

impl Lane {
    pub fn new(target: Target) -> Self {
        let broker = match &target {
            Target::Queue(queue, Affinity::Pinned | Affinity::Ordered) => Some(queue.host().index),
            _ => None,
        };
        Self {
            target,
            queued: VecDeque::new(),
            load: Load { broker, ..Load::default() },
            in_flight: Vec::new(),
            is_listed: false,
            is_in_line: false,
            turnstile: Arc::default(),
            usual_batch: 1,
            failed_at: None,
        }
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        Arc::strong_count(&self.turnstile) > 1
    }

    pub fn in_flight_to(&self, broker: usize) -> usize {
        self.in_flight.iter().find(|(index, _)| *index == broker).map_or(0, |(_, count)| *count)
    }

    pub fn has_any_in_flight(&self) -> bool {
        self.in_flight.iter().any(|(_, count)| *count > 0)
    }

    pub fn count_in_flight(&mut self, broker: usize, change: isize) {
        match self.in_flight.iter_mut().find(|(index, _)| *index == broker) {
            Some((_, count)) => *count = count.saturating_add_signed(change),
            None => self.in_flight.push((broker, 1)),
        }
    }

    /// The index of the batch that `entry` has to be pushed to, and whether that gives the dispatcher
    /// something new to consider.
    #[inline(always)]
    pub fn batch_for(
        &mut self,
        entry: &Entry,
        may_batch: bool,
        options: &ProducerOptions,
        failures: &Arc<dyn FailedSends>,
        now: Instant,
    ) -> (usize, bool) {
        let may_batch = may_batch && options.may_batch(&entry.message);
        self.load.add(entry.weight());
        let open = may_batch.then(|| self.open_batch_for(entry, options)).flatten();
        let index = open.unwrap_or_else(|| self.add_batch(may_batch, failures, now, entry.deadline));
        let batch = &mut self.queued[index];
        batch.is_open = may_batch
            && usize::from(batch.slots_used) + 1 < options.max_batch_messages
            && batch.wire_size + entry.wire_size() < options.max_batch_bytes;
        // The dispatcher looks only at a lane's first batch, so it is woken when that is new, full or
        // just closed.
        let is_news = if open.is_some() { index == 0 && !batch.is_open } else { index <= 1 };
        (index, is_news)
    }

    #[inline(always)]
    fn open_batch_for(&mut self, entry: &Entry, options: &ProducerOptions) -> Option<usize> {
        let keeps_order = entry.message.order_hash.is_some() || matches!(self.target, Target::Unrouted);
        for back in 1..=if keeps_order { 1 } else { LOOK_BACK } {
            let index = self.queued.len().checked_sub(back)?;
            let batch = &mut self.queued[index];
            if batch.is_open && batch.is_compressed() == entry.compressed.is_some() {
                batch.is_open = batch.wire_size + entry.wire_size() <= options.max_batch_bytes;
                return batch.is_open.then_some(index);
            }
        }
        None
    }

    #[inline(never)]
    fn add_batch(
        &mut self,
        may_batch: bool,
        failures: &Arc<dyn FailedSends>,
        now: Instant,
        deadline: Instant,
    ) -> usize {
        // Messages that cannot share batches make many small ones. The budget does not count a batch's
        // spare capacity, so that is kept small.
        let ahead = self.queued.back().map_or(usize::MAX, |batch| 2 * batch.entries.len());
        let capacity = if may_batch { self.usual_batch.min(ahead) } else { 1 };
        self.queued.push_back(Batch::new(failures.clone(), capacity, now, deadline));
        self.queued.len() - 1
    }
}
