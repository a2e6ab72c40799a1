//! Wall-clock time as envelopes carry it, in milliseconds since 1970, and the waits between retries.
//!
//! The time and the dice are the client's, so that they follow a test's paused clock and a simulation's seed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use liftmq_remoting::simulation;

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn epoch_millis(time: SystemTime) -> u64 {
    millis(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub(crate) fn now() -> u64 {
    epoch_millis(simulation::time_of_day())
}

pub(crate) fn time(epoch_millis: u64) -> SystemTime {
    // The year 9999, which every platform can represent.
    const LATEST: u64 = 253_402_300_799_000;
    UNIX_EPOCH + Duration::from_millis(epoch_millis.min(LATEST))
}

/// Zero once that time has come.
pub(crate) fn until(epoch_millis: u64) -> Duration {
    Duration::from_millis(epoch_millis.saturating_sub(now()))
}

/// From 0 up to 1.
pub(crate) fn random_fraction() -> f64 {
    simulation::random()
}

/// Doubles from `first` up to `longest`, and adds up to a quarter, so that nodes which failed together do
/// not retry together.
pub(crate) fn backoff(first: Duration, longest: Duration, earlier_failures: u32) -> Duration {
    first.saturating_mul(1 << earlier_failures.min(16)).min(longest).mul_f64(1.0 + random_fraction() / 4.0)
}
