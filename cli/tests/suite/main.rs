//! The `liftmq` binary on the embedded cluster and on Apache RocketMQ. `tests/README.md` has the harness.

#[path = "../common/mod.rs"]
mod common;

mod consume;
mod local;
mod produce;
