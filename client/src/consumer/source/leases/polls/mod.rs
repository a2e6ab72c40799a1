//! The topics and brokers that a consumer pops, with their pops in flight and the lanes of what those bring.

mod demand;
mod lite_search;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::properties::key;
use smol_str::SmolStr;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::lite_search::LiteSearch;
use super::state::Action;
use crate::consumer::deliver::{Deliverer, QueueId};
use crate::model::{Error, ErrorKind, Queue, Result, Subscription};
use crate::settings::{ConsumerConfig, ConsumerOptions};
use crate::support::clock;
use crate::wire::{PopHandle, PopPage, PopRequest, PoppedRecord};

/// A pop that outlives its consumer may still take a message, and hide it for the invisible time.
const LONGEST_HOLD: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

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
    /// The same, beside that pop, while there is a backlog. The broker does not hold it.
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
    /// Whether the latest of its pops brought messages, and left more.
    has_backlog: bool,
    lite_search: LiteSearch,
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
        let (searches_lite_topics, hold) =
            if options.lite.is_some() { self.lite_search.next_pop(hold) } else { (false, hold) };
        let request = PopRequest {
            searches_lite_topics,
            subscription: self.subscription.clone(),
            queue,
            is_for_all_queues: !matches!(target, Target::Queue(_)),
            most,
            // The invisible time is counted from the request, so a hold must not use much of it.
            hold: hold.min(LONGEST_HOLD).min(options.invisible_time / 4),
            may_be_held: !matches!(target, Target::Further(_)),
            invisible_time: options.invisible_time,
            is_ordered: options.orderly,
            is_lite: options.lite.is_some(),
        };
        Action::Pop(poll, request, delay)
    }

    fn further_pops(&self) -> usize {
        self.pollers.range(Target::Further(0)..Target::Queue(0)).count()
    }

    fn is_popping(&self, target: Target) -> bool {
        self.pollers.get(&target).is_some_and(|poller| poller.asked.is_some())
    }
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
                Source {
                    subscription,
                    listed,
                    lanes,
                    pollers,
                    weight,
                    ending,
                    error,
                    has_answered,
                    has_backlog: false,
                    lite_search: LiteSearch::default(),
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
        let source = self.source(&lane.0);
        source.ending -= usize::from(had_request);
        source.lite_search.acknowledged();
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

    /// Such a pop is likely to bring messages, and is soon answered.
    pub fn has_further_pops(&self) -> bool {
        self.sources.values().any(|source| source.further_pops() > 0)
    }

    pub fn longest_distance(&self) -> Duration {
        self.queues().map(|(queue, _, _)| queue.host().distance()).max().unwrap_or_default()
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
        let page = page.and_then(|page| match page.records.first() {
            Some(popped) if popped.handle.visible_at <= now => Err(Error::new(
                ErrorKind::Timeout,
                format!("the reply took {took:?}, and so all of the `invisible_time`"),
            )),
            _ => Ok(page),
        });
        source.has_backlog = page.as_ref().is_ok_and(|page| page.has_backlog && !page.records.is_empty());
        // The usual pop alone says whether the source is failing, and backs off.
        if let Target::Further(_) = poll.1 {
            source.pollers.remove(&poll.1);
            let Ok(PopPage { records, flaw, .. }) = page else { return (Vec::new(), None) };
            source.lanes.values().take(1).for_each(|lane| deliverer.count_pull(lane.id, took, now));
            return (records, flaw);
        }
        source.has_answered = true;
        let poller = source.pollers.entry(poll.1).or_default();
        match page {
            Ok(PopPage { records, flaw, .. }) => {
                source.lanes.values().take(1).for_each(|lane| deliverer.count_pull(lane.id, took, now));
                source.lite_search.answered(records.len(), Some(records.len()) >= poller.asked, now);
                // A broker that does not hold an empty pop must not be asked again at once.
                let consecutive_failures = u32::from(records.is_empty() && took < FIRST_BACKOFF);
                (*poller, source.error) =
                    (Poller { asked: None, has_backlog: source.has_backlog, consecutive_failures }, None);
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
}
