//! POP on either wire: taking messages for a time, and acknowledging them or changing that time.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::pop::{Checkpoint, Source};
use tokio::time::Instant;

use super::Wire;
use crate::model::{Error, ErrorKind, Queue, Result, Subscription};
use crate::support::clock;

/// The broker refuses more.
pub(crate) const MOST_PER_POP: usize = 32;

pub(crate) struct PopRequest {
    pub subscription: Arc<Subscription>,
    pub queue: Queue,
    /// Pops every queue that the topic has on the broker of `queue`. Over gRPC there is no other kind.
    pub is_for_all_queues: bool,
    pub most: usize,
    /// How long the broker may hold the pop while it has nothing. A proxy holds it for at least 5 s.
    pub hold: Duration,
    /// If not, the broker answers at once, and `hold` is only more time for the reply.
    pub may_be_held: bool,
    pub invisible_time: Duration,
    pub is_ordered: bool,
    /// Pops from the client's lite topics within the topic.
    pub is_lite: bool,
    /// First has the broker look through all of those for messages. A proxy cannot ask for that.
    pub searches_lite_topics: bool,
}

#[derive(Default)]
pub(crate) struct PopPage {
    pub records: Vec<PoppedRecord>,
    /// Whether the broker has more waiting, or may have.
    pub has_backlog: bool,
    /// To be reported, as when some popped messages could not be read.
    pub flaw: Option<Error>,
}

pub(crate) struct PoppedRecord {
    pub record: Record,
    pub handle: PopHandle,
    /// Deliveries that the record does not count: an ordered pop returns the same stored record again.
    pub earlier_deliveries: u32,
    /// It was stored within a packed batch.
    pub was_packed: bool,
}

/// What it takes to acknowledge a popped message, or to change its invisible time.
#[derive(Clone)]
pub(crate) struct PopHandle {
    pub queue: Queue,
    /// The message is hidden at least until then.
    pub visible_at: Instant,
    pub checkpoint: Checkpoint,
    /// Set if it was popped from one.
    pub(super) lite_topic: Option<String>,
    /// What a proxy takes in place of the checkpoint.
    #[cfg(feature = "grpc")]
    pub(super) receipt: super::grpc::ReceiptHandle,
}

impl PopHandle {
    pub fn new(queue: Queue, visible_at: Instant, checkpoint: Checkpoint) -> Self {
        Self {
            queue,
            visible_at,
            checkpoint,
            lite_topic: None,
            #[cfg(feature = "grpc")]
            receipt: Default::default(),
        }
    }

    /// Whether the broker took the message from the group's POP retry topic.
    pub fn is_retry(&self) -> bool {
        self.checkpoint.source != Source::Topic
    }

    fn check_in_time(&self) -> Result<()> {
        let text = "its invisible time had passed, so it may come again; extend it sooner";
        if Instant::now() < self.visible_at { Ok(()) } else { Err(Error::new(ErrorKind::Timeout, text)) }
    }
}

impl Wire {
    pub async fn pop(&self, client_id: &str, group: &str, request: &PopRequest) -> Result<PopPage> {
        match self {
            Self::Remoting(remoting) if request.is_lite => remoting.pop_lite(client_id, group, request).await,
            Self::Remoting(remoting) => request.send(remoting, group).await,
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => grpc.receive(group, request).await,
        }
    }

    /// Acknowledges messages of one broker, in as few requests as it can. After the invisible time that is
    /// still tried, but fails.
    pub async fn ack(&self, group: &str, handles: &[&PopHandle]) -> Result<()> {
        let in_time = handles.iter().try_for_each(|handle| handle.check_in_time());
        let acked = match self {
            Self::Remoting(remoting) => remoting.ack(group, handles).await,
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => grpc.ack(group, handles).await,
        };
        in_time.and(acked)
    }

    /// Hides the message for `time` from now. Copies of the old handle are then void: an acknowledgement
    /// with one would succeed, and do nothing.
    pub async fn hide_for(&self, group: &str, handle: &mut PopHandle, time: Duration) -> Result<()> {
        // A late request would add a second copy beside the one that the broker is bringing back.
        handle.check_in_time()?;
        let (visible_at, millis) = (clock::deadline(time), clock::millis(time).max(1));
        match self {
            Self::Remoting(remoting) => remoting.hide_for(group, handle, millis).await?,
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => grpc.hide_for(group, handle, millis).await?,
        }
        handle.visible_at = visible_at;
        Ok(())
    }
}

impl fmt::Display for PopHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let retried = if self.is_retry() { "the retries of " } else { "" };
        write!(f, "offset {} of {retried}{}", self.checkpoint.offset, self.queue)
    }
}
