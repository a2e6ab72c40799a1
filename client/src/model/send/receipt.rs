use std::fmt;
use std::sync::Arc;

use liftmq_remoting::protocol::Fields;

use super::batch_result::BatchResult;
use super::message_id::MessageId;
use crate::model::Queue;

/// The broker's answer to one request, from which each message's receipt is read on demand.
pub(crate) struct Stored {
    pub queue: Queue,
    pub first_offset: u64,
    pub reply: Fields,
    /// The slots that were in the request, if any had left the batch before it.
    pub slots: Option<Vec<u16>>,
}

/// The broker's confirmation that it has stored a message.
///
/// Receipts of one batch share its reply, some 33 bytes a message, until the last is dropped.
#[derive(Clone)]
pub struct Receipt {
    pub(crate) result: Arc<BatchResult>,
    pub(crate) slot: u16,
    pub(crate) id: MessageId,
}

impl Receipt {
    /// A field of a reply over gRPC: the proxy's address.
    pub(crate) const PROXY: &str = "proxy";
    /// Another: each message's offset, joined by commas, if the proxy has given more than the first.
    pub(crate) const OFFSETS: &str = "offsets";
    fn stored(&self) -> &Stored {
        self.result.stored().expect("receipts are only made once the reply is posted")
    }

    fn position(&self) -> usize {
        self.stored()
            .slots
            .as_ref()
            .map_or(self.slot.into(), |slots| slots.partition_point(|slot| *slot < self.slot))
    }

    pub(crate) fn reply_field(&self, name: &str) -> Option<&str> {
        self.stored().reply.get(name)
    }

    /// The id that consumers see, which stays the same through retries.
    pub fn id(&self) -> &str {
        self.id.as_str()
    }

    /// The queue that the message went to. A gRPC proxy does not say which, so there the broker's name is
    /// empty and the id is 0.
    pub fn queue(&self) -> &Queue {
        &self.stored().queue
    }

    /// The message's offset in its queue. A delayed or transactional message has none there yet,
    /// and this is its offset in the broker's own holding topic.
    pub fn offset(&self) -> u64 {
        let own = || self.reply_field(Self::OFFSETS)?.split(',').nth(self.position())?.parse().ok();
        let own = self.queue().broker().is_empty().then(own).flatten();
        own.unwrap_or(self.stored().first_offset + self.position() as u64)
    }

    /// The broker's id for the stored copy: Java's `offsetMsgId`. There is none over gRPC.
    pub fn offset_id(&self) -> Option<&str> {
        self.stored().reply.get("msgId")?.split(',').nth(self.position())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("id", &self.id)
            .field("queue", self.queue())
            .field("offset", &self.offset())
            .finish()
    }
}
