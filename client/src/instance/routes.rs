//! The route cache, and the task that keeps it fresh. The last good route outlives any failure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use liftmq_remoting::protocol::command::TopicRoute;
use liftmq_remoting::protocol::names::{AUTO_CREATE_TOPIC, RETRY_PREFIX};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::member::Members;
use super::name_servers::NameServers;
use crate::model::{Broker, Brokers, ErrorKind, Event, Namespace, Result, Route};
use crate::settings::Settings;
use crate::support::{Mutex, clock};
use crate::wire::Wire;

/// The least time between the route refreshes that failed requests cause.
const MIN_GAP: Duration = Duration::from_millis(250);
/// The longest that a topic with no route, or with a failing broker, waits for another look.
const TROUBLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a route that lost a broker is watched closely for its return.
const WATCH_SHRUNK_FOR: Duration = Duration::from_secs(300);
const PARALLEL_LOOKUPS: usize = 16;
/// The routes kept of topics that are no longer in use. Beyond this, the longest idle one goes.
const MAX_IDLE_ROUTES: usize = 4096;
/// How long a look-up of an idle topic may take before its last known route is used.
const IDLE_ROUTE_WAIT: Duration = Duration::from_millis(750);

pub(crate) struct Routes {
    namespace: Namespace,
    refresh_interval: Duration,
    wire: Wire,
    name_servers: Arc<NameServers>,
    brokers: Arc<Brokers>,
    members: Arc<Members>,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// The routes of topics that are no longer in use, each with the time when it fell idle. They are not
    /// refreshed, and serve only when a look-up fails.
    idle: Mutex<BTreeMap<String, (Instant, Arc<Route>)>>,
    wanted: Mutex<BTreeSet<String>>,
    wake: Notify,
}

#[derive(Default)]
struct Entry {
    route: Mutex<Option<Arc<Route>>>,
    /// When the last look-up began, and its result. The lock is held during a look-up, so that callers
    /// who wait for it can share the result.
    latest: tokio::sync::Mutex<Option<(Instant, Result<Arc<Route>>)>>,
    /// When the route lost a broker, and how many it had.
    shrunk: Mutex<Option<(Instant, usize)>>,
}

impl Routes {
    pub(super) fn new(
        settings: &Settings,
        wire: Wire,
        name_servers: &Arc<NameServers>,
        brokers: &Arc<Brokers>,
        members: &Arc<Members>,
    ) -> Self {
        let (namespace, refresh_interval) = (settings.namespace.clone(), settings.route_refresh_interval);
        let (name_servers, brokers, members) = (name_servers.clone(), brokers.clone(), members.clone());
        let (entries, idle, wanted, wake) = Default::default();
        Self {
            namespace,
            refresh_interval,
            wire,
            name_servers,
            brokers,
            members,
            entries,
            idle,
            wanted,
            wake,
        }
    }

    /// A member has a new topic, or a topic a new route. Shortly, missing routes are looked up and new
    /// brokers get a heartbeat.
    pub fn topics_changed(&self) {
        self.wake.notify_one();
        self.members.changed.notify_one();
    }

    pub fn cached(&self, topic: &str) -> Option<Arc<Route>> {
        self.entries.lock().get(topic)?.route.lock().clone()
    }

    pub async fn get(&self, topic: &str) -> Result<Arc<Route>> {
        if let Some(route) = self.cached(topic) {
            return Ok(route);
        }
        let idle = self.idle.lock().get(topic).map(|(_, route)| route.clone());
        let Some(idle) = idle else { return self.fresh(topic).await };
        if let Ok(Ok(route)) = tokio::time::timeout(IDLE_ROUTE_WAIT, self.fresh(topic)).await {
            return Ok(route);
        }
        self.refresh_soon(topic);
        Ok(self.cached(topic).unwrap_or_else(|| self.install(topic, &self.entry(topic), idle)))
    }

    fn entry(&self, topic: &str) -> Arc<Entry> {
        self.entries.lock().entry(topic.to_owned()).or_default().clone()
    }

    /// Stops refreshing the routes of all but the `used` topics.
    fn set_aside_idle_routes(&self, used: &BTreeSet<String>) {
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        self.entries.lock().retain(|topic, entry| {
            let is_kept = used.contains(topic) || Arc::strong_count(entry) > 1;
            if let Some(route) = entry.route.lock().clone().filter(|_| !is_kept) {
                idle.insert(topic.clone(), (now, route));
            }
            is_kept
        });
        if let Some(excess) = idle.len().checked_sub(MAX_IDLE_ROUTES).filter(|excess| *excess > 0) {
            let mut by_age: Vec<_> = idle.iter().map(|(topic, (since, _))| (*since, topic.clone())).collect();
            by_age.sort();
            by_age[..excess].iter().for_each(|(_, topic)| drop(idle.remove(topic)));
        }
    }

    /// Asks the name servers, and tells the members of any change.
    pub async fn fresh(&self, topic: &str) -> Result<Arc<Route>> {
        let asked = Instant::now();
        let entry = self.entry(topic);
        let mut latest = entry.latest.lock().await;
        if let Some((began, result)) = &*latest
            && *began > asked
        {
            return result.clone();
        }
        let began = Instant::now();
        let result = self.look_up(topic).await.and_then(|raw| {
            let route = Route::new(topic, raw, &self.namespace, &self.brokers)?;
            Ok(self.install(topic, &entry, Arc::new(route)))
        });
        latest.insert((began, result)).1.clone()
    }

    async fn look_up(&self, topic: &str) -> Result<TopicRoute> {
        let found = match &self.wire {
            Wire::Remoting(_) => self.name_servers.look_up(topic).await,
            #[cfg(feature = "grpc")]
            Wire::Grpc(grpc) => Box::pin(grpc.route(topic)).await,
        };
        found.map_err(|error| match error.kind() {
            ErrorKind::NoRoute => {
                error.context(format_args!("topic {topic} does not exist, so create it first"))
            }
            _ => error.context(format_args!("cannot find the route of topic {topic}")),
        })
    }

    /// The queues that a first send would create for `topic`, on the brokers that allow that.
    pub async fn template(&self, topic: &str, queues: i32) -> Result<Arc<Route>> {
        let mut raw = self.look_up(AUTO_CREATE_TOPIC).await?;
        for data in &mut raw.queue_datas {
            data.write_queue_nums = data.write_queue_nums.min(queues);
            data.read_queue_nums = data.write_queue_nums;
        }
        Route::new(topic, raw, &self.namespace, &self.brokers).map(Arc::new)
    }

    /// Has the topic's route looked up shortly. Many calls make one look-up.
    pub fn refresh_soon(&self, topic: &str) {
        self.wanted.lock().insert(topic.to_owned());
        self.wake.notify_one();
    }

    fn install(&self, topic: &str, entry: &Entry, route: Arc<Route>) -> Arc<Route> {
        let mut cached = entry.route.lock();
        if let Some(same) = cached.as_ref().filter(|cached| cached.raw == route.raw) {
            return same.clone();
        }
        let previous = cached.replace(route.clone());
        drop(cached);
        self.idle.lock().remove(topic);

        let mut shrunk = entry.shrunk.lock();
        shrunk.take_if(|(_, brokers)| route.brokers.len() >= *brokers);
        if let Some(previous) =
            previous.as_ref().filter(|previous| previous.brokers.len() > route.brokers.len())
        {
            shrunk.get_or_insert((Instant::now(), previous.brokers.len()));
        }
        drop(shrunk);

        self.members.all().iter().for_each(|member| member.route_changed(topic));
        self.topics_changed();
        route
    }

    fn is_troubled(&self, topic: &str) -> bool {
        // A full refresh forgets a route that a starting consumer has found, but not yet registered for.
        let Some(entry) = self.entries.lock().get(topic).cloned() else { return true };
        let is_shrunk = entry.shrunk.lock().is_some_and(|(since, _)| since.elapsed() < WATCH_SHRUNK_FOR);
        is_shrunk
            || entry.route.lock().as_ref().is_none_or(|route| {
                let is_down =
                    |broker: &Arc<Broker>| broker.is_unreachable() || !route.has_master(&broker.name);
                route.awaits_broker || route.awaits_master() || route.brokers.iter().any(is_down)
            })
    }

    /// One topic for each broker whose replicas may be electing a master. These are looked up as often as
    /// the `MIN_GAP` allows, and the rest as soon as one of them changes.
    fn election_probes(&self, used: &BTreeSet<String>) -> Vec<String> {
        let mut by_broker = BTreeMap::new();
        for (topic, route) in used.iter().filter_map(|topic| Some((topic, self.cached(topic)?))) {
            for broker in
                route.brokers.iter().filter(|broker| broker.is_unreachable() && broker.has_replicas())
            {
                by_broker.entry(broker.index).or_insert_with(|| topic.clone());
            }
        }
        by_broker.into_values().collect()
    }

    pub(super) async fn run(self: Arc<Self>) {
        let interval = self.refresh_interval;
        let mut next_full = clock::deadline(interval);
        let (mut next_look, mut probes) = (next_full, Vec::new());
        loop {
            let due = if probes.is_empty() { next_full.min(next_look) } else { Instant::now() };
            let is_woken = tokio::time::timeout_at(due, self.wake.notified()).await.is_ok();
            let is_look = is_woken || Instant::now() >= next_look;
            let used: BTreeSet<_> = self.members.all().iter().flat_map(|member| member.topics()).collect();
            let mut topics = std::mem::take(&mut *self.wanted.lock());
            let is_full = Instant::now() >= next_full;
            if is_full {
                next_full = clock::deadline(interval);
                self.set_aside_idle_routes(&used);
                if let Err(error) = self.name_servers.discover().await {
                    self.members.report(&Event::BackgroundError { error });
                }
            }
            topics
                .extend(used.iter().filter(|topic| is_full || (is_look && self.is_troubled(topic))).cloned());
            topics.extend(probes);

            let shared = &self;
            let lookups =
                stream::iter(topics).map(|topic| async move { (shared.fresh(&topic).await.err(), topic) });
            let failures: Vec<_> = lookups.buffer_unordered(PARALLEL_LOOKUPS).collect().await;
            // A retry topic has no route until its group's first heartbeat, and none at all behind some proxies.
            let failure = failures.into_iter().find_map(|(error, topic)| {
                error.filter(|error| error.kind() != ErrorKind::NoRoute || !topic.starts_with(RETRY_PREFIX))
            });
            if let Some(error) = failure.filter(|_| is_full) {
                self.members.report(&Event::BackgroundError { error });
            }
            let has_trouble = used.iter().any(|topic| self.is_troubled(topic));
            probes = if has_trouble { self.election_probes(&used) } else { Vec::new() };
            tokio::time::sleep(MIN_GAP.min(interval)).await;
            if is_look || is_full {
                next_look =
                    clock::deadline(if has_trouble { clock::jitter(TROUBLE_INTERVAL) } else { interval });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use liftmq_nameserver_mock::MockCluster;

    use super::*;
    use crate::instance::{Member, Registration, Role};
    use crate::observe::Reporter;
    use crate::settings::Settings;

    struct Reader(Reporter);

    impl Member for Reader {
        fn reporter(&self) -> &Reporter {
            &self.0
        }

        fn topics(&self) -> Vec<String> {
            vec!["orders".into()]
        }
    }

    #[tokio::test]
    async fn a_forgotten_route_of_a_topic_in_use_is_found_before_the_next_full_refresh() {
        let cluster = MockCluster::start().await.unwrap();
        cluster.create_topic("orders", 1);
        let settings = Settings {
            name_servers: vec![cluster.name_server()],
            route_refresh_interval: Duration::MAX,
            ..Settings::default()
        };
        let registration = Registration::acquire(&settings, Role::Guest).unwrap();
        registration.register(Arc::new(Reader(Reporter::default())));
        registration.instance.routes.topics_changed();
        let found = async {
            while registration.instance.routes.cached("orders").is_none() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(45), found).await.expect("the route is looked up");
    }
}
