//! How fast, and how many at a time.

use super::*;

behaviour!(
    a_paused_consumer_keeps_its_queues_and_delivers_nothing,
    a_rate_limit_spreads_deliveries,
    concurrency_is_reached_and_never_passed,
    a_hung_queue_leaves_workers_for_the_others,
    a_deep_backlog_arrives_once_despite_short_and_failed_replies,
    a_broker_that_holds_no_pull_is_not_hammered,
    a_lost_connection_is_mended,
);

async fn a_paused_consumer_keeps_its_queues_and_delivers_nothing(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    let consumer = stage.push().started().await;
    consumer.pause().unwrap();
    let count = stage.fill_each("x").await;
    stays("nothing is delivered", A_WHILE, async || stage.seen.count() == 0).await;
    assert_eq!((consumer.assignment().len(), stage.committed().await), (count, 0));
    consumer.resume().unwrap();
    stage.await_committed(4).await;
    assert_eq!(stage.seen.count(), count);
}

async fn a_rate_limit_spreads_deliveries(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..21)).await;
    let began = Instant::now();
    let push = stage.push().rate_limit(20).started().await;
    stage.seen.await_texts(21).await;
    assert!(began.elapsed() >= Duration::from_millis(950));
    push.shutdown().await.unwrap();

    let began = Instant::now();
    let mut pull = stage.unsubscribed_pull().local_offsets().rate_limit(20).build().unwrap();
    pull.start().await.unwrap();
    pull.assign([stage.first_queue()], "*").await.unwrap();
    take(&mut pull, 11).await;
    assert!(began.elapsed() >= Duration::from_millis(450));
}

async fn concurrency_is_reached_and_never_passed(cluster: Cluster) {
    for queues in [1, 4] {
        let (stage, gate) = (Stage::new(&cluster, &[BROKER_A], queues).await, Gate::default());
        for queue in cluster.queues(&stage.topic).await {
            cluster.fill(&queue, texts(0..12)).await;
        }
        let handler = stage.seen.then(gate.before(|_| true));
        let _consumer = stage.push().concurrency(8).handler(handler).started().await;
        stage.seen.await_texts(8).await;
        stays("eight calls run", SHORT, async || stage.seen.count() == 8).await;
        gate.open();
        stage.await_committed(12 * i64::from(queues)).await;
    }
}

async fn a_hung_queue_leaves_workers_for_the_others(cluster: Cluster) {
    let (stage, gate) = (Stage::new(&cluster, &[BROKER_A], 2).await, Gate::default());
    stage.flood(BROKER_A, 0, 0..2000).await;
    let handler = stage.seen.then(gate.before(|message| message.queue().id() == 0));
    let _consumer = stage.push().max_buffered_bytes(256 << 10).handler(handler).started().await;
    stage.seen.await_texts(15).await;
    stage.flood(BROKER_A, 1, 0..3000).await;
    stage.await_committed(3000).await;
    assert_eq!(stage.seen.count(), 3015, "one queue gets three quarters of 20 workers");
}

async fn a_deep_backlog_arrives_once_despite_short_and_failed_replies(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    stage.flood(BROKER_A, 0, 0..5000).await;
    let every = |nth: i32| {
        let pulls = stage.net.on([Pull::CODE]).topic(&stage.topic);
        pulls.when(move |request| request.header.opaque % nth == 0)
    };
    let short = every(11).edit_request(|request| {
        let pull = Pull { max_messages: 5, ..Wire::read(request).unwrap() };
        request.header.fields = pull.to_request().header.fields;
    });
    let (failed, late) = (every(29).answer(code::SYSTEM_BUSY), every(7).delay_reply(SHORT / 10));
    let _consumer = stage.push().orderly().started().await;
    stage.await_committed(5000).await;
    assert!(stage.seen.all().iter().map(Received::offset).eq(0..5000));
    stage.seen.await_distinct(5000).await;
    assert!(short.hits() > 0 && failed.hits() > 0 && late.hits() > 0);
}

async fn a_broker_that_holds_no_pull_is_not_hammered(cluster: Cluster) {
    let codes = [code::PULL_NOT_FOUND, code::PULL_RETRY_IMMEDIATELY, code::PULL_OFFSET_MOVED, 0, 1, 2];
    let stage = Stage::new(&cluster, &[BROKER_A], codes.len() as i32).await;
    let rules = Vec::from_iter(codes.into_iter().zip(0..).map(|(code, id)| {
        let pulls = stage.net.on([Pull::CODE]).topic(&stage.topic);
        let pulls = pulls.when(move |request| Pull::read(request).unwrap().queue_id == id);
        pulls.answer_with(move |_| PullReply { code, ..PullReply::default() }.to_response())
    }));
    let began = Instant::now();
    let _consumer = stage.push().started().await;
    for rule in &rules {
        rule.await_hits(4).await;
    }
    for (rule, code) in rules.iter().zip(codes) {
        assert!(rule.hits() as u128 <= 3 + began.elapsed().as_millis() / 50, "code {code}: {}", rule.hits());
        rule.lift();
    }
    stage.seen.await_texts(stage.fill_each("x").await).await;
}

async fn a_lost_connection_is_mended(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["before"]).await;
    let consumer = stage.push().started().await;
    stage.await_committed(1).await;
    stage.net.broker(BROKER_A).refuse().await;
    eventually("the broker is missed", async || consumer.health().unreachable_brokers() == [BROKER_A]).await;
    stage.fill(["after"]).await;
    stage.net.broker(BROKER_A).resume();
    stage.await_committed(2).await;
    assert_eq!(stage.seen.texts(), ["before", "after"]);
    eventually_eq("the members", 1, async || cluster.members(&stage.group, BROKER_A).await.len()).await;
}
