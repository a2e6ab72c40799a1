//! Takes a node's events to the application's listener, or to the log.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Tasks;
use super::settings::EventListener;
use crate::model::{Error, NodeEvent, describe_panic};

/// Events that a slow listener has not taken yet. Beyond this many they are logged instead.
const BACKLOG: usize = 1024;
/// The same text within this time is the same event, heard by another producer or consumer.
const REPEAT_TIME: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Reporter {
    listener: Option<mpsc::Sender<NodeEvent>>,
    /// The texts of the client's latest events.
    recent: Arc<Mutex<BTreeMap<String, Instant>>>,
}

impl Reporter {
    pub(super) fn open(listener: Option<EventListener>, tasks: &Tasks) -> Self {
        let Some(listener) = listener else { return Self { listener: None, recent: Arc::default() } };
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
        Self { listener: Some(sender), recent: Arc::default() }
    }

    pub fn report(&self, event: NodeEvent) {
        let untold = match &self.listener {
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

    /// The `on_event` of one of the node's producers or consumers.
    pub fn of_group(&self, group: &str) -> impl Fn(liftmq::Event) + Send + Sync + use<> {
        let (reporter, group) = (self.clone(), group.to_owned());
        move |event| {
            if !reporter.is_repeat(&event) {
                reporter.report(NodeEvent::of_client(&group, event));
            }
        }
    }

    /// The producers and consumers share their connections, and each of them hears what befalls those.
    fn is_repeat(&self, event: &liftmq::Event) -> bool {
        use liftmq::Event::{BackgroundError, ConnectionFailed, ConnectionOpened};
        if !matches!(event, ConnectionOpened { .. } | ConnectionFailed { .. } | BackgroundError { .. }) {
            return false;
        }
        let (text, mut recent) = (event.to_string(), self.recent.lock());
        recent.retain(|_, heard_at| heard_at.elapsed() < REPEAT_TIME);
        let is_repeat = recent.contains_key(&text);
        recent.entry(text).or_insert_with(Instant::now);
        is_repeat
    }
}
