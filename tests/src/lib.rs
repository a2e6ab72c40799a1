//! The harness of the behaviour suites. `README.md` shows how to write a test with it.
//!
//! It observes clusters through `liftmq-remoting` alone, so that the client is never its own
//! witness. Its functions panic on failure, as assertions do.

pub mod acl;
mod cluster;
pub mod consuming;
pub mod grpc;
pub mod history;
pub mod inbox;
mod interposer;
mod leaks;
mod member;
mod mqadmin;
mod observer;
mod own;
mod peer;
mod process;
pub mod producing;
mod relay;
mod runner;
pub mod simulation;
mod wait;

pub use cluster::{BROKER_A, BROKER_B, BROKER_C, Cluster, queue};
pub use inbox::Inbox;
pub use interposer::{Exchange, Interposer, Rule, RuleBuilder, SENDS, Server};
pub use leaks::{alive_tasks, await_no_connection, on_own_runtime};
pub use member::StandIn;
pub use observer::Stored;
pub use own::{OwnCluster, Replication, Setup};
pub use peer::{Outgoing, Peer, PeerConsumer, PeerMessage, PeerProducer, PeerReceipt};
pub use process::Process;
pub use relay::Relay;
pub use runner::{Fixture, Target, run};
pub use wait::{PATIENCE, eventually, eventually_eq, eventually_some, stays, within};
