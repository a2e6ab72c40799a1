//! A push consumer that only collects, for tests of what reaches an application.

use std::sync::Arc;

use liftmq::{PushConsumer, PushConsumerBuilder, Received, StartFrom};
use parking_lot::Mutex;

use crate::{Cluster, PATIENCE, eventually};

pub struct Inbox {
    pub consumer: PushConsumer,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Inbox {
    /// A consumer of the whole topic, from its first message.
    pub fn builder(cluster: &Cluster, group: &str, topic: &str) -> PushConsumerBuilder {
        let builder =
            PushConsumer::builder(group).name_server(cluster.name_server()).request_timeout(PATIENCE);
        builder.subscribe(topic, "*").start_from(StartFrom::First)
    }

    /// Starts [`builder`](Self::builder) as it is, in a new group.
    pub async fn of(cluster: &Cluster, topic: &str) -> Self {
        Self::start(Self::builder(cluster, &cluster.group(), topic)).await
    }

    pub async fn start(builder: PushConsumerBuilder) -> Self {
        let received = Arc::new(Mutex::new(Vec::new()));
        let sink = received.clone();
        let builder = builder.handler(move |message| {
            sink.lock().push(message);
            async { Ok(()) }
        });
        let consumer = builder.build().expect("the settings are valid");
        consumer.start().await.expect("the consumer starts");
        Self { consumer, received }
    }

    /// Waits for at least `count` deliveries, and returns all there are, in order.
    pub async fn await_received(&self, count: usize) -> Vec<Received> {
        eventually(&format!("{count} messages arrive"), async || self.received.lock().len() >= count).await;
        self.received.lock().clone()
    }

    pub async fn await_texts(&self, count: usize) -> Vec<String> {
        let text = |message: &Received| String::from_utf8_lossy(message.body()).into_owned();
        self.await_received(count).await.iter().map(text).collect()
    }
}
