//! The ways of sending.

use std::collections::BTreeSet;
use std::time::SystemTime;

use liftmq::Event;
use liftmq_remoting::protocol::{Encoding, code};
use tokio::sync::{mpsc, oneshot};

use super::*;

behaviour!(
    every_mode_stores_its_message,
    a_message_is_stored_with_all_its_parts_in_either_header_encoding,
    a_dropped_future_stops_the_wait_and_not_the_send,
    flush_waits_for_what_came_before_it,
    flush_and_shutdown_count_the_failures_that_nobody_watched,
    a_panicking_callback_is_reported_and_the_others_still_run,
    a_blocked_callback_holds_up_no_other_send,
    a_burst_of_100_000_oneway_sends_loses_none,
);

async fn every_mode_stores_its_message(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    let producer = &scene.producer;
    let (called, callback) = oneshot::channel();
    producer.send_with_callback(scene.message("callback"), |result| drop(called.send(result))).await.unwrap();
    producer.send_oneway(scene.message("oneway")).await.unwrap();
    let delivery = producer.send_async(scene.message("async")).await.unwrap();
    let promised_id = delivery.id().to_owned();
    let mut results = vec![
        tokio::spawn(delivery).await.unwrap(),
        producer.send(scene.message("sync")).await,
        producer.try_send(scene.message("try")).unwrap().await,
        callback.await.unwrap(),
    ];
    results.extend(producer.send_batch([scene.message("batch 1"), scene.message("batch 2")]).await);
    producer.flush().await.unwrap();

    let receipts: Vec<_> = results.into_iter().map(Result::unwrap).collect();
    assert_eq!(receipts[0].id(), promised_id);
    assert_receipts_match(&receipts, &scene.stored().await);
    let mut texts = scene.stored_texts().await;
    texts.sort();
    assert_eq!(texts, ["async", "batch 1", "batch 2", "callback", "oneway", "sync", "try"]);
}

async fn a_message_is_stored_with_all_its_parts_in_either_header_encoding(cluster: Cluster) {
    for encoding in [Encoding::Binary, Encoding::Json] {
        let json = |builder: ProducerBuilder| builder.json_headers(encoding == Encoding::Json);
        let scene = Scene::new(cluster.clone(), &[BROKER_A], 1, json).await;
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        let before = now();
        let message =
            scene.message("已付").tag("欧洲").key("k1").key("k2").property("note", "\"é\"\n\\").flag(-7);
        scene.producer.send(message.order_key(-3_i64)).await.unwrap();

        let record = &scene.stored().await[0];
        let properties = ["TAGS", "KEYS", "note", "__SHARDINGKEY"].map(|name| record.property(name).unwrap());
        assert_eq!(properties, ["欧洲", "k1 k2", "\"é\"\n\\", "-3"]);
        assert_eq!((record.text().as_str(), record.flag()), ("已付", -7));
        assert!((before - 1000..=now() + 1000).contains(&record.born_timestamp()));
        assert_eq!(scene.net.requests(SENDS)[0].request.header.encoding, encoding);
    }
}

async fn a_dropped_future_stops_the_wait_and_not_the_send(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let held = scene.net.on(SENDS).hold_request();
    tokio::select! {
        result = scene.producer.send(scene.message("in flight").order_key(1)) => panic!("{result:?}"),
        () = held.await_hits(1) => {}
    }
    drop(scene.producer.send_async(scene.message("queued").order_key(1)).await.unwrap());
    held.lift();
    scene.producer.flush().await.unwrap();
    assert_eq!(scene.stored_texts().await, ["in flight", "queued"]);
}

async fn flush_waits_for_what_came_before_it(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    let [before, _after] = [BROKER_A, BROKER_B].map(|broker| scene.net.broker(broker).on(SENDS).hold_reply());
    scene.producer.send_oneway(scene.message("before").queue(scene.queue(BROKER_A, 0))).await.unwrap();
    let mut flush = std::pin::pin!(scene.producer.flush());
    assert!(tokio::time::timeout(A_WHILE, &mut flush).await.is_err());

    let mut later = scene.producer.try_send(scene.message("after").queue(scene.queue(BROKER_B, 0))).unwrap();
    before.lift();
    tokio::select! {
        biased;
        result = &mut later => panic!("the flush waited for a later send: {result:?}"),
        flushed = flush => flushed.unwrap(),
    }
}

async fn flush_and_shutdown_count_the_failures_that_nobody_watched(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let producer = &scene.producer;
    scene.net.on(SENDS).answer(code::MESSAGE_ILLEGAL);
    producer.send(scene.message("watched")).await.unwrap_err();
    producer.flush().await.unwrap();

    producer.send_oneway(scene.message("oneway")).await.unwrap();
    let dropped_late = producer.send_async(scene.message("dropped after failing")).await.unwrap();
    drop(producer.send_async(scene.message("dropped at once")).await.unwrap());
    let error = producer.flush().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnwatchedFailures);
    assert_mentions(&error, &["2 not stored, 0 unknown", &scene.topic]);
    producer.flush().await.unwrap();

    drop(dropped_late);
    assert_mentions(&producer.shutdown().await.unwrap_err(), &["1 not stored"]);
}

async fn a_panicking_callback_is_reported_and_the_others_still_run(cluster: Cluster) {
    let events = Events::default();
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.on_event(events.listener())).await;
    let (called, mut calls) = mpsc::unbounded_channel();
    scene.producer.send_with_callback(scene.message("first"), |_| panic!("on purpose")).await.unwrap();
    for message in numbered(&scene.topic, 0..3000) {
        let called = called.clone();
        scene.producer.send_with_callback(message, move |result| called.send(result).unwrap()).await.unwrap();
    }
    scene.producer.shutdown().await.unwrap();

    let results = std::iter::from_fn(|| calls.try_recv().ok());
    assert_eq!(results.map(|result| result.unwrap().offset()).collect::<BTreeSet<_>>().len(), 3000);
    let is_the_panic = |event: &Event| matches!(event, Event::BackgroundError { error, .. } if error.to_string().contains("on purpose"));
    assert_eq!(events.count(is_the_panic), 1);
}

async fn a_blocked_callback_holds_up_no_other_send(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let release = scene.block_callbacks().await;
    scene.producer.send(scene.message("passes")).await.unwrap();
    drop(release);
}

async fn a_burst_of_100_000_oneway_sends_loses_none(cluster: Cluster) {
    let topic = cluster.topic_on(&[BROKER_A], 4).await;
    let producer = started(cluster.producer()).await;
    for message in numbered(&topic, 0..100_000) {
        producer.send_oneway(message).await.unwrap();
    }
    producer.shutdown().await.unwrap();

    let mut stored = numbers(&cluster.stored(&topic).await);
    stored.sort_unstable();
    assert_eq!(stored.len(), 100_000);
    assert!(stored.into_iter().eq(0..100_000));
}
