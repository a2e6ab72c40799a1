//! Limits the requests to one webhook, and keeps deliveries from piling up behind a bad one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::model::clock;

const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Gate {
    slots: Semaphore,
    /// Nothing has succeeded since a request failed, or a wait for a slot did.
    is_stalled: AtomicBool,
    /// The time before which the endpoint has asked for no request.
    paused_until: AtomicU64,
}

impl Gate {
    pub fn new(concurrency: usize) -> Self {
        Self {
            slots: Semaphore::new(concurrency),
            is_stalled: AtomicBool::new(false),
            paused_until: AtomicU64::new(0),
        }
    }

    /// None means that the delivery should wait on the broker instead.
    pub async fn enter(&self) -> Option<SemaphorePermit<'_>> {
        let slot = if self.is_stalled.load(Ordering::Relaxed) {
            self.slots.try_acquire().ok()
        } else {
            let slot = tokio::time::timeout(LONGEST_WAIT, self.slots.acquire()).await;
            slot.inspect_err(|_| self.note(false)).ok()?.ok()
        };
        slot.filter(|_| self.paused_until().is_none())
    }

    pub fn pause_until(&self, time: u64) {
        self.paused_until.fetch_max(time, Ordering::Relaxed);
    }

    pub fn paused_until(&self) -> Option<u64> {
        Some(self.paused_until.load(Ordering::Relaxed)).filter(|time| *time > clock::now())
    }

    pub fn note(&self, has_succeeded: bool) {
        self.is_stalled.store(!has_succeeded, Ordering::Relaxed);
    }
}
