//! What is compared. A peer may be entered at several settings, and its fastest counts.
//! liftmq's driver keeps as many messages in flight as the peers' do.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::server::Kind;
use crate::shape::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Client {
    Liftmq,
    /// With the features `metrics` and `otel`.
    LiftmqTelemetry,
    Java,
    JavaGrpc,
    Go,
    /// The crate `rocketmq-client-rust`.
    Rust,
    Bare,
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Liftmq => "liftmq",
            Self::Java => "Java",
            Self::JavaGrpc => "Java (gRPC)",
            Self::LiftmqTelemetry => "liftmq with metrics",
            Self::Go => "Go",
            Self::Rust => "Rust crate",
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
    /// Its round trip to the servers takes 20 ms.
    pub is_far: bool,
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
    pub shape: Shape,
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
    Entrant { client, settings, queues: 8, length: 1.0, is_far: false }
}

#[rustfmt::skip]
pub fn all() -> Vec<Case> {
    use Client::*;
    let mut cases = Vec::new();
    for server in [Kind::Sink, Kind::Broker] {
        cases.extend(as_applications_do(server));
        let mut add = |server, name, title, work, size, entrants: &[(Client, &'static str)]| {
            cases.push(Case { server, is_scale: false, name, title, work, size, shape: Shape::Bare, entrants: entrants.iter().map(entrant).collect() });
        };
        let fresh = |size| if server == Kind::Sink { server } else { Kind::FreshBroker(size) };
        let callers = [
            (Liftmq, "--mode sync --threads 64"),
            (Java, "--mode sync --threads 64"),
            (Go, "--mode sync --threads 64"),
            (Rust, "--threads 64"),
        ];

        add(server, "consume", "`PushConsumer`, one message a call", "consume", 128, &[
            (Liftmq, ""),
            (Java, "-Xmx1g --batch 32 --threads 2"),
            (Go, "--batch 32 --threads 8"),
            (Rust, "--batch 32 --threads 8"),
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
            (Rust, ""),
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
            (Java, "--mode batch --batch 1024 --in-flight 8"),
            (Java, "--mode auto-batch --batch 256 --in-flight 8192"),
            (Go, "--mode batch --batch 256 --in-flight 16"),
            (Go, "--mode batch --batch 1024 --in-flight 8"),
            (Rust, "--batch 1024 --threads 8"),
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
            add(Kind::PopBroker, "pop", "A POP handler", "pop", 128, &[
                (Liftmq, ""),
                (Java, "-Xmx1g -Drocketmq.serialize.type=JSON --batch 32 --threads 2"),
                (Bare, "--in-flight 1"),
                (Bare, "--in-flight 4"),
            ]);
            add(Kind::SyncFlushBroker, "sync-flush", "64 tasks, with synchronous flush", "send", 128, &[&callers[..], &limits].concat());
        }
    }
    // That crate refuses the sink's routes, which lack `enableActingMaster`.
    for case in cases.iter_mut().filter(|case| case.server == Kind::Sink) {
        case.entrants.retain(|entrant| entrant.client != Rust);
    }
    cases.extend(grpc());
    cases.extend(scale());
    cases
}

/// Messages with a tag, a key, properties and JSON; security and telemetry; and a distant broker.
#[rustfmt::skip]
fn as_applications_do(server: Kind) -> Vec<Case> {
    use Client::*;
    let case = |name, title, work, size, entrants: &[(Client, &'static str)]| {
        Case { server, is_scale: false, name, title, work, size, shape: Shape::App, entrants: entrants.iter().map(entrant).collect() }
    };
    // liftmq is entered once more, next door.
    let far = |name, title, work, entrants: &[(Client, &'static str)], near| {
        let far = entrants.iter().map(|one| Entrant { is_far: true, ..entrant(one) });
        Case { shape: Shape::Bare, entrants: far.chain([entrant(&(Liftmq, near))]).collect(), ..case(name, title, work, 128, &[]) }
    };
    let mut cases = vec![
        case("consume-app", "Consuming, and reading a tag, a key and a property", "consume", 512, &[
            (Liftmq, ""),
            (Java, "-Xmx1g --batch 32 --threads 2"),
            (Go, "--batch 32 --threads 8"),
            (Rust, "--batch 32 --threads 8"),
            (Bare, "--in-flight 32"),
        ]),
        case("app", "Sends with a tag, a key, three properties and 512 B of JSON", "send", 512, &[
            (Liftmq, "--in-flight 4096"),
            (Java, "--mode batch --batch 256 --in-flight 16"),
            (Go, "--mode batch --batch 256 --in-flight 16"),
            (Rust, "--batch 256 --threads 16"),
            (Bare, "--batch 256 --in-flight 16"),
        ]),
    ];
    cases.extend(if server == Kind::Sink { vec![
        case("app-32k", "The same with 32 KiB of JSON, compressed, from one task", "send", 32_768, &[
            (Liftmq, "--compress true --in-flight 64"),
            (Java, "--compress true --mode async --in-flight 64 --executors stock"),
            (Go, "--compress true --mode async --in-flight 64"),
        ]),
        case("secure", "Those sends at 512 B, with TLS and ACL", "send", 512, &[
            (Liftmq, "--in-flight 4096 --secure"),
            (Liftmq, "--in-flight 4096"),
            (Java, "-Dtls.enable=true --mode batch --batch 256 --in-flight 16 --secure"),
            (Bare, "--batch 256 --in-flight 16 --secure"),
            (Bare, "--batch 256 --in-flight 16"),
        ]),
        case("build", "Making those messages, and sending nothing", "build", 512, &[
            (Liftmq, ""),
            (LiftmqTelemetry, "--sample-one-in 100"),
        ]),
        case("telemetry", "The same with metrics and spans", "send", 512, &[
            (Liftmq, "--in-flight 4096"),
            (LiftmqTelemetry, "--in-flight 4096"),
            (LiftmqTelemetry, "--in-flight 4096 --sample-one-in 100"),
            (LiftmqTelemetry, "--in-flight 4096 --sample-one-in 1"),
            (Java, "--mode batch --batch 256 --in-flight 16 --sample-one-in 100"),
        ]),
    ] } else { vec![
        far("far-consume", "Consuming from 20 ms away", "consume", &[
            (Liftmq, ""),
            (Java, "-Xmx1g --batch 32 --threads 2"),
            (Go, "--batch 32 --threads 8"),
            (Bare, "--in-flight 1024"),
        ], ""),
        far("far-send", "Sends to a broker 20 ms away", "send", &[
            (Liftmq, "--in-flight 16384"),
            (Liftmq, "--in-flight 32768"),
            (Java, "--mode batch --batch 1024 --in-flight 16"),
            (Go, "--mode batch --batch 1024 --in-flight 16"),
            (Bare, "--batch 1024 --in-flight 16"),
        ], "--in-flight 8192"),
    ] });
    cases
}

/// Through a proxy. Rounds are longer, so that what a consumer fetches ahead counts for little.
#[rustfmt::skip]
fn grpc() -> Vec<Case> {
    use Client::{JavaGrpc, Liftmq};
    let case = |name, title, work, entrants: &[(Client, &'static str)]| {
        let entrants = entrants.iter().map(|one| Entrant { length: 2.0, ..entrant(one) }).collect();
        Case { server: Kind::Proxy, is_scale: false, name, title, work, size: 128, shape: Shape::Bare, entrants }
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
        shape: Shape::Bare,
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
        case(
            Kind::Sink,
            "pending",
            "Ordered sends to 800 queues, by `max_pending_messages`",
            "send",
            ["--mode ordered", "--mode ordered --max-pending 65536 --in-flight 65536"]
                .map(|settings| Entrant { queues: 800, ..ours(settings) })
                .into(),
        ),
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
