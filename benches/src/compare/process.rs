use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cases::Client;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/apache/rocketmq");

/// A child that is killed when this is dropped.
pub struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

/// A program that `benches/compare` has built, by its path from this one.
fn beside(path: &str) -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?.with_file_name(path)))
}

impl Process {
    pub fn driver(client: Client, arguments: &[String]) -> Result<Self> {
        let own =
            |words: &[&str]| Self::spawn(Command::new(std::env::current_exe()?).args(words).args(arguments));
        match client {
            Client::Liftmq
                if arguments.iter().any(|word| word == "--secure" || word.starts_with("grpc:")) =>
            {
                own(&["liftmq"])
            }
            Client::Liftmq => Self::spawn(beside("liftmq-drive")?.args(arguments)),
            Client::LiftmqTelemetry => own(&["liftmq", "--metrics"]),
            Client::Rust => Self::spawn(beside("../rust-bench/release/rust-bench")?.args(arguments)),
            Client::Bare => own(&["bare"]),
            Client::Java => Self::versioned("java-bench", arguments),
            Client::JavaGrpc => Self::spawn(Command::new(SCRIPT).arg("grpc-bench").args(arguments)),
            Client::Go => Self::spawn(Command::new(SCRIPT).arg("go-bench").args(arguments)),
        }
    }

    /// A subcommand of the script that takes the RocketMQ version first.
    pub fn versioned(subcommand: &str, arguments: &[String]) -> Result<Self> {
        let version = std::env::var("LIFTMQ_APACHE_VERSION").context("start this through benches/compare")?;
        Self::spawn(
            Command::new(SCRIPT)
                .env("LIFTMQ_APACHE_PROFILE", "bench")
                .args([subcommand, &version])
                .args(arguments),
        )
    }

    fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("stdout is piped")?);
        Ok(Self { child, output })
    }

    pub fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "the process ended");
        Ok(line)
    }

    pub fn ask(&mut self, line: &str) -> Result<String> {
        writeln!(self.child.stdin.as_mut().context("stdin is piped")?, "{line}")?;
        self.read_line()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
