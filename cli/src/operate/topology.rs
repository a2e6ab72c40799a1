//! `liftmq topology`.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use liftmq::admin::{self, Change, ChangeKind, TopologyPlan};
use serde::Deserialize;

use super::{Consent, Operator};
use crate::connection::read_text;
use crate::failure::{Failure, Result, failed, usage};
use crate::table::{Style, Table};
use crate::text::{self, counted, some_of};

const MAX_FILE_BYTES: u64 = 16 * 1024 * 1024;

#[derive(Subcommand)]
pub enum TopologyCommand {
    /// Print the topics and groups with their settings, as TOML
    Export,
    /// Show what `apply` would change
    Diff {
        #[command(flatten)]
        wanted: Wanted,
        /// Exit 1 if anything would change
        #[arg(long)]
        exit_code: bool,
    },
    /// Create and change topics and groups to match a file
    Apply {
        #[command(flatten)]
        wanted: Wanted,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Wanted {
    /// A file as `export` writes it, or - for stdin
    file: PathBuf,
    /// Also delete the topics and groups that the file lacks, and let topics lose queues
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    style: Style,
}

fn read(path: &Path) -> Result<admin::Topology> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }

    let (text, name, known) = (read_text(path, MAX_FILE_BYTES)?, path.display(), admin::Topology::VERSION);
    let explain = |error: toml::de::Error| {
        let line = text::line_at(&text, error.span().map_or(0, |span| span.start));
        Failure::Usage(format!("{name}, line {line}: {:.300}", error.message()))
    };
    // A later version's settings would otherwise be reported as mistakes.
    match toml::from_str::<Versioned>(&text).map_err(explain)?.version {
        None => usage(format!("{name} needs `version = {known}` before its first table")),
        Some(found) if found != known => {
            usage(format!("{name} has version {found}, and this release reads {known}"))
        }
        Some(_) => toml::from_str(&text).map_err(explain),
    }
}

fn table(plan: &TopologyPlan) -> Table {
    let rows = plan.changes.iter().map(|Change { kind, name, brokers, differences, .. }| {
        row![kind.to_string(), name, brokers, Vec::from_iter(differences.iter().map(ToString::to_string))]
    });
    Table::new("change name brokers settings", rows)
}

impl Wanted {
    async fn plan(&self, with: &Operator) -> Result<TopologyPlan> {
        let plan = with.admin.plan_topology(&read(&self.file)?, self.prune).await?;
        if !plan.kept.is_empty() {
            note!("not in the file, and kept: {}", some_of(&plan.kept));
        }
        if plan.changes.is_empty() {
            note!("nothing to change on {}", with.target);
        }
        Ok(plan)
    }

    async fn apply(&self, with: &Operator, consent: &Consent) -> Result {
        let plan = self.plan(with).await?;
        if plan.changes.is_empty() {
            return Ok(());
        }
        let names = |is_chosen: fn(&&Change) -> bool| {
            let chosen = Vec::from_iter(plan.changes.iter().filter(is_chosen).map(|change| &change.name));
            (!chosen.is_empty()).then(|| some_of(chosen))
        };
        let shrunk = names(|change| change.drops_queues);
        if let (Some(topics), false) = (&shrunk, self.prune) {
            return failed(format!(
                "nothing was changed, as {topics} would lose queues, and so their messages; \
                 use `liftmq topic update`, or add --prune"
            ));
        }
        let mut question = format!("This makes {}.", counted(plan.changes.len(), "change"));
        for (names, loss) in [
            (shrunk, "puts messages out of reach in"),
            (names(|change| change.kind == ChangeKind::DeleteTopic), "deletes the messages of"),
            (names(|change| change.kind == ChangeKind::DeleteGroup), "deletes the offsets of"),
        ] {
            question.extend(names.map(|names| format!(" It {loss} {names}.")));
        }
        consent.ask_about(with, &table(&plan), &question)?;
        with.admin.apply_topology(&plan).await?;
        table(&plan).print(self.style)
    }
}

impl TopologyCommand {
    pub async fn run(self, with: &Operator) -> Result {
        match self {
            Self::Export => {
                let text = toml::to_string(&with.admin.topology().await?).expect("a topology is plain data");
                text.lines().try_for_each(|line| say!("{line}"))
            }
            Self::Diff { wanted, exit_code } => match wanted.plan(with).await? {
                plan if plan.changes.is_empty() => Ok(()),
                plan => {
                    table(&plan).print(wanted.style)?;
                    if exit_code {
                        failed(format!("found {}", counted(plan.changes.len(), "difference")))
                    } else {
                        Ok(())
                    }
                }
            },
            Self::Apply { wanted, consent } => wanted.apply(with, &consent).await,
        }
    }
}
