//! `liftmq group reset`.

use std::io::Write;

use clap::{ArgGroup, Args};
use liftmq::SeekTo;
use liftmq::admin::{OffsetChange, Reset};

use super::{Consent, Operator};
use crate::failure::Result;
use crate::parse::{self, QueueName};
use crate::table::{Style, Table};
use crate::text::counted;
use crate::time::{self, Position};

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct ResetCommand {
    /// The group
    group: String,
    /// The topic
    #[arg(short, long)]
    topic: String,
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
        let (group, topic) = (&self.group, &self.topic);
        with.require_group(group).await?;
        let to = match self.to {
            Some(Position::First) => SeekTo::First,
            Some(Position::Last) => SeekTo::Last,
            Some(Position::Time(time)) => SeekTo::Time(time),
            None => SeekTo::Offset(self.offset.expect("one of the two flags is required")),
        };
        let reset = match &self.queue {
            None => Reset::topic(group, topic, to),
            Some(name) => {
                let ranges = with.take(with.admin.queue_ranges(topic).await)?;
                Reset::queue(group, name.find(ranges.iter().map(|range| &range.queue))?, to)
            }
        };
        let planned = with.take(with.admin.preview_reset(&reset).await)?;
        if self.dry_run {
            return table(&planned).print(style);
        }
        if !self.consent.yes {
            std::io::stderr().write_all(table(&planned).render().as_bytes())?;
        }
        let repeats: u64 = planned.iter().map(|change| change.from.saturating_sub(change.to)).sum();
        let skips: u64 = planned.iter().map(|change| change.to.saturating_sub(change.from)).sum();
        self.consent.ask(&format!(
            "This makes group {group} read {} of {topic} again, and skip {}.",
            counted(repeats, "message"),
            counted(skips, "message")
        ))?;
        table(&with.take(with.admin.reset_offsets(&reset).await)?).print(style)
    }
}
