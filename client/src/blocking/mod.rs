//! A producer and a pull consumer for programs without an async runtime.
//!
//! They take the usual builders, and share one background thread. Their methods panic if called
//! from async code, which they would stall.
//!
//! ```no_run
//! use liftmq::{DefaultProducer, Message, blocking};
//!
//! # fn main() -> Result<(), liftmq::Error> {
//! let producer = blocking::Producer::start(DefaultProducer::builder("checkout").name_server("127.0.0.1:9876"))?;
//! producer.send(Message::new("orders", "paid"))?;
//! producer.shutdown()
//! # }
//! ```

mod consumer;
mod producer;
mod runtime;

pub use consumer::PullConsumer;
pub use producer::{Producer, Transaction};
