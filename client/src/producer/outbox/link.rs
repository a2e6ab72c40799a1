//! The producer's view of one broker: how much may be in flight, and what it adds to a message.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::topics::LaneId;
use crate::support::OnPath;

/// From this many requests on, a batch that can still grow waits for a reply. Many lanes then take
/// turns, rather than each sending a trickle.
const BUSY_FROM_REQUESTS: usize = 4;
/// With many lanes waiting, one request may be in flight for this many of them, so that they do not all
/// wait out each round trip.
const LANES_PER_REQUEST: usize = 32;
const FIRST_LIMIT: usize = 8;
const MAX_LIMIT: usize = 512;
/// The limit of bytes in flight: its least, its rise for each microsecond of the quickest reply, and its
/// most. That is enough to keep a distant broker busy. More would be encoded long before it is written,
/// and leave the processor's caches.
const BYTES_IN_FLIGHT: (usize, usize, usize) = (1024 * 1024, 4096, 8 * 1024 * 1024);
/// The window shrinks when replies take this much longer than the quickest. A broker turns a
/// request away as busy after 200 ms in its queue.
const QUEUEING_TOLERATED: Duration = Duration::from_millis(50);
/// How long the quickest reply is remembered, so that a path that became slower is not taken for load.
const BASELINE_LIFE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Link {
    pub window: Window,
    pub on_path: OnPath,
    /// The properties that this broker adds to a single send but not to a batch's messages, so the client
    /// has to. They are learnt from a reply, so the first message to a broker always goes alone.
    pub added: Option<Arc<str>>,
    /// Failures since the last success, which lengthen the time for which it is avoided.
    pub failures: u32,
    /// Lanes that gather messages while the broker is busy, each with the time when it leaves anyway.
    pub line: VecDeque<(LaneId, Instant)>,
}

impl Link {
    pub fn is_busy(&self) -> bool {
        self.window.requests >= BUSY_FROM_REQUESTS.max(self.line.len() / LANES_PER_REQUEST)
    }

    /// The first lane in line, if its turn has come.
    pub fn next_in_line(&mut self, now: Instant) -> Option<LaneId> {
        let (id, until) = *self.line.front()?;
        (until <= now || (!self.is_busy() && self.window.has_room()))
            .then(|| self.line.pop_front())
            .map(|_| id)
    }
}

/// Limits the requests in flight, so that a slow broker gives back-pressure rather than busy errors.
pub(crate) struct Window {
    limit: usize,
    requests: usize,
    bytes: usize,
    most_bytes: usize,
    /// The quickest reply, and when to forget it.
    quickest: Option<(Duration, Instant)>,
    shrunk_at: Option<Instant>,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            limit: FIRST_LIMIT,
            requests: 0,
            bytes: 0,
            most_bytes: BYTES_IN_FLIGHT.2,
            quickest: None,
            shrunk_at: None,
        }
    }
}

impl Window {
    pub fn is_empty(&self) -> bool {
        self.requests == 0
    }

    pub fn has_room(&self) -> bool {
        self.requests < self.limit && self.bytes < self.most_bytes
    }

    pub fn enter(&mut self, bytes: usize) {
        self.requests += 1;
        self.bytes += bytes;
    }

    pub fn leave(&mut self, bytes: usize) {
        self.requests -= 1;
        self.bytes -= bytes;
    }

    /// Notes a success, before its request leaves the window.
    pub fn answered(&mut self, sent: Instant, now: Instant) {
        let took = now - sent;
        let kept = self.quickest.filter(|(quickest, until)| *quickest < took && now < *until);
        let (quickest, _) = *self.quickest.insert(kept.unwrap_or_else(|| (took, now + BASELINE_LIFE)));
        let (least, per_microsecond, most) = BYTES_IN_FLIGHT;
        self.most_bytes =
            (least as u128 + per_microsecond as u128 * quickest.as_micros()).min(most as u128) as usize;
        // A lone request has not queued behind ours, so a narrower window would not have helped it.
        if took > quickest + QUEUEING_TOLERATED && self.requests > 1 {
            self.shrink(sent, now);
        } else if took < quickest + QUEUEING_TOLERATED / 2
            // It grows only when it is used, but a light load still undoes what a bad moment has done.
            && (self.requests * 2 >= self.limit || self.limit < FIRST_LIMIT)
        {
            self.limit = (self.limit + 1).min(MAX_LIMIT);
        }
    }

    /// Halves the window, once for all the requests that were in flight together.
    pub fn shrink(&mut self, sent: Instant, now: Instant) {
        if self.shrunk_at.is_none_or(|shrunk_at| sent >= shrunk_at) {
            self.limit = self.limit.div_ceil(2);
            self.shrunk_at = Some(now);
        }
    }
}

/// The links of all brokers, by their index.
#[derive(Default)]
pub(crate) struct Links(Vec<Link>);

impl Links {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn messages_on_path(&self) -> usize {
        self.0.iter().map(|link| link.on_path.messages()).sum()
    }

    /// When a lane in line has next waited long enough.
    pub fn next_turn(&self) -> Option<Instant> {
        self.0.iter().filter_map(|link| link.line.front()).map(|(_, until)| *until).min()
    }

    pub fn get(&mut self, broker: usize) -> &mut Link {
        if broker >= self.0.len() {
            self.0.resize_with(broker + 1, Link::default);
        }
        &mut self.0[broker]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills the window and answers everything in it after `took`.
    fn round(window: &mut Window, now: &mut Instant, took: Duration) {
        let sent = *now;
        *now += took;
        while window.has_room() {
            window.enter(1);
        }
        while !window.is_empty() {
            window.answered(sent, *now);
            window.leave(1);
        }
    }

    #[test]
    fn grows_while_replies_are_quick_and_halves_once_a_round_when_they_queue() {
        let (mut window, mut now) = (Window::default(), Instant::now());
        (0..30).for_each(|_| round(&mut window, &mut now, Duration::from_millis(1)));
        assert_eq!(window.limit, MAX_LIMIT);
        round(&mut window, &mut now, Duration::from_millis(120));
        assert_eq!(window.limit, MAX_LIMIT / 2);
    }

    #[test]
    fn a_longer_path_may_hold_more_bytes() {
        let has_room_beside_4_mib = |took| {
            let mut window = Window::default();
            round(&mut window, &mut Instant::now(), took);
            window.enter(4 * 1024 * 1024);
            window.has_room()
        };
        assert!(!has_room_beside_4_mib(Duration::from_micros(100)));
        assert!(has_room_beside_4_mib(Duration::from_millis(1)));
    }

    #[test]
    fn a_distant_broker_is_not_taken_for_a_loaded_one() {
        let (mut window, mut now) = (Window::default(), Instant::now());
        (0..30).for_each(|_| round(&mut window, &mut now, Duration::from_millis(150)));
        assert_eq!(window.limit, MAX_LIMIT);
    }
}
