//! A POP consumer's popped messages, from the reply that brings each to the request that ends it. It
//! does no I/O and reads no clock: it takes [`Reply`]s and the time, and leaves [`Action`]s for its task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::polls::{LaneId, PollId, Polls, Unopened};
use crate::consumer::deliver::{Claim, Deliverer, Failure, QueueId, RetryDecision, RetryRules, Want};
use crate::model::{Error, ErrorKind, Event, Generation, Item, Page, Received, Reject, Result};
use crate::settings::ConsumerConfig;
use crate::wire::{PopHandle, PopPage, PopRequest, PoppedRecord};

/// A broker counts every return of a message as a retry, also after a lost reply or a shutdown, when
/// nobody has seen it. So unless this consumer knows that a message has had its last try, the message
/// may pass the retry limit by this much before it is dead-lettered on arrival.
const UNSEEN_RETURNS: u32 = 3;
const MOST_IDS_REMEMBERED: usize = 4096;

pub(super) enum Action {
    /// To be sent after the delay.
    Pop(PollId, PopRequest, Duration),
    Extend(u64, PopHandle),
    End(LaneId, PopHandle, Ending),
    Report(Event),
}

pub(super) enum Ending {
    Ack,
    /// The message is to come again after this long.
    GiveBack(Duration),
    /// Stored as a dead letter, and then acknowledged.
    DeadLetter(Received, Reject),
}

pub(super) enum Reply {
    /// With how long the broker took.
    Pop(PollId, Result<PopPage>, Duration),
    Extend(u64, Result<PopHandle>),
    End(LaneId, Ending, Result<()>),
    /// To acknowledgements that went together.
    Acks(Vec<LaneId>, Result<()>),
}

struct Lease {
    lane: LaneId,
    handle: PopHandle,
    was_packed: bool,
    /// Cancels the message's call. Absent until the message has gone to the deliverer.
    cancel: Option<CancellationToken>,
    /// The message's id, if a failure would end its retries.
    last_try: Option<String>,
    /// When to extend it, or to note that it has expired.
    due: Option<Instant>,
    /// Only the reply to an extension says how to end the lease, so an ending waits for it.
    is_extending: bool,
    ending: Option<Ending>,
}

pub(super) struct LeaseState {
    config: Arc<ConsumerConfig>,
    rules: RetryRules,
    pub actions: Vec<Action>,
    pub polls: Polls,
    /// By number, which is also the number of the message's page.
    leases: BTreeMap<u64, Lease>,
    last_number: u64,
    by_due: BTreeSet<(Instant, u64)>,
    /// The ids of unacknowledged messages that this consumer has handed over for their last try.
    last_tries: BTreeSet<String>,
    /// By id, how often the lite messages that have been given back have failed. A broker's count stands
    /// still for a lite topic's first message, and reads 0 in a reply that also has new messages.
    lite_failures: BTreeMap<String, u32>,
    stop: CancellationToken,
    /// The parent of each message's own token.
    closing: CancellationToken,
}

impl LeaseState {
    /// `wake` is notified whenever the deliverer has something new for it. It pops no more from `stop` on:
    /// the task then answers each pop at once, and asking again would never give its thread up.
    pub fn new(config: Arc<ConsumerConfig>, wake: Arc<Notify>, stop: &CancellationToken) -> Self {
        let (actions, leases, by_due, last_tries, lite_failures) = Default::default();
        // With order by key, the calls go on until the gaps are closed.
        let closing =
            if config.options.is_orderly_by_key() { CancellationToken::new() } else { stop.child_token() };
        let (rules, polls) = (RetryRules::new(&config.options), Polls::new(config.clone(), wake));
        Self {
            config,
            rules,
            actions,
            polls,
            leases,
            last_number: 0,
            by_due,
            last_tries,
            lite_failures,
            stop: stop.clone(),
            closing,
        }
    }

    /// Starts whatever is due, and returns when to call it again if nothing else happens.
    pub fn poll(&mut self, deliverer: &mut Deliverer, now: Instant) -> Option<Instant> {
        for queue in self.polls.busy_queues() {
            deliverer.take_handled(queue).into_iter().for_each(|number| self.end(number, Ending::Ack, now));
            deliverer
                .take_failures(queue)
                .into_iter()
                .for_each(|failure| self.failed(failure, queue, deliverer, now));
        }
        self.expire(deliverer, now);
        if self.config.options.handlers.is_some() && !self.is_stopping() && !deliverer.is_paused() {
            self.polls.pop_for_workers(deliverer, &mut self.actions);
        }
        self.polls.forget_unused(deliverer);
        self.by_due.first().map(|(due, _)| *due)
    }

    fn is_stopping(&self) -> bool {
        self.stop.is_cancelled() || self.closing.is_cancelled()
    }

    pub fn receive(&mut self, reply: Reply, deliverer: &mut Deliverer, now: Instant) {
        match reply {
            Reply::Pop(poll, page, took) => {
                let (records, error) = self.polls.answered(&poll, page, took, deliverer, now);
                self.report(error);
                records.into_iter().for_each(|popped| self.add(&poll, popped, deliverer, now));
            }
            Reply::Extend(number, result) => {
                let Some(lease) = self.leases.get_mut(&number) else { return };
                lease.is_extending = false;
                let (error, ending) = (result.map(|handle| lease.handle = handle).err(), lease.ending.take());
                self.report(error);
                match ending {
                    Some(ending) => self.end(number, ending, now),
                    None => self.schedule(number, now),
                }
            }
            Reply::Acks(lanes, result) => {
                lanes.iter().for_each(|lane| _ = self.polls.ended(lane, true));
                self.report(result.err());
            }
            Reply::End(lane, ending, result) => {
                let queue = self.polls.ended(&lane, true);
                if let Ending::DeadLetter(message, _) = ending {
                    if result.is_err() {
                        self.give_back_behind(&lane, message.page.number, deliverer, now);
                    }
                    deliverer.sent_back(queue, &message);
                }
                self.report(result.err());
            }
        }
    }

    fn report(&mut self, error: Option<Error>) {
        self.actions.extend(error.map(|error| Action::Report(Event::BackgroundError { error })));
    }

    fn add(&mut self, poll: &PollId, popped: PoppedRecord, deliverer: &mut Deliverer, now: Instant) {
        let PoppedRecord { record, handle, earlier_deliveries, was_packed } = popped;
        let (lane, is_wanted) = self.polls.lease(poll, &handle, &record, deliverer, now);
        self.last_number += 1;
        let number = self.last_number;
        let lease = Lease {
            lane: lane.clone(),
            handle,
            was_packed,
            cancel: None,
            last_try: None,
            due: None,
            is_extending: false,
            ending: None,
        };
        self.leases.insert(number, lease);
        if !is_wanted {
            self.end(number, Ending::Ack, now);
        } else if self.is_stopping() {
            self.end(number, Ending::GiveBack(Duration::ZERO), now);
        } else {
            let queue = self.leases[&number].handle.queue.clone();
            self.polls.lane(&lane).unopened.push_back(Unopened { number, queue, record, earlier_deliveries });
            self.schedule(number, now);
        }
    }

    /// A record that there is room for. The caller decompresses it, and calls [`opened`](Self::opened).
    pub fn next_to_open(&mut self, deliverer: &Deliverer) -> Option<Unopened> {
        self.polls.next_to_open(deliverer)
    }

    pub fn opened(
        &mut self,
        number: u64,
        mut item: Item,
        earlier_deliveries: u32,
        deliverer: &mut Deliverer,
        now: Instant,
    ) {
        let Some(lease) = self.leases.get_mut(&number).filter(|lease| lease.ending.is_none()) else { return };
        // A broker that copied a lite topic's first message itself would lose that lite topic's second.
        if lease.handle.is_retry() || lease.was_packed || self.config.options.lite.is_some() {
            item.extra_mut().needs_copy = true;
        }
        let weight = size_of::<Lease>()
            + size_of::<Page>()
            + item.record.size()
            + item.inflated().map_or(0, Bytes::len);
        let queue = self.polls.opened(&lease.lane, weight);
        let ended = self.closing.child_token();
        lease.cancel = Some(ended.clone());
        let page =
            Page::new(Arc::new(Generation { queue: lease.handle.queue.clone(), ended }), number, vec![item]);
        let mut message = page.messages(earlier_deliveries).next().expect("the page has one");
        if !self.lite_failures.is_empty()
            && let Some(failures) = self.lite_failures.remove(message.id())
        {
            message.failures += failures.saturating_sub(message.reconsume_times());
        }
        lease.last_try = self.rules.is_last_try(&message).then(|| message.id().to_owned());
        // The broker's POP path has no retry limit of its own.
        let is_spent = |limit: &u32| {
            let allowance = if self.last_tries.contains(message.id()) { 0 } else { UNSEEN_RETURNS };
            message.reconsume_times() > limit.saturating_add(allowance)
        };
        let spent = |message: &Received| {
            let text = || format!("it was popped {} times and never acknowledged", message.reconsume_times());
            self.rules.limit.filter(is_spent).map(|_| Reject::failure(text()))
        };
        deliverer.add(queue, [message.clone()].into_iter(), weight, spent, now);
    }

    fn schedule(&mut self, number: u64, now: Instant) {
        let (options, Some(lease)) = (&self.config.options, self.leases.get_mut(&number)) else { return };
        let visible_at = lease.handle.visible_at;
        let extends = options.auto_extend && options.handlers.is_some();
        let due = if extends { now + visible_at.saturating_duration_since(now) / 2 } else { visible_at };
        self.by_due.insert((*lease.due.insert(due), number));
    }

    /// Extends the leases that are halfway through their time, and gives up those whose time has passed.
    pub fn expire(&mut self, deliverer: &mut Deliverer, now: Instant) {
        let mut undelivered = 0;
        while let Some((_, number)) = self.by_due.first().copied().filter(|(due, _)| *due <= now) {
            self.by_due.pop_first();
            let lease = self.leases.get_mut(&number).expect("a lease leaves `by_due` with `leases`");
            lease.due = None;
            if now < lease.handle.visible_at {
                lease.is_extending = true;
                self.actions.push(Action::Extend(number, lease.handle.clone()));
            } else if self.withdraw(number, deliverer) {
                undelivered += 1;
                let lane = self.leases[&number].lane.clone();
                self.end(number, Ending::GiveBack(Duration::ZERO), now);
                self.give_back_behind(&lane, number, deliverer, now);
            } else if let Lease { cancel: Some(cancel), last_try, .. } = &self.leases[&number] {
                cancel.cancel();
                self.remember_last_try(last_try.clone());
            }
        }
        let text = || {
            format!(
                "{undelivered} popped messages were not handed over within the `invisible_time`, and will come again"
            )
        };
        self.report((undelivered > 0).then(|| Error::new(ErrorKind::Timeout, text())));
    }

    /// Takes back a message that has not been handed over. Returns false if it has been.
    fn withdraw(&mut self, number: u64, deliverer: &mut Deliverer) -> bool {
        let lease = &self.leases[&number];
        let lane = self.polls.lane(&lease.lane);
        if let Ok(at) = lane.unopened.binary_search_by_key(&number, |unopened| unopened.number) {
            lane.unopened.remove(at);
        }
        lease.ending.is_none() && (lease.cancel.is_none() || deliverer.withdraw(lane.id, number))
    }

    fn failed(
        &mut self,
        Failure { message, reject, decision }: Failure,
        queue: QueueId,
        deliverer: &mut Deliverer,
        now: Instant,
    ) {
        let number = message.page.number;
        match decision {
            RetryDecision::GiveBack(delay) => {
                if self.config.options.lite.is_some() {
                    self.remember_lite_failure(&message);
                }
                let lane = self.leases[&number].lane.clone();
                self.end(number, Ending::GiveBack(delay), now);
                self.give_back_behind(&lane, number, deliverer, now);
                deliverer.sent_back(queue, &message);
            }
            _ => self.end(number, Ending::DeadLetter(message, reject), now),
        }
    }

    /// In an ordered queue, nothing may be handed over ahead of a message that is to come again.
    pub fn give_back_behind(&mut self, lane: &LaneId, number: u64, deliverer: &mut Deliverer, now: Instant) {
        if self.config.options.orderly {
            let behind = self.leases.range(number + 1..).filter(|(_, lease)| lease.lane == *lane);
            self.give_back_waiting(behind.map(|(number, _)| *number).collect(), deliverer, now);
        }
    }

    fn give_back_waiting(&mut self, numbers: Vec<u64>, deliverer: &mut Deliverer, now: Instant) {
        for number in numbers {
            if self.withdraw(number, deliverer) {
                self.end(number, Ending::GiveBack(Duration::ZERO), now);
            }
        }
    }

    fn remove(&mut self, number: u64) -> Option<Lease> {
        let lease = self.leases.remove(&number)?;
        lease.due.inspect(|due| _ = self.by_due.remove(&(*due, number)));
        Some(lease)
    }

    fn end(&mut self, number: u64, ending: Ending, now: Instant) {
        if let Some(lease) = self.leases.get_mut(&number).filter(|lease| lease.is_extending) {
            lease.ending = Some(ending);
        } else if let Some(Lease { lane, handle, last_try, .. }) = self.remove(number) {
            // One whose time has passed is coming back already.
            if matches!(ending, Ending::GiveBack(_)) && handle.visible_at <= now {
                self.polls.ended(&lane, false);
                return;
            }
            if let (Ending::Ack, Some(id)) = (&ending, last_try) {
                self.last_tries.remove(&id);
            }
            self.polls.ending(&lane);
            self.actions.push(Action::End(lane, handle, ending));
        }
    }

    fn remember_last_try(&mut self, id: Option<String>) {
        self.last_tries.extend(id);
        if self.last_tries.len() > MOST_IDS_REMEMBERED {
            self.last_tries.pop_first();
        }
    }

    fn remember_lite_failure(&mut self, message: &Received) {
        if self.lite_failures.len() >= MOST_IDS_REMEMBERED {
            self.lite_failures.pop_first();
        }
        self.lite_failures.insert(message.id().to_owned(), message.reconsume_times().saturating_add(1));
    }

    /// The application has acknowledged a message that it took.
    pub fn forget_last_try(&mut self, id: &str) {
        self.last_tries.remove(id);
    }

    /// Up to `most` messages, which are the application's to end from now on.
    pub fn take(
        &mut self,
        most: usize,
        deliverer: &mut Deliverer,
        now: Instant,
    ) -> Vec<(Received, PopHandle)> {
        self.expire(deliverer, now);
        let (mut taken, mut message) = (Vec::new(), None);
        while taken.len() < most
            && let Claim::Taken(call) = deliverer.claim(Want::UpTo(1), now, |next| message = Some(next))
            && let Some(message) = message.take()
        {
            deliverer.release(call, &message);
            if let Some(Lease { lane, handle, last_try, .. }) = self.remove(message.page.number) {
                self.polls.ended(&lane, false);
                self.remember_last_try(last_try);
                taken.push((message, handle));
            }
        }
        taken
    }

    /// Whether messages have arrived that have not been handed over, or are being ended.
    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    pub fn is_closing_gaps(&self, deliverer: &Deliverer) -> bool {
        self.polls.queues().any(|(_, queue, _)| deliverer.is_closing_gaps(queue))
    }

    /// Pops no more, cancels the running calls, and gives back all else.
    pub fn close(&mut self, deliverer: &mut Deliverer, now: Instant) {
        self.closing.cancel();
        self.give_back_waiting(self.leases.keys().copied().collect(), deliverer, now);
        self.polls.queues().for_each(|(_, queue, _)| deliverer.revoke(queue));
    }

    /// Whether every lease that can be ended has been. That of a dropped call is left to expire.
    pub fn is_drained(&self, deliverer: &Deliverer) -> bool {
        deliverer.running_calls() == 0
            && !self.polls.is_ending_any()
            && self.leases.values().all(|lease| lease.ending.is_none())
    }
}
