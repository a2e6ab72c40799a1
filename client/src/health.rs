use crate::{Queue, State};

/// A snapshot for a readiness probe. Taking one contacts no server.
#[derive(Clone, Debug)]
pub struct Health {
    pub(crate) state: State,
    pub(crate) unreachable_brokers: Vec<String>,
    pub(crate) stuck_queues: Vec<Queue>,
}

impl Health {
    pub(crate) fn of(state: State) -> Self {
        Self { state, unreachable_brokers: Vec::new(), stuck_queues: Vec::new() }
    }

    /// Where the service is in its life.
    pub fn state(&self) -> State {
        self.state
    }

    /// The brokers in this service's routes whose master does not answer, by name.
    pub fn unreachable_brokers(&self) -> &[String] {
        &self.unreachable_brokers
    }

    /// The queues that a consumer owns but cannot make progress on.
    pub fn stuck_queues(&self) -> &[Queue] {
        &self.stuck_queues
    }

    /// Running, with no unreachable broker and no stuck queue.
    pub fn is_ok(&self) -> bool {
        self.state == State::Running && self.unreachable_brokers.is_empty() && self.stuck_queues.is_empty()
    }
}
