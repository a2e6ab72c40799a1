//! Shorthand for tests that run our consumers.

use std::collections::BTreeSet;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use liftmq::*;
use liftmq_remoting::protocol::{MessageQueue, names};
use parking_lot::Mutex;

use crate::producing::{Events, numbered, send_all, started};
use crate::{BROKER_A, BROKER_B, Cluster, Interposer, PATIENCE, Stored, eventually, eventually_eq, queue};

const QUICK: Duration = Duration::from_millis(50);

/// Builds and starts a consumer of any kind.
pub trait Launch {
    type Consumer;

    fn try_started(self) -> impl Future<Output = Result<Self::Consumer, Error>>;

    fn started(self) -> impl Future<Output = Self::Consumer>
    where
        Self: Sized,
    {
        async { self.try_started().await.expect("the consumer starts") }
    }
}

macro_rules! consumer_kind {
    ($patient:ident, $consumer:ident, $builder:ident $(, $quick:ident)?) => {
        /// Starts from the first message, with quick retries and time limits fit for a starved machine.
        pub fn $patient(group: &str, name_server: &str) -> $builder {
            $consumer::builder(group)
                .name_server(name_server)
                .request_timeout(PATIENCE)
                .start_from(StartFrom::First)
                .retry_delay(QUICK / 10)
                $(.$quick(QUICK))?
        }

        impl Launch for $builder {
            type Consumer = $consumer;

            async fn try_started(self) -> Result<$consumer, Error> {
                let consumer = self.build()?;
                consumer.start().await.map(|()| consumer)
            }
        }
    };
}

/// Like [`patient_push`], with only the settings that gRPC has. A broker starts a new group at the first
/// message of a queue that is still in memory.
pub fn grpc_push(group: &str, address: &str) -> PushConsumerBuilder {
    PushConsumer::builder(group).name_server(address).request_timeout(PATIENCE).retry_delay(QUICK / 10)
}

pub fn grpc_pop(group: &str, address: &str) -> PopConsumerBuilder {
    PopConsumer::builder(group).name_server(address).request_timeout(PATIENCE).retry_delay(QUICK / 10)
}

consumer_kind!(patient_push, PushConsumer, PushConsumerBuilder, commit_interval);
consumer_kind!(patient_pull, PullConsumer, PullConsumerBuilder, commit_interval);
consumer_kind!(patient_pop, PopConsumer, PopConsumerBuilder);

pub fn text(message: &Received) -> String {
    String::from_utf8_lossy(message.body()).into_owned()
}

/// The bodies that [`numbered`] gives these numbers.
pub fn texts(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

/// Every delivery to a handler, in order.
#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<Vec<Received>>>);

impl Seen {
    pub fn note(&self, message: &Received) {
        self.0.lock().push(message.clone());
    }

    /// A handler that notes each message, and then runs `handler`.
    pub fn then<F, Fut>(&self, handler: F) -> impl Fn(Received) -> Fut + Send + Sync + use<F, Fut>
    where
        F: Fn(Received) -> Fut + Send + Sync,
        Fut: Future<Output = Result<(), Reject>>,
    {
        let seen = self.clone();
        move |message| {
            seen.note(&message);
            handler(message)
        }
    }

    pub fn accepting(&self) -> impl Fn(Received) -> Ready<Result<(), Reject>> + Send + Sync + use<> {
        self.then(|_| ready(Ok(())))
    }

    /// A handler that fails the message with this body until it has been redelivered `times` times.
    pub fn failing(
        &self,
        body: &'static str,
        times: u32,
    ) -> impl Fn(Received) -> Ready<Result<(), Reject>> + Send + Sync + use<> {
        self.then(move |message| {
            let fails = message.body() == body.as_bytes() && message.reconsume_times() < times;
            ready(if fails { Err("out of stock".into()) } else { Ok(()) })
        })
    }

    pub fn all(&self) -> Vec<Received> {
        self.0.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn count_of(&self, body: &str) -> usize {
        self.0.lock().iter().filter(|message| message.body() == body.as_bytes()).count()
    }

    pub fn texts(&self) -> Vec<String> {
        self.0.lock().iter().map(text).collect()
    }

    /// Waits for at least `count` deliveries, and returns all their bodies, shorter ones first.
    pub async fn await_sorted(&self, count: usize) -> Vec<String> {
        let mut texts = self.await_texts(count).await;
        texts.sort_by_key(|text| (text.len(), text.clone()));
        texts
    }

    pub async fn await_texts(&self, count: usize) -> Vec<String> {
        eventually_eq("the count of deliveries", count, async || self.count().min(count)).await;
        self.texts()
    }

    pub async fn await_distinct(&self, count: usize) {
        eventually_eq("the count of distinct bodies", count, async || {
            BTreeSet::from_iter(self.texts()).len()
        })
        .await;
    }

    pub async fn await_body(&self, body: &str) {
        eventually(&format!("{body} is delivered"), async || self.count_of(body) > 0).await;
    }
}

/// A new topic and group, with an interposer for their consumers.
pub struct Stage {
    pub cluster: Cluster,
    pub net: Interposer,
    pub topic: String,
    pub group: String,
    pub seen: Seen,
    pub events: Events,
}

impl Stage {
    pub async fn new(cluster: &Cluster, brokers: &[&str], queues: i32) -> Self {
        Self {
            topic: cluster.topic_on(brokers, queues).await,
            net: cluster.interpose().await,
            group: cluster.group(),
            cluster: cluster.clone(),
            seen: Seen::default(),
            events: Events::default(),
        }
    }

    /// One queue, on [`BROKER_A`], that holds these bodies.
    pub async fn with(cluster: &Cluster, bodies: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        let stage = Self::new(cluster, &[BROKER_A], 1).await;
        stage.fill(bodies).await;
        stage
    }

    pub async fn two_brokers(cluster: &Cluster, queues: i32) -> Self {
        Self::new(cluster, &[BROKER_A, BROKER_B], queues).await
    }

    /// A member that subscribes to `filter`, and whose handler accepts everything into `seen`.
    pub fn push_of(&self, filter: impl Into<Filter>) -> PushConsumerBuilder {
        let builder = patient_push(&self.group, &self.net.address()).subscribe(&self.topic, filter);
        builder.on_event(self.events.listener()).handler(self.seen.accepting())
    }

    pub fn push(&self) -> PushConsumerBuilder {
        self.push_of("*")
    }

    pub fn pull(&self) -> PullConsumerBuilder {
        self.unsubscribed_pull().subscribe(&self.topic, "*")
    }

    pub fn unsubscribed_pull(&self) -> PullConsumerBuilder {
        patient_pull(&self.group, &self.net.address()).on_event(self.events.listener())
    }

    pub fn pop_of(&self, filter: impl Into<Filter>) -> PopConsumerBuilder {
        let builder = patient_pop(&self.group, &self.net.address());
        builder.subscribe(&self.topic, filter).on_event(self.events.listener())
    }

    pub fn pop(&self) -> PopConsumerBuilder {
        self.pop_of("*")
    }

    /// Queue 0 of [`BROKER_A`], as the harness names it.
    pub fn first(&self) -> MessageQueue {
        queue(&self.topic, BROKER_A, 0)
    }

    /// The same, as the client names it.
    pub fn first_queue(&self) -> Queue {
        Queue::new(&self.topic, BROKER_A, 0)
    }

    pub async fn fill(&self, bodies: impl IntoIterator<Item = impl Into<Bytes>>) {
        self.cluster.fill(&self.first(), bodies).await;
    }

    /// Stores `body` in every queue, and returns how many there are.
    pub async fn fill_each(&self, body: &'static str) -> usize {
        let queues = self.cluster.queues(&self.topic).await;
        for queue in &queues {
            self.cluster.fill(queue, [body]).await;
        }
        queues.len()
    }

    /// Stores many numbered messages in one queue, quickly and in any order.
    pub async fn flood(&self, broker: &str, id: u32, numbers: std::ops::Range<usize>) {
        let target = Queue::new(&self.topic, broker, id);
        let messages = numbered(&self.topic, numbers).map(|message| message.queue(target.clone()));
        send_all(&started(self.cluster.producer()).await, messages).await;
    }

    pub async fn committed(&self) -> i64 {
        self.cluster.committed_total(&self.group, &self.topic).await
    }

    pub async fn await_committed(&self, total: i64) {
        eventually_eq("the committed offset", total, async || self.committed().await).await;
    }

    /// Waits for `count` dead letters of a group on [`BROKER_A`].
    pub async fn dead_letters(&self, count: i64) -> Vec<Stored> {
        let letters = queue(&names::dead_letter_topic(&self.group), BROKER_A, 0);
        eventually_eq("dead letters", count, async || self.cluster.max_offset(&letters).await).await;
        self.cluster.read_queue(&letters).await
    }

    /// Waits for an event whose text has `phrase`.
    pub async fn await_report(&self, phrase: &str) {
        let what = format!("an event says {phrase:?}");
        self.events.await_one(&what, |event| event.to_string().contains(phrase)).await;
    }
}
