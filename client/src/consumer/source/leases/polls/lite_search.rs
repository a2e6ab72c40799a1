//! When to have a broker search a consumer's lite topics for messages that it has passed over.

use std::time::Duration;

use tokio::time::Instant;

/// A broker keeps only 100 lite topics ready for a client, by default. After this many messages with no
/// break, there may be more that it has passed over.
const LONG_RUN: usize = 64;
/// It is then asked to search this many times, this far apart. It does not while its list is still long.
const AFTER_A_RUN: (u8, Duration) = (3, Duration::from_millis(200));
/// A broker forgets that a lite topic is ready if a pop meets the acknowledgement that made it so. So
/// acknowledgements are followed by a search, at most this often.
const AFTER_ACKS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct LiteSearch {
    /// The messages in the latest run of full pops.
    run: usize,
    left_after_run: u8,
    has_acks: bool,
    is_due_for_acks: bool,
    last_for_acks: Option<Instant>,
}

impl LiteSearch {
    /// Whether the next pop searches first, and how long it may be held.
    pub fn next_pop(&mut self, hold: Duration) -> (bool, Duration) {
        let is_after_run = self.left_after_run > 0;
        let searches = std::mem::take(&mut self.is_due_for_acks) || (is_after_run && self.run == 0);
        (searches, if is_after_run { hold.min(AFTER_A_RUN.1) } else { hold })
    }

    pub fn acknowledged(&mut self) {
        self.has_acks = true;
    }

    pub fn answered(&mut self, messages: usize, is_full: bool, now: Instant) {
        if is_full {
            self.run += messages;
        } else if std::mem::take(&mut self.run) >= LONG_RUN {
            self.left_after_run = AFTER_A_RUN.0;
        } else {
            self.left_after_run = self.left_after_run.saturating_sub(1);
        }
        if self.has_acks && self.last_for_acks.is_none_or(|last| now >= last + AFTER_ACKS) {
            (self.has_acks, self.is_due_for_acks, self.last_for_acks) = (false, true, Some(now));
        }
    }
}
