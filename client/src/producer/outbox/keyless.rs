//! Keeps a message with no key out of batches unless its queue is known to take one.
//!
//! A compacted topic refuses such a message when it comes alone. Within a batch, it confirms the message
//! and then drops it. Asking for the topic's settings would need a permission that producers may lack,
//! and does not work through a proxy, so a single send finds out.
//!
//! A plain topic becomes a compacted one only by being deleted and made again, and its offsets then start
//! again. So each reply whose offset follows the last one's shows that the answer still holds.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::model::{Entry, KeyInHeader, Kind, Queue};

/// The longest pause in a queue's sends. Over a longer one, other producers might fill a new queue up to
/// the old one's offset.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
/// With no offset to go by, only a pause that is too short for deleting a topic and making it again.
const BLINDLY_TRUSTED_FOR: Duration = Duration::from_millis(20);

/// What a request's reply says about messages with no key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyCheck {
    Nothing,
    /// It is one such message.
    Trial,
    /// It stands in for one that can only go as a batch. No broker stores it.
    Probe,
    /// The queue took them before, and had reached this offset.
    Trusted(u64),
}

struct Trust {
    until: Instant,
    /// The broker's. A new master may lack the last messages, so its offsets prove nothing.
    epoch: u32,
    end: u64,
}

/// By broker index and queue id.
#[derive(Default)]
pub(crate) struct Keyless(FxHashMap<(usize, u32), Trust>);

fn place(queue: &Queue) -> (usize, u32) {
    (queue.host().index, if queue.has_own_offsets() { queue.id() } else { 0 })
}

impl Keyless {
    /// How many of `entries` may leave together, and what the reply will say.
    #[inline]
    pub fn next_request(
        &self,
        entries: &[Entry],
        queue: &Queue,
        key_in_header: KeyInHeader,
        now: Instant,
    ) -> (usize, KeyCheck) {
        let broker = queue.host();
        // Messages of other kinds go alone, and their offsets may be another queue's.
        if broker.is_v5() == Some(false) || entries[0].message.kind() != Kind::Plain {
            return (entries.len(), KeyCheck::Nothing);
        }
        if let Some(trust) = self.0.get(&place(queue))
            && now < trust.until
            && trust.epoch == broker.epoch()
        {
            return (entries.len(), KeyCheck::Trusted(trust.end));
        }
        match entries.iter().position(lacks_key) {
            Some(0) if key_in_header.needs_batch_frame(&entries[..1]) => (1, KeyCheck::Probe),
            Some(0) => (1, KeyCheck::Trial),
            position => (position.unwrap_or(entries.len()), KeyCheck::Nothing),
        }
    }

    /// The queue has taken a request, at these `offsets` if the reply says.
    pub fn taken(&mut self, queue: &Queue, check: KeyCheck, offsets: Option<Range<u64>>, now: Instant) {
        let offsets = offsets.filter(|_| queue.has_own_offsets());
        let blindly = || BLINDLY_TRUSTED_FOR + queue.host().round_trip();
        let until = now + if offsets.is_some() { TRUSTED_FOR } else { blindly() };
        let Range { start, end } = offsets.unwrap_or_default();
        match (check, self.0.get_mut(&place(queue))) {
            (KeyCheck::Trial | KeyCheck::Probe, _) => {
                self.0.insert(place(queue), Trust { until, epoch: queue.host().epoch(), end });
            }
            (KeyCheck::Trusted(before), _) if start < before => self.forget(queue),
            (KeyCheck::Trusted(_), Some(trust)) => (trust.until, trust.end) = (until, trust.end.max(end)),
            _ => {}
        }
    }

    /// Forgets all the queues on the broker of `queue`.
    pub fn forget(&mut self, queue: &Queue) {
        self.0.retain(|(broker, _), _| *broker != queue.host().index);
    }
}

impl KeyCheck {
    /// Whether a batch that was confirmed at `first_offset` may have lost members to a new, compacted topic.
    #[inline]
    pub fn is_in_doubt(self, entries: &[Entry], first_offset: u64) -> bool {
        matches!(self, Self::Trusted(end) if first_offset < end) && entries.iter().any(lacks_key)
    }
}

/// To the broker, keys of only what Java calls white space are none.
fn lacks_key(entry: &Entry) -> bool {
    let is_blank = |character: char| match character {
        '\u{85}' | '\u{A0}' | '\u{2007}' | '\u{202F}' => false,
        other => other.is_whitespace() || ('\u{1C}'..='\u{1F}').contains(&other),
    };
    !entry.message.properties.surely_has_key() && entry.message.get_keys().flat_map(str::chars).all(is_blank)
}
