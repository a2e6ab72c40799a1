//! The byte budget.

use bytes::Bytes;
use liftmq_remoting::protocol::names;

use super::killed::Child;
use super::*;

behaviour!([mock, apache] within 300: a_blocked_handler_on_64_queues_stays_within_the_budget);
behaviour!(
    a_burst_on_idle_queues_and_bodies_over_the_budget_still_arrive,
    a_silent_broker_takes_neither_the_budget_nor_the_turn,
    decompressed_bytes_count,
);

const MEBIBYTE: usize = 1 << 20;

/// The bytes that the brokers have returned, once they have stopped growing.
async fn await_fetched(stage: &Stage, at_least: usize) -> usize {
    let fetched = || {
        stage
            .net
            .requests([Pull::CODE])
            .iter()
            .flat_map(|pull| &pull.reply)
            .map(|reply| reply.body.len())
            .sum()
    };
    eventually_some("fetching stops", async || {
        let before: usize = fetched();
        sleep(A_WHILE).await;
        Some(before).filter(|before| *before >= at_least && *before == fetched())
    })
    .await
}

async fn a_blocked_handler_on_64_queues_stays_within_the_budget(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 32).await;
    let mut idle = Child::start(&stage, "block").await;
    await_fetched(&stage, 0).await;
    let baseline = idle.peak_memory();
    idle.kill().await;

    let body = Bytes::from(noise(240 << 10));
    for queue in cluster.queues(&stage.topic).await {
        cluster.fill(&queue, vec![body.clone(); 4]).await;
    }
    stage.net.clear_log();
    let child = Child::start(&stage, "block").await;
    let fetched = await_fetched(&stage, 4 * MEBIBYTE).await;
    let growth = child.peak_memory().saturating_sub(baseline);
    println!("of 60 MiB, {} KiB were fetched, and memory grew by {} KiB", fetched >> 10, growth >> 10);
    assert!(fetched <= 16 * MEBIBYTE, "{fetched} bytes were fetched");
    assert!(growth <= 16 * MEBIBYTE + 64 * (256 << 10), "memory grew by {growth} bytes");
}

async fn a_burst_on_idle_queues_and_bodies_over_the_budget_still_arrive(cluster: Cluster) {
    let (stage, gate) = (Stage::two_brokers(&cluster, 4).await, Gate::default());
    let handler = stage.seen.then(gate.before(|_| true));
    let _consumer = stage.push().max_buffered_bytes(64 << 10).handler(handler).started().await;
    for queue in cluster.queues(&stage.topic).await {
        cluster.fill(&queue, vec![noise(200 << 10); 2]).await;
    }
    stage.seen.await_texts(1).await;
    stays("at most two are held", A_WHILE, async || stage.seen.count() <= 2).await;
    gate.open();
    stage.await_committed(16).await;
    assert_eq!(stage.seen.count(), 16);
}

async fn a_silent_broker_takes_neither_the_budget_nor_the_turn(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 16).await;
    // If at first only the silent broker listed it, nobody else could be asked for its members.
    cluster.put_topic(&names::retry_topic(&stage.group), &[BROKER_A, BROKER_B], 1).await;
    // The first broker, which is also the one that is asked for the members.
    let silence = stage.net.broker(BROKER_A).on([Pull::CODE, GetMembers::CODE]).hold_request();
    let builder = stage.push().request_timeout(NEVER).max_buffered_bytes(MEBIBYTE);
    let _consumer = builder.started().await;
    stage.fill(["late"]).await;
    stage.flood(BROKER_B, 3, 0..5000).await;
    stage.await_committed(5000).await;
    silence.lift();
    stage.await_committed(5001).await;
}

async fn decompressed_bytes_count(cluster: Cluster) {
    let (stage, gate) = (Stage::with(&cluster, NOTHING).await, Gate::default());
    let codec = liftmq_remoting::protocol::compression::Codec::Zstd;
    let body = Bytes::from(codec.compress(&vec![0; MEBIBYTE]).unwrap());
    for _ in 0..40 {
        let flag = |send: &mut SendMessage| send.sys_flag = Some(codec.sys_flag());
        cluster.send_raw_with(&stage.first(), body.clone(), &[], flag).await;
    }
    let handler = stage.seen.then(gate.before(|_| true));
    let builder = stage.push().concurrency(40).max_buffered_bytes(8 * MEBIBYTE);
    let _consumer = builder.handler(handler).started().await;
    eventually("one is delivered", async || stage.seen.count() > 0).await;
    stays("the budget holds", A_WHILE, async || stage.seen.count() <= 8).await;
    gate.open();
    stage.await_committed(40).await;
    assert_eq!(stage.seen.count(), 40);
}
