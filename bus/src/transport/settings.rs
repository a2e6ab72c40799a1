use std::sync::Arc;
use std::time::Duration;

use super::intercept::Chain;
use crate::model::{LEASES, NodeEvent, Result, TIMEOUTS, names, within};

/// The most of a shutdown's time that is kept back from handlers, for committing and saying goodbye.
const TIME_TO_LEAVE: Duration = Duration::from_secs(1);

pub(crate) type EventListener = Arc<dyn Fn(NodeEvent) + Send + Sync>;

pub(crate) struct Settings {
    pub bus: String,
    pub app: String,
    pub node: String,
    pub lease: Duration,
    pub call_timeout: Duration,
    pub send_timeout: Duration,
    pub shutdown_timeout: Duration,
    pub max_waiting_calls: usize,
    pub queues: u32,
    pub creates_topics: bool,
    pub cluster: Option<String>,
    pub interceptors: Chain,
    pub on_event: Option<EventListener>,
}

impl Settings {
    pub fn new(app: String) -> Self {
        Self {
            bus: "bus".to_owned(),
            node: format!("node-{}", &names::random_id()[..12]),
            app,
            lease: Duration::from_secs(10),
            call_timeout: Duration::from_secs(30),
            send_timeout: Duration::from_secs(10),
            shutdown_timeout: Duration::from_secs(10),
            max_waiting_calls: 65_536,
            queues: 8,
            creates_topics: true,
            cluster: None,
            interceptors: Chain::default(),
            on_event: None,
        }
    }

    pub fn check(&self) -> Result<()> {
        names::check("bus name", &self.bus)?;
        names::check("application name", &self.app)?;
        names::check("node name", &self.node)?;
        within("lease", self.lease, LEASES)?;
        within("call_timeout", self.call_timeout, TIMEOUTS)?;
        within("send_timeout", self.send_timeout, TIMEOUTS)?;
        within("shutdown_timeout", self.shutdown_timeout, TIMEOUTS)?;
        within("max_waiting_calls", self.max_waiting_calls, 1..=usize::MAX)?;
        within("queues", self.queues, 1..=1024)
    }

    /// The name of one of this bus's topics or groups.
    pub fn name_of(&self, kind: &str) -> String {
        names::join([&*self.bus, kind])
    }

    /// The last part of a shutdown, which begins once handlers have ended or been dropped.
    pub fn time_to_leave(&self) -> Duration {
        TIME_TO_LEAVE.min(self.shutdown_timeout / 4)
    }

    /// The limit of a producer or a consumer that is shut down when `time_left` remains. It gives up a
    /// little before the node's deadline, so that its result is in by then and its tasks are gone.
    pub fn client_shutdown_timeout(&self, time_left: Duration) -> Duration {
        time_left - self.time_to_leave() / 4
    }
}
