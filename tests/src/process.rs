//! Child processes that cannot outlive their test.

use std::ffi::OsStr;
use std::process::Stdio;

use tokio::process::{Child, Command};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/apache/rocketmq");

/// A child process. It is killed when dropped, and when the thread that spawned it ends.
pub struct Process {
    pub child: Child,
}

impl Process {
    /// A command to add arguments to and pass to [`spawn`](Self::spawn).
    pub fn command(program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub(crate) fn script(subcommand: &str) -> Command {
        let mut command = Self::command(SCRIPT);
        command.arg(subcommand);
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")) }
    }

    /// Sends SIGKILL and waits for the end.
    pub async fn kill(&mut self) {
        self.child.kill().await.expect("the child can be killed");
    }

    /// Sends the signal with this name, such as `STOP`, `CONT` or `TERM`.
    pub async fn signal(&self, name: &str) {
        let pid = self.child.id().expect("the child is running").to_string();
        let status = Command::new("kill").args(["-s", name, &pid]).status().await.expect("kill runs");
        assert!(status.success(), "cannot send SIG{name} to {pid}");
    }
}
