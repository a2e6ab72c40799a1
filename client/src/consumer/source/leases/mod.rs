//! The source of POP consumers: messages that a broker lends for their invisible time.
//!
//! [`LeaseState`] decides, and [`LeaseTask`] makes its requests.

mod acks;
mod polls;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use acks::{AckBatch, Acks};
use futures_util::future::poll_immediate;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use liftmq_remoting::transport::BoxFuture;
use polls::{LaneId, PollId, Unopened};
use state::{Action, Ending, LeaseState, Reply};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::consumer::deliver::Deliverer;
use crate::consumer::group::{Group, Standing};
use crate::consumer::shared::SharedDeliverer;
use crate::model::{Error, ErrorKind, Health, Item, Queue, Received, Result, Subscription};
use crate::support::{Mutex, Timer, clock};
use crate::wire::remoting::offset_of;
use crate::wire::{PopHandle, PopPage, PopRequest};

/// How long the pops in flight are waited for, at the end of a `receive` or of the consumer.
const LAST_POPS: Duration = Duration::from_millis(200);

/// How long a subscription's first receives get to reach the brokers, unless they are answered sooner.
const FIRST_RECEIVES: Duration = Duration::from_secs(1);

pub(crate) struct LeaseSource {
    group: Arc<Group>,
    deliverer: Arc<SharedDeliverer>,
    /// Taken before the deliverer's lock.
    state: Mutex<LeaseState>,
    /// Wakes the task.
    wake: Arc<Notify>,
    /// Wakes the callers of `receive` after each turn of the task.
    changed: Notify,
    /// Cancelled when the consumer begins to shut down.
    stop: CancellationToken,
}

impl LeaseSource {
    pub fn new(group: Arc<Group>, deliverer: Arc<SharedDeliverer>, stop: CancellationToken) -> Self {
        let wake = Arc::<Notify>::default();
        let state = Mutex::new(LeaseState::new(group.config.clone(), wake.clone(), &stop));
        Self { group, deliverer, state, wake, changed: Notify::new(), stop }
    }

    fn with<T>(&self, step: impl FnOnce(&mut LeaseState, &mut Deliverer, Instant) -> T) -> T {
        let mut state = self.state.lock();
        self.deliverer.with(|deliverer| step(&mut state, deliverer, Instant::now()))
    }

    /// Takes up the current subscriptions and routes.
    pub fn update_queues(&self) {
        // They are read under the lock, so that of two callers the later one has the later routes.
        let mut state = self.state.lock();
        let with_queues = |subscription: Arc<Subscription>| {
            let queues = self.group.instance.routes.cached(subscription.topic())?.readable.clone();
            Some((subscription, queues))
        };
        let wanted: Vec<_> = self.group.subscriptions().into_iter().filter_map(with_queues).collect();
        self.deliverer.with(|deliverer| state.polls.set_queues(&wanted, deliverer, Instant::now()));
        drop(state);
        self.wake.notify_one();
    }

    /// Over gRPC and with lite topics, it is the first receive that fixes where a new group starts, and that
    /// checks the subscription. A proxy holds one that finds nothing for 5 s, and says nothing meanwhile, so
    /// this waits only for a while.
    pub async fn first_receives(&self) -> Result<()> {
        if self.group.has_offsets() {
            return Ok(());
        }
        let sources = self.with(|state, deliverer, _| {
            if self.group.options().handlers.is_none() {
                state.polls.pop_for_caller(1, Duration::ZERO, deliverer, &mut state.actions);
            }
            state.polls.unanswered()
        });
        self.wake.notify_one();
        let until = clock::deadline(FIRST_RECEIVES);
        loop {
            let changed = self.changed.notified();
            let answers =
                self.with(|state, _, _| Vec::from_iter(sources.iter().map(|id| state.polls.answer_of(id))));
            let mut errors = answers.iter().flatten().filter_map(|answer| answer.as_ref().err());
            let is_lasting = |error: &&Error| {
                error.is_denial() || matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
            };
            if let Some(error) = errors.find(is_lasting) {
                return Err(error.clone());
            }
            if answers.iter().all(Option::is_some) || tokio::time::timeout_at(until, changed).await.is_err() {
                return Ok(());
            }
        }
    }

    /// Up to `most` messages as soon as there are any, or none at the `deadline`.
    pub async fn receive(&self, most: usize, deadline: Instant) -> Result<Vec<(Received, PopHandle)>> {
        let mut replies_before = None;
        loop {
            let changed = self.changed.notified();
            let (taken, is_popping, has_actions) = self.with(|state, deliverer, now| {
                let taken = state.take(most, deliverer, now);
                if taken.is_empty() && !deliverer.is_closed() {
                    let errors: Option<Vec<_>> = state.polls.errors().collect();
                    let has_new_replies = replies_before.is_some_and(|before| before < state.polls.replies);
                    if let Some((_, error)) =
                        errors.filter(|_| has_new_replies).and_then(|errors| errors.first().copied())
                    {
                        return Err(error.clone());
                    }
                    if !state.has_leases() && (now < deadline || replies_before.is_none()) {
                        replies_before.get_or_insert(state.polls.replies);
                        state.polls.pop_for_caller(
                            most,
                            deadline.saturating_duration_since(now),
                            deliverer,
                            &mut state.actions,
                        );
                    }
                }
                Ok((taken, state.polls.is_popping_any() || state.has_leases(), !state.actions.is_empty()))
            })?;
            if has_actions {
                self.wake.notify_one();
            }
            if !taken.is_empty() {
                return Ok(taken);
            }
            // Even with no time to wait, the brokers get a moment to say what they have.
            let give_up_at = if is_popping { deadline + LAST_POPS } else { deadline };
            match self.stop.run_until_cancelled(tokio::time::timeout_at(give_up_at, changed)).await {
                None => {
                    return Err(Error::new(
                        ErrorKind::WrongState,
                        "cannot receive: the consumer is shutting down",
                    ));
                }
                Some(Err(_)) => return Ok(Vec::new()),
                Some(Ok(())) => {}
            }
        }
    }

    /// The application has not taken an ordered message after all, so those behind it have to go back.
    pub fn give_back_behind(&self, message: &Received) {
        self.with(|state, deliverer, now| {
            state.give_back_behind(&state.polls.lane_of(message.queue()), message.page.number, deliverer, now)
        });
        self.wake.notify_one();
    }

    /// Counts a delivery to the application. `failure` says why, unless it was handled.
    pub fn count_delivery(&self, queue: &Queue, failure: Option<Error>) {
        self.with(|state, deliverer, now| match failure {
            Some(error) => deliverer.count_failure(state.polls.id_of(queue), error, now),
            None => deliverer.count_success(state.polls.id_of(queue), now),
        });
    }

    /// What is known of each queue's lag. A pop's reply does not say how far the group is.
    pub fn standings(&self) -> Vec<Standing> {
        self.with(|state, deliverer, _| {
            let standing = |(queue, id): (Option<&Queue>, _)| {
                let (pages, oldest) = (deliverer.pages(id), deliverer.pages(id).first_unfinished());
                // A retry queue has no route, so only what has been popped from it counts.
                let here = queue.is_none().then(|| 0..pages.unfinished() as u64);
                let queue = queue.or(oldest.as_ref().map(Received::queue))?.clone();
                Some(Standing { queue, next: here.as_ref().map(|_| 0), holds: here, oldest })
            };
            state.polls.listed_lanes().filter_map(standing).collect()
        })
    }

    /// The application has acknowledged a message that was on its last try.
    pub fn forget_last_try(&self, message: &Received) {
        self.state.lock().forget_last_try(message.id());
    }

    /// Each queue that is popped, with the count of its messages that are here and not yet ended.
    pub fn reports(&self) -> BTreeMap<Queue, usize> {
        let mut reports = BTreeMap::new();
        self.state
            .lock()
            .polls
            .queues()
            .for_each(|(queue, _, leases)| *reports.entry(queue.clone()).or_default() += leases);
        reports
    }

    pub fn add_problems(&self, health: &mut Health) {
        let namespace = &self.group.config.settings.namespace;
        self.with(|state, deliverer, _| {
            let stuck = state.polls.queues().filter(|(_, id, _)| deliverer.status(*id).is_stuck);
            health.stuck_queues.extend(BTreeSet::from_iter(stuck.map(|(queue, _, _)| queue.clone())));
            health.add_failing(state.polls.errors().flatten().map(|(topic, _)| namespace.unwrap(topic)));
        });
    }

    async fn pop(self: Arc<Self>, poll: PollId, request: PopRequest, delay: Duration) -> Reply {
        if !delay.is_zero() {
            self.stop.run_until_cancelled(tokio::time::sleep(delay)).await;
        }
        if self.stop.is_cancelled() {
            return Reply::Pop(poll, Ok(PopPage::default()), Duration::ZERO);
        }
        let began = Instant::now();
        let page =
            self.group.instance.wire.pop(&self.group.instance.client_id, self.group.name(), &request).await;
        // Behind a proxy, nothing else shows that a broker has restarted, and so forgotten the lite topics.
        self.group.lite.iter().filter(|_| page.is_err()).for_each(|lite| lite.sync_soon());
        Reply::Pop(poll, page, began.elapsed())
    }

    async fn extend(self: Arc<Self>, number: u64, mut handle: PopHandle) -> Reply {
        let group = &self.group;
        let extended =
            group.instance.wire.hide_for(group.name(), &mut handle, group.options().invisible_time).await;
        let explain = |error: Error| error.context(format_args!("cannot extend {handle}"));
        Reply::Extend(number, extended.map_err(explain).map(|()| handle))
    }

    async fn ack(self: Arc<Self>, mut batch: AckBatch) -> Reply {
        let acked = self.group.instance.wire.ack(self.group.name(), &Vec::from_iter(&batch.handles)).await;
        let explain = |error: Error| match &batch.handles[..] {
            [handle] => error.context(format_args!("cannot acknowledge {handle}")),
            all => error.context(format_args!("cannot acknowledge {} and {} more", all[0], all.len() - 1)),
        };
        Reply::Acks(std::mem::take(&mut batch.lanes), acked.map_err(explain))
    }

    async fn end(self: Arc<Self>, lane: LaneId, mut handle: PopHandle, ending: Ending) -> Reply {
        let (wire, group) = (&self.group.instance.wire, self.group.name());
        let (verb, result) = match &ending {
            Ending::Ack => ("acknowledge", wire.ack(group, &[&handle]).await),
            Ending::GiveBack(delay) => ("give back", wire.hide_for(group, &mut handle, *delay).await),
            Ending::DeadLetter(message, reject) => {
                match Box::pin(self.group.dead_letter_popped(message, &handle, reject)).await {
                    Ok(()) => ("acknowledge", wire.ack(group, &[&handle]).await),
                    failed => ("dead-letter", failed),
                }
            }
        };
        Reply::End(
            lane,
            ending,
            result.map_err(|error| error.context(format_args!("cannot {verb} {handle}"))),
        )
    }
}

/// Makes the requests that the [`LeaseState`] asks for.
pub(crate) struct LeaseTask {
    source: Arc<LeaseSource>,
    requests: FuturesUnordered<BoxFuture<'static, Reply>>,
    acks: Acks,
    timer: Timer,
}

impl LeaseTask {
    pub fn new(source: Arc<LeaseSource>) -> Self {
        source.update_queues();
        Self { source, requests: FuturesUnordered::new(), acks: Acks::default(), timer: Timer::default() }
    }

    /// Never ends. Cancel safe.
    pub async fn run(&mut self) {
        loop {
            let due = self.turn();
            self.wait(due).await;
        }
    }

    /// Gives back what was never handed over, and ends the leases of the running calls as those end.
    pub async fn release_all(&mut self) {
        self.close_gaps().await;
        self.source.with(LeaseState::close);
        let last_pops_until = clock::deadline(LAST_POPS + self.source.state.lock().polls.longest_distance());
        loop {
            let due = self.turn();
            let (is_drained, awaits_pops) = self.source.with(|state, deliverer, now| {
                // A call that has ended since the turn has left its result, which is collected first.
                state.poll(deliverer, now);
                let is_drained = state.is_drained(deliverer) && !state.polls.has_further_pops();
                (is_drained, state.polls.is_popping_any() && now < last_pops_until)
            });
            if is_drained && !awaits_pops {
                return;
            }
            self.wait(due.into_iter().chain(awaits_pops.then_some(last_pops_until)).min()).await;
        }
    }

    /// An ordered queue is popped again from its first unacknowledged message, whatever was acknowledged after it.
    async fn close_gaps(&mut self) {
        let until = clock::deadline(self.source.group.options().time_for_gaps(true));
        while self.source.group.options().is_orderly_by_key() {
            let due = self.turn();
            if !self.source.with(|state, deliverer, now| now < until && state.is_closing_gaps(deliverer)) {
                return;
            }
            self.wait(Some(due.map_or(until, |due| due.min(until)))).await;
        }
    }

    fn turn(&mut self) -> Option<Instant> {
        let source = &self.source;
        let mut next = source.with(|state, deliverer, _| state.next_to_open(deliverer));
        while let Some(Unopened { number, queue, record, earlier_deliveries }) = next {
            let offset = offset_of(record.queue_offset());
            let item = source
                .group
                .classify_one(Item::new(record, offset, source.group.options().max_body_size), &queue);
            next = source.with(|state, deliverer, now| {
                state.opened(number, item, earlier_deliveries, deliverer, now);
                state.next_to_open(deliverer)
            });
        }
        let (due, actions) = source
            .with(|state, deliverer, now| (state.poll(deliverer, now), std::mem::take(&mut state.actions)));
        for action in actions {
            let source = source.clone();
            match action {
                Action::Pop(poll, request, delay) => {
                    self.requests.push(source.pop(poll, request, delay).boxed())
                }
                Action::Extend(number, handle) => self.requests.push(source.extend(number, handle).boxed()),
                // An ordered queue gives nothing more until its acknowledgements are in, so those do not wait.
                Action::End(lane, handle, Ending::Ack) if !source.group.options().is_orderly_by_queue() => {
                    self.acks.add(lane, handle)
                }
                Action::End(lane, handle, ending) => {
                    self.requests.push(source.end(lane, handle, ending).boxed())
                }
                Action::Report(event) => source.group.reporter.report(event),
            }
        }
        // The request in flight may take all its time, and so may the next.
        let urgent_before = clock::deadline(source.group.config.settings.request_timeout.saturating_mul(2));
        let ready = self.acks.take_ready(urgent_before);
        self.requests.extend(ready.into_iter().map(|batch| source.clone().ack(batch).boxed()));
        source.changed.notify_waiters();
        due
    }

    async fn wait(&mut self, due: Option<Instant>) {
        tokio::select! {
            biased;
            Some(first) = self.requests.next() => {
                let mut replies = vec![first];
                while let Some(Some(reply)) = poll_immediate(self.requests.next()).await {
                    replies.push(reply);
                }
                self.source.with(|state, deliverer, now| replies.into_iter().for_each(|reply| state.receive(reply, deliverer, now)));
            }
            () = self.source.wake.notified() => {}
            () = self.timer.until(due) => {}
        }
    }
}
