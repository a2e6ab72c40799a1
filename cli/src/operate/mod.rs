//! What the commands that operate a cluster share.

pub mod acl;
pub mod broker;
pub mod cluster;
mod copy;
pub mod dlq;
mod drain;
pub mod group;
pub mod message;
mod mode;
pub mod producers;
mod reset;
pub mod status;
pub mod topic;
pub mod topology;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};

use clap::Args;
use liftmq::Admin;
use liftmq::admin::{Missing, Partial, is_system_group};

use crate::failure::{Result, failed, usage};
use crate::table::{Style, Table};
use crate::target::{Target, answer_to};
use crate::text;

/// An admin, and the brokers that have failed to answer it.
pub struct Operator {
    pub admin: Admin,
    target: Target,
    missing: RefCell<BTreeMap<String, Missing>>,
}

/// Runs a command, which prints what it can, and then fails it if a broker was missing.
pub async fn operate(target: Target, command: impl AsyncFnOnce(&Operator) -> Result) -> Result {
    let operator = Operator { admin: target.admin().await?, target, missing: RefCell::default() };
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
        groups.retain(|group| !is_system_group(group));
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
    /// Says what is about to happen and where, since a setting may have come from anywhere, and returns only if
    /// it may.
    pub fn ask(&self, with: &Operator, plan: &str) -> Result {
        note!("{plan}");
        note!("On {}.", with.target);
        self.confirm()
    }

    /// Shows the details first, unless nobody is to be asked. The command prints them again once they are done.
    pub fn ask_about(&self, with: &Operator, details: &Table, plan: &str) -> Result {
        if !self.yes {
            io::stderr().write_all(details.render().as_bytes())?;
        }
        self.ask(with, plan)
    }

    fn confirm(&self) -> Result {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return usage("nothing was changed; to go ahead without a terminal, add --yes");
        }
        match answer_to("Go ahead? [y/N] ")?.to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => failed("nothing was changed"),
        }
    }
}
