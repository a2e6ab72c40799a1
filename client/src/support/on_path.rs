//! Measures how much is on its way over a network: the rate times the round trip.

use std::time::Duration;

use tokio::time::Instant;

/// Replies come in bursts, so a rate is taken over at least this long.
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
/// The windows for a broker next door allow for this much of a round trip.
const NEXT_DOOR: Duration = Duration::from_millis(1);

/// A window must hold this much beyond what keeps both ends busy. It counts answers, so it does not
/// grow with what only queues at a slow server.
#[derive(Clone, Copy, Default)]
pub(crate) struct OnPath {
    messages: usize,
    since: Option<Instant>,
    answered: usize,
}

impl OnPath {
    /// `distance` is the path's quickest round trip.
    #[inline]
    pub fn answered(&mut self, messages: usize, distance: Duration, now: Instant) {
        let period = now.saturating_duration_since(*self.since.get_or_insert(now));
        if period >= distance.max(SHORTEST_PERIOD) {
            let periods = distance.saturating_sub(NEXT_DOOR).div_duration_f64(period);
            self.messages = (self.answered as f64 * periods).round() as usize;
            (self.since, self.answered) = (Some(now), 0);
        }
        self.answered += messages;
    }

    pub fn messages(&self) -> usize {
        self.messages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_the_rate_times_the_distance_and_falls_after_a_pause() {
        for (distance, expected) in [(Duration::from_millis(21), 2000), (Duration::from_micros(500), 0)] {
            let (mut path, mut now) = (OnPath::default(), Instant::now());
            for _ in 0..100 {
                now += Duration::from_millis(1);
                path.answered(100, distance, now);
            }
            assert_eq!(path.messages(), expected);
            path.answered(100, distance, now + Duration::from_secs(100));
            assert_eq!(path.messages(), 0);
        }
    }
}
