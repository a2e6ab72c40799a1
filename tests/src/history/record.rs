//! A history, and the lines that nodes write it in. Times are microseconds since the epoch.
//!
//! ```text
//! sent NUMBER plain|commit|rollback|KEY stored|unconfirmed|not_stored|unknown BEGAN ENDED
//! got NUMBER QUEUE handled|failed AT
//! issued COUNT     the producer has begun its last send
//! rerouted         the ordered topic's queue list changed
//! stalled MICROS   the machine gave the producer no CPU for this long
//! note TEXT
//! ```

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

const NOTES_KEPT: usize = 60;

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970").as_micros() as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Plain,
    Ordered {
        key: u32,
    },
    Committed,
    /// Also a transaction that could not begin.
    RolledBack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored,
    Unconfirmed,
    NotStored,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// Counts from 0, in the order in which the sends were made.
    pub number: u64,
    pub kind: Kind,
    pub outcome: Outcome,
    pub began: u64,
    pub ended: u64,
}

impl Sent {
    pub fn must_arrive(&self) -> bool {
        self.kind != Kind::RolledBack && matches!(self.outcome, Outcome::Stored | Outcome::Unconfirmed)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub number: u64,
    /// Equal for deliveries from one queue.
    pub queue: usize,
    pub is_handled: bool,
    pub at: u64,
}

/// A time during which faults were in force.
#[derive(Clone, Debug)]
pub struct Outage {
    pub faults: String,
    pub began: u64,
    pub healed: u64,
}

/// The name server began to list another master.
#[derive(Clone, Debug)]
pub struct Election {
    pub cause: String,
    pub struck: u64,
    pub listed: u64,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub send_timeout: Duration,
    pub keys: u32,
    pub sends: Vec<Sent>,
    pub issued: Option<u64>,
    pub deliveries: Vec<Delivery>,
    /// The number in each record that the brokers held at the end, read without the client.
    pub on_brokers: Option<Vec<u64>>,
    pub outages: Vec<Outage>,
    pub elections: Vec<Election>,
    pub is_rerouted: bool,
    /// When the producer saw its keys move, if it said.
    pub reroutes: Vec<u64>,
    /// A proxy moves keys by its own view of the route, which the producer may never see.
    pub is_grpc: bool,
    pub longest_stall: Duration,
    /// The latest, to explain a failure.
    pub notes: VecDeque<String>,
    queues: Vec<String>,
}

impl History {
    pub(crate) fn new(send_timeout: Duration, keys: u32) -> Self {
        Self { send_timeout, keys, ..Self::default() }
    }

    /// Returns `None` for a line that is not in the format.
    pub(super) fn add(&mut self, line: &str) -> Option<()> {
        let mut words = line.split(' ');
        let mut word = || words.next();
        match word()? {
            "sent" => self.sends.push(Sent {
                number: word()?.parse().ok()?,
                kind: match word()? {
                    "plain" => Kind::Plain,
                    "commit" => Kind::Committed,
                    "rollback" => Kind::RolledBack,
                    key => Kind::Ordered { key: key.parse().ok()? },
                },
                outcome: match word()? {
                    "stored" => Outcome::Stored,
                    "unconfirmed" => Outcome::Unconfirmed,
                    "not_stored" => Outcome::NotStored,
                    "unknown" => Outcome::Unknown,
                    _ => return None,
                },
                began: word()?.parse().ok()?,
                ended: word()?.parse().ok()?,
            }),
            "got" => {
                let (number, queue) = (word()?.parse().ok()?, self.queue_index(word()?));
                let (is_handled, at) = (word()? == "handled", word()?.parse().ok()?);
                self.deliveries.push(Delivery { number, queue, is_handled, at });
            }
            "issued" => self.issued = Some(word()?.parse().ok()?),
            "rerouted" => {
                self.is_rerouted = true;
                self.reroutes.extend(word().and_then(|at| at.parse::<u64>().ok()));
            }
            "stalled" => {
                self.longest_stall = self.longest_stall.max(Duration::from_micros(word()?.parse().ok()?));
            }
            "note" => {
                if self.notes.len() == NOTES_KEPT {
                    self.notes.pop_front();
                }
                self.notes.push_back(line.to_owned());
            }
            _ => return None,
        }
        Some(())
    }

    fn queue_index(&mut self, name: &str) -> usize {
        self.queues.iter().position(|known| known == name).unwrap_or_else(|| {
            self.queues.push(name.to_owned());
            self.queues.len() - 1
        })
    }
}
