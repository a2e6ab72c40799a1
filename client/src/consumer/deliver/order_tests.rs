//! Keys, routes and gathered batches, under random pages, results, restarts, stale locks and ticks.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;

use super::*;
use crate::fixtures::{for_seeds, handler_options, item, route, timeout};
use crate::model::{Classifier, Handler, Handlers, Item, Page};
use crate::settings::Style;

const SPAN: usize = 40;
const PAGE: u64 = 12;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    None,
    ByQueue,
    ByKey,
}

struct Expected {
    id: QueueId,
    next_offset: u64,
    /// The key of each unfinished offset.
    unfinished: BTreeMap<u64, u64>,
    last_finished: Option<u64>,
    is_stale: bool,
}

struct Run {
    dice: StdRng,
    order: Order,
    keys: u64,
    options: ConsumerOptions,
    deliverer: Deliverer,
    now: Instant,
    queues: Vec<Expected>,
    /// Each message comes with its queue's index.
    calls: Vec<(CallId, Vec<(usize, Received)>)>,
}

impl Run {
    fn new(mut dice: StdRng, order: Order) -> Self {
        let batches = |size, wait: Option<u64>| Handler {
            batch_wait: wait.map(Duration::from_millis),
            ..Handler::batch(size, |_| async { Vec::new() })
        };
        let by_route = match dice.random_range(0..4) {
            0 => vec![batches(1, None)],
            1 => vec![batches(7, None)],
            2 => vec![batches(9, Some(200))],
            _ => vec![batches(1, None), batches(5, Some(0)), batches(20, Some(500))],
        };
        let options = ConsumerOptions {
            orderly: order != Order::None,
            key_of: (order == Order::ByKey).then(|| Arc::new(|_: &Received| 0_u64) as Classifier<u64>),
            max_span: SPAN,
            handlers: Some(Handlers { by_route, route_of: None }),
            concurrency: dice.random_range(1..16),
            max_retries: dice.random_bool(0.5).then_some(1),
            ..handler_options(Style::Push)
        };
        let now = Instant::now();
        let mut deliverer = Deliverer::new(&options, now);
        let open = |queue: &Queue| {
            let id = deliverer.open(queue.clone(), false, Arc::default(), now);
            Expected { id, next_offset: 0, unfinished: BTreeMap::new(), last_finished: None, is_stale: false }
        };
        let queues = route(1, dice.random_range(1..4)).readable.iter().map(open).collect();
        let keys = if order == Order::ByKey { 1 << dice.random_range(0..6) } else { 1 };
        Self { dice, order, keys, options, deliverer, now, queues, calls: Vec::new() }
    }

    fn handlers(&self) -> &[Handler] {
        &self.options.handlers.as_ref().unwrap().by_route
    }

    fn fetch(&mut self, queue: usize) {
        let routes = self.handlers().len() as u32;
        let Expected { id, next_offset, unfinished, .. } = &mut self.queues[queue];
        if self.deliverer.room_to_fetch(*id, 0, 0, 100) {
            let offsets = *next_offset..*next_offset + self.dice.random_range(1..=PAGE);
            let classified = |offset| Item {
                key: self.dice.random_range(0..self.keys),
                route: self.dice.random_range(0..routes),
                ..item(offset)
            };
            let items = Vec::from_iter(offsets.clone().map(classified));
            unfinished.extend(items.iter().map(|item| (item.offset, item.key)));
            let page = Page::new(self.deliverer.generation(*id).clone(), offsets.start, items);
            self.deliverer.add(*id, page.messages(0), 100, |_| None, self.now);
            *next_offset = offsets.end;
        }
    }

    fn claim(&mut self) -> bool {
        let first = &self.handlers()[0];
        let (want, mut taken) =
            (Want::UpTo(if first.batch_wait.is_none() { first.batch_size } else { 1 }), Vec::new());
        if self.calls.len() == self.options.concurrency {
            return false;
        }
        let Claim::Taken(id) = self.deliverer.claim(want, self.now, |next| taken.push(next)) else {
            return false;
        };
        let (route, mut call) = (taken[0].item().route, Vec::<(usize, Received)>::new());
        let handler = &self.handlers()[route as usize];
        assert!(
            taken.len() <= handler.batch_size && taken.iter().all(|message| message.item().route == route)
        );
        assert!(
            handler.batch_wait.is_some() || taken.iter().all(|message| message.queue() == taken[0].queue())
        );
        for message in taken {
            let (queue, offset, key) = (message.queue().id() as usize, message.offset(), message.item().key);
            let Expected { unfinished, is_stale, .. } = &self.queues[queue];
            assert!(unfinished.contains_key(&offset) && !is_stale, "{offset} must not be handed over");
            let mut running = self.calls.iter().flat_map(|call| &call.1).filter(|running| running.0 == queue);
            if self.order == Order::None {
                assert!(running.all(|running| running.1.offset() != offset), "{offset} runs twice");
            } else {
                assert!(running.all(|running| running.1.item().key != key), "key {key} has two calls");
                let is_in_call =
                    |earlier| call.iter().any(|(its, other)| (*its, other.offset()) == (queue, earlier));
                let mut earlier = unfinished.range(..offset).filter(|earlier| *earlier.1 == key);
                assert!(earlier.all(|(earlier, _)| is_in_call(*earlier)), "{offset} is out of order");
            }
            call.push((queue, message));
        }
        self.calls.push((id, call));
        true
    }

    fn finish(&mut self, queue: usize, offset: u64) {
        let Expected { unfinished, last_finished, .. } = &mut self.queues[queue];
        *last_finished = (*last_finished).max(unfinished.remove(&offset).map(|_| offset));
    }

    fn settle(&mut self, call: usize, failure_rate: f64) {
        let (id, call) = self.calls.swap_remove(call);
        let fails = Vec::from_iter(call.iter().map(|_| self.dice.random_bool(failure_rate)));
        let messages = Vec::from_iter(call.iter().map(|(_, message)| message.clone()));
        self.deliverer.settle(
            id,
            &messages,
            |index| if fails[index] { Err(Reject::retry()) } else { Ok(()) },
            self.now,
        );
        let mut failed_lanes = Vec::new();
        for ((queue, message), fails) in call.into_iter().zip(fails) {
            let lane = (queue, message.item().key);
            if fails {
                failed_lanes.extend((self.order != Order::None).then_some(lane));
            } else if !failed_lanes.contains(&lane) {
                self.finish(queue, message.offset());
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
                self.finish(queue, failure.message.offset());
            }
        }
    }

    fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.deliverer.tick(self.now);
    }

    fn set_stale(&mut self, queue: usize, is_stale: bool) {
        self.queues[queue].is_stale = is_stale;
        let valid_for = Duration::from_secs(if is_stale { 0 } else { 1 << 24 });
        self.deliverer.set_valid_until(self.queues[queue].id, self.now + valid_for);
    }

    fn random_step(&mut self) {
        let (queue, any) = (self.dice.random_range(0..self.queues.len()), self.dice.random::<u32>() as usize);
        match self.dice.random_range(0..100) {
            0..15 => self.fetch(queue),
            15..55 => drop(self.claim()),
            55..83 if !self.calls.is_empty() => self.settle(any % self.calls.len(), 0.1),
            83..88 => self.send_back(queue, 0.3),
            88..96 => self.wait(1 << (any % 12)),
            96..99 => self.set_stale(queue, any.is_multiple_of(3)),
            99 => {
                self.deliverer.restart(self.queues[queue].id);
                (self.queues[queue].unfinished, self.queues[queue].last_finished) = Default::default();
            }
            _ => {}
        }
        for Expected { id, unfinished, next_offset, .. } in &self.queues {
            assert_eq!(self.deliverer.pages(*id).unfinished(), unfinished.len());
            let span = unfinished.keys().next().map_or(0, |first| next_offset - first);
            assert!(self.order != Order::ByKey || span < SPAN as u64 + PAGE, "it has fetched {span} ahead");
        }
    }

    /// Hands over all that the deliverer will, with no more failures.
    fn drain(&mut self) {
        (0..self.queues.len()).for_each(|queue| self.set_stale(queue, false));
        let mut idle_waits = 0;
        while idle_waits < 3 {
            (0..self.queues.len()).for_each(|queue| self.send_back(queue, 0.0));
            if !self.calls.is_empty() || self.claim() {
                self.settle(0, 0.0);
                idle_waits = 0;
            } else {
                self.wait(60_000);
                idle_waits += 1;
            }
        }
    }
}

#[test]
fn each_lane_has_one_call_at_a_time_in_order_and_nothing_is_left_behind() {
    for order in [Order::None, Order::ByQueue, Order::ByKey] {
        for_seeds(150, |dice| {
            let mut run = Run::new(dice, order);
            (0..500).for_each(|_| run.random_step());
            run.drain();
            assert!(run.queues.iter().all(|queue| queue.unfinished.is_empty()));
            assert_eq!(
                (run.deliverer.stats.buffered_bytes, run.deliverer.free_workers()),
                (0, run.options.concurrency)
            );
            let mut lanes = run.deliverer.queues.values().flat_map(|queue| &queue.lanes);
            assert!(lanes.all(|lanes| lanes.is_empty()), "a key is remembered with no message");
        });
    }
}

#[test]
fn closing_finishes_the_gaps_and_starts_nothing_beyond_them() {
    for_seeds(200, |dice| {
        let mut run = Run::new(dice, Order::ByKey);
        (0..200).for_each(|_| run.random_step());
        run.deliverer.close();
        let last_started = |queue: &Expected| run.deliverer.queues[&queue.id].last_started;
        let limits = Vec::from_iter(run.queues.iter().map(last_started));
        run.drain();
        for (queue, limit) in run.queues.iter().zip(limits) {
            assert!(!run.deliverer.is_closing_gaps(queue.id));
            assert!(
                queue.unfinished.keys().all(|offset| Some(*offset) > queue.last_finished),
                "a gap is left"
            );
            // A page's number is its first offset here.
            assert!(queue.last_finished <= limit.map(|(page, index)| page + u64::from(index)));
        }
    });
}
