//! What the instance knows of each broker: its addresses, its version and whether to avoid it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};
use std::time::Duration;

use liftmq_remoting::protocol::command::{BrokerData, MASTER_ID};
use liftmq_remoting::protocol::version;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;
use tokio::time::Instant;

use crate::model::{Error, ErrorKind, Result};
use crate::support::Mutex;

#[derive(Default)]
pub(crate) struct Brokers {
    by_name: Mutex<FxHashMap<SmolStr, Arc<Broker>>>,
    /// Addresses whose last connection failed.
    pub failing: Mutex<BTreeSet<Arc<str>>>,
    are_behind_proxy: bool,
}

impl Brokers {
    pub fn new(are_behind_proxy: bool) -> Self {
        Self { are_behind_proxy, ..Self::default() }
    }
    /// Records a broker's addresses. They outlive its route, so that work in hand can finish.
    pub fn learn(&self, data: &BrokerData) -> Arc<Broker> {
        let mut brokers = self.by_name.lock();
        let index = brokers.len();
        let name = SmolStr::new(&data.broker_name);
        let new = || {
            Arc::new(Broker {
                name: name.clone(),
                index,
                is_behind_proxy: self.are_behind_proxy,
                ..Broker::default()
            })
        };
        let broker = brokers.entry(name.clone()).or_insert_with(new).clone();
        let addresses: BTreeMap<_, Arc<str>> =
            data.broker_addrs.iter().map(|(id, address)| (*id, address.as_str().into())).collect();
        let mut location = broker.location.lock();
        let (old, new) = (location.addresses.get(&MASTER_ID).cloned(), addresses.get(&MASTER_ID));
        if old.as_ref() != new {
            if broker.unreachable.swap(false, Ordering::Relaxed) && old.is_some() {
                location.lost_master = old;
            }
            broker.term.fetch_add(new.is_some().into(), Ordering::Relaxed);
            broker.version.store(0, Ordering::Relaxed);
            broker.distance_micros.store(0, Ordering::Relaxed);
            broker.epoch.fetch_add(1, Ordering::Relaxed);
        }
        broker.lacks_master.store(!addresses.contains_key(&MASTER_ID), Ordering::Relaxed);
        (location.cluster, location.addresses) = (SmolStr::new(&data.cluster), addresses);
        drop(location);
        broker
    }

    /// A broker that a route names and gives no address for. If it was never listed, it has no master.
    pub fn unlisted(&self, name: &str) -> Arc<Broker> {
        let mut brokers = self.by_name.lock();
        let (index, lacks_master) = (brokers.len(), AtomicBool::new(true));
        let new = || Arc::new(Broker { name: name.into(), index, lacks_master, ..Broker::default() });
        brokers.entry(name.into()).or_insert_with(new).clone()
    }

    pub fn with_master(&self, address: &str) -> Vec<Arc<Broker>> {
        self.by_name
            .lock()
            .values()
            .filter(|broker| broker.master().as_deref() == Some(address))
            .cloned()
            .collect()
    }
}

#[derive(Default)]
pub(crate) struct Broker {
    pub name: SmolStr,
    /// Small, and unique within the instance.
    pub index: usize,
    is_behind_proxy: bool,
    location: Mutex<Location>,
    version: AtomicI32,
    /// With the epoch in which that was found out.
    has_lite_topics: Mutex<Option<(bool, u32)>>,
    /// Cleared by any answer, usually to a heartbeat, so that no message is spent on finding out.
    unreachable: AtomicBool,
    lacks_master: AtomicBool,
    epoch: AtomicU32,
    term: AtomicU32,
    round_trip_micros: AtomicU32,
    distance_micros: AtomicU32,
    /// Why the last connection to its master failed, for the errors of those who wait for it.
    pub connection_error: Mutex<Option<Error>>,
    /// Whether `avoid_until` is set, which spares healthy brokers a lock and a look at the clock.
    avoided: AtomicBool,
    avoid_until: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Location {
    cluster: SmolStr,
    addresses: BTreeMap<i64, Arc<str>>,
    /// A master that was unreachable when it left the route.
    lost_master: Option<Arc<str>>,
}

impl Broker {
    /// Whether it is reached over gRPC. Its addresses are then a proxy's.
    pub fn is_behind_proxy(&self) -> bool {
        self.is_behind_proxy
    }

    pub fn cluster(&self) -> SmolStr {
        self.location.lock().cluster.clone()
    }

    pub fn master(&self) -> Option<Arc<str>> {
        self.location.lock().addresses.get(&MASTER_ID).cloned()
    }

    pub fn require_master(&self) -> Result<Arc<str>> {
        self.master()
            .ok_or_else(|| Error::new(ErrorKind::Connection, format!("broker {} has no master", self.name)))
    }

    /// The server to read from: the master or, while that is away, a replica.
    pub fn reader(&self) -> Result<Arc<str>> {
        let replica = || self.addresses().into_iter().find(|(id, _)| *id != MASTER_ID);
        self.is_unreachable()
            .then(replica)
            .flatten()
            .map_or_else(|| self.require_master(), |(_, address)| Ok(address))
    }

    /// The master, if there is one, and then the replicas, by id.
    pub fn addresses(&self) -> Vec<(i64, Arc<str>)> {
        self.location.lock().addresses.iter().map(|(id, address)| (*id, address.clone())).collect()
    }

    /// Only then can an election give it another master.
    pub fn has_replicas(&self) -> bool {
        self.location.lock().addresses.keys().any(|id| *id != MASTER_ID)
    }

    /// Counts the masters that it has had.
    pub fn term(&self) -> u32 {
        self.term.load(Ordering::Relaxed)
    }

    /// Once, after an election: the address of the unreachable master that has been replaced.
    pub fn take_lost_master(&self) -> Option<Arc<str>> {
        let mut location = self.location.lock();
        location.addresses.contains_key(&MASTER_ID).then(|| location.lost_master.take())?
    }

    /// Unknown until the master has answered something.
    pub fn is_v5(&self) -> Option<bool> {
        self.is_at_least(version::V5_0_0)
    }

    /// Whether a search by time finds the first message since then. Older brokers find the nearest.
    pub fn searches_exactly(&self) -> Option<bool> {
        self.is_at_least(version::V5_2_0)
    }

    /// Unknown until it has been asked, which is done only for members that use them.
    pub fn has_lite_topics(&self) -> Option<bool> {
        let known = self.has_lite_topics.lock().filter(|(_, epoch)| *epoch == self.epoch());
        // Behind a proxy, it cannot be asked.
        known.map(|(has_them, _)| has_them).or(self.is_behind_proxy.then_some(true))
    }

    pub fn note_lite_topics(&self, has_them: bool) {
        *self.has_lite_topics.lock() = Some((has_them, self.epoch()));
    }

    pub fn is_at_least(&self, release: i32) -> Option<bool> {
        let version = self.version.load(Ordering::Relaxed);
        (version != 0).then_some(version >= release)
    }

    pub fn answered(&self, version: i32) {
        self.version.store(version, Ordering::Relaxed);
        if self.unreachable.swap(false, Ordering::Relaxed) {
            self.epoch.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Changes with each new master, each new connection to it, and each return from being unreachable.
    /// Between two equal readings, the broker has neither restarted nor been replaced.
    pub fn epoch(&self) -> u32 {
        self.epoch.load(Ordering::Relaxed)
    }

    pub(crate) fn reconnected(&self) {
        *self.connection_error.lock() = None;
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    /// How long the master took over the latest heartbeat or stored send.
    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.round_trip_micros.load(Ordering::Relaxed).into())
    }

    pub fn note_round_trip(&self, took: Duration) {
        self.round_trip_micros.store(took.as_micros().try_into().unwrap_or(u32::MAX), Ordering::Relaxed);
        self.note_distance(took);
    }

    /// The quickest round trip since it was last unreachable or had another master, or zero. Unlike
    /// the latest one, it does not grow with the broker's load.
    pub fn distance(&self) -> Duration {
        Duration::from_micros(self.distance_micros.load(Ordering::Relaxed).into())
    }

    #[inline]
    pub fn note_distance(&self, took: Duration) {
        if self.distance().is_zero() || took < self.distance() {
            let micros = took.as_micros().try_into().unwrap_or(u32::MAX);
            self.distance_micros.store(micros.max(1), Ordering::Relaxed);
        }
    }

    /// Returns whether this is news.
    pub fn mark_unreachable(&self) -> bool {
        self.distance_micros.store(0, Ordering::Relaxed);
        !self.unreachable.swap(true, Ordering::Relaxed)
    }

    pub fn is_unreachable(&self) -> bool {
        self.unreachable.load(Ordering::Relaxed) || self.lacks_master.load(Ordering::Relaxed)
    }

    /// Steers sends that have a choice elsewhere for a while.
    pub fn avoid(&self, now: Instant, duration: Duration) {
        let mut until = self.avoid_until.lock();
        *until = (*until).max(Some(now + duration));
        self.avoided.store(true, Ordering::Relaxed);
    }

    /// `now` is called only while the broker is being avoided.
    pub fn is_healthy(&self, now: impl Fn() -> Instant) -> bool {
        if self.avoided.load(Ordering::Relaxed) {
            let mut until = self.avoid_until.lock();
            if until.take_if(|until| *until <= now()).is_none() && until.is_some() {
                return false;
            }
            self.avoided.store(false, Ordering::Relaxed);
        }
        !self.is_unreachable()
    }
}
