//! A broker. All its state is behind one lock, and each file adds the requests of one subject.

mod access;
mod backlog;
mod compaction;
mod config;
mod describe;
mod dispatch;
mod filter;
mod groups;
mod lite;
mod lite_pop;
mod locks;
mod lookup;
mod loss;
mod members;
mod offsets;
mod policy;
mod pop;
mod pop_leases;
mod pop_order;
mod progress;
mod pull;
mod recall;
mod relay;
mod retry;
mod schedule;
mod send;
mod store;
mod topics;
mod transactions;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::{MessageQueue, names};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

pub(crate) use backlog::retry_topics;
pub(crate) use topics::TopicConfig;
#[cfg(feature = "grpc")]
pub(crate) use topics::{check_name as check_topic_name, is_system as is_system_topic};

use crate::StoredMessage;
use crate::name_server::NameServer;
use crate::server::Refusal;
use crate::shared::Shared;

/// The longest that the timer task sleeps, and so how often silent members are looked for.
const HOUSEKEEPING_MILLIS: i64 = 10_000;

type Answer<T = ()> = Result<T, Refusal>;

/// Which of a broker's two servers a request came to. The value is its id in routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Master = 0,
    Replica = 1,
}

pub(crate) struct Broker(Mutex<State>);

impl Broker {
    pub fn start(shared: &Arc<Shared>, name: &str, name_servers: Vec<Arc<NameServer>>) -> Arc<Self> {
        let alarm = Arc::new(Notify::new());
        let mut state = State {
            name: name.into(),
            shared: shared.clone(),
            name_servers,
            address: SocketAddr::new(shared.settings.advertised_ip(), 0),
            master_is_up: false,
            replica_is_up: false,
            now: 0,
            next_due: 0,
            alarm: alarm.clone(),
            turn: 0,
            topics: BTreeMap::new(),
            groups: BTreeMap::new(),
            store: store::Store::new(shared.settings.retention),
            compacted: Default::default(),
            policy: Default::default(),
            notes: config::default_notes(),
            users: std::array::from_fn(|_| access::Users::new(&shared.settings)),
            offsets: Default::default(),
            members: Default::default(),
            locks: Default::default(),
            held_pulls: Default::default(),
            schedule: Default::default(),
            open_transactions: Default::default(),
            held_pops: Default::default(),
            leases: Default::default(),
            ordered_pops: Default::default(),
            lite: Default::default(),
            held_lite_pops: Default::default(),
        };
        state.create_system_topics();
        let broker = Arc::new(Self(Mutex::new(state)));
        shared.spawn(broker.clone().keep_time(alarm));
        broker
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock();
        state.now = state.shared.clock.now().max(state.now);
        // A waiter needs the lock to look, so it sees what the caller goes on to change.
        state.shared.changed.notify_waiters();
        state
    }

    /// Locks it for reading, without waking those who wait for a change.
    pub fn inspect(&self) -> impl Deref<Target = State> {
        self.0.lock()
    }

    /// The broker's only timer.
    async fn keep_time(self: Arc<Self>, alarm: Arc<Notify>) {
        loop {
            let wait = {
                let mut state = self.lock();
                if state.next_due <= state.now {
                    state.run_due();
                }
                Duration::from_millis((state.next_due - state.now).max(1).unsigned_abs())
            };
            drop(tokio::time::timeout(wait, alarm.notified()).await);
        }
    }
}

/// A master and its replica share everything here but their members and users.
pub(crate) struct State {
    name: Arc<str>,
    shared: Arc<Shared>,
    name_servers: Vec<Arc<NameServer>>,
    /// The master's.
    address: SocketAddr,
    master_is_up: bool,
    replica_is_up: bool,
    /// The cluster's time when the lock was taken. It never goes back.
    now: i64,
    next_due: i64,
    alarm: Arc<Notify>,
    /// Stands in for the real broker's random choices.
    turn: u32,
    topics: BTreeMap<String, TopicConfig>,
    groups: BTreeMap<String, groups::Group>,
    store: store::Store,
    compacted: compaction::CompactedQueues,
    policy: policy::Policy,
    /// Settings that the mock keeps and does not act on.
    notes: BTreeMap<&'static str, String>,
    /// By role.
    users: [access::Users; 2],
    pub offsets: offsets::Offsets,
    pub members: members::MembersByRole,
    pub locks: locks::Locks,
    held_pulls: pull::HeldPulls,
    schedule: schedule::Schedule,
    open_transactions: transactions::OpenTransactions,
    held_pops: pop::HeldPops,
    leases: pop_leases::Leases,
    ordered_pops: pop_order::OrderedPops,
    lite: lite::LiteSubscriptions,
    held_lite_pops: Vec<lite_pop::HeldLitePop>,
}

impl State {
    pub fn started(&mut self, role: Role, address: SocketAddr) {
        let zone = self.shared.settings.zones.get(&*self.name);
        for name_server in &self.name_servers {
            name_server.register_broker(&self.name, self.cluster(), zone, role as i64, address);
        }
        self.replica_is_up |= role == Role::Replica;
        if role == Role::Master {
            (self.address, self.master_is_up) = (address, true);
            self.topics.keys().for_each(|topic| self.register_topic(topic));
            self.wake_at(self.now);
        }
    }

    pub fn stopped(&mut self, role: Role) {
        self.name_servers.iter().for_each(|server| server.unregister_broker(&self.name, role as i64));
        self.replica_is_up &= role != Role::Replica;
        if role == Role::Master {
            self.master_is_up = false;
            self.locks.clear();
            self.offsets.forget_resets();
            // Of lite topics, only the offsets are on disk.
            self.lite = Default::default();
            self.ordered_pops.retain(|queue, _| !queue.topic.starts_with(names::LITE_QUEUE_PREFIX));
        }
    }

    pub fn disconnected(&mut self, role: Role, connection_id: u64) {
        self.members.of(role).remove_connection(connection_id);
        self.held_pulls.remove_connection(connection_id);
    }

    /// Has [`run_due`](Self::run_due) called no later than `time`.
    fn wake_at(&mut self, time: i64) {
        if time < self.next_due {
            self.next_due = time;
            self.alarm.notify_one();
        }
    }

    /// Does what has fallen due. Each part asks to be woken for what it still waits for.
    pub fn run_due(&mut self) {
        self.next_due = self.now + HOUSEKEEPING_MILLIS;
        self.members.close_silent_connections();
        self.locks.drop_expired(self.now);
        if self.master_is_up {
            self.deliver_scheduled();
            self.check_transactions();
            self.revive_unacknowledged();
            self.revive_lite_topics();
            self.tend_lite_clients();
        }
        self.wake_all_pops();
        self.wake_lite_pops();
        self.expire_pulls();
    }

    fn cluster(&self) -> &str {
        self.shared.settings.cluster_of(&self.name)
    }

    pub fn now(&self) -> i64 {
        self.now
    }

    /// One of `0..count`, and another the next time.
    fn pick(&mut self, count: i32) -> i32 {
        self.turn = self.turn.wrapping_add(1);
        (self.turn % count.max(1).unsigned_abs()) as i32
    }

    fn queue(&self, topic: &str, queue_id: i32) -> MessageQueue {
        MessageQueue { topic: topic.into(), broker_name: self.name.to_string(), queue_id }
    }

    pub fn messages(&self, topic: &str) -> Vec<StoredMessage> {
        let entries: Vec<_> = match self.topics.get(topic).filter(|config| config.is_compacted()) {
            Some(config) => {
                let queues = (0..config.read_queues).filter_map(|id| self.compacted.get(topic, id));
                queues.flat_map(|queue| queue.tail(0)).map(|(_, entry)| entry).collect()
            }
            None => self.store.entries(topic).collect(),
        };
        let records = entries.into_iter().flat_map(store::Entry::messages);
        records.map(|record| StoredMessage { broker: self.name.clone(), record }).collect()
    }
}
