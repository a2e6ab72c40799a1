//! What only 5.x has: zones, static topics, timers at their stock precision, and GO_AWAY.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use liftmq::{Call, Error, ErrorKind, Hook, Message};
use liftmq_remoting::protocol::code;
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

behaviour!([mock] zones_on_the_mock);
behaviour!([apache5] within 500: two_zoned_brokers_with_stock_timers);

async fn zones_on_the_mock(setup: Setup) {
    let cluster =
        setup.brokers(2).mock(|mock| mock.zone(BROKER_A, "east").zone(BROKER_B, "west")).start().await;
    a_zone_narrows_sends_and_reads_to_its_brokers(&cluster).await;
}

async fn two_zoned_brokers_with_stock_timers(setup: Setup) {
    let stock = ["timerPrecisionMs=1000", "recallMessageEnable=false"];
    let mut cluster = setup.apache_broker(stock).apache_broker(["-Drocketmq.zone=east"]).start().await;
    let graceful = ["-Drocketmq.zone=west", "enableShutdownGracefully=true", "shutdownWaitTimeSeconds=120"];
    cluster.add_broker(BROKER_B, BROKER_B, &graceful).await;

    a_zone_narrows_sends_and_reads_to_its_brokers(&cluster).await;
    coarse_timers_are_never_early_and_recall_says_that_it_is_off(&cluster).await;
    a_static_topic_keeps_its_queues_and_order_when_they_move(&cluster).await;
    a_broker_that_says_go_away_fails_no_send(&mut cluster).await;
}

async fn a_zone_narrows_sends_and_reads_to_its_brokers(cluster: &Cluster) {
    let topic = cluster.topic(2).await;
    cluster.fill(&queue(&topic, BROKER_A, 0), ["east"]).await;
    let producer = started(cluster.producer().zone("west").batching(false)).await;
    let receipts = send_all(&producer, numbered(&topic, 0..8)).await;
    assert!(receipts.iter().all(|receipt| receipt.queue().broker() == BROKER_B));

    let inbox = Inbox::start(cluster.reader(&topic).zone("west")).await;
    assert_eq!(inbox.await_sorted(8).await, ["0", "1", "2", "3", "4", "5", "6", "7"]);
    let error =
        started(cluster.producer().zone("north")).await.send(Message::new(&topic, "x")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoRoute, "{error}");
}

async fn coarse_timers_are_never_early_and_recall_says_that_it_is_off(cluster: &Cluster) {
    let (topic, producer) = (cluster.topic(1).await, started(cluster.producer()).await);
    let timed = (0..20).map(|step| {
        let due = SystemTime::now() + Duration::from_millis(1 + step * 110);
        Message::new(&topic, due.duration_since(UNIX_EPOCH).unwrap().as_millis().to_string()).deliver_at(due)
    });
    send_all(&producer, timed).await;
    for record in cluster.await_stored(&topic, 20).await {
        let early = record.text().parse::<i64>().unwrap() - record.store_timestamp();
        assert!(early <= 0, "{early} ms early");
    }

    let receipt =
        producer.send(Message::new(&topic, "x").deliver_after(Duration::from_secs(600))).await.unwrap();
    let error = producer.recall(receipt.recall_handle().unwrap()).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("recallMessageEnable"),
        "{error}"
    );
}

async fn a_static_topic_keeps_its_queues_and_order_when_they_move(cluster: &Cluster) {
    let topic = cluster.unique("t");
    cluster.mqadmin(&["updateStaticTopic", "-t", &topic, "-b", BROKER_A, "-qn", "4"]).await;
    let producer = started(cluster.producer().topic(&topic)).await;
    let queues = producer.queues(&topic).await.unwrap();
    assert_eq!(
        Vec::from_iter(queues.iter().map(place)),
        [0, 1, 2, 3].map(|id| ("__syslo__global__".to_owned(), id))
    );
    let keyed =
        |numbers: std::ops::Range<i32>| numbers.map(|n| Message::new(&topic, n.to_string()).order_key(n % 4));
    let running = Inbox::start(cluster.reader(&topic)).await;
    let mut receipts = send_all(&producer, keyed(0..20)).await;
    running.await_received(20).await;

    cluster.mqadmin(&["remappingStaticTopic", "-t", &topic, "-b", BROKER_B]).await;
    receipts.extend(send_all(&producer, keyed(20..40)).await);
    assert_eq!(producer.queues(&topic).await.unwrap(), queues);

    let fresh = Inbox::start(cluster.reader(&topic).orderly()).await;
    let in_order = fresh.await_received(40).await;
    for key in 0..4 {
        let of_key = in_order.iter().filter(|message| message.queue().id() == key);
        let seen: Vec<_> = of_key.map(|message| (text(message), message.offset())).collect();
        let sent =
            (key..40).step_by(4).map(|number| (number.to_string(), receipts[number as usize].offset()));
        assert_eq!(seen, Vec::from_iter(sent));
    }
    fresh.consumer.shutdown().await.unwrap();
    producer.send(Message::new(&topic, "retried").tag("flaky")).await.unwrap();
    eventually("the running consumer follows the move, and retries", async || {
        let received = running.received();
        BTreeSet::from_iter(received.iter().map(text)).len() == 41
            && received.iter().any(|message| message.reconsume_times() == 1)
    })
    .await;

    let java = cluster.java().consumer(&cluster.group(), &topic, json!({})).await;
    assert_eq!(
        BTreeSet::from_iter(java.await_received(41).await.into_iter().map(|message| message.body)).len(),
        41
    );
}

#[derive(Default)]
struct GoAways(AtomicUsize);

impl Hook for GoAways {
    fn after_call(&self, call: &Call, response: Result<i32, &Error>, _: Duration) {
        if SENDS.contains(&call.code()) && matches!(response, Ok(code::GO_AWAY)) {
            self.0.fetch_add(1, SeqCst);
        }
    }
}

async fn a_broker_that_says_go_away_fails_no_send(cluster: &mut OwnCluster) {
    let (topic, go_aways) = (cluster.topic(1).await, Arc::new(GoAways::default()));
    let producer = started(cluster.producer().hook(go_aways.clone()).topic(&topic).max_retries(0)).await;
    warm_up(&producer, &topic).await;
    cluster.process(BROKER_B).signal("TERM").await;
    eventually("a send is told to go away", async || {
        producer.send(Message::new(&topic, "x")).await.unwrap();
        go_aways.0.load(SeqCst) > 0
    })
    .await;
    let receipts = send_all(&producer, numbered(&topic, 0..50)).await;
    assert!(receipts.iter().all(|receipt| receipt.queue().broker() == BROKER_A));
}

behaviour!([apache5] within 300: a_stock_broker_takes_lite_messages_and_never_delivers_them);

/// Only its configuration shows that a broker cannot serve lite topics.
async fn a_stock_broker_takes_lite_messages_and_never_delivers_them(setup: Setup) {
    use liftmq_remoting::grpc::{ClientType, SyncLite};
    use liftmq_remoting::protocol::command::GetBrokerConfig;
    use liftmq_tests::grpc::*;

    let cluster =
        setup.apache_broker(["enableLmq=false", "enableMultiDispatch=false"]).proxies(1).start().await;
    let (topic, client) =
        (cluster.topic_of("LITE", 1).await, BareClient::connect(&cluster.grpc_address()).await);
    let group = cluster.lite_group(&topic, &[]).await;
    let _telemetry = client.announce(consumer_settings(ClientType::LitePushConsumer, &group, &topic)).await;
    let lite_topics = vec!["chat".into()];
    client
        .ok(&SyncLite { topic: resource(&topic), group: resource(&group), lite_topics, ..Default::default() })
        .await;
    client.send([message(&topic, "hello", |own| own.lite_topic = Some("chat".into()))]).await;
    cluster.await_stored(&topic, 1).await;
    // A proxy that has just started on a starved machine may leave a poll unanswered.
    let (impatient, poll) =
        (client.with("grpc-timeout", "10S"), poll(&group, &topic, BROKER_A, Duration::from_secs(60)));
    let parts = eventually_some("a poll is answered", async || impatient.try_call(&poll).await.ok()).await;
    assert_eq!(parts[0].status.as_ref().unwrap().code, liftmq_remoting::grpc::status::MESSAGE_NOT_FOUND);
    assert!(parts.iter().all(|part| part.message.is_none()));
    let config = cluster.call(BROKER_A, &GetBrokerConfig {}).await.unwrap();
    assert!(String::from_utf8_lossy(&config).lines().any(|line| line == "enableLmq=false"));
}
