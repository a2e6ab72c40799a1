//! Batches by size and time.

use super::handlers::{Batches, of_key, send_keyed};
use super::*;

on_every_kind!(
    a_batch_fills_from_all_queues_and_leaves_when_it_is_full,
    a_batch_that_is_not_full_leaves_after_its_wait,
    with_order_by_key_only_the_failed_keys_run_again,
);
on_push_and_pop!(a_shutdown_does_not_wait_for_a_batch_and_loses_none_of_it);
behaviour!(an_orderly_batch_across_queues_repeats_only_the_failed_queue);

async fn a_batch_fills_from_all_queues_and_leaves_when_it_is_full(cluster: Cluster, kind: Kind) {
    let (stage, batches) = (Stage::two_brokers(&cluster, 2).await, Batches::default());
    let handler = batches.then(stage.seen.accepting());
    let _consumer = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .batch_handler(12, handler)
        .batch_wait(NEVER));
    for _ in 0..6 {
        stage.fill_each("row").await;
    }
    stage.await_committed(24).await;
    stage.seen.await_texts(24).await;
    assert_eq!(batches.sizes(), [12, 12]);
}

async fn a_batch_that_is_not_full_leaves_after_its_wait(cluster: Cluster, kind: Kind) {
    let (stage, batches) = (Stage::with(&cluster, NOTHING).await, Batches::default());
    let handler = batches.then(stage.seen.accepting());
    let _consumer = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .batch_handler(500, handler)
        .batch_wait(A_WHILE));
    let began = Instant::now();
    stage.fill(["row"]).await;
    stage.seen.await_texts(1).await;
    assert!(began.elapsed() >= A_WHILE, "it left after {:?}", began.elapsed());
}

async fn with_order_by_key_only_the_failed_keys_run_again(cluster: Cluster, kind: Kind) {
    let (stage, batches) = (Stage::with(&cluster, NOTHING).await, Batches::default());
    send_keyed(&stage, ["a1", "b1", "a2", "b2", "a3", "b3", "c1"]).await;
    let handler = batches.then(stage.seen.failing("a2", 1));
    let _consumer = start!(stage, kind, |builder| {
        builder.subscribe(&stage.topic, "*").orderly_by_key().batch_handler(100, handler).batch_wait(SHORT)
    });
    stage.await_committed(7).await;
    assert_eq!(
        ["a", "b", "c"].map(|key| of_key(&stage.seen, key).join(" ")),
        ["a1 a2 a3 a2 a3", "b1 b2 b3", "c1"]
    );
    assert_eq!(batches.sizes(), [7, 2]);
}

async fn a_shutdown_does_not_wait_for_a_batch_and_loses_none_of_it(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, texts(0..3)).await;
    let handler = Batches::default().then(stage.seen.accepting());
    let first = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .batch_handler(500, handler)
        .batch_wait(NEVER));
    eventually("one is fetched", async || first.total_lag().await.oldest_age().is_some()).await;
    within("shutdown", first.shutdown()).await.unwrap();
    assert_eq!(stage.seen.count(), 0);
    let _second =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").handler(stage.seen.accepting()));
    stage.seen.await_distinct(3).await;
}

async fn an_orderly_batch_across_queues_repeats_only_the_failed_queue(cluster: Cluster) {
    let (stage, batches) = (Stage::new(&cluster, &[BROKER_A], 2).await, Batches::default());
    stage.fill(["a1", "a2", "a3"]).await;
    cluster.fill(&queue(&stage.topic, BROKER_A, 1), ["b1", "b2", "b3"]).await;
    let handler = batches.then(stage.seen.failing("a2", 1));
    let _consumer = stage.push().orderly().batch_handler(6, handler).batch_wait(NEVER).started().await;
    stage.await_committed(4).await;
    cluster.fill(&queue(&stage.topic, BROKER_A, 1), ["b4", "b5", "b6", "b7"]).await;
    stage.await_committed(10).await;
    assert_eq!(
        ["a", "b"].map(|key| of_key(&stage.seen, key).join(" ")),
        ["a1 a2 a3 a2 a3", "b1 b2 b3 b4 b5 b6 b7"]
    );
    assert_eq!(batches.sizes(), [6, 6]);
}

#[test]
fn a_wait_needs_batches() {
    let builder = PushConsumer::builder("billing").handler(Seen::default().accepting()).batch_wait(SHORT);
    assert_mentions(&builder.build().unwrap_err(), &["`batch_wait` needs a `batch_handler`"]);
}
