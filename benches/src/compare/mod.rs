//! Runs each case's clients in turn against one server, in interleaved rounds.

mod cases;
mod chart;
mod distance;
mod process;
mod report;
mod server;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cases::{Case, Client, Entrant};
use process::Process;
use report::{Entry, Outcome};
use server::{Kind, Server};

use crate::drive::Round;
use crate::shape::Shape;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Runs only the cases whose id starts with one of these, such as `sink/` or `broker/async`.
    only: Vec<String>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    #[arg(long, default_value_t = 1.5)]
    round_secs: f64,
    /// For a broker before its first case, and the least for the Java client, which goes on until its JIT is done.
    /// Java's gRPC client gets two and a half times this.
    #[arg(long, default_value_t = 10.0)]
    jvm_warmup_secs: f64,
    /// Leaves out these clients.
    #[arg(long, value_enum, value_delimiter = ',')]
    without: Vec<Client>,
    /// Where `results.md`, `results.json` and `chart.svg` go. Cases that are there and not run now are kept.
    #[arg(long, default_value = "target/compare")]
    out: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    let mut outcomes = report::load(&options.out)?;
    let mut server: Option<Server> = None;
    let mut cases = cases::all();
    let order: Vec<_> = cases.iter().map(Case::id).collect();
    cases.retain(|case| {
        options.only.is_empty() || options.only.iter().any(|prefix| case.id().starts_with(prefix))
    });
    for mut case in cases {
        case.entrants.retain(|entrant| !options.without.contains(&entrant.client));
        // The old one goes first: it holds the ports.
        drop(server.take_if(|server| server.kind != case.server));
        let server = match &mut server {
            Some(server) => server,
            none => none.insert(Server::start(case.server, options)?),
        };
        let outcome = run_case(&case, server, options).with_context(|| format!("case {}", case.id()))?;
        println!("{}", report::details(&outcome));
        outcomes.retain(|old| old.id != outcome.id);
        outcomes.push(outcome);
        outcomes.sort_by_key(|outcome| order.iter().position(|id| *id == outcome.id));
        report::save(&options.out, &outcomes)?;
    }
    println!("{}", report::summary(&outcomes));
    Ok(())
}

fn run_case(case: &Case, server: &Server, options: &Options) -> Result<Outcome> {
    let mut running = Vec::new();
    for entrant in &case.entrants {
        let (topic, backlog) = server.prepare_topic(case, entrant)?;
        let mut process =
            Process::driver(entrant.client, &arguments(case, entrant, server, &topic, backlog, options)?)?;
        process.read_line().with_context(|| format!("{entrant} did not get ready"))?;
        running.push((process, topic, Entry::new(entrant)));
    }
    for first in 0..options.rounds {
        // Each round starts with another client, as a broker speeds up and slows down over a run.
        let (later, sooner) = running.split_at_mut(first % case.entrants.len().max(1));
        for (process, topic, entry) in sooner.iter_mut().chain(later) {
            let before = server.settled_count(topic)?;
            let round: Round = serde_json::from_str(&process.ask("round")?)?;
            if case.work == "send" {
                let stored = server.settled_count(topic)? - before;
                let Round { acknowledged, failed, .. } = round;
                ensure!(
                    (acknowledged..=acknowledged + failed).contains(&stored),
                    "{:?} {} counted {acknowledged} acknowledged and {failed} failed, but the server stored {stored}",
                    entry.client,
                    entry.settings,
                );
            }
            entry.rounds.push(round);
        }
    }
    let entries = running.into_iter().map(|(_, _, entry)| entry).collect();
    Ok(Outcome { id: case.id(), title: case.title.to_owned(), entries })
}

fn arguments(
    case: &Case,
    entrant: &Entrant,
    server: &Server,
    topic: &str,
    backlog: Option<u64>,
    options: &Options,
) -> Result<Vec<String>> {
    // A proxy is warmed up by its clients, each with its own kind of request.
    let warmup = match entrant.client {
        Client::JavaGrpc => 2.5 * options.jvm_warmup_secs,
        Client::Java => options.jvm_warmup_secs,
        // The broker has served no pop yet.
        Client::Liftmq if case.work == "pop" => options.jvm_warmup_secs,
        _ if server.kind == Kind::Proxy => options.jvm_warmup_secs,
        _ => 1.0,
    };
    let (work, size, round) = (case.work, case.size, options.round_secs * entrant.length);
    let name_server = server.address(entrant.is_far)?;
    let mut settings =
        entrant.settings.replace("--secure", &format!("--secure {}", server.certificate_file()?));
    if let Some(count) = backlog {
        settings += &format!(" --backlog {count}");
    }
    if case.shape == Shape::App {
        settings += &format!(" --shape app --body {}", server.body_file(size)?);
    }
    let line = format!(
        "{work} --name-server {name_server} --topic {topic} --size {size} --warmup-secs {warmup} --round-secs {round} {settings}"
    );
    // JVM flags go before the work's name.
    let is_for_jvm = |word: &String| word.starts_with("-X") || word.starts_with("-D");
    let (flags, rest): (Vec<_>, Vec<_>) = line.split_whitespace().map(str::to_owned).partition(is_for_jvm);
    Ok([flags, rest].concat())
}
