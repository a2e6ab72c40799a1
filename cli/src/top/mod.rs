//! `liftmq top`.

mod rates;
mod screen;

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use rates::{Flow, History, Sample};
use screen::{Key, Screen};

use crate::failure::{Result, usage};
use crate::operate::Operator;
use crate::table::{Style, Table};
use crate::{interrupt, parse, text, time};

const PARALLEL_GROUPS: usize = 16;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(
    after_help = "Rates are messages a second over the last 10 s. With --count or --json, or into a pipe, \
    it prints one sample after another instead of taking over the screen."
)]
pub struct Top {
    /// Only this group; repeatable
    #[arg(short, long)]
    group: Vec<String>,
    /// Only this topic
    #[arg(short, long)]
    topic: Option<String>,
    /// The time between samples, from 100ms
    #[arg(short, long, value_name = "DURATION", default_value = "1s", value_parser = time::duration)]
    interval: Duration,
    /// Exit after N samples
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    style: Style,
}

impl Top {
    pub async fn run(self, with: &Operator) -> Result {
        if self.interval < SHORTEST_INTERVAL {
            return usage("--interval is at least 100ms");
        }
        for group in &self.group {
            with.require_group(group).await?;
        }
        let mut history = History::default();
        history.push(Instant::now(), self.sample(with).await?);
        let is_live = self.count.is_none() && !self.style.json && io::stdout().is_terminal();
        let showing =
            async { if is_live { self.show(with, history).await } else { self.print(with, history).await } };
        interrupt::listen()?.run_until_cancelled(showing).await.unwrap_or(Ok(()))
    }

    async fn sample(&self, with: &Operator) -> Result<Sample, liftmq::Error> {
        let topic = self.topic.as_deref();
        let groups = if self.group.is_empty() { with.user_groups(topic).await? } else { self.group.clone() };
        let ask = async |group: String| {
            let mut lags = with.take(with.admin.lag(&group, topic).await)?;
            lags.retain(|lag| lag.end > 0 || !lag.queue.topic().starts_with("%RETRY%"));
            Ok(lags.into_iter().map(|lag| ((group.clone(), lag.queue.clone()), lag)).collect::<Vec<_>>())
        };
        stream::iter(groups)
            .map(ask)
            .buffer_unordered(PARALLEL_GROUPS)
            .try_concat()
            .await
            .map(Sample::from_iter)
    }

    async fn print(&self, with: &Operator, mut history: History) -> Result {
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            tokio::time::sleep(self.interval).await;
            with.take_missing().iter().for_each(|missing| note!("warning: {missing}"));
            history.push(Instant::now(), self.sample(with).await?);
            let now = time::show(SystemTime::now());
            if self.style.json {
                let rows = history.flows().into_iter().map(|Flow { group, lag, rates }| {
                    let (queue, (rate_in, rate_out)) = (&lag.queue, rates.unzip());
                    row![now, group, queue.topic(), queue.broker(), queue.id(), rate_in, rate_out, lag.lag()]
                });
                Table::new("at group topic broker queue in_per_s out_per_s lag", rows).print(self.style)?;
            } else {
                text::write(format!("{now}\n{}\n", table(&history, true).render()).as_bytes())?;
            }
        }
        Ok(())
    }

    async fn show(&self, with: &Operator, mut history: History) -> Result {
        let (mut screen, mut trouble, mut shows_queues) = (Screen::open()?, String::new(), true);
        loop {
            let sampling = async {
                tokio::time::sleep(self.interval).await;
                (Instant::now(), self.sample(with).await)
            };
            let mut sampling = std::pin::pin!(sampling);
            let (at, sampled) = loop {
                let now = jiff::Zoned::now().strftime("%H:%M:%S").to_string();
                let rows = table(&history, shows_queues).render();
                let keys = "q quits, space folds queues, arrows scroll";
                screen.draw(&format!("liftmq top  {now}  ({keys})\n{}\n{rows}", text::escape(&trouble)))?;
                tokio::select! {
                    sampled = &mut sampling => break sampled,
                    key = screen.keys.recv() => match key {
                        Some(Key::Scroll(lines)) => screen.scroll(lines),
                        Some(Key::ToggleQueues) => shows_queues = !shows_queues,
                        Some(Key::Quit) | None => return Ok(()),
                    },
                }
            };
            let missing: Vec<_> =
                with.take_missing().iter().map(|missing| format!("Missing {missing}")).collect();
            trouble = match sampled.map(|sample| history.push(at, sample)) {
                Ok(()) if history.flows().is_empty() && missing.is_empty() => {
                    "No group has offsets or members.".into()
                }
                Ok(()) => missing.join("; "),
                Err(error) => format!("Out of date: {error}"),
            };
        }
    }
}

/// A total for each group and topic, with the largest lag first, and its queues below it.
fn table(history: &History, shows_queues: bool) -> Table {
    let flows = history.flows();
    let lag = |flows: &[Flow]| flows.iter().map(|flow| flow.lag.lag()).sum::<u64>();
    let row = |group: &str, topic: &str, queue: String, flows: &[Flow]| {
        let rates = flows
            .iter()
            .filter_map(|flow| flow.rates)
            .reduce(|sum, rates| (sum.0 + rates.0, sum.1 + rates.1));
        let (rate_in, rate_out) = rates.map(|rates| (rates.0.round() as u64, rates.1.round() as u64)).unzip();
        row![group, topic, queue, rate_in, rate_out, lag(flows)]
    };
    let is_same =
        |one: &Flow, next: &Flow| (one.group, one.lag.queue.topic()) == (next.group, next.lag.queue.topic());
    let mut subscriptions: Vec<_> = flows.chunk_by(is_same).collect();
    subscriptions.sort_by_key(|flows| Reverse(lag(flows)));
    let mut rows = Vec::new();
    for flows in subscriptions {
        rows.push(row(flows[0].group, flows[0].lag.queue.topic(), format!("all {}", flows.len()), flows));
        let queues = flows.chunks(1).filter(|_| shows_queues);
        rows.extend(queues.map(|flow| row(" ", " ", parse::short_name(&flow[0].lag.queue), flow)));
    }
    Table::new("group topic queue in_per_s out_per_s lag", rows)
}
