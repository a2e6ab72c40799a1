//! Apache's unmodified Java client for gRPC, with its default TLS: the mock must serve it as a real proxy does.

use std::time::Duration;

use liftmq_remoting::protocol::names;
use liftmq_tests::*;
use serde_json::{Value, json};

behaviour!([apache5] within 240: javas_grpc_client_works_against_a_proxy, javas_grpc_client_works_against_the_mock);

async fn javas_grpc_client_works_against_a_proxy(apache: Cluster) {
    exercise(&apache, &apache.java_grpc(&apache.grpc_address())).await;
}

/// Declared for Apache because it needs its client. Its cluster is left alone.
async fn javas_grpc_client_works_against_the_mock(apache: Cluster) {
    let cluster = Cluster::prepare(Target::Mock, "grpc").await;
    let java = apache.java_grpc(&cluster.grpc_address());
    exercise(&cluster, &java).await;

    let guarded = Setup::prepare(Target::Mock, "grpc").await.credentials("till", "secret").proxies(1);
    let guarded = guarded.mock(|mock| mock.user("till", "secret")).start().await;
    let (topic, java) = (guarded.topic(1).await, apache.java_grpc(&guarded.grpc_address()));
    let producer = java.producer(json!({ "access_key": "till", "secret_key": "secret" })).await;
    producer.send(&topic, &[Outgoing::new("signed")]).await;
    assert_eq!(guarded.stored_texts(&topic).await, ["signed"]);
}

async fn exercise(cluster: &Cluster, java: &Peer) {
    let transactional = cluster.topic_of("TRANSACTION", 1).await;
    let producer = &java.producer(json!({ "topics": [transactional], "check": "commit" })).await;
    tokio::join!(
        retries_and_dead_letters(cluster, java, producer),
        message_groups(cluster, java, producer),
        timers_and_priorities(cluster, java, producer),
        lite_topics(cluster, java, producer),
        transactions(cluster, producer, &transactional),
    );
    producer.stop().await;
}

fn texts(messages: &[PeerMessage]) -> Vec<&str> {
    messages.iter().map(PeerMessage::text).collect()
}

async fn retries_and_dead_letters(cluster: &Cluster, java: &Peer, producer: &PeerProducer) {
    let topic = cluster.topic(2).await;
    let sent = [
        Outgoing::new("paid").tag("eu").keys(&["o-17"]).property("n", "5"),
        Outgoing::new("other").tag("us"),
    ];
    let receipts = producer.send(&topic, &sent).await;
    let group = cluster.group_with_retries(false, 1, Duration::from_secs(1)).await;
    let push = java.consumer(&group, &topic, json!({ "tags": "eu", "fail_first": 9 })).await;
    let simple = java
        .consumer(&cluster.group(), &topic, json!({ "tags": "eu", "simple": true, "fail_first": 1 }))
        .await;
    for consumer in [&push, &simple] {
        for (message, retries) in consumer.await_received(2).await.into_iter().zip(0..) {
            assert_eq!(
                (message.text(), &message.msg_id, message.reconsume_times),
                ("paid", &receipts[0].msg_id, retries)
            );
            assert_eq!(
                (message.tag.as_deref(), &*message.keys[0], &*message.properties["n"]),
                (Some("eu"), "o-17", "5")
            );
        }
    }
    assert_eq!(cluster.await_stored(&names::dead_letter_topic(&group), 1).await[0].text(), "paid");
    assert_eq!(push.received().len(), 2);
}

async fn message_groups(cluster: &Cluster, java: &Peer, producer: &PeerProducer) {
    let (topic, numbers) =
        (cluster.topic_of("FIFO", 2).await, Vec::from_iter((0..40).map(|number| number.to_string())));
    let sent = numbers.iter().map(|number| Outgoing::new(number).with("message_group", "o-17"));
    producer.send(&topic, &Vec::from_iter(sent)).await;
    let group = cluster.group_with_retries(true, 3, Duration::from_secs(1)).await;
    let received = java.consumer(&group, &topic, json!({})).await.await_received(40).await;
    assert_eq!(texts(&received), numbers);
    assert_eq!(received[0].message_group.as_deref(), Some("o-17"));
}

async fn timers_and_priorities(cluster: &Cluster, java: &Peer, producer: &PeerProducer) {
    let (delayed, ranked) = (cluster.topic_of("DELAY", 1).await, cluster.topic_of("PRIORITY", 4).await);
    producer.send(&delayed, &[Outgoing::new("late").with("delay_ms", 2000)]).await;
    producer.send(&ranked, &[Outgoing::new("urgent").with("priority", 3)]).await;
    let late = &cluster.await_stored(&delayed, 1).await[0].record;
    assert!(late.store_timestamp() - late.born_timestamp() >= 1000);
    let urgent = java.consumer(&cluster.group(), &ranked, json!({})).await.await_received(1).await;
    assert_eq!((urgent[0].priority, cluster.stored(&ranked).await[0].queue.queue_id), (Some(3), 3));
}

async fn lite_topics(cluster: &Cluster, java: &Peer, producer: &PeerProducer) {
    let topic = cluster.topic_of("LITE", 2).await;
    let group = cluster.lite_group(&topic, &[]).await;
    let consumer = java.consumer(&group, &topic, json!({ "lite_topics": ["chat"] })).await;
    for (count, body) in (1..).zip(["first", "second"]) {
        let to = |lite_topic| Outgoing::new(body).with("lite_topic", lite_topic);
        producer.send(&topic, &[to("other"), to("chat")]).await;
        let last = consumer.await_received(count).await.pop().unwrap();
        assert_eq!((last.text(), last.lite_topic.as_deref()), (body, Some("chat")));
    }
}

async fn transactions(cluster: &Cluster, producer: &PeerProducer, topic: &str) {
    for local in ["commit", "unknown"] {
        let arguments = json!({ "topic": topic, "message": Outgoing::new(local), "local": local });
        producer.call::<Value>("send_transaction", arguments).await;
        eventually("the transaction commits", async || {
            cluster.stored_texts(topic).await.contains(&local.into())
        })
        .await;
    }
    assert!(texts(&producer.checked()).contains(&"unknown"));
}
