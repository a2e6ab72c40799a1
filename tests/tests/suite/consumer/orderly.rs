//! Orderly push consumers, and their locks.

use std::future::ready;

use super::*;

behaviour!(
    a_failed_message_is_retried_in_place_and_holds_the_commit,
    many_failures_leak_no_room_and_a_revoked_queue_stops_retrying,
    a_retry_limit_dead_letters_and_moves_on,
    a_batch_starts_again_from_its_first_failure,
    a_hand_over_commits_before_it_unlocks_and_repeats_nothing,
    a_queue_waits_for_its_lock_and_then_reads_the_offset,
    locks_are_renewed_and_a_stale_lease_stops_the_queue,
    a_lock_that_another_member_took_stops_the_queue,
);

async fn a_failed_message_is_retried_in_place_and_holds_the_commit(cluster: Cluster) {
    let (stage, gate) = (Stage::with(&cluster, ["A", "B"]).await, Gate::default());
    let last_try = gate.before(|_| true);
    let handler = stage.seen.then(move |message| match message.reconsume_times() {
        0 | 1 if message.body() == b"A" => Box::pin(ready(Err(Reject::retry()))),
        _ => last_try(message),
    });
    let consumer = stage.push().orderly().handler(handler).started().await;
    stage.seen.await_texts(3).await;
    consumer.commit().await.unwrap();
    assert_eq!(stage.committed().await, 0);
    gate.open();
    stage.await_committed(2).await;
    assert_eq!(stage.seen.texts(), ["A", "A", "A", "B"]);
}

async fn many_failures_leak_no_room_and_a_revoked_queue_stops_retrying(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let handler = stage.seen.then(|message| {
        let fails = message.body() == b"C" || (message.body() == b"A" && message.reconsume_times() < 20);
        ready(if fails { Err(Reject::after(Duration::from_millis(5))) } else { Ok(()) })
    });
    let builder = stage.push().client_name("z").orderly().max_buffered_bytes(1024);
    let consumer = builder.handler(handler).started().await;
    stage.await_committed(1).await;
    stage.fill(["B", "C"]).await;
    stage.await_report("is stuck at offset 2").await;
    assert_eq!((stage.seen.count_of("A"), stage.seen.count_of("B")), (21, 1));
    assert_eq!(consumer.health().stuck_queues(), [stage.first_queue()]);

    let other = cluster.stand_in("a@1", &stage.group, &stage.topic, "*").await;
    eventually("the lock is free", async || other.lock(&stage.first()).await).await;
    let calls = stage.seen.count();
    stays("the handler is not called", A_WHILE, async || stage.seen.count() == calls).await;
    assert_eq!(stage.committed().await, 2);
}

async fn a_retry_limit_dead_letters_and_moves_on(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A", "B"]).await;
    let builder = stage.push().orderly().max_retries(2);
    let _consumer = builder.handler(stage.seen.failing("A", u32::MAX)).started().await;
    assert_eq!(stage.seen.await_texts(4).await, ["A", "A", "A", "B"]);
    assert_eq!(stage.dead_letters(1).await[0].text(), "A");
}

async fn a_batch_starts_again_from_its_first_failure(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..5)).await;
    let each = stage.seen.failing("1", 1);
    let handler = move |batch: Vec<Received>| {
        ready(batch.into_iter().map(|message| each(message).into_inner()).collect())
    };
    let _consumer = stage.push().orderly().batch_handler(3, handler).started().await;
    stage.await_committed(5).await;
    assert_eq!(stage.seen.texts(), ["0", "1", "2", "1", "2", "3", "4"]);
}

async fn a_hand_over_commits_before_it_unlocks_and_repeats_nothing(cluster: Cluster) {
    let (stage, gate) = (Stage::with(&cluster, texts(0..6)).await, Gate::default());
    let member = |name| stage.push().client_name(name).orderly().commit_interval(NEVER);
    let handler = stage.seen.then(gate.before(|message| message.offset() == 2));
    let old = member("z").grace(PATIENCE).handler(handler).started().await;
    stage.seen.await_texts(3).await;
    let new = member("a").started().await;
    await_shares([&old, &new], [0, 1]).await;
    assert!(stage.seen.all()[2].is_cancelled());
    stays("handlers do not overlap", A_WHILE, async || stage.seen.count() == 3).await;

    stage.net.on([CommitOffset::CODE]).topic(&stage.topic).delay_request(SHORT);
    gate.open();
    // The broker would keep the lock for 60 s, which is longer than this waits.
    assert_eq!(stage.seen.await_texts(6).await, texts(0..6));
    let is_ours = |unlock: &Exchange| unlock.command::<UnlockQueues>().locks.mq_set == [stage.first()];
    let unlock = stage.net.requests([UnlockQueues::CODE]).into_iter().find(is_ours).unwrap();
    let commits = stage.net.requests([CommitOffset::CODE]);
    let commit = commits.iter().find(|commit| commit.command::<CommitOffset>().offset == 3).unwrap();
    assert!(commit.replied_at.unwrap() <= unlock.at);
}

async fn a_queue_waits_for_its_lock_and_then_reads_the_offset(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..4)).await;
    let other = cluster.stand_in("z@1", &stage.group, &stage.topic, "*").await;
    assert!(other.lock(&stage.first()).await);
    let _consumer = stage.push().client_name("a").orderly().started().await;
    stays("nothing is delivered", A_WHILE, async || stage.seen.count() == 0).await;
    cluster.commit(&stage.group, &stage.first(), 2).await;
    other.unlock(&stage.first()).await;
    assert_eq!(stage.seen.await_texts(2).await, ["2", "3"]);
}

async fn leased(cluster: &Cluster) -> (Stage, PushConsumer) {
    let stage = Stage::with(cluster, ["before"]).await;
    let builder = stage.push().client_name("a").orderly().lock_lease(Duration::from_millis(1500));
    let consumer = builder.request_timeout(Duration::from_secs(4)).started().await;
    stage.await_committed(1).await;
    (stage, consumer)
}

async fn locks_are_renewed_and_a_stale_lease_stops_the_queue(cluster: Cluster) {
    let (stage, _consumer) = leased(&cluster).await;
    eventually("locks are renewed", async || stage.net.requests([LockQueues::CODE]).len() >= 6).await;
    let silence = stage.net.on([LockQueues::CODE]).hold_request();
    stage.await_report(&format!("{}: its lock could not be renewed", stage.first_queue())).await;
    stage.fill(["after"]).await;
    stays("nothing is delivered", A_WHILE, async || stage.seen.count_of("after") == 0).await;
    silence.lift();
    stage.seen.await_body("after").await;
    assert_eq!(stage.seen.count_of("before"), 1);
}

async fn a_lock_that_another_member_took_stops_the_queue(cluster: Cluster) {
    let (stage, consumer) = leased(&cluster).await;
    let other = cluster.stand_in("z@1", &stage.group, &stage.topic, "*").await;
    let client_id = consumer.client_id().unwrap().to_owned();
    let locks = QueueLocks { consumer_group: stage.group.clone(), client_id, mq_set: vec![stage.first()] };
    let expire = UnlockQueues { broker_name: BROKER_A.into(), locks };
    eventually("the other member has the lock", async || {
        cluster.call(BROKER_A, &expire).await.unwrap();
        other.lock(&stage.first()).await
    })
    .await;
    stage.await_report(&format!("stopped consuming {}", stage.first_queue())).await;

    stage.fill(["theirs", "ours"]).await;
    cluster.commit(&stage.group, &stage.first(), 2).await;
    other.unlock(&stage.first()).await;
    assert_eq!(stage.seen.await_texts(2).await, ["before", "ours"]);
}
