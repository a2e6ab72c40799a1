//! Accepted messages, and the groups in which they travel.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use crate::model::{BatchResult, Entry, Error, ErrorKind, FailedSends, Outcome, ResultSlot, SendError};

/// Order keys and lite topics with a failed send. Messages queued behind one must not overtake it.
#[derive(Default)]
pub(crate) struct BrokenKeys(BTreeSet<String>);

impl BrokenKeys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, entry: &Entry) {
        self.0.extend(entry.message.ordering_key().map(str::to_owned));
    }

    pub fn holds_back(&self, entry: &Entry) -> bool {
        !self.is_empty() && entry.message.ordering_key().is_some_and(|key| self.0.contains(key))
    }

    pub fn error() -> Error {
        Error::new(ErrorKind::EarlierSendFailed, "an earlier message with the same order key failed")
    }
}

/// What earlier attempts have shown.
#[derive(Clone, Default)]
pub(crate) struct History {
    /// Failed attempts that count against `max_retries`.
    pub attempts: u32,
    /// All failed attempts, for the back-off.
    pub consecutive_failures: u32,
    /// Whether a broker may have the messages. Also true for as long as an attempt is in flight.
    pub ambiguous: bool,
    /// The index of the broker that failed last.
    pub avoid: Option<usize>,
    pub not_before: Option<Instant>,
    pub last_error: Option<Error>,
}

impl History {
    pub fn outcome(&self) -> Outcome {
        if self.ambiguous { Outcome::Unknown } else { Outcome::NotStored }
    }
}

/// Messages for one request. Members can leave it, but none join once it has been attempted.
pub(crate) struct Batch {
    pub entries: Vec<Entry>,
    pub result: Arc<BatchResult>,
    pub wire_size: usize,
    pub slots_used: u16,
    pub is_open: bool,
    pub created: Instant,
    /// No member's deadline is before this, or after `latest`.
    pub earliest: Instant,
    pub latest: Instant,
    pub history: History,
}

impl Batch {
    pub fn new(failures: Arc<dyn FailedSends>, capacity: usize, now: Instant, deadline: Instant) -> Self {
        Self {
            entries: Vec::with_capacity(capacity),
            result: BatchResult::new(failures),
            wire_size: 0,
            slots_used: 0,
            is_open: true,
            created: now,
            earliest: deadline,
            latest: deadline,
            history: History::default(),
        }
    }

    /// One flag says whether a batch's bodies are compressed, so either all are or none.
    #[inline]
    pub fn is_compressed(&self) -> bool {
        self.entries.first().is_some_and(|entry| entry.compressed.is_some())
    }

    /// Whether no body is still being compressed.
    pub fn is_ready(&self) -> bool {
        !self.is_compressed() || self.entries.iter().rev().all(Entry::is_ready)
    }

    /// The members that can share a request with the first, now that some bodies may have turned out not
    /// to shrink. Unless order matters, they are moved to the front. Any others must then be split off.
    pub fn gather_alike(&mut self) -> &[Entry] {
        if !self.is_compressed() {
            return &self.entries;
        }
        let has_shrunk = self.entries[0].compressed_body().is_some();
        let differs = |entry: &Entry| entry.compressed_body().is_some() != has_shrunk;
        if self.entries.iter().all(|entry| entry.message.order_hash.is_none()) {
            self.entries.sort_by_key(differs);
        }
        &self.entries[..self.entries.iter().position(differs).unwrap_or(self.entries.len())]
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) -> ResultSlot {
        let slot = self.slots_used;
        self.slots_used += 1;
        self.wire_size += entry.wire_size();
        self.earliest = self.earliest.min(entry.deadline);
        self.latest = self.latest.max(entry.deadline);
        let result = ResultSlot::new(&self.result, slot);
        self.entries.push(entry);
        self.entries.last_mut().expect("it was just pushed").slot = slot;
        result
    }

    /// Moves the first `count` members into a batch of their own, with the same history.
    pub fn split_front(&mut self, count: usize) -> Self {
        let mut front =
            Self::new(self.result.failures().clone(), count, self.created, self.entries[0].deadline);
        front.is_open = false;
        front.history = self.history.clone();
        for entry in self.entries.drain(..count) {
            self.wire_size -= entry.wire_size();
            self.result.redirect(entry.slot, front.push(entry));
        }
        front
    }

    /// The members' slots, unless they are simply 0, 1, 2 and so on.
    pub fn irregular_slots(&self) -> Option<Vec<u16>> {
        (self.entries.len() != usize::from(self.slots_used))
            .then(|| self.entries.iter().map(|entry| entry.slot).collect())
    }

    /// Fails the members for which `verdict` has an error, in order.
    pub fn fail_where(&mut self, outcome: Outcome, mut verdict: impl FnMut(&mut Entry) -> Option<Error>) {
        for mut entry in std::mem::take(&mut self.entries) {
            match verdict(&mut entry) {
                None => self.entries.push(entry),
                Some(error) => {
                    self.wire_size -= entry.wire_size();
                    self.result.fail(entry.slot, SendError::new(entry.message, error, outcome));
                }
            }
        }
        let deadlines = || self.entries.iter().map(|entry| entry.deadline);
        self.earliest = deadlines().min().unwrap_or(self.latest);
        self.latest = deadlines().max().unwrap_or(self.latest);
    }
}

/// However the producer stops, even with its runtime, every send ends.
impl Drop for Batch {
    fn drop(&mut self) {
        if self.result.stored().is_none() && !self.entries.is_empty() {
            let error = Error::new(ErrorKind::WrongState, "the producer shut down before the send ended");
            self.fail_where(self.history.outcome(), |_| Some(error.clone()));
        }
    }
}
