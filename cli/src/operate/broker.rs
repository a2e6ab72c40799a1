//! `liftmq broker`.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Args, Subcommand};
use liftmq::admin::{BrokerSettings, ReplicaInfo, ReplicationMode, SettingChange};

use super::drain::Drain;
use super::{Consent, Operator};
use crate::failure::{Result, failed};
use crate::table::{Style, Table};
use crate::text::counted;

#[derive(Args)]
pub struct Broker {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    style: Style,
}

#[derive(Subcommand)]
enum Command {
    /// Show brokers' own figures
    Status(Show),
    /// Show brokers' settings
    Config(Show),
    /// Change brokers' settings
    Set(Set),
    /// Close a broker to new messages, and watch until its readers have emptied it
    Drain(Drain),
    /// Open a drained broker again
    Undrain {
        /// The broker
        broker: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show how far each replica is behind, and whether it is in sync
    Replicas,
}

#[derive(Args)]
struct Show {
    /// Only those whose names contain one of these, in any case
    names: Vec<String>,
    /// Only this broker's servers, or the one at this address; repeatable
    #[arg(short, long, value_name = "NAME|ADDR")]
    broker: Vec<String>,
    /// Only those in which the servers differ
    #[arg(short, long)]
    diff: bool,
}

#[derive(Args)]
#[command(
    after_help = "A broker writes the change to its file, and acts on some settings only when it next starts."
)]
struct Set {
    /// The settings, by Apache's names
    #[arg(required = true, value_name = "NAME=VALUE", value_parser = assignment)]
    settings: Vec<(String, String)>,
    /// Only on this broker's servers, or the one at this address; repeatable [default: all]
    #[arg(short, long, value_name = "NAME|ADDR")]
    broker: Vec<String>,
    /// Show what would change, and stop
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

/// The value may be empty.
fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.into())).ok_or("it needs an =")
}

/// A server's broker, id and address, and its table.
type Listed = (String, i64, String, BTreeMap<String, String>);

impl Broker {
    pub async fn run(self, with: &Operator) -> Result {
        match self.command {
            Command::Status(show) => show.status(with, self.style).await,
            Command::Config(show) => {
                let mut configs = with.admin.broker_configs().await?;
                configs
                    .missing
                    .retain(|missing| show.broker.is_empty() || show.broker.contains(&missing.broker));
                let configs = with.take(Ok(configs))?.into_iter();
                show.print(
                    configs.map(|one| (one.broker, one.id, one.address, one.settings)).collect(),
                    self.style,
                )
            }
            Command::Set(set) => set.run(with, self.style).await,
            Command::Drain(drain) => drain.run(with, self.style).await,
            Command::Undrain { broker, consent } => {
                consent
                    .ask(with, &format!("This opens {broker} to new messages, which moves order keys."))?;
                with.admin.set_broker_writable(&broker, true).await?;
                note!(
                    "opened {broker}; producers return to it with their next routes, by default within 30 s"
                );
                Ok(())
            }
            Command::Replicas => {
                let rows = with.take(with.admin.replicas().await)?.into_iter().map(replica_row);
                Table::new("broker id address mode up log_end bytes_behind in_sync", rows).print(self.style)
            }
        }
    }
}

fn replica_row(replica: ReplicaInfo) -> Vec<serde_json::Value> {
    let mode = match replica.mode {
        ReplicationMode::Async => "async",
        ReplicationMode::Sync => "sync",
        ReplicationMode::Controller => "controller",
        ReplicationMode::DLedger => "dledger",
        _ => "other",
    };
    let ReplicaInfo { broker, id, address, log_end, bytes_behind, is_in_sync, .. } = replica;
    row![broker, id, address, mode, log_end.is_some(), log_end, bytes_behind, is_in_sync]
}

impl Show {
    fn covers(&self, broker: &String, address: &String) -> bool {
        self.broker.is_empty() || self.broker.contains(broker) || self.broker.contains(address)
    }

    async fn status(&self, with: &Operator, style: Style) -> Result {
        let (mut listed, mut failures) = (Vec::new(), Vec::new());
        for server in
            with.admin.brokers().await?.into_iter().filter(|one| self.covers(&one.name, &one.address))
        {
            match server.status {
                Ok(status) => listed.push((server.name, server.id, server.address, status)),
                Err(error) => failures.push(format!("broker {}: {error}", server.name)),
            }
        }
        let printed = self.print(listed, style);
        if failures.is_empty() { printed } else { failed(failures.join("; ")) }
    }

    /// A row for each name and value, with the servers that have it. JSON has a line for each server.
    fn print(&self, mut servers: Vec<Listed>, style: Style) -> Result {
        servers.retain(|(broker, _, address, _)| self.covers(broker, address));
        let is_listed =
            |name: &&String| servers.iter().any(|(broker, _, address, _)| [broker, address].contains(name));
        if let Some(name) = self.broker.iter().find(|name| !is_listed(name)) {
            return failed(format!("no broker {name:?} has answered; `liftmq cluster` lists them"));
        }
        let mut names = BTreeSet::from_iter(servers.iter().flat_map(|(.., table)| table.keys()));
        let has = |name: &str, part: &String| name.to_lowercase().contains(&part.to_lowercase());
        if let Some(part) = self.names.iter().find(|part| !names.iter().any(|name| has(name, part))) {
            return failed(format!("no name contains {part:?}"));
        }
        names.retain(|name| self.names.is_empty() || self.names.iter().any(|part| has(name, part)));
        let mut rows = Vec::new();
        for name in names {
            let mut by_value = BTreeMap::<_, Vec<_>>::new();
            servers.iter().for_each(|server| by_value.entry(server.3.get(name)).or_default().push(server));
            if self.diff && by_value.len() < 2 {
                continue;
            }
            for (value, same) in by_value {
                if style.json {
                    rows.extend(
                        same.iter().map(|(broker, id, address, _)| row![name, broker, id, address, value]),
                    );
                } else if same.len() == servers.len() && servers.len() > 1 {
                    rows.push(row![name, "all", value]);
                } else {
                    let label = |(broker, id, ..): &&Listed| {
                        if *id == 0 { broker.clone() } else { format!("{broker}#{id}") }
                    };
                    rows.push(row![name, Vec::from_iter(same.iter().map(label)), value]);
                }
            }
        }
        Table::new(if style.json { "name broker id address value" } else { "name servers value" }, rows)
            .print(style)
    }
}

fn change_table(changes: &[SettingChange]) -> Table {
    let rows =
        changes.iter().map(|change| row![change.broker, change.address, change.name, change.from, change.to]);
    Table::new("broker address name from to", rows)
}

impl Set {
    async fn run(self, with: &Operator, style: Style) -> Result {
        let settings =
            self.settings.iter().fold(BrokerSettings::new(), |all, (name, value)| all.set(name, value));
        let settings = self.broker.iter().fold(settings, BrokerSettings::on_broker);
        let planned = with.admin.preview_update_brokers(&settings).await?;
        if planned.is_empty() {
            note!("nothing to change");
            return Ok(());
        }
        if self.dry_run {
            return change_table(&planned).print(style);
        }
        let servers = BTreeSet::from_iter(planned.iter().map(|change| &change.address)).len();
        let plan = format!("This changes the settings of {}.", counted(servers, "server"));
        self.consent.ask_about(with, &change_table(&planned), &plan)?;
        change_table(&with.admin.update_brokers(&settings).await?).print(style)
    }
}
