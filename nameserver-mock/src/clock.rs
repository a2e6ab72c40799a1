use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The wall clock plus what tests have skipped, in milliseconds since the epoch.
#[derive(Default)]
pub(crate) struct Clock {
    skipped: AtomicI64,
}

impl Clock {
    pub fn now(&self) -> i64 {
        self.adjust(wall_time())
    }

    /// Turns a time on a client's clock into one on this clock.
    pub fn adjust(&self, wall_time: i64) -> i64 {
        wall_time.saturating_add(self.skipped.load(Ordering::Relaxed))
    }

    pub fn advance(&self, by: Duration) {
        self.skipped.fetch_add(millis(by), Ordering::Relaxed);
    }
}

pub(crate) fn wall_time() -> i64 {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

/// Capped at a thousand years, so that adding the result to a time cannot overflow.
pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis().min(1000 * 365 * 86_400_000) as i64
}
