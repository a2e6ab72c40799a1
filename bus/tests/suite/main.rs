//! The bus on the embedded cluster and on Apache RocketMQ. `tests/README.md` has the harness.

mod deaths;
mod endpoint;
mod events;
mod interceptors;
mod lifecycle;
mod queues;
mod rig;
mod services;
mod version_1;
mod webhook_delivery;
mod webhook_store;
