//! `liftmq serve`.

use clap::Args;
use liftmq_nameserver_mock::MockCluster;

use crate::failure::{Result, failed};
use crate::interrupt;

#[derive(Args)]
#[command(
    after_help = "Prints the name server's address on stdout once it is ready, and runs until Ctrl-C. \
    It keeps nothing on disk, and is not for production."
)]
pub struct Serve {
    /// The name server's port; 0 picks a free one
    #[arg(short, long, default_value_t = 9876)]
    port: u16,
    /// How many brokers, up to 26
    #[arg(short, long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=26))]
    brokers: u8,
}

impl Serve {
    pub async fn run(self) -> Result {
        let interrupted = interrupt::listen()?;
        let started = MockCluster::builder().port(self.port).brokers(self.brokers.into()).start().await;
        let cluster = started.or_else(|error| {
            failed(format!("cannot serve on port {}: {error}; choose another with --port", self.port))
        })?;
        for broker in cluster.brokers() {
            note!("{} is on {}", broker.name(), broker.address());
        }
        note!("Messages are kept in memory only. Ctrl-C stops the cluster. The name server is on:");
        say!("{}", cluster.name_server())?;
        interrupted.cancelled().await;
        cluster.shutdown().await;
        Ok(())
    }
}
