//! The round trip that the interposer adds, and how producers and consumers make up for it.

use futures_util::future::join_all;

use super::*;

behaviour!(
    an_added_round_trip_delays_requests_side_by_side,
    a_distant_backlog_is_pulled_further_ahead,
    more_sends_may_be_pending_for_a_distant_broker_unless_a_limit_is_set,
);
behaviour!([mock, apache5] a_distant_backlog_is_popped_by_several_requests_at_once);

async fn more_sends_may_be_pending_for_a_distant_broker_unless_a_limit_is_set(cluster: Cluster) {
    /// Half of the default `max_pending_messages`, which is all that one lane may take.
    const NEXT_DOOR: u64 = 8192;
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    net.add_round_trip(SHORT);
    let most_pending = async |builder| {
        let (producer, mut most) = (started(builder).await, 0);
        for _ in 0..4 * NEXT_DOOR {
            producer.send_oneway(Message::new(&topic, "far")).await.unwrap();
            most = most.max(producer.stats().pending_messages());
        }
        producer.shutdown().await.unwrap();
        most
    };
    let held = most_pending(net.producer().max_pending_messages(2 * NEXT_DOOR as usize)).await;
    assert!(held <= NEXT_DOOR, "{held}");
    let grown = most_pending(net.producer()).await;
    assert!(grown > NEXT_DOOR, "{grown}");
}

async fn a_distant_backlog_is_popped_by_several_requests_at_once(cluster: Cluster) {
    let (stage, net) = (Stage::new(&cluster, &[BROKER_A], 1).await, cluster.interpose().await);
    stage.flood(BROKER_A, 0, 0..500).await;
    net.add_round_trip(SHORT);
    let builder =
        liftmq::PopConsumer::builder(&stage.group).name_server(net.address()).request_timeout(PATIENCE);
    let builder = builder.subscribe(&stage.topic, "*").start_from(liftmq::StartFrom::First);
    let _consumer = builder.handler(stage.seen.accepting()).started().await;
    stage.seen.await_distinct(500).await;
    assert_eq!(stage.seen.count(), 500);
    let pops = net.requests([Pop::CODE]);
    assert!(pops.windows(3).any(|pops| pops[2].at - pops[0].at < SHORT / 2));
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
