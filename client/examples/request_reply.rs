//! Asks a pricing service a question, and waits for its answer.

use std::time::Duration;

use liftmq::{BoxError, DefaultProducer, Message, PushConsumer, Received};
use liftmq_nameserver_mock::MockCluster;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cluster = MockCluster::start().await?;
    cluster.create_topic("prices", 2);
    let producer = DefaultProducer::builder("shop").name_server(cluster.name_server()).build()?;
    producer.start().await?;

    let replier = producer.clone();
    let pricing = PushConsumer::builder("pricing")
        .name_server(cluster.name_server())
        .subscribe("prices", "*")
        .handler(move |request: Received| {
            let replier = replier.clone();
            async move {
                let price = if request.body() == "tea".as_bytes() { "3.50" } else { "unknown" };
                replier.send(Message::reply_to(&request, price)).await?;
                Ok(())
            }
        })
        .build()?;
    pricing.start().await?;

    let reply = producer.request(Message::new("prices", "tea"), Duration::from_secs(30)).await?;
    let price = std::str::from_utf8(reply.body())?;
    println!("tea costs {price}");
    assert_eq!(price, "3.50");

    pricing.shutdown().await?;
    Ok(producer.shutdown().await?)
}
