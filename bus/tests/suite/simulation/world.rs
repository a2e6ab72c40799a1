//! The cluster, the network and the nodes, and the faults that befall them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use liftmq::Client;
use liftmq_bus::Bus;
use liftmq_nameserver_mock::{MockCluster, MockServer};
use liftmq_tests::simulation::network::{Host, Network, Path};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::load::{self, Journal};
use super::plan::{Fault, LONGEST_DELAY, NAME_SERVERS, Plan, Round, SECOND, Server};

/// One run of a node. It has no bus until it has started and taken up its work.
pub struct Run {
    pub host: Host,
    pub bus: Option<Bus>,
}

pub struct World {
    pub plan: Plan,
    pub network: Arc<Network>,
    pub journal: Mutex<Journal>,
    pub began: Instant,
    cluster: MockCluster,
    nodes: Mutex<Vec<Option<Run>>>,
    hosts: AtomicU8,
    /// When the last fault so far ends, or the last node has joined.
    pub calm_since: Mutex<Instant>,
}

impl World {
    pub async fn start(plan: Plan) -> Arc<Self> {
        let cluster = MockCluster::builder().in_memory(true).name_servers(NAME_SERVERS).brokers(plan.brokers);
        let world = Arc::new(Self {
            cluster: cluster.auto_create_topics(false).start().await.unwrap(),
            network: Network::attach(plan.round_trip, 10_000_000),
            journal: Mutex::default(),
            began: Instant::now(),
            nodes: Mutex::new((0..plan.nodes).map(|_| None).collect()),
            hosts: AtomicU8::new(1),
            calm_since: Mutex::new(Instant::now()),
            plan,
        });
        world.trace(format_args!("{:#?}", world.plan));
        (0..world.plan.nodes).for_each(|index| world.start_node(index));
        world.await_starts().await;
        world
    }

    pub fn trace(&self, what: impl Display) {
        if std::env::var_os("LIFTMQ_BUS_TRACE").is_some() {
            println!("{:8.3} {what}", self.began.elapsed().as_secs_f64());
        }
    }

    pub fn problem(&self, what: String) {
        self.trace(format_args!("PROBLEM {what}"));
        self.journal.lock().problems.push(what);
    }

    pub fn running(&self) -> Vec<Bus> {
        self.nodes.lock().iter().flatten().filter_map(|run| run.bus.clone()).collect()
    }

    pub async fn await_starts(&self) {
        while self.nodes.lock().iter().flatten().any(|run| run.bus.is_none()) {
            sleep(SECOND / 10).await;
        }
    }

    fn disturb_until(&self, end: Instant) {
        let mut calm_since = self.calm_since.lock();
        *calm_since = end.max(*calm_since);
    }

    /// It tries again after a failure, as a supervisor would.
    fn start_node(self: &Arc<Self>, index: usize) {
        let (world, host) = (self.clone(), Host(self.hosts.fetch_add(1, Ordering::Relaxed)));
        self.nodes.lock()[index] = Some(Run { host, bus: None });
        tokio::spawn(async move {
            let is_wanted = || world.nodes.lock()[index].as_ref().is_some_and(|run| run.host == host);
            while is_wanted() {
                match world.join(index, host).await {
                    Ok(bus) if is_wanted() => {
                        world.disturb_until(Instant::now());
                        return world.nodes.lock()[index] = Some(Run { host, bus: Some(bus) });
                    }
                    Ok(_) => world.disturb_until(Instant::now()),
                    Err(error) => world.trace(format_args!("node-{index} cannot start: {error}")),
                }
                sleep(SECOND).await;
            }
        });
    }

    async fn join(self: &Arc<Self>, index: usize, host: Host) -> Result<Bus, liftmq_bus::Error> {
        let client = Client::builder().name_server(self.cluster.name_server()).client_name("host");
        let (client, world) = (client.resolver(Arc::new(host)).build().unwrap(), Arc::downgrade(self));
        let builder =
            Bus::builder("vms").client(&client).node(format!("node-{index}")).lease(self.plan.lease);
        let trace = move |event| {
            world.upgrade().iter().for_each(|world| world.trace(format_args!("node-{index}: {event}")))
        };
        let bus = builder.queues(2).on_event(trace).start().await?;
        load::take_up_work(self, &bus, host).await.map(|()| bus)
    }

    /// Dropping its bus shuts it down.
    fn end_node(&self, index: usize, is_killed: bool) {
        let Some(Run { host, bus }) = self.nodes.lock()[index].take() else { return };
        match bus {
            Some(bus) if !is_killed => drop(tokio::spawn(async move { bus.shutdown().await })),
            _ => self.network.kill(host),
        }
    }

    fn server(&self, server: Server) -> MockServer {
        match server {
            Server::Broker(index) => MockServer::clone(&self.cluster.brokers()[index]),
            Server::NameServer(index) => MockServer::clone(&self.cluster.name_servers()[index]),
        }
    }

    fn path(&self, node: Option<usize>, server: Option<Server>) -> Path {
        let host = node.map(|index| self.nodes.lock()[index].as_ref().map_or(Host(0), |run| run.host));
        Path { host, port: server.map(|server| self.server(server).address().port()) }
    }

    pub async fn play(self: &Arc<Self>, round: &Round) {
        let end = Instant::now() + round.hold;
        self.disturb_until(end);
        for fault in &round.faults {
            self.trace(format_args!("FAULT {fault:?}"));
            match *fault {
                Fault::Kill(server) => self.server(server).stop(),
                Fault::Freeze(server) => self.server(server).silence(),
                Fault::Disconnect(server) => self.server(server).disconnect_clients(),
                Fault::Partition(node, server) => self.network.partition(self.path(node, server)),
                Fault::HalfOpen(node, server) => self.network.sever(self.path(node, Some(server))),
                Fault::Requests(server, ref fault) => {
                    self.server(server).inject(fault.clone());
                    self.disturb_until(end + LONGEST_DELAY);
                }
                Fault::KillNode(index) => self.end_node(index, true),
                Fault::StopNode(index) => self.end_node(index, false),
                Fault::Restart(index) => {
                    self.end_node(index, true);
                    self.start_node(index);
                }
            }
        }
        sleep(round.hold).await;
        self.trace("HEALED");
        self.cluster.heal().unwrap();
        self.network.heal();
    }
}
