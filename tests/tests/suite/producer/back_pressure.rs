//! Pending sends are bounded, and no stuck broker can take all the room.

use liftmq::{Delivery, Message};
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{Command, Heartbeat};

use super::*;

behaviour!(
    pending_sends_are_bounded_by_count,
    pending_sends_are_bounded_by_their_uncompressed_bytes,
    a_message_larger_than_the_budget_goes_alone,
    senders_wait_for_room_in_turn_and_within_their_deadline,
    a_stuck_broker_leaves_room_for_the_other,
    the_topics_of_a_stuck_broker_leave_room_for_others,
    a_slow_broker_gets_few_requests_and_still_its_heartbeats,
    a_flood_of_single_sends_is_paced_rather_than_lost,
);

/// Sends copies of `message` until there is no room.
fn fill(producer: &DefaultProducer, message: &Message) -> Vec<Delivery> {
    let mut accepted = Vec::new();
    loop {
        match producer.try_send(message.clone()) {
            Ok(delivery) => accepted.push(delivery),
            Err(error) => {
                assert_mentions(
                    &assert_failed(Err(error), ErrorKind::Full, Outcome::NotStored),
                    &["max_pending"],
                );
                return accepted;
            }
        }
        assert!(accepted.len() <= 100_000, "nothing bounds the pending sends");
    }
}

async fn assert_bounded(scene: Scene, message: Message, most: usize) {
    let held = scene.net.on(SENDS).hold_reply();
    let accepted = fill(&scene.producer, &message);
    let count = accepted.len();
    assert!((most / 3..=most).contains(&count), "{count} were accepted");

    held.lift();
    receipts(accepted).await;
    scene.producer.try_send(message).expect("ended sends give their room back").await.unwrap();
    assert_eq!(scene.stored().await.len(), count + 1);
}

async fn pending_sends_are_bounded_by_count(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.max_pending_messages(30)).await;
    let message = scene.message("x");
    assert_bounded(scene, message, 30).await;
}

async fn pending_sends_are_bounded_by_their_uncompressed_bytes(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.max_pending_bytes(1 << 20)).await;
    let message = Message::new(&scene.topic, vec![0; 32 << 10]);
    assert_bounded(scene, message, 32).await;
}

async fn a_message_larger_than_the_budget_goes_alone(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.max_pending_bytes(1000)).await;
    let message = Message::new(&scene.topic, noise(10_000));
    assert_bounded(scene, message, 1).await;
}

async fn senders_wait_for_room_in_turn_and_within_their_deadline(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.max_pending_messages(1)).await;
    let (producer, held) = (&scene.producer, scene.net.on(SENDS).hold_reply());
    producer.send_oneway(scene.message("0")).await.unwrap();
    let hasty = producer.send(scene.message("hasty").timeout(SHORT)).await;
    assert_mentions(&assert_failed(hasty, ErrorKind::Timeout, Outcome::NotStored), &["no room"]);
    assert!(tokio::time::timeout(A_WHILE, producer.send_async(scene.message("dropped"))).await.is_err());

    let send = |body| producer.send(scene.message(body));
    let (first, second, third, ()) =
        tokio::join!(biased; send("1"), send("2"), send("3"), async { held.lift() });
    first.and(second).and(third).unwrap();
    assert_eq!(scene.stored_texts().await, ["0", "1", "2", "3"]);
}

async fn a_stuck_broker_leaves_room_for_the_other(cluster: Cluster) {
    let scene =
        Scene::new(cluster, &[BROKER_A, BROKER_B], 16, |builder| builder.max_pending_messages(1000)).await;
    scene.net.broker(BROKER_A).silence();
    let stuck: Vec<_> =
        (0..16).flat_map(|key| fill(&scene.producer, &scene.message("x").order_key(key))).collect();

    let flowing = scene.message("flows").order_key(16);
    let accepted: Vec<_> = (0..50).map(|_| scene.producer.try_send(flowing.clone()).unwrap()).collect();
    receipts(accepted).await;
    scene.net.broker(BROKER_A).resume();
    receipts(stuck).await;
}

async fn the_topics_of_a_stuck_broker_leave_room_for_others(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_B], 1, |builder| builder.max_pending_messages(100)).await;
    let mut doomed = Vec::new();
    for _ in 0..8 {
        doomed.push(Message::new(scene.cluster.topic_on(&[BROKER_A], 1).await, "x"));
        scene.producer.send(doomed.last().unwrap().clone()).await.unwrap();
    }
    scene.net.broker(BROKER_A).silence();
    let stuck: Vec<_> = doomed.iter().flat_map(|message| fill(&scene.producer, message)).collect();

    receipts((0..5).map(|_| scene.producer.try_send(scene.message("flows")).unwrap()).collect::<Vec<_>>())
        .await;
    scene.net.broker(BROKER_A).resume();
    receipts(stuck).await;
}

async fn a_slow_broker_gets_few_requests_and_still_its_heartbeats(cluster: Cluster) {
    let singles = |builder: ProducerBuilder| builder.batching(false).heartbeat_interval(A_WHILE / 2);
    let scene = Scene::new(cluster, &[BROKER_A], 4, singles).await;
    let held = scene.net.on(SENDS).hold_reply();
    let deliveries = accept_all(&scene.producer, numbered(&scene.topic, 0..500)).await;
    scene.net.clear_log();
    eventually("heartbeats go on", async || scene.net.requests([Heartbeat::CODE]).len() >= 3).await;
    assert!((1..=32).contains(&held.hits()), "{} requests are in flight", held.hits());

    held.lift();
    receipts(deliveries).await;
}

async fn a_flood_of_single_sends_is_paced_rather_than_lost(cluster: Cluster) {
    let singles = |builder: ProducerBuilder| builder.batching(false).timeout(2 * PATIENCE);
    let scene = Scene::new(cluster, &[BROKER_A], 4, singles).await;
    scene.net.on(SENDS).after(500).times(20).answer(code::SYSTEM_BUSY);
    for message in numbered(&scene.topic, 0..2000) {
        scene.producer.send_oneway(message).await.unwrap();
    }
    scene.producer.flush().await.unwrap();
    let mut stored = numbers(&scene.stored().await);
    stored.sort_unstable();
    assert!(stored.into_iter().eq(0..2000));
}
