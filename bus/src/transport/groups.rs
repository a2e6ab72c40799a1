//! Creates the consumer groups that a node reads under, for brokers that do not on first use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Transport;
use super::topics::keep_asking;
use crate::model::{Error, Result};

/// Making a group waits for every broker. Most need none made, so a consumer waits only this long for that.
const GROUP_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Groups {
    /// Those that some broker had when this node first asked.
    found: OnceCell<Vec<String>>,
    has_new_topic: AtomicBool,
}

impl Groups {
    /// A broker that lacked a topic may also lack a group that the others have.
    pub fn note_new_topic(&self) {
        self.has_new_topic.store(true, Ordering::Relaxed);
    }
}

impl Transport {
    /// Starts a consumer of `group`, which is created first if it may be missing.
    pub async fn start_in_group<F>(self: &Arc<Self>, group: &str, start: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Result<(), liftmq::Error>>,
    {
        let tried = CancellationToken::new();
        if self.settings.creates_topics {
            self.tasks.spawn(self.clone().create_group(group.to_owned(), tried.clone()));
        } else {
            tried.cancel();
        }
        let has_tried = timeout(GROUP_WAIT, tried.cancelled()).await.is_ok();
        match start().await {
            Err(_) if !has_tried && timeout(self.settings.send_timeout, tried.cancelled()).await.is_ok() => {
                start().await.map_err(Error::client)
            }
            result => result.map_err(Error::client),
        }
    }

    /// Cancels `tried` after the first attempt. A failure is only worth a note, as the group may not be needed.
    async fn create_group(self: Arc<Self>, group: String, tried: CancellationToken) {
        let list = || async { self.admin.groups().await.map(|groups| groups.value).unwrap_or_default() };
        let is_there = !self.groups.has_new_topic.load(Ordering::Relaxed)
            && self.groups.found.get_or_init(list).await.contains(&group);
        let create = || async {
            let created = if is_there { Ok(()) } else { self.admin.create_group(&group).await };
            tried.cancel();
            created
        };
        if let Err(error) = keep_asking(create).await {
            tracing::debug!(target: "liftmq_bus", "{error}");
        }
    }
}
