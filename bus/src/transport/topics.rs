//! Creates the topics that no broker has, or says which they are.
//!
//! A topic that is on any broker is left as it is: an operator may be draining it from the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use liftmq::Queue;
use liftmq::admin::{RouteInfo, TopicSettings};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Coalesced, Transport, Watched, without_stragglers};
use crate::model::{Error, ErrorKind, NodeEvent, Result, clock};

/// How long the other brokers get once one has a new topic. A queue that is added later moves order keys.
const CREATION_STRAGGLER_WAIT: Duration = Duration::from_secs(2);
/// How often the topics that a node reads are looked up.
pub(super) const LOOK_UP_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// How long a broker that does not answer is asked again, in the background.
const KEEP_ASKING_FOR: Duration = Duration::from_secs(600);
/// Brokers register with a restarted name server within 30 s. Until then it lacks their topics.
const REGISTRATION_TIME: Duration = Duration::from_secs(45);

/// A topic's name, and its queues on each broker if it has to be made.
type Wanted<'a> = (&'a str, u32);

#[derive(Default)]
pub(super) struct Topics {
    known: Mutex<BTreeMap<String, Known>>,
    /// A thousand first sends to a topic create it once, and hold up no other topic's.
    look_ups: Mutex<BTreeMap<String, Arc<Coalesced<Result<RouteInfo>>>>>,
    /// Counts the hints that routes may have changed.
    pub hints: Watched<u64>,
}

/// A topic that this node has seen.
struct Known {
    hosts: BTreeSet<String>,
    missing_since: Option<Instant>,
}

impl Transport {
    /// Makes sure, once for each, that these topics exist. One error names all that are missing.
    pub async fn ensure_topics(self: &Arc<Self>, topics: &[Wanted<'_>]) -> Result<()> {
        if topics.iter().all(|(topic, _)| self.topics.known.lock().contains_key(*topic)) {
            return Ok(());
        }
        match topics {
            [(topic, queues)] => Box::pin(self.route(topic, *queues)).await.map(drop),
            _ => Box::pin(self.find_or_create(topics)).await.map(drop),
        }
    }

    /// Looks a topic up afresh, and creates it if no broker has it, or has it any more.
    pub async fn route(self: &Arc<Self>, topic: &str, queues: u32) -> Result<RouteInfo> {
        let look_ups = self.topics.look_ups.lock().entry(topic.to_owned()).or_default().clone();
        look_ups.run(async { Ok(self.find_or_create(&[(topic, queues)]).await?.remove(0)) }).await
    }

    /// Makes the topic again whenever it has been deleted. Its consumer reports one that stays missing.
    pub async fn keep_topic(self: &Arc<Self>, topic: &str, queues: u32) {
        loop {
            sleep(LOOK_UP_INTERVAL).await;
            let _ = self.route(topic, queues).await;
        }
    }

    /// Has the readers look their topics up now.
    pub fn routes_may_have_changed(&self) {
        self.topics.hints.modify(|hints| *hints += 1);
    }

    async fn find_or_create(self: &Arc<Self>, topics: &[Wanted<'_>]) -> Result<Vec<RouteInfo>> {
        let mut missing = match self.find_all(topics).await? {
            Ok(routes) => return Ok(routes),
            Err(missing) => missing,
        };
        let mut cause = "`create_topics` is off".to_owned();
        if self.settings.creates_topics {
            let created = self.create(&missing).await;
            for (topic, _) in missing.iter().filter(|_| created.is_ok()) {
                self.reporter.report(NodeEvent::TopicCreated { topic: topic.to_string() });
            }
            cause = created.map_or_else(|error| error.to_string(), |()| "they have just been deleted".into());
            missing = match self.find_all(topics).await? {
                Ok(routes) => return Ok(routes),
                Err(missing) => missing,
            };
        }
        let names = Vec::from_iter(missing.iter().map(|(topic, _)| *topic)).join(", ");
        let text = format!("the bus needs these topics, which do not exist: {names} ({cause})");
        Err(Error::new(ErrorKind::MissingTopic, text))
    }

    /// Every topic's route, or else those that have none.
    async fn find_all<'a>(&self, topics: &[Wanted<'a>]) -> Result<Result<Vec<RouteInfo>, Vec<Wanted<'a>>>> {
        let (limit, look_ups) =
            (self.settings.send_timeout, topics.iter().map(|(topic, _)| self.find(topic)));
        let routes = timeout(limit, try_join_all(Vec::from_iter(look_ups))).await.map_err(|_| {
            let text = format!("topic {} could not be looked up within {limit:?}", topics[0].0);
            Error::new(ErrorKind::Transport, text)
        })??;
        let missing = topics.iter().zip(&routes).filter(|(_, route)| route.is_none());
        let missing = Vec::from_iter(missing.map(|(wanted, _)| *wanted));
        Ok(routes.into_iter().collect::<Option<_>>().ok_or(missing))
    }

    async fn find(&self, topic: &str) -> Result<Option<RouteInfo>> {
        match self.admin.route(topic).await {
            Ok(route) => {
                let hosts = brokers_of(&route.readable).chain(brokers_of(&route.writable)).collect();
                self.topics.known.lock().insert(topic.to_owned(), Known { hosts, missing_since: None });
                Ok(Some(route))
            }
            Err(error) if error.kind() == liftmq::ErrorKind::NoRoute => {
                if let Some(known) = self.topics.known.lock().get_mut(topic) {
                    known.missing_since.get_or_insert_with(Instant::now);
                }
                Ok(None)
            }
            Err(error) => Err(Error::client(error)),
        }
    }

    /// Returns once a broker has them all. The others get them in the background.
    async fn create(self: &Arc<Self>, topics: &[Wanted<'_>]) -> Result<()> {
        let limit = self.settings.send_timeout;
        let deadline = Instant::now() + limit;
        let late = || Error::new(ErrorKind::Transport, format!("no broker had taken them within {limit:?}"));
        let brokers = timeout_at(deadline, self.brokers_for(topics)).await.map_err(|_| late())??;
        let given_up = CancellationToken::new();
        let unless_created = given_up.clone().drop_guard();
        let put = |broker: String| {
            let (transport, (done, result)) = (self.clone(), oneshot::channel());
            let topics = Vec::from_iter(topics.iter().map(|(topic, queues)| (topic.to_string(), *queues)));
            self.tasks.spawn(given_up.clone().run_until_cancelled_owned(async move {
                let result = transport.put_on(&broker, &topics).await;
                if let Err(Err(error)) = done.send(result) {
                    transport.reporter.error(error);
                }
            }));
            async move { timeout_at(deadline, result).await.map_err(|_| late())?.map_err(|_| Error::shut_down())? }
        };
        let results =
            without_stragglers(Vec::from_iter(brokers.into_iter().map(put)), CREATION_STRAGGLER_WAIT).await;
        if !results.iter().any(Result::is_ok) {
            return results.into_iter().collect();
        }
        results.into_iter().filter_map(Result::err).for_each(|error| self.reporter.error(error));
        unless_created.disarm();
        Ok(())
    }

    /// The brokers of the bus's clusters, but for those from which it is being drained.
    async fn brokers_for(&self, topics: &[Wanted<'_>]) -> Result<Vec<String>> {
        let unlisted = |text: String| Error::new(ErrorKind::Transport, text);
        let (mut listed, mut failure) = (BTreeMap::new(), unlisted("the name servers list no broker".into()));
        for server in self.admin.name_servers().await.map_err(Error::client)? {
            match server.brokers {
                Ok(brokers) => listed.extend(brokers),
                Err(error) => failure = Error::client(error).context("cannot list the brokers"),
            }
        }
        for (topic, _) in topics {
            if let Some(Known { hosts, missing_since: Some(since) }) = self.topics.known.lock().get(*topic)
                && let Some(absent) = hosts.iter().find(|host| !listed.contains_key(*host))
                && since.elapsed() < REGISTRATION_TIME
            {
                return Err(unlisted(format!(
                    "broker {absent} had topic {topic}, and is not listed just now"
                )));
            }
        }
        if let Some(cluster) = &self.settings.cluster {
            failure = unlisted(format!("the name servers list no broker of cluster {cluster:?}"));
            listed.retain(|_, its_cluster| its_cluster == cluster);
        }
        if let Some(home) = self.find(&self.settings.name_of("presence")).await? {
            let [readable, writable] =
                [&home.readable, &home.writable].map(|it| BTreeSet::from_iter(brokers_of(it)));
            let clusters =
                BTreeSet::from_iter(writable.iter().filter_map(|broker| listed.get(broker).cloned()));
            let is_draining = |broker: &String| readable.contains(broker) && !writable.contains(broker);
            listed.retain(|broker, cluster| {
                (clusters.is_empty() || clusters.contains(cluster)) && !is_draining(broker)
            });
        }
        if listed.is_empty() { Err(failure) } else { Ok(listed.into_keys().collect()) }
    }

    /// One at a time, as a name server can miss one of two topics that a broker announces at once.
    async fn put_on(&self, broker: &str, topics: &[(String, u32)]) -> Result<()> {
        for (topic, queues) in topics {
            let settings = TopicSettings::new().queues(*queues).on_broker(broker);
            let put = || async {
                // Another node may have been quicker, and its number of queues stands.
                let route = self.admin.route(topic).await;
                if route.is_ok_and(|route| route.readable.iter().any(|queue| queue.broker() == broker)) {
                    return Ok(());
                }
                self.admin.create_topic_with(topic, &settings).await
            };
            keep_asking(put).await?;
            self.groups.note_new_topic();
        }
        self.routes_may_have_changed();
        Ok(())
    }
}

fn brokers_of(queues: &[Queue]) -> impl Iterator<Item = String> {
    queues.iter().map(|queue| queue.broker().to_owned())
}

/// Repeats a change for as long as a server is away, but not once it has been refused.
pub(super) async fn keep_asking<F>(change: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<(), liftmq::Error>>,
{
    use liftmq::ErrorKind::{Busy, Connection, NoNameServer, NoRoute, Timeout};
    let (began, mut failures) = (Instant::now(), 0);
    loop {
        match change().await {
            Err(error)
                if matches!(error.kind(), Busy | Connection | NoNameServer | NoRoute | Timeout)
                    && began.elapsed() < KEEP_ASKING_FOR => {}
            result => return result.map_err(Error::client),
        }
        sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
        failures += 1;
    }
}
