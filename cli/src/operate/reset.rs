//! `liftmq group reset` and `copy-offsets`.

use std::collections::BTreeSet;

use clap::{ArgGroup, Args};
use liftmq::SeekTo;
use liftmq::admin::{OffsetChange, Reset};

use super::{Consent, Operator};
use crate::failure::{Result, usage};
use crate::parse::{self, QueueName};
use crate::table::{Style, Table};
use crate::text::{counted, some_of};
use crate::time::{self, Position};

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct ResetCommand {
    /// The group
    group: String,
    /// The topic
    #[arg(short, long, required_unless_present = "all_topics")]
    topic: Option<String>,
    /// Every topic that the group reads. Its retries stay
    #[arg(short, long, conflicts_with_all = ["topic", "queue"])]
    all_topics: bool,
    /// Move to the oldest message, past the newest, or to the first stored at or after a time
    #[arg(long, group = "target", value_name = "first|last|TIME", value_parser = time::position)]
    #[arg(allow_hyphen_values = true)]
    to: Option<Position>,
    /// Move one queue to exactly this offset
    #[arg(long, group = "target", requires = "queue", value_name = "N")]
    offset: Option<u64>,
    /// Move only this queue
    #[arg(short, long, value_name = "BROKER/ID", value_parser = parse::queue)]
    queue: Option<QueueName>,
    #[command(flatten)]
    caution: Caution,
}

#[derive(Args)]
pub struct CopyOffsets {
    /// The group whose offsets are read
    from: String,
    /// The group that gets them; it is created if it is missing
    to: String,
    /// Only this topic [default: all that the first group reads]
    #[arg(short, long)]
    topic: Option<String>,
    #[command(flatten)]
    caution: Caution,
}

#[derive(Args)]
struct Caution {
    /// Show what would change, and stop
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

fn table(changes: &[OffsetChange]) -> Table {
    let rows = changes.iter().map(|OffsetChange { queue, from, to, .. }| {
        row![
            queue.topic(),
            queue.broker(),
            queue.id(),
            from,
            to,
            from.saturating_sub(*to),
            to.saturating_sub(*from)
        ]
    });
    Table::new("topic broker queue from to repeats skips", rows)
}

impl ResetCommand {
    pub async fn run(self, with: &Operator, style: Style) -> Result {
        let group = &self.group;
        with.require_group(group).await?;
        let to = match self.to {
            Some(Position::First) => SeekTo::First,
            Some(Position::Last) => SeekTo::Last,
            Some(Position::Time(time)) => SeekTo::Time(time),
            None => SeekTo::Offset(self.offset.expect("one of the two flags is required")),
        };
        let reset = match (&self.topic, &self.queue) {
            (None, _) => Reset::all_topics(group, to),
            (Some(topic), None) => Reset::topic(group, topic, to),
            (Some(topic), Some(name)) => {
                let ranges = with.take(with.admin.queue_ranges(topic).await)?;
                Reset::queue(group, name.find(ranges.iter().map(|range| &range.queue))?, to)
            }
        };
        self.caution.apply(with, group, &reset, style).await
    }
}

impl CopyOffsets {
    pub async fn run(self, with: &Operator, style: Style) -> Result {
        if self.from == self.to {
            return usage("a group has its own offsets already");
        }
        with.require_group(&self.from).await?;
        self.caution
            .apply(with, &self.to, &Reset::copy(&self.from, &self.to, self.topic.as_deref()), style)
            .await
    }
}

impl Caution {
    async fn apply(&self, with: &Operator, group: &str, reset: &Reset, style: Style) -> Result {
        let planned = with.take(with.admin.preview_reset(reset).await)?;
        if self.dry_run {
            return table(&planned).print(style);
        }
        let topics = some_of(BTreeSet::from_iter(planned.iter().map(|change| change.queue.topic())));
        let repeats: u64 = planned.iter().map(|change| change.from.saturating_sub(change.to)).sum();
        let skips: u64 = planned.iter().map(|change| change.to.saturating_sub(change.from)).sum();
        let (repeats, skips) = (counted(repeats, "message"), counted(skips, "message"));
        let plan = format!("This makes group {group} read {repeats} of {topics} again, and skip {skips}.");
        self.consent.ask_about(with, &table(&planned), &plan)?;
        table(&with.take(with.admin.reset_offsets(reset).await)?).print(style)
    }
}
