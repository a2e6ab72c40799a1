//! How old a heartbeat is when it is read. It does no I/O, and is handed the time.
//!
//! A node that has been cut off reads old heartbeats, which must not give the dead a new lease. Their age
//! shows in the time at which the broker stored them, but that is by the broker's clock.

use std::time::Duration;

/// How far this node's clock is ahead of one broker's, in milliseconds.
#[derive(Default)]
pub(super) struct Skew(i64);

impl Skew {
    /// `sent_at` is known for this node's own heartbeats. Nothing is stored before it is sent or after it
    /// is read, and those two bounds correct the skew, also after either clock has jumped.
    pub fn age(&mut self, sent_at: Option<u64>, stored_at: u64, now: u64) -> Duration {
        let since_stored = |time: u64| time.wrapping_sub(stored_at) as i64;
        self.0 = self.0.max(sent_at.map_or(i64::MIN, since_stored)).min(since_stored(now));
        Duration::from_millis(since_stored(now).abs_diff(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000;

    #[test]
    fn a_heartbeat_has_its_true_age_whatever_the_brokers_clock() {
        for broker in [9 * HOUR, 10 * HOUR, 11 * HOUR] {
            let (mut skew, ours) = (Skew::default(), 10 * HOUR);
            assert!(skew.age(Some(ours), broker + 5, ours + 10).as_millis() <= 10);
            assert!(skew.age(None, broker + 1000, ours + 1005).as_millis() <= 10);
            assert!(skew.age(None, broker + 2000, ours + 9000).as_millis().abs_diff(7000) <= 10);
        }
    }

    #[test]
    fn a_heartbeat_that_was_slow_to_be_stored_ages_no_other() {
        let mut skew = Skew::default();
        skew.age(Some(HOUR), HOUR + 8000, HOUR + 8005);
        assert_eq!(skew.age(None, HOUR + 8010, HOUR + 8015), Duration::from_millis(5));
    }
}
