use std::fmt;

use liftmq::Queue;

/// What is wrong with a node at one moment. Taking it contacts no server.
#[derive(Clone, Debug)]
pub struct Health(pub(crate) Vec<Problem>);

impl Health {
    /// Whether the node is running and hears its own heartbeats, so that others can reach it. That
    /// needs only one broker.
    pub fn is_live(&self) -> bool {
        !self
            .0
            .iter()
            .any(|problem| matches!(problem, Problem::ShutDown | Problem::CutOff | Problem::Replaced))
    }

    /// Whether it has no [`problems`](Self::problems).
    pub fn is_ready(&self) -> bool {
        self.0.is_empty()
    }

    /// Everything that is wrong.
    pub fn problems(&self) -> &[Problem] {
        &self.0
    }
}

/// Something that keeps a node from some or all of its work.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named by their variant's description")]
pub enum Problem {
    /// Its shutdown has begun.
    ShutDown,
    /// Its heartbeats come back from no broker.
    CutOff,
    /// A later node has taken its name.
    Replaced,
    /// A broker's master does not answer.
    #[non_exhaustive]
    UnreachableBroker { broker: String },
    /// One of its services has a full backlog, and refuses calls.
    #[non_exhaustive]
    BusyService { service: String },
    /// A consumer group cannot get on in a queue, as when a handler has hung.
    #[non_exhaustive]
    StuckQueue { group: String, queue: Queue },
    /// Any other problem of one of the node's producers or consumers.
    #[non_exhaustive]
    Client { group: String, problem: liftmq::Problem },
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShutDown => f.write_str("this node is shutting down, or has"),
            Self::CutOff => f.write_str("this node's heartbeats do not come back from the brokers"),
            Self::Replaced => f.write_str("a later node has taken this node's name"),
            Self::UnreachableBroker { broker } => write!(f, "broker {broker} does not answer"),
            Self::BusyService { service } => write!(f, "service {service} is busy, and refuses calls"),
            Self::StuckQueue { group, queue } => write!(f, "group {group} is stuck in {queue}"),
            Self::Client { group, problem } => write!(f, "group {group}: {problem}"),
        }
    }
}
