//! A frame-aware proxy in front of every server, so that one failure test runs on any cluster.

mod log;
mod relay;
mod routes;
mod rule;
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::command::{Command, MASTER_ID, SendMessage};
use liftmq_remoting::protocol::version;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::log::Exchange;
pub use self::rule::{Rule, RuleBuilder};
pub use self::server::Server;
pub(crate) use self::server::bound;
use crate::Cluster;

/// The codes of single and batched sends.
pub const SENDS: [i32; 3] = [SendMessage::CODE_V1, SendMessage::CODE, SendMessage::CODE_BATCH];

/// Stands between a cluster and the clients that are given its [`address`](Self::address).
///
/// Routes that pass through it name its own ports, so those clients reach no server directly.
/// Nobody else is affected. Dropping it closes everything.
pub struct Interposer {
    shared: Arc<Shared>,
    name_servers: Vec<Server>,
    /// Keeps a mock alive.
    cluster: Cluster,
}

#[derive(Default)]
struct Shared {
    brokers: Mutex<BTreeMap<(String, i64), Server>>,
    hidden: Mutex<BTreeSet<String>>,
    rules: Mutex<Vec<Rule>>,
    log: Mutex<log::Log>,
    closed: CancellationToken,
    /// What is added in each direction.
    one_way: Mutex<Duration>,
    /// Clients tell 4.9 from 5.x by the version in replies, so made-up ones carry the cluster's.
    server_version: i32,
    /// Brokers' bytes pass unread, and so meet no rule and are not logged.
    is_for_load: bool,
}

impl Shared {
    /// The front of one broker, which is opened when the broker is first seen.
    fn front(self: &Arc<Self>, broker: &str, id: i64, upstream: &str) -> Server {
        let name = if id == MASTER_ID { broker.to_owned() } else { format!("{broker}#{id}") };
        let mut brokers = self.brokers.lock();
        let server = brokers.entry((broker.into(), id)).or_insert_with(|| Server::open(self, name, upstream));
        server.point_at(upstream);
        server.clone()
    }
}

impl Cluster {
    pub async fn interpose(&self) -> Interposer {
        self.interpose_as(false).await
    }

    /// An interposer that is cheap under load, as it can only silence, refuse and cut brokers.
    pub(crate) async fn interpose_for_load(&self) -> Interposer {
        self.interpose_as(true).await
    }

    async fn interpose_as(&self, is_for_load: bool) -> Interposer {
        let server_version = if self.target().is_v4() { version::V4_9_5 } else { version::V5_5_0 };
        let shared = Arc::new(Shared { server_version, is_for_load, ..Shared::default() });
        for (broker, data) in self.broker_table().await {
            for (id, address) in data.broker_addrs {
                shared.front(&broker, id, &address);
            }
        }
        let name_servers = self.name_server().split(';');
        let name_servers = name_servers.map(|address| Server::open_name_server(&shared, address)).collect();
        Interposer { shared, name_servers, cluster: self.clone() }
    }
}

impl Interposer {
    /// What to give a client as its name server.
    pub fn address(&self) -> String {
        self.name_servers.iter().map(Server::address).collect::<Vec<_>>().join(";")
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The front of the first name server.
    pub fn name_server(&self) -> Server {
        self.name_servers[0].clone()
    }

    pub(crate) fn name_servers(&self) -> &[Server] {
        &self.name_servers
    }

    /// Opens one more front of the first name server, which a client takes for another name server.
    pub fn extra_name_server(&self) -> Server {
        let upstream = self.cluster.name_server().split(';').next().expect("there is a name server");
        Server::open_name_server(&self.shared, upstream)
    }

    /// The front of a master.
    pub fn broker(&self, name: &str) -> Server {
        self.replica(name, MASTER_ID)
    }

    pub fn replica(&self, broker: &str, id: i64) -> Server {
        let server = self.shared.brokers.lock().get(&(broker.to_owned(), id)).cloned();
        server.unwrap_or_else(|| panic!("no route has listed id {id} of {broker}"))
    }

    /// Takes a broker out of routes and cluster information. Its port stays open.
    pub fn hide(&self, broker: &str) {
        self.shared.hidden.lock().insert(broker.into());
    }

    pub fn reveal(&self, broker: &str) {
        self.shared.hidden.lock().remove(broker);
    }

    /// Makes every connection, open or not yet, this much longer: half in each direction. Bytes keep
    /// their order, and do not wait for those ahead to arrive.
    pub fn add_round_trip(&self, round_trip: Duration) {
        *self.shared.one_way.lock() += round_trip / 2;
    }

    /// Starts a rule for these request codes on every server. No codes means all.
    pub fn on(&self, codes: impl IntoIterator<Item = i32>) -> RuleBuilder {
        RuleBuilder::new(self.shared.clone(), None, codes)
    }

    /// The requests with these codes on every server, in order of arrival. No codes means all.
    pub fn requests(&self, codes: impl IntoIterator<Item = i32>) -> Vec<Exchange> {
        self.shared.log.lock().select(None, codes)
    }

    /// Forgets the requests so far, and frees their bodies.
    pub fn clear_log(&self) {
        self.shared.log.lock().clear();
    }
}

impl Drop for Interposer {
    fn drop(&mut self) {
        self.shared.closed.cancel();
        // Servers and rules refer back to the shared state.
        self.shared.brokers.lock().clear();
        self.shared.rules.lock().clear();
    }
}
