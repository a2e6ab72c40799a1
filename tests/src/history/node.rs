//! A producer or a pair of consumers, in a process whose lines go into the history.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::History;
use super::workload::Workload;
use crate::{Process, within};

/// Which client the nodes run.
#[derive(Clone, Debug)]
pub enum Program {
    /// The path of the `reliability` binary.
    Liftmq(PathBuf),
    Java {
        version: String,
    },
}

/// What all the nodes of a trial have in common.
pub(super) struct Launcher {
    pub program: Program,
    pub workload: Workload,
    pub history: Arc<Mutex<History>>,
}

pub(super) struct Node {
    pub process: Process,
    reader: JoinHandle<()>,
}

impl Launcher {
    /// Returns once the `producer` or `consumer` has started.
    pub async fn start(&self, role: &str) -> Node {
        let mut command = match &self.program {
            Program::Liftmq(path) => Process::command(path),
            Program::Java { .. } => Process::script("java-peer"),
        };
        match &self.program {
            Program::Liftmq(_) => command.arg(role),
            Program::Java { version } => command.args([version, &self.workload.name_server]),
        };
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut output = BufReader::new(process.child.stdout.take().expect("stdout is piped"));
        let (history, (ready, is_ready)) = (self.history.clone(), oneshot::channel());
        let reader = tokio::spawn(async move {
            let (mut ready, mut line) = (Some(ready), String::new());
            // A killed node can leave half a line.
            while output.read_line(&mut line).await.is_ok() && line.pop() == Some('\n') {
                match ready.take_if(|_| line == "ready") {
                    Some(ready) => _ = ready.send(()),
                    None => history.lock().add(&line).unwrap_or_else(|| panic!("a node printed {line:?}")),
                }
                line.clear();
            }
        });
        let mut node = Node { process, reader };
        node.tell(&json!({ "op": "run_node", "role": role, "workload": self.workload }).to_string()).await;
        within("a node starts", is_ready).await.expect("the node starts");
        node
    }
}

impl Node {
    pub async fn tell(&mut self, line: &str) {
        let input = self.process.child.stdin.as_mut().expect("stdin is piped");
        input.write_all(format!("{line}\n").as_bytes()).await.expect("the node is running");
    }

    pub async fn kill(mut self) {
        assert!(self.process.child.try_wait().unwrap().is_none(), "a node ended by itself");
        self.process.kill().await;
        self.reader.await.expect("its lines were read");
    }

    /// Ends its input, at which it shuts down.
    pub async fn stop(mut self) {
        let status = within("a node shuts down", self.process.child.wait()).await.unwrap();
        assert!(status.success(), "a node ended with {status}");
        self.reader.await.expect("its lines were read");
    }
}
