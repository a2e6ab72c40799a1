//! Results as Markdown tables, and as JSON from which a later run goes on.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cases::{Client, Entrant};
use super::chart;
use crate::drive::Round;

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub id: String,
    pub title: String,
    pub entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub client: Client,
    pub settings: String,
    pub rounds: Vec<Round>,
}

impl Entry {
    pub fn new(entrant: &Entrant) -> Self {
        let mut settings = entrant.settings.to_owned();
        if entrant.queues != 8 {
            let _ = write!(settings, " ({} queues)", entrant.queues);
        }
        if entrant.is_far {
            settings += " (20 ms away)";
        }
        if entrant.length != 1.0 {
            let _ = write!(settings, " (rounds {} times as long)", entrant.length);
        }
        Self { client: entrant.client, settings: settings.trim().to_owned(), rounds: Vec::new() }
    }

    fn sorted(&self, measure: impl Fn(&Round) -> Option<f64>) -> Vec<f64> {
        let mut values: Vec<_> = self.rounds.iter().filter_map(measure).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self, measure: impl Fn(&Round) -> Option<f64>) -> Option<f64> {
        let values = self.sorted(measure);
        values.get(values.len() / 2).copied()
    }

    pub fn rate(&self) -> f64 {
        self.median(rate).unwrap_or(0.0)
    }

    fn cpu_micros(&self) -> f64 {
        self.median(|round| Some(round.cpu_seconds * 1e6 / round.acknowledged as f64)).unwrap_or(0.0)
    }

    fn megabytes(&self) -> f64 {
        self.rounds.iter().map(|round| round.peak_rss_bytes).max().unwrap_or(0) as f64 / 1e6
    }

    fn latencies(&self) -> Option<[f64; 3]> {
        Some([
            self.median(|round| round.p50_us)?,
            self.median(|round| round.p99_us)?,
            self.median(|round| round.p999_us)?,
        ])
    }
}

fn rate(round: &Round) -> Option<f64> {
    Some(round.acknowledged as f64 / round.seconds)
}

impl Outcome {
    /// The client's fastest entry; for liftmq, its first.
    pub fn best(&self, client: Client) -> Option<&Entry> {
        let mut entries = self.entries.iter().filter(|entry| entry.client == client);
        if client == Client::Liftmq {
            entries.next()
        } else {
            entries.max_by(|a, b| a.rate().total_cmp(&b.rate()))
        }
    }

    fn peers(&self) -> impl Iterator<Item = &Entry> {
        self.entries
            .iter()
            .filter(|entry| !matches!(entry.client, Client::Liftmq | Client::LiftmqTelemetry | Client::Bare))
    }

    /// Whether clients were let go as fast as they could, and there was one to compare with.
    pub fn is_race(&self) -> bool {
        self.peers().any(|peer| peer.latencies().is_none())
    }
}

/// Three significant digits, with thousands separators.
pub fn rounded(value: f64) -> String {
    let step = 10_f64.powi((value.max(1.0).log10() as i32 - 2).max(0));
    let digits = (((value / step).round() * step) as u64).to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Every entry of one case.
pub fn details(outcome: &Outcome) -> String {
    let mut table = format!("### {}: {}\n\n", outcome.id, outcome.title);
    table += "| Client | Settings | Messages a second | Slowest to fastest round | CPU a message | Cores | Of them, the JIT | Peak memory | Failed | p50, p99, p99.9; or the longest poll |\n";
    table += "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|\n";
    for entry in &outcome.entries {
        let rates = entry.sorted(rate);
        let [slowest, fastest] =
            [rates.first(), rates.last()].map(|rate| rounded(rate.copied().unwrap_or(0.0)));
        let cores = entry.median(|round| Some(round.cpu_seconds / round.seconds)).unwrap_or(0.0);
        let jit = entry.median(|round| Some(round.jit_seconds / round.seconds)).unwrap_or(0.0);
        let failed: u64 = entry.rounds.iter().map(|round| round.failed).sum();
        let longest_poll = entry.sorted(|round| round.longest_poll_us).pop().map(rounded);
        let times = entry.latencies().map(|all| all.map(rounded).join(" / ")).or(longest_poll);
        let latencies = times.map(|times| times + " µs").unwrap_or_default();
        let _ = writeln!(
            table,
            "| {} | {} | {} | {slowest} to {fastest} | {:.3} µs | {cores:.3} | {jit:.2} | {:.0} MB | {failed} | {latencies} |",
            entry.client,
            entry.settings,
            rounded(entry.rate()),
            entry.cpu_micros(),
            entry.megabytes(),
        );
    }
    table
}

/// liftmq against the best peer, a line for each race. CPU is against whichever peer uses least.
pub fn summary(outcomes: &[Outcome]) -> String {
    let mut table = String::from(
        "| Case | liftmq | Best peer | Times its rate | CPU, of the leanest peer's | Of the bare socket's rate | Memory: liftmq, Go |\n",
    );
    table += "|---|--:|--:|--:|--:|--:|--:|\n";
    for outcome in outcomes.iter().filter(|outcome| outcome.is_race()) {
        let fastest = outcome.peers().max_by(|a, b| a.rate().total_cmp(&b.rate()));
        let (Some(ours), Some(peer)) = (outcome.best(Client::Liftmq), fastest) else { continue };
        let leanest = outcome.peers().map(Entry::cpu_micros).fold(f64::INFINITY, f64::min);
        let of_bare = outcome
            .best(Client::Bare)
            .map(|bare| format!("{:.2}", ours.rate() / bare.rate()))
            .unwrap_or_default();
        let memory = outcome
            .best(Client::Go)
            .map(|go| format!("{:.0}, {:.0} MB", ours.megabytes(), go.megabytes()))
            .unwrap_or_default();
        let _ = writeln!(
            table,
            "| {}: {} | {} | {} ({}) | {:.2} | {:.2} | {of_bare} | {memory} |",
            outcome.id,
            outcome.title,
            rounded(ours.rate()),
            rounded(peer.rate()),
            peer.client,
            ours.rate() / peer.rate(),
            ours.cpu_micros() / leanest,
        );
    }
    table
}

pub fn load(folder: &Path) -> Result<Vec<Outcome>> {
    match fs::read(folder.join("results.json")) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        read => Ok(serde_json::from_slice(&read?)?),
    }
}

pub fn save(folder: &Path, outcomes: &[Outcome]) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("results.json"), serde_json::to_vec_pretty(outcomes)?)?;
    let tables: Vec<_> = std::iter::once(summary(outcomes)).chain(outcomes.iter().map(details)).collect();
    fs::write(folder.join("results.md"), tables.join("\n"))?;
    Ok(fs::write(folder.join("chart.svg"), chart::draw(outcomes))?)
}
