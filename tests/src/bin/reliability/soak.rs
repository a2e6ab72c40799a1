//! Clients that live long, beside clients that come and go, against a cluster that keeps failing.
//!
//! The cluster is in another process, so that this one's memory, tasks and sockets are the clients'.

use std::collections::HashSet;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use liftmq::{
    DefaultProducer, Message, PopConsumer, PullConsumer, PushConsumer, Received, Reject, StartFrom,
};
use liftmq_nameserver_mock::{Fault, MockCluster};
use liftmq_tests::history::workload::{body, number_of};
use liftmq_tests::{Process, alive_tasks, eventually, eventually_eq};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{Instant, sleep, timeout};

use crate::node::started;

const TOPICS: [&str; 2] = ["plain", "ordered"];
const TICK: Duration = Duration::from_millis(50);
const SENDS_A_TICK: u64 = 20;
/// What is sampled, and by how much its floor in the last fifth of the run may pass that in the second.
/// Floors, because a leak raises them and a burst of work does not. The allocator keeps what a burst
/// took, so resident memory has more room.
const GAUGES: [(&str, usize); 4] = [("resident KiB", 4096), ("heap KiB", 128), ("tasks", 4), ("sockets", 1)];

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

/// Prints the address of a cluster, and gives it a fault every two seconds.
pub async fn serve() -> bool {
    let builder = MockCluster::builder().name_servers(2).delay_levels([Duration::from_millis(100); 18]);
    let cluster =
        builder.bind([127, 0, 0, 77].into()).lock_expiry(Duration::from_secs(5)).start().await.unwrap();
    TOPICS.iter().for_each(|topic| cluster.create_topic(topic, 2));
    println!("{}", cluster.name_server());
    let mut dice = StdRng::seed_from_u64(1);
    loop {
        sleep(Duration::from_millis(1500)).await;
        let which = dice.random_range(0..2);
        let broker = &cluster.brokers()[which];
        match dice.random_range(0..8) {
            0 => broker.stop(),
            1 => broker.restart_on_new_port().unwrap(),
            2 => broker.silence(),
            3 => broker.disconnect_clients(),
            4 => broker.inject(Fault::lose_reply().times(5)),
            5 => broker.inject(Fault::busy()),
            6 => broker.expire_locks(),
            _ => cluster.name_servers()[which].stop(),
        }
        sleep(Duration::from_millis(500)).await;
        cluster.heal().unwrap();
    }
}

#[derive(Default)]
struct Ledger {
    /// Neither failed nor handled yet.
    awaited: Mutex<HashSet<u64>>,
    visits: AtomicU64,
}

impl Ledger {
    fn handle(&self, message: &Received) -> std::future::Ready<Result<(), Reject>> {
        let number = number_of(message.body());
        if number % 97 == 3 && message.reconsume_times() == 0 {
            return std::future::ready(Err(Reject::retry()));
        }
        self.awaited.lock().remove(&number);
        std::future::ready(Ok(()))
    }
}

fn member(name_server: &str, topic: &str, ledger: &Arc<Ledger>) -> liftmq::PushConsumerBuilder {
    let ledger = ledger.clone();
    let builder = PushConsumer::builder(topic).name_server(name_server).subscribe(topic, "*");
    let builder = builder
        .start_from(StartFrom::First)
        .retry_delay(TICK)
        .handler(move |message| ledger.handle(&message));
    if topic == "ordered" { builder.orderly().lock_lease(Duration::from_secs(3)) } else { builder }
}

pub async fn run(seconds: u64) -> bool {
    let mut command = Process::command(std::env::current_exe().expect("this program has a path"));
    let mut cluster = Process::spawn(command.arg("soak-cluster").stdout(Stdio::piped()));
    let mut output = BufReader::new(cluster.child.stdout.take().expect("stdout is piped")).lines();
    let name_server: Arc<str> = output.next_line().await.unwrap().expect("the cluster starts").into();
    let [_, _, idle @ ..] = sample();

    let ledger = Arc::new(Ledger::default());
    let producer = started!(DefaultProducer::builder("steady").name_server(&name_server));
    let consumers = TOPICS.map(|topic| member(&name_server, topic, &ledger).build().unwrap());
    for consumer in &consumers {
        consumer.start().await.unwrap();
    }
    let end = Instant::now() + Duration::from_secs(seconds);
    let churning = tokio::spawn(churn(name_server, producer.clone(), ledger.clone(), end));
    let (mut samples, mut number) = (Vec::with_capacity(4 * seconds as usize), 0);
    while Instant::now() < end {
        for _ in 0..SENDS_A_TICK {
            let message = match number % 4 {
                1 => Message::new("ordered", body(number)).order_key(number as i64 % 64 / 4),
                _ => Message::new("plain", body(number)),
            };
            let (delivery, ledger) = (producer.send_async(message), ledger.clone());
            ledger.awaited.lock().insert(number);
            let delivery = delivery.await;
            tokio::spawn(async move {
                if async { delivery?.await }.await.is_err() {
                    ledger.awaited.lock().remove(&number);
                }
            });
            number += 1;
        }
        sleep(TICK).await;
        if number % (5 * SENDS_A_TICK) == 0 {
            samples.push(sample());
        }
    }
    churning.await.expect("the churn ends");
    eventually("every stored message is handled", async || ledger.awaited.lock().is_empty()).await;
    // The faults go on, so a last commit may fail.
    let _ = tokio::join!(producer.shutdown(), consumers[0].shutdown(), consumers[1].shutdown());
    eventually_eq("tasks and sockets after shutdown", &idle[..], async || sample()[2..].to_vec()).await;
    println!("{number} messages, and {} clients that came and went", ledger.visits.load(Ordering::Relaxed));
    is_flat(&samples)
}

/// Clients of each kind start, work for a moment, and shut down or are just dropped.
async fn churn(name_server: Arc<str>, steady: DefaultProducer, ledger: Arc<Ledger>, end: Instant) {
    let stay = Duration::from_millis(300);
    macro_rules! visit {
        ($turn:expr, $builder:expr, |$client:ident| $work:expr) => {{
            #[allow(unused_mut)]
            let mut $client = $builder.build().unwrap();
            if $client.start().await.is_ok() {
                let _ = tokio::join!(timeout(stay, $work), sleep(stay));
                if $turn % 3 != 0 {
                    let _ = $client.shutdown().await;
                }
            }
        }};
    }
    while Instant::now() < end {
        let turn = ledger.visits.fetch_add(1, Ordering::Relaxed);
        let (name, topic) = (format!("visitor-{turn}"), TOPICS[turn as usize % 2]);
        match turn % 5 {
            0 | 1 => visit!(turn, member(&name_server, topic, &ledger), |consumer| async {
                consumer.commit().await
            }),
            2 => visit!(turn, DefaultProducer::builder(&name).name_server(&name_server), |producer| async {
                // A producer keeps an idle topic for up to ten minutes, so the steady one's come round again.
                let again = format!("visited-{}", turn % 100);
                tokio::join!(producer.send(Message::new(&name, "x")), steady.send(Message::new(again, "y")))
            }),
            3 => visit!(
                turn,
                PullConsumer::builder(&name).name_server(&name_server).subscribe(topic, "*"),
                |consumer| async { consumer.receive().await.map(drop) }
            ),
            _ => visit!(
                turn,
                PopConsumer::builder(&name).name_server(&name_server).subscribe(topic, "*"),
                |consumer| async { consumer.receive(8, stay).await.map(drop) }
            ),
        }
    }
}

/// The [`GAUGES`]. Resident memory leaves out the program's own text.
fn sample() -> [usize; 4] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    let files =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|file| file.ok()?.path().read_link().ok());
    let sockets = files.filter(|file| file.to_string_lossy().starts_with("socket:")).count();
    let heap = ALLOCATOR.stats();
    let heap = heap.bytes_allocated.saturating_sub(heap.bytes_deallocated) / 1024;
    [memory.unwrap().trim().parse().unwrap(), heap, alive_tasks(), sockets]
}

fn is_flat(samples: &[[usize; 4]]) -> bool {
    let mut is_flat = true;
    for (column, (name, growth_allowed)) in GAUGES.into_iter().enumerate() {
        let fifths = samples.chunks_exact(samples.len() / 5).take(5);
        let values = fifths.map(|fifth| fifth.iter().map(|sample| sample[column]));
        let (floors, peaks): (Vec<_>, Vec<_>) =
            values.filter_map(|fifth| fifth.clone().min().zip(fifth.max())).unzip();
        println!("{name} in each fifth of the run: at least {floors:?}, at most {peaks:?}");
        is_flat &= floors[4] <= floors[1] + growth_allowed;
    }
    is_flat
}
