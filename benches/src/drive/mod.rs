//! Load generators. Each runs as its own process, and speaks the protocol in `peers/README.md`.

mod bare;
mod bare_pop;
mod client;
mod consume;
pub mod keyed;
mod send;
#[cfg(feature = "full")]
mod telemetry;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use bare::Bare;
pub use bare_pop::BarePop;
use clap::{Parser, ValueEnum};
pub use client::Liftmq;
use cpu_time::ProcessTime;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::shape::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Work {
    Send,
    /// Makes each message, with its span if there is to be one, and drops it unsent.
    Build,
    Consume,
    /// Messages with order keys.
    ConsumeKeyed,
    /// A POP consumer with a handler.
    Pop,
    /// From send to handler.
    Latency,
    /// A consumer with nothing to read.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Async,
    Sync,
    Oneway,
    Ordered,
    /// `async`, with batching off.
    Unbatched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Order {
    None,
    Queue,
    Key,
}

#[derive(Clone, Debug, Parser)]
pub struct Load {
    pub work: Work,
    #[arg(long)]
    pub name_server: String,
    #[arg(long)]
    pub topic: String,
    /// Spreads sends over this many topics, each named after `--topic`.
    #[arg(long, default_value_t = 1)]
    pub topics: usize,
    #[arg(long, value_enum, default_value_t = Mode::Async)]
    pub mode: Mode,
    #[arg(long, default_value_t = 128)]
    pub size: usize,
    /// A file with the body, in place of `--size` bytes of filler.
    #[arg(long)]
    pub body: Option<PathBuf>,
    /// What is sent. With `app`, a handler reads the tag, the key and a property.
    #[arg(long, value_enum, default_value_t = Shape::Bare)]
    pub shape: Shape,
    /// Leaves compression at its default, and notes the sending task's longest poll.
    #[arg(long, action = clap::ArgAction::Set, default_value_t = false)]
    pub compress: bool,
    /// Uses TLS, trusting the certificate in this file, and signs every request.
    #[arg(long)]
    pub secure: Option<PathBuf>,
    /// Installs a recorder of metrics.
    #[arg(long)]
    pub metrics: bool,
    /// Makes a span for each send, and samples one in this many.
    #[arg(long)]
    pub sample_one_in: Option<u32>,
    /// Tasks that each await `send`.
    #[arg(long, default_value_t = 1)]
    pub threads: usize,
    /// The bare socket's unanswered requests (default: 16), or the results that liftmq's driver has
    /// yet to await (default: more than the producer accepts, so that its back-pressure sets the pace).
    #[arg(long)]
    pub in_flight: Option<usize>,
    /// liftmq's `max_pending_messages`.
    #[arg(long)]
    pub max_pending: Option<usize>,
    /// The bare socket's messages in a request.
    #[arg(long, default_value_t = 1)]
    pub batch: usize,
    #[arg(long, default_value_t = 1000)]
    pub keys: i32,
    /// Sends this many a second, and times each from when it was due.
    #[arg(long)]
    pub rate: Option<u32>,
    /// What `consume-keyed` keeps in order.
    #[arg(long, value_enum, default_value_t = Order::Key)]
    pub order: Order,
    /// How long its handler waits.
    #[arg(long, default_value_t = 0)]
    pub handler_millis: u64,
    /// Its consumer's `concurrency`.
    #[arg(long)]
    pub concurrency: Option<usize>,
    /// Ends a consumer's round early at this many messages.
    #[arg(long, default_value_t = u64::MAX)]
    pub backlog: u64,
    /// Runs liftmq on tokio's current-thread runtime.
    #[arg(long)]
    pub one_thread: bool,
    #[arg(long, default_value_t = 1.0)]
    pub warmup_secs: f64,
    #[arg(long, default_value_t = 3.0)]
    pub round_secs: f64,
}

/// For ACL: the access key and the secret.
const CREDENTIALS: (&str, &str) = ("bench-key", "bench-secret");

impl Load {
    fn read_body(&self) -> Result<Vec<u8>> {
        Ok(self.body.as_ref().map_or(Ok(vec![b'x'; self.size]), std::fs::read)?)
    }
}

/// What one round achieved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Round {
    pub acknowledged: u64,
    pub failed: u64,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
    /// The time that a JVM spent compiling.
    pub jit_seconds: f64,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub p999_us: Option<f64>,
    /// In CPU time, so that waiting for a core does not count.
    pub longest_poll_us: Option<f64>,
}

pub trait Driver {
    fn round(&mut self, length: Duration) -> Result<Round>;
}

/// Warms up, then runs a round for each line of stdin.
pub fn serve(load: &Load, mut driver: impl Driver) -> Result<()> {
    driver.round(Duration::from_secs_f64(load.warmup_secs))?;
    println!(r#"{{"ready":true}}"#);
    for line in std::io::stdin().lines() {
        line?;
        println!("{}", serde_json::to_string(&driver.round(Duration::from_secs_f64(load.round_secs))?)?);
    }
    Ok(())
}

/// The start of a measurement.
#[derive(Clone, Copy)]
struct Stopwatch {
    began: Instant,
    cpu: ProcessTime,
}

impl Stopwatch {
    fn start() -> Self {
        Self { began: Instant::now(), cpu: ProcessTime::now() }
    }

    fn stop(&self, acknowledged: u64) -> Round {
        let (seconds, cpu_seconds) = (self.began.elapsed().as_secs_f64(), self.cpu.elapsed().as_secs_f64());
        Round {
            acknowledged,
            seconds,
            cpu_seconds,
            peak_rss_bytes: peak_rss_bytes().unwrap_or(0),
            ..Round::default()
        }
    }
}

/// Known only on Linux.
fn peak_rss_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// Latencies, in nanoseconds.
struct Latencies(Histogram<u64>);

impl Latencies {
    fn new() -> Self {
        Self(Histogram::new_with_max(60_000_000_000, 3).expect("the bounds are valid"))
    }

    fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    fn describe(&self, round: Round) -> Round {
        let at = |quantile| Some(self.0.value_at_quantile(quantile) as f64 / 1000.0);
        Round { p50_us: at(0.5), p99_us: at(0.99), p999_us: at(0.999), ..round }
    }
}

/// Calls `send` with each due time, on this thread: tokio's timers are too coarse for a schedule.
fn on_schedule(rate: u32, length: Duration, mut send: impl FnMut(Instant) -> Result<()>) -> Result<u64> {
    let (began, count) = (Instant::now(), (length.as_secs_f64() * f64::from(rate)) as u32);
    for index in 0..count {
        let due = began + Duration::from_secs(index.into()) / rate;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        send(due)?;
    }
    Ok(count.into())
}
