//! Runs the real client against `MockCluster` on one thread, with tokio's clock paused and the network
//! in memory. A seed fixes everything, so that a run replays exactly.
//!
//! A run starts the clients, plays rounds of `faults` under `load`, and checks `liveness` with
//! some servers left dead. It then heals those too, checks `safety`, and checks the `floor`.

mod faults;
mod floor;
mod journal;
mod liveness;
mod load;
mod member;
mod nemesis;
pub mod network;
mod plan;
mod safety;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

pub use floor::Heap;
use journal::{Journal, OLD};
use liftmq::{Client, Message, StartFrom};
use liftmq_nameserver_mock::MockCluster;
use load::Load;
use nemesis::Nemesis;
use network::{Host, Network};
use parking_lot::Mutex;
pub use plan::Plan;
use plan::SECOND;
use tokio::time::{Instant, sleep};

const PLAIN: &str = "plain";
const ORDERED: &str = "ordered";
const TOPICS: [&str; 2] = [PLAIN, ORDERED];
/// No run takes this long, unless something in it waits for ever.
const LONGEST_RUN: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Prints every fault, event, send and delivery, with its time.
    pub is_traced: bool,
    /// Memory is checked only with this, which needs a process with no other work.
    pub heap: Option<Heap>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The broken promises.
    pub problems: Vec<String>,
    pub simulated: Duration,
    pub sends: u64,
    /// Of every send and delivery, with its time.
    pub digest: u64,
}

/// What the parts of one run share.
struct World {
    plan: Plan,
    cluster: MockCluster,
    network: Arc<Network>,
    journal: Arc<Mutex<Journal>>,
    /// Slows every handler call down to this, for a time.
    handler_time: Mutex<Duration>,
    /// Where a member that starts now reads a queue on which its group has no offset.
    start_from: Mutex<StartFrom>,
}

impl World {
    fn create_topics(&self) {
        let (cluster, queues) = (&self.cluster, self.plan.queues_per_broker);
        if !self.plan.is_grpc() {
            return TOPICS.iter().for_each(|topic| cluster.create_topic(topic, queues));
        }
        cluster.create_topic_of(self.plan.plain_type, PLAIN, queues);
        cluster.create_topic_of("FIFO", ORDERED, queues);
        cluster.create_fifo_group(ORDERED);
    }

    fn client(&self, host: Host) -> Client {
        let address =
            if self.plan.is_grpc() { self.cluster.grpc_address() } else { self.cluster.name_server() };
        let mut builder = Client::builder().name_server(address).client_name("host").resolver(Arc::new(host));
        if let Some(settings) = self.plan.settings {
            builder = builder
                .request_timeout(settings.request_timeout)
                .heartbeat_interval(settings.heartbeat_interval)
                .route_refresh_interval(settings.route_refresh_interval)
                .rebalance_interval(settings.rebalance_interval);
        }
        builder.build().expect("the settings are valid")
    }
}

/// Runs one seed on a new thread, as the client keeps some state for each.
pub fn run(seed: u64, options: Options) -> Report {
    let before = options.heap.map(|heap| heap());
    let thread = std::thread::Builder::new().name(format!("seed {seed}")).spawn(move || {
        liftmq_remoting::simulation::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let run = async { tokio::time::timeout(LONGEST_RUN, simulate(seed, options)).await };
        runtime.expect("a runtime starts").block_on(run).map_err(|_| "the run never ended")
    });
    let ended = thread.expect("a thread starts").join().unwrap_or(Err("it panicked"));
    let mut report = ended.unwrap_or_else(|why| Report { problems: vec![why.into()], ..Report::default() });
    let leaked = options.heap.zip(before).map_or(0, |(heap, before)| heap().saturating_sub(before));
    if leaked > 16 * 1024 && report.problems.is_empty() {
        report.problems.push(format!("{leaked} bytes have outlived the runtime"));
    }
    report
}

async fn simulate(seed: u64, options: Options) -> Report {
    let (plan, began) = (Plan::new(seed), Instant::now());
    let cluster = MockCluster::builder().in_memory(true).name_servers(2).brokers(plan.brokers);
    let cluster =
        cluster.proxies(plan.proxies).replicas(plan.has_replicas).auto_create_topics(false).start().await;
    let world = Arc::new(World {
        cluster: cluster.expect("the cluster starts"),
        network: Network::attach(plan.round_trip, plan.bytes_per_second),
        journal: Arc::new(Mutex::new(Journal::new(plan.settings().timeout, options.is_traced))),
        handler_time: Mutex::default(),
        start_from: Mutex::new(if plan.start_fault.is_some() { StartFrom::Last } else { StartFrom::First }),
        plan,
    });
    world.create_topics();
    world.journal.lock().history.is_grpc = world.plan.is_grpc();
    let producer = load::start_producer(&world).await;
    let mut nemesis = Nemesis::new(world.clone(), Load::new(world.clone(), producer.clone(), seed));
    start_members(&world, &mut nemesis).await;

    let faults = async {
        nemesis.load.offer(world.plan.rate, SECOND + 4 * world.plan.round_trip).await;
        for round in &world.plan.rounds {
            nemesis.play(round).await;
        }
        liveness::check(&world, &mut nemesis).await;
    };
    tokio::select! {
        biased;
        () = faults => {}
        () = safety::watch_health(&world, &producer) => {}
    }
    drop(producer);
    nemesis.heal(&[]);
    safety::drain_and_check(&world, &nemesis.aftermath).await;
    floor::check_idle(&world, &nemesis).await;
    floor::check_shutdown(&world, nemesis, options.heap).await;

    let (mut journal, mut hasher) = (world.journal.lock(), DefaultHasher::new());
    journal
        .history
        .sends
        .iter()
        .for_each(|sent| (sent.number, sent.outcome as u8, sent.ended).hash(&mut hasher));
    journal.history.deliveries.iter().for_each(|got| (got.number, got.queue, got.at).hash(&mut hasher));
    let problems = std::mem::take(&mut journal.problems);
    Report { problems, simulated: began.elapsed(), sends: journal.issued, digest: hasher.finish() }
}

/// Returns once every member has started. A new group that starts at the end gets nothing older.
async fn start_members(world: &Arc<World>, nemesis: &mut Nemesis) {
    if let Some(round) = &world.plan.start_fault {
        let producer = &nemesis.load.producer;
        for topic in TOPICS {
            let queues = producer.queues(topic).await.expect("the topic has a route");
            let stored = producer
                .send_batch(queues.into_iter().map(|queue| Message::new(topic, OLD).queue(queue)))
                .await;
            stored.into_iter().for_each(|stored| drop(stored.expect("a sound cluster stores it")));
        }
        sleep(SECOND).await;
        for fault in &round.faults {
            nemesis.strike(fault).await;
        }
        for index in 0..world.plan.members {
            nemesis.start_member(index);
            sleep(round.hold / world.plan.members as u32).await;
        }
    }
    nemesis.heal(world.plan.start_fault.as_ref().map_or(&[], |round| &round.faults));
    while !nemesis.members.iter().flatten().all(|member| member.has_started()) {
        sleep(SECOND / 10).await;
    }
    if world.plan.start_fault.is_some() {
        sleep(3 * SECOND).await;
        let mut journal = world.journal.lock();
        if let old @ 1.. = journal.old_deliveries {
            journal.problem(format!("a group that starts at the end was given {old} older messages"));
        }
    }
}
