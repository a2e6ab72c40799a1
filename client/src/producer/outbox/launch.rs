//! Takes batches out of the outbox: into requests or, once they are late, to their end.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::Outbox;
use super::batch::BrokenKeys;
use super::in_flight::{Attempt, InFlight, SentRequest};
use super::lane::Lane;
use super::plan::{self, Plan};
use super::retry::attempt_limit;
use super::topic::Topic;
use super::topics::LaneId;
use crate::model::{Error, ErrorKind, Kind, Outcome, Queue};
use crate::support::clock;

/// Sweeps for late messages walk every batch, so they are at least this far apart.
const EXPIRY_GRAIN: Duration = Duration::from_millis(1);

impl<R: SentRequest> InFlight<R> {
    /// Ends the sends that are late, and moves what can leave to `leaving`. The caller sends each of
    /// those, and then calls [`submitted`](Self::submitted). Returns when to look again.
    pub fn launch(&mut self, outbox: &mut Outbox, now: Instant) -> Option<Instant> {
        if outbox.next_expiry.is_some_and(|next| next <= now) {
            self.expire(outbox, now);
        }
        self.advance_lines(outbox, now);
        [self.pick(outbox, now), self.links.next_turn(), outbox.next_expiry].into_iter().flatten().min()
    }

    /// Lets the lanes that have waited longest go first.
    fn advance_lines(&mut self, outbox: &mut Outbox, now: Instant) {
        for broker in 0..self.links.count() {
            while let Some(id) = self.links.get(broker).next_in_line(now) {
                let Some(topic) = outbox.topics.at(id.topic) else { continue };
                let Some(lane) = topic.lanes.get_mut(id.lane) else { continue };
                lane.is_in_line = false;
                if let Plan::Go { queue, could_fail_over } =
                    plan::plan(lane, true, &mut topic.spread, &mut self.links, now)
                {
                    self.depart(id, topic, queue, could_fail_over, now);
                }
                outbox.list(id);
            }
        }
    }

    /// Gives each lane one batch at a time, in turn, until all have to wait.
    fn pick(&mut self, outbox: &mut Outbox, now: Instant) -> Option<Instant> {
        let mut due = None;
        let mut waiting = VecDeque::new();
        while let Some(id) = outbox.listed.pop_front() {
            let Some(topic) = outbox.topics.at(id.topic) else { continue };
            let Some(lane) = topic.lanes.get_mut(id.lane) else { continue };
            match plan::plan(lane, false, &mut topic.spread, &mut self.links, now) {
                Plan::Go { queue, could_fail_over } => {
                    self.depart(id, topic, queue, could_fail_over, now);
                    outbox.listed.push_back(id);
                }
                Plan::Wait(until) => {
                    due = [due, until].into_iter().flatten().min();
                    waiting.push_back(id);
                }
                Plan::Line(broker, until) => {
                    lane.is_listed = false;
                    if !std::mem::replace(&mut lane.is_in_line, true) {
                        self.links.get(broker).line.push_back((id, until));
                    }
                }
                Plan::Park => lane.is_listed = false,
                Plan::Fail(error) => {
                    let (mut batch, mut broken) =
                        (lane.queued.pop_front().expect("it was planned"), BrokenKeys::default());
                    let outcome = batch.history.outcome();
                    lane.failed_at =
                        Some(now).filter(|_| error.kind() == ErrorKind::Timeout).or(lane.failed_at);
                    outbox.budget.fail_where(&mut lane.load, &mut batch, outcome, &mut broken, |_, _| {
                        Some(error.clone())
                    });
                    outbox.budget.hold_back(topic, id.lane, broken, now);
                    outbox.listed.push_back(id);
                }
            }
        }
        outbox.listed.append(&mut waiting);
        due
    }

    /// Fails every message whose deadline has passed, in flight or queued.
    fn expire(&mut self, outbox: &mut Outbox, now: Instant) {
        let mut broken = FxHashMap::<LaneId, BrokenKeys>::default();
        let overdue = self.attempts.values_mut().filter(|attempt| attempt.has_overdue_messages(now));
        for attempt in overdue {
            let Some(topic) = outbox.topics.at(attempt.lane.topic) else { continue };
            let text = format!(
                "the deadline passed with no reply from {}",
                attempt.request.describe(attempt.queue.host())
            );
            let late = Error::new(ErrorKind::Timeout, text);
            let Lane { load, failed_at, .. } = &mut topic.lanes[attempt.lane.lane];
            let broken = broken.entry(attempt.lane).or_default();
            *failed_at = Some(now);
            outbox.budget.fail_where(load, &mut attempt.batch, Outcome::Unknown, broken, |entry, broken| {
                entry.is_behind_failure |= broken.holds_back(entry);
                (entry.deadline <= now).then(|| late.clone())
            });
        }
        for (number, topic) in outbox.topics.numbered() {
            for lane in 0..topic.lanes.len() {
                let broken = broken.remove(&LaneId { topic: number, lane }).unwrap_or_default();
                outbox.budget.sweep(topic, lane, broken, now);
            }
        }
        let queued = outbox.topics.iter().flat_map(|topic| &topic.lanes).flat_map(|lane| &lane.queued);
        let batches = queued.chain(self.attempts.values().map(|attempt| &attempt.batch));
        let earliest = batches.filter(|batch| !batch.entries.is_empty()).map(|batch| batch.earliest).min();
        outbox.next_expiry = earliest.map(|earliest| earliest.max(now + EXPIRY_GRAIN));
    }

    fn depart(&mut self, id: LaneId, topic: &mut Topic, queue: Queue, could_fail_over: bool, now: Instant) {
        let (lane, broker) = (&mut topic.lanes[id.lane], queue.host().index);
        let link = self.links.get(broker);
        let first = lane.queued.front_mut().expect("it was planned");
        let ready = if link.added.is_some() { first.gather_alike() } else { &first.entries[..1] };
        let (count, key_check) = topic.keyless.next_request(ready, &queue, topic.key_in_header, now);
        let mut batch = match count < first.entries.len() {
            true => first.split_front(count),
            false => lane.queued.pop_front().expect("it was planned"),
        };
        batch.is_open = false;
        lane.usual_batch = batch.entries.len().max(lane.usual_batch * 3 / 4);
        lane.count_in_flight(broker, 1);
        link.window.enter(batch.wire_size);

        let times = (
            self.options.timeout_of(&batch.entries[0].message).max(batch.latest - now),
            batch.earliest - now,
        );
        let could_fail_over = could_fail_over || self.options.proxies > 1;
        let limit =
            attempt_limit(&batch.history, &self.options, could_fail_over, times, queue.host().round_trip());
        self.last_id += 1;
        self.leaving.push(Box::new(Attempt {
            id: self.last_id,
            lane: id,
            added: link.added.clone(),
            key_in_header: topic.key_in_header,
            slots: batch.irregular_slots(),
            wire_size: batch.wire_size,
            was_batch_frame: topic.key_in_header.needs_batch_frame(&batch.entries),
            was_ambiguous: std::mem::replace(&mut batch.history.ambiguous, true),
            is_reply: batch.entries[0].message.kind() == Kind::Reply,
            key_check,
            meter: topic.meter.clone(),
            sent: now,
            deadline: clock::after(now, limit),
            request: R::default(),
            batch,
            queue,
        }));
    }
}

impl<R: SentRequest> Attempt<R> {
    /// Whether any member's deadline has passed. It is false if the attempt itself is about to fail, as
    /// that gives a more exact outcome: it has timed out, or it was never written and now cannot be.
    fn has_overdue_messages(&self, now: Instant) -> bool {
        !self.batch.entries.is_empty()
            && self.batch.earliest <= now
            && self.deadline > now
            && (self.batch.latest > now || self.request.has_left())
    }
}
