//! What the nodes say to each other. A real application would share this as a crate.

use liftmq_bus::{Message, Request};
use serde::{Deserialize, Serialize};

/// Answered with the name of the host that runs it.
#[derive(Serialize, Deserialize)]
pub struct StartVm {
    pub vm: String,
}

impl Message for StartVm {
    const NAME: &str = "StartVm";
}

impl Request for StartVm {
    type Reply = String;
}

/// Answered with the VMs that one host runs.
#[derive(Serialize, Deserialize)]
pub struct ListVms;

impl Message for ListVms {
    const NAME: &str = "ListVms";
}

impl Request for ListVms {
    type Reply = Vec<String>;
}

/// Takes a host an hour.
#[derive(Serialize, Deserialize)]
pub struct ScrubDisks;

impl Message for ScrubDisks {
    const NAME: &str = "ScrubDisks";
}

impl Request for ScrubDisks {
    type Reply = ();
}

/// Sent with no reply.
#[derive(Serialize, Deserialize)]
pub struct TrimCaches;

impl Message for TrimCaches {
    const NAME: &str = "TrimCaches";
}

impl Request for TrimCaches {
    type Reply = ();
}

/// A job.
#[derive(Serialize, Deserialize)]
pub struct BackUp {
    pub vm: String,
}

impl Message for BackUp {
    const NAME: &str = "BackUp";
}

/// A publication.
#[derive(Serialize, Deserialize)]
pub struct VmStarted {
    pub vm: String,
}

impl Message for VmStarted {
    const NAME: &str = "VmStarted";
}

/// A broadcast.
#[derive(Serialize, Deserialize)]
pub struct SetLogLevel(pub String);

impl Message for SetLogLevel {
    const NAME: &str = "SetLogLevel";
}
