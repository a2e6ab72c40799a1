use std::sync::Arc;

use super::Bus;
use crate::model::{Envelope, Origin};

/// Where a handler's message comes from, and the bus to go on with.
#[derive(Clone, Debug)]
pub struct Context {
    bus: Bus,
    envelope: Arc<Envelope>,
    attempt: u32,
}

impl Context {
    pub(super) fn new(bus: &Bus, envelope: Arc<Envelope>, attempt: u32) -> Self {
        Self { bus: bus.borrowed(), envelope, attempt }
    }

    /// This node. Unlike a handle that the handler has captured, it does not keep the node running.
    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// The sender.
    pub fn origin(&self) -> &Origin {
        self.envelope.origin()
    }

    /// The message's id, headers, trace and times.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// Which try at a job or a publication this is, from 1. A repeat after a crash is not counted.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}
