//! Decides which brokers to pop, and for how many messages.
//!
//! A message that waits here spends its invisible time, and keeps other members from it. So a consumer
//! with a handler pops only for workers that are free, or soon will be.

use std::time::Duration;

use super::{Action, LONGEST_HOLD, Part, Polls, Source, Target};
use crate::consumer::deliver::Deliverer;
use crate::model::Queue;
use crate::settings::{ConsumerConfig, ConsumerOptions};
use crate::wire::MOST_PER_POP;

/// A handler that takes no longer than this, beyond a round trip, frees its workers as fast as a pop
/// can fill them.
const QUICK_CALL: Duration = Duration::from_millis(1);
/// With calls this short, one pop's messages are done before the next pop can be answered.
const BRIEF_CALL: Duration = Duration::from_micros(100);
/// A pop brings few messages, so a backlog may be popped by this many further requests at once.
const FURTHER_POPS: u8 = 7;
/// A broker's default cap. Each further pop needs this much of the budget, as messages may turn out larger.
const LARGEST_REPLY: usize = 256 * 1024;

impl Source {
    /// A pop cannot leave out retried or merged messages or, over gRPC, any queue. So the source is not popped while
    /// many of those wait. If their calls hang, it is popped for its other messages' sake, as far as the
    /// budget allows.
    fn has_enough(&self, config: &ConsumerConfig, ahead: usize, deliverer: &Deliverer) -> bool {
        let options = &config.options;
        // An ordered queue gives no more by itself.
        let is_unavoidable = |part: &Part| match part {
            Part::Retries | Part::Merged => true,
            Part::Queue(_) => !options.orderly && config.settings.is_grpc(),
        };
        self.lanes.iter().filter(|(id, lane)| lane.leases > 0 && is_unavoidable(id)).any(|(part, lane)| {
            let status = deliverer.status(lane.id);
            let held = if options.is_orderly_by_key() && *part == Part::Retries {
                deliverer.pages(lane.id).unfinished()
            } else {
                status.waiting
            };
            let enough = options.concurrency.saturating_mul(options.largest_batch()).saturating_add(ahead);
            !lane.unopened.is_empty() || (held >= enough && !status.is_stuck)
        })
    }

    /// Whether it has a backlog whose order of arrival does not matter, and which comes to no harm if the
    /// handler slows down. A proxy holds every receive.
    fn takes_further_pops(&self, config: &ConsumerConfig) -> bool {
        self.has_backlog
            && !config.options.orderly
            && config.options.auto_extend
            && config.options.concurrency > 1
            && !config.settings.is_grpc()
            && !self.lanes.contains_key(&Part::Merged)
    }
}

/// How many messages the workers get through in this time, counting only whole calls.
fn done_within(time: Duration, options: &ConsumerOptions, deliverer: &Deliverer) -> usize {
    let calls = deliverer.usual_call().map_or(0, |usual| time.as_nanos() / usual.as_nanos().max(1));
    usize::try_from(calls).unwrap_or(usize::MAX).saturating_mul(options.concurrency)
}

impl Polls {
    /// Pops every source that is not being popped, for an application that waits for `most` messages.
    pub fn pop_for_caller(
        &mut self,
        most: usize,
        wait: Duration,
        deliverer: &Deliverer,
        actions: &mut Vec<Action>,
    ) {
        for source in self.sources.values_mut().filter(|source| !source.is_popping(Target::All)) {
            if let Some(queue) = source.listed.first().cloned() {
                let fit = source.weight.map_or(most, |weight| deliverer.pages_that_fit(weight, 0));
                actions.push(source.pop(
                    queue,
                    Target::All,
                    most.min(fit).max(1),
                    wait,
                    &self.config.options,
                ));
            }
        }
    }

    pub fn pop_for_workers(&mut self, deliverer: &mut Deliverer, actions: &mut Vec<Action>) {
        let batch_size = self.config.options.largest_batch();
        // In messages, of which a worker takes a batch.
        let (mut free, mut asked, mut bytes) = (deliverer.free_workers().saturating_mul(batch_size), 0, 0);
        if free == 0 {
            return;
        }
        let is_brief =
            !self.config.options.orderly && deliverer.usual_call().is_some_and(|it| it <= BRIEF_CALL);
        let ahead = if is_brief { MOST_PER_POP } else { 0 };
        free = free.saturating_add(ahead);
        // A full queue has messages that cannot start, as it has its share of the workers or of the budget.
        let mut full = Vec::new();
        for source in self.sources.values() {
            for lane in source.lanes.values().filter(|lane| lane.leases > 0) {
                let waiting = deliverer.status(lane.id).waiting + lane.unopened.len();
                if !lane.has_room(source.weight, deliverer) || (waiting > 0 && !deliverer.may_start(lane.id))
                {
                    full.push(lane.id);
                } else {
                    free = free.saturating_sub(waiting);
                }
                bytes += lane.unopened.iter().map(|unopened| unopened.record.size()).sum::<usize>();
            }
            // A pop of a backlog is answered at once. One that is held may bring nothing for a long time.
            let coming: usize = source
                .pollers
                .values()
                .filter(|poller| poller.has_backlog)
                .filter_map(|poller| poller.asked)
                .sum();
            (asked, bytes) = (asked + coming, bytes + coming.saturating_sub(1) * source.weight.unwrap_or(0));
            bytes += source.further_pops() * LARGEST_REPLY;
        }

        let options = &self.config.options;
        // A broker that takes pops but no acknowledgements would otherwise pile them up without end.
        let most_ending = options.concurrency.max(2 * (usize::from(FURTHER_POPS) + 1) * MOST_PER_POP);
        for source in self.sources.values_mut().filter(|source| free > 0 && source.ending < most_ending) {
            if source.has_enough(&self.config, ahead, deliverer) {
                continue;
            }
            let is_full = |queue: &&Queue| full.contains(&source.lanes[&Part::Queue(queue.id())].id);
            // A pop of all queues would bring more of a full one, so the others are then popped one by one.
            let picks_queues =
                !self.config.settings.is_grpc() && source.listed.iter().any(|queue| is_full(&queue));
            let targets: Vec<_> = match picks_queues {
                true => source
                    .listed
                    .iter()
                    .filter(|queue| !is_full(queue))
                    .map(|queue| (queue.clone(), Target::Queue(queue.id())))
                    .collect(),
                false => {
                    source.listed.first().map(|queue| (queue.clone(), Target::All)).into_iter().collect()
                }
            };
            for (queue, target) in targets {
                let weight = source.weight.unwrap_or(1);
                let fit = deliverer.pages_that_fit(weight, bytes);
                if source.is_popping(target) || fit == 0 {
                    continue;
                }
                let is_quick = deliverer
                    .usual_call()
                    .is_some_and(|usual| usual <= QUICK_CALL + queue.host().round_trip());
                let wanted = if is_quick { MOST_PER_POP } else { free.saturating_sub(asked) };
                let has_backlog = source.pollers.get(&target).is_some_and(|poller| poller.has_backlog);
                let most = match options.orderly {
                    // An ordered queue gives no more until these are acknowledged, so its keys or its batch
                    // have to come in one pop.
                    true if options.is_orderly_by_key() || batch_size > 1 => fit.min(MOST_PER_POP),
                    // A second message would only wait, and share the first one's retries.
                    true => 1,
                    false if has_backlog => wanted.min(fit).clamp(1, MOST_PER_POP),
                    false => 1,
                };

                if has_backlog {
                    (asked, bytes) = (asked + most, bytes + (most - 1) * weight);
                }
                actions.push(source.pop(queue, target, most, LONGEST_HOLD, options));
            }

            if picks_queues || !source.takes_further_pops(&self.config) {
                continue;
            }
            let Some(queue) = source.listed.first().cloned() else { continue };
            let room = LARGEST_REPLY + MOST_PER_POP * source.weight.unwrap_or(0);
            let wanted = free.saturating_add(done_within(queue.host().distance(), options, deliverer));
            for target in (0..FURTHER_POPS).map(Target::Further) {
                if !source.is_popping(target)
                    && asked + MOST_PER_POP <= wanted
                    && deliverer.pages_that_fit(1, bytes) >= room
                {
                    (asked, bytes) = (asked + MOST_PER_POP, bytes + room);
                    actions.push(source.pop(queue.clone(), target, MOST_PER_POP, LONGEST_HOLD, options));
                    source.pollers.entry(target).or_default().has_backlog = true;
                }
            }
        }
    }
}
