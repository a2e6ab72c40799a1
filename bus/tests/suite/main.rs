//! The bus on the embedded cluster and on Apache RocketMQ. `tests/README.md` has the harness.

mod deaths;
mod endpoint;
mod events;
mod health;
mod interceptors;
mod isolation;
mod jobs;
mod layers;
mod lifecycle;
mod outages;
mod proxy;
mod queues;
mod rig;
mod services;
mod simulation;
mod topics;
mod version_1;
mod webhook_answers;
mod webhook_delivery;
mod webhook_signatures;
mod webhook_store;
