//! `liftmq producers`.

use clap::Args;

use super::Operator;
use crate::failure::Result;
use crate::table::{Style, Table};

#[derive(Args)]
pub struct Producers {
    /// Only this producer group, which brokers before 4.9.4 need
    group: Option<String>,
    #[command(flatten)]
    style: Style,
}

impl Producers {
    pub async fn run(self, with: &Operator) -> Result {
        let producers = with.take(with.admin.producers(self.group.as_deref()).await)?;
        let rows =
            producers.iter().map(|one| row![one.group, one.client_id, one.broker, one.address, one.language]);
        Table::new("group client_id broker address language", rows).print(self.style)
    }
}
