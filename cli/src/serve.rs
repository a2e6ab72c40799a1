//! `liftmq serve`.

use clap::Args;
use liftmq_nameserver_mock::MockCluster;

use crate::failure::{Result, failed};
use crate::{interrupt, text};

const USUAL_GRPC_PORT: u16 = 8081;

#[derive(Args)]
#[command(
    after_help = "Once it is ready, prints the name server's address and then the gRPC proxy's on stdout, \
    and runs until Ctrl-C. It keeps nothing on disk, and is not for production."
)]
pub struct Serve {
    /// The name server's port; 0 picks a free one
    #[arg(short, long, default_value_t = 9876)]
    port: u16,
    /// The gRPC proxy's port; 0 picks a free one [default: 8081 if that is free and --port is not 0]
    #[arg(long, value_name = "PORT")]
    grpc_port: Option<u16>,
    /// How many brokers, up to 26
    #[arg(short, long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=26))]
    brokers: u8,
}

impl Serve {
    pub async fn run(self) -> Result {
        let interrupted = interrupt::listen()?;
        let builder = MockCluster::builder().port(self.port).brokers(self.brokers.into());
        let grpc_port = self.grpc_port.unwrap_or(if self.port == 0 { 0 } else { USUAL_GRPC_PORT });
        let mut started = builder.clone().proxy_port(grpc_port).start().await;
        // Many programs use 8081, and that must not stop a user who wants only the name server.
        if started.is_err() && self.grpc_port.is_none() {
            started = builder.start().await;
        }
        let cluster = started.or_else(|error| {
            failed(format!("cannot serve: {error}; choose another with --port or --grpc-port"))
        })?;
        for broker in cluster.brokers() {
            note!("{} is on {}", broker.name(), broker.address());
        }
        note!(
            "Messages are kept in memory only. Ctrl-C stops the cluster. The name server and the proxy are on:"
        );
        // In one write, so that a reader of only the first line does not break the pipe.
        text::write(format!("{}\n{}\n", cluster.name_server(), cluster.grpc_address()).as_bytes())?;
        interrupted.cancelled().await;
        cluster.shutdown().await;
        Ok(())
    }
}
