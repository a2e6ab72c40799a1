use std::fmt;
use std::sync::Arc;

use super::error::Error;
use crate::model::Queue;

/// Something that happened in the background, for a builder's `on_event`.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named by their variant's description")]
pub enum Event {
    /// A connection to a name server or broker is open.
    #[non_exhaustive]
    ConnectionOpened { address: String },
    /// A connection could not be opened, or was lost. Not repeated until one has opened again.
    #[non_exhaustive]
    ConnectionFailed { address: String, error: Error },
    /// A topic's queues changed. If `writable` did, order keys have moved between queues.
    #[non_exhaustive]
    RouteChanged { topic: String, writable: Vec<Queue>, readable: Vec<Queue> },
    /// A consumer's share of a topic changed, and is now `queues`.
    #[non_exhaustive]
    AssignmentChanged { topic: String, queues: Vec<Queue> },
    /// Members of the group subscribe differently, so each skips messages that another would take.
    #[non_exhaustive]
    SubscriptionMismatch { ours: String, theirs: String },
    /// A queue's position jumped: an operator reset it, or the broker no longer has what was next.
    #[non_exhaustive]
    OffsetMoved { queue: Queue, from: u64, to: u64 },
    /// A handler failed on a message or rejected it, or its body cannot be read.
    #[non_exhaustive]
    MessageFailed { queue: Queue, offset: u64, error: Error },
    /// A message was moved to the group's dead-letter topic.
    #[non_exhaustive]
    DeadLettered { queue: Queue, offset: u64, id: String, reason: Error },
    /// A queue cannot get past `offset`, as when the handler's call for it has hung. The consumer keeps trying.
    #[non_exhaustive]
    QueueStuck { queue: Queue, offset: u64, error: Error },
    /// Another member of an exclusive group has subscribed to this lite topic, so this one no longer reads it.
    #[non_exhaustive]
    LiteTopicTaken { name: String },
    /// Work that no call was waiting for failed. It is tried again where that can help.
    #[non_exhaustive]
    BackgroundError { error: Error },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ConnectionOpened { address } => write!(f, "connected to {address}"),
            Self::ConnectionFailed { error, .. } | Self::BackgroundError { error } => error.fmt(f),
            Self::AssignmentChanged { topic, queues } => write!(f, "now reading {queues:?} of topic {topic}"),
            Self::SubscriptionMismatch { ours, theirs } => write!(
                f,
                "this member subscribes to [{ours}] and its group to [{theirs}], so messages will be skipped; use the same subscriptions, or another group"
            ),
            Self::LiteTopicTaken { name } => write!(f, "another member has taken lite topic {name}"),
            Self::OffsetMoved { queue, from, to } => write!(f, "{queue} moved from offset {from} to {to}"),
            Self::MessageFailed { queue, offset, error } => {
                write!(f, "offset {offset} of {queue} failed: {error}")
            }
            Self::DeadLettered { queue, offset, id, reason } => {
                write!(
                    f,
                    "message {} at offset {offset} of {queue} was dead-lettered: {reason}",
                    id.escape_debug()
                )
            }
            Self::QueueStuck { queue, offset, error } => {
                write!(f, "{queue} is stuck at offset {offset}: {error}")
            }
            Self::RouteChanged { topic, writable, readable } => {
                write!(
                    f,
                    "topic {topic} now has {} writable and {} readable queues",
                    writable.len(),
                    readable.len()
                )
            }
        }
    }
}

/// The application's `on_event`, if it has one.
#[derive(Clone, Default)]
pub(crate) struct Listener(pub Option<Arc<dyn Fn(Event) + Send + Sync>>);
