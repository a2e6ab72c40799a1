//! What only the mock does. Its likeness to Apache RocketMQ is tested in the workspace's `tests`.

mod client;
mod lifecycle;
