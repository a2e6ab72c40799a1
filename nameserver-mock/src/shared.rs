use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::clock::{self, Clock};
use crate::request::RequestLog;
use crate::server::MemoryNetwork;
use crate::{Fault, MockClusterBuilder, Request};

pub(crate) type Hook = Arc<dyn Fn(&Request) -> Option<Fault> + Send + Sync>;

/// What all servers of one cluster have in common.
pub(crate) struct Shared {
    pub settings: MockClusterBuilder,
    pub clock: Clock,
    /// Present if clients can connect in memory.
    pub network: Option<Arc<MemoryNetwork>>,
    /// Kept so that a test can restart a server from any thread.
    pub runtime: Handle,
    pub tasks: TaskTracker,
    pub closing: CancellationToken,
    /// Wakes its waiters whenever a broker's state may have changed.
    pub changed: Notify,
    pub hook: RwLock<Option<Hook>>,
    pub log: Mutex<RequestLog>,
}

impl Shared {
    pub fn new(settings: MockClusterBuilder) -> Self {
        let closing = CancellationToken::new();
        let is_simulated = settings.in_memory || clock::is_paused();
        Self {
            network: is_simulated.then(|| MemoryNetwork::attach(&settings, &closing)),
            settings,
            clock: Clock::default(),
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            closing,
            changed: Notify::new(),
            hook: RwLock::default(),
            log: Mutex::default(),
        }
    }

    /// Runs a task until it or the cluster ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(self.closing.clone().run_until_cancelled_owned(task), &self.runtime);
    }

    pub fn after(&self, delay: Duration, action: impl FnOnce() + Send + 'static) {
        self.spawn(async move {
            tokio::time::sleep(delay).await;
            action();
        });
    }
}
