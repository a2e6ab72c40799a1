//! Apache RocketMQ's remoting protocol, as used by the `liftmq` client and its embedded cluster.
//!
//! [`protocol`] turns bytes into values and back, with no I/O and no clock. [`transport`] carries
//! them over multiplexed connections. Applications depend on `liftmq`, which exposes neither.

pub mod protocol;
pub mod transport;
