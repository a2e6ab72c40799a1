//! Automatic batching is invisible to a Java consumer.

use std::collections::{BTreeMap, BTreeSet};

use liftmq::Message;
use liftmq_remoting::protocol::command::SendMessage;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::{Value, json};

behaviour!([apache] within 240: batched_messages_look_like_single_ones_to_java);

const COUNT: usize = 6;
/// These differ between any two messages.
const VOLATILE: [&str; 6] =
    ["UNIQ_KEY", "CONSUME_START_TIME", "MIN_OFFSET", "MAX_OFFSET", "ORIGIN_MESSAGE_ID", "REAL_TOPIC"];

fn message(topic: &str, number: usize) -> Message {
    Message::new(topic, format!("body {number}"))
        .tag(["even", "odd"][number % 2])
        .key(format!("key-{number}"))
        .key("shared")
        .property("amount", number.to_string())
        .flag(number as i32)
        .order_key("one queue")
}

/// Everything that Java can learn of a topic's messages, by what was asked and then by message.
type View = BTreeMap<&'static str, BTreeSet<String>>;

fn describe(topic: &str, messages: &[PeerMessage]) -> BTreeSet<String> {
    let describe = |message: &PeerMessage| {
        let PeerMessage { tag, keys, flag, sys_flag, reconsume_times, .. } = message;
        let mut properties = message.properties.clone();
        properties
            .iter_mut()
            .filter(|(name, _)| VOLATILE.contains(&name.as_str()))
            .for_each(|(_, value)| value.clear());
        let text = format!(
            "{} {} {tag:?} {keys:?} {flag} {sys_flag} {reconsume_times} {properties:?}",
            message.text(),
            message.topic
        );
        text.replace(topic, "TOPIC")
    };
    messages.iter().filter(|message| message.text() != "warm-up").map(describe).collect()
}

/// Sends the same messages with batching on or off, and returns their ids.
async fn send(cluster: &Cluster, topic: &str, batching: bool) -> Vec<String> {
    let net = cluster.interpose().await;
    let producer = started(net.producer().batching(batching)).await;
    let gate = net.on(SENDS).times(1).hold_reply();
    producer.send_oneway(Message::new(topic, "warm-up").order_key("one queue")).await.unwrap();
    gate.await_hits(1).await;
    let deliveries = accept_all(&producer, (0..COUNT).map(|number| message(topic, number))).await;
    gate.lift();
    let ids: Vec<_> = receipts(deliveries).await.iter().map(|receipt| receipt.id().to_owned()).collect();
    let batched = net.requests([SendMessage::CODE_BATCH]).pop().map(|batch| batch.message_ids());
    assert_eq!(batched, batching.then(|| ids.clone()));
    ids
}

async fn view(cluster: &Cluster, java: &Peer, batching: bool) -> View {
    let topic = cluster.topic_on(&[BROKER_A], 1).await;
    let ids = send(cluster, &topic, batching).await;
    let mut view = View::new();
    for (what, options, deliveries) in [
        ("all", json!({ "trace": true }), COUNT + 1),
        ("by tag", json!({ "tags": "odd" }), COUNT / 2),
        ("by SQL92", json!({ "sql": "amount >= 2 AND TAGS = 'even'" }), 2),
        ("retried", json!({ "fail_first": 1 }), 2 * (COUNT + 1)),
    ] {
        let consumer = java.consumer(&cluster.group(), &topic, options).await;
        view.insert(what, describe(&topic, &consumer.await_received(deliveries).await));
    }

    let tools = java.producer(json!({})).await;
    let (mut by_key, mut by_id, mut traces) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (number, id) in ids.iter().enumerate() {
        by_key.extend(tools.query_by_key(&topic, &format!("key-{number}")).await);
        by_id.extend(tools.query_by_id(&topic, id).await);
        let both = async || Some(tools.trace(id).await).filter(|records| records.len() >= 2);
        let stable = |record: &Value| {
            ["type", "region", "keys", "success", "retry_times"].map(|name| record[name].to_string())
        };
        let records = eventually_some("the consumer's trace records", both).await;
        traces.extend(records.iter().map(|record| format!("{number} {:?}", stable(record))));
    }
    view.extend([
        ("by key", describe(&topic, &by_key)),
        ("by id", describe(&topic, &by_id)),
        ("traces", traces),
    ]);
    view
}

async fn batched_messages_look_like_single_ones_to_java(cluster: Cluster) {
    let java = cluster.java();
    let (single, batched) = tokio::join!(view(&cluster, &java, false), view(&cluster, &java, true));
    let sizes =
        ["all", "by tag", "by SQL92", "retried", "by key", "by id", "traces"].map(|what| single[what].len());
    assert_eq!(sizes, [COUNT, COUNT / 2, 2, 2 * COUNT, COUNT, COUNT, 2 * COUNT]);
    for (what, expected) in &single {
        assert_eq!(batched[what], *expected, "{what}");
    }
}
