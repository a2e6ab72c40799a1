//! Typed requests and replies. [`Command`] ties each request to its code and its reply.

#[macro_use]
mod wire;

mod access;
mod admin;
mod from_broker;
mod group;
mod lite;
mod offset;
mod policy;
mod pop;
mod pull;
mod replication;
mod route;
mod send;

pub use access::*;
pub use admin::*;
pub use from_broker::*;
pub use group::*;
pub use lite::*;
pub use offset::*;
pub use policy::*;
pub use pop::*;
pub use pull::*;
pub use replication::*;
pub use route::*;
pub use send::*;
pub use wire::{Command, Json, Wire};
