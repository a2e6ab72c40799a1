//! `liftmq top`.

mod details;
mod rates;
mod screen;

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use details::Details;
use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq::admin::GroupStatus;
use rates::{Flow, History, Sample};
use screen::{Key, Screen};
use serde_json::Value;
use tokio::sync::watch;

use crate::failure::{Result, usage};
use crate::operate::Operator;
use crate::operate::status::{self, HEALTH, PARALLEL_GROUPS};
use crate::table::{Style, Table};
use crate::{interrupt, parse, text, time};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(
    after_help = "Rates are messages a second over the last 10 s; failures and handler times are the members' own, \
    over about a minute. With --count or --json, or into a pipe, \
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

/// What has been learnt so far.
struct View {
    history: History,
    /// The groups of the latest sample.
    groups: watch::Sender<Vec<String>>,
    details: watch::Receiver<Details>,
}

impl View {
    fn push(&mut self, at: Instant, sample: Sample) {
        self.groups.send_replace(groups_of(&sample));
        self.history.push(at, sample);
    }
}

fn groups_of(sample: &Sample) -> Vec<String> {
    let mut groups = Vec::from_iter(sample.keys().map(|(group, _)| group.clone()));
    groups.dedup();
    groups
}

impl Top {
    pub async fn run(self, with: &Operator) -> Result {
        if self.interval < SHORTEST_INTERVAL {
            return usage("--interval is at least 100ms");
        }
        for group in &self.group {
            with.require_group(group).await?;
        }
        let (at, sample) = (Instant::now(), self.sample(with).await?);
        let (groups, current) = watch::channel(groups_of(&sample));
        let details = details::watch(with.admin.clone(), current, self.topic.clone(), self.interval).await;
        let mut view = View { history: History::default(), groups, details };
        view.push(at, sample);
        let is_live = self.count.is_none() && !self.style.json && io::stdout().is_terminal();
        let showing =
            async { if is_live { self.show(with, view).await } else { self.print(with, view).await } };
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

    async fn print(&self, with: &Operator, mut view: View) -> Result {
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            tokio::time::sleep(self.interval).await;
            with.take_missing().iter().for_each(|missing| note!("warning: {missing}"));
            view.push(Instant::now(), self.sample(with).await?);
            let now = time::show(SystemTime::now());
            if self.style.json {
                let details = view.details.borrow();
                let rows = view.history.flows().into_iter().map(|Flow { group, lag, rates }| {
                    let (queue, (rate_in, rate_out), status) =
                        (&lag.queue, rates.unzip(), details.get(group));
                    let (age, owner) = details::of_queue(status, lag);
                    let place = row![now, group, queue.topic(), queue.broker(), queue.id()];
                    [place, row![rate_in, rate_out, lag.lag(), status::seconds(age), owner], health(status)]
                        .concat()
                });
                let table =
                    Table::new("at group topic broker queue in_per_s out_per_s lag oldest_age_s owner", rows);
                drop(details);
                table.and(HEALTH).print(self.style)?;
            } else {
                text::write(format!("{now}\n{}\n", table(&view, true).render()).as_bytes())?;
            }
        }
        Ok(())
    }

    async fn show(&self, with: &Operator, mut view: View) -> Result {
        let (mut screen, mut trouble, mut shows_queues) = (Screen::open()?, String::new(), true);
        loop {
            let sampling = async {
                tokio::time::sleep(self.interval).await;
                (Instant::now(), self.sample(with).await)
            };
            let mut sampling = std::pin::pin!(sampling);
            let (at, sampled) = loop {
                let now = jiff::Zoned::now().strftime("%H:%M:%S").to_string();
                let rows = table(&view, shows_queues).render();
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
            trouble = match sampled.map(|sample| view.push(at, sample)) {
                Ok(()) if view.history.flows().is_empty() && missing.is_empty() => {
                    "No group has offsets or members.".into()
                }
                Ok(()) => missing.join("; "),
                Err(error) => format!("Out of date: {error}"),
            };
        }
    }
}

fn health(status: Option<&GroupStatus>) -> Vec<Value> {
    status.map_or_else(|| vec![Value::Null; HEALTH.split(' ').count()], status::health_cells)
}

/// A total for each group and topic, with failing groups and then the largest lags first, and its queues below it.
fn table(view: &View, shows_queues: bool) -> Table {
    let (flows, details) = (view.history.flows(), view.details.borrow());
    let lag = |flows: &[Flow]| flows.iter().map(|flow| flow.lag.lag()).sum::<u64>();
    let figures = |flows: &[Flow]| {
        let rates = flows
            .iter()
            .filter_map(|flow| flow.rates)
            .reduce(|sum, rates| (sum.0 + rates.0, sum.1 + rates.1));
        let (rate_in, rate_out) = rates.map(|rates| (rates.0.round() as u64, rates.1.round() as u64)).unzip();
        let age =
            flows.iter().filter_map(|flow| details::of_queue(details.get(flow.group), flow.lag).0).max();
        row![rate_in, rate_out, lag(flows), status::seconds(age)]
    };
    let is_same =
        |one: &Flow, next: &Flow| (one.group, one.lag.queue.topic()) == (next.group, next.lag.queue.topic());
    let mut subscriptions: Vec<_> = flows.chunk_by(is_same).collect();
    subscriptions.sort_by_cached_key(|flows| {
        Reverse((details.get(flows[0].group).is_some_and(GroupStatus::is_failing), lag(flows)))
    });
    let mut rows = Vec::new();
    for flows in subscriptions {
        let (group, status) = (flows[0].group, details.get(flows[0].group));
        let place = row![group, flows[0].lag.queue.topic(), format!("all {}", flows.len())];
        rows.push([place, figures(flows), health(status), row![" "]].concat());
        for flow in flows.chunks(1).filter(|_| shows_queues) {
            let (lag, blank) = (flow[0].lag, vec![Value::from(" "); HEALTH.split(' ').count()]);
            let place = row![" ", " ", parse::short_name(&lag.queue)];
            rows.push([place, figures(flow), blank, row![details::of_queue(status, lag).1]].concat());
        }
    }
    Table::new("group topic queue in_per_s out_per_s lag oldest_age_s", rows).and(HEALTH).and("owner")
}
