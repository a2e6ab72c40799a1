//! The values that travel on the bus or describe it. Nothing here does I/O.

pub(crate) mod clock;
mod envelope;
mod error;
mod handler;
mod health;
mod limits;
mod message;
pub(crate) mod names;
mod node_event;
pub(crate) mod pattern;
pub(crate) mod record;
mod stats;
mod trace;

pub(crate) use envelope::to_json;
pub use envelope::{Envelope, Model, Origin};
pub(crate) use error::Result;
pub use error::{Error, ErrorKind, Failure};
pub(crate) use handler::{describe_panic, run_handler};
pub use health::{Health, Problem};
pub(crate) use limits::{LEASES, TIMEOUTS, within};
pub use message::{Message, Request};
pub use node_event::NodeEvent;
pub(crate) use stats::Stats;
pub use stats::TypeStats;
pub use trace::Trace;
