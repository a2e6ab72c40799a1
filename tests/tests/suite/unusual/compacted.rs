//! Topics with `cleanup.policy=COMPACTION`. `special/unusual/` has those whose messages have expired.

use liftmq_remoting::protocol::Frame;

use super::*;

behaviour!(
    [mock, apache5]
    a_message_with_no_key_fails_also_among_others,
    a_retry_is_of_the_message_that_failed,
    a_topic_that_is_made_again_as_compacted_confirms_no_message_without_a_key,
    an_ordered_message_with_no_key_fails_where_only_batches_may_have_an_order_key,
);
behaviour!(messages_with_no_key_are_batched_on_a_plain_topic);

const COMPACTED: &str = "+cleanup.policy=COMPACTION";

async fn a_message_with_no_key_fails_also_among_others(cluster: Cluster) {
    let Stage { topic, net, .. } = stage_with(&cluster, COMPACTED).await;
    let producer = started(net.producer()).await;
    // What the broker takes on one topic says nothing about another.
    warm_up(&producer, &cluster.topic_on(&[BROKER_A], 1).await).await;
    let messages = numbered(&topic, 0..1000).zip(0..).map(|(message, number)| match number {
        500 | 501 => message,
        700 => message.key("\t"),
        _ => message.key(number.to_string()),
    });
    let mut refused = Vec::new();
    for (number, delivery) in accept_all(&producer, messages).await.into_iter().enumerate() {
        if let Err(error) = delivery.await {
            assert_eq!((error.kind(), error.outcome()), (ErrorKind::InvalidMessage, Outcome::NotStored));
            assert_mentions(&error, &["key is missing"]);
            refused.push(number);
        }
    }
    assert_eq!(refused, [500, 501, 700]);
    assert_eq!(cluster.stored(&topic).await.len(), 997);
    assert!(net.requests(SENDS).len() < 100, "those with keys are still batched");
}

async fn a_topic_that_is_made_again_as_compacted_confirms_no_message_without_a_key(cluster: Cluster) {
    let (topic, admin) = (cluster.topic_on(&[BROKER_A], 2).await, admin(&cluster).await);
    let producer = started(cluster.producer()).await;
    send_all(&producer, numbered(&topic, 0..10)).await;
    admin.delete_topic(&topic).await.unwrap();
    cluster.put_topic_with(&topic, &[BROKER_A], 2, |put| put.attributes = COMPACTED.into()).await;
    for _ in 0..2 {
        for result in producer.send_batch(numbered(&topic, 0..10)).await {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidMessage);
        }
    }
}

/// A proxy is like that for a topic of type `NORMAL`.
async fn an_ordered_message_with_no_key_fails_where_only_batches_may_have_an_order_key(cluster: Cluster) {
    let Stage { topic, net, .. } = stage_with(&cluster, COMPACTED).await;
    let plain = cluster.topic_on(&[BROKER_A], 1).await;
    net.on(SENDS)
        .when(|request| request.header.fields.get("i").is_some_and(|text| text.contains("__SHARDINGKEY")))
        .answer_with(|_| Frame::failure(code::MESSAGE_ILLEGAL, "TopicMessageType validate failed"));
    let producer = started(net.producer()).await;
    producer.send(Message::new(&topic, "kept").order_key(1).key("k")).await.unwrap();
    let error = producer.send(Message::new(&topic, "refused").order_key(1)).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::InvalidMessage, Outcome::NotStored));
    assert_mentions(&error, &["key is missing"]);

    send_all(&producer, numbered(&plain, 0..200).map(|message| message.order_key(1))).await;
    assert_eq!(numbers(&cluster.stored(&plain).await), Vec::from_iter(0..200));
    assert!(net.requests(SENDS).len() < 100, "a plain topic still gets batches");
}

async fn messages_with_no_key_are_batched_on_a_plain_topic(cluster: Cluster) {
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    let producer = started(net.producer()).await;
    producer.send(Message::new(&topic, "first").key("k")).await.unwrap();
    assert!(producer.send_batch(numbered(&topic, 0..1000)).await.iter().all(Result::is_ok));
    assert!(net.requests(SENDS).len() < 100);
}

/// Its record names a place in the compaction log, at which the commit log has another message or none.
async fn a_retry_is_of_the_message_that_failed(cluster: Cluster) {
    cluster.fill(&queue(&cluster.topic_on(&[BROKER_A], 1).await, BROKER_A, 0), ["a stranger"]).await;
    let stage = stage_with(&cluster, COMPACTED).await;
    for body in ["flaky", "fine"] {
        cluster.send_raw(&stage.first(), body, &[("KEYS", body)]).await;
    }
    cluster.put_topic(&names::retry_topic(&stage.group), &[BROKER_A], 1).await;
    let _consumer =
        stage.push().max_retries(1).handler(stage.seen.failing("flaky", u32::MAX)).started().await;
    assert_eq!(stage.seen.await_sorted(3).await, ["fine", "flaky", "flaky"]);
    assert_eq!(stage.dead_letters(1).await[0].text(), "flaky");
}
