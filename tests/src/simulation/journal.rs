//! What the clients of one run have seen, in the history checker's terms and beyond.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use liftmq::{ErrorKind, Event, Queue, Receipt, Received, SendError};
use tokio::time::Instant;

use crate::history::{Delivery, History, Kind, Outcome, Sent, workload};

/// The body of a message from before the groups started.
pub(super) const OLD: &str = "old";

/// A send that has begun.
#[derive(Clone, Copy)]
pub(super) struct Begun {
    pub number: u64,
    pub kind: Kind,
    pub at: Instant,
    /// Whether it has to succeed, once the faults are over.
    pub needs_only_live_servers: bool,
}

pub(super) struct Failure {
    pub send: Begun,
    pub ended: Instant,
    pub kind: ErrorKind,
    /// Whether a server's answer ended it.
    pub was_refused: bool,
    pub text: String,
}

/// The stored messages of one queue that no consumer has been given.
#[derive(Default)]
pub(super) struct Backlog {
    /// By number, with the time of the receipt.
    pub waiting: BTreeMap<u64, Instant>,
    pub last_delivery: Option<Instant>,
}

pub(super) struct Journal {
    origin: Instant,
    is_traced: bool,
    pub history: History,
    pub issued: u64,
    pub failures: Vec<Failure>,
    pub last_stored: Instant,
    pub backlogs: BTreeMap<Queue, Backlog>,
    delivered: BTreeSet<u64>,
    /// Stands for the application's database: whether each decided transaction committed.
    pub decisions: BTreeMap<u64, bool>,
    /// Messages that the cluster itself has lost, each with its place if consumers must report the gap.
    pub destroyed: BTreeMap<u64, Option<(Queue, u64)>>,
    pub gaps: Vec<(Queue, std::ops::Range<u64>)>,
    pub old_deliveries: usize,
    pub problems: Vec<String>,
    queues: Vec<Queue>,
}

impl Journal {
    pub fn new(send_timeout: Duration, is_traced: bool) -> Self {
        Self {
            origin: Instant::now(),
            is_traced,
            history: History::new(send_timeout, 0),
            issued: 0,
            failures: Vec::new(),
            last_stored: Instant::now(),
            backlogs: BTreeMap::new(),
            delivered: BTreeSet::new(),
            decisions: BTreeMap::new(),
            destroyed: BTreeMap::new(),
            gaps: Vec::new(),
            old_deliveries: 0,
            problems: Vec::new(),
            queues: Vec::new(),
        }
    }

    pub fn elapsed(&self, at: Instant) -> Duration {
        at - self.origin
    }

    fn micros(&self, at: Instant) -> u64 {
        self.elapsed(at).as_micros() as u64
    }

    pub fn trace(&self, line: impl Display) {
        if self.is_traced {
            println!("{:9.3} {line}", self.origin.elapsed().as_secs_f64());
        }
    }

    pub fn problem(&mut self, text: String) {
        self.trace(format_args!("PROBLEM {text}"));
        self.problems.push(format!("at {:.1?}: {text}", self.origin.elapsed()));
    }

    pub fn ended(&mut self, send: Begun, outcome: Outcome) {
        self.trace(format_args!("send {} {:?} ended as {outcome:?}", send.number, send.kind));
        if outcome == Outcome::Stored {
            self.last_stored = Instant::now();
        }
        let (began, ended) = (self.micros(send.at), self.micros(Instant::now()));
        self.history.sends.push(Sent { number: send.number, kind: send.kind, outcome, began, ended });
    }

    pub fn stored(&mut self, send: Begun) {
        self.ended(send, Outcome::Stored);
    }

    pub fn failed(&mut self, send: Begun, error: &SendError) {
        self.trace(format_args!("send {} {:?} failed: {error}", send.number, send.kind));
        self.failures.push(Failure {
            send,
            ended: Instant::now(),
            kind: error.kind(),
            was_refused: error.error().code().is_some(),
            text: error.to_string(),
        });
        let outcome = match error.outcome() {
            liftmq::Outcome::NotStored => Outcome::NotStored,
            liftmq::Outcome::Unconfirmed => Outcome::Unconfirmed,
            _ => Outcome::Unknown,
        };
        self.ended(send, outcome);
    }

    /// The end of a send whose message consumers can read at once.
    pub fn sent(&mut self, send: Begun, result: Result<Receipt, SendError>) {
        let receipt = match result {
            Ok(receipt) => receipt,
            Err(error) => return self.failed(send, &error),
        };
        self.trace(format_args!(
            "send {} {:?} stored in {} at {}",
            send.number,
            send.kind,
            receipt.queue(),
            receipt.offset()
        ));
        self.stored(send);
        if !self.delivered.contains(&send.number) {
            self.backlog(receipt.queue()).waiting.insert(send.number, Instant::now());
        }
    }

    /// The key is a copy, as a client's own queue would keep its route alive.
    fn backlog(&mut self, queue: &Queue) -> &mut Backlog {
        if !self.backlogs.contains_key(queue) {
            self.backlogs.insert(detached(queue), Backlog::default());
        }
        self.backlogs.get_mut(queue).expect("it was just added")
    }

    pub fn delivered(&mut self, member: impl Display, message: &Received, is_handled: bool) {
        let (queue, now) = (message.queue(), Instant::now());
        self.backlog(queue).last_delivery = Some(now);
        // A receipt over gRPC names no queue, so there the whole topic has one backlog.
        self.backlogs.entry(Queue::new(queue.topic(), "", 0)).and_modify(|all| all.last_delivery = Some(now));
        if message.body() == OLD.as_bytes() {
            self.old_deliveries += 1;
            return;
        }
        let number = workload::number_of(message.body());
        self.trace(format_args!("{member} got {number} from {queue} at {}: {is_handled}", message.offset()));
        if self.delivered.insert(number) {
            self.backlogs.values_mut().for_each(|backlog| _ = backlog.waiting.remove(&number));
        }
        let queue = self.queues.iter().position(|known| known == queue).unwrap_or_else(|| {
            self.queues.push(detached(queue));
            self.queues.len() - 1
        });
        // The checker orders deliveries by their time, and many share one on this clock.
        let at = self.micros(now).max(self.history.deliveries.last().map_or(0, |last| last.at + 1));
        self.history.deliveries.push(Delivery { number, queue, is_handled, at });
    }

    pub fn event(&mut self, client: impl Display, event: &Event) {
        self.trace(format_args!("{client}: {event}"));
        match event {
            Event::OffsetMoved { queue, from, to, .. } => self.gaps.push((detached(queue), *from..*to)),
            Event::RouteChanged { .. } => {
                self.history.is_rerouted = true;
                self.history.reroutes.push(self.micros(Instant::now()));
            }
            _ => {}
        }
    }
}

fn detached(queue: &Queue) -> Queue {
    Queue::new(queue.topic(), queue.broker(), queue.id())
}
