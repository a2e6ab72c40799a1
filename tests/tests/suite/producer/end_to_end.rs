//! From our producer to our consumer.

use liftmq::{Message, PushConsumer, Received, StartFrom};
use liftmq_remoting::protocol::code;

use super::*;

behaviour!(
    the_introductory_programs_run,
    one_keys_messages_reach_an_orderly_consumer_in_order,
    closing_a_consumer_leaves_the_producer_beside_it_working,
    batched_and_resent_bodies_reach_the_handler_byte_for_byte,
    bodies_that_java_compressed_reach_the_handler_byte_for_byte,
);

type ProgramResult = Result<(), Box<dyn std::error::Error>>;

#[rustfmt::skip]
#[allow(unused_variables, reason = "the program is kept as it is published")]
async fn producing_program(name_server: &str) -> ProgramResult {
    let producer = DefaultProducer::builder("checkout").name_server(name_server).build()?;
    producer.start().await?;
    let receipt = producer.send(Message::new("orders", "paid").tag("eu").key("o-17")).await?;
    let delivery = producer.send_async(Message::new("orders", "shipped").order_key("o-17")).await?;
    producer.send_oneway(Message::new("clicks", "home")).await?;
    let receipt = delivery.await?;
    producer.shutdown().await?;
    Ok(())
}

#[rustfmt::skip]
async fn consuming_program(name_server: &str) -> Result<PushConsumer, liftmq::Error> {
    let consumer = PushConsumer::builder("billing")
        .name_server(name_server)
        .subscribe("orders", "eu || us")
        .start_from(StartFrom::First)
        .handler(|message: Received| async move {
            let text = std::str::from_utf8(message.body())?;
            println!("{text}");
            Ok(())
        })
        .build()?;
    consumer.start().await?;
    Ok(consumer)
}

/// On Apache, the name server is the published programs' `127.0.0.1:9876`.
async fn the_introductory_programs_run(cluster: Cluster) {
    producing_program(cluster.name_server()).await.unwrap();
    assert_eq!(cluster.await_stored("clicks", 1).await[0].text(), "home");
    let orders = cluster.await_stored("orders", 2).await;
    assert!(["paid", "shipped"].iter().all(|text| orders.iter().any(|record| record.text() == *text)));

    let consumer = consuming_program(cluster.name_server()).await.unwrap();
    let committed = async || cluster.committed_total("billing", "orders").await;
    eventually_eq("the committed offsets", orders.len() as i64, committed).await;
    consumer.shutdown().await.unwrap();
}

async fn one_keys_messages_reach_an_orderly_consumer_in_order(cluster: Cluster) {
    let topic = cluster.topic(2).await;
    let inbox = Inbox::start(Inbox::builder(&cluster, &cluster.group(), &topic).orderly()).await;
    let producer = started(cluster.producer()).await;
    let receipts = send_all(&producer, numbered(&topic, 1..6).map(|message| message.order_key("o-17"))).await;
    assert!(receipts.iter().all(|receipt| receipt.queue() == receipts[0].queue()));
    assert_eq!(inbox.await_texts(5).await, ["1", "2", "3", "4", "5"]);
}

async fn closing_a_consumer_leaves_the_producer_beside_it_working(cluster: Cluster) {
    let (topic, group) = (cluster.topic(2).await, cluster.group());
    let producer = started(cluster.producer().topic(&topic)).await;
    let mut client_ids = Vec::new();
    for body in ["first", "second"] {
        producer.send(Message::new(&topic, body)).await.unwrap();
        let inbox = Inbox::start(Inbox::builder(&cluster, &group, &topic)).await;
        assert_eq!(inbox.await_texts(1).await, [body]);
        client_ids.extend(cluster.members(&group, BROKER_A).await);
        inbox.consumer.shutdown().await.unwrap();
        eventually("the consumer has left", async || cluster.members(&group, BROKER_A).await.is_empty())
            .await;
    }
    assert_eq!(client_ids, [client_ids[0].as_str(); 2], "both shared the producer's instance");
}

async fn batched_and_resent_bodies_reach_the_handler_byte_for_byte(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    let mut bodies: Vec<_> = (0..10).map(|n| vec![n; 1024]).collect();
    let batch = bodies.iter().map(|body| Message::new(&scene.topic, body.clone()));
    let mut results = scene.producer.send_batch(batch).await;
    for body in [noise(300_000), b"squeeze ".repeat(40_000)] {
        scene.net.on(SENDS).times(1).answer(code::SERVICE_NOT_AVAILABLE);
        results.push(scene.producer.send(Message::new(&scene.topic, body.clone())).await);
        bodies.push(body);
    }

    let received = Inbox::of(&scene.cluster, &scene.topic).await.await_received(4 + bodies.len()).await;
    for (result, body) in results.into_iter().zip(bodies) {
        let receipt = result.unwrap();
        assert!(received.iter().any(|message| message.id() == receipt.id() && message.body() == body));
    }
}

async fn bodies_that_java_compressed_reach_the_handler_byte_for_byte(cluster: Cluster) {
    use base64::Engine;
    // From the compressors of the 5.5.0 Java client. Older clients name no codec for zlib.
    const ZLIB: &str = "eF7txjENACAMADArM8SxWSBcHHvmP/gg7dXqfc+sjBIRERERERERERERERERERER+TcPi9FNJQ==";
    const LZ4: &str =
        "BCJNGGBwczYAAACfUm9ja2V0TVEgCQD//////////////////////////////////////////////ypQZXRNUSAAAAAA";
    const ZSTD: &str = "KLUv/QBYjAAASFJvY2tldE1RIAEAHIN8OQIBAAA=";
    let topic = cluster.topic_on(&[BROKER_A], 1).await;
    for (sys_flag, body) in [(0x1, ZLIB), (0x301, ZLIB), (0x101, LZ4), (0x201, ZSTD)] {
        let body = base64::engine::general_purpose::STANDARD.decode(body).unwrap();
        cluster
            .send_raw_with(&queue(&topic, BROKER_A, 0), body, &[], |send| send.sys_flag = Some(sys_flag))
            .await;
    }
    assert!(Inbox::of(&cluster, &topic).await.await_texts(4).await == vec!["RocketMQ ".repeat(1000); 4]);
}
