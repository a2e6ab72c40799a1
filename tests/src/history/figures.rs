//! What the faults cost, in a history.

use std::fmt;
use std::time::Duration;

use super::{History, Kind, Outcome};

#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub sends: usize,
    /// Sends with no receipt.
    pub failed: usize,
    pub failed_ordered: usize,
    /// Records beyond a message's first, which a repeated send or commit leaves.
    pub extra_copies: u64,
    /// Accepted deliveries beyond a message's first.
    pub duplicates: u64,
    /// For each outage, how long after its end the last trace of it was seen: the first delivery of a
    /// message from before that end, or the start of a send that failed before the next outage.
    pub recoveries: Vec<Duration>,
}

impl History {
    pub fn figures(&self) -> Figures {
        let mut figures =
            Figures { recoveries: vec![Duration::ZERO; self.outages.len()], ..Figures::default() };
        for fate in self.fates(&mut Vec::new()) {
            let Some(sent) = fate.sent else { continue };
            let has_failed = sent.outcome != Outcome::Stored;
            figures.sends += 1;
            figures.failed += usize::from(has_failed);
            figures.failed_ordered += usize::from(has_failed && matches!(sent.kind, Kind::Ordered { .. }));
            figures.extra_copies += u64::from(fate.copies.saturating_sub(1));
            figures.duplicates += u64::from(fate.times_handled.saturating_sub(1));

            let mut trace = |index: usize, at: u64| {
                let after = Duration::from_micros(at.saturating_sub(self.outages[index].healed));
                figures.recoveries[index] = figures.recoveries[index].max(after);
            };
            let next = self.outages.partition_point(|outage| outage.healed < sent.began);
            if has_failed && next > 0 && self.outages.get(next).is_none_or(|outage| sent.ended < outage.began)
            {
                trace(next - 1, sent.began);
            }
            // An abandoned transaction waits for the broker's timer, fault or no fault.
            if let Some(at) =
                fate.first_delivered.filter(|_| next < self.outages.len() && sent.kind != Kind::Committed)
            {
                trace(next, at);
            }
        }
        figures
    }
}

impl Figures {
    pub fn add(&mut self, other: Self) {
        self.sends += other.sends;
        self.failed += other.failed;
        self.failed_ordered += other.failed_ordered;
        self.extra_copies += other.extra_copies;
        self.duplicates += other.duplicates;
        self.recoveries.extend(other.recoveries);
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sends, failed, failed_ordered, extra_copies, duplicates, .. } = self;
        let mut recoveries = self.recoveries.clone();
        recoveries.sort();
        let at = |percent: usize| {
            recoveries
                .get((recoveries.len() * percent).div_ceil(100).saturating_sub(1))
                .copied()
                .unwrap_or_default()
        };
        write!(
            f,
            "{sends} sends, {failed} failed ({failed_ordered} ordered), {extra_copies} extra copies stored, \
             {duplicates} duplicates handled; recovery from {} outages: median {:.2?}, 90 % {:.2?}, worst {:.2?}",
            recoveries.len(),
            at(50),
            at(90),
            at(100),
        )
    }
}
