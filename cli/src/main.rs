//! The `liftmq` command: a thin shell over the client and the embedded cluster.

#[macro_use]
mod text;

mod connection;
mod consume;
mod demo;
mod failure;
mod interrupt;
mod json;
mod parse;
mod produce;
mod serve;
mod time;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::connection::Connection;
use crate::failure::Result;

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
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    async fn run(self) -> Result {
        let connection = &self.connection;
        match self.command {
            Command::Demo(command) => command.run().await,
            Command::Serve(command) => command.run().await,
            Command::Produce(command) => command.run(connection).await,
            Command::Consume(command) => command.run(connection).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "liftmq", &mut script);
                text::write(&script)
            }
        }
    }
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
