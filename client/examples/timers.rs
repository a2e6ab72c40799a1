//! Schedules a reminder for each of two unpaid orders, and recalls the one that is paid in time.

use std::time::Duration;

use liftmq::{BoxError, DefaultProducer, Message, PushConsumer, Received, StartFrom};
use liftmq_nameserver_mock::MockCluster;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cluster = MockCluster::start().await?;
    cluster.create_topic("reminders", 1);
    let producer = DefaultProducer::builder("checkout").name_server(cluster.name_server()).build()?;
    producer.start().await?;

    let in_an_hour = |order| Message::new("reminders", order).deliver_after(Duration::from_secs(3600));
    let paid = producer.send(in_an_hour("o-1")).await?;
    producer.send(in_an_hour("o-2")).await?;
    producer.recall(paid.recall_handle().ok_or("this broker cannot recall")?).await?;

    let (reminded, mut reminders) = tokio::sync::mpsc::unbounded_channel();
    let consumer = PushConsumer::builder("dunning")
        .name_server(cluster.name_server())
        .subscribe("reminders", "*")
        .start_from(StartFrom::First)
        .handler(move |message: Received| {
            let sent = reminded.send(message.body().to_vec());
            async move { Ok(sent?) }
        })
        .build()?;
    consumer.start().await?;

    cluster.advance_clock(Duration::from_secs(3601));
    let order = String::from_utf8(reminders.recv().await.ok_or("the consumer stopped")?)?;
    println!("an hour later, {order} is still unpaid");
    assert_eq!((&*order, cluster.messages("reminders").len()), ("o-2", 1));

    consumer.shutdown().await?;
    Ok(producer.shutdown().await?)
}
