//! The consumers that call a handler.

use std::fmt;
use std::sync::Arc;

use super::runtime::Runtime;
use crate::consumer::{PopConsumerBuilder, PushConsumerBuilder};
use crate::model::{Error, Lag};

/// A running [`PushConsumer`](crate::PushConsumer). Dropping it shuts it down, and waits for that.
///
/// A handler that blocks must go through [`handler`](super::handler()) or its like, or it would stall every
/// blocking handle.
///
/// ```
/// use liftmq::{PushConsumer, Received, StartFrom, blocking};
///
/// # fn main() -> Result<(), liftmq::BoxError> {
/// # let runtime = tokio::runtime::Runtime::new()?;
/// # let cluster = runtime.block_on(liftmq_nameserver_mock::MockCluster::start())?;
/// # let name_server = cluster.name_server();
/// # cluster.create_topic("orders", 1);
/// # let producer = blocking::Producer::start(liftmq::DefaultProducer::builder("checkout").name_server(&name_server))?;
/// # producer.send(liftmq::Message::new("orders", "paid"))?;
/// let (seen, bodies) = std::sync::mpsc::channel();
/// let builder = PushConsumer::builder("billing")
///     .name_server(&name_server)
///     .subscribe("orders", "*")
///     .start_from(StartFrom::First)
///     .orderly_by_key()
///     .handler(blocking::handler(move |message: Received| Ok(seen.send(message.body().to_vec())?)));
/// let consumer = blocking::PushConsumer::start(builder)?;
/// assert_eq!(bodies.recv()?, b"paid");
/// consumer.shutdown()?;
/// # Ok(()) }
/// ```
pub struct PushConsumer {
    inner: crate::PushConsumer,
    runtime: Arc<Runtime>,
}

/// A running [`PopConsumer`](crate::PopConsumer) with a handler, like [`PushConsumer`].
pub struct PopConsumer {
    inner: crate::PopConsumer,
    runtime: Arc<Runtime>,
}

impl PushConsumer {
    /// Builds a consumer and starts it.
    pub fn start(builder: PushConsumerBuilder) -> Result<Self, Error> {
        let (inner, runtime) = (builder.build()?, Runtime::shared()?);
        runtime.block_on(inner.start())?;
        Ok(Self { inner, runtime })
    }
}

impl PopConsumer {
    /// Builds a consumer, which must have a handler, and starts it.
    pub fn start(builder: PopConsumerBuilder) -> Result<Self, Error> {
        let (inner, runtime) = (builder.build()?, Runtime::shared()?);
        if !inner.has_handler() {
            return Err(Error::invalid("a blocking POP consumer needs a handler"));
        }
        runtime.block_on(inner.start())?;
        Ok(Self { inner, runtime })
    }
}

macro_rules! blocking_consumer {
    ($consumer:ident) => {
        impl $consumer {
            /// How far it is behind, as the consumer inside reports it.
            pub fn total_lag(&self) -> Result<Lag, Error> {
                self.runtime.block_on(self.inner.total_lag())
            }

            /// Reads these lite topics too, as the consumer inside does.
            pub fn subscribe_lite(
                &self,
                names: impl IntoIterator<Item = impl Into<String>>,
            ) -> Result<(), Error> {
                self.runtime.block_on(self.inner.subscribe_lite(names))
            }

            /// Stops reading these lite topics.
            pub fn unsubscribe_lite(
                &self,
                names: impl IntoIterator<Item = impl Into<String>>,
            ) -> Result<(), Error> {
                self.runtime.block_on(self.inner.unsubscribe_lite(names))
            }

            /// Shuts down the consumer inside, and waits for that.
            pub fn shutdown(&self) -> Result<(), Error> {
                self.runtime.block_on(self.inner.shutdown())
            }

            /// The consumer inside, for the calls that never wait, such as `health`.
            pub fn get_ref(&self) -> &crate::$consumer {
                &self.inner
            }
        }

        impl Drop for $consumer {
            fn drop(&mut self) {
                let inner = self.inner.clone();
                self.runtime.finish(async move { inner.shutdown().await });
            }
        }

        impl fmt::Debug for $consumer {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.inner.fmt(f)
            }
        }
    };
}

blocking_consumer!(PushConsumer);
blocking_consumer!(PopConsumer);
