//! `liftmq cluster`.

use clap::Args;
use liftmq::admin::BrokerInfo;

use super::Operator;
use crate::failure::{Result, failed};
use crate::table::{Style, Table};

#[derive(Args)]
pub struct Cluster {
    #[command(flatten)]
    style: Style,
}

/// One of a broker's figures. A rate comes as three averages, of which the first is the most recent.
pub fn figure(broker: &BrokerInfo, names: &[&str]) -> Option<f64> {
    let status = broker.status.as_ref().ok()?;
    names.iter().find_map(|name| status.get(*name))?.split_whitespace().next()?.parse().ok()
}

pub fn disk_percent(broker: &BrokerInfo) -> Option<u64> {
    figure(broker, &["commitLogDiskRatio"]).map(|share| (share * 100.0).round() as u64)
}

impl Cluster {
    pub async fn run(self, with: &Operator) -> Result {
        let brokers = with.admin.brokers().await?;
        let rows = brokers.iter().map(|broker| {
            let rate = |names| figure(broker, names).map(|rate| rate.round() as u64);
            // 4.9 spells it with one r.
            let (rate_in, rate_out) = (rate(&["putTps"]), rate(&["getTransferredTps", "getTransferedTps"]));
            let BrokerInfo { cluster, name, id, address, status, .. } = broker;
            row![
                cluster,
                name,
                id,
                address,
                status.is_ok(),
                broker.version(),
                rate_in,
                rate_out,
                disk_percent(broker)
            ]
        });
        Table::new("cluster broker id address up version in_per_s out_per_s disk_percent", rows)
            .print(self.style)?;
        let failure =
            |broker: &BrokerInfo| Some(format!("broker {}: {}", broker.name, broker.status.as_ref().err()?));
        let failures: Vec<_> = brokers.iter().filter_map(failure).collect();
        if failures.is_empty() { Ok(()) } else { failed(failures.join("; ")) }
    }
}
