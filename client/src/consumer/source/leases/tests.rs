//! A POP handler's leases against a played broker, under random replies, faults and ticks.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::pop::{Checkpoint, Source};
use rand::Rng;
use rand::rngs::StdRng;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::polls::Unopened;
use super::state::{Action, Ending, LeaseState, Reply};
use crate::consumer::deliver::{CallId, Claim, Deliverer, Want};
use crate::fixtures::{TOPIC, consumer_config, for_seeds, handler_options, item, record, route, timeout};
use crate::model::{
    Classifier, Filter, Item, Namespace, Received, Reject, Result, RetryPolicy, Subscription,
};
use crate::settings::{ConsumerOptions, Style};
use crate::wire::{MOST_PER_POP, PopHandle, PopPage, PopRequest, PoppedRecord};

const QUEUES: u32 = 3;
const MOST_WORKERS: usize = 12;
const INVISIBLE_TIME: Duration = Duration::from_secs(20);

/// What has become of a popped message. Its offset is its place among all of them.
struct Popped {
    visible_at: Instant,
    calls: u32,
    was_handled: bool,
    is_ended: bool,
}

struct Run {
    dice: StdRng,
    failure_rate: f64,
    /// The chance that a popped message is from the group's retry topic.
    retry_rate: f64,
    stop: CancellationToken,
    state: LeaseState,
    deliverer: Deliverer,
    now: Instant,
    requests: Vec<(Action, Instant)>,
    calls: Vec<(CallId, Received)>,
    popped: Vec<Popped>,
    last_report: Option<Instant>,
}

impl Run {
    fn new(mut dice: StdRng) -> Self {
        let orderly = dice.random();
        let config = consumer_config(ConsumerOptions {
            orderly,
            // The test plays both.
            key_of: (orderly && dice.random()).then(|| Arc::new(|_: &Received| 0_u64) as Classifier<u64>),
            retry_policy: dice.random_bool(0.3).then(|| RetryPolicy::fixed(Duration::ZERO)),
            auto_extend: dice.random_bool(0.8),
            concurrency: dice.random_range(1..=MOST_WORKERS),
            max_retries: Some(dice.random_range(0..2)),
            max_buffered_bytes: 1 << dice.random_range(10..23),
            invisible_time: INVISIBLE_TIME,
            ..handler_options(Style::Pop)
        });
        let (now, stop) = (Instant::now(), CancellationToken::new());
        let (mut deliverer, mut state) =
            (Deliverer::new(&config.options, now), LeaseState::new(config, Arc::default(), &stop));
        let subscription = Subscription::new(TOPIC, &Filter::from("*"), &Namespace::default()).unwrap();
        let queues = route(2, QUEUES as i32).readable.clone();
        // From far away, a backlog gets further pops.
        let distance = Duration::from_secs(dice.random_range(0..2));
        queues.iter().for_each(|queue| queue.host().note_distance(distance));
        state.polls.set_queues(&[(Arc::new(subscription), queues)], &mut deliverer, now);
        let (requests, calls, popped, last_report) = Default::default();
        Self {
            dice,
            failure_rate: 0.15,
            retry_rate: 0.2,
            stop,
            state,
            deliverer,
            now,
            requests,
            calls,
            popped,
            last_report,
        }
    }

    fn outcome<T>(&mut self, value: T) -> Result<T> {
        if self.dice.random_bool(self.failure_rate) { Err(timeout()) } else { Ok(value) }
    }

    fn poll(&mut self) {
        while let Some(Unopened { number, record, earlier_deliveries, .. }) =
            self.state.next_to_open(&self.deliverer)
        {
            self.state.opened(
                number,
                Item { key: self.dice.random_range(0..4), ..item(record.queue_offset() as u64) },
                earlier_deliveries,
                &mut self.deliverer,
                self.now,
            );
        }
        self.deliverer.tick(self.now);
        self.state.poll(&mut self.deliverer, self.now);
        for action in std::mem::take(&mut self.state.actions) {
            if let Action::End(_, handle, ending) = &action {
                let popped = &mut self.popped[handle.checkpoint.offset as usize];
                assert!(!std::mem::replace(&mut popped.is_ended, true), "a lease is ended twice");
                assert_eq!(handle.visible_at, popped.visible_at, "an extension has replaced this handle");
                assert_eq!(matches!(ending, Ending::Ack), popped.was_handled);
                assert!(
                    popped.calls > 0 || matches!(ending, Ending::GiveBack(_)),
                    "an unseen message is dead-lettered"
                );
            }
            match action {
                Action::Report(_) => self.last_report = Some(self.now),
                request => self.requests.push((request, self.now)),
            }
        }
    }

    fn pop(&mut self, request: &PopRequest, visible_at: Instant) -> PoppedRecord {
        let id =
            if request.is_for_all_queues { self.dice.random_range(0..QUEUES) } else { request.queue.id() };
        let offset = self.popped.len() as i64;
        self.popped.push(Popped { visible_at, calls: 0, was_handled: false, is_ended: false });
        let (start, pop_time, invisible_time, revive_queue, broker_name) = Default::default();
        let source = if self.dice.random_bool(self.retry_rate) { Source::RetryV1 } else { Source::Topic };
        let queue_id = id as i32;
        let checkpoint = Checkpoint {
            start,
            pop_time,
            invisible_time,
            revive_queue,
            source,
            broker_name,
            queue_id,
            offset,
        };
        let handle = PopHandle::new(request.queue.beside(TOPIC, id), visible_at, checkpoint);
        PoppedRecord { record: record(offset as u64), handle, earlier_deliveries: 0, was_packed: false }
    }

    fn answer(&mut self, index: usize) {
        let (request, sent) = self.requests.swap_remove(index);
        let (result, visible_at) = (self.outcome(()), sent + INVISIBLE_TIME);
        let reply = match request {
            Action::Pop(poll, request, _) => {
                let page = result.map(|()| {
                    let count = self.dice.random_range(0..=request.most);
                    let records = (0..count).map(|_| self.pop(&request, visible_at)).collect();
                    PopPage { records, has_backlog: self.dice.random_bool(0.8), flaw: None }
                });
                Reply::Pop(poll, page, self.now - sent)
            }
            Action::Extend(number, mut handle) => {
                let extended = result.map(|()| {
                    self.popped[handle.checkpoint.offset as usize].visible_at = visible_at;
                    handle.visible_at = visible_at;
                    handle
                });
                Reply::Extend(number, extended)
            }
            Action::End(lane, _, ending) => Reply::End(lane, ending, result),
            Action::Report(_) => unreachable!("it is no request"),
        };
        self.state.receive(reply, &mut self.deliverer, self.now);
    }

    fn claim(&mut self) {
        let mut message = None;
        if self.deliverer.free_workers() > 0
            && let Claim::Taken(call) =
                self.deliverer.claim(Want::UpTo(1), self.now, |next| message = Some(next))
            && let Some(message) = message
        {
            let popped = &mut self.popped[message.offset() as usize];
            assert!(!popped.is_ended && popped.calls == message.failures, "a lease is used twice");
            popped.calls += 1;
            self.calls.push((call, message));
        }
    }

    fn settle(&mut self, call: usize) {
        let ((call, message), result) = (self.calls.swap_remove(call), self.outcome(()));
        self.popped[message.offset() as usize].was_handled = result.is_ok();
        let reject = Reject::after(Duration::from_millis(1 << self.dice.random_range(8..16)));
        self.deliverer.settle(call, &[message], |_| result.clone().map_err(|_| reject.clone()), self.now);
    }

    fn random_step(&mut self) {
        let any = self.dice.random::<u32>() as usize;
        match self.dice.random_range(0..100) {
            0..45 if !self.requests.is_empty() => self.answer(any % self.requests.len()),
            45..70 => self.claim(),
            70..92 if !self.calls.is_empty() => self.settle(any % self.calls.len()),
            92.. => self.now += Duration::from_millis(1 << self.dice.random_range(0..15)),
            _ => {}
        }
        self.poll();
    }
}

#[test]
fn nothing_is_popped_once_the_shutdown_has_been_signalled() {
    for_seeds(1, |dice| {
        let mut run = Run::new(dice);
        run.poll();
        assert!(!run.requests.is_empty());
        run.stop.cancel();
        (0..run.requests.len()).for_each(|_| run.answer(0));
        run.poll();
        assert!(!run.requests.iter().any(|(request, _)| matches!(request, Action::Pop(..))));
    });
}

#[test]
fn a_backlog_of_retries_stays_on_the_broker_while_the_workers_are_busy() {
    for_seeds(30, |dice| {
        let mut run = Run { failure_rate: 0.0, retry_rate: 1.0, ..Run::new(dice) };
        for _ in 0..300 {
            run.poll();
            (0..run.requests.len()).for_each(|_| run.answer(0));
            run.claim();
        }
        assert!(
            (1..=6 * MOST_WORKERS + MOST_PER_POP).contains(&run.popped.len()),
            "{} were popped",
            run.popped.len()
        );
    });
}

#[test]
fn every_popped_message_is_acknowledged_given_back_or_reported() {
    for_seeds(150, |dice| {
        let mut run = Run::new(dice);
        (0..400).for_each(|_| run.random_step());

        run.deliverer.close();
        run.state.close(&mut run.deliverer, run.now);
        (0..run.calls.len()).for_each(|_| run.settle(0));
        run.poll();
        while !run.requests.is_empty() {
            run.answer(0);
            run.poll();
        }
        assert!(run.state.is_drained(&run.deliverer) && !run.state.has_leases());
        assert_eq!(run.deliverer.stats.buffered_bytes, 0);
        for popped in run.popped.iter().filter(|popped| !popped.is_ended) {
            assert!(
                popped.visible_at <= run.now && !popped.was_handled,
                "a lease that could be ended was dropped"
            );
            assert!(popped.calls > 0 || run.last_report.is_some(), "a message expired unseen, in silence");
        }
    });
}
