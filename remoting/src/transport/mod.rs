//! Multiplexed connections that carry requests in both directions.
//!
//! One task owns each socket. Callers only queue frames for it, so a dropped future cannot tear
//! one, and its single timer holds every deadline even while the peer reads nothing.

mod address;
mod buffers;
mod connection;
mod dial;
mod driver;
mod error;
mod handler;
mod pending;
mod pool;
mod read;
#[cfg(feature = "tls")]
pub mod tls;
mod write;

pub use address::Address;
pub use buffers::Buffers;
pub use connection::{Connection, Request, parse_reply};
pub use dial::{BoxFuture, Dial, Socket, TcpDial, connect_to_any};
pub use driver::Endpoint;
pub use error::{CallError, CloseReason};
pub use handler::{Handler, Responder, dispatch, dispatch_to_client};
pub use pending::{Completion, Priority};
pub use pool::Pool;
