//! `liftmq demo`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use clap::Args;
use liftmq::{DefaultProducer, Message, PushConsumer, Queue, Received, StartFrom};
use liftmq_nameserver_mock::MockCluster;
use tokio::sync::mpsc;

use crate::failure::{Result, failed};
use crate::text::thousands;

const TOPIC: &str = "demo";
const BODY_SIZE: usize = 128;
/// Sync sends wait for each other, so the demo makes one for this many of the others.
const SYNC_SHARE: u32 = 100;
const MAX_AWAITED: usize = 8192;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Demo {
    /// Messages for each of the async, oneway and selector rounds, up to 500,000
    #[arg(short, long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=500_000))]
    count: u32,
}

/// A body that holds its own number, so that the consumer can check every byte.
fn body(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(BODY_SIZE / 4)
}

fn number_of(body: &[u8]) -> Option<u32> {
    body.first_chunk().copied().map(u32::from_be_bytes)
}

/// The custom selector: a message's number picks its queue.
fn by_number(queues: &[Queue], message: &Message) -> Option<usize> {
    Some(number_of(message.body())? as usize % queues.len())
}

fn report(what: &str, count: usize, began: Instant) -> Result {
    let seconds = began.elapsed().as_secs_f64();
    let (rate, count) = (thousands((count as f64 / seconds) as u64), thousands(count as u64));
    say!("{what:<16} {count:>9} messages in {seconds:>6.3} s {rate:>11} msg/s")
}

async fn send_pipelined(producer: &DefaultProducer, messages: impl Iterator<Item = Message>) -> Result {
    let mut deliveries = VecDeque::new();
    for message in messages {
        deliveries.push_back(producer.send_async(message).await?);
        if deliveries.len() > MAX_AWAITED
            && let Some(oldest) = deliveries.pop_front()
        {
            oldest.await?;
        }
    }
    for delivery in deliveries {
        delivery.await?;
    }
    Ok(())
}

impl Demo {
    pub async fn run(self) -> Result {
        let cluster = MockCluster::start().await?;
        cluster.create_topic(TOPIC, 4);
        note!(
            "An embedded cluster of two brokers is on {}. Bodies have {BODY_SIZE} bytes.",
            cluster.name_server()
        );
        let producer = DefaultProducer::builder("demo")
            .name_server(cluster.name_server())
            .topic(TOPIC)
            .timeout(PATIENCE)
            .build()?;
        producer.start().await?;
        let queues = producer.queues(TOPIC).await?;
        let total = self.send(&producer).await?;
        producer.shutdown().await?;

        self.consume(&cluster, total, queues).await?;
        cluster.shutdown().await;
        say!(
            "ok: all {} messages arrived once and intact, and the selector's in its queues",
            thousands(total.into())
        )
    }

    /// Returns how many it sent. The selector's have the lowest numbers.
    async fn send(&self, producer: &DefaultProducer) -> Result<u32> {
        let message = |number| Message::new(TOPIC, body(number));
        let round = |index: u32| index * self.count..(index + 1) * self.count;
        let total = 3 * self.count + self.count.div_ceil(SYNC_SHARE);

        let (began, numbers) = (Instant::now(), 3 * self.count..total);
        for number in numbers.clone() {
            producer.send(message(number)).await?;
        }
        report("sync send", numbers.len(), began)?;

        let began = Instant::now();
        send_pipelined(producer, round(2).map(message)).await?;
        report("async send", round(2).len(), began)?;

        let began = Instant::now();
        for number in round(1) {
            producer.send_oneway(message(number)).await?;
        }
        producer.flush().await?;
        report("oneway send", round(1).len(), began)?;

        let began = Instant::now();
        send_pipelined(producer, round(0).map(|number| message(number).selector(by_number))).await?;
        report("custom selector", round(0).len(), began)?;
        Ok(total)
    }

    async fn consume(&self, cluster: &MockCluster, total: u32, queues: Vec<Queue>) -> Result {
        let (sender, mut batches) = mpsc::channel(64);
        let handler = move |messages: Vec<Received>| {
            let sender = sender.clone();
            async move {
                let results = messages.iter().map(|_| Ok(())).collect();
                let _ = sender.send(messages).await;
                results
            }
        };
        let builder = PushConsumer::builder("demo").name_server(cluster.name_server()).subscribe(TOPIC, "*");
        let consumer = builder.start_from(StartFrom::First).batch_handler(256, handler).build()?;
        let began = Instant::now();
        consumer.start().await?;

        let (mut missing, mut seen) = (total, vec![false; total as usize]);
        while missing > 0 {
            let Ok(Some(batch)) = tokio::time::timeout(PATIENCE, batches.recv()).await else {
                return failed(format!("{missing} of {total} messages never arrived"));
            };
            for message in batch {
                let intact = number_of(message.body())
                    .filter(|&number| number < total && message.body() == body(number));
                let Some(number) = intact else { return failed(format!("{message:?} is not what was sent")) };
                if std::mem::replace(&mut seen[number as usize], true) {
                    return failed(format!("message {number} arrived twice"));
                }
                if number < self.count && *message.queue() != queues[number as usize % queues.len()] {
                    return failed(format!(
                        "message {number} is in {}, not the selector's queue",
                        message.queue()
                    ));
                }
                missing -= 1;
            }
        }
        report("consume", total as usize, began)?;
        Ok(consumer.shutdown().await?)
    }
}
