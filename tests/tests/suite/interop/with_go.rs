//! Messages to and from Go.

use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

use super::{Sample, from_java, to_java};

behaviour!([apache] within 240: messages_cross_to_and_from_go_intact);

async fn messages_cross_to_and_from_go_intact(cluster: Cluster) {
    let (go, topic) = (cluster.go(), cluster.topic_on(&[BROKER_A], 1).await);
    let (producer, mut sent) = (go.producer(json!({})).await, Vec::new());
    for (samples, is_batch) in [
        (Sample::assortment(), false),
        (Sample::assortment(), true),
        (vec![Sample::nearly_4_mebibytes()], false),
    ] {
        let messages: Vec<_> = samples.iter().map(from_java::outgoing).collect();
        producer.send_with(&topic, &messages, json!({ "batch": is_batch })).await;
        sent.extend(samples);
    }
    let mut ours = Inbox::of(&cluster, &topic).await.await_received(sent.len()).await;
    ours.sort_by_key(liftmq::Received::offset);
    assert_eq!(ours.iter().map(from_java::sample).collect::<Vec<_>>(), sent);

    let (topic, producer) = (cluster.topic_on(&[BROKER_A], 1).await, started(cluster.producer()).await);
    let receipts = send_all(&producer, sent.iter().map(|sample| to_java::message(&topic, sample))).await;
    let theirs = go.consumer(&cluster.group(), &topic, json!({})).await.await_received(sent.len()).await;
    for (receipt, expected) in receipts.iter().zip(sent) {
        assert_eq!(theirs.iter().find(|got| got.msg_id == receipt.id()).map(to_java::sample), Some(expected));
    }
}
