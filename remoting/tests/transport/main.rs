//! Connections against a scripted peer, mostly over in-memory pipes and on a paused clock.

mod calls;
mod lifecycle;
mod limits;
mod rig;
mod serving;
