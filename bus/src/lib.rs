//! Services, jobs, events and webhooks for an application made of many nodes, over Apache RocketMQ.
//!
//! | To | Call | And on the other side |
//! |---|---|---|
//! | Give one worker a job | [`Bus::produce`] | [`Bus::consume`] |
//! | Ask one node | [`Bus::call`], [`Bus::send`] | [`Bus::register`] |
//! | Tell one node of each application | [`Bus::publish`] | [`Bus::subscribe`] |
//! | Tell every node | [`Bus::broadcast`] | [`Bus::on_broadcast`] |
//! | Announce what happened at a path | [`Bus::fire`] | [`Bus::listen`] |
//!
//! [`Bus`] has an example. The cargo feature `webhooks` POSTs events to URLs, and `otel` carries
//! OpenTelemetry's context from senders to handlers.

#![warn(missing_docs)]

mod builder;
mod bus;
mod clock;
mod context;
mod envelope;
mod error;
mod events;
mod intercept;
mod message;
mod names;
mod node;
mod presence;
mod queues;
mod reader;
mod record;
mod services;
mod stats;
mod topics;
mod trace;
#[cfg(feature = "webhooks")]
pub mod webhooks;

pub use builder::BusBuilder;
pub use bus::Bus;
pub use context::Context;
pub use envelope::{Envelope, Model, Origin};
pub use error::{Error, ErrorKind, Failure};
pub use events::{Event, Listener};
pub use intercept::{AuditLog, Interceptor, Permissions, Stage};
pub use liftmq::BoxError;
pub use message::{Message, Request};
pub use presence::NodeInfo;
pub use queues::{Subscription, SubscriptionSettings};
pub use services::{Address, Responder, Service, WaitingCall};
pub use stats::TypeStats;
pub use trace::Trace;
