//! One topic's part of the outbox: its route and its lanes.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::java;
use liftmq_remoting::protocol::names::{DEAD_LETTER_PREFIX, RETRY_PREFIX};
use liftmq_remoting::simulation;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::keyless::Keyless;
use super::lane::{Affinity, Lane, Target};
use super::selection::{Choice, selector_for};
use super::spread::Spread;
use crate::model::{
    Error, ErrorKind, KeyInHeader, Kind, Message, Namespace, Queue, QueueSelector, Result, Route, selector,
};
use crate::observe::TopicMeter;
use crate::settings::ProducerOptions;

pub(crate) const UNROUTED: usize = 0;
const ANY: usize = 1;
/// Like [`ANY`], for bodies that are compressed first. Small messages then do not wait for that.
const ANY_LARGE: usize = 2;
/// How long a failed send counts against the producer's health. It has to end by itself, as a failing
/// readiness probe stops the traffic that would show a recovery.
const FAILING_FOR: Duration = Duration::from_secs(10);

/// A queue whose master has left the route still takes messages for this long. That is time enough to
/// find the broker unreachable, after which it is waited for.
const NOTICING_TIME: Duration = Duration::from_secs(10);

/// Ordered messages that cannot be batched go one at a time in each lane, so a queue has this many lanes
/// for them.
const STRIPES: u32 = 32;

/// Why a message has no lane yet.
pub(crate) enum Unplaced {
    /// The application's code has to run, and not under the outbox's lock.
    NeedsSelector(Arc<dyn QueueSelector>, Arc<Route>),
    Failed(Error),
}

pub(crate) struct Topic {
    /// The name that the application uses.
    pub name: SmolStr,
    pub wire_name: SmolStr,
    pub meter: Arc<TopicMeter>,
    pub route: Option<Arc<Route>>,
    /// Why the latest look-up failed, while there is no route.
    pub lookup_error: Option<Error>,
    /// Lanes are only added, so an index stays valid for as long as the topic.
    pub lanes: Vec<Lane>,
    pub spread: Spread,
    pub may_batch: bool,
    pub key_in_header: KeyInHeader,
    pub keyless: Keyless,
    /// Cleared by each sweep for idle topics, and set by each send.
    pub is_used: bool,
    queues: FxHashMap<Queue, QueueLanes>,
    /// By position among the route's writable queues, so that an order key needs no look-up by name.
    ordered_lanes: Vec<Option<usize>>,
}

struct QueueLanes {
    /// The queue as the latest route that listed it had it.
    linked: Queue,
    is_writable: bool,
    /// When a route first lacked its broker's master, and the broker's epoch then.
    lost_master: Option<(Instant, u32)>,
    /// Further ordered lanes, the stripes, follow the first.
    by_affinity: Vec<Option<usize>>,
}

impl QueueLanes {
    /// A broker that is down or electing has no writable queue for now, and is waited for. Routes and
    /// connections do not show its going, or its return, at the same moment.
    fn takes_messages(&self, now: Instant) -> bool {
        let broker = self.linked.host();
        let may_be_electing = |(since, epoch): (Instant, u32)| {
            broker.is_unreachable() || broker.epoch() != epoch || now < since + NOTICING_TIME
        };
        self.is_writable || self.lost_master.is_some_and(may_be_electing)
    }
}

impl Topic {
    /// It registers metrics, so the outbox must not be locked. `group` is the producer's, for their label.
    pub fn new(name: &str, namespace: &Namespace, group: &str) -> Result<Self> {
        let wire_name = namespace.topic(name)?;
        Ok(Self {
            name: name.into(),
            meter: Arc::new(TopicMeter::new(&namespace.unwrap(group), &namespace.unwrap(&wire_name))),
            may_batch: !wire_name.starts_with(RETRY_PREFIX) && !wire_name.starts_with(DEAD_LETTER_PREFIX),
            wire_name: wire_name.into(),
            route: None,
            lookup_error: None,
            lanes: [Target::Unrouted, Target::Any, Target::Any].map(Lane::new).into(),
            spread: Spread::default(),
            key_in_header: KeyInHeader::SinglesOnly,
            keyless: Keyless::default(),
            is_used: true,
            queues: FxHashMap::default(),
            ordered_lanes: Vec::new(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.lanes
            .iter()
            .all(|lane| lane.load.messages == 0 && !lane.has_any_in_flight() && !lane.has_waiters())
    }

    pub fn is_failing(&self, now: Instant) -> bool {
        self.lanes.iter().any(|lane| lane.failed_at.is_some_and(|at| now < at + FAILING_FOR))
    }

    /// Adopts a route's queues. Messages take them only once `route` is set too.
    pub fn adopt_queues(&mut self, route: &Route, now: Instant) {
        self.spread = Spread::new(&route.writable, simulation::random::<u16>().into());
        self.ordered_lanes = vec![None; route.writable.len()];
        self.lookup_error = None;
        self.queues.values_mut().for_each(|lanes| lanes.is_writable = false);
        let masterless = route.readable.iter().filter(|queue| !route.has_master(&queue.host().name));
        let masterless = masterless.map(|queue| (queue, false));
        for (queue, is_writable) in masterless.chain(route.writable.iter().map(|queue| (queue, true))) {
            let new =
                QueueLanes { linked: queue.clone(), is_writable, lost_master: None, by_affinity: Vec::new() };
            let lanes = self.queues.entry(queue.clone()).or_insert(new);
            (lanes.linked, lanes.is_writable) = (queue.clone(), is_writable);
            // A static topic's queue keeps its name when it moves to another broker.
            for index in lanes.by_affinity.iter().copied().flatten() {
                if let Target::Queue(linked, _) = &mut self.lanes[index].target {
                    *linked = queue.clone();
                }
            }
        }
        for QueueLanes { linked, lost_master, .. } in self.queues.values_mut() {
            let broker = linked.host();
            let lost = lost_master.unwrap_or((now, broker.epoch()));
            *lost_master = (!route.has_master(&broker.name)).then_some(lost);
        }
    }

    /// The lane for a message. `route` stands in for the topic's own while held messages are placed.
    #[inline(always)]
    pub fn place(
        &mut self,
        route: Option<&Arc<Route>>,
        message: &Message,
        choice: Option<&Choice>,
        options: &ProducerOptions,
        now: Instant,
    ) -> Result<usize, Unplaced> {
        let Some(route) = route.or(self.route.as_ref()) else { return Ok(UNROUTED) };
        if route.writable.is_empty() {
            return if route.awaits_master() {
                Ok(UNROUTED)
            } else {
                Err(no_route("it has no writable queue, as it is read-only".into()))
            };
        }
        let given = message.options.as_ref().and_then(|options| options.queue.as_ref());
        let (queue, may_fail_over) = if let Some(queue) = given {
            (queue, false)
        } else if let Some(choice) = choice {
            (&choice.queue, choice.may_fail_over)
        } else if let Some(selector) = selector_for(message, options) {
            return Err(Unplaced::NeedsSelector(selector.clone(), route.clone()));
        } else if let Some(hash) = message.order_hash {
            if options.is_grpc() || message.kind() == Kind::Lite {
                return self.stripe_for(message, route.clone(), now);
            }
            let position = selector::by_hash(hash, route.writable.len());
            if let Some(Some(lane)) = self.ordered_lanes.get(position) {
                return Ok(*lane);
            }
            let route = route.clone();
            let lane =
                self.lane_for(&route.writable[position], (Affinity::Ordered, 0), route.writable.len(), now)?;
            self.ordered_lanes[position] = Some(lane);
            return Ok(lane);
        } else {
            let index = if options.codec_for(message).is_some() { ANY_LARGE } else { ANY };
            let load = &mut self.lanes[index].load;
            if load.messages == 0 {
                // With one broker, these cannot fail over either. The budget counts on this staying
                // the same for as long as the lane holds anything.
                load.broker = match &self.spread.brokers[..] {
                    [only] => Some(only.broker.index),
                    _ => None,
                };
            }
            return Ok(index);
        };

        let affinity = match (message.order_hash, may_fail_over) {
            (Some(_), _) => Affinity::Ordered,
            (None, false) => Affinity::Pinned,
            (None, true) => Affinity::Preferred,
        };
        self.lane_for(queue, (affinity, 0), route.writable.len(), now)
    }

    /// Picks the queue as a proxy does, and as brokers expect of a lite topic. Behind a proxy, a lane then
    /// holds only keys of one broker, and so a broker that fails holds up no other's keys.
    #[inline(never)]
    fn stripe_for(&mut self, message: &Message, route: Arc<Route>, now: Instant) -> Result<usize, Unplaced> {
        let (key, queues) = (message.ordering_key().unwrap_or_default(), &route.writable);
        let stripe = (java::string_hash(key).unsigned_abs() % STRIPES) as usize;
        let queue = &queues[java::consistent_hash(key, queues.len())];
        self.lane_for(queue, (Affinity::Ordered, stripe), queues.len(), now)
    }

    #[inline(never)]
    fn lane_for(
        &mut self,
        queue: &Queue,
        (affinity, stripe): (Affinity, usize),
        writable: usize,
        now: Instant,
    ) -> Result<usize, Unplaced> {
        let lanes = self.queues.get_mut(queue).filter(|lanes| lanes.takes_messages(now));
        let Some(QueueLanes { linked, by_affinity, .. }) = lanes else {
            return Err(no_route(format!("{queue} is not among its {writable} writable queues")));
        };
        let index = affinity as usize + stripe;
        by_affinity.resize(by_affinity.len().max(index + 1), None);
        Ok(*by_affinity[index].get_or_insert_with(|| {
            self.lanes.push(Lane::new(Target::Queue(linked.clone(), affinity)));
            self.lanes.len() - 1
        }))
    }
}

#[cold]
fn no_route(why: String) -> Unplaced {
    Unplaced::Failed(Error::new(ErrorKind::NoRoute, why))
}
