use std::sync::Arc;
use std::time::Duration;

use super::handle::HandlerSetup;
use super::service::Service;
use crate::model::Error;
use crate::settings::{ConsumerOptions, Style};

/// Calls an async handler for each message, and commits those that it has finished.
///
/// Clones are cheap and share one consumer. Dropping the last starts a
/// [`shutdown`](Self::shutdown) that nobody waits for.
///
/// ```
/// use liftmq::{PushConsumer, Received, StartFrom};
///
/// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let name_server = cluster.name_server();
/// # cluster.create_topic("orders", 1);
/// # let producer = liftmq::DefaultProducer::builder("checkout").name_server(&name_server).build()?;
/// # producer.start().await?;
/// # producer.send(liftmq::Message::new("orders", "paid").tag("eu")).await?;
/// let (seen, mut bodies) = tokio::sync::mpsc::channel(16);
/// let consumer = PushConsumer::builder("billing")
///     .name_server(&name_server)
///     .subscribe("orders", "eu || us")
///     .start_from(StartFrom::First)
///     .handler(move |message: Received| {
///         let seen = seen.clone();
///         async move {
///             let text = std::str::from_utf8(message.body())?; // an error means "retry"
///             seen.send(text.to_owned()).await?;
///             Ok(())
///         }
///     })
///     .build()?;
/// consumer.start().await?;
/// assert_eq!(bodies.recv().await.unwrap(), "paid");
/// consumer.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PushConsumer {
    inner: Arc<Service>,
}

queue_owner_service!(PushConsumer);
lite_service!(PushConsumer);

impl PushConsumer {
    /// Starts describing a member of `group`.
    pub fn builder(group: impl Into<String>) -> PushConsumerBuilder {
        PushConsumerBuilder::new(ConsumerOptions::new(Style::Push, group.into()))
    }

    /// Joins the group, and returns once its start positions are fixed: whatever is sent from then
    /// on is delivered. Dropping the future leaves the consumer as it was built.
    ///
    /// Over gRPC it is a group's first receive that fixes them, and this waits up to a second for that.
    pub async fn start(&self) -> Result<(), Error> {
        self.inner.start().await
    }
}

consumer_builder! {
    /// Builds a [`PushConsumer`].
    PushConsumerBuilder { setup: HandlerSetup }
}

impl PushConsumerBuilder {
    queue_owner_settings!();
    handler_settings!();

    /// Handles each queue's messages one call at a time, in order, under the broker's lock on the
    /// queue. A failed message is retried in place, and those behind it wait.
    pub fn orderly(mut self) -> Self {
        (self.options.orderly, self.options.key_of) = (true, None);
        self
    }

    /// With order by key, stops fetching a queue this many messages past its oldest unfinished one. That,
    /// plus one reply, is the most that a crash repeats. Default: 10,000.
    pub fn max_span(mut self, messages: usize) -> Self {
        self.options.max_span = messages;
        self
    }

    /// Sets how long an orderly consumer trusts a lock, which it renews three times as often. It must
    /// be well below the broker's expiry of 60 s. Default: 30 s.
    pub fn lock_lease(mut self, lease: Duration) -> Self {
        self.options.lock_lease = lease;
        self
    }

    /// Checks the settings. Nothing connects before `start`.
    pub fn build(mut self) -> Result<PushConsumer, Error> {
        self.setup.apply(&mut self.options)?;
        if self.options.handlers.is_none() {
            return Err(Error::invalid(
                "a push consumer needs a `handler`, a `json_handler`, a `batch_handler` or a `router`",
            ));
        }
        Ok(PushConsumer { inner: Service::new(self.options.checked(self.settings, self.listener)?) })
    }
}
