use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use liftmq::{BoxError, Call, Error, Hook};
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::java;
use parking_lot::Mutex;

use super::*;

behaviour!([mock, apache5]
    every_mode_stores_its_message_with_all_its_parts,
    sends_are_batched_and_each_receipt_has_its_offset,
    each_order_key_keeps_one_queue_and_its_order,
    a_message_that_the_proxy_refuses_fails_alone,
    a_compacted_topic_confirms_no_message_without_a_key,
    a_topic_takes_only_its_type_and_a_missing_one_is_named,
    large_bodies_are_stored_as_zlib,
    timers_fire_and_can_be_recalled,
    a_namespace_goes_before_the_names,
    hooks_see_every_call_and_traces_go_to_a_topic_of_ones_own,
);

async fn every_mode_stores_its_message_with_all_its_parts(cluster: Cluster) {
    let topic = cluster.topic_of("NORMAL", 2).await;
    let producer = started(producer(&cluster).topic(&topic)).await;
    let full = Message::new(&topic, "0").tag("eu").key("o-17").key("é").property("currency", "EUR");
    let receipt = producer.send(full).await.unwrap();
    producer.send_async(Message::new(&topic, "1")).await.unwrap().await.unwrap();
    producer.send_oneway(Message::new(&topic, "2")).await.unwrap();
    producer.send_with_callback(Message::new(&topic, "3"), |result| drop(result.unwrap())).await.unwrap();
    assert!(producer.health().is_ok());
    producer.shutdown().await.unwrap();

    let stored = cluster.await_stored(&topic, 4).await;
    assert_eq!(BTreeSet::from_iter(numbers(&stored)), (0..4).collect());
    let first = stored.iter().find(|record| record.id() == receipt.id()).unwrap();
    let parts = ["TAGS", "KEYS", "currency"].map(|name| first.property(name).unwrap());
    assert_eq!(parts, ["eu", "o-17 é", "EUR"]);
    assert_eq!((receipt.queue().topic(), receipt.queue().broker(), receipt.offset_id()), (&*topic, "", None));
}

async fn sends_are_batched_and_each_receipt_has_its_offset(cluster: Cluster) {
    let topic = cluster.topic_of("NORMAL", 2).await;
    let producer = started(producer(&cluster)).await;
    let receipts = send_all(&producer, numbered(&topic, 0..5000).map(|message| message.tag("eu"))).await;
    assert!(producer.stats().requests() < 1000, "{:?}", producer.stats());

    let stored = cluster.await_stored(&topic, 5000).await;
    let by_id = BTreeMap::from_iter(stored.iter().map(|record| (record.id(), record)));
    assert_eq!(stored.len(), 5000);
    for (number, receipt) in receipts.iter().enumerate() {
        let record = by_id[receipt.id()];
        assert_eq!((record.text(), record.queue_offset() as u64), (number.to_string(), receipt.offset()));
        assert_eq!(record.property("TAGS"), Some("eu"));
    }
}

async fn each_order_key_keeps_one_queue_and_its_order(cluster: Cluster) {
    let topic = cluster.topic_of("FIFO", 3).await;
    let producer = started(producer(&cluster)).await;
    let keyed = numbered(&topic, 0..400).zip(0..).map(|(message, number)| message.order_key(number % 40));
    send_all(&producer, keyed).await;

    let (stored, queues) = (cluster.await_stored(&topic, 400).await, cluster.queues(&topic).await);
    for key in 0..40 {
        let mut own = stored.clone();
        own.retain(|record| record.property("__SHARDINGKEY") == Some(&key.to_string()));
        assert_eq!(numbers(&own), Vec::from_iter((key..400).step_by(40)));
        // The producer keeps the keys of different brokers apart by this same hash.
        let expected = &queues[java::consistent_hash(&key.to_string(), queues.len())];
        assert!(own.iter().all(|record| record.queue == *expected), "key {key}");
    }
}

async fn assert_only_these_fail(producer: &liftmq::DefaultProducer, messages: Vec<Message>, bad: &[usize]) {
    let mut refused = Vec::new();
    for (number, result) in producer.send_batch(messages).await.into_iter().enumerate() {
        if let Err(error) = result {
            assert_eq!(
                (error.kind(), error.outcome()),
                (ErrorKind::InvalidMessage, Outcome::NotStored),
                "{error}"
            );
            refused.push(number);
        }
    }
    assert_eq!(refused, bad);
}

async fn a_message_that_the_proxy_refuses_fails_alone(cluster: Cluster) {
    let topic = cluster.topic_of("NORMAL", 2).await;
    let messages = numbered(&topic, 0..200).enumerate().map(|(number, message)| match number {
        70 => message.property("note", "two\nlines"),
        71 => message.tag("a|b"),
        150 => message.property("long", "x".repeat(17_000)),
        _ => message,
    });
    assert_only_these_fail(&started(producer(&cluster)).await, messages.collect(), &[70, 71, 150]).await;
    assert_eq!(cluster.await_stored(&topic, 197).await.len(), 197);
}

async fn a_compacted_topic_confirms_no_message_without_a_key(cluster: Cluster) {
    let (topic, attributes) = (cluster.unique("t"), "+message.type=NORMAL,+cleanup.policy=COMPACTION");
    cluster.put_topic_with(&topic, &[BROKER_A], 1, |put| put.attributes = attributes.into()).await;
    let messages = numbered(&topic, 0..200)
        .enumerate()
        .map(|(number, message)| if number % 90 == 80 { message } else { message.key(number.to_string()) });
    assert_only_these_fail(&started(producer(&cluster)).await, messages.collect(), &[80, 170]).await;
}

async fn a_topic_takes_only_its_type_and_a_missing_one_is_named(cluster: Cluster) {
    let (normal, fifo) = (cluster.topic_of("NORMAL", 1).await, cluster.topic_of("FIFO", 1).await);
    let producer = started(producer(&cluster)).await;
    for (message, kind, phrase) in [
        (Message::new(&normal, "x").order_key("a"), ErrorKind::InvalidMessage, "message.type"),
        (Message::new(&fifo, "x"), ErrorKind::InvalidMessage, "message.type"),
        (Message::new(&normal, "x").priority(1), ErrorKind::Unsupported, "not of type PRIORITY"),
        (Message::new(&normal, "x").lite_topic("a"), ErrorKind::Unsupported, "not of type LITE"),
        (Message::new(cluster.unique("missing"), "x"), ErrorKind::NoRoute, "create it first"),
    ] {
        let error = producer.send(message).await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (kind, Outcome::NotStored), "{error}");
        assert_mentions(&error, &[phrase]);
    }
    assert!(cluster.stored(&normal).await.is_empty() && cluster.stored(&fifo).await.is_empty());
}

async fn large_bodies_are_stored_as_zlib(cluster: Cluster) {
    let stage = stage_of(&cluster, "NORMAL").await;
    let _consumer = push(&stage).started().await;
    let bodies = Vec::from_iter((0..20).map(|number| number.to_string().repeat(5000)));
    let producer = started(producer(&cluster)).await;
    send_all(&producer, bodies.iter().map(|body| Message::new(&stage.topic, body.clone()))).await;
    producer.send(Message::new(&stage.topic, noise(4_000_000))).await.unwrap();

    let stored = cluster.await_stored(&stage.topic, 21).await;
    assert_eq!(stored.iter().filter(|record| record.codec() == Some(Codec::Zlib)).count(), 20);
    assert!(bodies.iter().all(|body| stored.iter().any(|record| record.payload() == body.as_bytes())));
    assert_eq!(stage.seen.await_sorted(21).await[..20], bodies);
    assert!(stage.seen.all().iter().any(|message| message.body() == noise(4_000_000)));
}

async fn timers_fire_and_can_be_recalled(cluster: Cluster) {
    let stage = stage_of(&cluster, "DELAY").await;
    let (_consumer, producer) = (push(&stage).started().await, started(producer(&cluster)).await);
    let due = SystemTime::now() + Duration::from_secs(4);
    let recalled = producer.send(Message::new(&stage.topic, "recalled").deliver_at(due)).await.unwrap();
    producer.recall(recalled.recall_handle().unwrap()).await.unwrap();
    let late = producer.send(Message::new(&stage.topic, "at").deliver_at(due + A_WHILE)).await.unwrap();
    producer.send(Message::new(&stage.topic, "after").deliver_after(Duration::from_secs(5))).await.unwrap();

    assert_eq!(stage.seen.await_sorted(2).await, ["at", "after"]);
    assert!(stage.seen.all().iter().all(|message| message.stored_at() >= due));
    assert_mentions(&producer.recall(late.recall_handle().unwrap()).await.unwrap_err(), &["due already"]);
}

async fn a_namespace_goes_before_the_names(cluster: Cluster) {
    let stage = Stage { topic: cluster.unique("t"), ..Stage::new(&cluster, &[BROKER_A], 1).await };
    let wire_topic = format!("eu%{}", stage.topic);
    cluster
        .put_topic_with(&wire_topic, &[BROKER_A], 1, |put| put.attributes = "+message.type=NORMAL".into())
        .await;
    let _consumer = push(&stage).namespace("eu").handler(stage.seen.failing("A", 1)).started().await;
    started(producer(&cluster).namespace("eu")).await.send(Message::new(&stage.topic, "A")).await.unwrap();

    stage.seen.await_texts(2).await;
    assert!(stage.seen.all().iter().all(|message| message.topic() == stage.topic));
    assert_eq!(cluster.committed_total(&format!("eu%{}", stage.group), &wire_topic).await, 1);
}

#[derive(Default)]
struct Calls(Mutex<BTreeSet<(i32, Result<i32, String>)>>);

impl Hook for Calls {
    fn before_call(&self, call: &mut Call) -> Result<(), BoxError> {
        call.set_field("x-tenant", "acme");
        Ok(())
    }

    fn after_call(&self, call: &Call, response: Result<i32, &Error>, _: Duration) {
        self.0.lock().insert((call.code(), response.map_err(Error::to_string)));
    }
}

async fn hooks_see_every_call_and_traces_go_to_a_topic_of_ones_own(cluster: Cluster) {
    let (topic, traces) = (cluster.topic_of("NORMAL", 1).await, cluster.topic_of("NORMAL", 1).await);
    let calls = Arc::<Calls>::default();
    let producer = started(producer(&cluster).hook(calls.clone()).trace_topic(&traces)).await;
    let receipt = producer.send(Message::new(&topic, "A")).await.unwrap();
    producer.send(Message::new(&topic, "B").tag("a|b")).await.unwrap_err();
    let carrier = cluster.await_stored(&traces, 1).await.remove(0);
    producer.shutdown().await.unwrap();

    assert!(carrier.text().starts_with("Pub") && carrier.property("KEYS").unwrap().contains(receipt.id()));
    assert!(calls.0.lock().is_superset(&[(105, Ok(0)), (310, Ok(0)), (310, Ok(40004))].into()));
}
