//! What is compared. A peer may be entered at several settings, and its fastest counts.
//! liftmq's driver keeps as many messages in flight as the peers' do.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::server::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Client {
    Liftmq,
    Java,
    JavaGrpc,
    Go,
    Bare,
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Liftmq => "liftmq",
            Self::Java => "Java",
            Self::JavaGrpc => "Java (gRPC)",
            Self::Go => "Go",
            Self::Bare => "bare socket",
        })
    }
}

pub struct Entrant {
    pub client: Client,
    pub settings: &'static str,
    pub queues: u32,
    /// Its rounds are this many times as long as the others'.
    pub length: f64,
}

impl fmt::Display for Entrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.client, self.settings)
    }
}

pub struct Case {
    pub server: Kind,
    pub is_scale: bool,
    pub name: &'static str,
    pub title: &'static str,
    pub work: &'static str,
    pub size: usize,
    pub entrants: Vec<Entrant>,
}

impl Case {
    pub fn id(&self) -> String {
        let server = match self.server {
            _ if self.is_scale => "scale",
            Kind::Sink => "sink",
            Kind::Proxy => "grpc",
            _ => "broker",
        };
        format!("{server}/{}", self.name)
    }
}

fn entrant(&(client, settings): &(Client, &'static str)) -> Entrant {
    Entrant { client, settings, queues: 8, length: 1.0 }
}

#[rustfmt::skip]
pub fn all() -> Vec<Case> {
    use Client::*;
    let mut cases = Vec::new();
    for server in [Kind::Sink, Kind::Broker] {
        let mut add = |server, name, title, work, size, entrants: &[(Client, &'static str)]| {
            cases.push(Case { server, is_scale: false, name, title, work, size, entrants: entrants.iter().map(entrant).collect() });
        };
        let fresh = |size| if server == Kind::Sink { server } else { Kind::FreshBroker(size) };
        let callers = [
            (Liftmq, "--mode sync --threads 64"),
            (Java, "--mode sync --threads 64"),
            (Go, "--mode sync --threads 64"),
        ];

        add(server, "consume", "`PushConsumer`, one message a call", "consume", 128, &[
            (Liftmq, ""),
            (Liftmq, "--one-thread"),
            (Java, "-Xmx1g --batch 32 --threads 2"),
            (Java, "-Xmx1g --batch 32 --threads 1"),
            (Go, "--batch 32 --threads 8"),
            (Bare, "--in-flight 32"),
        ]);
        if server == Kind::Broker {
            add(server, "by-key", "Order by key: 5,000 keys, a 5 ms handler", "consume-keyed", 128, &[
                (Liftmq, "--handler-millis 5 --concurrency 1024"),
                (Liftmq, "--handler-millis 5 --concurrency 512"),
                (Liftmq, "--handler-millis 5 --order queue"),
                (Java, "-Xmx1g --handler-millis 5 --batch 1 --threads 20"),
                (Java, "-Xmx1g --handler-millis 5 --batch 32 --threads 20"),
            ]);
            add(server, "by-key-empty", "The same, an empty handler", "consume-keyed", 128, &[
                (Liftmq, ""),
                (Liftmq, "--order none"),
                (Java, "-Xmx1g --batch 32 --threads 8"),
            ]);
            add(server, "latency",  "Send to handler at 5,000 a second", "latency", 128, &[
                (Liftmq, "--rate 5000"),
                (Java, "--rate 5000 --threads 2"),
                (Go, "--rate 5000 --threads 2"),
            ]);
        }
        add(server, "rate", "Send to receipt at 5,000 a second", "send", 128, &[
            (Liftmq, "--rate 5000"),
            (Java, "--mode async --rate 5000"),
            (Go, "--mode async --rate 5000"),
        ]);
        add(server, "single", "One `send` at a time", "send", 128, &[
            (Liftmq, "--mode sync"),
            (Java, "--mode sync"),
            (Go, "--mode sync"),
            (Bare, "--in-flight 1"),
        ]);
        add(server, "callers", "64 tasks that each await `send`", "send", 128, &callers);
        add(server, "unbatched", "Batching off on both sides", "send", 128, &[
            (Liftmq, "--mode unbatched --in-flight 1024"),
            (Liftmq, "--mode async"),
            (Java, "--mode async --in-flight 1024"),
            (Go, "--mode async --in-flight 256"),
            (Bare, "--in-flight 256"),
        ]);
        add(server, "ordered", "Ordered sends over 1,000 keys", "send", 128, &[
            (Liftmq, "--mode ordered --in-flight 8192"),
            (Liftmq, "--mode async --in-flight 8192"),
            (Java, "--mode ordered --threads 64"),
            (Go, "--mode ordered --threads 64"),
        ]);
        add(server, "async-128", "`send_async` against the peers' batching, 128 B", "send", 128, &[
            (Liftmq, "--in-flight 8192"),
            (Liftmq, "--in-flight 8192 --one-thread"),
            (Java, "--mode batch --batch 1024 --in-flight 8"),
            (Java, "--mode auto-batch --batch 256 --in-flight 8192"),
            (Go, "--mode batch --batch 256 --in-flight 16"),
            (Go, "--mode batch --batch 1024 --in-flight 8"),
            (Bare, "--batch 1024 --in-flight 8"),
        ]);
        add(fresh(1024), "async-1k", "The same, 1 KiB", "send", 1024, &[
            (Liftmq, "--in-flight 2048"),
            (Java, "--mode batch --batch 128 --in-flight 16"),
            (Go, "--mode batch --batch 128 --in-flight 16"),
            (Bare, "--batch 256 --in-flight 8"),
        ]);
        add(fresh(65_536), "async-64k", "The same, 64 KiB", "send", 65_536, &[
            (Liftmq, ""),
            (Java, "--mode async --in-flight 32"),
            (Go, "--mode async --in-flight 32"),
            (Bare, "--batch 4 --in-flight 8"),
        ]);
        if server == Kind::Broker {
            let limits = [(Bare, "--batch 64 --in-flight 1"), (Bare, "--batch 32 --in-flight 2")];
            add(Kind::SyncFlushBroker, "sync-flush", "64 tasks, with synchronous flush", "send", 128, &[&callers[..], &limits].concat());
        }
    }
    cases.extend(grpc());
    cases.extend(scale());
    cases
}

/// Through a proxy. Rounds are longer, so that what a consumer fetches ahead counts for little.
#[rustfmt::skip]
fn grpc() -> Vec<Case> {
    use Client::{JavaGrpc, Liftmq};
    let case = |name, title, work, entrants: &[(Client, &'static str)]| {
        let entrants = entrants.iter().map(|one| Entrant { length: 2.0, ..entrant(one) }).collect();
        Case { server: Kind::Proxy, is_scale: false, name, title, work, size: 128, entrants }
    };
    vec![
        case("consume", "`PushConsumer`, one message a call", "consume", &[
            (Liftmq, ""),
            (JavaGrpc, "--threads 2 --in-flight 1024"),
            (JavaGrpc, "--threads 20 --in-flight 256"),
        ]),
        case("callers", "64 tasks that each await `send`", "send", &[
            (Liftmq, "--mode sync --threads 64"),
            (JavaGrpc, "--mode sync --threads 64"),
        ]),
        case("async", "`send_async`", "send", &[
            (Liftmq, "--in-flight 8192"),
            (JavaGrpc, "--mode async --in-flight 256"),
            (JavaGrpc, "--mode async --in-flight 1024"),
        ]),
    ]
}

/// liftmq against itself, with ten and a hundred times as much of one thing.
fn scale() -> Vec<Case> {
    let case = |server, name, title, work, entrants| Case {
        server,
        is_scale: true,
        name,
        title,
        work,
        size: 128,
        entrants,
    };
    let ours = |settings| entrant(&(Client::Liftmq, settings));
    let by_queues = |settings| [8, 80, 800].map(|queues| Entrant { queues, ..ours(settings) }).into();
    let senders = ["--mode sync --threads 64", "--mode sync --threads 640", "--mode sync --threads 6400"];
    vec![
        case(
            Kind::SyncFlushBroker,
            "idle",
            "An idle consumer with 1,000 queues",
            "idle",
            vec![Entrant { queues: 1000, length: 10.0, ..ours("") }],
        ),
        case(Kind::Sink, "queues", "Unkeyed sends, by queues", "send", by_queues("")),
        case(Kind::Sink, "ordered", "Ordered sends, by queues", "send", by_queues("--mode ordered")),
        case(Kind::Sink, "consume", "Consuming, by queues", "consume", by_queues("")),
        case(
            Kind::Sink,
            "topics",
            "Sends, by topics",
            "send",
            ["--topics 1", "--topics 10", "--topics 100"].map(ours).into(),
        ),
        case(Kind::Sink, "senders", "Awaited sends, by tasks", "send", senders.map(ours).into()),
        case(
            Kind::Sink,
            "length",
            "Sends, by length of run",
            "send",
            vec![ours(""), Entrant { length: 10.0, ..ours("") }],
        ),
    ]
}
