//! Drives the outbox. Senders put messages in through [`intake`]. One task, the [`Dispatcher`], looks up
//! routes, writes the requests, reads the replies and holds the deadlines.

pub(super) mod callback;
mod compress;
mod intake;
mod routing;
mod service;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
pub(crate) use intake::{Caller, uses_up_a_turn};
use liftmq_remoting::transport::BoxFuture;
pub(crate) use service::Producer;
use smol_str::SmolStr;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::model::{AttemptResult, Broker, Receipt, Result, Route};
use crate::producer::outbox::{Attempt, FollowUp, InFlight, SentRequest};
use crate::settings::ProducerOptions;
use crate::support::{Timer, clock, spare_buffers};
use crate::wire::{RawReply, SendRequest, Sender, Submitted};

/// A topic with no send for between one and two of these is forgotten.
const IDLE_SWEEP: Duration = Duration::from_secs(300);
/// Signals taken in one go.
const SIGNALS_PER_TURN: usize = 256;

pub(crate) enum Signal {
    Reply(u64, RawReply),
    /// The instance has a new route for this wire topic.
    RouteChanged(String),
}

impl SentRequest for Submitted {
    fn has_left(&self) -> bool {
        self.awaits_reply()
    }

    fn describe(&self, broker: &Broker) -> String {
        Submitted::describe(self, broker)
    }
}

struct Dispatcher {
    producer: Arc<Producer>,
    signals: mpsc::UnboundedReceiver<Signal>,
    lookups: FuturesUnordered<BoxFuture<'static, (SmolStr, Result<Arc<Route>>)>>,
    in_flight: InFlight<Submitted>,
    /// Made again after each idle sweep, so that it keeps nothing for forgotten topics.
    sender: Sender,
}

impl Dispatcher {
    fn new(producer: Arc<Producer>, signals: mpsc::UnboundedReceiver<Signal>) -> Self {
        Self {
            in_flight: InFlight::new(producer.config.options.clone()),
            sender: Sender::new(&producer.instance.wire, producer.config.clone()),
            lookups: FuturesUnordered::new(),
            producer,
            signals,
        }
    }

    /// Runs until `stop`, and then until nothing is pending. Returns the deadline of the shutdown.
    async fn run(mut self, stop: CancellationToken) -> Instant {
        let producer = self.producer.clone();
        let mut stopped = pin!(stop.cancelled());
        let (mut timer, mut due) = (Timer::default(), Instant::now());
        let (mut next_sweep, mut ends_by) = (clock::deadline(IDLE_SWEEP), None);
        let mut signals = Vec::new();
        loop {
            tokio::select! {
                biased;
                () = &mut stopped, if ends_by.is_none() => {
                    producer.close_intake();
                    ends_by = Some(clock::deadline(producer.config.options.shutdown_timeout));
                }
                Some((topic, route)) = self.lookups.next(), if !self.lookups.is_empty() => self.resolved(&topic, route),
                _ = self.signals.recv_many(&mut signals, SIGNALS_PER_TURN) => {}
                () = producer.news.notified() => {}
                () = timer.until(Some(due)) => {}
            }

            let mut now = Instant::now();
            let has_replies = !signals.is_empty();
            for signal in signals.drain(..) {
                match signal {
                    Signal::Reply(attempt, reply) => self.settle(attempt, reply, now),
                    Signal::RouteChanged(topic) => self.route_changed(&topic),
                }
            }
            // Senders that these replies wake are about to send again. If there are several, letting them
            // run first puts them into one batch. They would otherwise split into groups that take turns.
            if has_replies && self.post_receipts(now) {
                tokio::task::yield_now().await;
                now = Instant::now();
            }
            if now >= next_sweep {
                next_sweep = now + IDLE_SWEEP;
                producer.outbox.lock().forget_idle_topics();
                self.sender = Sender::new(&producer.instance.wire, producer.config.clone());
            }
            due = [self.launch(now), ends_by].into_iter().flatten().fold(next_sweep, Instant::min);
            if let Some(deadline) = ends_by
                && (now >= deadline || producer.outbox.lock().pending().messages == 0)
            {
                return deadline;
            }
        }
    }

    /// Sends what can leave, and returns when to look again if nothing else happens.
    fn launch(&mut self, now: Instant) -> Option<Instant> {
        let mut outbox = self.producer.outbox.lock();
        let (before, unresolved) = (outbox.pending(), outbox.take_unresolved());
        let due = self.in_flight.launch(&mut outbox, now);
        let pending = outbox.pending();
        drop(outbox);
        self.producer.observer.pending(pending.messages, pending.bytes);
        if pending.messages < before.messages {
            self.producer.room.notify_waiters();
        }
        unresolved.into_iter().for_each(|topic| self.look_up(topic));

        // Encoding is the costly part, so it is done outside the lock.
        let mut leaving = std::mem::take(&mut self.in_flight.leaving);
        let now_millis = if leaving.is_empty() { 0 } else { clock::now_millis() };
        for (index, attempt) in leaving.drain(..).enumerate() {
            self.submit(attempt, index > 0, now, now_millis);
        }
        self.in_flight.leaving = leaving;
        due
    }

    /// `follows` says that it is not the first request of this turn.
    fn submit(&mut self, mut attempt: Box<Attempt<Submitted>>, follows: bool, now: Instant, now_millis: i64) {
        let (producer, batch) = (&self.producer, &attempt.batch);
        let request = SendRequest {
            entries: &batch.entries,
            queue: &attempt.queue,
            added: attempt.added.as_deref(),
            born_millis: now_millis - now.saturating_duration_since(batch.created).as_millis() as i64,
            key_in_header: attempt.key_in_header,
            is_probe: attempt.is_probe(),
            leave_by: batch.latest,
            deadline: attempt.deadline,
        };
        let (signals, id) = (producer.signals.clone(), attempt.id);
        let reply = move |reply| drop(signals.send(Signal::Reply(id, reply)));
        match self.sender.submit(&request, follows, reply) {
            Ok(request) => {
                attempt.request = request;
                self.in_flight.submitted(attempt);
            }
            Err(error) => {
                self.in_flight.unsent(&mut producer.outbox.lock(), attempt, &error, now);
                producer.room.notify_waiters();
                producer.news.notify_one();
            }
        }
    }

    fn settle(&mut self, id: u64, reply: RawReply, now: Instant) {
        let Some(mut attempt) = self.in_flight.take(id) else { return };
        let (producer, instance) = (&self.producer, &self.producer.instance);
        let result =
            self.sender.read(&mut attempt.request, attempt.queue.host(), reply, attempt.added.is_none());
        match attempt.checked(result) {
            AttemptResult::Stored { first_offset, reply, added } => {
                let (entries, waited) =
                    (&attempt.batch.entries, now.saturating_duration_since(attempt.batch.created));
                let bytes = entries.iter().map(|entry| entry.message.body.len() as u64).sum();
                producer.observer.request_stored(&attempt.meter, entries.len() as u64, bytes, waited);
                self.in_flight.learn(attempt.queue.host(), added);
                self.in_flight.stored(attempt, first_offset, reply, now);
            }
            AttemptResult::Unconfirmed { error, added } => {
                producer.observer.request_failed();
                self.in_flight.learn(attempt.queue.host(), added);
                self.in_flight.unconfirmed(&mut producer.outbox.lock(), attempt, &error, now);
            }
            AttemptResult::Failed { error, may_have_run } => {
                let queue = attempt.queue.clone();
                producer.observer.request_failed();
                tracing::debug!(target: "liftmq", topic = %queue.wire_topic(), %error, "a send request failed");
                let follow_up =
                    self.in_flight.failed(&mut producer.outbox.lock(), attempt, error, may_have_run, now);
                match follow_up {
                    Some(FollowUp::SuspectBroker) => instance.suspect(queue.host()),
                    Some(FollowUp::RefreshRoute) => instance.routes.refresh_soon(queue.wire_topic()),
                    None => {}
                }
            }
        }
    }

    /// Returns whether more than one sender seems to be at work.
    fn post_receipts(&mut self, now: Instant) -> bool {
        let mut outbox = self.producer.outbox.lock();
        self.in_flight.post_receipts(&mut outbox, now);
        let mut has_several_senders = outbox.has_listed_lanes();
        drop(outbox);
        let observer = &self.producer.observer;
        for mut batch in self.in_flight.take_posted() {
            has_several_senders |= batch.entries.len() > 1;
            if observer.has_watched() && batch.result.stored().is_some() {
                for entry in &mut batch.entries {
                    let receipt = Receipt { result: batch.result.clone(), slot: entry.slot, id: *entry.id() };
                    observer.stored(&mut entry.message, &receipt);
                }
            }
            // After a shutdown the messages may yet be given back, as failed.
            if batch.result.stored().is_some() {
                let messages = batch.entries.iter_mut().map(|entry| &mut entry.message);
                spare_buffers::give(messages.filter_map(|message| message.properties.take_buffer()));
            }
        }
        self.producer.room.notify_waiters();
        has_several_senders
    }
}

/// Also runs when the runtime ends. Dropping a batch fails its sends.
impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.in_flight = InFlight::new(ProducerOptions::default());
        self.producer.outbox.lock().close();
        self.producer.room.notify_waiters();
        self.producer.observer.pending(0, 0);
    }
}
