//! Our producer, as Java sees it.

use liftmq::{Compression, Message};
use liftmq_remoting::protocol::command::SendMessage;
use liftmq_remoting::protocol::properties;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

use super::{Sample, from_java};

behaviour!([apache] within 240: java_and_our_consumer_receive_every_kind_of_message_intact, order_keys_land_where_java_puts_them);

pub(super) fn message(topic: &str, sample: &Sample) -> Message {
    let message = sample.tag.iter().fold(Message::new(topic, sample.body.clone()), Message::tag);
    let message = sample.keys.iter().fold(message, Message::key);
    sample.properties.iter().fold(message, |message, (name, value)| message.property(name, value))
}

pub(super) fn sample(received: &PeerMessage) -> Sample {
    let PeerMessage { body, tag, keys, mut properties, .. } = received.clone();
    properties.retain(|name, _| !properties::is_system(name));
    Sample { body, tag, keys, properties }
}

async fn java_and_our_consumer_receive_every_kind_of_message_intact(cluster: Cluster) {
    let (java, topic, net) = (cluster.java(), cluster.topic(2).await, cluster.interpose().await);
    let mut sent = Vec::new();
    for compression in [Compression::Zlib, Compression::Lz4, Compression::Zstd] {
        let producer = started(net.producer().compression(compression).max_batch_bytes(1 << 20)).await;
        let samples = Sample::assortment();
        for sample in &samples {
            let delivery = producer.send_async(message(&topic, sample)).await.unwrap();
            sent.push((delivery.await.unwrap().id().to_owned(), sample.clone()));
        }
        net.clear_log();
        let results = producer.send_batch(samples.iter().map(|sample| message(&topic, sample))).await;
        sent.extend(results.into_iter().map(|result| result.unwrap().id().to_owned()).zip(samples));
        let batches = net.requests([SendMessage::CODE_BATCH]);
        assert!(
            batches.iter().any(|batch| batch.command::<SendMessage>().sys_flag != Some(0)),
            "none is compressed"
        );
    }
    let producer = started(cluster.producer()).await;
    let large = Sample::nearly_4_mebibytes();
    sent.push((producer.send(message(&topic, &large)).await.unwrap().id().to_owned(), large));
    producer.send_oneway(Message::new(&topic, "oneway").flag(-7)).await.unwrap();

    let received =
        java.consumer(&cluster.group(), &topic, json!({})).await.await_received(sent.len() + 1).await;
    let ours = Inbox::of(&cluster, &topic).await.await_received(sent.len() + 1).await;
    for (id, expected) in &sent {
        assert_eq!(
            received.iter().find(|message| message.msg_id == *id).map(sample).as_ref(),
            Some(expected)
        );
        assert_eq!(
            ours.iter().find(|message| message.id() == id).map(from_java::sample).as_ref(),
            Some(expected)
        );
    }
    assert!(ours.iter().any(|message| message.body() == b"oneway" && message.flag() == -7));
    assert!(received.iter().any(|message| message.body == b"oneway" && message.flag == -7));
}

async fn order_keys_land_where_java_puts_them(cluster: Cluster) {
    let java = cluster.java();
    // Thirteen queues, on unequal brokers and with ids that sort differently as text.
    let topic = cluster.topic_on(&[BROKER_B], 2).await;
    cluster.put_topic(&topic, &[BROKER_A], 11).await;

    let bytes = noise(8 * 994);
    let random = bytes.as_chunks().0.iter().map(|chunk| i64::from_be_bytes(*chunk));
    let longs: Vec<_> =
        [0, -1, i64::MIN, i64::MAX, i32::MIN.into(), 1 << 31].into_iter().chain(random).collect();
    let blank = || Message::new(&topic, "x");
    let mut cases = Vec::new();
    for (index, long) in longs.into_iter().enumerate() {
        // The first has the hash `i32::MIN`, whose absolute value is negative.
        let text = if index == 0 {
            "polygenelubricants".into()
        } else {
            format!("{}{long}", ["o-", "订单", "😀", "é"][index % 4])
        };
        cases.push((json!({ "string": text }), blank().order_key(text)));
        cases.push((json!({ "int": long as i32 }), blank().order_key(long as i32)));
        cases.push((json!({ "long": long }), blank().order_key(long)));
    }
    let (keys, messages): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    assert_eq!(keys.len(), 3000);

    let receipts = send_all(&started(cluster.producer()).await, messages).await;
    let javas = java.producer(json!({})).await.hash_select(&topic, &keys).await;
    let stored = cluster.stored(&topic).await.into_iter();
    let ours: std::collections::HashMap<_, _> = stored
        .map(|record| (record.id().to_owned(), (record.queue.broker_name, record.queue.queue_id)))
        .collect();
    assert_eq!(javas.len(), keys.len());
    for ((key, receipt), java) in keys.iter().zip(&receipts).zip(&javas) {
        assert_eq!(&ours[receipt.id()], java, "{key}");
    }
}
