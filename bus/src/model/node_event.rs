use std::fmt;

use liftmq::Queue;

use super::{Error, Origin, Problem};

/// Something that happened in a node's background, for the builder's
/// [`on_event`](crate::BusBuilder::on_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named by their variant's description")]
pub enum NodeEvent {
    /// A node is live, for the first time or again. It may be this one.
    #[non_exhaustive]
    NodeJoined { node: Origin },
    /// Another node has left, died, been replaced, or can no longer be heard.
    #[non_exhaustive]
    NodeLeft { node: Origin },
    /// This node no longer counts as live: it is [cut off](Problem::CutOff) or [replaced](Problem::Replaced).
    #[non_exhaustive]
    OffTheBus { cause: Problem },
    /// A service of this node has a full backlog. Repeated every 10 s while it turns requests away.
    #[non_exhaustive]
    ServiceBusy { service: String },
    /// A consumer group cannot get past `offset`, as when a handler has hung. It keeps trying.
    #[non_exhaustive]
    QueueStuck { group: String, queue: Queue, offset: u64, error: Error },
    /// A job or a publication was moved to its group's dead letters. `id` is RocketMQ's.
    #[non_exhaustive]
    DeadLettered { group: String, id: String, reason: Error },
    /// This node has created a topic that no broker had.
    #[non_exhaustive]
    TopicCreated { topic: String },
    /// This node has disabled a webhook, as its endpoint answered `410 Gone`.
    #[non_exhaustive]
    WebhookDisabled { webhook: String, reason: String },
    /// An event will not reach a webhook, and has become a dead letter.
    #[non_exhaustive]
    WebhookDeadLettered { webhook: String, event: String, reason: String },
    /// Work that no call was waiting for failed, or a message was dropped.
    #[non_exhaustive]
    BackgroundError { error: Error },
    /// Any other event of one of the node's producers or consumers.
    #[non_exhaustive]
    Client { group: String, event: liftmq::Event },
}

impl NodeEvent {
    pub(crate) fn of_client(group: &str, event: liftmq::Event) -> Self {
        let group = group.to_owned();
        match event {
            liftmq::Event::QueueStuck { queue, offset, error, .. } => {
                Self::QueueStuck { group, queue, offset, error: Error::client(error) }
            }
            liftmq::Event::DeadLettered { id, reason, .. } => {
                Self::DeadLettered { group, id, reason: Error::client(reason) }
            }
            event => Self::Client { group, event },
        }
    }

    pub(crate) fn needs_attention(&self) -> bool {
        use liftmq::Event::{AssignmentChanged, ConnectionOpened, RouteChanged};
        match self {
            Self::NodeJoined { .. } | Self::NodeLeft { .. } | Self::TopicCreated { .. } => false,
            Self::Client { event, .. } => {
                !matches!(event, ConnectionOpened { .. } | RouteChanged { .. } | AssignmentChanged { .. })
            }
            _ => true,
        }
    }
}

impl fmt::Display for NodeEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeJoined { node } => write!(f, "node {} has joined", node.node().escape_debug()),
            Self::NodeLeft { node } => write!(f, "node {} has left", node.node().escape_debug()),
            Self::OffTheBus { cause } => write!(f, "off the bus: {cause}"),
            Self::ServiceBusy { service } => write!(f, "service {service} is busy, and turns requests away"),
            Self::QueueStuck { group, queue, offset, error } => {
                write!(f, "group {group} is stuck at offset {offset} of {queue}: {error}")
            }
            Self::DeadLettered { group, id, reason } => {
                write!(f, "group {group} has dead-lettered message {}: {reason}", id.escape_debug())
            }
            Self::TopicCreated { topic } => write!(f, "created topic {topic}"),
            Self::WebhookDisabled { webhook, reason } => write!(f, "disabled webhook {webhook}: {reason}"),
            Self::WebhookDeadLettered { webhook, event, reason } => {
                let (webhook, event) = (webhook.escape_debug(), event.escape_debug());
                write!(f, "dead-lettered event {event} for webhook {webhook}: {}", reason.escape_debug())
            }
            Self::BackgroundError { error } => error.fmt(f),
            Self::Client { group, event } => write!(f, "group {group}: {event}"),
        }
    }
}
