//! liftmq over gRPC, with Apache's Java clients for gRPC and for remoting.

use std::collections::BTreeSet;

use liftmq::{Compression, DefaultProducer, Message};
use liftmq_remoting::protocol::compression::Codec;
use liftmq_tests::consuming::grpc_push;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

use super::{Sample, from_java, to_java};

behaviour!([apache5] within 240:
    messages_cross_with_both_of_javas_clients,
    order_keys_priorities_and_lite_topics_cross_with_javas_grpc_client,
    a_group_is_shared_with_javas_grpc_consumer,
);

/// A proxy refuses a control character in a property.
fn assortment() -> Vec<Sample> {
    let mut samples = Sample::assortment();
    samples
        .iter_mut()
        .flat_map(|sample| sample.properties.values_mut())
        .for_each(|value| value.retain(|c| c != '\n'));
    samples
}

async fn producer(cluster: &Cluster, compression: Compression) -> DefaultProducer {
    started(patient(&cluster.group(), &cluster.grpc_address()).compression(compression)).await
}

async fn inbox(cluster: &Cluster, group: &str, topic: &str) -> Inbox {
    Inbox::start(grpc_push(group, &cluster.grpc_address()).subscribe(topic, "*")).await
}

async fn messages_cross_with_both_of_javas_clients(cluster: Cluster) {
    let (topic, remoting, grpc) =
        (cluster.topic(2).await, cluster.java(), cluster.java_grpc(&cluster.grpc_address()));
    let mut sent = Vec::new();
    for compression in [Compression::None, Compression::Zlib] {
        let (producer, samples) = (producer(&cluster, compression).await, assortment());
        for sample in &samples {
            sent.push((
                producer.send(to_java::message(&topic, sample)).await.unwrap().id().to_owned(),
                sample.clone(),
            ));
        }
        let results =
            producer.send_batch(samples.iter().map(|sample| to_java::message(&topic, sample))).await;
        sent.extend(results.into_iter().map(|result| result.unwrap().id().to_owned()).zip(samples));
    }
    assert!(cluster.stored(&topic).await.iter().any(|stored| stored.codec() == Some(Codec::Zlib)));

    let (old, new) = (remoting.producer(json!({})).await, grpc.producer(json!({})).await);
    for (producer, codec) in [(&old, "zlib"), (&old, "lz4"), (&old, "zstd"), (&new, "none")] {
        let messages = Vec::from_iter(assortment().iter().map(from_java::outgoing));
        let receipts = producer.send_with(&topic, &messages, json!({ "codec": codec })).await;
        sent.extend(receipts.into_iter().map(|receipt| receipt.msg_id).zip(assortment()));
    }

    let ours = inbox(&cluster, &cluster.group(), &topic).await.await_received(sent.len()).await;
    for (id, expected) in &sent {
        assert_eq!(
            ours.iter().find(|message| message.id() == id).map(from_java::sample).as_ref(),
            Some(expected)
        );
    }
    // Over remoting we see what the proxy adds to a message, and must not pass that off as the sender's.
    let ours = Inbox::of(&cluster, &topic).await.await_received(sent.len()).await;
    for (id, expected) in &sent {
        assert_eq!(
            ours.iter().find(|message| message.id() == id).map(from_java::sample).as_ref(),
            Some(expected)
        );
    }
    for java in [remoting, grpc] {
        let theirs =
            java.consumer(&cluster.group(), &topic, json!({})).await.await_received(sent.len()).await;
        for (id, expected) in &sent {
            assert_eq!(
                theirs.iter().find(|message| message.msg_id == *id).map(to_java::sample).as_ref(),
                Some(expected)
            );
        }
    }
}

async fn order_keys_priorities_and_lite_topics_cross_with_javas_grpc_client(cluster: Cluster) {
    let java = cluster.java_grpc(&cluster.grpc_address());
    let (ours, theirs) = (producer(&cluster, Compression::None).await, java.producer(json!({})).await);
    let (fifo, ranked, lite) = tokio::join!(
        cluster.topic_of("FIFO", 4),
        cluster.topic_of("PRIORITY", 4),
        cluster.topic_of("LITE", 4)
    );
    ours.send(Message::new(&fifo, "ours").order_key("o-17")).await.unwrap();
    theirs.send(&fifo, &[Outgoing::new("theirs").with("message_group", "o-17")]).await;
    ours.send(Message::new(&ranked, "ours").priority(2)).await.unwrap();
    theirs.send(&ranked, &[Outgoing::new("theirs").with("priority", 2)]).await;
    ours.send(Message::new(&lite, "ours").lite_topic("chat")).await.unwrap();
    theirs.send(&lite, &[Outgoing::new("theirs").with("lite_topic", "chat")]).await;
    for topic in [&fifo, &lite] {
        let stored = cluster.await_stored(topic, 2).await;
        assert_eq!(stored[0].queue, stored[1].queue);
    }

    for (topic, group, options, expected) in [
        (&fifo, cluster.group(), json!({}), (Some("o-17"), None, None)),
        (&ranked, cluster.group(), json!({}), (None, Some(2), None)),
        (
            &lite,
            cluster.lite_group(&lite, &[]).await,
            json!({ "lite_topics": ["chat"] }),
            (None, None, Some("chat")),
        ),
    ] {
        for got in java.consumer(&group, topic, options).await.await_received(2).await {
            assert_eq!((got.message_group.as_deref(), got.priority, got.lite_topic.as_deref()), expected);
        }
        // A plain group reads all the lite topics of their parent.
        for got in inbox(&cluster, &cluster.group(), topic).await.await_received(2).await {
            assert_eq!(
                (got.order_key(), got.priority().map(|priority| priority as i32), got.lite_topic()),
                expected
            );
        }
    }
}

async fn a_group_is_shared_with_javas_grpc_consumer(cluster: Cluster) {
    let (topic, group) = (cluster.topic(2).await, cluster.group());
    let theirs = cluster.java_grpc(&cluster.grpc_address()).consumer(&group, &topic, json!({})).await;
    let (ours, producer) =
        (inbox(&cluster, &group, &topic).await, producer(&cluster, Compression::None).await);
    let mut sent = BTreeSet::new();
    eventually("both members get a share", async || {
        let receipts = send_all(&producer, numbered(&topic, 0..100)).await;
        sent.extend(receipts.iter().map(|receipt| receipt.id().to_owned()));
        !ours.received().is_empty() && !theirs.received().is_empty()
    })
    .await;
    eventually_eq("each message, once", Vec::from_iter(sent), async || {
        let ours = ours.received().into_iter().map(|message| message.id().to_owned());
        let mut ids = Vec::from_iter(ours.chain(theirs.received().into_iter().map(|message| message.msg_id)));
        ids.sort();
        ids
    })
    .await;
}
