//! A consumer for tests that only ask what arrives.

use std::sync::Arc;

use liftmq::{DefaultProducer, Message, PushConsumer, PushConsumerBuilder, Received, StartFrom};
use parking_lot::Mutex;

pub use crate::consuming::text;
use crate::{Cluster, PATIENCE, eventually};

/// A running push consumer that keeps every delivery. It fails the first delivery of a message
/// tagged `flaky`.
pub struct Inbox {
    pub consumer: PushConsumer,
    received: Arc<Mutex<Vec<Received>>>,
}

/// A consumer of the whole topic, with time limits that leave room for a starved machine.
pub fn reader(group: &str, name_server: &str, topic: &str) -> PushConsumerBuilder {
    PushConsumer::builder(group)
        .name_server(name_server)
        .subscribe(topic, "*")
        .start_from(StartFrom::First)
        .request_timeout(PATIENCE)
}

impl Cluster {
    /// A [`reader`] in a new group.
    pub fn reader(&self, topic: &str) -> PushConsumerBuilder {
        reader(&self.group(), self.name_server(), topic)
    }
}

impl Inbox {
    /// A [`reader`] on this cluster.
    pub fn builder(cluster: &Cluster, group: &str, topic: &str) -> PushConsumerBuilder {
        reader(group, cluster.name_server(), topic)
    }

    /// Starts a [`reader`] as it is, in a new group.
    pub async fn of(cluster: &Cluster, topic: &str) -> Self {
        Self::start(cluster.reader(topic)).await
    }

    pub async fn start(builder: PushConsumerBuilder) -> Self {
        Self::launch(builder, None).await
    }

    /// Also answers each request with `re: ` and its body.
    pub async fn replying(builder: PushConsumerBuilder, producer: &DefaultProducer) -> Self {
        Self::launch(builder, Some(producer.clone())).await
    }

    async fn launch(builder: PushConsumerBuilder, replier: Option<DefaultProducer>) -> Self {
        let received = Arc::new(Mutex::new(Vec::new()));
        let kept = received.clone();
        let handler = move |message: Received| {
            kept.lock().push(message.clone());
            let replier = replier.clone().filter(|_| message.expects_reply());
            async move {
                if message.tag() == Some("flaky") && message.reconsume_times() == 0 {
                    Err(std::io::Error::other("the first delivery fails"))?;
                }
                if let Some(producer) = replier {
                    producer.send(Message::reply_to(&message, [b"re: ", message.body()].concat())).await?;
                }
                Ok(())
            }
        };
        let consumer = builder.handler(handler).build().expect("the settings are valid");
        consumer.start().await.expect("the consumer starts");
        Self { consumer, received }
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().clone()
    }

    /// Waits for at least `count` deliveries, and returns all there are.
    pub async fn await_received(&self, count: usize) -> Vec<Received> {
        eventually(&format!("{count} messages arrive"), async || self.received.lock().len() >= count).await;
        self.received()
    }

    /// The bodies of [`await_received`](Self::await_received).
    pub async fn await_texts(&self, count: usize) -> Vec<String> {
        self.await_received(count).await.iter().map(text).collect()
    }

    /// [`await_texts`](Self::await_texts), sorted.
    pub async fn await_sorted(&self, count: usize) -> Vec<String> {
        let mut texts = self.await_texts(count).await;
        texts.sort();
        texts
    }
}
