//! Waiting until a consumer group has nothing left to do.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use liftmq_remoting::protocol::names;

use crate::broker::retry_topics;
use crate::{MockCluster, StoredMessage};

/// How many of its reasons an [`Unsettled`] prints.
const MAX_SHOWN: usize = 8;

/// How a group came to have nothing left to do, from [`MockCluster::settled`].
///
/// Both figures count from the cluster's start.
#[derive(Clone, Debug)]
#[must_use = "a group also settles by giving up on its messages: check `dead_letters`"]
pub struct Settled {
    dead_letters: Vec<StoredMessage>,
    retries: u64,
}

impl Settled {
    /// The messages that the group has given up on.
    pub fn dead_letters(&self) -> &[StoredMessage] {
        &self.dead_letters
    }

    /// How often a message came again through one of the group's retry topics. Orderly and pull
    /// consumers retry in place, which is not counted.
    pub fn retries(&self) -> u64 {
        self.retries
    }
}

/// The error of [`MockCluster::settled`]. Its message names what was pending.
#[derive(Clone)]
pub struct Unsettled {
    group: String,
    reasons: Vec<String>,
}

impl fmt::Display for Unsettled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, hidden) = self.reasons.split_at(self.reasons.len().min(MAX_SHOWN));
        write!(f, "the group {} has not settled: {}", self.group, shown.join("; "))?;
        if hidden.is_empty() { Ok(()) } else { write!(f, "; and {} more", hidden.len()) }
    }
}

/// The same as `Display`, as tests mostly see it through `unwrap`.
impl fmt::Debug for Unsettled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Unsettled {}

enum Progress {
    Settled(Settled),
    Pending(Vec<String>),
    Broadcast,
}

impl MockCluster {
    /// Waits until a consumer group has nothing left to do, and says how that came about.
    ///
    /// The group needs a member, and one of its topics must exist. It has settled when it has
    /// committed all of its topics and retry topics, has acknowledged all that it popped, and no
    /// retry, delayed message or open transaction is still to come. Await your sends first: a message
    /// that no broker has yet is not waited for.
    ///
    /// `within` is on tokio's clock, so it can be hours if that is paused. A broadcast group commits
    /// nothing to brokers, and is an error at once.
    ///
    /// It is cancel safe: it only watches, and does not move the clock.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> std::io::Result<()> {
    /// let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
    /// match cluster.settled("billing", Duration::from_secs(6 * 3600)).await {
    ///     Ok(settled) => assert!(settled.dead_letters().is_empty()),
    ///     Err(error) => assert_eq!(error.to_string(), "the group billing has not settled: it has no member"),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn settled(&self, group: &str, within: Duration) -> Result<Settled, Unsettled> {
        let watch = async {
            loop {
                // Made before looking, so that it sees every later change.
                let changed = self.shared.changed.notified();
                match self.progress(group, 1) {
                    Progress::Pending(_) => changed.await,
                    done => return done,
                }
            }
        };
        let progress = tokio::time::timeout(within, watch).await;
        let reasons = match progress.unwrap_or_else(|_| self.progress(group, usize::MAX)) {
            Progress::Settled(settled) => return Ok(settled),
            Progress::Pending(reasons) => reasons,
            Progress::Broadcast => {
                vec!["it broadcasts, so brokers cannot tell how far its members are".into()]
            }
        };
        Err(Unsettled { group: group.into(), reasons })
    }

    fn progress(&self, group: &str, max_reasons: usize) -> Progress {
        // As with Apache, brokers do not hear of the members behind a proxy.
        #[cfg(feature = "grpc")]
        let proxied = self.proxied_topics(group);
        #[cfg(not(feature = "grpc"))]
        let proxied = Vec::<String>::new();
        // All at once, as a Java member may hand a message back to another broker than it came from.
        let brokers: Vec<_> = self.brokers().iter().map(|master| master.broker.inspect()).collect();
        if proxied.is_empty() && !brokers.iter().any(|broker| broker.has_members(group)) {
            return Progress::Pending(vec!["it has no member".into()]);
        }
        if brokers.iter().any(|broker| broker.is_broadcast(group)) {
            return Progress::Broadcast;
        }
        // A broker that the members have not reached yet has work for them all the same.
        let mut topics: BTreeSet<_> =
            brokers.iter().flat_map(|broker| broker.subscribed_topics(group)).map(str::to_owned).collect();
        topics.extend(proxied);
        if !topics.iter().any(|topic| brokers.iter().any(|broker| broker.has_topic(topic))) {
            return Progress::Pending(vec![format!("none of its topics {topics:?} exists")]);
        }
        let retry_topics = retry_topics(group, &topics);
        topics.extend(retry_topics.iter().cloned());
        let reasons: Vec<_> =
            brokers.iter().flat_map(|broker| broker.backlog(group, &topics)).take(max_reasons).collect();
        if !reasons.is_empty() {
            return Progress::Pending(reasons);
        }
        let retries =
            brokers.iter().flat_map(|broker| retry_topics.iter().map(|topic| broker.stored_count(topic)));
        let dead_letters =
            brokers.iter().flat_map(|broker| broker.messages(&names::dead_letter_topic(group)));
        Progress::Settled(Settled { dead_letters: dead_letters.collect(), retries: retries.sum() })
    }
}
