//! What producers and consumers with equal settings share: connections, routes and heartbeats.

#[cfg(feature = "address-server")]
mod address_server;
mod heartbeat;
mod incoming;
mod lifecycle;
mod member;
mod merge;
mod name_servers;
mod registry;
mod replies;
mod routes;
#[cfg(feature = "grpc")]
mod sessions;
mod trace_sender;
mod unregister;

use std::sync::{Arc, Weak};

use heartbeat::Heartbeats;
use incoming::Incoming;
pub(crate) use lifecycle::Lifecycle;
use liftmq_remoting::protocol::command::ConsumerData;
use liftmq_remoting::protocol::names::RETRY_PREFIX;
use liftmq_remoting::protocol::{MAX_FRAME_SIZE, Record};
use liftmq_remoting::simulation;
use member::Members;
pub(crate) use member::{Member, Role};
use name_servers::NameServers;
pub(crate) use registry::Registration;
use replies::Replies;
pub(crate) use routes::Routes;
use tokio::runtime::Handle;
use trace_sender::TraceSender;
pub(crate) use unregister::unregister;

use crate::model::{Broker, Brokers, GroupPolicy, Health, Queue, Received, Result, State};
use crate::observe::Tracer;
use crate::settings::Settings;
use crate::support::Tasks;
#[cfg(feature = "grpc")]
use crate::wire::grpc::Grpc;
use crate::wire::remoting::Remoting;
use crate::wire::{Dialler, Wire};

pub(crate) struct Instance {
    pub settings: Settings,
    pub client_id: String,
    /// Runs every task, whichever runtime a handle is called from.
    pub tasks: Tasks,
    pub wire: Wire,
    /// For what only remoting can do. Over gRPC, it fails every request.
    pub remoting: Arc<Remoting>,
    pub brokers: Arc<Brokers>,
    pub name_servers: Arc<NameServers>,
    pub routes: Arc<Routes>,
    pub heartbeats: Arc<Heartbeats>,
    pub replies: Replies,
    members: Arc<Members>,
    trace_sender: Option<Arc<TraceSender>>,
    /// Over gRPC, these run in place of the heartbeats.
    #[cfg(feature = "grpc")]
    sessions: Option<Arc<sessions::Sessions>>,
}

impl Instance {
    fn launch(settings: &Settings, runtime: Handle, tracer: Option<Arc<Tracer>>) -> Result<Arc<Self>> {
        let (dial, tasks, client_id) =
            (Arc::new(Dialler::new(settings)?), Tasks::new(runtime), client_id(&settings.client_name));
        let (brokers, members) = (Arc::new(Brokers::new(settings.is_grpc())), Arc::<Members>::default());
        let instance = Arc::new_cyclic(|instance: &Weak<Self>| {
            let incoming = Arc::new(Incoming::new(instance.clone()));
            let remoting = Arc::new(Remoting::new(settings, dial.clone(), incoming, &tasks));
            let wire = Wire::Remoting(remoting.clone());
            #[cfg(feature = "grpc")]
            let grpc = settings.is_grpc().then(|| Arc::new(Grpc::new(settings, &client_id, dial, &tasks)));
            #[cfg(feature = "grpc")]
            let wire = grpc.clone().map_or(wire, Wire::Grpc);
            let name_servers = Arc::new(NameServers::new(settings, &remoting, &brokers));
            let routes = Arc::new(Routes::new(settings, wire.clone(), &name_servers, &brokers, &members));
            let heartbeats =
                Arc::new(Heartbeats::new(settings, &client_id, &remoting, &routes, &brokers, &members));
            let trace_sender = tracer.map(|tracer| {
                let (wire, routes, members) = (wire.clone(), routes.clone(), members.clone());
                let (namespace, turn) = (settings.namespace.clone(), Default::default());
                Arc::new(TraceSender { tracer, namespace, wire, routes, members, turn })
            });
            Self {
                #[cfg(feature = "grpc")]
                sessions: grpc
                    .map(|grpc| Arc::new(sessions::Sessions::new(grpc, settings, &routes, &members))),
                settings: settings.clone(),
                client_id,
                tasks,
                wire,
                remoting,
                brokers,
                name_servers,
                routes,
                heartbeats,
                replies: Replies::default(),
                members,
                trace_sender,
            }
        });
        let Self { tasks, members, .. } = &*instance;
        #[cfg(feature = "grpc")]
        if let Some(sessions) = instance.sessions.clone() {
            tasks.spawn(sessions.run());
        }
        if !settings.is_grpc() {
            tasks.spawn(instance.heartbeats.clone().run());
        }
        tasks.spawn(instance.routes.clone().run());
        if let Some(sender) = instance.trace_sender.clone() {
            tasks.spawn(sender.run());
        }
        // The guard is also dropped when the runtime ends. That stops the instance, so that no later
        // service joins one whose tasks are gone.
        let (stop_when_dropped, members) = (tasks.stop.clone().drop_guard(), members.clone());
        let interval = settings.rebalance_interval;
        tasks.spawn(async move {
            let _guard = stop_when_dropped;
            // A broker's notice that a group has changed may be lost, so this timer backs it up.
            loop {
                tokio::time::sleep(interval).await;
                members.all().iter().for_each(|member| member.rebalance());
            }
        });
        Ok(instance)
    }

    fn halt(&self) {
        self.tasks.stop.cancel();
        self.remoting.pool.close();
        self.tasks.tracker.close();
    }

    /// Over gRPC, the settings of the group that a starting consumer is in.
    #[cfg_attr(not(feature = "grpc"), allow(unused_variables))]
    pub async fn group_policy(&self, consumer: ConsumerData) -> Result<Option<GroupPolicy>> {
        #[cfg(feature = "grpc")]
        if let Some(sessions) = &self.sessions {
            return sessions.greet(consumer).await.map(Some);
        }
        Ok(None)
    }

    /// Returns once `brokers`, or a proxy, know the members. `group` is the caller's, if it is a consumer.
    pub async fn announce_to(&self, brokers: &[Arc<Broker>], group: Option<&str>) -> Result<()> {
        #[cfg(feature = "grpc")]
        if let Some(sessions) = &self.sessions {
            return sessions.announce().await.map(drop);
        }
        self.heartbeats.announce_to(brokers, group).await
    }

    /// A request to `broker` has had no answer. Over gRPC, the wire has suspected the proxy already.
    pub fn suspect(&self, broker: &Broker) {
        if !broker.is_behind_proxy() {
            self.heartbeats.suspect(broker);
        }
    }

    pub fn tracer(&self) -> Option<Arc<Tracer>> {
        self.trace_sender.as_ref().map(|sender| sender.tracer.clone())
    }

    pub fn health(&self, member: &dyn Member) -> Health {
        let mut health = Health::of(State::Running);
        let unreachable = member.brokers(&self.routes).into_iter().filter(|broker| broker.is_unreachable());
        health.unreachable_brokers.extend(unreachable.map(|broker| broker.name.to_string()));
        health.unreachable_brokers.sort();
        health.unreachable_brokers.dedup();
        if self.heartbeats.is_denied(member) {
            let topics = member.topics().into_iter().filter(|topic| !topic.starts_with(RETRY_PREFIX));
            health.add_failing(topics.map(|topic| self.settings.namespace.unwrap(&topic)));
        }
        health
    }

    /// A record that came in a request from the broker at `address`, which 5.x also names.
    pub fn pushed_message(&self, record: Record, address: &str, broker_name: &str) -> Result<Received> {
        let known = self.brokers.with_master(address).pop().filter(|_| broker_name.is_empty());
        let broker = known.as_ref().map_or(broker_name, |broker| &broker.name);
        let topic = self.settings.namespace.unwrap(record.topic());
        let queue = Queue::new(topic, broker, record.queue_id().max(0) as u32);
        Received::from_record(record, queue, MAX_FRAME_SIZE)
    }
}

/// In Java's `host@instance` form. The random part tells apart containers with one name and pid.
fn client_id(name: &str) -> String {
    let host = || {
        let from_environment = std::env::var("HOSTNAME").or_else(|_| std::env::var("COMPUTERNAME"));
        let mut host =
            from_environment.or_else(|_| std::fs::read_to_string("/etc/hostname")).unwrap_or_default();
        host.retain(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'));
        if host.is_empty() { "liftmq".to_owned() } else { host }
    };
    let name = if name.is_empty() { host() } else { name.to_owned() };
    format!("{name}@{}#{:016x}", simulation::process_id(), simulation::random::<u64>())
}
