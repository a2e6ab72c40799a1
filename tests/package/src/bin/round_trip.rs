//! Sends a message to the topic that it is given, and receives it.

use liftmq::{BoxError, DefaultProducer, Message, PullConsumer, StartFrom};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let topic = std::env::args().nth(1).ok_or("usage: round_trip TOPIC")?;
    let producer = DefaultProducer::builder("checkout").build()?;
    producer.start().await?;
    let receipt = producer.send(Message::new(&topic, "paid")).await?;
    producer.shutdown().await?;

    let mut consumer =
        PullConsumer::builder("billing").subscribe(&topic, "*").start_from(StartFrom::First).build()?;
    consumer.start().await?;
    let message = consumer.receive().await.ok_or("the consumer stopped")?;
    assert_eq!((message.id(), message.body()), (receipt.id(), &b"paid"[..]));
    message.ack();
    Ok(consumer.shutdown().await?)
}
