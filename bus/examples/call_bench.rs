//! Calls on the bus beside the client's bare request-reply, beside a saturated service, and beside a
//! backlog of jobs. With the argument `calls`, `saturated` or `backlog`, it runs only that part.
//!
//! It uses the cluster in `NAMESRV_ADDR`, or else an embedded one. `docs/bus.md` has the command.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq::{Admin, BoxError, Client, DefaultProducer, PushConsumer, Received};
use liftmq_bus::{Bus, ErrorKind, Message, Request, Service};
use liftmq_nameserver_mock::MockCluster;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

const ROUND: Duration = Duration::from_secs(1);
const ROUNDS: usize = 11;
const WARM_UP_ROUNDS: usize = 10;
/// The calls to a hung service, and the size of each. They are well beyond its handlers and its backlog.
const FLOOD: (usize, usize) = (600, 100_000);
const BACKLOG: u64 = 100_000;
/// With the default 20 calls at once, a worker does 200 jobs a second.
const JOB_TIME: Duration = Duration::from_millis(100);
/// What the worker takes off the backlog during the measurement, and some more.
const SPARE_JOBS: u64 = 5000;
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

    /// One caller's median and 99th percentile in one round, in microseconds.
    async fn latency(&self) -> Result<[f64; 2], BoxError> {
        let round = self.round(1).await?;
        Ok([50, 99].map(|percent| round[round.len() * percent / 100].as_secs_f64() * 1e6))
    }
}

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}

/// Takes each round's figure with that of the round beside it, which it is compared to.
fn print_row(what: &str, rounds: &[(f64, f64)]) {
    let [figure, base] = [spread(rounds.iter().map(|it| it.0))[1], spread(rounds.iter().map(|it| it.1))[1]];
    let [lowest, ratio, highest] = spread(rounds.iter().map(|(figure, base)| figure / base));
    println!("| {what} | {figure:.0} / {base:.0} | {ratio:.2} | {lowest:.2} to {highest:.2} |");
}

fn print_latencies(what: &str, rounds: &[([f64; 2], [f64; 2])]) {
    for (index, figure) in ["Median latency", "99th percentile"].into_iter().enumerate() {
        let rounds = Vec::from_iter(rounds.iter().map(|(during, without)| (during[index], without[index])));
        print_row(&format!("{figure} in µs: {what}"), &rounds);
    }
}

async fn calls(bare: &Caller, bus: &Caller) -> Result<(), BoxError> {
    for callers in [64, 1] {
        let rate = async |caller: &Caller| {
            caller.round(callers).await.map(|it| it.len() as f64 / ROUND.as_secs_f64())
        };
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push((rate(bus).await?, rate(bare).await?));
        }
        print_row(&format!("Calls a second, {callers} at a time: bus / bare"), &rounds);
    }
    Ok(())
}

/// The callers of the hung service call again whenever they are told that it is busy.
async fn beside_a_saturated_service(api: &Bus, host: &Bus) -> Result<(), BoxError> {
    let (is_hung, echo) = (watch::Sender::new(false), Caller::Bus(api.clone()));
    let gate = is_hung.subscribe();
    let hung = Service::new("hung").on(move |_: Echo, _| {
        let mut gate = gate.clone();
        async move { Ok(gate.wait_for(|is_hung| !is_hung).await.map(|_| String::new())?) }
    });
    host.register(hung).await?;
    let (request, mut rounds) = (Arc::new(Echo("x".repeat(FLOOD.1))), Vec::new());
    for _ in 0..ROUNDS {
        let without = echo.latency().await?;
        is_hung.send_replace(true);
        let refused = Arc::new(Semaphore::new(0));
        let keep_calling = |_| {
            let (api, request, refused) = (api.clone(), request.clone(), refused.clone());
            tokio::spawn(async move {
                loop {
                    match api.call("hung", &*request).await {
                        Err(error) if error.kind() == ErrorKind::Busy => refused.add_permits(1),
                        result => return result,
                    }
                }
            })
        };
        let callers = Vec::from_iter((0..FLOOD.0).map(keep_calling));
        refused.acquire_many(FLOOD.0 as u32).await?.forget();
        rounds.push((echo.latency().await?, without));
        is_hung.send_replace(false);
        for caller in callers {
            caller.await??;
        }
    }
    print_latencies("another service saturated / not", &rounds);
    Ok(())
}

async fn beside_a_backlog(api: &Bus, host: &Bus, admin: &Admin) -> Result<(), BoxError> {
    let (is_slow, echo, job) = (Arc::new(AtomicBool::new(true)), Caller::Bus(api.clone()), Echo(body()));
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
    let latencies = || stream::iter(0..ROUNDS).then(|_| echo.latency()).try_collect::<Vec<_>>();
    let before = latencies().await?;
    let jobs = stream::iter(0..BACKLOG + SPARE_JOBS).map(|_| api.produce(&job));
    jobs.buffer_unordered(1024).try_collect::<()>().await?;
    let (during, left) = (latencies().await?, backlog().await?);
    assert!(left >= BACKLOG, "only {left} jobs were waiting");
    is_slow.store(false, Ordering::Relaxed);
    print_latencies("over 100,000 jobs waiting / none", &Vec::from_iter(during.into_iter().zip(before)));
    Ok(worker.stop().await?)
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
    println!("| | Medians | Median of the rounds' ratios | Their range |\n|---|---|---|---|");
    let is_wanted = |part| std::env::args().nth(1).is_none_or(|wanted| wanted == part);
    if is_wanted("calls") {
        calls(&bare, &bus).await?;
    }
    if is_wanted("saturated") {
        beside_a_saturated_service(&api, &host).await?;
    }
    if is_wanted("backlog") {
        beside_a_backlog(&api, &host, &admin).await?;
    }
    tokio::try_join!(api.shutdown(), host.shutdown())?;
    Ok(server.shutdown().await?)
}
