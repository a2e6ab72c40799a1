//! The lite topics that a consumer reads.
//!
//! Brokers keep that set only in memory, and for a few minutes. So it is sent again, whole, at every
//! `rebalance_interval` and after anything that may have made a broker forget it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Notify;

use super::Group;
use crate::model::{Error, ErrorKind, Event, Result, check_lite_topic};
use crate::support::{Mutex, clock};
use crate::wire::{LiteAction, LiteSync};

/// The whole set has to fit into one request.
const MAX_LITE_TOPICS: usize = 50_000;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// How long the brokers are waited for at a shutdown.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct LiteTopics {
    /// The wire name of the topic that they are in.
    pub topic: String,
    /// Over gRPC, the group's limit. A proxy refuses a larger set.
    pub quota: Option<usize>,
    names: Mutex<BTreeSet<String>>,
    /// Held for each request, so that an older set cannot overtake a change.
    turn: tokio::sync::Mutex<()>,
    is_stale: Notify,
    is_failing: AtomicBool,
}

impl LiteTopics {
    pub fn new(topic: String) -> Self {
        Self { topic, ..Self::default() }
    }

    pub fn sync_soon(&self) {
        self.is_stale.notify_one();
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }
}

/// Whether asking again cannot help.
fn is_lasting(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported || error.refusal().is_some_and(|refusal| !refusal.is_transient())
}

impl Group {
    fn require_lite(&self) -> Result<&LiteTopics> {
        let text = "this consumer reads no lite topics; give its builder `subscribe_lite`";
        self.lite.as_ref().ok_or_else(|| Error::invalid(text))
    }

    /// Fails with a lasting error if any server gave one. The topic may not exist yet.
    async fn sync_lite(&self, lite: &LiteTopics, action: LiteAction, names: &[String]) -> Result<()> {
        let Some(route) = self.instance.routes.cached(&lite.topic) else { return Ok(()) };
        let (client_id, group) = (&self.instance.client_id, self.name());
        let sync = LiteSync { action, client_id, group, topic: &lite.topic, names };
        let results = self.instance.wire.sync_lite(&route.brokers, &sync).await;
        match results.into_iter().filter_map(Result::err).max_by_key(is_lasting) {
            Some(error) => Err(error.context(format_args!("cannot set the lite topics of {}", lite.topic))),
            None => Ok(()),
        }
    }

    /// A server that does not answer is told later.
    pub async fn subscribe_lite(&self, mut names: Vec<String>) -> Result<()> {
        let lite = self.require_lite()?;
        names.iter().try_for_each(|name| check_lite_topic(name))?;
        names.sort();
        names.dedup();
        let _turn = lite.turn.lock().await;
        {
            let mut all = lite.names.lock();
            names.retain(|name| !all.contains(name));
            if all.len() + names.len() > MAX_LITE_TOPICS {
                return Err(Error::invalid(format!(
                    "a consumer can read at most {MAX_LITE_TOPICS} lite topics"
                )));
            }
            if let Some(quota) = lite.quota.filter(|quota| all.len() + names.len() > *quota) {
                let text = format!(
                    "a member may read {quota} lite topics; raise the group's `lite.sub.client.quota`"
                );
                return Err(Error::invalid(text));
            }
            all.extend(names.iter().cloned());
        }
        let synced = self.sync_lite(lite, LiteAction::Add, &names).await;
        synced.inspect_err(|_| lite.sync_soon()).or_else(|error| {
            if !is_lasting(&error) {
                return Ok(());
            }
            lite.names.lock().retain(|name| names.binary_search(name).is_err());
            Err(error)
        })
    }

    pub async fn unsubscribe_lite(&self, mut names: Vec<String>) -> Result<()> {
        let lite = self.require_lite()?;
        let _turn = lite.turn.lock().await;
        names.retain(|name| lite.names.lock().remove(name));
        if self.sync_lite(lite, LiteAction::Remove, &names).await.is_err() {
            lite.sync_soon();
        }
        Ok(())
    }

    pub fn lite_topic_taken(&self, name: &str) {
        if self.lite.as_ref().is_some_and(|lite| lite.names.lock().remove(name)) {
            self.reporter.report(Event::LiteTopicTaken { name: name.to_owned() });
        }
    }

    /// Never ends.
    pub async fn keep_lite_topics(&self) {
        let Some(lite) = &self.lite else { return std::future::pending().await };
        let mut failures = 0;
        loop {
            if failures == 0 {
                lite.is_stale.notified().await;
            }
            let turn = lite.turn.lock().await;
            let names = Vec::from_iter(lite.names.lock().iter().cloned());
            let synced = self.sync_lite(lite, LiteAction::Replace, &names).await;
            drop(turn);
            failures = if synced.is_ok() { 0 } else { failures + 1 };
            lite.is_failing.store(failures > 0, Ordering::Relaxed);
            synced.err().filter(|_| failures == 1).into_iter().for_each(|error| self.reporter.error(error));
            tokio::time::sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
        }
    }

    /// Has the brokers turn to the group's other members at once, rather than when this one expires.
    pub async fn leave_lite_topics(&self) {
        if let Some(lite) = &self.lite {
            let _ = tokio::time::timeout(FAREWELL, self.sync_lite(lite, LiteAction::RemoveAll, &[])).await;
        }
    }
}
