//! The requests that are out, and how each ends: with receipts, with another attempt, or with errors.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Fields;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::Outbox;
use super::batch::{Batch, BrokenKeys};
use super::budget::Tally;
use super::keyless::KeyCheck;
use super::lane::Lane;
use super::link::Links;
use super::retry::Fault;
use super::topic::UNROUTED;
use super::topics::LaneId;
use crate::model::{
    AttemptResult, Broker, BrokerProperties, Error, ErrorKind, KeyInHeader, Kind, Outcome, Queue, Refusal,
    Stored,
};
use crate::observe::TopicMeter;
use crate::settings::ProducerOptions;

/// A slow broker is avoided for this many times as long as it took, up to the limit.
const SLOW_AVOIDANCE: (u32, Duration) = (5, Duration::from_secs(30));
/// A time-out that is shorter than this is blamed on the deadline, and not on the broker.
const SHORTEST_BLAMED_TIMEOUT: Duration = Duration::from_millis(200);

/// What the driver keeps about a request that it has sent.
pub(crate) trait SentRequest: Default {
    /// Whether it has been written, and has no reply yet.
    fn has_left(&self) -> bool;

    fn describe(&self, broker: &Broker) -> String;
}

/// A batch in flight. It is kept boxed, as it is large and changes hands often.
pub(crate) struct Attempt<R> {
    pub id: u64,
    pub batch: Batch,
    pub queue: Queue,
    pub added: Option<BrokerProperties>,
    pub key_in_header: KeyInHeader,
    pub deadline: Instant,
    pub meter: Arc<TopicMeter>,
    pub request: R,
    pub(super) lane: LaneId,
    /// These four describe the batch as it left, since members may expire while it is away.
    pub(super) slots: Option<Vec<u16>>,
    pub(super) wire_size: usize,
    pub(super) was_batch_frame: bool,
    pub(super) was_ambiguous: bool,
    pub(super) is_reply: bool,
    pub(super) key_check: KeyCheck,
    pub(super) sent: Instant,
}

/// What a failure asks of the driver.
pub(crate) enum FollowUp {
    /// Take the broker out of use until it answers a heartbeat.
    SuspectBroker,
    RefreshRoute,
}

/// An attempt that was stored, until its receipts are posted.
struct Success<R> {
    attempt: Box<Attempt<R>>,
    stored: Option<Stored>,
    tally: Option<Tally>,
}

pub(crate) struct InFlight<R> {
    /// Attempts that [`launch`](Self::launch) has made, for the driver to send.
    #[allow(clippy::vec_box, reason = "they go on into `attempts`")]
    pub leaving: Vec<Box<Attempt<R>>>,
    pub(super) options: ProducerOptions,
    pub(super) attempts: FxHashMap<u64, Box<Attempt<R>>>,
    pub(super) last_id: u64,
    pub(super) links: Links,
    successes: Vec<Success<R>>,
}

impl<R> InFlight<R> {
    pub fn new(options: ProducerOptions) -> Self {
        let (leaving, attempts, links, successes) = Default::default();
        Self { leaving, options, attempts, last_id: 0, links, successes }
    }

    pub fn submitted(&mut self, attempt: Box<Attempt<R>>) {
        self.attempts.insert(attempt.id, attempt);
    }

    /// The attempt that a reply has come for, to be passed on to [`stored`](Self::stored),
    /// [`unconfirmed`](Self::unconfirmed) or [`failed`](Self::failed).
    pub fn take(&mut self, id: u64) -> Option<Box<Attempt<R>>> {
        self.attempts.remove(&id)
    }

    /// Notes what a broker adds to messages, so that batches can go to it.
    pub fn learn(&mut self, broker: &Broker, added: Option<BrokerProperties>) {
        let link = self.links.get(broker.index);
        link.added = added.or(link.added.take());
    }

    /// Its receipts wait for [`post_receipts`](Self::post_receipts), so that a turn's replies take
    /// the outbox's lock once.
    pub fn stored(&mut self, mut attempt: Box<Attempt<R>>, first_offset: u64, reply: Fields, now: Instant) {
        let (broker, took) = (attempt.queue.host(), now - attempt.sent);
        let link = self.links.get(broker.index);
        // A broker confirms a reply only after the requester has, so its time says little about the broker.
        if !attempt.is_reply {
            link.window.answered(attempt.sent, now);
            broker.note_round_trip(took);
            link.on_path.answered(attempt.batch.entries.len(), broker.distance(), now);
            if took > self.options.slow_broker_threshold {
                broker.avoid(now, (took * SLOW_AVOIDANCE.0).min(SLOW_AVOIDANCE.1));
            }
        }
        link.window.leave(attempt.wire_size);
        link.failures = 0;
        let queue = match attempt.batch.entries.first().map(|entry| entry.message.kind()) {
            _ if self.options.is_grpc() => attempt.queue.unnamed(),
            // The broker picks the queue by the priority.
            Some(Kind::Priority) => {
                let id = reply.parse::<i32>("queueId").map_or(0, i32::unsigned_abs);
                Queue { id, ..attempt.queue.clone() }
            }
            _ => attempt.queue.clone(),
        };
        let stored = Stored { queue, first_offset, reply, slots: attempt.slots.take() };
        self.successes.push(Success {
            tally: Tally::of(&attempt.batch.entries),
            attempt,
            stored: Some(stored),
        });
    }

    /// Frees the stored messages' room and posts their receipts, in one step, so that a flush which
    /// sees the room also finds the results.
    pub fn post_receipts(&mut self, outbox: &mut Outbox, now: Instant) {
        if self.options.allows_for_distance {
            // Twice, as a lane may take only half of the budget.
            outbox.budget.for_distance = 2 * self.links.messages_on_path();
        }
        for Success { attempt, stored, tally } in &mut self.successes {
            attempt.leave_lane(outbox);
            let Some(topic) = outbox.topics.at(attempt.lane.topic) else { continue };
            if !attempt.batch.entries.is_empty() {
                [UNROUTED, attempt.lane.lane].into_iter().for_each(|lane| topic.lanes[lane].failed_at = None);
            }
            let count = attempt.batch.entries.len() as u64;
            let offsets = stored.as_ref().map(|stored| stored.first_offset..stored.first_offset + count);
            topic.keyless.taken(&attempt.queue, attempt.key_check, offsets, now);
            let load = &mut topic.lanes[attempt.lane.lane].load;
            match tally {
                Some(tally) => outbox.budget.release_tally(load, *tally),
                None => attempt.batch.entries.iter().for_each(|entry| outbox.budget.release(load, entry)),
            }
            stored.take().into_iter().for_each(|stored| attempt.batch.result.post(stored));
        }
    }

    /// The batches whose receipts have been posted. Dropping their messages runs the application's code.
    pub fn take_posted(&mut self) -> impl Iterator<Item = Batch> {
        self.successes.drain(..).map(|success| success.attempt.batch)
    }

    pub fn unconfirmed(
        &mut self,
        outbox: &mut Outbox,
        attempt: Box<Attempt<R>>,
        error: &Error,
        now: Instant,
    ) {
        attempt.queue.host().avoid(now, Fault::Unavailable.avoidance(1).unwrap_or_default());
        if let Some(topic) = outbox.topics.at(attempt.lane.topic) {
            topic.keyless.taken(&attempt.queue, attempt.key_check, None, now);
        }
        self.give_up(outbox, attempt, Outcome::Unconfirmed, error, now);
    }

    /// The request could not be made, as when a hook has vetoed it.
    pub fn unsent(&mut self, outbox: &mut Outbox, mut attempt: Box<Attempt<R>>, error: &Error, now: Instant) {
        attempt.batch.history.ambiguous = attempt.was_ambiguous;
        let outcome = attempt.batch.history.outcome();
        self.give_up(outbox, attempt, outcome, error, now);
    }

    pub fn failed(
        &mut self,
        outbox: &mut Outbox,
        mut attempt: Box<Attempt<R>>,
        error: Error,
        may_have_run: bool,
        now: Instant,
    ) -> Option<FollowUp> {
        let fault = Fault::of(&error, may_have_run);
        let follow_up = self.blame(&attempt, fault, error.kind(), now);
        let has_passed_probe = attempt.is_probe() && error.is(Refusal::BadMessage);
        attempt.batch.history.ambiguous =
            attempt.was_ambiguous || (fault.is_ambiguous() && !attempt.is_probe());
        match outbox.topics.at(attempt.lane.topic) {
            Some(topic) if has_passed_probe => {
                topic.keyless.taken(&attempt.queue, KeyCheck::Probe, None, now);
                self.requeue(outbox, *attempt, false, now);
                return None;
            }
            Some(topic) if matches!(fault, Fault::Illegal | Fault::WrongPlace | Fault::Remade) => {
                topic.keyless.forget(&attempt.queue)
            }
            _ => {}
        }
        let history = &mut attempt.batch.history;
        let (outcome, members) = (history.outcome(), attempt.batch.entries.len());
        let is_ordered =
            attempt.batch.entries.first().is_some_and(|entry| entry.message.order_hash.is_some());
        // A proxy says that also while all of a topic's brokers are down, which is waited out.
        let fault = if self.options.is_grpc() && error.is(Refusal::NoTopic) { Fault::Busy } else { fault };
        if fault == Fault::WrongType
            && is_ordered
            && !self.options.is_grpc()
            && history.consecutive_failures < 2
        {
            history.consecutive_failures += 1;
            let had_key = attempt.key_in_header == KeyInHeader::Always || !attempt.was_batch_frame;
            if let Some(topic) = outbox.topics.at(attempt.lane.topic) {
                topic.key_in_header = if had_key { KeyInHeader::Never } else { KeyInHeader::Always };
            }
            self.requeue(outbox, *attempt, false, now);
        } else if fault == Fault::Illegal && members > 1 {
            // Halving finds the message at fault, or a size that this broker takes.
            self.requeue(outbox, *attempt, true, now);
        } else if let Some(pause) = fault.retry_after(history, &self.options) {
            history.avoid = Some(attempt.queue.host().index);
            history.not_before = Some(now + pause);
            history.last_error = Some(error);
            self.requeue(outbox, *attempt, false, now);
        } else {
            self.give_up(outbox, attempt, outcome, &error, now);
        }
        follow_up
    }

    /// Steers other sends by what this failure says about the broker.
    fn blame(
        &mut self,
        attempt: &Attempt<R>,
        fault: Fault,
        kind: ErrorKind,
        now: Instant,
    ) -> Option<FollowUp> {
        if kind == ErrorKind::Timeout && now - attempt.sent < SHORTEST_BLAMED_TIMEOUT {
            return None;
        }
        let broker = attempt.queue.host();
        let link = self.links.get(broker.index);
        // Requests that fail together count as one failure.
        if broker.is_healthy(|| now) || link.failures == 0 {
            link.failures += 1;
        }
        if kind == ErrorKind::Timeout || fault == Fault::Busy {
            link.window.shrink(attempt.sent, now);
        }
        // After a lost connection, the broker is back in use as soon as it answers a heartbeat.
        if let Some(duration) = fault.avoidance(link.failures).filter(|_| kind != ErrorKind::Connection) {
            broker.avoid(now, duration);
        }
        match fault {
            Fault::Unsent | Fault::Unanswered => {
                // It may come back as another version, or with other settings.
                link.added = None;
                Some(FollowUp::SuspectBroker)
            }
            Fault::WrongPlace | Fault::Unavailable => Some(FollowUp::RefreshRoute),
            // A master that has lost an election says that it is busy.
            Fault::Busy | Fault::Erred if broker.has_replicas() => Some(FollowUp::RefreshRoute),
            // That is how a lost broker shows behind a proxy, and its keys may be about to move.
            Fault::Busy | Fault::Erred if broker.is_behind_proxy() => Some(FollowUp::RefreshRoute),
            _ => None,
        }
    }

    fn requeue(&mut self, outbox: &mut Outbox, attempt: Attempt<R>, halve: bool, now: Instant) {
        self.free_places(outbox, &attempt);
        let Attempt { lane: id, mut batch, .. } = attempt;
        let Some(topic) = outbox.topics.at(id.topic) else { return };
        let lane = &mut topic.lanes[id.lane];
        let (outcome, mut broken) = (batch.history.outcome(), BrokenKeys::default());
        outbox.budget.fail_where(&mut lane.load, &mut batch, outcome, &mut broken, |entry, _| {
            entry.is_behind_failure.then(BrokenKeys::error)
        });
        outbox.budget.hold_back(topic, id.lane, broken, now);
        if batch.entries.is_empty() {
            return;
        }
        outbox.next_expiry = Some(outbox.next_expiry.map_or(batch.earliest, |next| next.min(batch.earliest)));
        let front = (halve && batch.entries.len() > 1).then(|| batch.split_front(batch.entries.len() / 2));
        for batch in [Some(batch), front].into_iter().flatten() {
            topic.lanes[id.lane].queued.push_front(batch);
        }
        outbox.list(id);
    }

    fn give_up(
        &mut self,
        outbox: &mut Outbox,
        mut attempt: Box<Attempt<R>>,
        outcome: Outcome,
        error: &Error,
        now: Instant,
    ) {
        self.free_places(outbox, &attempt);
        let Some(topic) = outbox.topics.at(attempt.lane.topic) else { return };
        let (Lane { load, failed_at, .. }, mut broken) =
            (&mut topic.lanes[attempt.lane.lane], BrokenKeys::default());
        // These failures are the message's own, and do not count against the topic's health.
        if !matches!(error.kind(), ErrorKind::InvalidMessage | ErrorKind::Vetoed) && !attempt.is_reply {
            *failed_at = Some(now);
        }
        outbox.budget.fail_where(load, &mut attempt.batch, outcome, &mut broken, |_, _| Some(error.clone()));
        outbox.budget.hold_back(topic, attempt.lane.lane, broken, now);
    }

    /// Frees the attempt's places in its broker's window and in its lane.
    fn free_places(&mut self, outbox: &mut Outbox, attempt: &Attempt<R>) {
        self.links.get(attempt.queue.host().index).window.leave(attempt.wire_size);
        attempt.leave_lane(outbox);
    }
}

impl<R> Attempt<R> {
    /// Whether to send a request that only finds out if the topic takes a message with no key.
    pub fn is_probe(&self) -> bool {
        self.key_check == KeyCheck::Probe
    }

    /// Takes back a confirmation that cannot be trusted.
    #[inline]
    pub fn checked(&self, result: AttemptResult) -> AttemptResult {
        match result {
            AttemptResult::Stored { first_offset, .. }
                if self.was_batch_frame && self.key_check.is_in_doubt(&self.batch.entries, first_offset) =>
            {
                let text = "the topic has been made again, perhaps as one that drops messages with no key";
                AttemptResult::Failed { error: Error::new(ErrorKind::NoRoute, text), may_have_run: true }
            }
            result => result,
        }
    }
    fn leave_lane(&self, outbox: &mut Outbox) {
        if let Some(lane) = outbox.topics.lane(self.lane) {
            lane.count_in_flight(self.queue.host().index, -1);
        }
        outbox.list(self.lane);
    }
}
