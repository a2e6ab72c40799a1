//! Sending. A message waits in a batch in the [`outbox`], which decides when and where it goes.
//! [`dispatch`] takes it in, writes the requests, and brings back the replies.

mod begin;
mod builder;
mod dispatch;
mod outbox;
mod recall;
mod request_reply;
mod transaction;
mod tuning;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use begin::Transaction;
pub use builder::{Compression, ProducerBuilder};
pub use tuning::ProducerTuning;

use crate::instance::Lifecycle;
use crate::model::{
    Delivery, Error, ErrorKind, Health, Message, ProducerStats, Queue, Receipt, SendError, State,
};
use crate::producer::dispatch::{Caller, Producer, uses_up_a_turn};
use crate::settings::ProducerConfig;

/// Sends messages. Clones are cheap and share one producer.
///
/// Every way of sending takes the same path: a lone message leaves at once, and messages that queue
/// behind a request in flight leave together as one batch, unseen by consumers.
///
/// Dropping the last clone starts a [`shutdown`](Self::shutdown) that nobody waits for.
///
/// ```
/// use liftmq::{DefaultProducer, Message};
///
/// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let name_server = cluster.name_server();
/// let producer = DefaultProducer::builder("checkout").name_server(&name_server).build()?;
/// producer.start().await?;
/// let paid = producer.send(Message::new("orders", "paid").tag("eu").key("o-17")).await?;
/// let delivery = producer.send_async(Message::new("orders", "shipped").order_key("o-17")).await?;
/// producer.send_oneway(Message::new("clicks", "home")).await?;
/// let shipped = delivery.await?;
/// assert_ne!(paid.id(), shipped.id());
/// producer.shutdown().await?;
/// # assert_eq!((cluster.messages("orders").len(), cluster.messages("clicks").len()), (2, 1));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct DefaultProducer(Arc<Inner>);

struct Inner {
    config: Arc<ProducerConfig>,
    lifecycle: Lifecycle<Producer>,
}

impl DefaultProducer {
    /// Starts describing a producer in `group`.
    pub fn builder(group: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(group.into())
    }

    /// Makes the producer ready. It contacts servers only for the builder's
    /// [`topic`](ProducerBuilder::topic)s. Dropping the future leaves the producer as it was built.
    pub async fn start(&self) -> Result<(), Error> {
        self.0.lifecycle.start(|stop| Producer::open(self.0.config.clone(), stop)).await
    }

    /// Sends a message and waits until the broker has stored it.
    ///
    /// Once the message is accepted, dropping the future stops the wait, not the send.
    pub async fn send(&self, message: Message) -> Result<Receipt, SendError> {
        self.send_async(message).await?.await
    }

    /// Waits only for room, then returns the future of the result. The message has its place in
    /// the order once this returns; if it is dropped before, the message is not sent.
    #[inline]
    pub async fn send_async(&self, message: Message) -> Result<Delivery, SendError> {
        let Some(producer) = self.0.lifecycle.started() else { return Err(self.refuse(message)) };
        // A loop of sends that never has to wait would otherwise starve the task that writes them.
        if uses_up_a_turn(&message) {
            tokio::task::coop::consume_budget().await;
        }
        match producer.offer(message, Caller::Waits) {
            Ok(delivery) => Ok(delivery),
            Err(refused) => {
                Box::pin(producer.wait_for_room(refused)).await.map_err(|error| self.explain(error))
            }
        }
    }

    /// Like [`send_async`](Self::send_async), but fails with [`Full`](crate::ErrorKind::Full)
    /// instead of waiting. It may be called from any thread, and compresses a large body on that thread.
    pub fn try_send(&self, message: Message) -> Result<Delivery, SendError> {
        let Some(producer) = self.0.lifecycle.started() else { return Err(self.refuse(message)) };
        producer.offer(message, Caller::Tries).map_err(|refused| self.explain(refused.into_error()))
    }

    /// Queues a message, and promises no more than that. It is still paced and retried like any
    /// other; if it fails, the next [`flush`](Self::flush) or [`shutdown`](Self::shutdown) says so.
    /// If the future is dropped while it waits for room, the message is not sent.
    pub async fn send_oneway(&self, message: Message) -> Result<(), SendError> {
        self.send_async(message).await.map(drop)
    }

    /// Like [`send_async`](Self::send_async), but hands the result to `callback`, unless this call
    /// itself fails. Callbacks run one at a time on a task of their own, and should not block.
    /// If the future is dropped while it waits for room, there is no send and no callback.
    pub async fn send_with_callback(
        &self,
        message: Message,
        callback: impl FnOnce(Result<Receipt, SendError>) + Send + 'static,
    ) -> Result<(), SendError> {
        let Some(producer) = self.0.lifecycle.started() else { return Err(self.refuse(message)) };
        let (slot, message) =
            producer.reserve_callback(message).await.map_err(|error| self.explain(error))?;
        let delivery = self.send_async(message).await?;
        producer.pending_callbacks.fetch_add(1, Ordering::Relaxed);
        slot.send((delivery, Box::new(callback)));
        Ok(())
    }

    /// Sends messages together, and returns each one's result, in order.
    ///
    /// Those that can share a request do, also with automatic batching off. They may differ in
    /// topic and kind, so this is not atomic. Dropping the future sends only those accepted so far.
    pub async fn send_batch(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Vec<Result<Receipt, SendError>> {
        let Some(producer) = self.0.lifecycle.started() else {
            return messages.into_iter().map(|message| Err(self.refuse(message))).collect();
        };
        let mut results = Vec::new();
        for accepted in producer.accept_all(messages.into_iter().collect()).await {
            results.push(match accepted {
                Ok(delivery) => delivery.await,
                Err(error) => Err(self.explain(error)),
            });
        }
        results
    }

    /// The queues that the topic's messages can go to, in Java's order.
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        let producer = self.0.lifecycle.running("list queues")?;
        let wire_topic = self.0.config.settings.namespace.topic(topic)?;
        Ok(producer.find_route(&wire_topic).await?.writable.clone())
    }

    /// Waits until every send accepted so far has ended.
    ///
    /// Fails with [`UnwatchedFailures`](crate::ErrorKind::UnwatchedFailures) if, since the last flush,
    /// a oneway send failed, or one whose [`Delivery`] was dropped. Cancel safe.
    pub async fn flush(&self) -> Result<(), Error> {
        self.0.lifecycle.running("flush")?.flush().await
    }

    /// Stops taking messages, waits for those accepted, and releases everything, all within the
    /// builder's [`shutdown_timeout`](ProducerBuilder::shutdown_timeout). Fails as
    /// [`flush`](Self::flush) does, or if callbacks have yet to run when the time is up. Dropping the
    /// future stops the wait, not the shutdown.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let ending = self.0.lifecycle.shutdown();
        if let Some(producer) = self.0.lifecycle.started() {
            producer.close_intake();
        }
        ending.await
    }

    /// Where the producer is in its life.
    pub fn state(&self) -> State {
        self.0.lifecycle.state()
    }

    /// The state, which brokers cannot be reached, and which topics' sends are failing.
    pub fn health(&self) -> Health {
        self.0.lifecycle.running("").map_or_else(|_| Health::of(self.state()), |producer| producer.health())
    }

    /// What it has sent so far, and what is pending.
    pub fn stats(&self) -> ProducerStats {
        self.0.lifecycle.started().map_or_else(ProducerStats::default, |producer| {
            let pending = producer.outbox.lock().pending();
            producer.observer.stats(pending.messages, pending.bytes)
        })
    }

    #[cold]
    fn refuse(&self, message: Message) -> SendError {
        SendError::not_stored(message, self.0.lifecycle.refusal("send"))
    }

    /// Names the producer's state in an error from the outbox, which knows only that it is closed.
    #[cold]
    fn explain(&self, error: SendError) -> SendError {
        let is_closed = error.kind() == ErrorKind::WrongState;
        let error = if is_closed { self.refuse(error.into_message()) } else { error };
        match self.0.lifecycle.started() {
            Some(producer) => producer.observer.failed(error),
            None => error,
        }
    }
}

impl fmt::Debug for DefaultProducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DefaultProducer")
            .field("group", &self.0.config.group)
            .field("state", &self.state())
            .finish()
    }
}
