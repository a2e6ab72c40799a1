//! The round trip that the interposer adds, and how a consumer makes up for it.

use futures_util::future::join_all;

use super::*;

behaviour!(an_added_round_trip_delays_requests_side_by_side, a_distant_backlog_is_pulled_further_ahead);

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
