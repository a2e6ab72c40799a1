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

mod events;
mod handle;
mod jobs;
mod model;
mod node;
mod presence;
mod services;
mod transport;
#[cfg(feature = "webhooks")]
pub mod webhooks;

pub use events::Listener;
pub use handle::{Bus, BusBuilder, Context, Event, Responder, Service};
pub use jobs::{Subscription, SubscriptionSettings};
pub use liftmq::{BoxError, RetryPolicy};
pub use model::{
    Envelope, Error, ErrorKind, Failure, Health, Message, Model, NodeEvent, Origin, Problem, Request, Trace,
    TypeStats,
};
pub use presence::NodeInfo;
pub use services::{Address, WaitingCall};
pub use transport::{AuditLog, Interceptor, Permissions, Stage};
