//! An Apache RocketMQ client for 4.9 and 5.x clusters, on RocketMQ's own remoting protocol or on gRPC.
//!
//! ```
//! use liftmq::{DefaultProducer, Message};
//!
//! # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
//! let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
//! let name_server = cluster.name_server(); // or "127.0.0.1:9876"
//!
//! let producer = DefaultProducer::builder("checkout").name_server(name_server).build()?;
//! producer.start().await?;
//! let receipt = producer.send(Message::new("orders", "paid").tag("eu").key("o-17")).await?;
//! println!("stored as {} in {}", receipt.id(), receipt.queue());
//! producer.shutdown().await?;
//! # assert_eq!(cluster.messages("orders")[0].id(), Some(receipt.id()));
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Send | [`DefaultProducer`] |
//! | Receive | [`PushConsumer`], [`PullConsumer`] or [`PopConsumer`] |
//! | Inspect and manage a cluster | [`Admin`] |
//! | Do without an async runtime | [`blocking`] |
//!
//! Everything runs on the caller's tokio runtime. The cargo features `address-server`, `grpc`, `tls`, `metrics`,
//! `otel` and `tower` are off by default. With `grpc`, a name server of `grpc://proxy:8081` or `grpcs://proxy:8081`
//! makes a producer or consumer speak gRPC to a 5.x proxy.
//!
//! # Cancel safety
//!
//! Any future may be dropped, and that never harms a connection or another call.
//!
//! | Dropping | Leaves |
//! |---|---|
//! | `start` | The handle as it was built |
//! | `shutdown` | The shutdown running |
//! | A send | The message unsent if it was still waiting for room, and otherwise on its way |
//! | [`PullConsumer::receive`] | Every message for the next call |
//! | [`PopConsumer::receive`] | No message lost: at worst, one comes again after its invisible time |
//! | [`Popped::extend`] | A message that may come again, even if it is then acknowledged |
//! | A call that only reads, or `flush` | Nothing changed |
//! | Any other call, such as `subscribe`, `seek`, `commit`, `recall` or an [`Admin`]'s change | It done, partly done or not done. Repeat it to be sure |

#![warn(missing_docs)]

#[macro_use]
mod settings;

pub mod admin;
pub mod blocking;
mod consumer;
#[cfg(test)]
mod fixtures;
mod instance;
mod model;
mod observe;
mod producer;
mod support;
mod wire;

pub use admin::{Admin, AdminBuilder};
pub use consumer::{
    Dedup, DedupStore, MemoryStore, Middleware, Next, PopConsumer, PopConsumerBuilder, Popped, PullConsumer,
    PullConsumerBuilder, Pulled, PushConsumer, PushConsumerBuilder, Router,
};
pub use model::{
    Allocator, BoxError, Call, ConsumerStats, Delivery, Error, ErrorKind, Event, Filter, Health, Hook, Lag,
    Message, OrderKey, Outcome, Problem, ProducerStats, Queue, QueueSelector, Receipt, Received, Reject,
    RetryPolicy, SeekTo, SendError, StartFrom, State, Verdict, allocator, selector,
};
pub use producer::{Compression, DefaultProducer, ProducerBuilder, ProducerTuning, Transaction};
#[cfg(feature = "tls")]
pub use settings::Tls;
pub use settings::{
    Client, ClientBuilder, ClientConfig, ConsumerTuning, Credentials, CredentialsProvider, Lookup,
    NameServerSource, Resolver,
};
