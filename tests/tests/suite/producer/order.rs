//! Messages with an order key.

use std::collections::BTreeMap;

use liftmq::Event;
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{Command, GetRoute, SendMessage};

use super::*;

behaviour!(
    each_key_keeps_one_queue_and_its_order_through_faults,
    a_queue_has_one_ordered_request_in_flight_and_batches_behind_it,
    order_holds_across_the_arrival_of_the_route_and_mixed_kinds,
    order_holds_among_bodies_that_are_compressed_on_other_threads,
    a_failed_send_takes_its_keys_later_messages_with_it,
    an_expired_send_takes_its_keys_later_messages_with_it,
    keys_stay_put_while_their_broker_is_down,
    a_changed_queue_list_moves_keys_and_is_reported,
);

async fn each_key_keeps_one_queue_and_its_order_through_faults(cluster: Cluster) {
    let small_batches = |builder: ProducerBuilder| builder.max_batch_messages(16).max_retries(10);
    let scene = Scene::new(cluster, &[BROKER_A, BROKER_B], 2, small_batches).await;
    for skipped in [3, 11, 23] {
        scene.net.on(SENDS).after(skipped).times(2).answer(code::SYSTEM_BUSY);
        scene.net.on(SENDS).after(skipped + 4).times(1).delay_request(Duration::from_millis(100));
    }
    let lost = scene.net.on(SENDS).after(40).times(1).cut_reply();
    let keyed = numbered(&scene.topic, 0..2000)
        .zip(0..)
        .map(|(message, n)| message.order_key(format!("k{}", n % 10)));
    send_all(&scene.producer, keyed).await;
    assert_eq!(lost.hits(), 1);

    let mut by_key = BTreeMap::<_, Vec<Stored>>::new();
    for record in scene.stored().await {
        let records = by_key.entry(record.property("__SHARDINGKEY").unwrap().to_owned()).or_default();
        if records.iter().all(|earlier| earlier.id() != record.id()) {
            records.push(record);
        }
    }
    assert_eq!(by_key.len(), 10);
    for (first, records) in by_key.values().enumerate() {
        assert!(records.iter().all(|record| record.queue == records[0].queue));
        assert_eq!(numbers(records), (first..2000).step_by(10).collect::<Vec<_>>());
    }
}

async fn order_holds_among_bodies_that_are_compressed_on_other_threads(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    // A slow one, one that will not shrink, a small one and a quick one.
    let bodies = [vec![b'x'; 200_000], noise(40_000), vec![b'x'; 10], vec![b'x'; 5000]];
    let body = |number: i32| bodies[number as usize % bodies.len()].clone();
    let message = |number| liftmq::Message::new(&scene.topic, body(number)).order_key(0).flag(number);
    let receipts = send_all(&scene.producer, (0..60).map(message)).await;
    let stored = scene.stored().await;
    assert_receipts_match(&receipts, &stored);
    assert_eq!(Vec::from_iter(stored.iter().map(|record| record.flag())), Vec::from_iter(0..60));
    assert!(stored.iter().all(|record| record.payload() == body(record.flag())));
    assert!(stored[0].body().len() < 1000);
}

async fn a_queue_has_one_ordered_request_in_flight_and_batches_behind_it(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 2, |builder| builder).await;
    let held = scene.net.on(SENDS).times(1).hold_reply();
    let mut messages = numbered(&scene.topic, 0..50).map(|message| message.order_key(0));
    let mut deliveries = accept_all(&scene.producer, messages.next()).await;
    held.await_hits(1).await;
    deliveries.extend(accept_all(&scene.producer, messages).await);
    stays("one request is in flight", A_WHILE, async || scene.net.requests(SENDS).len() == 1).await;
    scene.producer.send(scene.message("50").order_key(1)).await.expect("the other queue is not held up");

    held.lift();
    receipts(deliveries).await;
    assert_eq!(scene.net.requests([SendMessage::CODE_BATCH])[0].message_ids().len(), 49);
    assert_eq!(numbers(&scene.stored().await), Vec::from_iter(0..=50));
}

async fn order_holds_across_the_arrival_of_the_route_and_mixed_kinds(cluster: Cluster) {
    let (topic, net) = (cluster.topic(2).await, cluster.interpose().await);
    let route = net.on([GetRoute::CODE]).hold_reply();
    let producer = started(net.producer()).await;
    let mut deliveries = Vec::new();
    for number in 0..300 {
        // Every seventh is compressed, and so cannot share a batch with its neighbours.
        let body = format!("{number:0width$}", width = if number % 7 == 0 { 5000 } else { 1 });
        deliveries
            .push(producer.send_async(liftmq::Message::new(&topic, body).order_key("k")).await.unwrap());
        if number == 100 {
            route.await_hits(1).await;
            route.lift();
        }
    }
    receipts(deliveries).await;
    assert_eq!(numbers(&cluster.stored(&topic).await), Vec::from_iter(0..300));
}

async fn a_failed_send_takes_its_keys_later_messages_with_it(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let send = |body, key| scene.producer.try_send(scene.message(body).order_key(key)).unwrap();
    let gate = scene.net.on(SENDS).times(1).hold_reply();
    scene
        .net
        .on(SENDS)
        .when(|request| request.body.windows(2).any(|text| text == b"a!"))
        .answer(code::MESSAGE_ILLEGAL);
    let first = send("a1", "a");
    gate.await_hits(1).await;
    let [b1, refused, b2, behind] =
        [("b1", "b"), ("a!", "a"), ("b2", "b"), ("a3", "a")].map(|(body, key)| send(body, key));
    gate.lift();

    assert_failed(refused.await, ErrorKind::InvalidMessage, Outcome::NotStored);
    assert_failed(behind.await, ErrorKind::EarlierSendFailed, Outcome::NotStored);
    receipts(vec![first, b1, b2, send("a4", "a")]).await;
    assert_eq!(scene.stored_texts().await, ["a1", "b1", "b2", "a4"]);
}

async fn an_expired_send_takes_its_keys_later_messages_with_it(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let send = |body, key, timeout| {
        scene.producer.try_send(scene.message(body).order_key(key).timeout(timeout)).unwrap()
    };
    let swallowed = scene.net.on(SENDS).times(1).swallow();
    let lost = send("a1", "a", 4 * SHORT);
    swallowed.await_hits(1).await;
    let (behind, other) = (send("a2", "a", PATIENCE), send("b1", "b", PATIENCE));

    assert_failed(lost.await, ErrorKind::Timeout, Outcome::Unknown);
    assert_failed(behind.await, ErrorKind::EarlierSendFailed, Outcome::NotStored);
    other.await.unwrap();
    assert_eq!(scene.stored_texts().await, ["b1"]);
}

async fn keys_stay_put_while_their_broker_is_down(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    scene.net.broker(BROKER_A).refuse().await;
    let waiting =
        accept_all(&scene.producer, numbered(&scene.topic, 0..20).map(|message| message.order_key(0))).await;
    let elsewhere = scene.producer.send(scene.message("20").order_key(3)).await.unwrap();
    assert_eq!(*elsewhere.queue(), scene.queue(BROKER_B, 1));

    scene.net.broker(BROKER_A).resume();
    assert!(receipts(waiting).await.iter().all(|receipt| *receipt.queue() == scene.queue(BROKER_A, 0)));
    assert_eq!(numbers(&scene.stored().await), Vec::from_iter(0..=20));
}

async fn a_changed_queue_list_moves_keys_and_is_reported(cluster: Cluster) {
    let events = Events::default();
    let watchful =
        |builder: ProducerBuilder| builder.route_refresh_interval(A_WHILE).on_event(events.listener());
    let scene = Scene::new(cluster, &[BROKER_A], 2, watchful).await;
    let queue_of_key =
        async || scene.producer.send(scene.message("x").order_key(3)).await.unwrap().queue().clone();
    assert_eq!(queue_of_key().await, scene.queue(BROKER_A, 1));

    scene.cluster.put_topic(&scene.topic, &[BROKER_B], 2).await;
    let is_the_change = |event: &Event| matches!(event, Event::RouteChanged { topic, writable, .. } if *topic == scene.topic && writable.len() == 4);
    events.await_one("the change is reported", is_the_change).await;
    assert_eq!(queue_of_key().await, scene.queue(BROKER_B, 1));
    stays("it is reported once", 2 * A_WHILE, async || events.count(is_the_change) == 1).await;
}
