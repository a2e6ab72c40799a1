use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;
use std::{fmt, io};

use liftmq_remoting::protocol::names;

use crate::MockCluster;

pub(crate) const MAX_SERVERS: usize = 26;
pub(crate) const DELAY_LEVEL_SECONDS: [u64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];

/// The settings of a [`MockCluster`]. [`start`](Self::start) checks them.
///
/// ```
/// use liftmq_nameserver_mock::MockCluster;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let quick_retries = [std::time::Duration::from_millis(10)];
/// let cluster = MockCluster::builder().name_servers(2).delay_levels(quick_retries).start().await?;
/// assert_eq!(cluster.name_servers().len(), 2);
/// assert!(MockCluster::builder().brokers(0).start().await.is_err());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MockClusterBuilder {
    pub(crate) name_servers: usize,
    pub(crate) broker_names: Vec<String>,
    pub(crate) zones: BTreeMap<String, String>,
    pub(crate) clusters: BTreeMap<String, String>,
    pub(crate) bind: IpAddr,
    pub(crate) advertise: Option<IpAddr>,
    pub(crate) port: u16,
    pub(crate) broker_port: u16,
    pub(crate) delay_levels: Vec<Duration>,
    pub(crate) transaction_check_interval: Duration,
    pub(crate) lock_expiry: Duration,
    pub(crate) in_memory: bool,
    pub(crate) replicas: bool,
    pub(crate) auto_create_topics: bool,
    pub(crate) auto_create_groups: bool,
    pub(crate) sql_filters: bool,
    pub(crate) retention: usize,
    pub(crate) users: BTreeMap<String, Secret>,
    #[cfg(feature = "grpc")]
    pub(crate) proxies: crate::proxy::ProxySettings,
}

#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl MockClusterBuilder {
    pub(crate) fn new() -> Self {
        Self {
            name_servers: 1,
            broker_names: Vec::new(),
            zones: BTreeMap::new(),
            clusters: BTreeMap::new(),
            bind: Ipv4Addr::LOCALHOST.into(),
            advertise: None,
            port: 0,
            broker_port: 0,
            delay_levels: DELAY_LEVEL_SECONDS.map(Duration::from_secs).into(),
            transaction_check_interval: Duration::from_secs(30),
            lock_expiry: Duration::from_secs(60),
            in_memory: false,
            replicas: false,
            auto_create_topics: true,
            auto_create_groups: true,
            sql_filters: true,
            retention: 512 << 20,
            users: BTreeMap::new(),
            #[cfg(feature = "grpc")]
            proxies: Default::default(),
        }
        .brokers(2)
    }

    /// How many name servers to run, from 1 to 26. Default: 1.
    pub fn name_servers(self, count: usize) -> Self {
        Self { name_servers: count, ..self }
    }

    /// How many brokers to run, from 1 to 26, named `broker-a`, `broker-b` and so on. Default: 2.
    pub fn brokers(self, count: usize) -> Self {
        // One name beyond the limit is enough for `start` to refuse.
        let letters = ('a'..).take(count.min(MAX_SERVERS + 1));
        self.broker_names(letters.map(|letter| format!("broker-{letter}")))
    }

    /// Runs one broker for each of these names, such as `east@broker-a`.
    pub fn broker_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { broker_names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Puts a broker in a zone, by which clients can filter routes.
    pub fn zone(mut self, broker: impl Into<String>, zone: impl Into<String>) -> Self {
        self.zones.insert(broker.into(), zone.into());
        self
    }

    /// Puts a broker in a cluster of this name, on the same name servers. Default: `DefaultCluster`.
    pub fn cluster(mut self, broker: impl Into<String>, cluster: impl Into<String>) -> Self {
        self.clusters.insert(broker.into(), cluster.into());
        self
    }

    /// The first name server's port. Default: any free one.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// The first broker's port; the other brokers and then the replicas take those after it.
    /// Default: any free ones.
    pub fn broker_port(self, port: u16) -> Self {
        Self { broker_port: port, ..self }
    }

    /// The address to listen on. Default: 127.0.0.1. Anyone who can reach it can use the cluster,
    /// unless there is a [`user`](Self::user).
    pub fn bind(self, address: IpAddr) -> Self {
        Self { bind: address, ..self }
    }

    /// The address that routes give to clients. Default: that of [`bind`](Self::bind), which then
    /// cannot be a wildcard.
    pub fn advertise(self, address: IpAddr) -> Self {
        Self { advertise: Some(address), ..self }
    }

    /// Opens no socket, so that only liftmq clients on the thread that starts the cluster can reach
    /// it, which takes a current-thread runtime. Ports then count up from 20000 on each thread.
    /// Default: off.
    ///
    /// A cluster that starts on tokio's paused clock serves those clients in memory anyway, and
    /// listens on sockets too.
    pub fn in_memory(self, on: bool) -> Self {
        Self { in_memory: on, ..self }
    }

    /// The delay of each level, from level 1; higher levels get the last. Retries start at level 3.
    /// Default: Apache's 18 levels, from 1 s to 2 h.
    pub fn delay_levels(self, levels: impl IntoIterator<Item = Duration>) -> Self {
        Self { delay_levels: levels.into_iter().collect(), ..self }
    }

    /// How often brokers ask producers about open transactions. Default: 30 s. A transaction is
    /// left alone until it is this old, or 6 s if that is less.
    pub fn transaction_check_interval(self, interval: Duration) -> Self {
        Self { transaction_check_interval: interval, ..self }
    }

    /// How long a queue lock lasts without being renewed. Default: 60 s.
    pub fn lock_expiry(self, expiry: Duration) -> Self {
        Self { lock_expiry: expiry, ..self }
    }

    /// Gives each broker a readable replica, which is never behind. Default: off.
    pub fn replicas(self, on: bool) -> Self {
        Self { replicas: on, ..self }
    }

    /// Whether a send creates its topic. Default: on.
    pub fn auto_create_topics(self, on: bool) -> Self {
        Self { auto_create_topics: on, ..self }
    }

    /// Whether a heartbeat or a pull creates its consumer group. Default: on.
    pub fn auto_create_groups(self, on: bool) -> Self {
        Self { auto_create_groups: on, ..self }
    }

    /// Whether brokers take SQL92 filters. Default: on, unlike Apache.
    pub fn sql_filters(self, on: bool) -> Self {
        Self { sql_filters: on, ..self }
    }

    /// How many bytes of messages each broker keeps before it drops the oldest, consumed or not.
    /// Default: 512 MiB.
    pub fn retention(self, bytes: usize) -> Self {
        Self { retention: bytes, ..self }
    }

    /// Adds a super user, who may do everything. Brokers and proxies then refuse requests
    /// that no user has signed.
    pub fn user(mut self, access_key: impl Into<String>, secret: impl Into<String>) -> Self {
        self.users.insert(access_key.into(), Secret(secret.into()));
        self
    }

    /// Starts the cluster on the current tokio runtime. It takes requests once this returns.
    ///
    /// Fails with [`io::ErrorKind::InvalidInput`] on a bad setting, or if a port cannot be bound.
    pub async fn start(self) -> io::Result<MockCluster> {
        self.check().map_err(|problem| io::Error::new(io::ErrorKind::InvalidInput, problem))?;
        MockCluster::launch(self)
    }

    pub(crate) fn advertised_ip(&self) -> IpAddr {
        self.advertise.unwrap_or(self.bind)
    }

    pub(crate) fn cluster_of(&self, broker: &str) -> &str {
        self.clusters.get(broker).map_or("DefaultCluster", String::as_str)
    }

    fn check(&self) -> Result<(), String> {
        let names = &self.broker_names;
        for (what, count) in [("name servers", self.name_servers), ("brokers", names.len())] {
            if !(1..=MAX_SERVERS).contains(&count) {
                return Err(format!("the number of {what} must be from 1 to {MAX_SERVERS}"));
            }
        }
        // POP checkpoints and recall handles separate their parts with spaces.
        let is_legal =
            |name: &str| (1..=127).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_graphic());
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !is_legal(name) || !seen.insert(*name)) {
            return Err(format!(
                "the broker name {name:?} is repeated, or not 1 to 127 visible ASCII characters"
            ));
        }
        if let Some(name) = self.zones.keys().find(|name| !seen.contains(name)) {
            return Err(format!("a zone is set for {name:?}, but there is no such broker"));
        }
        let is_topic = |name: &str| is_legal(name) && names::illegal_character(name).is_none();
        if let Some((broker, cluster)) = self.clusters.iter().find(|(b, c)| !seen.contains(b) || !is_topic(c))
        {
            return Err(format!(
                "there is no broker {broker:?}, or its cluster {cluster:?} is not named like a topic"
            ));
        }
        let ports = names.len() * (1 + usize::from(self.replicas));
        if usize::from(self.broker_port) + ports > 65_536 {
            return Err(format!("{ports} ports from {} on would pass 65535", self.broker_port));
        }
        if self.advertised_ip().is_unspecified() {
            return Err(format!(
                "clients cannot connect to {}: set an address to advertise",
                self.advertised_ip()
            ));
        }
        #[cfg(feature = "grpc")]
        self.proxies.check()?;
        if self.delay_levels.is_empty() {
            return Err("there must be at least one delay level".into());
        }
        if self.transaction_check_interval < Duration::from_millis(1) {
            return Err("the transaction check interval must be at least 1 ms".into());
        }
        Ok(())
    }
}
