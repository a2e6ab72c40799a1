//! `liftmq dlq`.

use clap::{Args, Subcommand};
use liftmq::Received;
use liftmq::admin::{DeadLetters, ReplayTo};

use super::message::{preview, print_formatted, read_range};
use super::{Consent, Operator};
use crate::consume::format::Format;
use crate::failure::{Result, failed};
use crate::table::Table;
use crate::text::{self, counted};
use crate::time;

/// A table is laid out in memory, so it has a limit. The other formats stream.
const TABLE_ROWS: u64 = 1000;

#[derive(Subcommand)]
pub enum DlqCommand {
    /// Show the dead letters that have not been replayed
    List(List),
    /// Send dead letters to their group again, with a fresh count of retries
    Replay(Replay),
}

#[derive(Args)]
pub struct List {
    /// The group
    group: String,
    /// Include those that have been replayed
    #[arg(short, long)]
    all: bool,
    /// Show at most N [default: 1,000 in a table, else all]
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(
    after_help = "Brokers cannot delete a dead letter, so replayed ones are marked and then passed over. \
    Pull and POP consumers do not read the group's retry topic, and need --to-topic."
)]
pub struct Replay {
    /// The group
    group: String,
    /// Only the one with this id, which is then not marked
    #[arg(short, long, conflicts_with = "all")]
    id: Option<String>,
    /// Include those that have been replayed before
    #[arg(short, long)]
    all: bool,
    /// Send them to their first topic instead, where every group gets them again
    #[arg(long)]
    to_topic: bool,
    #[command(flatten)]
    consent: Consent,
}

impl DlqCommand {
    pub async fn run(self, with: &Operator) -> Result {
        match self {
            Self::List(list) => list.run(with).await,
            Self::Replay(replay) => replay.run(with).await,
        }
    }
}

/// The queues, and how many dead letters in them are wanted.
async fn wanted(with: &Operator, group: &str, all: bool) -> Result<(Vec<DeadLetters>, u64)> {
    let mut queues = with.take(with.admin.dead_letters(group).await)?;
    if queues.is_empty() {
        with.require_group(group).await?;
    }
    queues.iter_mut().filter(|_| all).for_each(|letters| letters.replayed = letters.first);
    let total = queues.iter().map(|letters| letters.end - letters.replayed).sum();
    Ok((queues, total))
}

fn table_row(letter: &Received) -> Vec<serde_json::Value> {
    let (stored_at, keys) = (time::show(letter.stored_at()), letter.keys().collect::<Vec<_>>());
    row![
        stored_at,
        letter.id(),
        letter.property("RETRY_TOPIC"),
        letter.reconsume_times(),
        keys,
        preview(letter)
    ]
}

impl List {
    async fn run(self, with: &Operator) -> Result {
        let (queues, total) = wanted(with, &self.group, self.all).await?;
        let is_table = self.format.is_default();
        let shown = self.count.unwrap_or(if is_table { TABLE_ROWS } else { total }).min(total);
        let (mut rows, mut room) = (Vec::new(), shown);
        for letters in queues {
            let count = room.min(letters.end - letters.replayed);
            room -= count;
            let take = |page: Vec<Received>| {
                rows.extend(page.iter().filter(|_| is_table).map(table_row));
                if is_table { Ok(()) } else { print_formatted(&page, &self.format) }
            };
            read_range(&with.admin, &letters.queue, letters.replayed..letters.replayed + count, take).await?;
        }
        if !rows.is_empty() {
            text::write(Table::new("dead_since id topic failures keys body", rows).render().as_bytes())?;
        }
        let more = if shown < total { format!("; showing {shown}, see --count") } else { String::new() };
        note!("group {} has {}{more}", self.group, counted(total, "dead letter"));
        Ok(())
    }
}

impl Replay {
    async fn run(self, with: &Operator) -> Result {
        let group = &self.group;
        let (to, audience) = match self.to_topic {
            true => (ReplayTo::Topic, format!("of group {group} to every group on their topics")),
            false => (ReplayTo::Group, format!("to group {group} again")),
        };
        let (queues, total) = wanted(with, group, self.all).await?;
        let mut replayed = 0;
        if let Some(id) = &self.id {
            let found = match queues.first() {
                Some(letters) => with.take(with.admin.find_by_id(letters.queue.topic(), id).await)?,
                None => Vec::new(),
            };
            let Some(letter) = found.last() else {
                return failed(format!("group {group} has no dead letter {id}"));
            };
            self.consent.ask(&format!("This sends the dead letter \"{}\" {audience}.", preview(letter)))?;
            with.admin.replay_dead_letter(letter, to).await?;
            replayed = 1;
        } else if total > 0 {
            self.consent.ask(&format!("This sends {} {audience}.", counted(total, "dead letter")))?;
            for letters in &queues {
                replayed += with.admin.replay_dead_letters(letters, to).await?;
            }
        }
        note!("replayed {}", counted(replayed, "dead letter"));
        Ok(())
    }
}
