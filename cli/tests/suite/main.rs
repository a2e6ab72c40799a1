//! The `liftmq` binary on the embedded cluster and on Apache RocketMQ. `tests/README.md` has the harness.

#[path = "../common/mod.rs"]
mod common;

mod agreement;
mod connection;
mod consume;
mod copy;
mod doctor;
mod failures;
mod groups;
mod live;
mod local;
mod messages;
mod produce;
mod topics;
mod topology;
