//! The deliverer under random pages, results, restarts and ticks, with one queue whose calls hang.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;

use super::*;
use crate::fixtures::{for_seeds, handler_options, item, route, timeout};
use crate::model::Page;
use crate::settings::Style;

const BUDGET: usize = 1 << 20;
const HUNG: usize = 0;

/// What the deliverer should hold of one queue.
struct Expected {
    id: QueueId,
    next_offset: u64,
    /// Each page's weight, and its unfinished offsets.
    pages: Vec<(usize, BTreeSet<u64>)>,
    handled: usize,
}

struct Call {
    id: CallId,
    queue: usize,
    messages: Vec<Received>,
    burst: Option<Arc<BurstProgress>>,
}

struct Run {
    dice: StdRng,
    options: ConsumerOptions,
    deliverer: Deliverer,
    now: Instant,
    queues: Vec<Expected>,
    calls: Vec<Call>,
}

impl Run {
    fn new(mut dice: StdRng, queues_per_broker: std::ops::Range<i32>) -> Self {
        let options = ConsumerOptions {
            orderly: dice.random(),
            concurrency: dice.random_range(2..24),
            max_retries: dice.random_bool(0.5).then_some(1),
            max_buffered_bytes: BUDGET,
            ..handler_options(Style::Push)
        };
        let now = Instant::now();
        let mut deliverer = Deliverer::new(&options, now);
        let open = |queue: &Queue| {
            let id = deliverer.open(queue.clone(), false, Arc::default(), now);
            Expected { id, next_offset: 0, pages: Vec::new(), handled: 0 }
        };
        let queues = route(2, dice.random_range(queues_per_broker)).readable.iter().map(open).collect();
        Self { dice, options, deliverer, now, queues, calls: Vec::new() }
    }

    fn fetch(&mut self, queue: usize, weight: usize) {
        let Expected { id, next_offset, pages, .. } = &mut self.queues[queue];
        if self.deliverer.room_to_fetch(*id, 0, 0, weight) && self.deliverer.admits(*id, weight, 0) {
            let offsets = *next_offset..*next_offset + self.dice.random_range(1..12);
            let generation = self.deliverer.generation(*id).clone();
            let page = Page::new(generation, offsets.start, offsets.clone().map(item).collect());
            self.deliverer.add(*id, page.messages(0), weight, |_| None, self.now);
            *next_offset = offsets.end;
            pages.push((weight, offsets.collect()));
        }
    }

    fn claim(&mut self) -> bool {
        let burst = (!self.options.orderly && self.dice.random()).then(Arc::default);
        let want = burst.as_ref().map_or(Want::UpTo(self.dice.random_range(1..4)), Want::Burst);
        let mut messages = Vec::new();
        if self.calls.len() == self.options.concurrency {
            return false;
        }
        let Claim::Taken(id) = self.deliverer.claim(want, self.now, |next| messages.push(next)) else {
            return false;
        };
        let is_its =
            |queue: &Expected| Arc::ptr_eq(self.deliverer.generation(queue.id), &messages[0].page.generation);
        let queue = self.queues.iter().position(is_its).expect("nothing of an old generation is handed over");
        let unfinished: Vec<_> = self.queues[queue].pages.iter().flat_map(|page| &page.1).copied().collect();
        let offsets: Vec<_> = messages.iter().map(Received::offset).collect();
        assert!(offsets.iter().all(|offset| unfinished.contains(offset)), "{offsets:?} came again");
        if self.options.orderly {
            assert!(unfinished.starts_with(&offsets), "{offsets:?} came before {unfinished:?}");
            assert!(self.calls.iter().all(|call| call.queue != queue), "an orderly queue has two calls");
        }
        self.calls.push(Call { id, queue, messages, burst });
        true
    }

    /// A message of an old generation has an offset that no page has, so it changes nothing here.
    fn finish(&mut self, queue: usize, message: &Received) {
        let Expected { pages, handled, .. } = &mut self.queues[queue];
        pages.retain_mut(|(_, offsets)| {
            *handled += usize::from(offsets.remove(&message.offset()));
            !offsets.is_empty()
        });
    }

    fn settle(&mut self, call: usize, failure_rate: f64) {
        let Call { id, queue, mut messages, burst } = self.calls.swap_remove(call);
        if let Some(progress) = burst {
            while messages.len() > 1 && self.dice.random_bool(0.8) && progress.start_next() {
                self.finish(queue, &messages.remove(0));
            }
            messages.truncate(1);
        }
        let fails: Vec<_> = messages.iter().map(|_| self.dice.random_bool(failure_rate)).collect();
        let verdict = |index| if fails[index] { Err(Reject::retry()) } else { Ok(()) };
        self.deliverer.settle(id, &messages, verdict, self.now);
        for (message, fails) in messages.iter().zip(&fails) {
            match fails {
                true if self.options.orderly => break,
                true => {}
                false => self.finish(queue, message),
            }
        }
    }

    fn send_back(&mut self, queue: usize, failure_rate: f64) {
        let id = self.queues[queue].id;
        for failure in self.deliverer.take_failures(id) {
            if self.dice.random_bool(failure_rate) {
                self.deliverer.not_sent_back(id, failure, timeout(), self.now);
            } else {
                self.deliverer.sent_back(id, &failure.message);
                self.finish(queue, &failure.message);
            }
        }
    }

    fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.deliverer.tick(self.now);
    }

    fn random_step(&mut self) {
        let queue = self.dice.random_range(0..self.queues.len());
        match self.dice.random_range(0..100) {
            0..20 => {
                let weight = 1 << self.dice.random_range(8..22);
                self.fetch(queue, weight);
            }
            20..55 => drop(self.claim()),
            55..85 => {
                let call = self.calls.iter().position(|call| call.queue == queue && queue != HUNG);
                call.into_iter().for_each(|call| self.settle(call, 0.2));
            }
            85..92 => self.send_back(queue, 0.3),
            92..99 => {
                let millis = 1 << self.dice.random_range(0..12);
                self.wait(millis);
            }
            _ => {
                self.deliverer.restart(self.queues[queue].id);
                self.queues[queue].pages.clear();
            }
        }
        self.check();
    }

    fn check(&self) {
        for Expected { id, pages, .. } in &self.queues {
            let unfinished = pages.iter().map(|page| page.1.len()).sum::<usize>();
            assert_eq!(self.deliverer.pages(*id).unfinished(), unfinished);
        }
        let mut weights: Vec<_> =
            self.queues.iter().flat_map(|queue| &queue.pages).map(|page| page.0).collect();
        let bytes = weights.iter().sum::<usize>();
        assert_eq!(self.deliverer.stats.buffered_bytes, bytes as u64);
        weights.sort();
        let allowance: usize =
            weights.iter().rev().take(2).map(|weight| weight.saturating_sub(BUDGET / 8 * 3)).sum();
        assert!(bytes <= BUDGET + allowance, "it holds pages of {weights:?}");
    }

    /// Finishes all that is held, with no more failures, except for the calls of a `hung` queue.
    fn drain(&mut self, hung: Option<usize>) {
        for _ in 0..3 {
            self.wait(60_000);
            loop {
                (0..self.queues.len()).for_each(|queue| self.send_back(queue, 0.0));
                match self.calls.iter().position(|call| Some(call.queue) != hung) {
                    Some(call) => self.settle(call, 0.0),
                    None if self.claim() => {}
                    None => break,
                }
                self.check();
            }
        }
    }
}

#[test]
fn a_large_page_gets_room_while_small_ones_keep_the_budget_full() {
    for_seeds(3, |dice| {
        let mut run = Run::new(dice, 50..51);
        for _ in 0..5000 {
            (1..run.queues.len()).for_each(|queue| run.fetch(queue, BUDGET / 80));
            run.fetch(0, BUDGET / 8);
            if !run.queues[0].pages.is_empty() {
                return;
            }
            assert!(run.claim());
            run.settle(0, 0.0);
        }
        panic!("the large page is still waiting");
    });
}

#[test]
fn order_and_the_budget_hold_and_a_hung_queue_stops_no_other() {
    for_seeds(150, |dice| {
        let mut run = Run::new(dice, 1..4);
        (0..400).for_each(|_| run.random_step());

        run.drain(Some(HUNG));
        for queue in HUNG + 1..run.queues.len() {
            let handled = run.queues[queue].handled;
            run.fetch(queue, 1024);
            run.drain(Some(HUNG));
            assert!(
                run.queues[queue].pages.is_empty() && run.queues[queue].handled > handled,
                "queue {queue} waits"
            );
        }
        let hangs = run.calls.iter().any(|call| call.queue == HUNG);
        assert!(!hangs || run.deliverer.status(run.queues[HUNG].id).is_stuck);

        run.drain(None);
        assert_eq!((run.deliverer.stats.buffered_bytes, run.deliverer.running_calls()), (0, 0));
        assert!(run.queues.iter().all(|queue| !run.deliverer.status(queue.id).is_stuck));
    });
}
