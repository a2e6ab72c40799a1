//! An Apache RocketMQ client for 4.9 and 5.x clusters, on RocketMQ's own remoting protocol.
//!
//! ```no_run
//! use liftmq::{DefaultProducer, Message};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let producer = DefaultProducer::builder("checkout").name_server("127.0.0.1:9876").build()?;
//! producer.start().await?;
//! let receipt = producer.send(Message::new("orders", "paid").tag("eu").key("o-17")).await?;
//! println!("stored as {} in {}", receipt.id(), receipt.queue());
//! producer.shutdown().await?;
//! # Ok(()) }
//! ```
//!
//! Everything runs on the caller's tokio runtime.

#![warn(missing_docs)]

#[macro_use]
mod settings;

pub mod admin;
pub mod blocking;
mod client;
mod clock;
mod consumer;
mod error;
mod event;
mod health;
mod instance;
mod lifecycle;
mod message;
mod message_edit;
mod message_id;
mod name;
mod observe;
mod panic;
mod producer;
mod properties;
mod queue;
mod random;

pub use admin::{Admin, AdminBuilder};
pub use client::{Client, ClientBuilder};
pub use consumer::{
    Allocator, ConsumerTuning, Filter, PopConsumer, PopConsumerBuilder, Popped, PullConsumer,
    PullConsumerBuilder, Pulled, PushConsumer, PushConsumerBuilder, Received, Reject, SeekTo, StartFrom,
    allocate,
};
pub use error::{BoxError, Error, ErrorKind};
pub use event::Event;
pub use health::Health;
pub use lifecycle::State;
pub use message::{Message, OrderKey};
pub use observe::{Call, ConsumerStats, Hook, ProducerStats};
pub use producer::{
    Compression, DefaultProducer, Delivery, Outcome, ProducerBuilder, ProducerTuning, QueueSelector, Receipt,
    SendError, Transaction, Verdict, selector,
};
pub use queue::Queue;
#[cfg(feature = "tls")]
pub use settings::Tls;
pub use settings::{ClientConfig, Credentials, CredentialsProvider, Lookup, NameServerSource, Resolver};
