//! `liftmq group mode`.

use clap::{Args, ValueEnum};
use liftmq::admin::{ConsumeMode, ModeInfo};

use super::{Consent, Operator};
use crate::failure::{Result, usage};
use crate::table::{Style, Table};

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    Pull,
    Pop,
}

#[derive(Args)]
#[command(
    after_help = "The mode steers Java push consumers that leave rebalancing to the brokers, and no others."
)]
pub struct Mode {
    /// The group
    group: String,
    /// Only this topic
    #[arg(short, long)]
    topic: Option<String>,
    /// Change the mode
    #[arg(long, value_enum, ignore_case = true, requires = "topic")]
    set: Option<Choice>,
    /// With pop: how many other members each shares its queues with [default: all pop every queue]
    #[arg(long, value_name = "N", requires = "set")]
    shared: Option<u32>,
    #[command(flatten)]
    consent: Consent,
}

impl Mode {
    pub async fn run(self, with: &Operator, style: Style) -> Result {
        let group = &self.group;
        with.require_group(group).await?;
        if let (Some(choice), Some(topic)) = (self.set, &self.topic) {
            let (mode, verb) = match (choice, self.shared) {
                (Choice::Pull, Some(_)) => return usage("--shared goes only with --set pop"),
                (Choice::Pull, None) => (ConsumeMode::Pull, "pull"),
                (Choice::Pop, shared) => (ConsumeMode::Pop { shared: shared.unwrap_or(0) }, "pop"),
            };
            self.consent.ask(
                with,
                &format!("This tells group {group} to {verb} {topic}. Some messages may come twice."),
            )?;
            with.admin.set_consume_mode(group, topic, mode).await?;
        }
        let modes = with.take(with.admin.consume_modes(group, self.topic.as_deref()).await)?;
        let rows = modes.into_iter().map(|ModeInfo { topic, broker, mode, is_default, .. }| match mode {
            ConsumeMode::Pop { shared } => row![topic, broker, "pop", shared, is_default],
            _ => row![topic, broker, "pull", (), is_default],
        });
        Table::new("topic broker mode shared default", rows).print(style)
    }
}
