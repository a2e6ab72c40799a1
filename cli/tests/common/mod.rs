//! Runs the real binary, with none of the caller's settings and never on the default address.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::process::Stdio;
use std::sync::LazyLock;

use liftmq_tests::{Cluster, Process, within};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};

pub const BINARY: &str = env!("CARGO_BIN_EXE_liftmq");

static STATE: LazyLock<String> = LazyLock::new(|| {
    format!("{}/state/{}", env!("CARGO_TARGET_TMPDIR"), jiff::Timestamp::now().as_nanosecond())
});

pub fn isolated(program: &str) -> Command {
    let mut command = Process::command(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("TZ", "UTC");
    command.env("XDG_CONFIG_HOME", env!("CARGO_TARGET_TMPDIR"));
    // No run may find the copies' checkpoints of an earlier one, whose names and ports may come again.
    command.env("XDG_STATE_HOME", &*STATE);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `liftmq` with the words of `line`, where `~` stands for a space within a word.
pub fn command(line: &str) -> Command {
    let mut command = isolated(BINARY);
    command.args(line.split_whitespace().map(|word| word.replace('~', " ")));
    command
}

/// The binary, pointed at one cluster.
pub struct Liftmq(pub String);

impl Liftmq {
    pub fn at(name_server: impl Into<String>) -> Self {
        Self(name_server.into())
    }

    pub fn command(&self, line: &str) -> Command {
        // A starved machine needs longer than the default.
        let timeout = if line.contains("--request-timeout") { "" } else { "--request-timeout 20s" };
        command(&format!("{line} -n {} {timeout}", self.0))
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::spawn(&mut self.command(line))
    }

    pub async fn run(&self, line: &str) -> Ended {
        self.spawn(line).end().await
    }

    /// Runs it on a pseudo-terminal, at which `typed` is typed. Stderr comes as part of stdout.
    pub async fn on_terminal(&self, line: &str, typed: &str) -> Ended {
        let line = format!("'{BINARY}' {line} -n {} --request-timeout 20s", self.0);
        let mut running = Running::spawn(isolated("script").args(["-qec", &line, "/dev/null"]));
        running.write(typed).await;
        let _open = running.stdin.take();
        running.end().await
    }

    pub async fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Ended {
        let mut running = self.spawn(line);
        let mut stdin = running.stdin.take().unwrap();
        // The command may rightly end without reading everything.
        tokio::join!(async move { stdin.write_all(input.as_ref()).await.ok() }, running.end()).1
    }
}

pub struct Running {
    pub process: Process,
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        Self {
            stdin: process.child.stdin.take(),
            stdout: process.child.stdout.take().map(BufReader::new),
            process,
        }
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.stdin.as_mut().unwrap().write_all(bytes.as_ref()).await.unwrap();
    }

    pub async fn line(&mut self) -> String {
        let mut line = String::new();
        let size = within("a line of output", self.stdout.as_mut().unwrap().read_line(&mut line)).await;
        assert_ne!(size.unwrap(), 0, "stdout ended");
        line.trim_end().to_owned()
    }

    /// Sends Ctrl-C, with stdin still open.
    pub async fn interrupt(mut self) -> Ended {
        let _open = self.stdin.take();
        self.process.signal("INT").await;
        self.end().await
    }

    pub async fn end(mut self) -> Ended {
        self.stdin = None;
        let (mut stdout, mut stderr) = (Vec::new(), String::new());
        let mut errors = self.process.child.stderr.take().unwrap();
        let reading = async {
            if let Some(output) = &mut self.stdout {
                output.read_to_end(&mut stdout).await.unwrap();
            }
        };
        tokio::join!(reading, errors.read_to_string(&mut stderr)).1.unwrap();
        Ended { code: self.process.child.wait().await.unwrap().code(), stdout, stderr }
    }
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout: {:.2000}\nstderr: {:.2000}", self.text(), self.stderr);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn complains(self, phrase: &str) -> Self {
        assert!(self.stderr.contains(phrase), "no {phrase:?} in stderr: {:.2000}", self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, phrase: &str) -> Self {
        assert!(
            self.text().contains(phrase),
            "no {phrase:?} in stdout: {:.2000}\n{}",
            self.text(),
            self.stderr
        );
        self
    }

    /// For `doctor --json`: it has found this fault, and no other.
    #[track_caller]
    pub fn finds(self, check: &str, phrase: &str) {
        let mut faults = self.json();
        faults.retain(|finding| finding["status"] == "fault");
        assert_eq!(
            columns(&faults, &["check"]),
            serde_json::json!([[check]]),
            "{}{}",
            self.text(),
            self.stderr
        );
        assert!(faults[0]["text"].as_str().unwrap().contains(phrase), "no {phrase:?} in {}", faults[0]);
        self.exits(1);
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub fn lines(&self) -> Vec<String> {
        self.text().lines().map(Into::into).collect()
    }

    pub fn sorted_lines(&self) -> Vec<String> {
        sorted(self.lines())
    }

    pub fn json(&self) -> Vec<Value> {
        self.lines().iter().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

pub fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

/// Bodies that sort in the order of their numbers.
pub fn numbered(numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| format!("m{number:06}")).collect()
}

/// The named fields of each object.
pub fn columns(objects: &[Value], names: &[&str]) -> Value {
    objects.iter().map(|object| names.iter().map(|name| object[name].clone()).collect::<Value>()).collect()
}

/// Returns a time after all that is stored so far, and before whatever is stored next.
pub async fn next_millisecond() -> String {
    tokio::time::sleep(std::time::Duration::from_millis(3)).await;
    let between = format!("{:.3}", jiff::Timestamp::now());
    tokio::time::sleep(std::time::Duration::from_millis(3)).await;
    between
}

/// Its fixed time limits include loading its own classes, which a starved machine does not manage in time.
pub async fn mqadmin(cluster: &Cluster, line: &str) -> String {
    loop {
        let output = cluster.mqadmin(&line.split(' ').collect::<Vec<_>>()).await;
        if !output.contains("RemotingTimeoutException") && !output.contains("RemotingConnectException") {
            return output;
        }
    }
}
