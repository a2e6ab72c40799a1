//! Drivers for the programs in `peers/`, whose README lists every option and operation.

mod clients;
mod message;

use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, Command};
use tokio::sync::mpsc;

pub use self::clients::{PeerConsumer, PeerProducer};
pub use self::message::{Outgoing, PeerMessage, PeerReceipt};
use crate::{Cluster, Process};

/// A process that runs Apache's Java or Go client. It is killed when its last handle is dropped.
#[derive(Clone)]
pub struct Peer {
    cluster: Cluster,
    pipe: Arc<tokio::sync::Mutex<Pipe>>,
    events: Arc<Mutex<Vec<Value>>>,
}

struct Pipe {
    process: Process,
    commands: ChildStdin,
    answers: mpsc::UnboundedReceiver<Value>,
    last_id: u64,
}

impl Cluster {
    /// Starts the Java client of the cluster's own version.
    pub fn java(&self) -> Peer {
        self.java_with(self.name_server(), &[])
    }

    /// Starts Java with JVM flags, or behind an interposer or a proxy.
    pub fn java_with(&self, name_server: &str, jvm_flags: &[&str]) -> Peer {
        Peer::start(
            self,
            Process::script("java-peer").args([self.target().version(), name_server]).args(jvm_flags),
        )
    }

    /// Starts Apache's Java client for gRPC, with its default TLS. Give it a proxy's or a relay's address.
    pub fn java_grpc(&self, grpc_address: &str) -> Peer {
        Peer::start(self, Process::script("grpc-peer").arg(grpc_address))
    }

    pub fn go(&self) -> Peer {
        Peer::start(self, Process::script("go-peer").arg(self.name_server()))
    }
}

impl Peer {
    fn start(cluster: &Cluster, command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let commands = process.child.stdin.take().expect("stdin is piped");
        let mut lines = BufReader::new(process.child.stdout.take().expect("stdout is piped")).lines();
        let (answer, answers) = mpsc::unbounded_channel();
        let events = Arc::new(Mutex::new(Vec::new()));
        let seen = events.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                // A killed peer can leave half a line.
                let Ok(value) = serde_json::from_str::<Value>(&line) else { break };
                if value.get("event").is_some() {
                    seen.lock().push(value);
                } else if answer.send(value).is_err() {
                    break;
                }
            }
        });
        let pipe = Arc::new(Pipe { process, commands, answers, last_id: 0 }.into());
        Self { cluster: cluster.clone(), pipe, events }
    }

    /// Runs any operation. An error is the peer's own account of what went wrong.
    pub async fn try_call<T: DeserializeOwned>(&self, op: &str, arguments: Value) -> Result<T, String> {
        let mut pipe = self.pipe.lock().await;
        pipe.last_id += 1;
        let id = pipe.last_id;
        let line = format!("{}\n", merged(arguments, json!({ "id": id, "op": op })));
        pipe.commands.write_all(line.as_bytes()).await.expect("the peer is running");
        let mut answer = loop {
            let answer = pipe.answers.recv().await.unwrap_or_else(|| panic!("the peer died during {op}"));
            // Any other belongs to a call that was dropped.
            if answer["id"] == id {
                break answer;
            }
        };
        match answer["error"].as_str() {
            Some(error) => Err(error.to_owned()),
            None => Ok(T::deserialize(answer["ok"].take()).unwrap_or_else(|error| panic!("{op}: {error}"))),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, op: &str, arguments: Value) -> T {
        self.try_call(op, arguments).await.unwrap_or_else(|error| panic!("the peer's {op} failed: {error}"))
    }

    /// The events so far for which `keep` is true.
    pub fn events<T: DeserializeOwned>(&self, keep: impl Fn(&Value) -> bool) -> Vec<T> {
        let decode = |event| T::deserialize(event).expect("the event decodes");
        self.events.lock().iter().filter(|event| keep(event)).map(decode).collect()
    }

    /// Sends SIGKILL. Its events can still be read.
    pub async fn kill(&self) {
        self.pipe.lock().await.process.kill().await;
    }
}

/// `base` with the members of `more`.
fn merged(mut base: Value, more: Value) -> Value {
    let Value::Object(more) = more else { panic!("options are a JSON object, not {more}") };
    base.as_object_mut().expect("options are a JSON object").extend(more);
    base
}
