//! Consumers in processes of their own, which get SIGKILL.

use std::collections::BTreeSet;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::ChildStdout;

use super::*;

behaviour!(a_message_that_cannot_be_handed_back_survives_a_kill, kills_under_load_lose_nothing);

/// A running `test-consumer`.
pub struct Child {
    process: Process,
    output: Lines<BufReader<ChildStdout>>,
    handled: Vec<String>,
}

impl Child {
    pub async fn start(stage: &Stage, mode: &str) -> Self {
        let mut command = Process::command(env!("CARGO_BIN_EXE_test-consumer"));
        command.args([&stage.net.address(), &stage.group, &stage.topic, mode]);
        let mut process = Process::spawn(command.stdout(Stdio::piped()));
        let output = BufReader::new(process.child.stdout.take().unwrap()).lines();
        let mut child = Self { process, output, handled: Vec::new() };
        child.read_until(|lines| lines.last().is_some_and(|line| line == "started")).await;
        child.handled.pop();
        child
    }

    async fn read_until(&mut self, is_enough: impl Fn(&[String]) -> bool) {
        while !is_enough(&self.handled) {
            let line = within("the consumer prints", self.output.next_line()).await;
            self.handled.push(line.unwrap().expect("the consumer is running"));
        }
    }

    /// Returns all that it had handled.
    pub async fn kill(&mut self) -> Vec<String> {
        self.process.kill().await;
        while let Some(line) = self.output.next_line().await.unwrap() {
            self.handled.push(line);
        }
        std::mem::take(&mut self.handled)
    }

    /// The most resident memory that it has had, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.child.id().unwrap()));
        let status = status.unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak.unwrap().trim().parse::<usize>().unwrap() << 10
    }
}

async fn a_message_that_cannot_be_handed_back_survives_a_kill(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["first", "A", "last"]).await;
    stage.net.on(SENDS.into_iter().chain([SendBack::CODE])).answer(code::SYSTEM_ERROR);
    let mut child = Child::start(&stage, "fail-a").await;
    child.read_until(|lines| lines.iter().filter(|line| *line == "A").count() >= 3).await;
    stage.await_committed(1).await;
    stays("the commit is held", A_WHILE, async || stage.committed().await == 1).await;
    child.kill().await;

    let _consumer = stage.push().started().await;
    assert_eq!(stage.seen.await_sorted(2).await, ["A", "last"]);
}

async fn kills_under_load_lose_nothing(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 1).await;
    stage.flood(BROKER_A, 0, 0..1000).await;
    stage.flood(BROKER_B, 0, 1000..2000).await;
    let mut handled = BTreeSet::new();
    for _ in 0..3 {
        let mut child = Child::start(&stage, "concurrent").await;
        child.read_until(|lines| lines.len() >= 300).await;
        handled.extend(child.kill().await);
    }
    let _consumer = stage.push().started().await;
    stage.await_committed(2000).await;
    handled.extend(stage.seen.texts());
    assert_eq!(handled, BTreeSet::from_iter(texts(0..2000)));
}
