//! Holds a history against the promises.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::{Delivery, History, Kind, Outcome, Sent};

/// How late a result may be seen, on top of twice the longest time that the machine gave it no CPU.
const DEADLINE_SLACK: Duration = Duration::from_millis(500);

/// How long after a change of route its event may be heard.
const EVENT_DELAY_MICROS: u64 = DEADLINE_SLACK.as_micros() as u64;

/// A broken promise. Each names messages by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// It was reported stored, or is on a broker, and no handler accepted it.
    Lost(u64),
    /// It was reported stored, and no broker has it.
    Vanished(u64),
    /// It was never sent, or was reported not stored, and yet appeared.
    Phantom(u64),
    /// Its transaction was rolled back, and yet it appeared.
    RolledBack(u64),
    /// Of two stored messages with one key, `later` was handled first.
    Reordered {
        earlier: u64,
        later: u64,
    },
    NeverEnded(u64),
    EndedTwice(u64),
    Late {
        number: u64,
        took: Duration,
    },
    /// After the last fault, no send of this kind was stored.
    Stalled(Kind),
}

/// All that is known of one number.
#[derive(Clone, Copy, Default)]
pub(super) struct Fate {
    pub sent: Option<Sent>,
    pub copies: u32,
    pub first_delivered: Option<u64>,
    pub first_handled: Option<Delivery>,
    pub times_handled: u32,
}

impl History {
    pub fn violations(&self) -> Vec<Violation> {
        let mut found = Vec::new();
        let fates = self.fates(&mut found);
        let allowed = self.send_timeout + DEADLINE_SLACK + 2 * self.longest_stall;
        for (fate, number) in fates.iter().zip(0..) {
            let Some(sent) = fate.sent else {
                found.push(Violation::NeverEnded(number));
                continue;
            };
            let took = Duration::from_micros(sent.ended.saturating_sub(sent.began));
            if took > allowed {
                found.push(Violation::Late { number, took });
            }
            let has_appeared = fate.copies > 0 || fate.first_delivered.is_some();
            if has_appeared && sent.kind == Kind::RolledBack {
                found.push(Violation::RolledBack(number));
            } else if has_appeared && sent.outcome == Outcome::NotStored {
                found.push(Violation::Phantom(number));
            } else if sent.must_arrive() && fate.copies == 0 && self.on_brokers.is_some() {
                found.push(Violation::Vanished(number));
            } else if (has_appeared || sent.must_arrive()) && fate.first_handled.is_none() {
                found.push(Violation::Lost(number));
            }
        }
        self.check_order(&fates, &mut found);
        found.extend(self.stalled().into_iter().map(Violation::Stalled));
        found
    }

    /// By number. What fits no send goes to `found`.
    pub(super) fn fates(&self, found: &mut Vec<Violation>) -> Vec<Fate> {
        let count = self.issued.expect("the producer has stopped sending");
        let mut fates = vec![Fate::default(); count as usize];
        let mut note = |number: u64, update: &mut dyn FnMut(&mut Fate) -> Option<Violation>| {
            found.extend(fates.get_mut(number as usize).map_or(Some(Violation::Phantom(number)), update));
        };
        for sent in &self.sends {
            note(sent.number, &mut |fate| {
                fate.sent.replace(*sent).map(|_| Violation::EndedTwice(sent.number))
            });
        }
        for number in self.on_brokers.iter().flatten() {
            note(*number, &mut |fate| {
                fate.copies += 1;
                None
            });
        }
        for delivery in &self.deliveries {
            note(delivery.number, &mut |fate| {
                fate.first_delivered = Some(fate.first_delivered.unwrap_or(u64::MAX).min(delivery.at));
                fate.times_handled += u32::from(delivery.is_handled);
                if delivery.is_handled && fate.first_handled.is_none_or(|first| delivery.at < first.at) {
                    fate.first_handled = Some(*delivery);
                }
                None
            });
        }
        fates
    }

    /// A send of unknown outcome may appear late. Once keys have moved, order holds within each queue.
    fn check_order(&self, fates: &[Fate], found: &mut Vec<Violation>) {
        let mut previous = HashMap::new();
        for fate in fates {
            if let (Some(sent), Some(handled)) = (fate.sent, fate.first_handled)
                && let Kind::Ordered { key } = sent.kind
                && sent.must_arrive()
                && let Some((earlier, before)) = previous.insert(
                    (key, (self.is_rerouted || self.is_grpc).then_some(handled.queue)),
                    (sent, handled),
                )
                && handled.at < before.at
                && !self.straddle_a_move(&earlier, &sent)
            {
                found.push(Violation::Reordered { earlier: before.number, later: sent.number });
            }
        }
    }

    /// A proxy may put into one queue two sends that the producer has queued apart, as their key had moved.
    fn straddle_a_move(&self, earlier: &Sent, later: &Sent) -> bool {
        let is_between = |at: &u64| (earlier.began..later.began + EVENT_DELAY_MICROS).contains(at);
        self.is_grpc && later.began < earlier.ended && self.reroutes.iter().any(is_between)
    }

    /// The kinds of send, each key being one, of which none was stored since the last fault.
    pub(super) fn stalled(&self) -> Vec<Kind> {
        let healed = self.outages.last().map_or(0, |outage| outage.healed);
        let since = self.sends.iter().filter(|sent| sent.began > healed && sent.outcome == Outcome::Stored);
        let resumed: HashSet<_> = since.map(|sent| sent.kind).collect();
        let ordered = (0..self.keys).map(|key| Kind::Ordered { key });
        ordered.chain([Kind::Plain, Kind::Committed]).filter(|kind| !resumed.contains(kind)).collect()
    }

    /// Panics, with the faults and the nodes' last notes, if any promise is broken.
    #[track_caller]
    pub fn assert_sound(&self) {
        let violations = self.violations();
        assert!(
            violations.is_empty(),
            "{} violations, from {:?}\n{}\nunder {:#?}\n{}",
            violations.len(),
            &violations[..violations.len().min(20)],
            Vec::from_iter(violations.iter().take(3).map(|found| self.evidence(*found))).join("\n"),
            self.outages,
            Vec::from(self.notes.clone()).join("\n"),
        );
    }

    /// Shows whether two messages changed places on their way to the brokers, or from them.
    fn evidence(&self, violation: Violation) -> String {
        let Violation::Reordered { earlier, later } = violation else { return String::new() };
        let is_either = |number: u64| [earlier, later].contains(&number);
        let sends = Vec::from_iter(self.sends.iter().filter(|sent| is_either(sent.number)));
        let stored = self.on_brokers.iter().flatten().enumerate().filter(|(_, number)| is_either(**number));
        let deliveries = Vec::from_iter(self.deliveries.iter().filter(|got| is_either(got.number)));
        format!(
            "{sends:?}\nstored {:?}\n{deliveries:?}\nkeys moved at {:?}",
            Vec::from_iter(stored),
            self.reroutes
        )
    }
}
