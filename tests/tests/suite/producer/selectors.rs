//! Choosing a queue.

use std::collections::BTreeMap;

use liftmq::selector::{Hash, MachineRoom, Random, RoundRobin};
use liftmq::{Message, Queue, QueueSelector};
use liftmq_remoting::protocol::command::{Command, GetRoute};
use liftmq_remoting::protocol::{code, java};

use super::*;

behaviour!(
    selectors_see_queues_in_javas_order,
    a_queue_beats_a_selector_beats_an_order_key_beats_the_builders_selector,
    built_in_selectors_spread_or_hash,
    unkeyed_messages_spread_evenly_by_default,
    the_machine_room_selector_leaves_its_room_only_while_that_fails,
    a_chosen_queue_fails_over_only_if_its_selector_allows,
);

fn always(index: usize) -> impl QueueSelector {
    move |_: &[Queue], _: &Message| Some(index)
}

fn counts(receipts: &[Receipt]) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    receipts.iter().for_each(|receipt| *counts.entry(place(receipt.queue())).or_default() += 1);
    counts.into_values().collect()
}

async fn selectors_see_queues_in_javas_order(cluster: Cluster) {
    let topic = cluster.topic(11).await;
    let producer = started(cluster.producer()).await;
    let expected: Vec<_> =
        cluster.queues(&topic).await.into_iter().map(|queue| (queue.broker_name, queue.queue_id)).collect();
    let last_if_as_expected = move |queues: &[Queue], message: &Message| {
        assert_eq!(queues.iter().map(place).collect::<Vec<_>>(), expected);
        assert!(queues.iter().all(Queue::is_healthy));
        message.get_property("index")?.parse().ok()
    };
    let message = Message::new(&topic, "x").property("index", "21").selector(last_if_as_expected);
    assert_eq!(*producer.send(message).await.unwrap().queue(), Queue::new(&topic, BROKER_B, 10));
}

async fn a_queue_beats_a_selector_beats_an_order_key_beats_the_builders_selector(cluster: Cluster) {
    let topic = cluster.topic_on(&[BROKER_A], 4).await;
    let producer = started(cluster.producer().selector(always(0))).await;
    let plain = Message::new(&topic, "x");
    let keyed = plain.clone().order_key(1);
    let selected = keyed.clone().selector(always(2));
    let given = selected.clone().queue(Queue::new(&topic, BROKER_A, 3));
    // The first round is placed when the route arrives, and the second as it is sent.
    for _ in 0..2 {
        let receipts = send_all(&producer, [&plain, &keyed, &selected, &given].map(Message::clone)).await;
        assert_eq!(receipts.iter().map(|receipt| receipt.queue().id()).collect::<Vec<_>>(), [0, 1, 2, 3]);
        assert_receipts_match(&receipts, &cluster.stored(&topic).await);
    }
}

async fn built_in_selectors_spread_or_hash(cluster: Cluster) {
    let topic = cluster.topic_on(&[BROKER_A], 4).await;
    let in_turn = started(cluster.producer().selector(RoundRobin::default())).await;
    assert_eq!(counts(&send_all(&in_turn, numbered(&topic, 0..40)).await), [10; 4]);

    let at_random = started(cluster.producer().selector(Random)).await;
    assert_eq!(counts(&send_all(&at_random, numbered(&topic, 0..200)).await).len(), 4);

    let by_hash = started(cluster.producer().selector(Hash)).await;
    for key in ["a", "b", "订单", "polygenelubricants"] {
        let receipt = by_hash.send(Message::new(&topic, "x").key(key)).await.unwrap();
        assert_eq!(receipt.queue().id(), (java::string_hash(key) % 4).unsigned_abs());
    }
}

async fn unkeyed_messages_spread_evenly_by_default(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    let mut receipts = Vec::new();
    for message in numbered(&scene.topic, 0..40) {
        receipts.push(scene.producer.send(message).await.unwrap());
    }
    // A broker that was too busy for one of them is rightly passed over for a moment.
    let is_busy = |send: &Exchange| send.reply_code() == Some(code::SYSTEM_BUSY);
    assert!(counts(&receipts) == [10; 4] || scene.net.requests(SENDS).iter().any(is_busy), "{receipts:?}");
}

async fn the_machine_room_selector_leaves_its_room_only_while_that_fails(cluster: Cluster) {
    let (topic, net) = (cluster.topic(2).await, cluster.interpose().await);
    net.on([GetRoute::CODE]).edit_reply(|_, reply| {
        let route = String::from_utf8_lossy(&reply.body);
        reply.body = route.replace(BROKER_A, "east@a").replace(BROKER_B, "west@b").into();
    });
    let producer = started(net.producer().selector(MachineRoom::new(["west"]))).await;
    let next_broker =
        async || producer.send(Message::new(&topic, "x")).await.unwrap().queue().broker().to_owned();
    for _ in 0..4 {
        assert_eq!(next_broker().await, "west@b");
    }
    net.broker(BROKER_B).refuse().await;
    assert_eq!(next_broker().await, "east@a");
    net.broker(BROKER_B).resume();
    eventually_eq("the broker in use", "west@b", next_broker).await;
}

async fn a_chosen_queue_fails_over_only_if_its_selector_allows(cluster: Cluster) {
    struct PreferFirst;
    impl QueueSelector for PreferFirst {
        fn select(&self, _: &[Queue], _: &Message) -> Option<usize> {
            Some(0)
        }

        fn may_fail_over(&self) -> bool {
            true
        }
    }
    let scene = Scene::two_brokers(cluster).await;
    scene.net.broker(BROKER_A).on(SENDS).answer(code::SERVICE_NOT_AVAILABLE);
    let stay = scene.message("stays");
    for message in [
        stay.clone().queue(scene.queue(BROKER_A, 1)),
        stay.clone().selector(always(0)),
        stay.order_key("k").selector(PreferFirst),
    ] {
        assert_failed(scene.producer.send(message).await, ErrorKind::Refused, Outcome::NotStored);
    }
    let moved = scene.producer.send(scene.message("moves").selector(PreferFirst)).await.unwrap();
    assert_eq!(moved.queue().broker(), BROKER_B);
    assert_eq!(scene.stored_texts().await, ["moves"]);
}
