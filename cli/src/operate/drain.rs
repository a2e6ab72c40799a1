//! `liftmq broker drain`.

use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use liftmq::admin::{DrainStatus, Unread};

use super::{Consent, Operator};
use crate::failure::{Result, failed};
use crate::table::{Style, Table};
use crate::text::{counted, some_of, thousands};
use crate::{interrupt, time};

const LONGEST_INTERVAL: Duration = Duration::from_secs(2);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(
    after_help = "It exits 0 once nothing is left to read. After Ctrl-C the broker stays closed: run it again \
    to go on watching, or use `liftmq broker undrain`."
)]
pub struct Drain {
    /// The broker
    broker: String,
    /// Do not wait for this group; repeatable
    #[arg(long, value_name = "GROUP")]
    ignore_group: Vec<String>,
    /// How long nothing may be written to it. Producers keep an old route for up to 30s
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = time::duration)]
    settle: Duration,
    /// Close it, show what is left, and stop
    #[arg(long)]
    no_wait: bool,
    /// Show what is left, and change nothing
    #[arg(long, conflicts_with_all = ["yes", "no_wait"])]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

fn left(status: &DrainStatus) -> u64 {
    status.unread.iter().map(|unread| unread.messages).sum::<u64>() + status.delayed + status.transactions
}

impl Drain {
    pub async fn run(self, with: &Operator, style: Style) -> Result {
        let (broker, status) = (&self.broker, self.look(with).await?);
        if !status.is_closed {
            let mut plan = format!("This closes {broker} to new messages, which moves order keys.");
            let stranded = with.admin.topics_only_on(broker).await?;
            if !stranded.is_empty() {
                plan += &format!(" Sends to {} will fail, as no other broker takes them.", some_of(stranded));
            }
            if self.dry_run {
                note!("{plan}");
            } else {
                self.consent.ask(with, &plan)?;
            }
        }
        if self.dry_run {
            return self.print(&status, style);
        }
        // Also if the master is closed already, as an earlier attempt may have missed a replica.
        with.admin.set_broker_writable(broker, false).await?;
        if self.no_wait {
            return self.print(&self.look(with).await?, style);
        }
        let watched = interrupt::listen()?.run_until_cancelled(self.watch(with, style)).await;
        watched
            .unwrap_or_else(|| failed(format!("interrupted; {broker} stays closed, and is not yet drained")))
    }

    async fn look(&self, with: &Operator) -> Result<DrainStatus, liftmq::Error> {
        let mut status = with.admin.drain_status(&self.broker).await?;
        status.unread.retain(|unread| !self.ignore_group.contains(&unread.group));
        Ok(status)
    }

    async fn watch(&self, with: &Operator, style: Style) -> Result {
        let (broker, mut written_at, mut last) = (&self.broker, Instant::now(), None::<DrainStatus>);
        loop {
            match self.look(with).await {
                Ok(status) if !status.is_closed => return failed(format!("{broker} has been opened again")),
                Ok(status) => {
                    let was = last.replace(status.clone());
                    if was.as_ref().is_none_or(|was| was.log_end != status.log_end) {
                        written_at = Instant::now();
                    }
                    if was.is_none_or(|was| left(&was) != left(&status) || was.log_end != status.log_end) {
                        self.print(&status, style)?;
                    }
                    if left(&status) == 0 && written_at.elapsed() >= self.settle {
                        if status.dead_letters > 0 {
                            let letters = counted(status.dead_letters, "dead letter");
                            note!("warning: {broker} still has {letters}; see `liftmq dlq list`");
                        }
                        note!(
                            "{broker} is drained: nothing is left to read, and nothing has come for {:?}",
                            self.settle
                        );
                        return Ok(());
                    }
                }
                Err(error) => note!("warning: {error}"),
            }
            tokio::time::sleep((self.settle / 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
        }
    }

    fn print(&self, status: &DrainStatus, style: Style) -> Result {
        let (now, DrainStatus { is_closed, unread, delayed, transactions, dead_letters, .. }) =
            (time::show(SystemTime::now()), status);
        if style.json {
            let rows =
                unread.iter().map(|unread| row![unread.group, unread.topic, unread.messages, unread.members]);
            let unread = Table::new("group topic messages members", rows).to_json();
            let row =
                row![now, self.broker, is_closed, left(status), unread, delayed, transactions, dead_letters];
            return Table::new("at broker closed left unread delayed transactions dead_letters", [row])
                .print(style);
        }
        let mut parts =
            Vec::from_iter(unread.iter().map(|Unread { group, topic, messages, members, .. }| {
                let idle = if *members == 0 { " (no members)" } else { "" };
                format!("{} of {topic} for {group}{idle}", thousands(*messages))
            }));
        parts.extend((*delayed > 0).then(|| format!("{} not yet due", thousands(*delayed))));
        parts.extend((*transactions > 0).then(|| counted(*transactions, "unchecked transaction")));
        let detail = if parts.is_empty() { String::new() } else { format!(": {}", parts.join(", ")) };
        say!("{now}  {} has {} left{detail}", self.broker, counted(left(status), "message"))
    }
}
