//! Decides which brokers to pop, and for how many messages.
//!
//! A message that waits here spends its invisible time, and keeps other members from it. So a consumer
//! with a handler pops only for workers that are free, or soon will be.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::properties::key;
use smol_str::SmolStr;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::state::Action;
use crate::consumer::deliver::{Deliverer, QueueId};
use crate::model::{Error, ErrorKind, Queue, Result, Subscription};
use crate::settings::{ConsumerConfig, ConsumerOptions};
use crate::support::clock;
use crate::wire::{MOST_PER_POP, PopHandle, PopPage, PopRequest, PoppedRecord};

/// A pop that outlives its consumer may still take a message, and hide it for the invisible time.
const LONGEST_HOLD: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// A handler that takes no longer than this, beyond a round trip, frees its workers as fast as a pop
/// can fill them.
const QUICK_CALL: Duration = Duration::from_millis(1);
/// With calls this short, one pop's messages are done before the next pop can be answered.
const BRIEF_CALL: Duration = Duration::from_micros(100);
/// A pop brings few messages, so a backlog may be popped by this many further requests at once.
const FURTHER_POPS: u8 = 7;

/// A broker keeps only 100 lite topics ready for a client, by default. After this many messages with no
/// break, there may be more that it has passed over.
const LONG_LITE_RUN: usize = 64;
/// It is then asked to search this many times, this far apart. It does not while its list is still long.
const LITE_SEARCHES: (u8, Duration) = (3, Duration::from_millis(200));

/// A wire topic and a broker's index.
pub(super) type SourceId = (SmolStr, usize);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LaneId(SourceId, Part);

/// The messages of a source that are handed over in the order they came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// The group's POP retry queue.
    Retries,
    /// The messages with a priority or a lite topic. The broker has put them in order across its queues.
    Merged,
    Queue(u32),
}

impl LaneId {
    pub fn source(&self) -> &SourceId {
        &self.0
    }
}

/// What one pop reads.
#[derive(Clone, Debug)]
pub(super) struct PollId(SourceId, Target);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    /// Every queue of the source.
    All,
    /// The same, beside that pop. The broker does not hold it, so it never outlasts the backlog.
    Further(u8),
    Queue(u32),
}

/// A record as it arrived. It is decompressed only once the budget has room for it.
pub(super) struct Unopened {
    pub number: u64,
    pub queue: Queue,
    pub record: Record,
    pub earlier_deliveries: u32,
}

/// One topic on one broker.
struct Source {
    subscription: Arc<Subscription>,
    /// The queues that the route lists, by id. Empty once the source is no longer to be popped.
    listed: Vec<Queue>,
    lanes: BTreeMap<Part, Lane>,
    pollers: BTreeMap<Target, Poller>,
    /// What its latest message took in memory.
    weight: Option<usize>,
    /// Acknowledgements and the like in flight.
    ending: usize,
    error: Option<Error>,
    /// Whether a pop has ended since the subscription was made.
    has_answered: bool,
    /// The messages in the latest run of full pops.
    run: usize,
    lite_searches_left: u8,
}

pub(super) struct Lane {
    pub id: QueueId,
    pub unopened: VecDeque<Unopened>,
    queue: Queue,
    leases: usize,
}

#[derive(Default)]
struct Poller {
    /// How many messages the pop in flight has asked for.
    asked: Option<usize>,
    has_backlog: bool,
    consecutive_failures: u32,
}

pub(super) struct Polls {
    config: Arc<ConsumerConfig>,
    wake: Arc<Notify>,
    sources: BTreeMap<SourceId, Source>,
    has_unlisted: bool,
    /// Counts the answered pops.
    pub replies: u64,
}

impl Lane {
    /// Whether its next record may be opened, going by the `weight` of the source's last.
    fn has_room(&self, weight: Option<usize>, deliverer: &Deliverer) -> bool {
        let size = self.unopened.front().map_or(0, |unopened| unopened.record.size());
        deliverer.admits(self.id, weight.unwrap_or(0).max(size), 0)
    }
}

impl Source {
    fn open_lane(
        &mut self,
        id: Part,
        queue: &Queue,
        wake: &Arc<Notify>,
        deliverer: &mut Deliverer,
        now: Instant,
    ) -> &mut Lane {
        self.lanes.entry(id).or_insert_with(|| Lane {
            id: deliverer.open(queue.clone(), id == Part::Retries, wake.clone(), now),
            unopened: VecDeque::new(),
            queue: queue.clone(),
            leases: 0,
        })
    }

    /// `queue` is one of its own, and the `target` if that is a single queue.
    fn pop(
        &mut self,
        queue: Queue,
        target: Target,
        most: usize,
        hold: Duration,
        options: &ConsumerOptions,
    ) -> Action {
        let poller = self.pollers.entry(target).or_default();
        poller.asked = Some(most);
        let delay = match poller.consecutive_failures {
            0 => Duration::ZERO,
            failures => clock::backoff(FIRST_BACKOFF, LONGEST_BACKOFF, failures),
        };
        let poll = PollId(source_of(&queue), target);
        let searches = options.lite.is_some() && self.lite_searches_left > 0;
        let hold = if searches { hold.min(LITE_SEARCHES.1) } else { hold };
        let request = PopRequest {
            searches_lite_topics: searches && self.run == 0,
            subscription: self.subscription.clone(),
            queue,
            is_for_all_queues: !matches!(target, Target::Queue(_)),
            most,
            // The invisible time is counted from the request, so a hold must not use much of it.
            hold: hold.min(LONGEST_HOLD).min(options.invisible_time / 4),
            invisible_time: options.invisible_time,
            is_ordered: options.orderly,
            is_lite: options.lite.is_some(),
        };
        Action::Pop(poll, request, delay)
    }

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
        self.pollers.get(&Target::All).is_some_and(|poller| poller.has_backlog && poller.asked.is_some())
            && !config.options.orderly
            && config.options.auto_extend
            && config.options.concurrency > 1
            && !config.settings.is_grpc()
            && !self.lanes.contains_key(&Part::Merged)
    }

    fn is_popping(&self, target: Target) -> bool {
        self.pollers.get(&target).is_some_and(|poller| poller.asked.is_some())
    }
}

/// How many messages the workers get through in this time, counting only whole calls.
fn done_within(time: Duration, options: &ConsumerOptions, deliverer: &Deliverer) -> usize {
    let calls = deliverer.usual_call().map_or(0, |usual| time.as_nanos() / usual.as_nanos().max(1));
    usize::try_from(calls).unwrap_or(usize::MAX).saturating_mul(options.concurrency)
}

fn source_of(queue: &Queue) -> SourceId {
    (queue.topic_broker.wire_topic.clone(), queue.host().index)
}

impl Polls {
    pub fn new(config: Arc<ConsumerConfig>, wake: Arc<Notify>) -> Self {
        Self { config, wake, sources: BTreeMap::new(), has_unlisted: false, replies: 0 }
    }

    /// Takes the readable queues of each subscription.
    pub fn set_queues(
        &mut self,
        wanted: &[(Arc<Subscription>, Vec<Queue>)],
        deliverer: &mut Deliverer,
        now: Instant,
    ) {
        self.sources.values_mut().for_each(|source| source.listed.clear());
        for (subscription, queue) in wanted
            .iter()
            .flat_map(|(subscription, queues)| queues.iter().map(move |queue| (subscription, queue)))
        {
            let source = self.sources.entry(source_of(queue)).or_insert_with(|| {
                let (listed, lanes, pollers, weight, ending, error, has_answered) = Default::default();
                let subscription = subscription.clone();
                let (run, lite_searches_left) = (0, 0);
                Source {
                    subscription,
                    listed,
                    lanes,
                    pollers,
                    weight,
                    ending,
                    error,
                    has_answered,
                    run,
                    lite_searches_left,
                }
            });
            source.has_answered &= Arc::ptr_eq(&source.subscription, subscription);
            source.subscription = subscription.clone();
            source.listed.push(queue.clone());
            source.open_lane(Part::Queue(queue.id()), queue, &self.wake, deliverer, now);
        }
        self.has_unlisted = self.sources.values().any(|source| source.listed.is_empty());
    }

    /// Forgets the sources that are no longer listed, once nothing of theirs is left.
    pub fn forget_unused(&mut self, deliverer: &mut Deliverer) {
        if self.has_unlisted {
            self.sources.retain(|_, source| {
                let is_busy = source.lanes.values().any(|lane| lane.leases > 0)
                    || source.pollers.values().any(|poller| poller.asked.is_some());
                let is_kept = is_busy || !source.listed.is_empty();
                source.lanes.values().filter(|_| !is_kept).for_each(|lane| deliverer.remove(lane.id));
                is_kept
            });
            self.has_unlisted = self.sources.values().any(|source| source.listed.is_empty());
        }
    }

    fn source(&mut self, id: &SourceId) -> &mut Source {
        self.sources.get_mut(id).expect("a source stays while it has leases or pops")
    }

    pub fn lane(&mut self, LaneId(source, queue): &LaneId) -> &mut Lane {
        self.source(source).lanes.get_mut(queue).expect("a lane stays with its source")
    }

    /// The lane of an ordered message.
    pub fn lane_of(&self, queue: &Queue) -> LaneId {
        let part = if self.config.options.lite.is_some() { Part::Merged } else { Part::Queue(queue.id()) };
        LaneId(source_of(queue), part)
    }

    /// Each lane's queue, its id in the deliverer, and its leases. Retry queues come as queue 0.
    pub fn queues(&self) -> impl Iterator<Item = (&Queue, QueueId, usize)> {
        self.sources
            .values()
            .flat_map(|source| source.lanes.values())
            .map(|lane| (&lane.queue, lane.id, lane.leases))
    }

    /// The deliverer's id for a queue that is popped.
    pub fn id_of(&self, queue: &Queue) -> Option<QueueId> {
        Some(self.sources.get(&source_of(queue))?.lanes.get(&Part::Queue(queue.id()))?.id)
    }

    /// Each lane of the listed sources: its queue, unless it is a retry queue, and its id in the deliverer.
    pub fn listed_lanes(&self) -> impl Iterator<Item = (Option<&Queue>, QueueId)> {
        let listed = self.sources.values().filter(|source| !source.listed.is_empty());
        // Merged messages count in their queues, by the brokers' offsets.
        let lanes = listed.flat_map(|source| &source.lanes).filter(|(part, _)| **part != Part::Merged);
        lanes.map(|(part, lane)| ((*part != Part::Retries).then_some(&lane.queue), lane.id))
    }

    pub fn busy_queues(&self) -> Vec<QueueId> {
        self.queues().filter(|(_, _, leases)| *leases > 0).map(|(_, id, _)| id).collect()
    }

    /// Counts a new lease. Also returns whether the filter takes its record, as the broker compares
    /// only the hashes of tags.
    pub fn lease(
        &mut self,
        poll: &PollId,
        handle: &PopHandle,
        record: &Record,
        deliverer: &mut Deliverer,
        now: Instant,
    ) -> (LaneId, bool) {
        let options = &self.config.options;
        let is_merged =
            options.lite.is_some() || (!options.orderly && record.property(key::PRIORITY).is_some());
        let id = match handle.queue.id() {
            _ if handle.is_retry() => Part::Retries,
            _ if is_merged => Part::Merged,
            // A faulty broker could name ever new queues, so those beyond a route's limit share a lane.
            id if u16::try_from(id).is_err() => Part::Retries,
            id => Part::Queue(id),
        };
        let wake = self.wake.clone();
        let source = self.source(&poll.0);
        source.open_lane(id, &handle.queue, &wake, deliverer, now).leases += 1;
        (LaneId(poll.0.clone(), id), source.subscription.takes(record))
    }

    /// A request to end a lease is leaving.
    pub fn ending(&mut self, lane: &LaneId) {
        self.source(&lane.0).ending += 1;
    }

    pub fn ended(&mut self, lane: &LaneId, had_request: bool) -> QueueId {
        self.source(&lane.0).ending -= usize::from(had_request);
        let lane = self.lane(lane);
        lane.leases -= 1;
        lane.id
    }

    pub fn is_ending_any(&self) -> bool {
        self.sources.values().any(|source| source.ending > 0)
    }

    pub fn is_popping_any(&self) -> bool {
        self.sources.values().flat_map(|source| source.pollers.values()).any(|poller| poller.asked.is_some())
    }

    /// Of the records that there is room for, the one that has waited longest.
    pub fn next_to_open(&mut self, deliverer: &Deliverer) -> Option<Unopened> {
        let lanes = self.sources.values_mut().flat_map(|source| {
            let weight = source.weight;
            source
                .lanes
                .values_mut()
                .filter(move |lane| !lane.unopened.is_empty() && lane.has_room(weight, deliverer))
        });
        lanes.min_by_key(|lane| lane.unopened[0].number)?.unopened.pop_front()
    }

    pub fn opened(&mut self, lane: &LaneId, weight: usize) -> QueueId {
        self.source(&lane.0).weight = Some(weight);
        self.lane(lane).id
    }

    /// Returns the records that a pop has brought, and an error that is news.
    pub fn answered(
        &mut self,
        poll: &PollId,
        page: Result<PopPage>,
        took: Duration,
        deliverer: &mut Deliverer,
        now: Instant,
    ) -> (Vec<PoppedRecord>, Option<Error>) {
        self.replies += 1;
        let source = self.source(&poll.0);
        source.has_answered = true;
        let poller = source.pollers.entry(poll.1).or_default();
        let page = page.and_then(|page| match page.records.first() {
            Some(popped) if popped.handle.visible_at <= now => Err(Error::new(
                ErrorKind::Timeout,
                format!("the reply took {took:?}, and so all of the `invisible_time`"),
            )),
            _ => Ok(page),
        });
        match page {
            Ok(PopPage { records, has_backlog, flaw }) => {
                source.lanes.values().take(1).for_each(|lane| deliverer.count_pull(lane.id, took, now));
                if Some(records.len()) >= poller.asked {
                    source.run += records.len();
                } else if std::mem::take(&mut source.run) >= LONG_LITE_RUN {
                    source.lite_searches_left = LITE_SEARCHES.0;
                } else {
                    source.lite_searches_left = source.lite_searches_left.saturating_sub(1);
                }
                // A broker that does not hold an empty pop must not be asked again at once.
                let consecutive_failures = u32::from(records.is_empty() && took < FIRST_BACKOFF);
                (*poller, source.error) = (
                    Poller {
                        asked: None,
                        has_backlog: has_backlog && !records.is_empty(),
                        consecutive_failures,
                    },
                    None,
                );
                (records, flaw)
            }
            Err(error) => {
                *poller = Poller {
                    consecutive_failures: poller.consecutive_failures.saturating_add(1),
                    ..Poller::default()
                };
                let (topic, broker) = source
                    .lanes
                    .values()
                    .next()
                    .map_or(("", ""), |lane| (lane.queue.topic(), lane.queue.broker()));
                let error = error.context(format_args!("cannot pop topic {topic} on broker {broker}"));
                (Vec::new(), source.error.replace(error.clone()).is_none().then_some(error))
            }
        }
    }

    /// The wire topic and the error of each source, or none for one whose latest pop was answered.
    pub fn errors(&self) -> impl Iterator<Item = Option<(&str, &Error)>> {
        let listed = self.sources.iter().filter(|(_, source)| !source.listed.is_empty());
        listed.map(|((topic, _), source)| Some((topic.as_str(), source.error.as_ref()?)))
    }

    /// The sources that have yet to answer a pop for their subscription.
    pub fn unanswered(&self) -> Vec<SourceId> {
        let unanswered =
            self.sources.iter().filter(|(_, source)| !source.listed.is_empty() && !source.has_answered);
        unanswered.map(|(id, _)| id.clone()).collect()
    }

    /// How the source's latest pop has ended, once it has answered one.
    pub fn answer_of(&self, id: &SourceId) -> Option<Result<()>> {
        let Some(source) = self.sources.get(id) else { return Some(Ok(())) };
        source.has_answered.then(|| source.error.clone().map_or(Ok(()), Err))
    }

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

            let Some(queue) = source.listed.first().filter(|_| !picks_queues).cloned() else { continue };
            let weight = source.weight.unwrap_or(1);
            let wanted = free.saturating_add(done_within(queue.host().distance(), options, deliverer));
            for target in (0..FURTHER_POPS).map(Target::Further) {
                if source.takes_further_pops(&self.config)
                    && !source.is_popping(target)
                    && asked + MOST_PER_POP <= wanted
                    && deliverer.pages_that_fit(weight, bytes) >= MOST_PER_POP
                {
                    (asked, bytes) = (asked + MOST_PER_POP, bytes + MOST_PER_POP * weight);
                    actions.push(source.pop(queue.clone(), target, MOST_PER_POP, Duration::ZERO, options));
                    source.pollers.entry(target).or_default().has_backlog = true;
                }
            }
        }
    }
}
