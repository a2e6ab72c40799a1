//! The hello-world producer whose weight is limited.

use liftmq::{BoxError, DefaultProducer, Message};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let producer = DefaultProducer::builder("hello").build()?;
    producer.start().await?;
    producer.send(Message::new("greetings", "hello")).await?;
    Ok(producer.shutdown().await?)
}
