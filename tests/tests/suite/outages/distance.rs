//! The round trip that the interposer adds, and how producers and consumers make up for it.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use liftmq::{PopConsumer, PopConsumerBuilder, StartFrom};

use super::*;

behaviour!(
    an_added_round_trip_delays_requests_side_by_side,
    a_distant_backlog_is_pulled_further_ahead,
    more_sends_may_be_pending_for_a_distant_broker_unless_a_limit_is_set,
);
behaviour!([mock, apache5]
    a_distant_backlog_is_popped_by_several_requests_at_once,
    what_those_pops_bring_after_a_shutdown_is_given_back,
);

async fn more_sends_may_be_pending_for_a_distant_broker_unless_a_limit_is_set(cluster: Cluster) {
    /// Half of the default `max_pending_messages`, which is all that one lane may take.
    const NEXT_DOOR: usize = 8192;
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    net.add_round_trip(SHORT);
    let most_accepted = async |builder| {
        let producer = started(builder).await;
        // A rate is known once a round trip has passed after the replies that it counts.
        send_all(&producer, numbered(&topic, 0..1)).await;
        send_all(&producer, numbered(&topic, 0..500)).await;
        send_all(&producer, numbered(&topic, 0..1)).await;
        let held = net.on(SENDS).hold_reply();
        let accepted = std::iter::from_fn(|| producer.try_send(Message::new(&topic, "far")).ok()).count();
        held.lift();
        producer.shutdown().await.unwrap();
        accepted
    };
    assert_eq!(most_accepted(net.producer().max_pending_messages(2 * NEXT_DOOR)).await, NEXT_DOOR);
    assert!(most_accepted(net.producer()).await > NEXT_DOOR);
}

const BACKLOG: usize = 600;

/// A consumer that has begun on a backlog from far away.
async fn popping(cluster: &Cluster) -> (Stage, Interposer, PopConsumerBuilder, PopConsumer) {
    let (stage, net) = (Stage::new(cluster, &[BROKER_A], 1).await, cluster.interpose().await);
    stage.flood(BROKER_A, 0, 0..BACKLOG).await;
    net.add_round_trip(SHORT);
    let builder = PopConsumer::builder(&stage.group).name_server(net.address()).request_timeout(PATIENCE);
    let builder = builder.subscribe(&stage.topic, "*").start_from(StartFrom::First).invisible_time(NEVER);
    let builder = builder.shutdown_timeout(PATIENCE).handler(stage.seen.accepting());
    let consumer = builder.clone().started().await;
    (stage, net, builder, consumer)
}

fn further_pops(net: &Interposer) -> usize {
    net.requests([Pop::CODE]).iter().filter(|pop| pop.command::<Pop>().poll_time == 0).count()
}

async fn a_distant_backlog_is_popped_by_several_requests_at_once(cluster: Cluster) {
    let (stage, net, _, _consumer) = popping(&cluster).await;
    stage.seen.await_distinct(BACKLOG).await;
    assert_eq!(stage.seen.count(), BACKLOG);
    let pops = net.requests([Pop::CODE]);
    assert!(pops.windows(3).any(|pops| pops[2].at - pops[0].at < SHORT / 2));

    let before = further_pops(&net);
    sleep(4 * SHORT).await;
    assert!(further_pops(&net) <= before + 7, "they go on after the backlog");
}

async fn what_those_pops_bring_after_a_shutdown_is_given_back(cluster: Cluster) {
    let (stage, net, builder, consumer) = popping(&cluster).await;
    eventually("further pops leave", async || further_pops(&net) > 1).await;
    consumer.shutdown().await.unwrap();
    let _next = builder.name_server(cluster.name_server()).started().await;
    // The usual pop may be held, and so is waited for only briefly.
    let distinct =
        || BTreeSet::from_iter(stage.seen.all().iter().map(|message| message.body().to_vec())).len();
    eventually("the rest comes", async || distinct() >= BACKLOG - 32).await;
}

async fn a_distant_backlog_is_pulled_further_ahead(cluster: Cluster) {
    const NEXT_DOOR: usize = 8;
    let (stage, net) = (Stage::new(&cluster, &[BROKER_A], 1).await, cluster.interpose().await);
    stage.flood(BROKER_A, 0, 0..3000).await;
    net.add_round_trip(SHORT);
    let builder = patient_push(&stage.group, &net.address()).subscribe(&stage.topic, "*");
    let _consumer = builder.handler(stage.seen.accepting()).started().await;
    stage.seen.await_distinct(3000).await;
    assert_eq!(stage.seen.count(), 3000);
    let pulls = net.requests([Pull::CODE]);
    let are_in_flight_together = |pulls: &[Exchange]| pulls[pulls.len() - 1].at - pulls[0].at < SHORT / 2;
    assert!(pulls.windows(2 * NEXT_DOOR).any(are_in_flight_together));
}

async fn an_added_round_trip_delays_requests_side_by_side(cluster: Cluster) {
    const REQUESTS: i32 = 200;
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    let far = net.broker(BROKER_A).address();
    net.add_round_trip(A_WHILE);
    let began = Instant::now();
    let ask = async |queue_id| {
        let query = GetMaxOffset { topic: topic.clone(), queue_id, broker_name: BROKER_A.into() };
        cluster.call_address(&far, &query).await.unwrap();
        assert!(began.elapsed() >= A_WHILE);
    };
    // One after another, they would take longer than this waits.
    within("all are answered", join_all((0..REQUESTS).map(ask))).await;
}
