//! A [`sink`] to measure against, the [`drive`]rs that make the load, and the run that
//! [`compare`]s them with other clients.

pub mod compare;
pub mod drive;
pub mod shape;
pub mod sink;
pub mod wire;
