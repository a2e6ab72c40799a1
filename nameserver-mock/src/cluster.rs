use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, io};

use liftmq_remoting::protocol::names;

use crate::broker::{Broker, Role};
use crate::name_server::NameServer;
use crate::server::{Server, Service};
use crate::shared::Shared;
use crate::{Fault, MockBroker, MockClusterBuilder, MockNameServer, MockServer, Request, StoredMessage};

/// Name servers and brokers in memory, on real sockets. Dropping it stops them all.
///
/// It keeps nothing on disk and is not for production. Dropping the future of
/// [`start`](Self::start) or [`shutdown`](Self::shutdown) leaves no server running.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let cluster = liftmq_nameserver_mock::MockCluster::builder().brokers(3).start().await?;
/// let broker = cluster.broker("broker-c");
/// broker.stop();
/// assert!(!broker.is_running());
/// cluster.heal()?;
/// assert!(broker.is_running());
/// # Ok(()) }
/// ```
pub struct MockCluster {
    pub(crate) shared: Arc<Shared>,
    name_servers: Vec<MockNameServer>,
    masters: Vec<MockBroker>,
    replicas: Vec<MockBroker>,
    #[cfg(feature = "grpc")]
    pub(crate) proxies: Vec<crate::MockProxy>,
}

impl MockCluster {
    /// Starts one name server and the brokers `broker-a` and `broker-b`, on free loopback ports.
    pub async fn start() -> io::Result<Self> {
        Self::builder().start().await
    }

    /// A cluster with other settings.
    pub fn builder() -> MockClusterBuilder {
        MockClusterBuilder::new()
    }

    pub(crate) fn launch(settings: MockClusterBuilder) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(settings));
        let settings = &shared.settings;
        // Built first, so that a failure below stops what has started.
        let mut cluster = Self {
            shared: shared.clone(),
            name_servers: vec![],
            masters: vec![],
            replicas: vec![],
            #[cfg(feature = "grpc")]
            proxies: vec![],
        };
        let start = |name, service, port| Server::start(&shared, name, service, port).map(MockServer);

        let registries: Vec<Arc<NameServer>> = (0..settings.name_servers).map(|_| Arc::default()).collect();
        for (index, routes) in registries.iter().enumerate() {
            let port = if index == 0 { settings.port } else { 0 };
            let server = start(format!("name-server-{index}"), Service::NameServer(routes.clone()), port)?;
            cluster.name_servers.push(MockNameServer { server, routes: routes.clone() });
        }
        let broker_port =
            |index| if settings.broker_port == 0 { 0 } else { settings.broker_port + index as u16 };
        for (index, name) in settings.broker_names.iter().enumerate() {
            let broker = Broker::start(&shared, name, registries.clone());
            let service = |role| Service::Broker(broker.clone(), role);
            let server = start(name.clone(), service(Role::Master), broker_port(index))?;
            cluster.masters.push(MockBroker { server, broker: broker.clone() });
            if settings.replicas {
                let port = broker_port(settings.broker_names.len() + index);
                let server = start(format!("{name}-replica"), service(Role::Replica), port)?;
                cluster.replicas.push(MockBroker { server, broker });
            }
        }
        #[cfg(feature = "grpc")]
        cluster.start_proxies()?;
        Ok(cluster)
    }

    /// The name servers' addresses joined by `;`, as clients take them.
    pub fn name_server(&self) -> String {
        let addresses: Vec<_> = self.name_servers.iter().map(|server| server.address().to_string()).collect();
        addresses.join(";")
    }

    /// The name servers, in the order of [`name_server`](Self::name_server).
    pub fn name_servers(&self) -> &[MockNameServer] {
        &self.name_servers
    }

    /// The brokers, without their replicas.
    pub fn brokers(&self) -> &[MockBroker] {
        &self.masters
    }

    /// The broker called `name`.
    ///
    /// # Panics
    /// If there is none.
    #[track_caller]
    pub fn broker(&self, name: &str) -> MockBroker {
        self.masters[self.position(name)].clone()
    }

    /// The replica of the broker called `name`.
    ///
    /// # Panics
    /// If there is no such broker, or the cluster has no [replicas](MockClusterBuilder::replicas).
    #[track_caller]
    pub fn replica(&self, name: &str) -> MockBroker {
        self.replicas.get(self.position(name)).expect("the cluster was built without replicas").clone()
    }

    #[track_caller]
    fn position(&self, name: &str) -> usize {
        let names = &self.shared.settings.broker_names;
        match names.iter().position(|other| other == name) {
            Some(position) => position,
            None => panic!("there is no broker {name:?}, only {names:?}"),
        }
    }

    /// Creates a topic on every broker, or changes its number of queues. It has a route at once.
    ///
    /// # Panics
    /// If the name is illegal, or there are over 4,096 queues.
    #[track_caller]
    pub fn create_topic(&self, name: &str, queues_per_broker: u32) {
        for broker in &self.masters {
            broker.create_topic(name, queues_per_broker);
        }
    }

    /// [`create_topic`](Self::create_topic) for one type of message: `NORMAL`, `FIFO`, `DELAY`,
    /// `TRANSACTION`, `PRIORITY`, `LITE` or `MIXED`. A proxy refuses messages of another type.
    ///
    /// # Panics
    /// Also if the type is unknown.
    #[track_caller]
    pub fn create_topic_of(&self, message_type: &str, name: &str, queues_per_broker: u32) {
        self.create_topic(name, queues_per_broker);
        for master in &self.masters {
            let typed = master.broker.lock().set_message_type(name, message_type);
            if let Err(refusal) = typed {
                panic!("cannot give the topic {name:?} the type {message_type:?}: {}", refusal.remark);
            }
        }
    }

    /// Deletes a topic from every broker and route, with its messages, its groups' offsets, and its
    /// POP retries and unacknowledged messages. Pulls that wait on it end within 2 s.
    ///
    /// # Panics
    /// If the name is blank or a system topic's.
    #[track_caller]
    pub fn delete_topic(&self, name: &str) {
        for master in &self.masters {
            let deleted = master.broker.lock().delete_topic_named(name);
            if let Err(refusal) = deleted {
                panic!("cannot delete the topic {name:?}: {}", refusal.remark);
            }
        }
        self.name_servers.iter().for_each(|server| server.routes.delete_topic(name));
    }

    /// Creates a consumer group on every broker, as an operator must where
    /// [`auto_create_groups`](MockClusterBuilder::auto_create_groups) is off. One that exists keeps
    /// its settings.
    ///
    /// # Panics
    /// If the name is illegal.
    #[track_caller]
    pub fn create_group(&self, name: &str) {
        for broker in &self.masters {
            broker.create_group(name);
        }
    }

    /// [`create_group`](Self::create_group), for a group to which a proxy gives each queue's messages in order.
    #[cfg(feature = "grpc")]
    #[track_caller]
    pub fn create_fifo_group(&self, name: &str) {
        self.create_group(name);
        self.masters.iter().for_each(|master| master.broker.lock().make_fifo(name));
    }

    /// The messages that consumers can read from a topic, by broker, queue and offset.
    pub fn messages(&self, topic: &str) -> Vec<StoredMessage> {
        self.masters.iter().flat_map(|broker| broker.messages(topic)).collect()
    }

    /// The messages that a consumer group has given up on.
    pub fn dead_letters(&self, group: &str) -> Vec<StoredMessage> {
        self.messages(&names::dead_letter_topic(group))
    }

    /// How many of a topic's messages lie beyond the group's committed offsets.
    ///
    /// An unordered POP moves those as it hands messages out, and a broadcast group commits none.
    /// A message that waits for a retry is no lag, so wait for a group with [`settled`](Self::settled).
    pub fn lag(&self, group: &str, topic: &str) -> u64 {
        self.masters.iter().map(|master| master.broker.lock().lag(group, topic)).sum()
    }

    /// The brokers' time of day, in whole milliseconds. It follows tokio's clock if that was paused
    /// at the start, and includes what [`advance_clock`](Self::advance_clock) has skipped.
    pub fn now(&self) -> SystemTime {
        let latest = self.masters.iter().map(|master| master.broker.lock().now()).max();
        UNIX_EPOCH + Duration::from_millis(latest.unwrap_or(0).unsigned_abs())
    }

    /// Moves the brokers' clock forward in one jump. When this returns, the delayed messages and
    /// retries that were waiting and are now due are in their queues, open transactions that are due
    /// have been asked about once, and locks, invisible times and long polls that ran out have ended.
    ///
    /// No consumer has handled anything yet, and a message that fails again waits anew, so one call
    /// brings at most one retry of each message. Clients' clocks stay behind: their local retries do
    /// not come sooner, and a delivery time that they give afterwards does.
    ///
    /// To pass through a chain of retries, use `#[tokio::test(start_paused = true)]` and
    /// [`settled`](Self::settled) instead.
    pub fn advance_clock(&self, by: Duration) {
        self.shared.clock.advance(by);
        self.masters.iter().for_each(|master| master.broker.lock().run_due());
    }

    /// Shows `hook` every [`Request`] on a name server or broker, and applies the fault that it returns, however
    /// that is narrowed.
    ///
    /// It replaces the previous hook, and comes before [injected](MockServer::inject) faults. It
    /// runs inside the server, so it must not block, panic or call the cluster's methods.
    pub fn intercept(&self, hook: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) {
        *self.shared.hook.write() = Some(Arc::new(hook));
    }

    /// The latest 10,000 requests to and from the name servers and brokers, oldest first and without their bodies.
    /// Fewer are kept if their headers pass 32 MiB.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.log.lock().snapshot()
    }

    /// Empties the log of [`requests`](Self::requests).
    pub fn clear_requests(&self) {
        *self.shared.log.lock() = Default::default();
    }

    /// Ends every fault: removes the hook and injected faults, thaws routes, resumes silent
    /// servers and restarts stopped ones.
    pub fn heal(&self) -> io::Result<()> {
        *self.shared.hook.write() = None;
        self.name_servers.iter().for_each(MockNameServer::refresh_routes);
        self.servers().try_for_each(|server| {
            server.clear_faults();
            server.resume();
            if server.is_running() { Ok(()) } else { server.restart() }
        })
    }

    /// Stops every server and waits until its sockets are closed and its tasks have ended.
    pub async fn shutdown(&self) {
        self.stop();
        self.shared.tasks.wait().await;
    }

    pub(crate) fn servers(&self) -> impl Iterator<Item = &MockServer> {
        let brokers = self.masters.iter().chain(&self.replicas).map(|broker| &broker.server);
        let servers = self.name_servers.iter().map(|name_server| &name_server.server).chain(brokers);
        #[cfg(feature = "grpc")]
        let servers = servers.chain(self.proxies.iter().map(|proxy| &**proxy));
        servers
    }

    fn stop(&self) {
        self.shared.closing.cancel();
        self.servers().for_each(MockServer::stop);
        self.shared.tasks.close();
        // The hook may hold handles, which hold the hook.
        *self.shared.hook.write() = None;
    }
}

impl Drop for MockCluster {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for MockCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MockCluster ")?;
        f.debug_list().entries(self.servers()).finish()
    }
}
