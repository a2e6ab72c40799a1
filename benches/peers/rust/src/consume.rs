//! Each round, a new group counts the topic's messages from the first offset.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use rocketmq_client_rust::{
    ClientResult, ClientRuntime, ConsumeConcurrentlyContext, ConsumeConcurrentlyStatus,
    DefaultMQPushConsumer, MQPushConsumer, MessageListenerConcurrently,
};
use rocketmq_model::common::consumer::consume_from_where::ConsumeFromWhere;
use rocketmq_model::common::message::message_ext::MessageExt;
use serde_json::Value;

use crate::{Options, Shape, Stopwatch};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Counter {
    shape: Shape,
    count: &'static AtomicU64,
    watch: &'static OnceLock<Stopwatch>,
}

impl MessageListenerConcurrently for Counter {
    fn consume_message(
        &self,
        messages: &[&MessageExt],
        _: &ConsumeConcurrentlyContext,
    ) -> ClientResult<ConsumeConcurrentlyStatus> {
        self.watch.get_or_init(Stopwatch::start);
        for message in messages.iter().filter(|_| self.shape == Shape::App) {
            black_box(["TAGS", "KEYS", "tenant"].map(|name| message.properties().get(name)));
        }
        self.count.fetch_add(messages.len() as u64, Ordering::Relaxed);
        Ok(ConsumeConcurrentlyStatus::ConsumeSuccess)
    }
}

pub async fn drain(options: &Options, client: Arc<ClientRuntime>, length: Duration) -> Result<Value> {
    let counter =
        Counter { shape: options.shape, count: Box::leak(Box::default()), watch: Box::leak(Box::default()) };
    let mut consumer = DefaultMQPushConsumer::builder(client)
        .consumer_group(format!(
            "liftmq-bench-rust-{}",
            SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos()
        ))
        .name_server_addr(options.name_server.clone())
        .consume_from_where(ConsumeFromWhere::ConsumeFromFirstOffset)
        .consume_thread_min(options.threads)
        .consume_thread_max(options.threads)
        .consume_message_batch_max_size(options.batch)
        .pull_batch_size(1024)
        // A queue over a threshold pauses for 50 ms.
        .consume_concurrently_max_span(65_535)
        .pull_threshold_for_queue(4096)
        .build();
    consumer.subscribe(options.topic.as_str(), "*").await?;
    consumer.register_message_listener_concurrently(counter);
    consumer.start().await?;
    let (started, count) = (Instant::now(), || counter.count.load(Ordering::Relaxed));
    let is_over = |watch: &Stopwatch| watch.began.elapsed() >= length || count() >= options.backlog;
    while !counter.watch.get().is_some_and(is_over) {
        ensure!(started.elapsed() < length + PATIENCE, "no message was delivered from {}", options.topic);
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    let round = counter.watch.wait().stop(count());
    consumer.shutdown().await;
    round
}
