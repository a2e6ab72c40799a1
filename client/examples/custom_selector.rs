//! Keeps the first queue free for urgent messages, and spreads the others over the rest.

use liftmq::selector::RoundRobin;
use liftmq::{BoxError, DefaultProducer, Message, Queue, QueueSelector};
use liftmq_nameserver_mock::MockCluster;

#[derive(Default)]
struct FastLane(RoundRobin);

impl QueueSelector for FastLane {
    fn select(&self, queues: &[Queue], message: &Message) -> Option<usize> {
        if message.get_tag() == Some("urgent") || queues.len() == 1 {
            return Some(0);
        }
        self.0.select(&queues[1..], message).map(|index| index + 1)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cluster = MockCluster::start().await?;
    cluster.create_topic("tickets", 2);
    let producer = DefaultProducer::builder("support")
        .name_server(cluster.name_server())
        .selector(FastLane::default())
        .build()?;
    producer.start().await?;

    let fast_lane = producer.queues("tickets").await?.remove(0);
    for tag in ["routine", "urgent", "routine", "routine", "urgent"] {
        let receipt = producer.send(Message::new("tickets", "help").tag(tag)).await?;
        println!("{tag:>7} -> {}", receipt.queue());
        assert_eq!(*receipt.queue() == fast_lane, tag == "urgent");
    }
    Ok(producer.shutdown().await?)
}
