//! Takes a node's events to the application's listener, or to the log.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::sync::mpsc;

use super::Tasks;
use super::settings::EventListener;
use crate::model::{Error, NodeEvent, describe_panic};

/// Events that a slow listener has not taken yet. Beyond this many they are logged instead.
const BACKLOG: usize = 1024;

#[derive(Clone)]
pub(crate) struct Reporter(Option<mpsc::Sender<NodeEvent>>);

impl Reporter {
    pub(super) fn open(listener: Option<EventListener>, tasks: &Tasks) -> Self {
        let Some(listener) = listener else { return Self(None) };
        let ((sender, mut events), halted) = (mpsc::channel(BACKLOG), tasks.halted.clone());
        tasks.spawn_to_end(async move {
            let tell = |event| {
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| listener(event))) {
                    tracing::error!(target: "liftmq_bus", "`on_event` panicked: {}", describe_panic(&*panic));
                }
            };
            while let Some(Some(event)) = halted.run_until_cancelled(events.recv()).await {
                tell(event);
            }
            events.close();
            while let Some(event) = events.recv().await {
                tell(event);
            }
        });
        Self(Some(sender))
    }

    pub fn report(&self, event: NodeEvent) {
        let untold = match &self.0 {
            Some(sender) => sender.try_send(event).err().map(|refused| refused.into_inner()),
            None => Some(event),
        };
        match untold {
            Some(event) if event.needs_attention() => tracing::warn!(target: "liftmq_bus", "{event}"),
            Some(event) => tracing::info!(target: "liftmq_bus", "{event}"),
            None => {}
        }
    }

    pub fn error(&self, error: Error) {
        self.report(NodeEvent::BackgroundError { error });
    }

    /// The `on_event` of one of the node's producers or consumers. They share their connections, and each
    /// hears of those, so the events of connections are left to [`with_connections`](Self::with_connections).
    pub fn of_group(&self, group: &str) -> impl Fn(liftmq::Event) + Send + Sync + use<> {
        use liftmq::Event::{ConnectionFailed, ConnectionOpened};
        let report = self.with_connections(group);
        move |event| {
            if !matches!(event, ConnectionOpened { .. } | ConnectionFailed { .. }) {
                report(event);
            }
        }
    }

    pub(super) fn with_connections(&self, group: &str) -> impl Fn(liftmq::Event) + Send + Sync + use<> {
        let (reporter, group) = (self.clone(), group.to_owned());
        move |event| reporter.report(NodeEvent::of_client(&group, event))
    }
}
