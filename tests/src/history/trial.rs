//! One run: start a cluster and nodes, go through a schedule, heal, drain, and read the brokers.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::names;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::nemesis::Nemesis;
use super::node::Launcher;
use super::schedule::{self, BROKERS, CONSUMERS, NAME_SERVERS, PROXIES, Round};
use super::workload::{self, Style, Workload};
use super::{History, Outage, Program, Violation, now};
use crate::{BROKER_A, Cluster, OwnCluster, PATIENCE, Replication, Setup, eventually};

pub struct Trial {
    pub program: Program,
    pub rounds: Vec<Round>,
    /// The addresses and topics are filled in.
    pub workload: Workload,
    pub queues_per_broker: i32,
    pub has_replicas: bool,
    /// Apache only: one broker that elects its master, in place of two that have none to elect.
    pub replication: Option<Replication>,
    /// The nodes speak gRPC, to two proxies.
    pub is_grpc: bool,
    pub least_sends: usize,
    /// Added to every connection of the nodes.
    pub round_trip: Duration,
    /// How long each wait after the last fault may take.
    pub patience: Duration,
}

impl Trial {
    /// A few seconds on the mock. The seed fixes the faults and the settings, though not the timing.
    pub fn on_mock(program: Program, seed: u64) -> Self {
        let workload = Workload {
            rate: 160,
            keys: 4,
            transaction_every: 10,
            flaky_every: 13,
            send_timeout_ms: 600,
            lock_lease_ms: 900,
            is_hurried: true,
            forbids_duplicates: seed % 7 == 6,
            style: [Style::Push, Style::Pull, Style::Push, Style::Pop][seed as usize % 4],
            ..Workload::default()
        };
        let (rounds, has_replicas) = (schedule::for_mock(seed), seed % 3 == 2);
        Self {
            program,
            rounds,
            workload,
            queues_per_broker: 2,
            has_replicas,
            replication: None,
            is_grpc: false,
            least_sends: 0,
            round_trip: Duration::ZERO,
            patience: PATIENCE,
        }
    }

    /// Ten short faults on Apache RocketMQ.
    pub fn short(program: Program, seed: u64) -> Self {
        let workload = Workload {
            rate: 300,
            keys: 64,
            transaction_every: 100,
            flaky_every: 97,
            send_timeout_ms: 3000,
            lock_lease_ms: 6000,
            ..Workload::default()
        };
        let rounds = schedule::for_apache(seed, 1, Duration::from_millis(1200));
        Self {
            program,
            rounds,
            workload,
            queues_per_broker: 4,
            has_replicas: false,
            replication: None,
            is_grpc: false,
            least_sends: 0,
            round_trip: Duration::ZERO,
            patience: 2 * PATIENCE,
        }
    }

    /// A multiple of ten faults on Apache RocketMQ, some longer than a send may take.
    pub fn long(program: Program, seed: u64, faults: usize, least_sends: usize, rate: u64) -> Self {
        let short = Self::short(program, seed);
        let rounds = schedule::for_apache(seed, faults.div_ceil(10), Duration::from_secs(4));
        Self { rounds, workload: Workload { rate, ..short.workload }, least_sends, ..short }
    }

    /// The same load over gRPC, with faults of proxies, brokers and consumers that last up to `longest`.
    pub fn over_grpc(self, seed: u64, longest: Duration) -> Self {
        let workload = Workload { style: Style::Pop, ..self.workload };
        Self { is_grpc: true, rounds: schedule::for_proxies(seed, longest), workload, ..self }
    }

    /// A killed master, a paused one and a lost quorum, `times` over.
    pub fn elections(program: Program, replication: Replication, times: usize) -> Self {
        let short = Self::short(program, 0);
        let workload = Workload { rate: 100, keys: 16, ..short.workload };
        Self { rounds: schedule::for_elections(times), workload, replication: Some(replication), ..short }
    }

    pub async fn run(self, setup: Setup) -> History {
        let mut cluster = self.start_cluster(setup).await;
        let brokers = if self.replication.is_some() { &[BROKER_A][..] } else { &BROKERS };
        let queues = self.queues_per_broker;
        let mut topics = Vec::new();
        if self.is_grpc {
            for message_type in ["NORMAL", "FIFO", "TRANSACTION"] {
                topics.push(cluster.topic_of(message_type, queues).await);
            }
        } else {
            topics.extend([cluster.topic(queues).await, cluster.topic(queues).await]);
        }
        for group in &topics[..2] {
            // A message that is received as a fault strikes spends a retry.
            cluster
                .put_group_with(group, |config| {
                    if self.is_grpc {
                        (config.consume_message_orderly, config.retry_max_times) =
                            (Some(*group == topics[1]), Some(1000));
                    }
                })
                .await;
            // Java would find it only at its next route refresh.
            cluster.put_topic(&names::retry_topic(group), brokers, 1).await;
        }
        if self.replication.is_some() {
            let retry_topics = Vec::from_iter(topics.iter().map(|group| names::retry_topic(group)));
            cluster.await_replicas(&[topics.clone(), retry_topics].concat()).await;
            cluster.await_caught_up(&topics[0]).await;
        }
        // The proxy has a port for each id, which would hide that the master's address changes.
        let is_direct = (cluster.target().is_mock() || self.replication.is_some() || self.is_grpc)
            && self.round_trip.is_zero();
        let proxy = if is_direct { None } else { Some(cluster.interpose_for_load().await) };
        proxy.iter().for_each(|proxy| proxy.add_round_trip(self.round_trip));
        let name_server = match &proxy {
            _ if self.is_grpc => PROXIES.map(|label| cluster.proxy_address(label)).join(";"),
            Some(proxy) => proxy.address(),
            None => cluster.name_server().to_owned(),
        };
        let (plain_topic, ordered_topic) = (topics[0].clone(), topics[1].clone());
        let transaction_topic = topics.get(2).unwrap_or(&plain_topic).clone();
        let workload =
            Workload { name_server, plain_topic, ordered_topic, transaction_topic, ..self.workload };
        let mut history = History::new(Duration::from_millis(workload.send_timeout_ms), workload.keys as u32);
        history.is_grpc = self.is_grpc;
        let launcher = Launcher { program: self.program, workload, history: Arc::new(Mutex::new(history)) };
        let history = &*launcher.history;

        let consumers = (0..CONSUMERS).map(|_| None).collect();
        let (replication, struck) = (self.replication, Vec::new());
        let mut nemesis =
            Nemesis { cluster: &mut cluster, proxy, launcher: &launcher, consumers, replication, struck };
        nemesis.heal(&[]).await;
        let mut producer = launcher.start("producer").await;
        let under_way = launcher.workload.rate as usize / 4;
        eventually("messages flow", async || history.lock().deliveries.len() >= under_way).await;
        for round in &self.rounds {
            let began = now();
            for fault in &round.faults {
                nemesis.strike(fault).await;
            }
            sleep(round.hold).await;
            nemesis.heal(&round.faults).await;
            history.lock().outages.push(Outage {
                faults: format!("{:?}", round.faults),
                began,
                healed: now(),
            });
            sleep(round.rest).await;
        }

        // A wait that runs out is not an error here: the checker says what is missing.
        let wait = async |patience, is_done: &dyn Fn(&History) -> bool| {
            let deadline = Instant::now() + patience;
            loop {
                let asked = Instant::now();
                if is_done(&history.lock()) || asked > deadline {
                    return;
                }
                sleep(Duration::from_millis(50) + 3 * asked.elapsed()).await;
            }
        };
        let sending = Duration::from_secs(self.least_sends as u64 / launcher.workload.rate);
        wait(sending, &|history| history.sends.len() >= self.least_sends).await;
        wait(self.patience, &|history| history.stalled().is_empty()).await;
        producer.tell("stop").await;
        eventually("the producer stops", async || history.lock().issued.is_some()).await;
        let is_pending = |found: &Violation| matches!(found, Violation::Lost(_) | Violation::NeverEnded(_));
        let is_drained = |history: &History| !history.violations().iter().any(is_pending);
        wait(self.patience, &is_drained).await;
        let on_brokers = read_brokers(nemesis.cluster, brokers, &topics, self.queues_per_broker).await;
        history.lock().on_brokers = Some(on_brokers);
        wait(self.patience, &is_drained).await;

        for node in nemesis.consumers.drain(..).flatten().chain([producer]) {
            node.stop().await;
        }
        std::mem::take(&mut *history.lock())
    }

    async fn start_cluster(&self, setup: Setup) -> OwnCluster {
        // As in the stock 30 s and 60 s, the broker's lock outlasts the client's lease.
        let lock_expiry = Duration::from_millis(self.workload.lock_lease_ms * 5 / 3);
        // An address of its own, lest another mock take the port of a server that is down.
        let [b, c, d] = rand::random::<[u8; 3]>();
        let address = Ipv4Addr::new(127, b.clamp(1, 254), c, d);
        let setup = setup.name_servers(NAME_SERVERS.len()).brokers(BROKERS.len());
        let setup = setup.proxies(if self.is_grpc { PROXIES.len() } else { 0 });
        let setup = setup.mock(|mock| {
            let mock = mock.bind(address.into()).replicas(self.has_replicas).auto_create_topics(false);
            mock.lock_expiry(lock_expiry).delay_levels([Duration::from_millis(100); 18])
        });
        let setup = setup.apache_broker([
            "flushDiskType=SYNC_FLUSH",
            "autoCreateTopicEnable=false",
            // The stock 15 checks take minutes, but seconds at the tests' interval.
            "transactionCheckMax=100000",
            "registerNameServerPeriod=10000",
            &format!("-Drocketmq.broker.rebalance.lockMaxLiveTime={}", lock_expiry.as_millis()),
        ]);
        match self.replication {
            Some(replication) => setup.start_replicated(replication).await,
            None => setup.start().await,
        }
    }
}

async fn read_brokers(
    cluster: &Cluster,
    brokers: &[&str],
    topics: &[String],
    queues_per_broker: i32,
) -> Vec<u64> {
    eventually("the brokers are registered", async || cluster.brokers().await == brokers).await;
    let mut readers = Vec::new();
    for (topic, broker) in topics.iter().flat_map(|topic| brokers.iter().map(move |broker| (topic, broker))) {
        for id in 0..queues_per_broker {
            let queue = crate::queue(topic, broker, id);
            readers.push(async move {
                let records = cluster.read_queue(&queue).await;
                records.iter().map(|record| workload::number_of(&record.payload())).collect::<Vec<_>>()
            });
        }
    }
    futures_util::future::join_all(readers).await.concat()
}
