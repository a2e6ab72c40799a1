//! Measures how long a queue pauses, and how many messages repeat, when a second member joins a
//! group under steady load and later leaves it. Prints a table for liftmq and for Java.
//!
//! ```sh
//! cargo build -p liftmq-tests --example hand_over
//! tests/apache/rocketmq run 5.5.0 target/debug/examples/hand_over [ROUNDS]
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use liftmq::{DefaultProducer, Message, PushConsumer, Received, StartFrom};
use liftmq_tests::producing::{place, receipts, started};
use liftmq_tests::{Cluster, Peer, PeerConsumer, Target};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, interval, sleep};

const ROUNDS: std::ops::RangeInclusive<u64> = 3..=20;
const QUEUES_PER_BROKER: i32 = 4;
/// Each queue gets a message this often, so no pause can read lower.
const TICK: Duration = Duration::from_millis(20);
/// How long the group runs undisturbed around each change.
const STEADY: Duration = Duration::from_secs(1);
/// Java retries a lock every 20 s, and one that was never released expires after 60 s.
const STEP_LIMIT: Duration = Duration::from_secs(100);
const ROUND_LIMIT_SECS: u64 = 900;

/// A broker and a queue id.
type Place = (String, i32);

fn main() {
    let rounds = std::env::args().nth(1).map_or(Some(*ROUNDS.start()), |text| text.parse().ok());
    let Some(rounds) = rounds.filter(|rounds| ROUNDS.contains(rounds)) else {
        eprintln!("usage: hand_over [ROUNDS], with {} to {} rounds", ROUNDS.start(), ROUNDS.end());
        std::process::exit(2);
    };
    let benchmark = async |cluster| compare(cluster, rounds).await;
    liftmq_tests::run(Target::apache("apache"), "hand_over", rounds * ROUND_LIMIT_SECS, benchmark);
}

async fn compare(cluster: Cluster, rounds: u64) {
    let producer = started(cluster.producer()).await;
    let java = Client::Java(cluster.java());
    let cases = [(&Client::Liftmq, false), (&java, false), (&Client::Liftmq, true), (&java, true)];
    let mut outcomes = cases.map(|_| Vec::new());
    for round in 1..=rounds {
        for (&(client, orderly), outcomes) in cases.iter().zip(&mut outcomes) {
            let topic = cluster.topic(QUEUES_PER_BROKER).await;
            let group = Group { cluster: &cluster, client, orderly, name: cluster.group(), topic };
            let outcome = hand_over(&group, &producer).await;
            eprintln!("round {round}, {} {}: {outcome:?}", client.name(), mode(orderly));
            outcomes.push(outcome);
        }
    }

    println!("| Members | Mode | Pause after a join | Pause after a leave | Repeated messages |");
    println!("|---|---|--:|--:|--:|");
    for ((client, orderly), outcomes) in cases.into_iter().zip(outcomes) {
        println!(
            "| {} | {} | {} ms | {} ms | {} |",
            client.name(),
            mode(orderly),
            median(outcomes.iter().map(|outcome| outcome.join_pause_ms)),
            median(outcomes.iter().map(|outcome| outcome.leave_pause_ms)),
            median(outcomes.iter().map(|outcome| outcome.repeats as i64)),
        );
    }
}

fn mode(orderly: bool) -> &'static str {
    if orderly { "orderly" } else { "concurrent" }
}

fn median(values: impl Iterator<Item = i64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) as f64 / 2.0
}

#[derive(Debug)]
struct Outcome {
    join_pause_ms: i64,
    leave_pause_ms: i64,
    repeats: usize,
}

async fn hand_over(group: &Group<'_>, producer: &DefaultProducer) -> Outcome {
    let queues: BTreeSet<Place> = producer.queues(&group.topic).await.unwrap().iter().map(place).collect();
    let stayer = group.join().await;
    let loading = AtomicBool::new(true);
    let changes = async {
        stayer.await_flow("the first member reads every queue", queues.len()).await;
        let joined_at = now_ms();
        let visitor = group.join().await;
        visitor.await_flow("the second member reads half of the queues", queues.len() / 2).await;
        let left_at = now_ms();
        visitor.leave().await;
        stayer.await_flow("the first member reads every queue again", queues.len()).await;
        loading.store(false, Ordering::Relaxed);
        (visitor, joined_at, left_at, now_ms())
    };
    let (sent, (visitor, joined_at, left_at, ended_at)) =
        tokio::join!(load(producer, &group.topic, &loading), changes);

    let deliveries = || [stayer.deliveries(), visitor.deliveries()].concat();
    wait_until("no acknowledged message is lost", || {
        let handled = first_deliveries(&deliveries());
        sent.iter().all(|(place, offset)| handled.get(place).is_some_and(|queue| queue.contains_key(offset)))
    })
    .await;
    stayer.leave().await;

    let deliveries = deliveries();
    let firsts = first_deliveries(&deliveries);
    let moved: BTreeSet<Place> = visitor.deliveries().into_iter().map(|delivery| delivery.place).collect();
    let longest = |from, to| moved.iter().map(|place| longest_pause(&firsts[place], from, to)).max().unwrap();
    Outcome {
        join_pause_ms: longest(joined_at, left_at),
        leave_pause_ms: longest(left_at, ended_at),
        repeats: deliveries.len() - firsts.values().map(BTreeMap::len).sum::<usize>(),
    }
}

/// Sends to every queue each [`TICK`], and returns where the messages were stored.
async fn load(producer: &DefaultProducer, topic: &str, loading: &AtomicBool) -> Vec<(Place, i64)> {
    let queues = producer.queues(topic).await.unwrap();
    let mut ticks = interval(TICK);
    let mut accepted = Vec::new();
    while loading.load(Ordering::Relaxed) {
        ticks.tick().await;
        for queue in queues.iter() {
            let message = Message::new(topic, "tick").queue(queue.clone());
            accepted.push(producer.send_async(message).await.expect("the producer accepts it"));
        }
    }
    let stored = receipts(accepted).await;
    stored.iter().map(|receipt| (place(receipt.queue()), receipt.offset() as i64)).collect()
}

/// For each queue and offset, when it was first handled. Repeats are no progress, so they end no pause.
fn first_deliveries(deliveries: &[Delivery]) -> BTreeMap<Place, BTreeMap<i64, i64>> {
    let mut firsts = BTreeMap::<_, BTreeMap<_, i64>>::new();
    for Delivery { place, offset, at_ms } in deliveries {
        let first = firsts.entry(place.clone()).or_default().entry(*offset).or_insert(*at_ms);
        *first = (*first).min(*at_ms);
    }
    firsts
}

/// The longest gap between a queue's first deliveries that ends within the period.
fn longest_pause(firsts: &BTreeMap<i64, i64>, from_ms: i64, to_ms: i64) -> i64 {
    let mut times: Vec<i64> = firsts.values().copied().collect();
    times.sort_unstable();
    let gaps = times.windows(2).filter(|gap| (from_ms..to_ms).contains(&gap[1]));
    gaps.map(|gap| gap[1] - gap[0]).max().expect("the queue flowed in the period")
}

/// The wall clock, which Java's members share.
fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

async fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + STEP_LIMIT;
    while !condition() {
        assert!(Instant::now() < deadline, "not true after {STEP_LIMIT:?}: {what}");
        // Seldom, as reading the deliveries takes CPU from the members.
        sleep(Duration::from_millis(500)).await;
    }
}

enum Client {
    Liftmq,
    Java(Peer),
}

impl Client {
    fn name(&self) -> &'static str {
        match self {
            Self::Liftmq => "liftmq",
            Self::Java(_) => "Java",
        }
    }
}

struct Group<'a> {
    cluster: &'a Cluster,
    client: &'a Client,
    orderly: bool,
    name: String,
    topic: String,
}

impl Group<'_> {
    /// Starts a member with its own connections, and its client's default timers.
    async fn join(&self) -> Member {
        if let Client::Java(java) = self.client {
            let options = json!({ "orderly": self.orderly });
            return Member::Java(java.consumer(&self.name, &self.topic, options).await);
        }
        let deliveries = Arc::new(Mutex::new(Vec::new()));
        let log = deliveries.clone();
        let builder = PushConsumer::builder(&self.name)
            .name_server(self.cluster.name_server())
            .subscribe(&self.topic, "*")
            .start_from(StartFrom::First)
            .handler(move |message: Received| {
                let (place, offset) = (place(message.queue()), message.offset() as i64);
                log.lock().push(Delivery { place, offset, at_ms: now_ms() });
                async { Ok(()) }
            });
        let consumer = if self.orderly { builder.orderly() } else { builder }.build().unwrap();
        consumer.start().await.expect("the member starts");
        Member::Liftmq(consumer, deliveries)
    }
}

#[derive(Clone)]
struct Delivery {
    place: Place,
    offset: i64,
    at_ms: i64,
}

enum Member {
    Liftmq(PushConsumer, Arc<Mutex<Vec<Delivery>>>),
    Java(PeerConsumer),
}

impl Member {
    fn deliveries(&self) -> Vec<Delivery> {
        match self {
            Self::Liftmq(_, deliveries) => deliveries.lock().clone(),
            Self::Java(consumer) => {
                let received = consumer.received().into_iter();
                received
                    .map(|message| Delivery {
                        place: (message.broker.expect("Java names the broker"), message.queue),
                        offset: message.offset,
                        at_ms: message.received_at_ms,
                    })
                    .collect()
            }
        }
    }

    /// Waits until it has been handling messages from `queues` queues for [`STEADY`].
    async fn await_flow(&self, what: &str, queues: usize) {
        let since = now_ms();
        wait_until(what, || {
            let recent = self.deliveries().into_iter().filter(|delivery| delivery.at_ms > since);
            recent.map(|delivery| delivery.place).collect::<BTreeSet<_>>().len() >= queues
        })
        .await;
        sleep(STEADY).await;
    }

    async fn leave(&self) {
        match self {
            Self::Liftmq(consumer, _) => consumer.shutdown().await.expect("the member leaves cleanly"),
            Self::Java(consumer) => consumer.stop().await,
        }
    }
}
