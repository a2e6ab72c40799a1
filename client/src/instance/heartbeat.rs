//! Sends heartbeats, which register the instance's groups with each broker and show when a lost broker is
//! back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use liftmq_remoting::protocol::command::{Heartbeat, HeartbeatData, MASTER_ID, ProducerData};
use tokio::time::Instant;

use super::member::{Member, Members};
use super::routes::Routes;
use crate::model::{Broker, Brokers, Error, Event, Result};
use crate::settings::Settings;
use crate::support::{Mutex, clock};
use crate::wire::remoting::Remoting;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// How often a broker that has denied a member is asked whether it still does.
const DENIED_RETRY: Duration = Duration::from_secs(2);
const STRAGGLER_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Heartbeats {
    settings: Settings,
    client_id: String,
    wire: Arc<Remoting>,
    routes: Arc<Routes>,
    brokers: Arc<Brokers>,
    members: Arc<Members>,
    /// Raised whenever what a heartbeat says has changed.
    generation: AtomicU64,
    servers: Mutex<BTreeMap<ServerKey, Arc<Server>>>,
}

/// A part of a heartbeat that a broker can deny by itself: one consumer group, or else the producers.
type Part = Option<String>;

fn consumer_group(member: &dyn Member) -> Part {
    member.consumer_data().map(|data| data.group_name)
}

fn split(data: HeartbeatData) -> Vec<(Part, HeartbeatData)> {
    let HeartbeatData { client_id, producer_data_set, consumer_data_set } = data;
    let empty = HeartbeatData { client_id, ..HeartbeatData::default() };
    let producers = (!producer_data_set.is_empty() || consumer_data_set.is_empty())
        .then(|| (None, HeartbeatData { producer_data_set, ..empty.clone() }));
    let consumers = consumer_data_set.into_iter().map(|consumer| {
        (
            Some(consumer.group_name.clone()),
            HeartbeatData { consumer_data_set: vec![consumer], ..empty.clone() },
        )
    });
    consumers.chain(producers).collect()
}

/// An address and a broker's index. Behind a proxy, several brokers share an address.
type ServerKey = (Arc<str>, usize);

/// One master or replica.
pub(super) struct Server {
    pub broker: Arc<Broker>,
    pub address: Arc<str>,
    /// Held for each heartbeat and unregistration: the broker runs them on different threads, so
    /// a late heartbeat could bring back a member that has left.
    pub turn: tokio::sync::Mutex<()>,
    last: Mutex<Option<Beat>>,
    denied: Mutex<BTreeMap<Part, Error>>,
}

#[derive(Clone, Copy)]
struct Beat {
    at: Instant,
    generation: u64,
    /// See [`Broker::term`]. A replica that is elected gets a heartbeat at once, as any new master does.
    term: u32,
    /// The connection that carried the last heartbeat. A broker drops a member when its connection
    /// closes, so a new connection needs a heartbeat at once.
    connection: u64,
    failures: u32,
    /// The wait before the next heartbeat, if that is a retry. It is stored because it is random.
    retry_after: Duration,
}

impl Heartbeats {
    pub(super) fn new(
        settings: &Settings,
        client_id: &str,
        wire: &Arc<Remoting>,
        routes: &Arc<Routes>,
        brokers: &Arc<Brokers>,
        members: &Arc<Members>,
    ) -> Self {
        let (wire, routes, brokers, members) =
            (wire.clone(), routes.clone(), brokers.clone(), members.clone());
        let (generation, servers) = Default::default();
        Self {
            settings: settings.clone(),
            client_id: client_id.into(),
            wire,
            routes,
            brokers,
            members,
            generation,
            servers,
        }
    }

    pub(super) fn servers(&self) -> Vec<Arc<Server>> {
        self.servers.lock().values().cloned().collect()
    }

    pub(super) fn is_denied(&self, member: &dyn Member) -> bool {
        let part = consumer_group(member);
        self.servers().iter().any(|server| server.denied.lock().contains_key(&part))
    }

    fn heartbeat_data(&self) -> HeartbeatData {
        let producers = self.members.producer_groups().into_iter();
        HeartbeatData {
            client_id: self.client_id.clone(),
            producer_data_set: producers.map(|group_name| ProducerData { group_name }).collect(),
            consumer_data_set: self
                .members
                .all()
                .iter()
                .filter_map(|member| member.consumer_data())
                .collect(),
        }
    }

    /// Schedules a heartbeat to every broker, as the members or their subscriptions have changed.
    pub fn membership_changed(&self) {
        self.generation.fetch_add(1, Ordering::Relaxed);
        self.routes.topics_changed();
    }

    /// Returns once the server at `address` knows the current members. An ACL denial is an error only if
    /// it is for the caller: this consumer `group` or, with none, the producers.
    pub async fn announce(
        &self,
        broker: &Arc<Broker>,
        address: &Arc<str>,
        group: Option<&str>,
    ) -> Result<()> {
        let server = self.server(broker, address);
        self.beat(&server).await?;
        server.denied.lock().get(&group.map(str::to_owned)).cloned().map_or(Ok(()), Err)
    }

    /// Whether the broker's master has taken a heartbeat with the current producers, on this connection.
    pub fn is_announced(&self, broker: &Arc<Broker>) -> bool {
        let Some(server) = broker.master().map(|address| self.server(broker, &address)) else { return false };
        let last = *server.last.lock();
        last.is_some_and(|beat| self.is_known_to(&server, &beat)) && !server.denied.lock().contains_key(&None)
    }

    /// Sends a heartbeat to each broker's master or, failing that, a replica. Fails if one denies it, or
    /// if none answers. After the first answer, the rest get only a short time.
    pub async fn announce_to(&self, brokers: &[Arc<Broker>], group: Option<&str>) -> Result<()> {
        let mut announcing = FuturesUnordered::new();
        for broker in brokers {
            if let Ok(address) = broker.reader() {
                announcing.push(async move { self.announce(broker, &address, group).await });
            }
        }
        let (mut verdict, mut deadline) =
            (None, clock::deadline(self.settings.request_timeout.saturating_mul(2)));
        while let Ok(Some(result)) = tokio::time::timeout_at(deadline, announcing.next()).await {
            match result {
                Err(error) if error.is_denial() => return Err(error),
                Err(error) => _ = verdict.get_or_insert(Err(error)),
                Ok(()) => (verdict, deadline) = (Some(Ok(())), deadline.min(clock::deadline(STRAGGLER_WAIT))),
            }
        }
        verdict.unwrap_or(Ok(()))
    }

    /// Takes a broker that has failed a request out of use, until it answers a heartbeat.
    pub fn suspect(&self, broker: &Broker) {
        if broker.mark_unreachable() {
            self.routes.topics_changed();
        }
    }

    fn server(&self, broker: &Arc<Broker>, address: &Arc<str>) -> Arc<Server> {
        let (broker, address) = (broker.clone(), address.clone());
        let mut servers = self.servers.lock();
        let entry = servers.entry((address.clone(), broker.index));
        entry
            .or_insert_with(|| {
                let (turn, last, denied) = Default::default();
                Arc::new(Server { broker, address, turn, last, denied })
            })
            .clone()
    }

    /// The masters of every member's topics, and the replicas of consumers' topics.
    fn servers_in_use(&self) -> Vec<Arc<Server>> {
        let mut in_use = BTreeMap::new();
        for member in self.members.all() {
            let reads = member.consumer_data().is_some();
            for broker in member.brokers(&self.routes) {
                self.abandon_lost_master(&broker);
                for (_, address) in broker.addresses().iter().filter(|(id, _)| reads || *id == MASTER_ID) {
                    in_use
                        .entry((address.clone(), broker.index))
                        .or_insert_with(|| self.server(&broker, address));
                }
            }
        }
        // A server that is no longer used is kept while its connection is open, as it may still list a
        // member that has to unregister there.
        self.servers.lock().retain(|key, server| {
            let connection = self.wire.pool.existing(&server.address);
            if !in_use.contains_key(key) {
                server.denied.lock().clear();
                // A broker with a new address would list each member twice while the old connection stays
                // open.
                let has_moved = server.broker.master().is_some()
                    && !server.broker.addresses().iter().any(|(_, listed)| *listed == server.address);
                if has_moved && self.brokers.with_master(&server.address).is_empty() {
                    connection.iter().for_each(|connection| connection.retire());
                }
            }
            Arc::strong_count(server) > 1 || connection.is_some()
        });
        in_use.into_values().collect()
    }

    /// Fails the requests that wait for a silent master, so that they can go to its successor.
    fn abandon_lost_master(&self, broker: &Broker) {
        let lost = broker.take_lost_master().filter(|address| self.brokers.with_master(address).is_empty());
        if let Some(connection) = lost.and_then(|address| self.wire.pool.existing(&address)) {
            connection.close();
        }
    }

    fn is_known_to(&self, server: &Server, beat: &Beat) -> bool {
        beat.failures == 0
            && beat.generation == self.generation.load(Ordering::Relaxed)
            && self
                .wire
                .pool
                .existing(&server.address)
                .is_some_and(|connection| connection.id() == beat.connection)
    }

    fn lacks_lite_answer(&self, server: &Server) -> bool {
        server.broker.has_lite_topics().is_none()
            && server.broker.master().as_ref() == Some(&server.address)
            && self.members.all().iter().any(|member| member.uses_lite_topics())
    }

    fn next_beat(&self, server: &Server) -> Option<Instant> {
        let beat = (*server.last.lock())?;
        let is_master = server.broker.master().as_ref() == Some(&server.address);
        let wait = if is_master && beat.term != server.broker.term() {
            Duration::ZERO
        } else if beat.failures > 0 {
            beat.retry_after
        } else if beat.generation != self.generation.load(Ordering::Relaxed) {
            Duration::ZERO
        } else if !self.is_known_to(server, &beat)
            || (is_master && server.broker.is_unreachable())
            || self.lacks_lite_answer(server)
        {
            beat.retry_after
        } else if !server.denied.lock().is_empty() {
            (DENIED_RETRY + beat.retry_after).min(self.settings.heartbeat_interval)
        } else {
            self.settings.heartbeat_interval
        };
        Some(clock::after(beat.at, wait))
    }

    async fn beat(&self, server: &Server) -> Result<()> {
        let asked = Instant::now();
        let _turn = server.turn.lock().await;
        let last = *server.last.lock();
        if last.is_some_and(|beat| beat.at > asked && self.is_known_to(server, &beat)) {
            return Ok(());
        }
        let (generation, term) = (self.generation.load(Ordering::Relaxed), server.broker.term());
        let connection = self.wire.pool.connection(&server.address);
        let sent = Instant::now();
        let (result, denied) = self.send_heartbeat(server).await;
        let was_denied = self.note_denials(server, denied);

        let failures = if result.is_ok() { 0 } else { last.map_or(0, |beat| beat.failures) + 1 };
        let (at, retry_after) = (Instant::now(), clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures));
        *server.last.lock() =
            Some(Beat { at, generation, term, connection: connection.id(), failures, retry_after });
        if server.broker.master().as_ref() == Some(&server.address) {
            let has_answered = result.as_ref().err().is_none_or(|error| error.code().is_some());
            match connection.peer_version().filter(|_| has_answered) {
                Some(version) => {
                    server.broker.note_round_trip(at - sent);
                    server.broker.answered(version);
                }
                None => self.suspect(&server.broker),
            }
        }
        if result.is_ok()
            && self.lacks_lite_answer(server)
            && let Ok(has_them) = self.wire.has_lite_topics(&server.broker).await
        {
            server.broker.note_lite_topics(has_them);
        }
        let was_forgotten = last.is_some_and(|beat| beat.failures > 0 || beat.connection != connection.id());
        if result.is_ok() && (was_forgotten || was_denied) {
            // The broker tells the other members of a join, but not the one that joins, so rebalance
            // here.
            self.members.all().iter().for_each(|member| member.rebalance());
        }
        result
    }

    /// A broker denies a whole heartbeat for one member's sake. Each part is then sent alone, so that
    /// the others get in. Returns any other failure, and the denials.
    async fn send_heartbeat(&self, server: &Server) -> (Result<()>, BTreeMap<Part, Error>) {
        let send = |data| async move {
            let request = Heartbeat { broker_name: server.broker.name.to_string(), data };
            let result = self.wire.call(&server.address, &request).await;
            result.map_err(|error| error.context(format_args!("heartbeat to broker {}", server.broker.name)))
        };
        let data = self.heartbeat_data();
        let (denial, mut parts) = match send(data.clone()).await {
            Err(error) if error.is_denial() => (error, split(data)),
            result => return (result, BTreeMap::new()),
        };
        if parts.len() == 1 {
            return (Ok(()), [(parts.remove(0).0, denial)].into());
        }
        let (mut result, mut denied) = (Ok(()), BTreeMap::new());
        let answers = parts.into_iter().map(|(part, data)| async move { (part, send(data).await) });
        for (part, answer) in join_all(answers).await {
            match answer {
                Err(error) if error.is_denial() => drop(denied.insert(part, error)),
                answer => result = result.and(answer),
            }
        }
        (result, denied)
    }

    /// Tells each newly denied member, and returns whether an earlier denial has ended.
    fn note_denials(&self, server: &Server, denied: BTreeMap<Part, Error>) -> bool {
        let before = std::mem::replace(&mut *server.denied.lock(), denied.clone());
        for (part, error) in denied.iter().filter(|(part, _)| !before.contains_key(*part)) {
            let members = self.members.all().into_iter().filter(|member| consumer_group(&**member) == *part);
            members.for_each(|member| member.reporter().error(error.clone()));
        }
        before.keys().any(|part| !denied.contains_key(part))
    }

    pub(super) async fn run(self: Arc<Self>) {
        // Each server's heartbeat runs by itself, so that a silent server delays no other.
        let mut beats = FuturesUnordered::new();
        let mut busy = BTreeSet::new();
        let this = &*self;
        loop {
            let now = Instant::now();
            let mut next = clock::after(now, self.settings.heartbeat_interval);
            for server in self.servers_in_use() {
                let key = (server.address.clone(), server.broker.index);
                match self.next_beat(&server).filter(|due| *due > now) {
                    Some(due) => next = next.min(due),
                    None if busy.insert(key.clone()) => beats.push(async move {
                        let result = this.beat(&server).await;
                        let is_first_failure = server.last.lock().is_some_and(|beat| beat.failures == 1);
                        if let Some(error) = result.err().filter(|_| is_first_failure) {
                            this.members.report(&Event::BackgroundError { error });
                        }
                        key
                    }),
                    None => {}
                }
            }
            tokio::select! {
                biased;
                Some(key) = beats.next() => {
                    busy.remove(&key);
                }
                () = self.members.changed.notified() => {}
                () = tokio::time::sleep_until(next) => {}
            }
        }
    }
}
