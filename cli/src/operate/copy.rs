//! `liftmq topic copy`.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use liftmq::admin::{Copier, CopyProgress, QueueCopy, TopicCopy};

use super::{Consent, Operator};
use crate::connection::{Connection, Elsewhere, usual_folder};
use crate::consume::Selection;
use crate::failure::{Failure, Result, failed};
use crate::table::{Style, Table};
use crate::target::{self, Target};
use crate::text::{counted, thousands};
use crate::time::{self, Position};
use crate::{interrupt, parse};

/// How often progress is told where there is no terminal for a bar.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(
    after_help = "Copies keep each queue's order, and their ids, tags, keys and properties. The same command, \
    run again, goes on where it stopped."
)]
pub struct Copy {
    /// The topic to read
    #[arg(value_name = "FROM")]
    source: String,
    /// The topic to write; a missing one is created with as many queues
    to: String,
    /// Where to start
    #[arg(long, value_name = "first|last|TIME", default_value = "first", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| time::position(text).map(|start| (start, text.to_owned())))]
    from: (Position, String),
    /// Only messages stored before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| time::time(text).map(|end| (end, text.to_owned())))]
    until: Option<(SystemTime, String)>,
    #[command(flatten)]
    selection: Selection,
    /// Go on with new messages until stopped
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,
    /// Keep the copy's place in this file [default: one for this command, in ~/.local/state/liftmq]
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Start over, and so copy again what earlier runs have copied
    #[arg(long)]
    restart: bool,
    /// Show what would go where, and stop
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    elsewhere: Elsewhere,
}

impl Copy {
    pub async fn run(self, with: &Operator, connection: &Connection, style: Style) -> Result {
        let other = connection.elsewhere(&self.elsewhere, &with.target).await?;
        let target = other.as_ref().unwrap_or(&with.target);
        let checkpoint =
            self.checkpoint.clone().map_or_else(|| self.usual_checkpoint(&with.target, target), Ok)?;
        let copier =
            with.admin.copier(&self.describe().checkpoint(&checkpoint), &target.admin().await?).await?;

        let (source, to) = (&self.source, &self.to);
        if let Some(count) = copier.copied_before() {
            let (copied, file) = (counted(count, "message"), checkpoint.display());
            note!("going on after the {copied} that {file} records; --restart starts over");
        }
        if !copier.keeps_queues() {
            note!(
                "warning: {source} and {to} have different numbers of queues. Each queue's order is kept, but \
                 an order key's new messages will not follow its copies"
            );
        }
        if self.until.as_ref().is_some_and(|(until, _)| *until > SystemTime::now()) {
            note!(
                "warning: --until is in the future. This copies what there is now; run it again for the rest"
            );
        }
        let left = copier.queues().iter().map(|queue| queue.offsets.end - queue.offsets.start).sum::<u64>();
        let bound = if self.selection.takes_all() { "" } else { "up to " };
        let more = if self.follow { ", and all that follow," } else { "" };
        let new = if copier.creates_topic() { "the new topic" } else { "topic" };
        note!("This copies {bound}{}{more} of topic {source} on {}", counted(left, "message"), with.target);
        note!("to {new} {to} on {target}.");
        if self.dry_run {
            return Table::new("from to first end messages", copier.queues().iter().map(queue_row))
                .print(style);
        }
        // It only adds messages, as `produce` does, so a script needs no --yes.
        if target::is_attended() {
            self.consent.confirm()?;
        }
        self.carry_out(copier, style).await
    }

    fn describe(&self) -> TopicCopy {
        let copy = TopicCopy::new(&self.source, &self.to).filter(self.selection.filter());
        let copy = self.until.iter().fold(copy, |copy, (time, _)| copy.until(*time));
        let copy = copy.follow(self.follow).restart(self.restart);
        match self.from.0 {
            Position::First => copy,
            Position::Last => copy.since(SystemTime::now()),
            Position::Time(time) => copy.since(time),
        }
    }

    /// Times count as they were typed, so that `--from '1h ago'` is the same copy a minute later.
    fn usual_checkpoint(&self, source: &Target, target: &Target) -> Result<PathBuf> {
        let folder = usual_folder("XDG_STATE_HOME", ".local/state").ok_or_else(|| {
            Failure::Usage("there is no home folder to keep the copy's place in; add --checkpoint".into())
        })?;
        let (topics, until) = ([&self.source, &self.to], self.until.as_ref().map(|(_, text)| text));
        let parts = row![source.identity(), target.identity(), topics, self.from.1, until, self.selection];
        let hash = crc32fast::hash(serde_json::Value::from(parts).to_string().as_bytes());
        let name = self.source.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        Ok(folder.join(format!("copy-{name:.60}-{hash:08x}.json")))
    }

    async fn carry_out(&self, copier: Copier, style: Style) -> Result {
        let bar =
            ProgressStyle::with_template("{bar:30} {percent:>3}%  {msg}").expect("the template is valid");
        let (bar, interrupted) = (ProgressBar::new(1).with_style(bar), interrupt::listen()?);
        let (mut told_at, mut told, mut last) = (Instant::now(), 0, CopyProgress::default());
        let report = |progress: &CopyProgress| {
            let CopyProgress { copied, left, warnings, .. } = progress;
            warnings.iter().for_each(|warning| bar.suspend(|| note!("warning: {warning}")));
            let text = format!("{} copied, {} left", thousands(*copied), thousands(*left));
            if bar.is_hidden() && told_at.elapsed() >= PROGRESS_INTERVAL && told != *copied {
                (told_at, told) = (Instant::now(), *copied);
                note!("{text}");
            }
            bar.set_length(copied + left);
            bar.set_position(*copied);
            bar.set_message(text);
            last.clone_from(progress);
        };
        let ran = copier.run(interrupted.cancelled(), report).await;
        bar.finish_and_clear();

        let CopyProgress { copied, left, lost, .. } = last;
        if style.json {
            Table::new("from to copied left lost", [row![self.source, self.to, copied, left, lost]])
                .print(style)?;
        }
        let summary = format!("copied {} to {}", counted(copied, "message"), self.to);
        let again = "run the same command to go on";
        match ran {
            Err(error) => failed(format!("{error}; {summary} before that; {again}")),
            Ok(_) if lost > 0 => {
                failed(format!("{} had expired or were damaged; {summary}", counted(lost, "message")))
            }
            Ok(_) if left > 0 && !self.follow => {
                failed(format!("interrupted with {} left; {summary}; {again}", thousands(left)))
            }
            Ok(_) => {
                note!("{summary}");
                Ok(())
            }
        }
    }
}

fn queue_row(QueueCopy { from, to, offsets, .. }: &QueueCopy) -> Vec<serde_json::Value> {
    row![
        parse::short_name(from),
        parse::short_name(to),
        offsets.start,
        offsets.end,
        offsets.end - offsets.start
    ]
}
