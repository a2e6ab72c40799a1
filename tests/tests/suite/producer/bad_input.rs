//! Bad input fails its own call, says why, and harms nothing else.

use liftmq::{Compression, Credentials, Message, Queue};
use liftmq_remoting::protocol::code;

use super::*;

behaviour!(
    a_bad_message_fails_alone_and_names_the_cause,
    a_bad_choice_of_queue_fails_alone,
    a_message_that_the_broker_refuses_fails_none_of_its_batch,
    a_body_over_the_brokers_limit_is_not_retried,
    no_secret_appears_in_an_error_or_in_debug_output,
);
behaviour!([apache4] a_timer_is_refused_rather_than_delivered_early);

const MEBIBYTE: usize = 1 << 20;

#[test]
fn bad_settings_are_refused_when_building() {
    let builder = |group: &str| DefaultProducer::builder(group).name_server("127.0.0.1:9876");
    for (builder, phrases) in [
        (builder(""), &["group", "empty"][..]),
        (builder("a b"), &["group", "' '"]),
        (builder(&"g".repeat(121)), &["121", "120"]),
        (builder("g").name_server("localhost"), &["\"localhost\"", "no port"]),
        (builder("g").name_server("localhost:70000"), &["65535"]),
        (builder("g").topic("a/b"), &["topic", "'/'"]),
        (builder("g").timeout(Duration::ZERO), &["`timeout`"]),
        (builder("g").max_pending_messages(0), &["`max_pending_messages`"]),
        (builder("g").max_batch_messages(32_768), &["32768", "32767"]),
        (builder("g").max_batch_bytes(4 * MEBIBYTE + 1), &["4194304"]),
    ] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_mentions(&error, phrases);
    }
}

/// Sends each bad message between good ones, before the route is known and after.
async fn assert_each_fails_alone(cluster: &Cluster, topic: &str, cases: &[(Message, ErrorKind, &[&str])]) {
    let producer = started(cluster.producer()).await;
    for _ in 0..2 {
        let mixed = cases.iter().flat_map(|(bad, ..)| [Message::new(topic, "good"), bad.clone()]);
        let mut results = producer.send_batch(mixed).await.into_iter();
        for (_, kind, phrases) in cases {
            results.next().unwrap().unwrap();
            assert_mentions(&assert_failed(results.next().unwrap(), *kind, Outcome::NotStored), phrases);
        }
    }
    producer.shutdown().await.unwrap();
    assert_eq!(cluster.stored_texts(topic).await, vec!["good"; 2 * cases.len()]);
}

async fn a_bad_message_fails_alone_and_names_the_cause(cluster: Cluster) {
    use ErrorKind::{InvalidInput, InvalidMessage};
    let topic = cluster.topic(1).await;
    let bad = || Message::new(&topic, "bad");
    let cases: &[(_, _, &[&str])] = &[
        (Message::new("", "bad"), InvalidInput, &["topic", "empty"]),
        (Message::new("a\x1b[2Jb", "bad"), InvalidInput, &["\\u{1b}"]),
        (Message::new("订单", "bad"), InvalidInput, &["'订'"]),
        (Message::new("t".repeat(128), "bad"), InvalidInput, &["128", "127"]),
        (Message::new(&topic, ""), InvalidMessage, &["empty", &topic]),
        (Message::new(&topic, vec![0; 4 * MEBIBYTE + 1]), InvalidMessage, &["4194305", "4194304"]),
        (bad().property("note", "x\x02DELAY\x013"), InvalidMessage, &["note", "0x02"]),
        (bad().property("a\x01b", "x"), InvalidMessage, &["0x01"]),
        (bad().tag("a\x02b"), InvalidMessage, &["tag", "0x02"]),
        (bad().key("a\x01b"), InvalidMessage, &["key", "0x01"]),
        (bad().key("a b"), InvalidMessage, &["space"]),
        (bad().order_key("a\x02b"), InvalidMessage, &["order key"]),
        (bad().property("note", ""), InvalidMessage, &["empty"]),
        (bad().property("TIMER_DELAY_MS", "1"), InvalidMessage, &["reserved"]),
        (bad().property("UNIQ_KEY", "1"), InvalidMessage, &["reserved"]),
        (bad().property("note", "x".repeat(32_740)), InvalidMessage, &["32746", "limit"]),
        (bad().delay_level(19), InvalidMessage, &["19", "18"]),
    ];
    assert_each_fails_alone(&cluster, &topic, cases).await;
}

async fn a_bad_choice_of_queue_fails_alone(cluster: Cluster) {
    use ErrorKind::{NoRoute, Selector};
    let topic = cluster.topic(1).await;
    let bad = || Message::new(&topic, "bad");
    let cases: &[(_, _, &[&str])] = &[
        (bad().selector(|_: &[Queue], _: &Message| None), Selector, &["no queue"]),
        (bad().selector(|_: &[Queue], _: &Message| Some(2)), Selector, &["index 2", "2 queues"]),
        (bad().selector(|_: &[Queue], _: &Message| panic!("on purpose")), Selector, &["on purpose"]),
        (bad().queue(Queue::new(&topic, BROKER_A, 1)), NoRoute, &["broker-a/1"]),
        (bad().queue(Queue::new(&topic, "broker-z", 0)), NoRoute, &["broker-z"]),
        (bad().queue(Queue::new("other", BROKER_A, 0)), NoRoute, &["other"]),
    ];
    assert_each_fails_alone(&cluster, &topic, cases).await;
}

async fn a_message_that_the_broker_refuses_fails_none_of_its_batch(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let holds_poison =
        |request: &liftmq_remoting::protocol::Frame| request.body.windows(6).any(|text| text == b"poison");
    scene.net.on(SENDS).when(holds_poison).answer(code::MESSAGE_ILLEGAL);
    let mut messages: Vec<_> = numbered(&scene.topic, 0..20).collect();
    messages.insert(13, scene.message("poison"));

    let mut results = scene.producer.send_batch(messages).await;
    assert_failed(results.remove(13), ErrorKind::InvalidMessage, Outcome::NotStored);
    let stored = scene.stored().await;
    assert_eq!(stored.len(), 20);
    assert_receipts_match(&results.into_iter().map(Result::unwrap).collect::<Vec<_>>(), &stored);
}

async fn a_body_over_the_brokers_limit_is_not_retried(cluster: Cluster) {
    let lax = |builder: ProducerBuilder| builder.max_body_size(8 * MEBIBYTE).compression(Compression::None);
    let scene = Scene::new(cluster, &[BROKER_A, BROKER_B], 1, lax).await;
    let result = scene.producer.send(Message::new(&scene.topic, vec![1; 4 * MEBIBYTE + 1])).await;
    assert_failed(result, ErrorKind::InvalidMessage, Outcome::NotStored);
    let sends = scene.net.requests(SENDS);
    assert_eq!(sends.iter().filter(|send| send.reply_code() != Some(code::SYSTEM_BUSY)).count(), 1);
}

async fn no_secret_appears_in_an_error_or_in_debug_output(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    net.on(SENDS).answer(code::NO_PERMISSION);
    let builder = net.producer().max_retries(0).credentials(Credentials::new("checkout", "open-sesame"));
    let described = format!("{builder:?}");
    let producer = started(builder).await;
    let error = producer.send(Message::new(&topic, "x")).await.unwrap_err();

    let signature = net.requests(SENDS)[0].request.header.fields.get("Signature").unwrap().to_owned();
    let shown = format!("{described} {producer:?} {error} {error:?}");
    assert!(!shown.contains("open-sesame") && !shown.contains(&signature), "{shown}");
}

async fn a_timer_is_refused_rather_than_delivered_early(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let producer = started(cluster.producer()).await;
    let result = producer.send(Message::new(&topic, "x").deliver_after(Duration::from_secs(60))).await;
    assert_mentions(
        &assert_failed(result, ErrorKind::Unsupported, Outcome::NotStored),
        &["5.0", "delay_level"],
    );
    assert!(cluster.stored(&topic).await.is_empty());
}
