//! The `liftmq` command: a thin shell over the client and the embedded cluster.

#[macro_use]
mod text;
#[macro_use]
mod table;

mod bench;
mod connection;
mod consume;
mod demo;
mod doctor;
mod failure;
mod interrupt;
mod json;
mod operate;
mod parse;
mod produce;
mod serve;
mod target;
mod time;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::connection::Connection;
use crate::failure::Result;
use crate::operate::{Operator, operate};

/// Produce, consume and operate Apache RocketMQ 4.9 and 5.x
#[derive(Parser)]
#[command(name = "liftmq", version, max_term_width = 110)]
#[command(
    after_help = "Data goes to stdout, and all else to stderr. Exit codes: 0 success, 1 failure, 2 bad usage."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Send and consume through an embedded cluster, check the result and print the rate
    Demo(demo::Demo),
    /// Run an in-memory cluster on loopback, for development
    Serve(serve::Serve),
    /// Send one message for each line of a file or of stdin
    Produce(produce::Produce),
    /// Print a topic's messages, one a line
    Consume(consume::Consume),
    /// Create, list, describe, update, copy and delete topics
    Topic(operate::topic::Topic),
    /// Manage consumer groups, see their lag and move their offsets
    Group(operate::group::Group),
    /// Find stored messages and their traces
    #[command(subcommand)]
    Message(operate::message::MessageCommand),
    /// List and replay dead letters
    #[command(subcommand)]
    Dlq(operate::dlq::DlqCommand),
    /// List the brokers
    Cluster(operate::cluster::Cluster),
    /// See and change brokers' settings, drain a broker, and check replicas
    Broker(operate::broker::Broker),
    /// List the producers that are connected
    Producers(operate::producers::Producers),
    /// Manage users and what they may do
    Acl(operate::acl::Acl),
    /// Export topics and groups as a file, and make a cluster match one
    #[command(subcommand)]
    Topology(operate::topology::TopologyCommand),
    /// Explain why messages are not flowing
    Doctor(doctor::Doctor),
    /// Watch rates and lag for each group and queue
    Top(top::Top),
    /// Put load on a topic, and report the rate and latencies
    Bench(bench::Bench),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Cli {
    async fn run(self) -> Result {
        let connection = &self.connection;
        match self.command {
            Command::Demo(command) => command.run().await,
            Command::Serve(command) => command.run().await,
            Command::Produce(command) => command.run(connection).await,
            Command::Consume(command) => command.run(connection).await,
            Command::Topic(command) => {
                on_cluster(connection, async |with| command.run(with, connection).await).await
            }
            Command::Group(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Message(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Dlq(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Broker(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Producers(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Acl(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Topology(command) => on_cluster(connection, async |with| command.run(with).await).await,
            Command::Top(command) => on_cluster(connection, async |with| command.run(with).await).await,
            // These two name the clusters themselves, and must also work where the name servers do not.
            Command::Cluster(command) => {
                operate(connection.as_set()?, async |with| command.run(with).await).await
            }
            Command::Doctor(command) => {
                operate(connection.as_set()?, async |with| command.run(with).await).await
            }
            Command::Bench(command) => command.run(connection).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "liftmq", &mut script);
                text::write(&script)
            }
        }
    }
}

async fn on_cluster(connection: &Connection, command: impl AsyncFnOnce(&Operator) -> Result) -> Result {
    operate(connection.target().await?, command).await
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let ran = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(cli.run());
        // A host name that is still being resolved must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    ran.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

#[test]
fn the_arguments_are_consistent() {
    Cli::command().debug_assert();
}
