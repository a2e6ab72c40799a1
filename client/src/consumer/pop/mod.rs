mod popped;

use std::sync::Arc;
use std::time::Duration;

pub use popped::Popped;

use crate::consumer::Service;
use crate::consumer::handle::HandlerSetup;
use crate::model::Error;
use crate::settings::{ConsumerOptions, Style};
use crate::support::clock;

/// Takes messages from any queue of a 5.x broker, without owning one.
///
/// A popped message is invisible to the group for a time, and comes again unless it is acknowledged
/// within it. There is no rebalancing, so any number of members share the work, and a slow one holds
/// up no queue. Either call [`receive`](Self::receive), or give the builder a handler.
///
/// Clones are cheap and share one consumer. Dropping the last starts a
/// [`shutdown`](Self::shutdown) that nobody waits for.
///
/// ```
/// use std::time::Duration;
///
/// use liftmq::{PopConsumer, StartFrom};
///
/// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let name_server = cluster.name_server();
/// # cluster.create_topic("orders", 1);
/// # let producer = liftmq::DefaultProducer::builder("checkout").name_server(&name_server).build()?;
/// # producer.start().await?;
/// # producer.send(liftmq::Message::new("orders", "paid").tag("eu")).await?;
/// let consumer = PopConsumer::builder("billing")
///     .name_server(&name_server)
///     .subscribe("orders", "*")
///     .start_from(StartFrom::First)
///     .build()?;
/// consumer.start().await?;
/// let messages = consumer.receive(16, Duration::from_secs(10)).await?;
/// assert_eq!(messages[0].body(), b"paid");
/// consumer.ack_all(messages).await?;
/// consumer.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PopConsumer {
    inner: Arc<Service>,
}

consumer_service!(PopConsumer);
lite_service!(PopConsumer);

impl PopConsumer {
    /// Starts describing a member of `group`.
    pub fn builder(group: impl Into<String>) -> PopConsumerBuilder {
        PopConsumerBuilder::new(ConsumerOptions::new(Style::Pop, group.into()))
    }

    /// Joins the group, and returns once its start positions are fixed. Fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on 4.9. Dropping the future leaves the consumer as it was built.
    pub async fn start(&self) -> Result<(), Error> {
        self.inner.start().await
    }

    /// Returns up to `most` messages as soon as there are any, or none after `wait`. A broker gives
    /// at most 32 at a time. Fails only if every broker does.
    ///
    /// Cancel safe: what arrives late is kept for the next call, while its invisible time runs.
    pub async fn receive(&self, most: usize, wait: Duration) -> Result<Vec<Popped>, Error> {
        let consumer = self.inner.lifecycle.running("receive")?;
        if self.has_handler() {
            return Err(Error::invalid("a POP consumer with a handler receives by itself"));
        }
        crate::settings::positive("most", most)?;
        let deadline = clock::deadline(wait);
        loop {
            let taken = consumer.leases().receive(most, deadline).await?;
            if taken.is_empty() {
                return Ok(Vec::new());
            }
            let passed = Popped::hand_over(taken, consumer);
            if !passed.is_empty() {
                return Ok(passed);
            }
        }
    }

    pub(crate) fn has_handler(&self) -> bool {
        self.inner.config.options.handlers.is_some()
    }

    /// Acknowledges messages, with one request for each broker. On an error, some may come again.
    pub async fn ack_all(&self, messages: impl IntoIterator<Item = Popped>) -> Result<(), Error> {
        popped::ack_all(messages.into_iter().collect()).await
    }

    /// Stops receiving, cancels handler calls and waits for them through the grace, makes what was
    /// popped but never handed over visible again, and leaves, all within the builder's
    /// `shutdown_timeout`. Dropping the future stops the wait, not the shutdown.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.inner.shutdown().await
    }
}

consumer_builder! {
    /// Builds a [`PopConsumer`].
    PopConsumerBuilder { setup: HandlerSetup }
}

impl PopConsumerBuilder {
    handler_settings!();

    /// Sets how long a popped message is hidden from the rest of the group. Default: 60 s.
    pub fn invisible_time(mut self, time: Duration) -> Self {
        self.options.invisible_time = time;
        self
    }

    /// Whether to keep extending a message's invisible time while its handler runs. Without that,
    /// the message is cancelled when its time is up. Default: true.
    pub fn auto_extend(mut self, extend: bool) -> Self {
        self.options.auto_extend = extend;
        self
    }

    /// Has a queue give nothing more until what was popped from it is acknowledged. A handler then
    /// gets one message, or one batch, of a queue at a time.
    pub fn orderly(mut self) -> Self {
        (self.options.orderly, self.options.key_of) = (true, None);
        self
    }

    /// Checks the settings. Nothing connects before `start`.
    pub fn build(mut self) -> Result<PopConsumer, Error> {
        self.setup.apply(&mut self.options)?;
        Ok(PopConsumer { inner: Service::new(self.options.checked(self.settings, self.listener)?) })
    }
}
