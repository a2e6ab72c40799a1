//! The driver of the `rocketmq-client-rust` crate. `../README.md` has its protocol.

#![recursion_limit = "512"]

mod consume;
mod send;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use cpu_time::ProcessTime;
use rocketmq_client_rust::{ClientRuntime, ClientRuntimeConfig, TelemetryHandle};
use rocketmq_runtime::{RuntimeConfig, RuntimeOwner};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Work {
    Send,
    Consume,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Shape {
    Bare,
    App,
}

#[derive(Parser)]
struct Options {
    work: Work,
    #[arg(long)]
    name_server: String,
    #[arg(long)]
    topic: String,
    #[arg(long, default_value_t = 128)]
    size: usize,
    #[arg(long)]
    body: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Shape::Bare)]
    shape: Shape,
    /// Tasks that each await a send, or the consumer's threads.
    #[arg(long, default_value_t = 1)]
    threads: u32,
    /// Messages in a send, or in a handler call.
    #[arg(long, default_value_t = 1)]
    batch: u32,
    #[arg(long, default_value_t = u64::MAX)]
    backlog: u64,
    #[arg(long, default_value_t = 2.0)]
    warmup_secs: f64,
    #[arg(long, default_value_t = 3.0)]
    round_secs: f64,
}

/// The start of a round.
struct Stopwatch {
    began: Instant,
    cpu: ProcessTime,
}

impl Stopwatch {
    fn start() -> Self {
        Self { began: Instant::now(), cpu: ProcessTime::now() }
    }

    fn stop(&self, acknowledged: u64) -> Result<Value> {
        let (seconds, cpu_seconds) = (self.began.elapsed().as_secs_f64(), self.cpu.elapsed().as_secs_f64());
        let status = std::fs::read_to_string("/proc/self/status")?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        let peak_rss_bytes = 1024 * peak.context("the system gives no peak memory")?.parse::<u64>()?;
        Ok(json!({
            "acknowledged": acknowledged,
            "seconds": seconds,
            "cpu_seconds": cpu_seconds,
            "peak_rss_bytes": peak_rss_bytes,
        }))
    }
}

fn main() -> Result<()> {
    let options: &'static Options = Box::leak(Box::new(Options::parse()));
    let owner = RuntimeOwner::plan(RuntimeConfig::default())?.build()?;
    let context = owner.root_context().component("client");
    let client = ClientRuntime::try_new(context, ClientRuntimeConfig::default(), TelemetryHandle::noop())?;
    // On the crate's own runtime, which spares it a hand-over between threads.
    owner.block_on(async {
        let sender = match options.work {
            Work::Send => Some(send::Sender::start(options, client.clone()).await?),
            Work::Consume => None,
        };
        let round = async |secs| match sender {
            Some(sender) => sender.round(Duration::from_secs_f64(secs)).await,
            None => consume::drain(options, client.clone(), Duration::from_secs_f64(secs)).await,
        };
        round(options.warmup_secs).await?;
        println!(r#"{{"ready":true}}"#);
        for line in std::io::stdin().lines() {
            line?;
            println!("{}", round(options.round_secs).await?);
        }
        Ok(())
    })
}
