//! The outbox against played brokers, under random sends, replies, faults and ticks.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use rand::Rng;
use rand::rngs::StdRng;

use super::*;
use crate::fixtures::{TOPIC, for_seeds, route, timeout};
use crate::model::{Broker, Compressed, Delivery, ErrorKind, Message, Namespace, Refusal};

/// Late messages are looked for this often at most.
const GRAIN: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Request;

impl SentRequest for Request {
    fn has_left(&self) -> bool {
        true
    }

    fn describe(&self, broker: &Broker) -> String {
        broker.name.to_string()
    }
}

#[derive(Default)]
struct FailureCount(AtomicUsize);

impl FailedSends for FailureCount {
    fn failed(&self, error: SendError) -> SendError {
        self.0.fetch_add(1, Ordering::Relaxed);
        error
    }

    fn unwatched(&self, error: SendError) {
        panic!("a watched failure was dropped: {error}");
    }
}

/// One accepted message. Its body is its place among all of them.
struct Send {
    /// Until it has ended.
    delivery: Option<Delivery>,
    deadline: Instant,
    /// The attempts that a broker has stored, or may have.
    possible_copies: usize,
    is_confirmed: bool,
}

/// A request that awaits its reply.
struct Sent {
    id: u64,
    deadline: Instant,
    sends: Vec<usize>,
}

struct Run {
    dice: StdRng,
    outbox: Outbox,
    in_flight: InFlight<Request>,
    now: Instant,
    due: Option<Instant>,
    sends: Vec<Send>,
    sent: Vec<Sent>,
    failures: Arc<FailureCount>,
    failures_read: usize,
    /// Bodies that are being compressed.
    compressing: Vec<(Arc<Compressed>, Bytes)>,
}

impl Run {
    fn new(mut dice: StdRng) -> Self {
        let options = ProducerOptions {
            retries: dice.random_range(0..4),
            retry_unknown: dice.random(),
            batching: dice.random_bool(0.7),
            attempt_timeout: dice.random_bool(0.3).then_some(Duration::from_millis(300)),
            max_pending_messages: dice.random_range(4..200),
            allows_for_distance: dice.random(),
            ..ProducerOptions::default()
        };
        let failures = Arc::<FailureCount>::default();
        let mut outbox = Outbox::new(options.clone(), failures.clone());
        outbox.add_topic(Topic::new(TOPIC, &Namespace::default(), "checkout").unwrap());
        let (sends, sent, due, failures_read) = Default::default();
        Self {
            dice,
            outbox,
            in_flight: InFlight::new(options),
            now: Instant::now(),
            due,
            sends,
            sent,
            failures,
            failures_read,
            compressing: Vec::new(),
        }
    }

    fn send(&mut self) {
        let mut message = Message::new(TOPIC, self.sends.len().to_string());
        if self.dice.random_bool(0.3) {
            message = message.order_key(["a", "b", "c"][self.dice.random_range(0..3)]);
        }
        let deadline = self.now + Duration::from_millis(self.dice.random_range(1..3000));
        let mut entry = Entry::new(message, deadline);
        if self.dice.random_bool(0.2) {
            self.compressing
                .push((entry.compressed.insert(Arc::default()).clone(), entry.message.body_bytes()));
        }
        entry.measure();
        let admission = Admission {
            now: self.now,
            choice: None,
            has_turn: true,
            may_batch: self.outbox.options.batching,
        };
        if let Ok(batch) = self.outbox.accept(&mut entry, admission) {
            let delivery = Some(Delivery { id: *entry.id(), slot: batch.push(entry) });
            self.sends.push(Send { delivery, deadline, possible_copies: 0, is_confirmed: false });
        }
    }

    fn find_route(&mut self) {
        let (name, route) = (TOPIC.into(), route(self.dice.random_range(1..3), 2));
        let mut broken = BrokenKeys::default();
        self.outbox.topics().get_mut(&name).unwrap().adopt_queues(&route, self.now);
        while let Some(held) = self.outbox.next_unrouted(&name, &route) {
            let choices = held.entries.iter().map(|_| None).collect();
            self.outbox.reroute(&name, &route, held, choices, &mut broken, self.now);
        }
    }

    fn store(&mut self, sent: &Sent) {
        let attempt = self.in_flight.take(sent.id).unwrap();
        sent.sends.iter().for_each(|send| self.sends[*send].is_confirmed = true);
        self.in_flight.learn(attempt.queue.host(), Some("".into()));
        self.in_flight.stored(attempt, 0, Default::default(), self.now);
        self.in_flight.post_receipts(&mut self.outbox, self.now);
        self.in_flight.take_posted().for_each(drop);
    }

    fn fail(&mut self, sent: &Sent, error: Error, may_be_stored: bool) {
        let attempt = self.in_flight.take(sent.id).unwrap();
        sent.sends.iter().for_each(|send| self.sends[*send].possible_copies -= usize::from(!may_be_stored));
        self.in_flight.failed(&mut self.outbox, attempt, error, may_be_stored, self.now);
    }

    fn answer(&mut self, index: usize) {
        let (sent, refused) =
            (self.sent.swap_remove(index), |refusal| Error::refused(1, refusal, "refused".into()));
        let lost = Error::new(ErrorKind::Connection, "the connection closed");
        match self.dice.random_range(0..14) {
            0 => self.fail(&sent, refused(Refusal::Busy), false),
            1 => self.fail(&sent, refused(Refusal::BadMessage), false),
            2 => self.fail(&sent, refused(Refusal::WrongPlace), false),
            3 => self.fail(&sent, refused(Refusal::Failed), true),
            4 => self.fail(&sent, lost, false),
            5 => self.fail(&sent, lost, true),
            _ => self.store(&sent),
        }
    }

    /// What the dispatcher does after each wake-up. Then every send that has ended is checked.
    fn turn(&mut self) {
        while let Some(index) = self.sent.iter().position(|sent| sent.deadline <= self.now) {
            let sent = self.sent.swap_remove(index);
            self.fail(&sent, timeout(), true);
        }
        self.due = self.in_flight.launch(&mut self.outbox, self.now);
        for attempt in std::mem::take(&mut self.in_flight.leaving) {
            let number = |entry: &Entry| str::from_utf8(&entry.message.body).unwrap().parse().unwrap();
            let sends: Vec<usize> = attempt.batch.entries.iter().map(number).collect();
            let has_shrunk = |entry: &Entry| entry.compressed_body().is_some();
            let (first, all) = (&attempt.batch.entries[0], &attempt.batch.entries);
            assert!(all.iter().all(|entry| entry.is_ready() && has_shrunk(entry) == has_shrunk(first)));
            for send in &sends {
                assert!(self.sends[*send].delivery.is_some(), "send {send} left after it had ended");
                self.sends[*send].possible_copies += 1;
            }
            self.sent.push(Sent { id: attempt.id, deadline: attempt.deadline, sends });
            self.in_flight.submitted(attempt);
        }
        for (number, send) in self.sends.iter_mut().enumerate() {
            let Some(delivery) = &mut send.delivery else { continue };
            match delivery.now_or_never() {
                None => {
                    assert!(self.now <= send.deadline + GRAIN, "send {number} has outlived its deadline");
                    continue;
                }
                Some(Ok(_)) => assert!(send.is_confirmed, "send {number} has a receipt from no broker"),
                Some(Err(error)) => {
                    let outcome =
                        if send.possible_copies > 0 { Outcome::Unknown } else { Outcome::NotStored };
                    assert_eq!(error.outcome(), outcome, "send {number}: {error}");
                    self.failures_read += 1;
                }
            }
            send.delivery = None;
        }
        assert_eq!(self.failures.0.load(Ordering::Relaxed), self.failures_read, "a send has failed twice");
        let unended = self.sends.iter().filter(|send| send.delivery.is_some()).count();
        assert_eq!(self.outbox.pending().messages, unended);
    }

    /// Wakes only when the outbox has asked for it, or a request times out.
    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.sent.iter().map(|sent| sent.deadline).chain(self.due).fold(end, Instant::min);
            self.turn();
        }
    }

    fn random_step(&mut self) {
        let any = self.dice.random::<u32>() as usize;
        match self.dice.random_range(0..12) {
            9..11 if !self.compressing.is_empty() => {
                let (compressed, body) = self.compressing.swap_remove(any % self.compressing.len());
                compressed.set(self.dice.random_bool(0.7).then_some(body)).unwrap();
            }
            0..6 => self.send(),
            6..9 if !self.sent.is_empty() => self.answer(any % self.sent.len()),
            _ => self.wait(Duration::from_millis(1 << (any % 10))),
        }
        self.turn();
    }
}

#[test]
fn every_send_ends_once_by_its_deadline_and_unknown_never_becomes_not_stored() {
    for_seeds(100, |dice| {
        let mut run = Run::new(dice);
        (0..20).for_each(|_| run.random_step());
        run.find_route();
        (0..300).for_each(|_| run.random_step());

        run.wait(Duration::from_secs(7));
        assert!(run.sent.is_empty() && run.sends.iter().any(|send| send.is_confirmed));
        assert_eq!((run.outbox.pending().messages, run.outbox.pending().bytes), (0, 0));
    });
}
