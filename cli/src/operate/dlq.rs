//! `liftmq dlq`.

use std::time::SystemTime;

use clap::{Args, Subcommand};
use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq::Received;
use liftmq::admin::{DeadLetterFilter, DeadLetters, ReplayTo};

use super::message::preview;
use super::status::PARALLEL_GROUPS;
use super::{Consent, Operator};
use crate::consume::format::Format;
use crate::failure::{Failure, Result, failed};
use crate::json::Context;
use crate::table::{Style, Table};
use crate::text::{self, counted};
use crate::time;

/// A table is laid out in memory, so it has a limit. The other formats stream.
const TABLE_ROWS: u64 = 1000;

#[derive(Subcommand)]
pub enum DlqCommand {
    /// Show a group's dead letters that have not been replayed, or count every group's
    List(List),
    /// Send dead letters to their group again, with a fresh count of retries
    Replay(Replay),
}

#[derive(Args)]
#[group(id = "choice", multiple = true, requires = "group")]
struct Choice {
    /// Only those with this key or order key
    #[arg(short, long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Only those that were first sent to this topic
    #[arg(short, long)]
    topic: Option<String>,
    /// Only those that became dead letters at or after this time
    #[arg(long, value_name = "TIME", value_parser = time::time, allow_hyphen_values = true)]
    from: Option<SystemTime>,
    /// Only those that became dead letters before this time
    #[arg(long, value_name = "TIME", value_parser = time::time, allow_hyphen_values = true)]
    until: Option<SystemTime>,
}

#[derive(Args)]
#[command(mut_arg("format", |format| format.requires("group")))]
pub struct List {
    /// The group [default: a line for each that has dead letters]
    group: Option<String>,
    /// Include those that have been replayed
    #[arg(short, long)]
    all: bool,
    /// Show at most N [default: 1,000 in a table, else all]
    #[arg(short, long, value_name = "N", requires = "group")]
    count: Option<u64>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(
    after_help = "Brokers cannot delete a dead letter, so replayed ones are marked and then passed over. The mark \
    stops at the first that is left out. Pull and POP consumers do not read the group's retry topic, and need \
    --to-topic."
)]
pub struct Replay {
    /// The group
    group: String,
    /// Only the one with this id, which is then not marked
    #[arg(short, long, conflicts_with_all = ["all", "choice"])]
    id: Option<String>,
    /// Include those that have been replayed before
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    choice: Choice,
    /// Send them to their first topic instead, where every group gets them again
    #[arg(long)]
    to_topic: bool,
    /// Show what would be sent, and stop
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Print each as a line of JSON, as `dlq list --json` does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    consent: Consent,
}

impl DlqCommand {
    pub async fn run(self, with: &Operator) -> Result {
        match self {
            Self::List(List { group: None, all, format, .. }) => count_all(with, all, format.style()).await,
            Self::List(List { group: Some(group), all, count, choice, format }) => {
                let letters = Letters::find(with, &group, all, &choice).await?;
                let (shown, total) = letters.print(&format, count).await?;
                let more =
                    if shown < total { format!("; showing {shown}, see --count") } else { String::new() };
                let such = if letters.takes_all() { "dead letter" } else { "such dead letter" };
                note!("group {group} has {}{more}", counted(total, such));
                Ok(())
            }
            Self::Replay(replay) => replay.run(with).await,
        }
    }
}

/// The most first.
async fn count_all(with: &Operator, all: bool, style: Style) -> Result {
    let count = async |group: String| {
        let queues = with.take(with.admin.dead_letters(&group).await)?;
        let open: u64 = queues.iter().map(DeadLetters::unreplayed).sum();
        let replayed: u64 = queues.iter().map(|letters| letters.replayed - letters.first).sum();
        let newest = queues.iter().filter_map(|letters| letters.last_stored_at).max();
        Ok::<_, Failure>((open, row![group, open, replayed, newest.map(time::show)]))
    };
    let groups = stream::iter(with.admin.dead_letter_groups().await?).map(count);
    let mut groups: Vec<_> = groups.buffered(PARALLEL_GROUPS).try_collect().await?;
    groups.retain(|(open, _)| all || *open > 0);
    groups.sort_by_key(|(open, _)| std::cmp::Reverse(*open));
    Table::new("group dead_letters replayed newest_at", groups.into_iter().map(|(_, row)| row)).print(style)
}

/// Those that a command is about.
struct Letters<'a> {
    with: &'a Operator,
    queues: Vec<DeadLetters>,
    filter: DeadLetterFilter,
}

impl<'a> Letters<'a> {
    async fn find(with: &'a Operator, group: &str, all: bool, choice: &Choice) -> Result<Self> {
        let mut queues = with.take(with.admin.dead_letters(group).await)?;
        if queues.is_empty() {
            with.require_group(group).await?;
        }
        queues.iter_mut().filter(|_| all).for_each(|letters| letters.replayed = letters.first);
        let mut filter = choice.key.iter().fold(DeadLetterFilter::new(), DeadLetterFilter::key);
        filter = choice.topic.iter().fold(filter, DeadLetterFilter::topic);
        filter = choice.from.into_iter().fold(filter, DeadLetterFilter::since);
        Ok(Self { with, queues, filter: choice.until.into_iter().fold(filter, DeadLetterFilter::until) })
    }

    fn takes_all(&self) -> bool {
        self.filter == DeadLetterFilter::new()
    }

    /// Hands over the first `most`, and counts all.
    async fn read(&self, most: u64, mut take: impl FnMut(&[Received]) -> Result) -> Result<u64> {
        let mut found = 0;
        for letters in &self.queues {
            let mut next = letters.replayed;
            // Only a filter makes it necessary to read them to count them.
            while next < letters.end && (found < most || !self.takes_all()) {
                let page = self.with.admin.read_dead_letters(letters, &self.filter, next).await?;
                page.unreadable.iter().for_each(|error| note!("warning: {error}"));
                let count = page.messages.len() as u64;
                take(&page.messages[..count.min(most.saturating_sub(found)) as usize])?;
                (found, next) = (found + count, page.next);
            }
        }
        Ok(if self.takes_all() { self.queues.iter().map(DeadLetters::unreplayed).sum() } else { found })
    }

    /// Returns how many it was to show, and how many there are.
    async fn print(&self, format: &Format, count: Option<u64>) -> Result<(u64, u64)> {
        let (most, mut rows) =
            (count.unwrap_or(if format.is_default() { TABLE_ROWS } else { u64::MAX }), Vec::new());
        let total = self.read(most, |page| show(self.with, page, format, &mut rows)).await?;
        print_rows(rows)?;
        Ok((most.min(total), total))
    }
}

type Rows = Vec<Vec<serde_json::Value>>;

/// Prints letters at once, or adds them to `rows` if they are for a table.
fn show(with: &Operator, letters: &[Received], format: &Format, rows: &mut Rows) -> Result {
    let (printer, mut out) = (format.printer(), Vec::new());
    for letter in letters {
        let origin_topic = with.admin.origin_topic(letter);
        if format.is_default() {
            let (stored_at, keys) = (time::show(letter.stored_at()), Vec::from_iter(letter.keys()));
            rows.push(row![
                stored_at,
                letter.id(),
                origin_topic,
                letter.reconsume_times(),
                keys,
                preview(letter)
            ]);
        } else {
            printer(
                &mut out,
                letter,
                Context { origin_topic: origin_topic.as_deref(), ..Context::default() },
            );
        }
    }
    text::write(&out)
}

fn print_rows(rows: Rows) -> Result {
    if rows.is_empty() {
        return Ok(());
    }
    text::write(Table::new("dead_since id topic failures keys body", rows).render().as_bytes())
}

impl Replay {
    async fn run(self, with: &Operator) -> Result {
        let (group, format) = (&self.group, Format::from(Style { json: self.json }));
        let (to, audience) = match self.to_topic {
            true => (ReplayTo::Topic, format!("of group {group} to every group on their topics")),
            false => (ReplayTo::Group, format!("to group {group} again")),
        };
        let letters = Letters::find(with, group, self.all, &self.choice).await?;
        let one = match &self.id {
            Some(id) => Some(self.find_one(&letters, id).await?),
            None => None,
        };
        if self.dry_run {
            let mut rows = Vec::new();
            show(with, one.as_slice(), &format, &mut rows)?;
            print_rows(rows)?;
            let total = if one.is_some() { 1 } else { letters.print(&format, None).await?.1 };
            note!("This would send {} {audience}.", counted(total, "dead letter"));
            return Ok(());
        }
        // A replay that has begun goes on, whatever becomes of stdout.
        let (mut replayed, mut printed) = (0, Ok(()));
        let mut tell = |letter: &Received| {
            replayed += 1;
            if self.json && printed.is_ok() {
                printed = show(with, std::slice::from_ref(letter), &format, &mut Vec::new());
            }
        };
        if let Some(letter) = &one {
            self.consent
                .ask(with, &format!("This sends the dead letter \"{}\" {audience}.", preview(letter)))?;
            with.admin.replay_dead_letter(letter, to).await?;
            tell(letter);
        } else if let total @ 1.. = letters.read(0, |_| Ok(())).await? {
            let unmarked =
                if letters.takes_all() { "" } else { " Those after one that is left out stay listed." };
            self.consent
                .ask(with, &format!("This sends {} {audience}.{unmarked}", counted(total, "dead letter")))?;
            for queue in &letters.queues {
                with.admin.replay_dead_letters_with(queue, &letters.filter, to, &mut tell).await?;
            }
        }
        note!("replayed {}", counted(replayed, "dead letter"));
        printed
    }

    async fn find_one(&self, Letters { with, queues, .. }: &Letters<'_>, id: &str) -> Result<Received> {
        let mut found = match queues.first() {
            Some(letters) => with.take(with.admin.find_by_id(letters.queue.topic(), id).await)?,
            None => Vec::new(),
        };
        found.pop().map_or_else(|| failed(format!("group {} has no dead letter {id}", self.group)), Ok)
    }
}
