//! Passing over a broker that is busy, failing, slow, silent or gone, and coming back to it.

use liftmq::{Event, Message};
use liftmq_remoting::protocol::code;
use tokio::task::JoinSet;

use super::*;

behaviour!(
    unkeyed_sends_pass_over_a_busy_broker_and_keyed_ones_stay,
    every_passing_refusal_is_retried_on_the_other_broker,
    unkeyed_sends_meet_their_deadline_beside_a_silent_broker,
    a_dead_broker_is_reported_avoided_and_used_again,
    a_slow_broker_is_avoided_and_used_again,
    garbage_from_a_broker_costs_only_a_retry,
);

async fn next_broker(scene: &Scene) -> String {
    scene.producer.send(scene.message("x")).await.unwrap().queue().broker().to_owned()
}

async fn unkeyed_sends_pass_over_a_busy_broker_and_keyed_ones_stay(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    let busy = scene.net.broker(BROKER_A).on(SENDS).answer(code::SYSTEM_BUSY);
    for _ in 0..100 {
        assert_eq!(next_broker(&scene).await, BROKER_B);
    }
    assert!(busy.hits() > 0);

    let keyed = scene.message("keyed").order_key(1);
    let error = assert_failed(
        scene.producer.send(keyed.timeout(SHORT)).await,
        ErrorKind::Timeout,
        Outcome::NotStored,
    );
    assert_mentions(&error, &[BROKER_A, &scene.topic, "code 2"]);
    let delivery = scene.producer.try_send(error.into_message().timeout(PATIENCE)).unwrap();
    busy.await_hits(busy.hits() + 3).await;
    busy.lift();
    assert_eq!(*delivery.await.unwrap().queue(), scene.queue(BROKER_A, 1));
    assert_eq!(scene.stored().await.len(), 101);
}

async fn every_passing_refusal_is_retried_on_the_other_broker(cluster: Cluster) {
    use code::*;
    for refusal in [SYSTEM_ERROR, SYSTEM_BUSY, SERVICE_NOT_AVAILABLE, NO_PERMISSION, TOPIC_NOT_EXIST, GO_AWAY]
    {
        let scene = Scene::two_brokers(cluster.clone()).await;
        scene.net.on(SENDS).times(1).answer(refusal);
        let receipt = scene.producer.send(scene.message("x")).await.unwrap();

        let sends = scene.net.requests(SENDS);
        assert_ne!(sends[0].server, sends[1].server, "after code {refusal}");
        assert!(sends.iter().all(|send| send.message_ids() == [receipt.id()]));
        assert_eq!(scene.stored().await.len(), 1);
    }
}

async fn unkeyed_sends_meet_their_deadline_beside_a_silent_broker(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    scene.net.broker(BROKER_A).silence();
    let newcomer =
        started(DefaultProducer::builder(scene.cluster.group()).name_server(scene.net.address())).await;

    let mut senders = JoinSet::new();
    for producer in [&scene.producer, &newcomer].repeat(4) {
        let (producer, message) = (producer.clone(), scene.message("x").timeout(Duration::from_secs(3)));
        senders.spawn(async move {
            for _ in 0..25 {
                assert_eq!(producer.send(message.clone()).await.unwrap().queue().broker(), BROKER_B);
            }
        });
    }
    senders.join_all().await;
    eventually_eq("the unreachable", [BROKER_A], async || newcomer.health().unreachable_brokers().to_vec())
        .await;

    scene.net.broker(BROKER_A).resume();
    eventually_eq("the broker in use", BROKER_A, async || next_broker(&scene).await).await;
}

async fn a_dead_broker_is_reported_avoided_and_used_again(cluster: Cluster) {
    let events = Events::default();
    let scene =
        Scene::new(cluster, &[BROKER_A, BROKER_B], 2, |builder| builder.on_event(events.listener())).await;
    let (producer, dying) = (&scene.producer, scene.net.broker(BROKER_A));
    let has_failed = |event: &Event| matches!(event, Event::ConnectionFailed { address, .. } if *address == dying.address());
    let has_opened = |event: &Event| matches!(event, Event::ConnectionOpened { address, .. } if *address == dying.address());

    dying.refuse().await;
    events.await_one("the failure is reported", has_failed).await;
    eventually_eq("the unreachable", [BROKER_A], async || producer.health().unreachable_brokers().to_vec())
        .await;
    let queues = producer.queues(&scene.topic).await.unwrap();
    assert_eq!(queues.iter().map(|queue| queue.is_healthy()).collect::<Vec<_>>(), [false, false, true, true]);
    let receipts = send_all(producer, numbered(&scene.topic, 0..50)).await;
    assert!(receipts.iter().all(|receipt| receipt.queue().broker() == BROKER_B));
    let pinned = producer.send(scene.message("x").queue(queues[0].clone()).timeout(SHORT)).await;
    assert_mentions(
        &assert_failed(pinned, ErrorKind::Timeout, Outcome::NotStored),
        &[BROKER_A, &dying.address()],
    );

    dying.resume();
    eventually("the producer is healthy with no send", async || producer.health().is_ok()).await;
    eventually_eq("the broker in use", BROKER_A, async || next_broker(&scene).await).await;
    assert_eq!((events.count(has_failed), events.count(has_opened)), (1, 2));
}

async fn a_slow_broker_is_avoided_and_used_again(cluster: Cluster) {
    let threshold = Duration::from_secs(1);
    let scene =
        Scene::new(cluster, &[BROKER_A, BROKER_B], 2, |builder| builder.slow_broker_threshold(threshold))
            .await;
    scene.net.broker(BROKER_A).on(SENDS).times(1).delay_reply(threshold + threshold / 5);
    let slow = scene.producer.send(scene.message("slow").queue(scene.queue(BROKER_A, 0))).await.unwrap();
    assert!(!slow.queue().is_healthy());
    for _ in 0..6 {
        assert_eq!(next_broker(&scene).await, BROKER_B);
    }
    eventually_eq("the broker in use", BROKER_A, async || next_broker(&scene).await).await;
}

async fn garbage_from_a_broker_costs_only_a_retry(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let swallowed = scene.net.on(SENDS).times(1).swallow();
    let delivery = scene.producer.try_send(Message::new(&scene.topic, "x")).unwrap();
    swallowed.await_hits(1).await;
    scene.net.broker(BROKER_A).inject_bytes(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
    assert_receipts_match(&[delivery.await.unwrap()], &scene.stored().await);
}
