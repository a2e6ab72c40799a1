//! A message that the producer has accepted.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use liftmq_remoting::protocol::batch::OVERHEAD;
use tokio::time::Instant;

use super::message::Message;
use super::message_id::MessageId;

/// A generous guess at the properties that a batch adds to each message, its id among them.
const ADDED_PROPERTIES: usize = 112;

/// A compressed body. It is unset while a thread works on it, and `None` if the body did not shrink.
pub(crate) type Compressed = OnceLock<Option<Bytes>>;

pub(crate) struct Entry {
    pub message: Message,
    /// The original body stays, to be given back on failure.
    pub compressed: Option<Arc<Compressed>>,
    pub deadline: Instant,
    /// What it takes from the byte budget.
    weight: u32,
    wire_size: u32,
    /// Which flush waits for it.
    pub epoch: u32,
    pub slot: u16,
    /// An earlier message of its order key failed while both were in flight, so it gets no retry.
    pub is_behind_failure: bool,
}

impl Entry {
    #[inline(always)]
    pub fn new(message: Message, deadline: Instant) -> Self {
        Self {
            message,
            compressed: None,
            deadline,
            weight: 0,
            wire_size: 0,
            epoch: 0,
            slot: 0,
            is_behind_failure: false,
        }
    }

    #[inline]
    pub fn id(&self) -> &MessageId {
        &self.message.id
    }

    /// Whether its body is as it will be sent.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.compressed.as_ref().is_none_or(|compressed| compressed.get().is_some())
    }

    #[inline]
    pub fn compressed_body(&self) -> Option<&Bytes> {
        self.compressed.as_ref()?.get()?.as_ref()
    }

    #[inline]
    pub fn wire_body(&self) -> &Bytes {
        self.compressed_body().unwrap_or(&self.message.body)
    }

    /// Notes its sizes, once they are known to be within the limits. A compressed body that is not ready
    /// counts as the largest that it can be.
    #[inline(always)]
    pub fn measure(&mut self) {
        let (body, properties) = (self.message.body.len(), self.message.properties.len());
        let sent = self.wire_body().len();
        let copy = if self.compressed.is_some() { sent } else { 0 };
        self.weight = (size_of::<Self>() + body + copy + properties) as u32;
        self.wire_size = (OVERHEAD + sent + properties + ADDED_PROPERTIES) as u32;
    }

    #[inline]
    pub fn wire_size(&self) -> usize {
        self.wire_size as usize
    }

    #[inline]
    pub fn weight(&self) -> usize {
        self.weight as usize
    }
}
