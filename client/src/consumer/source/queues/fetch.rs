//! Decides what to pull from one queue, and what to make of the replies.
//!
//! A broker returns some 32 messages a pull. While a queue has a backlog and replies are of a steady
//! length, the next ranges are pulled at the same time, and used in order. The further away the broker
//! and the faster the queue is read, the more of them.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::Duration;

use liftmq_remoting::simulation;
use tokio::time::Instant;

use super::check::Check;
use super::continuity::{Continuity, Finding, Landmark, Remembered};
use super::process_queue::{Action, Step};
use crate::model::{Error, ErrorKind, Event, Page, Queue, Result};
use crate::support::{OnPath, clock};
use crate::wire::remoting::{Cut, Decoded, OffsetMove, PullPage};

const MOST_PER_PULL: usize = 256;
/// The limit of pulls in flight for a broker next door, and for one at any distance.
const PULLS_IN_FLIGHT: (usize, usize) = (8, 256);
/// A broker's default cap, as the guess at a reply before there has been one.
const USUAL_REPLY_SIZE: usize = 256 * 1024;
/// 5.x announces an offset reset only when a held pull ends, so holds are short, unless there are
/// so many queues that renewing them would cost.
const HOLD: Duration = Duration::from_secs(2);
const HOLD_FOR_MANY: (usize, Duration) = (128, Duration::from_secs(15));
/// In an application's test on a paused clock, holds grow with the time that the queue has been idle.
const LONGEST_SIMULATED_HOLD: Duration = Duration::from_secs(600);
/// How long after a reply the queue is checked for having been replaced, when nothing suggests that.
const ROUTINE_CHECK: Duration = Duration::from_secs(2);
pub(super) const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// How long the end of a queue that is not being pulled is taken to be where the last reply said.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long the broker's advice to read from a replica is ignored after that has failed.
const DISTRUST_REPLICA: Duration = Duration::from_secs(30);

pub(super) struct PullRequest {
    pub generation: u32,
    pub offset: u64,
    pub most: usize,
    pub hold: Option<Duration>,
    pub replica: Option<i64>,
    /// While the master is away, this has to pass before messages from a replica are used.
    pub check: Option<Box<Check>>,
    /// See [`Decoder::damaged_before`](crate::wire::remoting::Decoder::damaged_before).
    pub damaged_before: Option<u64>,
    reserved: usize,
    sent: Instant,
}

pub(super) struct PullResult {
    pub request: PullRequest,
    pub reply: Result<(PullPage, Decoded)>,
    pub is_from_master: bool,
    /// It is from a replica, and has not passed its check.
    pub is_suspect: bool,
    /// A pull from before a change of filter may have passed over what is now wanted.
    pub has_old_filter: bool,
}

pub(super) struct Fetcher {
    /// The offset to pull next. Unknown until it is loaded, and again once the lock is lost.
    pub position: Option<u64>,
    /// Counts the restarts. A reply from before the latest one is ignored.
    pub generation: u32,
    pub continuity: Continuity,
    /// Landmarks from an earlier reading of the queue, until the position is known.
    remembered: Option<Remembered>,
    checks: Checks,
    pipeline: Pipeline,
    on_path: OnPath,
    /// The offsets that the queue held when a pull was last answered, and when that was.
    heard: Option<(Range<u64>, Instant)>,
    pages: u64,
    idle_since: Instant,
    damaged_at: Option<u64>,
    consecutive_failures: u32,
    pull_at: Option<Instant>,
    replica: Option<i64>,
    distrust_until: Option<Instant>,
    /// Pulls fail for a cause that has been reported for this queue, or for its whole broker.
    is_refused: bool,
    is_unanswered: bool,
}

#[derive(Default)]
struct Checks {
    begun: u64,
    /// Whether the check under way is the exact one that ends a doubt.
    in_flight: Option<bool>,
    /// When the next is due, and whether that is for an exact one.
    next: Option<(Instant, bool)>,
    failures: u32,
}

/// What is known about where the next pulls should start.
struct Pipeline {
    in_flight: usize,
    /// Where the last pull in flight is expected to end, unless a guess has proved wrong.
    expected_end: Option<u64>,
    /// The end of the queue, as last heard.
    end: Option<u64>,
    /// How far the last reply went, and how many in a row went exactly that far.
    stride: u64,
    steady_replies: usize,
    reply_size: usize,
    most_per_pull: usize,
}

impl Pipeline {
    const NEW: Self = Self {
        in_flight: 0,
        expected_end: None,
        end: None,
        stride: 0,
        steady_replies: 0,
        reply_size: USUAL_REPLY_SIZE,
        most_per_pull: MOST_PER_PULL,
    };

    fn next_start(&self, position: u64, most_in_flight: usize) -> Option<u64> {
        if self.in_flight == 0 {
            return Some(position);
        }
        let has_slot = self.in_flight < self.steady_replies.min(most_in_flight);
        self.expected_end.filter(|start| has_slot && Some(*start) < self.end)
    }

    /// The pulls in flight start at the wrong offsets, so no more are added. Their replies are still
    /// read, as one may announce a reset.
    fn stop_guessing(&mut self) {
        (self.expected_end, self.steady_replies) = (None, 0);
    }
}

impl Fetcher {
    /// `is_in_doubt` has the queue checked before anything is fetched.
    pub fn new(queue: &Queue, remembered: Option<Remembered>, is_in_doubt: bool, now: Instant) -> Self {
        Self {
            position: None,
            generation: 0,
            continuity: Continuity::new(queue, true, is_in_doubt),
            remembered,
            checks: Checks::default(),
            pipeline: Pipeline::NEW,
            on_path: OnPath::default(),
            heard: None,
            pages: 0,
            idle_since: now,
            damaged_at: None,
            consecutive_failures: 0,
            pull_at: None,
            replica: None,
            distrust_until: None,
            is_refused: false,
            is_unanswered: false,
        }
    }

    /// `stored` is the last offset that is known to have been committed.
    pub fn remember(&mut self, stored: u64) -> Option<Remembered> {
        self.remembered.take().or(self.continuity.remember(stored))
    }

    pub fn restart(&mut self, position: Option<u64>, stored: u64, step: &mut Step<'_>) {
        self.drop_pulls(step);
        let remembered = self.remember(stored).filter(|_| position.is_none());
        *self = Self {
            position,
            generation: self.generation,
            continuity: Continuity::new(step.queue, position.is_none(), false),
            checks: Checks { begun: self.checks.begun + 1, ..Checks::default() },
            ..Self::new(step.queue, remembered, false, step.now)
        };
    }

    pub fn drop_pulls(&mut self, step: &mut Step<'_>) {
        step.deliverer.unreserve(step.id, usize::MAX);
        step.actions.push(Action::DropPulls);
        self.generation += 1;
        self.pipeline = Pipeline { reply_size: self.pipeline.reply_size, ..Pipeline::NEW };
    }

    /// The offsets that the queue holds, if pulls keep that up to date. A held pull ends when a message
    /// arrives, but a queue that has fetched enough hears nothing.
    pub fn holds(&self, now: Instant) -> Option<Range<u64>> {
        let (holds, heard_at) = self.heard.clone()?;
        let is_listening = self.pipeline.in_flight > 0 && self.consecutive_failures == 0;
        (is_listening || now < heard_at + FRESH_FOR).then_some(holds)
    }

    pub fn is_stalled(&self) -> bool {
        self.is_refused || self.is_unanswered
    }

    /// Starts a check and pulls, as far as there is use and room for them. Returns when more are due.
    pub fn poll(&mut self, step: &mut Step<'_>) -> Option<Instant> {
        let position = self.position?;
        if let Some(remembered) = self.remembered.take() {
            self.continuity.resume(remembered, position);
        }
        let is_in_doubt = self.continuity.is_in_doubt(step.queue);
        let check_at = self.poll_check(position, is_in_doubt, step);
        self.pull_at.take_if(|at| *at <= step.now);
        if !is_in_doubt && self.pull_at.is_none() {
            self.start_pulls(position, step);
        }
        check_at.into_iter().chain(self.pull_at).min()
    }

    fn poll_check(&mut self, position: u64, is_in_doubt: bool, step: &mut Step<'_>) -> Option<Instant> {
        let is_wanted = match self.checks.in_flight {
            Some(is_exact) => is_in_doubt && !is_exact,
            None => is_in_doubt || self.continuity.wants_routine_check(),
        };
        let planned = self.checks.next.take().filter(|(_, is_exact)| *is_exact == is_in_doubt);
        if !is_wanted {
            return None;
        }
        let wait = || match self.checks.failures {
            0 if is_in_doubt || self.continuity.landmarks.is_none() => Duration::ZERO,
            failures if is_in_doubt => clock::backoff(FIRST_BACKOFF, LONGEST_BACKOFF, failures),
            _ => ROUTINE_CHECK,
        };
        let due = planned.map_or_else(|| step.now + wait(), |(due, _)| due);
        if step.now < due {
            self.checks.next = Some((due, is_in_doubt));
            return Some(due);
        }
        let check = self.continuity.begin_check(step.queue, position);
        (self.checks.begun, self.checks.in_flight) = (self.checks.begun + 1, Some(check.is_exact));
        step.actions.push(Action::Check { number: self.checks.begun, check });
        if check.is_exact {
            self.pipeline.stop_guessing();
        }
        None
    }

    fn start_pulls(&mut self, position: u64, step: &mut Step<'_>) {
        let (pipeline, lacks_master) = (&mut self.pipeline, step.queue.host().is_unreachable());
        let mut hold = if step.deliverer.queue_count() > HOLD_FOR_MANY.0 { HOLD_FOR_MANY.1 } else { HOLD };
        if simulation::skips_idle_time() {
            hold = hold.max((step.now - self.idle_since).min(LONGEST_SIMULATED_HOLD));
        }
        // Twice what is on the path, so that the rate can double with each round trip.
        let for_distance = 2 * self.on_path.messages();
        let pulls = PULLS_IN_FLIGHT.0 + for_distance / pipeline.stride.max(1) as usize;
        // A replica's reply is checked against the one before it, so its pulls go one at a time.
        let most_in_flight = if lacks_master { 1 } else { pulls.min(PULLS_IN_FLIGHT.1) };
        while let Some(offset) = pipeline.next_start(position, most_in_flight)
            && step.deliverer.room_to_fetch(
                step.id,
                pipeline.in_flight * pipeline.stride as usize,
                for_distance,
                pipeline.reply_size,
            )
        {
            // A long poll may wait for ever, and so may a pull to a failing broker. They reserve nothing.
            let is_caught_up = pipeline.end.is_some_and(|end| offset >= end);
            let reserves = !is_caught_up && self.consecutive_failures == 0;
            let reserved = if reserves { step.deliverer.reserve(step.id, pipeline.reply_size) } else { 0 };
            pipeline.in_flight += 1;
            pipeline.expected_end = Some(offset + pipeline.stride).filter(|_| !is_caught_up);
            step.actions.push(Action::Pull(PullRequest {
                generation: self.generation,
                offset,
                most: pipeline.most_per_pull,
                hold: is_caught_up.then_some(hold),
                // The master's advice holds only while it is there.
                replica: self.replica.filter(|_| !lacks_master),
                check: lacks_master.then(|| Box::new(self.continuity.after_replica(offset))),
                damaged_before: self.damaged_at,
                reserved,
                sent: step.now,
            }));
        }
    }

    /// Returns the offset to which an operator has reset the group, if the check heard of that.
    pub fn checked(
        &mut self,
        number: u64,
        check: &Check,
        finding: Result<Finding>,
        step: &mut Step<'_>,
    ) -> Option<u64> {
        let position = self.position.filter(|_| number == self.checks.begun)?;
        self.checks.in_flight = None;
        self.checks.failures = if finding.is_ok() { 0 } else { self.checks.failures.saturating_add(1) };
        match finding {
            Ok(Finding::Intact(found)) => self.continuity.confirm(check, found),
            Ok(Finding::ReplicaEndsAt(_)) => self.continuity.confirm(check, None),
            Ok(Finding::Reset(to)) => return Some(to),
            Ok(Finding::Replaced(to)) => {
                self.continuity.start_over(step.queue, check);
                // A reply to any of them could be from the old contents.
                self.drop_pulls(step);
                // What has been fetched is the only copy left, so it is still delivered.
                step.deliverer
                    .pages(step.id)
                    .iter()
                    .for_each(|(page, _)| page.is_replaced.store(true, Ordering::Relaxed));
                step.report_move(position, to.min(position));
                self.position = Some(to.min(position));
            }
            Err(error) if check.is_exact => {
                self.blame(position, error, !step.queue.host().is_unreachable(), step)
            }
            Err(error) => {
                // A held pull takes much longer to show that the master is frozen, and may be replaced.
                if error.kind() == ErrorKind::Timeout && step.queue.host().has_replicas() {
                    step.actions.push(Action::SuspectBroker);
                }
                self.continuity.check_failed()
            }
        }
        None
    }

    /// Returns the offset to which an operator has reset the group, if the reply says so.
    pub fn pulled(&mut self, result: PullResult, step: &mut Step<'_>) -> Option<u64> {
        let PullResult { request, reply, is_from_master, is_suspect, has_old_filter } = result;
        let position = self.position.filter(|_| request.generation == self.generation)?;
        self.pipeline.in_flight -= 1;
        step.deliverer.unreserve(step.id, request.reserved);

        let from_master = reply.as_ref().ok().filter(|_| is_from_master).map(|(page, _)| page);
        if let Some(page) = from_master {
            self.continuity.master_starts_at(page.offsets.start);
            if request.hold.is_none() {
                step.queue.host().note_distance(step.now - request.sent);
            }
        }
        if is_suspect {
            self.continuity.doubt();
        }
        let moved = from_master.and_then(|page| page.moved);
        let is_usable = moved.is_none() && request.offset == position && !has_old_filter;
        match (moved, reply) {
            (None, Ok((page, decoded))) if is_usable && !self.continuity.is_in_doubt(step.queue) => {
                self.advance(&request, &page, decoded, step);
            }
            (None, Err(error)) if is_usable => self.failed(position, error, is_from_master, step),
            (Some(OffsetMove::PastEnd), _) => {
                self.continuity.passed_end();
                self.back_off(step.now);
            }
            // Only the real gap is skipped. What has been fetched is the only copy left, so it stays.
            (Some(OffsetMove::Expired(start)), _) if position < start => {
                self.pipeline.stop_guessing();
                self.position = Some(start);
                step.report_move(position, start);
            }
            _ => self.pipeline.stop_guessing(),
        }
        step.deliverer.feed_starved();
        if let Some(OffsetMove::Reset(to)) = moved { Some(to) } else { None }
    }

    fn advance(&mut self, request: &PullRequest, page: &PullPage, decoded: Decoded, step: &mut Step<'_>) {
        let (Decoded { items, records, weight, cut }, position) = (decoded, request.offset);
        (self.pipeline.end, self.heard) = (Some(page.offsets.end), Some((page.offsets.clone(), step.now)));
        step.deliverer.count_pull(step.id, step.now - request.sent, step.now);
        if self.distrust_until.is_none_or(|until| until <= step.now) {
            self.replica = page.suggested_replica;
        }
        if !items.is_empty() {
            self.pipeline.reply_size = weight;
            // It is fetched again once there is room.
            if !step.deliverer.admits(step.id, weight, request.reserved) {
                return self.pipeline.stop_guessing();
            }
        }
        // A replica that lags may call our offset out of range. It is not followed backwards.
        let told = if page.moved.is_some() { 0 } else { page.next };
        let next = cut
            .as_ref()
            .map_or(told, |(offset, _)| *offset)
            .max(items.last().map_or(position, |last| last.offset + 1));
        match &cut {
            Some((_, Cut::Flawed(flaw))) if next == position => {
                return self.failed(position, flaw.clone(), true, step);
            }
            Some((offset, Cut::Damaged)) => self.damaged_at = Some(*offset),
            _ => drop(self.damaged_at.take_if(|offset| *offset < next)),
        }

        let (pipeline, stride) = (&mut self.pipeline, next - position);
        pipeline.most_per_pull =
            if cut.is_some() { records.max(1) } else { (pipeline.most_per_pull + 1).min(MOST_PER_PULL) };
        if stride > 0 && stride == pipeline.stride && stride == records as u64 {
            pipeline.steady_replies += 1;
        } else {
            pipeline.stop_guessing();
        }
        pipeline.stride = stride.min(MOST_PER_PULL as u64);
        // A server that neither moves on nor holds the pull must not be asked again at once.
        let was_not_held = if request.hold.is_some() {
            step.now - request.sent < FIRST_BACKOFF
        } else {
            next < page.offsets.end
        };
        if stride == 0 && was_not_held {
            self.consecutive_failures = self.consecutive_failures.min(2);
            self.back_off(step.now);
        } else {
            self.consecutive_failures = 0;
        }

        self.on_path.answered(records, step.queue.host().distance(), step.now);
        self.continuity
            .fetched(position..next, items.last().map(|last| Landmark::of(&last.record, last.offset)));
        (self.position, self.is_refused, self.is_unanswered) = (Some(next), false, false);
        if !items.is_empty() {
            (self.idle_since, self.pages) = (step.now, self.pages + 1);
            let page = Page::new(step.deliverer.generation(step.id).clone(), self.pages, items);
            step.deliverer.add(step.id, page.messages(0), weight, |_| None, step.now);
        }
    }

    /// Turns to a new master at once. A replica may hold a pull for seconds, whatever arrives meanwhile.
    pub fn follow_election(&mut self, step: &mut Step<'_>) {
        if self.pipeline.in_flight > 0 {
            self.drop_pulls(step);
        }
        if self.checks.in_flight.is_some() {
            self.continuity.check_failed();
        }
        (self.pull_at, self.checks) = (None, Checks { begun: self.checks.begun + 1, ..Checks::default() });
    }

    pub fn back_off(&mut self, now: Instant) {
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        self.pull_at = Some(now + clock::backoff(FIRST_BACKOFF, LONGEST_BACKOFF, self.consecutive_failures));
    }

    fn failed(&mut self, position: u64, error: Error, is_from_master: bool, step: &mut Step<'_>) {
        self.back_off(step.now);
        // The next pull is not held, so that it shows at once whether the queue works again.
        self.pipeline.end = None;
        self.pipeline.stop_guessing();
        if self.replica.take().is_some() {
            self.distrust_until = Some(step.now + DISTRUST_REPLICA);
        }
        // The topic may be gone, or a proxy's broker have been replaced.
        if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::Corrupt) {
            self.continuity.doubt();
        }
        self.blame(position, error, is_from_master, step);
    }

    fn blame(&mut self, position: u64, error: Error, is_from_master: bool, step: &mut Step<'_>) {
        self.is_unanswered |=
            error.kind() == ErrorKind::Timeout || self.consecutive_failures + self.checks.failures > 3;
        match error.kind() {
            // These are reported once for the broker, rather than for each of its queues.
            ErrorKind::Timeout | ErrorKind::Connection if is_from_master => {
                step.actions.push(Action::SuspectBroker)
            }
            // A master that has lost an election says that it is busy.
            ErrorKind::Busy if step.queue.host().has_replicas() => step.actions.push(Action::RefreshRoute),
            ErrorKind::Timeout | ErrorKind::Connection | ErrorKind::Busy => {}
            _ => {
                step.actions.push(Action::RefreshRoute);
                if !std::mem::replace(&mut self.is_refused, true) {
                    step.actions.push(Action::Report(Event::QueueStuck {
                        queue: step.queue.clone(),
                        offset: position,
                        error,
                    }));
                }
            }
        }
    }
}
