//! Apache RocketMQ's remoting protocol, as used by the `liftmq` client and its embedded cluster.
//!
//! **This crate has no public API.** Anything in it may change in any release, so the crates that use
//! it ask for its exact version. Applications depend on `liftmq`, which exposes none of it.

#[cfg(feature = "grpc")]
#[doc(hidden)]
pub mod grpc;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod simulation;
#[doc(hidden)]
pub mod transport;
