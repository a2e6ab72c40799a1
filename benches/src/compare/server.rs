use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use liftmq_remoting::protocol::command::{GetTopicStats, PutTopic, perm};
use liftmq_remoting::protocol::names;
use tempfile::TempDir;

use super::cases::{Case, Entrant};
use super::process::Process;
use super::{Options, distance};
use crate::drive::{Bare, Driver, Load, keyed};
use crate::shape::{self, Shape};
use crate::{sink, wire};

/// What a consumer finds on the broker: a whole number of the batches that fill it, on each of 8 queues.
const BACKLOG: u64 = 2 * 1024 * 1024;
/// Through a proxy a new group starts at the first message only while that is recent, and no round gets far.
const PROXY_BACKLOG: u64 = 256 * 1024;
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Sink,
    Broker,
    /// The same, started afresh for one body size, so that its store does not fill the disk.
    FreshBroker(usize),
    SyncFlushBroker,
    /// It has Java's push consumers pop.
    PopBroker,
    /// A broker behind a proxy in cluster mode.
    Proxy,
}

pub struct Server {
    pub kind: Kind,
    pub name_server: String,
    broker: String,
    /// Dropped before the folder that holds their files.
    _processes: Vec<Process>,
    folder: TempDir,
}

impl Server {
    pub fn start(kind: Kind, options: &Options) -> Result<Self> {
        if kind == Kind::Sink {
            let address = sink::start()?;
            return Ok(Self {
                kind,
                name_server: address.clone(),
                broker: address,
                _processes: Vec::new(),
                folder: tempfile::tempdir()?,
            });
        }
        let store = tempfile::tempdir()?;
        let folder = |name: &str| store.path().join(name).display().to_string();
        let (name_server, broker) = ("127.0.0.1:9876".to_owned(), "127.0.0.1:10911".to_owned());
        let setting = match kind {
            Kind::SyncFlushBroker => "flushDiskType=SYNC_FLUSH",
            Kind::PopBroker => "defaultMessageRequestMode=POP",
            _ => "flushDiskType=ASYNC_FLUSH",
        };
        let mut processes = vec![Process::versioned("namesrv", &[folder("namesrv"), "9876".into()])?];
        wait_for(|| wire::connect(&name_server))?;
        processes.push(Process::versioned(
            "broker",
            &[folder("broker"), wire::BROKER.into(), "10911".into(), name_server.clone(), setting.into()],
        )?);
        wait_for(|| wire::locate(&name_server, names::AUTO_CREATE_TOPIC))?;
        if kind == Kind::Proxy {
            let mut proxy =
                Process::versioned("proxy", &[folder("proxy"), name_server.clone(), "8080".into()])?;
            while !proxy.read_line()?.contains("startup successfully") {}
            processes.push(proxy);
        }

        let server = Self { kind, name_server, broker, _processes: processes, folder: store };
        server.create_topic("warm-up", 8)?;
        for settings in ["--batch 1 --in-flight 64", "--batch 32"] {
            server.send_bare("warm-up", settings, Duration::from_secs_f64(options.jvm_warmup_secs / 2.0))?;
        }
        Ok(server)
    }

    /// What clients are given.
    pub fn address(&self, is_far: bool) -> Result<String> {
        match self.kind {
            Kind::Proxy => Ok("grpc://127.0.0.1:8081".into()),
            _ if is_far => distance::name_server(9876, 10911),
            _ => Ok(self.name_server.clone()),
        }
    }

    /// The path of a JSON body that every driver reads.
    pub fn body_file(&self, size: usize) -> Result<String> {
        self.write("body.json", &shape::json(size))
    }

    /// The path of the sink's certificate.
    pub fn certificate_file(&self) -> Result<String> {
        self.write("sink.pem", &sink::certificate())
    }

    fn write(&self, name: &str, text: &str) -> Result<String> {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text)?;
        Ok(path.display().to_string())
    }

    /// The entrant's topic and, for a consumer on a real broker, how many messages it holds.
    pub fn prepare_topic(&self, case: &Case, entrant: &Entrant) -> Result<(String, Option<u64>)> {
        // These consumers stay up between rounds, and must not see each other's messages.
        let owner = if case.work == "latency" { format!("{:?}", entrant.client) } else { String::new() };
        let topic = sink::topic(&format!("{}{owner}", case.work), entrant.queues, case.size, case.shape);
        if self.kind == Kind::Sink {
            return Ok((topic, None));
        }
        self.create_topic(&topic, entrant.queues as i32)?;
        let has_backlog = case.work.starts_with("consume") || case.work == "pop";
        let backlog = if self.kind == Kind::Proxy { PROXY_BACKLOG } else { BACKLOG };
        if has_backlog && self.settled_count(&topic)? == 0 {
            if case.work == "consume-keyed" {
                keyed::fill(&self.name_server, &topic, case.size, backlog as u32)?;
            } else {
                let shape = if case.shape == Shape::App { "app" } else { "bare" };
                let message = format!("--shape {shape} --size {}", case.size);
                self.send_bare(
                    &topic,
                    &format!("--batch 256 --in-flight 4 --backlog {backlog} {message}"),
                    PATIENCE,
                )?;
            }
            // On a busy machine its indexing can pause for long enough to look finished.
            wait_for(|| {
                ensure!(self.settled_count(&topic)? == backlog, "the broker did not store the whole backlog");
                Ok(())
            })?;
        }
        Ok((topic, has_backlog.then_some(backlog)))
    }

    /// The messages that consumers can see in the topic, once that has stopped changing. A broker
    /// indexes after it acknowledges, and that work must not fall into the next client's round.
    pub fn settled_count(&self, topic: &str) -> Result<u64> {
        let count = || {
            let stats = wire::call(&self.broker, &GetTopicStats { topic: topic.into() })?.0;
            anyhow::Ok(stats.offset_table.0.iter().map(|(_, range)| range.max_offset as u64).sum::<u64>())
        };
        let mut last = count()?;
        loop {
            std::thread::sleep(Duration::from_millis(if self.kind == Kind::Sink { 0 } else { 150 }));
            if std::mem::replace(&mut last, count()?) == last {
                return Ok(last);
            }
        }
    }

    fn create_topic(&self, topic: &str, queues: i32) -> Result<()> {
        let request = PutTopic {
            topic: topic.into(),
            default_topic: names::AUTO_CREATE_TOPIC.into(),
            read_queues: queues,
            write_queues: queues,
            perm: perm::READ | perm::WRITE,
            filter_type: "SINGLE_TAG".into(),
            ..PutTopic::default()
        };
        wire::call(&self.broker, &request)?;
        wait_for(|| wire::locate(&self.name_server, topic)).map(drop)
    }

    fn send_bare(&self, topic: &str, settings: &str, length: Duration) -> Result<()> {
        let line = format!("bare send --name-server {} --topic {topic} {settings}", self.name_server);
        Bare::start(&Load::try_parse_from(line.split_whitespace())?)?.round(length).map(drop)
    }
}

fn wait_for<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(100)),
            result => return result,
        }
    }
}
