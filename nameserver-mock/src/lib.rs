//! A RocketMQ cluster in memory, on real sockets, for tests and laptops.
//!
//! [`MockCluster`] runs name servers and brokers on the caller's tokio runtime, and answers as
//! Apache RocketMQ 5.5.0 does, so clients in any language can use it. **It keeps nothing on disk
//! and is not for production.**
//!
//! With the cargo feature `grpc` it also runs a proxy, for clients of RocketMQ 5's gRPC protocol.
//!
//! Under `#[tokio::test(start_paused = true)]`, liftmq's clients reach it in memory and a test can
//! sleep through timers and retries. [`MockCluster::settled`] waits for a consumer group.
//!
//! ```
//! use liftmq_nameserver_mock::{Fault, MockCluster, RequestKind};
//!
//! # #[tokio::main] async fn main() -> std::io::Result<()> {
//! let cluster = MockCluster::start().await?;
//! cluster.create_topic("orders", 4);
//! cluster.broker("broker-a").inject(Fault::busy().on(RequestKind::Send).times(3));
//!
//! let name_server = cluster.name_server(); // for the code under test
//! # assert!(name_server.starts_with("127.0.0.1:"));
//!
//! assert!(cluster.messages("orders").is_empty());
//! cluster.shutdown().await;
//! # Ok(()) }
//! ```

#![warn(missing_docs)]

mod broker;
mod builder;
mod clock;
mod cluster;
mod fault;
mod handle;
mod message;
mod name_server;
#[cfg(feature = "grpc")]
mod proxy;
mod request;
mod server;
mod settle;
mod shared;
mod sql;

pub use builder::MockClusterBuilder;
pub use cluster::MockCluster;
pub use fault::Fault;
pub use handle::{MockBroker, MockNameServer, MockServer};
pub use message::StoredMessage;
#[cfg(feature = "grpc")]
pub use proxy::MockProxy;
pub use request::{Request, RequestKind};
pub use settle::{Settled, Unsettled};
