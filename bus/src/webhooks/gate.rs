//! Limits the requests to one webhook, and keeps deliveries from piling up behind a bad one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Gate {
    slots: Semaphore,
    /// Nothing has succeeded since a request failed, or a wait for a slot did.
    is_stalled: AtomicBool,
}

impl Gate {
    pub fn new(concurrency: usize) -> Self {
        Self { slots: Semaphore::new(concurrency), is_stalled: AtomicBool::new(false) }
    }

    /// None means that the delivery should wait on the broker instead.
    pub async fn enter(&self) -> Option<SemaphorePermit<'_>> {
        if self.is_stalled.load(Ordering::Relaxed) {
            return self.slots.try_acquire().ok();
        }
        let slot = tokio::time::timeout(LONGEST_WAIT, self.slots.acquire()).await;
        slot.inspect_err(|_| self.note(false)).ok()?.ok()
    }

    pub fn note(&self, has_succeeded: bool) {
        self.is_stalled.store(!has_succeeded, Ordering::Relaxed);
    }
}
