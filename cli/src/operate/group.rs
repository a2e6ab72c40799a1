//! `liftmq group`.

use std::collections::BTreeSet;

use clap::{Args, Subcommand};
use liftmq::admin::{GroupSettings, MemberInfo, SubscriptionInfo, is_system_group};

use super::mode::Mode;
use super::reset::{CopyOffsets, ResetCommand};
use super::status::{self, ACTIVITY, HEALTH};
use super::{Consent, Operator};
use crate::failure::{Result, usage};
use crate::table::{Style, Table};
use crate::text::{self, counted};

#[derive(Args)]
pub struct Group {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    style: Style,
}

#[derive(Subcommand)]
enum Command {
    /// Create a group on every broker
    Create(Changes),
    /// List the groups
    List {
        /// Include RocketMQ's own groups
        #[arg(short, long)]
        all: bool,
    },
    /// Show a group's settings, members, queues and failures
    Describe {
        /// The group
        group: String,
    },
    /// Change a group's settings, and keep those that are not named
    Update(Changes),
    /// Show how far a group is behind in each queue, or list all groups with the worst first
    Lag {
        /// The group [default: a line for each]
        group: Option<String>,
        /// Only this topic
        #[arg(short, long)]
        topic: Option<String>,
    },
    /// Move a group's offsets, backwards or forwards
    Reset(ResetCommand),
    /// Give a group the offsets of another
    CopyOffsets(CopyOffsets),
    /// Show or set whether 5.x brokers tell a group to pull or to pop
    Mode(Mode),
    /// Delete a group and its offsets
    Delete {
        /// The group
        group: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
struct Changes {
    /// The group
    group: String,
    /// Retries before a dead letter, for members with no limit of their own [in a new group: 16]
    #[arg(long, value_name = "N")]
    max_retries: Option<u32>,
    /// Whether the brokers give its members messages
    #[arg(long, value_name = "BOOL")]
    enabled: Option<bool>,
    /// Whether its members may consume in broadcast mode
    #[arg(long, value_name = "BOOL")]
    may_broadcast: Option<bool>,
}

impl Changes {
    async fn apply(&self, with: &Operator, verb: &str) -> Result {
        let mut settings =
            self.max_retries.into_iter().fold(GroupSettings::new(), GroupSettings::max_retries);
        settings = self.enabled.into_iter().fold(settings, GroupSettings::enabled);
        settings = self.may_broadcast.into_iter().fold(settings, GroupSettings::may_broadcast);
        with.admin.update_group(&self.group, &settings).await?;
        note!("{verb} group {}", self.group);
        Ok(())
    }
}

impl Group {
    pub async fn run(self, with: &Operator) -> Result {
        match self.command {
            Command::Create(changes) => changes.apply(with, "set up").await,
            Command::List { all } => list(with, all, self.style).await,
            Command::Describe { group } => describe(with, &group, self.style).await,
            Command::Update(Changes { max_retries: None, enabled: None, may_broadcast: None, .. }) => {
                usage("name a change: --max-retries, --enabled or --may-broadcast")
            }
            Command::Update(changes) => {
                with.require_group(&changes.group).await?;
                changes.apply(with, "updated").await
            }
            Command::Lag { group: Some(group), topic } => {
                status::lag(with, &group, topic.as_deref(), self.style).await
            }
            Command::Lag { group: None, topic } => {
                status::lag_of_all(with, topic.as_deref(), self.style).await
            }
            Command::CopyOffsets(copy) => copy.run(with, self.style).await,
            Command::Mode(mode) => mode.run(with, self.style).await,
            Command::Reset(reset) => reset.run(with, self.style).await,
            Command::Delete { group, consent } => delete(with, &group, &consent).await,
        }
    }
}

async fn list(with: &Operator, all: bool, style: Style) -> Result {
    let mut groups = with.take(with.admin.groups().await)?;
    groups.retain(|group| all || !is_system_group(group));
    super::print_names("group", &groups, style)
}

fn shown(subscriptions: &[SubscriptionInfo]) -> Vec<String> {
    subscriptions.iter().map(ToString::to_string).collect()
}

async fn describe(with: &Operator, group: &str, style: Style) -> Result {
    let (exists, settings, status) = tokio::join!(
        with.require_group(group),
        with.admin.describe_group(group),
        with.admin.group_status(group, None)
    );
    let ((), settings, status) = (exists?, with.take(settings)?, with.take(status)?);
    let (membership, queues) = (&status.membership, status::queue_table(&status, false));
    let brokers = (settings.iter())
        .map(|info| row![info.broker, info.enabled, info.may_broadcast, info.max_retries, info.retry_queues]);
    let brokers = Table::new("broker enabled may_broadcast max_retries retry_queues", brokers);
    let members =
        membership.members.iter().map(|MemberInfo { client_id, address, language, report, .. }| {
            let report = report.as_ref().ok();
            let queues = report.map(|report| match style.json {
                true => report.queues.iter().map(ToString::to_string).collect(),
                false => serde_json::Value::from(report.queues.len()),
            });
            let row =
                row![client_id, address, language, queues, report.map(|report| shown(&report.subscriptions))];
            [row, status::activity_cells(report.and_then(|report| report.activity(None)))].concat()
        });
    let members = Table::new("client_id address language queues subscriptions", members).and(ACTIVITY);
    let mode = match (membership.members.is_empty(), membership.broadcasts, membership.pops) {
        (true, ..) => "offline",
        (_, true, _) => "broadcast",
        (_, _, true) => "pop",
        _ => "clustering",
    };
    let subscriptions = shown(&membership.subscriptions);
    if style.json {
        let mut whole =
            row![group, mode, subscriptions, brokers.to_json(), members.to_json(), queues.to_json()];
        whole.extend(row![status.lag(), status::seconds(status.oldest_age())]);
        whole.extend(status::health_cells(&status));
        let columns = "group mode subscriptions brokers members queues lag oldest_age_s";
        return Table::new(columns, [whole]).and(HEALTH).print(style);
    }
    let tables =
        [(brokers, settings.len()), (members, membership.members.len()), (queues, status.queues.len())];
    for (table, _) in tables.into_iter().filter(|(_, rows)| *rows > 0) {
        text::write(format!("{}\n", table.render()).as_bytes())?;
    }
    match membership.members.len() {
        0 => say!("No member is online."),
        count => say!(
            "{} in {mode} mode. The brokers go by: {}",
            counted(count, "member"),
            subscriptions.join(", ")
        ),
    }?;
    say!("{}", status::summary(&status))
}

async fn delete(with: &Operator, group: &str, consent: &Consent) -> Result {
    with.require_group(group).await?;
    let (lags, membership) = tokio::try_join!(with.admin.lag(group, None), with.admin.members(group))?;
    let topics: BTreeSet<_> = lags.value.iter().map(|lag| lag.queue.topic()).collect();
    let mut plan = format!("This deletes group {group}");
    if !topics.is_empty() {
        plan += &format!(", and its offsets on {}", Vec::from_iter(topics).join(", "));
    }
    if !membership.value.members.is_empty() {
        let members = counted(membership.value.members.len(), "live member");
        plan += &format!(". It has {members}, whose heartbeats may create it again");
    }
    consent.ask(with, &(plan + "."))?;
    with.admin.delete_group(group).await?;
    note!("deleted group {group}; its retry and dead-letter topics stay");
    Ok(())
}
