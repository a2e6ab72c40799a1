//! Decides whether a lane's first batch leaves now, and for which queue.

use std::time::Duration;

use liftmq_remoting::protocol::version;
use tokio::time::Instant;

use super::batch::Batch;
use super::lane::{Affinity, Lane, Target};
use super::link::Links;
use super::spread::Spread;
use crate::model::{Broker, Error, ErrorKind, Kind, Queue, Route};

/// A batch that can still grow waits no longer than this for a reply, however slow that is.
const GATHERING: Duration = Duration::from_millis(5);
/// With many lanes waiting, a batch gathers this much longer for each. That is about what a request costs
/// a broker, so leaving sooner would only make more and smaller requests wait there.
const GATHERING_PER_LANE_AHEAD: Duration = Duration::from_micros(40);
const LONGEST_GATHERING: Duration = Duration::from_millis(25);
/// How often a lane with no usable broker looks again.
const RECHECK: Duration = Duration::from_millis(10);

const QUEUED: &str = "it was still queued behind other sends; allow more time or fewer pending";

pub(crate) enum Plan {
    Go {
        queue: Queue,
        could_fail_over: bool,
    },
    /// Until a reply comes, a body has been compressed or, if given, this time.
    Wait(Option<Instant>),
    /// Behind the other lanes that wait for this broker, until its turn or this time.
    Line(usize, Instant),
    /// Until the lane's own request is answered.
    Park,
    Fail(Error),
}

/// How suitable a broker is for a batch, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Good,
    /// Slow or failing of late, and so a last resort.
    Poor,
    /// It is unreachable or not yet known to have this kind of message. The next heartbeat settles either.
    Unknown,
    Unable,
}

/// Whether the broker has the batch's kind of message. One that has not would store it as a plain one.
fn is_able(broker: &Broker, batch: &Batch) -> Option<bool> {
    match batch.entries[0].message.kind() {
        Kind::Timed => broker.is_v5(),
        Kind::Priority => broker.is_at_least(version::V5_4_0),
        Kind::Lite => broker.has_lite_topics(),
        _ => Some(true),
    }
}

/// `chosen` is the batch's queue, which a lite message always has.
fn why_unable(batch: &Batch, chosen: Option<&Queue>) -> Error {
    let text = match (batch.entries[0].message.kind(), chosen) {
        (Kind::Lite, Some(queue)) => return Error::no_lite_topics(queue.host()),
        (Kind::Priority, _) => "the broker is older than 5.4, and has no priorities",
        _ => "the broker is older than 5.0 and would deliver a timed message at once; use `delay_level`",
    };
    Error::new(ErrorKind::Unsupported, text)
}

fn fitness(broker: &Broker, batch: &Batch, now: Instant) -> Fitness {
    match is_able(broker, batch) {
        Some(true) => {}
        Some(false) => return Fitness::Unable,
        None => return Fitness::Unknown,
    }
    if broker.is_unreachable() {
        Fitness::Unknown
    } else if broker.is_healthy(|| now) && batch.history.avoid != Some(broker.index) {
        Fitness::Good
    } else {
        Fitness::Poor
    }
}

/// `has_turn` says that the lane has come to the head of a line.
pub(crate) fn plan(
    lane: &Lane,
    has_turn: bool,
    spread: &mut Spread,
    links: &mut Links,
    now: Instant,
) -> Plan {
    let batch = match lane.queued.front() {
        None => return Plan::Park,
        // Late members leave first, at the next sweep.
        Some(batch) if batch.earliest <= now => return Plan::Wait(None),
        Some(batch) if !batch.is_ready() => return Plan::Wait(None),
        Some(batch) => batch,
    };
    let chosen = match &lane.target {
        Target::Queue(_, Affinity::Ordered) if lane.has_any_in_flight() => return Plan::Park,
        Target::Queue(queue, Affinity::Preferred) => {
            Some(queue).filter(|queue| fitness(queue.host(), batch, now) == Fitness::Good)
        }
        Target::Queue(queue, _) => Some(queue),
        Target::Any | Target::Unrouted => None,
    };
    let best = match chosen {
        Some(queue) => fitness(queue.host(), batch, now),
        None => spread
            .brokers
            .iter()
            .map(|candidate| fitness(&candidate.broker, batch, now))
            .min()
            .unwrap_or(Fitness::Unknown),
    };
    match (best, batch.history.not_before.filter(|time| *time > now)) {
        (Fitness::Unknown, _) => return Plan::Wait(Some(now + RECHECK)),
        (Fitness::Poor, Some(time)) => return Plan::Wait(Some(time)),
        (Fitness::Unable, _) => return Plan::Fail(why_unable(batch, chosen)),
        _ => {}
    }

    let mut has_room = |broker: &Broker| {
        let link = links.get(broker.index);
        link.window.has_room() && (link.added.is_some() || link.window.is_empty() || batch.entries.len() == 1)
    };
    let (index, broker) = match chosen {
        Some(queue) if has_room(queue.host()) => (0, queue.host()),
        Some(_) => return Plan::Wait(None),
        None => {
            // The broker with the least in flight, so that a silent one collects no more than the others.
            let open = spread.brokers.iter().enumerate();
            let open = open.filter(|(_, candidate)| {
                fitness(&candidate.broker, batch, now) <= best && has_room(&candidate.broker)
            });
            match open
                .min_by_key(|(_, candidate)| (lane.in_flight_to(candidate.broker.index), candidate.turn()))
            {
                Some((index, candidate)) => (index, &candidate.broker),
                // A broker is avoided for a fixed time and no reply ends that, so look again soon.
                None => return Plan::Wait(Some(now + RECHECK)),
            }
        }
    };
    // Under a backlog, the oldest batch always has the least time left. If each left too late for its
    // reply, none would ever succeed.
    let (left, waited) = (batch.latest - now, now.saturating_duration_since(batch.created));
    if lane.queued.len() > 1 && left < waited.min(broker.round_trip() * 3 / 2) {
        let text = format!(
            "the deadline was too near for broker {} to answer: {QUEUED}",
            broker.name.escape_debug()
        );
        return Plan::Fail(Error::new(ErrorKind::Timeout, text));
    }
    if batch.is_open {
        let link = links.get(broker.index);
        if lane.in_flight_to(broker.index) > 0 {
            let until = batch.created + GATHERING;
            if now < until {
                return Plan::Wait(Some(until));
            }
        } else if link.is_busy() && !has_turn {
            let wait =
                (GATHERING_PER_LANE_AHEAD * link.line.len() as u32).clamp(GATHERING, LONGEST_GATHERING);
            let until = batch.created + wait.min((batch.earliest - batch.created) / 2);
            if now < until {
                return Plan::Line(broker.index, until);
            }
        }
    }
    let is_free = !matches!(lane.target, Target::Queue(_, Affinity::Pinned | Affinity::Ordered));
    let messages = if links.get(broker.index).added.is_some() { batch.entries.len() } else { 1 };
    Plan::Go {
        could_fail_over: is_free && spread.brokers.len() > 1,
        queue: chosen.cloned().unwrap_or_else(|| spread.take(index, messages)),
    }
}

/// Why a batch has run out of time while queued, as far as can be told. `route` is the topic's, or
/// else any error of its latest look-up.
pub(crate) fn why_late(
    target: &Target,
    spread: &Spread,
    route: Result<&Route, Option<&Error>>,
    batch: &Batch,
) -> Error {
    if let Err(Some(error)) = route {
        return error.context("the deadline passed");
    }
    let down = |broker: &Broker| {
        let place = broker
            .master()
            .map_or("with no master".to_owned(), |address| format!("at {}", address.escape_debug()));
        let cause =
            broker.connection_error.lock().as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        broker
            .is_unreachable()
            .then(|| format!("broker {} {place} is unreachable{cause}", broker.name.escape_debug()))
    };
    let cause = match target {
        Target::Unrouted | Target::Any if route.is_ok_and(Route::awaits_master) => {
            Some("none of the topic's brokers had a master".to_owned())
        }
        Target::Unrouted => Some("the name servers had not given the topic's route".to_owned()),
        Target::Queue(queue, Affinity::Pinned | Affinity::Ordered) => down(queue.host()),
        _ if spread.brokers.is_empty() => Some("the topic has no writable queue".to_owned()),
        _ => spread
            .brokers
            .iter()
            .map(|candidate| down(&candidate.broker))
            .collect::<Option<Vec<_>>>()
            .map(|all| all.join(", ")),
    };
    match (&batch.history.last_error, cause) {
        (Some(error), _) => error.recast(ErrorKind::Timeout, "the deadline passed; the last attempt"),
        (None, cause) => Error::new(
            ErrorKind::Timeout,
            format!("the deadline passed: {}", cause.as_deref().unwrap_or(QUEUED)),
        ),
    }
}
