//! Transactions, timers, request-reply, hooks, observability and deployments on a plain cluster.

mod blocking;
mod deployment;
mod hooks;
mod observability;
mod request_reply;
mod timers;
mod transactions;

use std::time::Duration;

/// Three of the test clusters' check-back intervals, and more than a delay level.
const SEVERAL_CHECKS: Duration = Duration::from_millis(1500);
