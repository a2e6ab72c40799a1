//! What the commands that operate a cluster share.

pub mod cluster;
pub mod dlq;
pub mod group;
pub mod message;
mod reset;
pub mod system;
pub mod topic;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};

use clap::Args;
use liftmq::Admin;
use liftmq::admin::{Missing, Partial};

use crate::connection::Connection;
use crate::failure::{Result, failed, usage};
use crate::table::{Style, Table};
use crate::text;

/// An admin, and the brokers that have failed to answer it.
pub struct Operator {
    pub admin: Admin,
    missing: RefCell<BTreeMap<String, Missing>>,
}

/// Runs a command, which prints what it can, and then fails it if a broker was missing.
pub async fn operate(connection: &Connection, command: impl AsyncFnOnce(&Operator) -> Result) -> Result {
    // Failed connections are not warned of, since each call reports its own.
    let admin = Admin::builder().client(&connection.client()?).on_event(drop).build()?;
    admin.start().await?;
    let operator = Operator { admin, missing: RefCell::default() };
    let result = command(&operator).await;
    let missing = operator.take_missing();
    missing.iter().for_each(|missing| note!("warning: {missing}"));
    result?;
    let names: Vec<_> = missing.iter().map(|missing| missing.broker.as_str()).collect();
    if names.is_empty() {
        Ok(())
    } else {
        failed(format!("the result is incomplete without {}", names.join(", ")))
    }
}

impl Operator {
    /// The part that came, remembering who did not answer.
    pub fn take<T>(&self, answer: Result<Partial<T>, liftmq::Error>) -> Result<T, liftmq::Error> {
        let Partial { value, missing, .. } = answer?;
        self.missing
            .borrow_mut()
            .extend(missing.into_iter().map(|missing| (missing.broker.clone(), missing)));
        Ok(value)
    }

    pub fn take_missing(&self) -> Vec<Missing> {
        self.missing.take().into_values().collect()
    }

    /// The applications' groups, or those of them that read `topic`.
    pub async fn user_groups(&self, topic: Option<&str>) -> Result<Vec<String>, liftmq::Error> {
        let mut groups = match topic {
            Some(topic) => self.take(self.admin.topic_groups(topic).await)?,
            None => self.take(self.admin.groups().await)?,
        };
        groups.retain(|group| !system::is_group(group));
        Ok(groups)
    }

    /// Brokers answer for any name as for a group that has read nothing, which would hide a slip.
    pub async fn has_group(&self, group: &str) -> Result<bool, liftmq::Error> {
        Ok(!self.take(self.admin.describe_group(group).await)?.is_empty()
            || !self.take(self.admin.lag(group, None).await)?.is_empty())
    }

    pub async fn require_group(&self, group: &str) -> Result {
        if self.has_group(group).await? { Ok(()) } else { failed(format!("group {group} does not exist")) }
    }
}

/// One a line and with no heading, for pipes.
fn print_names(column: &'static str, names: &[String], style: Style) -> Result {
    if style.json {
        return Table::new(column, names.iter().map(|name| row![name])).print(style);
    }
    text::write(names.iter().map(|name| text::escape(name) + "\n").collect::<String>().as_bytes())
}

#[derive(Args)]
pub struct Consent {
    /// Go ahead without asking
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    /// Says what is about to happen, and returns only if it may.
    pub fn ask(&self, plan: &str) -> Result {
        note!("{plan}");
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return usage("nothing was changed; to go ahead without a terminal, add --yes");
        }
        io::stderr().write_all(b"Go ahead? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            Ok(())
        } else {
            failed("nothing was changed")
        }
    }
}
