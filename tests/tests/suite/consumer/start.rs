//! Where a consumer starts.

use std::time::SystemTime;

use liftmq::StartFrom;

use super::*;

behaviour!(
    a_new_group_at_the_end_gets_only_what_follows,
    a_broker_added_while_the_group_was_away_is_read_from_its_start,
    a_group_that_only_saw_empty_queues_is_not_new,
    whatever_is_sent_after_start_returns_arrives,
    each_broker_gets_the_first_commit_alone,
    failed_offset_queries_move_nothing,
    a_start_that_cannot_read_offsets_fails_and_commits_nothing,
    a_new_group_starts_at_a_time,
    a_restart_under_a_new_id_goes_on_from_the_commit,
    a_topic_that_appears_later_is_read_from_its_start,
);

async fn at_the_end(stage: &Stage) -> PushConsumer {
    stage.push().start_from(StartFrom::Last).started().await
}

async fn a_new_group_at_the_end_gets_only_what_follows(cluster: Cluster) {
    for says_zero in [false, true] {
        let stage = Stage::with(&cluster, texts(0..10)).await;
        if says_zero {
            stage.net.on([QueryOffset::CODE]).edit_request(|request| {
                let query = QueryOffset { zero_if_not_found: None, ..Wire::read(request).unwrap() };
                request.header.fields = query.to_request().header.fields;
            });
        }
        let _consumer = at_the_end(&stage).await;
        stage.fill(["new"]).await;
        stage.await_committed(11).await;
        assert_eq!(stage.seen.texts(), ["new"]);
    }
}

async fn a_broker_added_while_the_group_was_away_is_read_from_its_start(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["old"]).await;
    at_the_end(&stage).await.shutdown().await.unwrap();
    cluster.put_topic(&stage.topic, &[BROKER_B], 1).await;
    cluster.fill(&queue(&stage.topic, BROKER_B, 0), texts(0..10)).await;
    let _consumer = at_the_end(&stage).await;
    assert_eq!(stage.seen.await_sorted(10).await, texts(0..10));
}

async fn a_group_that_only_saw_empty_queues_is_not_new(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    at_the_end(&stage).await.shutdown().await.unwrap();
    let count = stage.fill_each("missed").await;
    let _consumer = at_the_end(&stage).await;
    stage.seen.await_texts(count).await;
}

async fn whatever_is_sent_after_start_returns_arrives(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 4).await;
    stage.fill_each("old").await;
    stage.net.on([QueryOffset::CODE, GetMaxOffset::CODE, CommitOffset::CODE]).delay_request(SHORT);
    let _consumer = at_the_end(&stage).await;
    let count = stage.fill_each("new").await;
    assert_eq!(stage.seen.await_texts(count).await, ["new"; 8]);
}

/// Of first commits that arrive together, Apache's brokers may keep only one.
async fn each_broker_gets_the_first_commit_alone(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 4).await;
    stage.fill_each("old").await;
    let held = stage.net.on([CommitOffset::CODE]).hold_reply();
    let commits =
        || [BROKER_A, BROKER_B].map(|name| stage.net.broker(name).requests([CommitOffset::CODE]).len());
    let watch = async {
        eventually("both brokers have a commit", async || !commits().contains(&0)).await;
        // Commits that left beside those would have been relayed by the time the brokers have these.
        for queue in cluster.queues(&stage.topic).await {
            cluster.committed(&stage.group, &queue).await;
        }
        assert_eq!(commits(), [1, 1]);
        held.lift();
    };
    let (_consumer, ()) = tokio::join!(at_the_end(&stage), watch);
    for queue in cluster.queues(&stage.topic).await {
        assert_eq!(cluster.committed(&stage.group, &queue).await, 1, "{queue:?}");
    }
}

async fn failed_offset_queries_move_nothing(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..100)).await;
    for start in [StartFrom::First, StartFrom::Last] {
        cluster.commit(&stage.group, &stage.first(), 90).await;
        let failures = stage.net.on([QueryOffset::CODE]).topic(&stage.topic).times(3).answer(1);
        let mut consumer = stage.pull().start_from(start).started().await;
        assert_eq!((next(&mut consumer).await.offset(), failures.hits()), (90, 3));
        consumer.shutdown().await.unwrap();
    }
    assert!(stage.net.requests([Pull::CODE]).iter().all(|pull| pull.command::<Pull>().offset >= 90));
}

async fn a_start_that_cannot_read_offsets_fails_and_commits_nothing(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..3)).await;
    cluster.commit(&stage.group, &stage.first(), 1).await;
    let failures = stage.net.on([QueryOffset::CODE]).answer(code::SYSTEM_ERROR);
    let consumer = stage.push().start_from(StartFrom::Last).build().unwrap();
    assert_mentions(&consumer.start().await.unwrap_err(), &["where to start", &stage.topic]);
    assert!(stage.net.requests([CommitOffset::CODE]).is_empty());
    failures.lift();
    consumer.start().await.unwrap();
    assert_eq!(stage.seen.await_sorted(2).await, ["1", "2"]);
}

async fn a_new_group_starts_at_a_time(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 1).await;
    stage.fill_each("old").await;
    sleep(Duration::from_millis(20)).await;
    let time = SystemTime::now();
    stage.fill(texts(0..3)).await;
    let _consumer = stage.push().start_from(StartFrom::Time(time)).started().await;
    stage.await_committed(5).await;
    assert_eq!(stage.seen.await_sorted(3).await, texts(0..3));
}

async fn a_restart_under_a_new_id_goes_on_from_the_commit(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..5)).await;
    let first = stage.push().commit_interval(NEVER).started().await;
    stage.seen.await_texts(5).await;
    first.shutdown().await.unwrap();
    stage.fill(texts(5..10)).await;
    let second = at_the_end(&stage).await;
    stage.await_committed(10).await;
    assert_eq!(stage.seen.await_sorted(10).await, texts(0..10));
    assert_ne!(first.client_id(), second.client_id());
}

async fn a_topic_that_appears_later_is_read_from_its_start(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["early"]).await;
    let missing = stage.net.on([GetRoute::CODE]).answer(code::TOPIC_NOT_EXIST);
    let _consumer = at_the_end(&stage).await;
    stage.await_report(&stage.topic).await;
    missing.lift();
    stage.seen.await_body("early").await;
}
