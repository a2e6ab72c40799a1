//! A test's handles on single servers.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, io};

use crate::broker::{Broker, TopicConfig};
use crate::name_server::NameServer;
use crate::server::Server;
use crate::{Fault, StoredMessage};

/// What brokers, name servers and proxies have in common. Every method takes effect before it returns.
///
/// ```
/// use liftmq_nameserver_mock::MockCluster;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cluster = MockCluster::start().await?;
/// let broker = cluster.broker("broker-a");
/// let old_address = broker.address();
/// broker.restart_on_new_port()?;
/// assert_ne!(broker.address(), old_address);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MockServer(pub(crate) Arc<Server>);

impl MockServer {
    /// Such as `broker-a`, `broker-a-replica`, `name-server-0` or `proxy-0`.
    pub fn name(&self) -> &str {
        &self.0.conditions.server
    }

    /// Where clients reach it.
    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }

    /// False while it is stopped.
    pub fn is_running(&self) -> bool {
        self.0.is_running()
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.0.connection_count()
    }

    /// Closes every connection and refuses new ones, like a killed process. A broker leaves the
    /// routes and forgets its members, locks and lite subscriptions, but keeps its messages, topics and offsets.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Starts it again on the same address, after stopping it if it runs.
    ///
    /// Fails if the cluster has shut down, or another program has taken the port.
    pub fn restart(&self) -> io::Result<()> {
        self.0.restart(self.address().port())
    }

    /// Like [`restart`](Self::restart), but on another port.
    pub fn restart_on_new_port(&self) -> io::Result<()> {
        self.0.restart(0)
    }

    /// Stops reading and writing, like a frozen process: connections open but get no answer, and a
    /// broker stays in the routes.
    pub fn silence(&self) {
        self.0.conditions.gate.close();
    }

    /// Ends [`silence`](Self::silence). The requests that arrived meanwhile are then served.
    pub fn resume(&self) {
        self.0.conditions.gate.open();
    }

    /// Closes every connection, and goes on accepting new ones.
    pub fn disconnect_clients(&self) {
        self.0.disconnect_clients();
    }

    /// Adds a fault. A request meets the first that matches it and is not used up.
    pub fn inject(&self, fault: Fault) {
        self.0.conditions.faults.lock().push(fault);
    }

    /// Removes every injected fault.
    pub fn clear_faults(&self) {
        self.0.conditions.faults.lock().clear();
    }
}

/// One broker, or one replica. It also has the methods of [`MockServer`].
///
/// ```
/// use liftmq_nameserver_mock::MockCluster;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cluster = MockCluster::start().await?;
/// let broker = cluster.broker("broker-b");
/// broker.create_topic("orders", 1); // broker-a does not have it
/// assert_eq!(broker.committed_offset("billing", "orders", 0), None);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MockBroker {
    pub(crate) server: MockServer,
    pub(crate) broker: Arc<Broker>,
}

impl MockBroker {
    /// Creates a topic on this broker only, or changes its number of queues.
    ///
    /// # Panics
    /// If the name is illegal, or there are over 4,096 queues.
    #[track_caller]
    pub fn create_topic(&self, name: &str, queues: u32) {
        let config = TopicConfig::open(queues.try_into().unwrap_or(i32::MAX));
        let created = self.broker.lock().set_topic(name, config);
        if let Err(refusal) = created {
            panic!("cannot create the topic {name:?}: {}", refusal.remark);
        }
    }

    /// Creates a consumer group on this broker only. One that exists keeps its settings.
    ///
    /// # Panics
    /// If the name is illegal.
    #[track_caller]
    pub fn create_group(&self, name: &str) {
        let created = self.broker.lock().create_group(name);
        if let Err(refusal) = created {
            panic!("cannot create the group {name:?}: {}", refusal.remark);
        }
    }

    /// The messages that consumers can read from a topic here, by queue and offset.
    pub fn messages(&self, topic: &str) -> Vec<StoredMessage> {
        self.broker.lock().messages(topic)
    }

    /// The offset that a group has committed for a queue, if any.
    pub fn committed_offset(&self, group: &str, topic: &str, queue_id: u32) -> Option<u64> {
        self.broker.lock().offsets.get(group, topic, queue_id.try_into().ok()?)?.try_into().ok()
    }

    /// The client id of each connection that has joined a consumer group on the master.
    pub fn members(&self, group: &str) -> Vec<String> {
        self.broker.lock().members.master().client_ids(group)
    }

    /// Ends every queue lock, without telling its holder.
    pub fn expire_locks(&self) {
        self.broker.lock().locks.clear();
    }

    /// Drops every message in the application's topics, consumed or not, as retention would. Offsets
    /// go on from where they were. Delayed and half messages, retries and dead letters stay.
    pub fn expire_messages(&self) {
        self.broker.lock().expire_messages();
    }

    /// Listens and registers at another port, and refuses new connections to the old one. Open
    /// connections, members and locks stay, so a client that connects again is listed twice.
    ///
    /// A stopped broker starts there. Fails if the cluster has shut down.
    pub fn move_to_new_port(&self) -> io::Result<()> {
        self.server.0.listen(0)
    }

    /// Elects a new master at another port, after stopping this one if it runs. The new one lacks the
    /// last `lost` messages of each queue of the application's topics, and committed offsets go back
    /// to the queues' new ends.
    ///
    /// With [replicas](crate::MockClusterBuilder::replicas), an earlier [`stop`](MockServer::stop)
    /// leaves the route without a master until this call. Fails on a replica's handle, or if the
    /// cluster has shut down.
    pub fn fail_over(&self, lost: usize) -> io::Result<()> {
        if self.server.0.is_replica() {
            let problem = format!("{} cannot fail over: call this on its master", self.name());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        self.stop();
        self.broker.lock().lose_latest(lost);
        self.move_to_new_port()
    }
}

/// One name server. It also has the methods of [`MockServer`].
///
/// ```
/// use liftmq_nameserver_mock::MockCluster;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cluster = MockCluster::start().await?;
/// cluster.name_servers()[0].freeze_routes();
/// cluster.broker("broker-a").stop(); // clients are still sent to it
/// cluster.heal()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MockNameServer {
    pub(crate) server: MockServer,
    pub(crate) routes: Arc<NameServer>,
}

impl MockNameServer {
    /// Goes on giving the routes of this moment, however stale they become.
    pub fn freeze_routes(&self) {
        self.routes.freeze();
    }

    /// Knows no topic and no broker, like a name server that has just started.
    pub fn forget_routes(&self) {
        self.routes.forget();
    }

    /// Lists a route's brokers in another order each time.
    pub fn shuffle_routes(&self) {
        self.routes.shuffle();
    }

    /// Gives true routes again.
    pub fn refresh_routes(&self) {
        self.routes.refresh();
    }
}

impl fmt::Debug for MockServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name(), self.address())
    }
}

macro_rules! extends_server {
    ($($handle:ty),*) => {$(
        impl Deref for $handle {
            type Target = MockServer;

            fn deref(&self) -> &MockServer {
                &self.server
            }
        }

        impl fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.server.fmt(f)
            }
        }
    )*};
}
extends_server!(MockBroker, MockNameServer);
#[cfg(feature = "grpc")]
extends_server!(crate::MockProxy);
