//! A popped message in the application's hands.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::consumer::Consumer;
use crate::consumer::deliver::{RetryDecision, RetryRules};
use crate::model::{Error, ErrorKind, Received, Reject, Result};
use crate::observe::ConsumeWatch;
use crate::wire::PopHandle;

/// A message from a [`PopConsumer`](crate::PopConsumer). Unless it is acknowledged within its
/// invisible time, it comes again, to any member.
///
/// Dropping the future of one of these methods may leave it done or not.
#[must_use = "a message that is not acknowledged comes again"]
pub struct Popped {
    message: Received,
    handle: PopHandle,
    consumer: Arc<Consumer>,
    watch: Option<Box<ConsumeWatch>>,
    /// Whether the delivery has yet to be counted as handled or failed.
    is_open: bool,
}

impl Popped {
    /// Those of `taken` that no hook vetoes. The others come again.
    pub(super) fn hand_over(taken: Vec<(Received, PopHandle)>, consumer: &Arc<Consumer>) -> Vec<Self> {
        let (observer, group) = (&consumer.workers.observer, &consumer.group);
        let (mut passed, mut vetoed_queues) = (Vec::new(), Vec::new());
        for (message, handle) in taken {
            // In order, nothing may be handled ahead of a vetoed message.
            let is_behind = vetoed_queues.contains(message.queue());
            let mut watch =
                (observer.wants_messages() && !is_behind).then(|| Box::new(observer.begin(&message)));
            let veto = watch.as_mut().and_then(|watch| watch.veto.take());
            let popped = Self { message, handle, consumer: consumer.clone(), watch, is_open: !is_behind };
            if veto.is_none() && !is_behind {
                passed.push(popped);
                continue;
            }
            if group.options().orderly && !is_behind {
                vetoed_queues.push(popped.message.queue().clone());
                consumer.leases().give_back_behind(&popped.message);
            }
            let reporter = group.reporter.clone();
            group.instance.tasks.spawn(async move {
                let result = match veto {
                    Some(veto) => popped.reject(Reject::vetoed(veto)).await,
                    None => popped.postpone(Duration::ZERO).await,
                };
                result.unwrap_or_else(|error| reporter.error(error));
            });
        }
        passed
    }

    fn rules(&self) -> RetryRules {
        RetryRules::new(self.consumer.group.options())
    }

    /// `failure` says why, unless it was handled.
    fn end_delivery(&mut self, failure: Option<Error>) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        let handled = failure.is_none();
        self.consumer.leases().count_delivery(self.message.queue(), failure);
        if handled && self.rules().is_last_try(&self.message) {
            self.consumer.leases().forget_last_try(&self.message);
        }
        if let Some(mut watch) = self.watch.take() {
            watch.handled = handled;
        }
    }

    /// How much longer it is hidden from the rest of the group, at least.
    pub fn invisible_for(&self) -> Duration {
        self.handle.visible_at.saturating_duration_since(Instant::now())
    }

    /// Marks it finished. After its invisible time that is still tried, but fails with
    /// [`Timeout`](crate::ErrorKind::Timeout), as the message may come again.
    pub async fn ack(mut self) -> Result<(), Error> {
        self.end_delivery(None);
        let group = &self.consumer.group;
        let acked = group.instance.wire.ack(group.name(), &[&self.handle]).await;
        acked.map_err(|error| error.context(format_args!("cannot acknowledge message {}", self.id())))
    }

    /// Keeps it invisible for `time` from now.
    ///
    /// Not cancel safe: only the reply says how to acknowledge it afterwards. If that is lost, or the
    /// future is dropped, the message may come again although [`ack`](Self::ack) succeeds.
    pub async fn extend(&mut self, time: Duration) -> Result<(), Error> {
        let group = &self.consumer.group;
        let extended = group.instance.wire.hide_for(group.name(), &mut self.handle, time).await;
        extended.map_err(|error| {
            error.context(format_args!("cannot change the invisible time of message {}", self.id()))
        })
    }

    /// Gives it up, to come again after `delay`. That counts as a retry.
    pub async fn postpone(mut self, delay: Duration) -> Result<(), Error> {
        self.end_delivery(Some(Error::new(ErrorKind::Handler, "the application postponed it")));
        self.extend(delay).await
    }

    /// Has it come again, or be dead-lettered, as `reject` and the retry limit say.
    pub async fn reject(mut self, reject: impl Into<Reject>) -> Result<(), Error> {
        let reject = self.consumer.group.options().timed(&self.message, reject.into());
        self.end_delivery(Some(reject.reason()));
        let group = &self.consumer.group;
        group.reporter.report(reject.event(&self.message));
        if let RetryDecision::GiveBack(delay) = self.rules().decide(&self.message, &reject) {
            return self.postpone(delay).await;
        }
        group.dead_letter_popped(&self.message, &self.handle, &reject).await?;
        self.ack().await
    }
}

impl Deref for Popped {
    type Target = Received;

    fn deref(&self) -> &Received {
        self.watch.as_ref().map_or(&self.message, |watch| &watch.message)
    }
}

impl Drop for Popped {
    fn drop(&mut self) {
        if self.is_open {
            let text = "the application dropped it without acknowledging";
            self.end_delivery(Some(Error::new(ErrorKind::Handler, text)));
        }
    }
}

impl fmt::Debug for Popped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

/// The messages may be of several consumers.
pub(super) async fn ack_all(mut messages: Vec<Popped>) -> Result<()> {
    messages.iter_mut().for_each(|message| message.end_delivery(None));
    let mut by_broker = BTreeMap::<_, (_, Vec<_>)>::new();
    for Popped { consumer, handle, .. } in &messages {
        let key = (Arc::as_ptr(consumer) as usize, handle.queue.host().index);
        by_broker.entry(key).or_insert((&consumer.group, Vec::new())).1.push(handle);
    }
    let acks = by_broker.values().map(|(group, handles)| group.instance.wire.ack(group.name(), handles));
    let acked: Result<()> = join_all(Vec::from_iter(acks)).await.into_iter().collect();
    acked.map_err(|error| error.context("cannot acknowledge every message"))
}
