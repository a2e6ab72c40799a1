//! A node's tasks, grouped by what a shutdown does with them.

use std::sync::{Arc, OnceLock};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::model::{Error, Result};

pub(crate) struct Tasks {
    /// A shutdown has begun: nothing new is taken on, but handlers can still send.
    pub closing: CancellationToken,
    /// Handlers have had their time, and everything stops.
    pub halted: CancellationToken,
    pub handlers: TaskTracker,
    pub consumers: TaskTracker,
    pub background: TaskTracker,
    consumer_failure: Arc<OnceLock<Error>>,
    runtime: Handle,
}

impl Tasks {
    pub fn new() -> Self {
        let (closing, halted, handlers, consumers, background, consumer_failure) = Default::default();
        Self {
            closing,
            halted,
            handlers,
            consumers,
            background,
            consumer_failure,
            runtime: Handle::current(),
        }
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closing.is_cancelled() { Err(Error::shut_down()) } else { Ok(()) }
    }

    /// Runs a task that a shutdown waits for, and drops if that takes too long.
    pub fn spawn_handler(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxed, or each wrapper would copy the whole future.
        self.handlers.spawn_on(self.halted.clone().run_until_cancelled_owned(Box::pin(task)), &self.runtime);
    }

    /// Runs a task that shuts a consumer down once the node is closing, if not before. Its failure is
    /// then the shutdown's.
    pub fn spawn_consumer(&self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let (closing, failure) = (self.closing.clone(), self.consumer_failure.clone());
        let watched = async move {
            if let Err(error) = task.await
                && closing.is_cancelled()
            {
                failure.get_or_init(|| error);
            }
        };
        self.consumers.spawn_on(watched, &self.runtime);
    }

    pub fn consumers_result(&self) -> Result<()> {
        self.consumer_failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Runs a task that a shutdown drops.
    pub fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.spawn_to_end(self.halted.clone().run_until_cancelled_owned(Box::pin(task)));
    }

    /// Runs a task that ends by itself once the node has halted.
    pub fn spawn_to_end(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.background.spawn_on(task, &self.runtime);
    }

    /// Runs a task that a shutdown neither drops nor waits for.
    pub fn spawn_detached(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }
}
