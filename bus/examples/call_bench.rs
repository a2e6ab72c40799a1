//! Calls on the bus beside the client's bare request-reply, and beside a backlog of jobs.
//!
//! It uses the cluster in `NAMESRV_ADDR`, or else an embedded one. `docs/bus.md` has the command.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq::{Admin, BoxError, Client, DefaultProducer, PushConsumer, Received};
use liftmq_bus::{Bus, Message, Request, Service};
use liftmq_nameserver_mock::MockCluster;
use serde::{Deserialize, Serialize};

const ROUND: Duration = Duration::from_secs(2);
const ROUNDS: usize = 5;
const WARM_UP_ROUNDS: usize = 5;
const BACKLOG: u64 = 100_000;
/// With the default 20 calls at once, a worker does 200 jobs a second.
const JOB_TIME: Duration = Duration::from_millis(100);
/// What the worker takes off the backlog during the measurement, and some more.
const SPARE_JOBS: u64 = 4000;
const TIMEOUT: Duration = Duration::from_secs(30);
const HANDLERS: usize = 256;

#[derive(Serialize, Deserialize)]
struct Echo(String);

impl Message for Echo {
    const NAME: &str = "Echo";
}

impl Request for Echo {
    type Reply = String;
}

fn body() -> String {
    "x".repeat(128)
}

#[derive(Clone)]
enum Caller {
    Bare(DefaultProducer, String),
    Bus(Bus),
}

impl Caller {
    /// Each caller calls again as soon as it has a reply. Returns the latencies, sorted.
    async fn round(&self, callers: usize) -> Result<Vec<Duration>, BoxError> {
        let end = Instant::now() + ROUND;
        let tasks: Vec<_> = (0..callers).map(|_| tokio::spawn(self.clone().call_until(end))).collect();
        let mut latencies = Vec::new();
        for task in tasks {
            latencies.extend(task.await??);
        }
        latencies.sort();
        Ok(latencies)
    }

    async fn call_until(self, end: Instant) -> Result<Vec<Duration>, BoxError> {
        let mut latencies = Vec::new();
        while Instant::now() < end {
            let began = Instant::now();
            let echoed = match &self {
                Self::Bare(producer, topic) => {
                    producer.request(liftmq::Message::new(topic, body()), TIMEOUT).await?.body().len()
                }
                Self::Bus(bus) => bus.call("echo", &Echo(body())).await?.len(),
            };
            latencies.push(began.elapsed());
            assert_eq!(echoed, 128);
        }
        Ok(latencies)
    }

    /// The median over the rounds of one caller's median and 99th percentile, in microseconds.
    async fn latency(&self) -> Result<[f64; 2], BoxError> {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push(self.round(1).await?);
        }
        let percentile = |percent: usize| {
            rounds.iter().map(move |round| round[round.len() * percent / 100].as_secs_f64() * 1e6)
        };
        Ok([50, 99].map(|percent| median(percentile(percent).collect())))
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (name_server, _embedded) = match std::env::var("NAMESRV_ADDR") {
        Ok(addresses) => (addresses, None),
        Err(_) => {
            MockCluster::builder().brokers(1).start().await.map(|mock| (mock.name_server(), Some(mock)))?
        }
    };
    // Each side has connections of its own, as it would in a process of its own.
    let client = || Client::builder().name_server(&name_server).request_timeout(TIMEOUT).build();
    let name = format!("bench-{}", std::process::id());
    let admin = Admin::builder().client(&client()?).build()?;
    admin.start().await?;

    admin.create_topic(&name, 1).await?;
    let serving = client()?;
    let replier = DefaultProducer::builder("bench-replies").client(&serving).timeout(TIMEOUT).build()?;
    let requester = DefaultProducer::builder("bench-requests").client(&client()?).timeout(TIMEOUT).build()?;
    tokio::try_join!(replier.start(), requester.start())?;
    let echo = move |request: Received| {
        let replier = replier.clone();
        async move { Ok(replier.send(liftmq::Message::reply_to(&request, request.body_bytes())).await.map(drop)?) }
    };
    let server = PushConsumer::builder(&name).client(&serving).subscribe(&name, "*");
    let server = server.concurrency(HANDLERS).handler(echo).build()?;
    server.start().await?;

    let host = Bus::builder("host").client(&client()?).name(&name).start().await?;
    let api = Bus::builder("api").client(&client()?).name(&name).start().await?;
    host.register(Service::new("echo").concurrency(HANDLERS).on(|Echo(text), _| async { Ok(text) })).await?;
    let (bare, bus) = (Caller::Bare(requester, name), Caller::Bus(api.clone()));

    for _ in 0..WARM_UP_ROUNDS {
        bare.round(64).await?;
        bus.round(64).await?;
    }
    println!("| Callers | Bare calls/s | Bus calls/s | Ratio |\n|---|---|---|---|");
    for callers in [64, 1] {
        let (mut of_bare, mut of_bus) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            of_bare.push(bare.round(callers).await?.len() as f64 / ROUND.as_secs_f64());
            of_bus.push(bus.round(callers).await?.len() as f64 / ROUND.as_secs_f64());
        }
        let (of_bare, of_bus) = (median(of_bare), median(of_bus));
        println!("| {callers} | {of_bare:.0} | {of_bus:.0} | {:.2} |", of_bus / of_bare);
    }

    let is_slow = Arc::new(AtomicBool::new(true));
    let pace = is_slow.clone();
    let work = move |_: Echo, _| {
        let is_slow = pace.load(Ordering::Relaxed);
        async move {
            if is_slow {
                tokio::time::sleep(JOB_TIME).await;
            }
            Ok(())
        }
    };
    let worker = host.consume(work).await?;
    let backlog = async || -> Result<u64, BoxError> {
        Ok(admin.lag(worker.group(), None).await?.complete()?.iter().map(|queue| queue.lag()).sum())
    };
    let (before, job) = (bus.latency().await?, Echo(body()));
    stream::iter(0..BACKLOG + SPARE_JOBS)
        .map(|_| api.produce(&job))
        .buffer_unordered(1024)
        .try_collect::<()>()
        .await?;
    let (during, left) = (bus.latency().await?, backlog().await?);
    assert!(left >= BACKLOG, "only {left} jobs were waiting");
    is_slow.store(false, Ordering::Relaxed);
    while backlog().await? > 0 {
        tokio::time::sleep(JOB_TIME).await;
    }
    let after = bus.latency().await?;

    println!(
        "\n| One caller, µs | No jobs, before | {left} or more waiting | No jobs, after | Ratio to the lower |"
    );
    println!("|---|---|---|---|---|");
    for (index, what) in ["Median", "99th percentile"].into_iter().enumerate() {
        let [before, during, after] = [before, during, after].map(|figures| figures[index]);
        println!("| {what} | {before:.0} | {during:.0} | {after:.0} | {:.2} |", during / before.min(after));
    }
    tokio::try_join!(api.shutdown(), host.shutdown())?;
    Ok(server.shutdown().await?)
}
