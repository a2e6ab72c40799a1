//! Sharing queues, and handing them over.

use std::collections::BTreeSet;

use liftmq::allocator::Fixed;

use super::*;

behaviour!(
    twin_members_share_the_queues_on_the_brokers_notice,
    the_timer_stands_in_for_a_lost_notice,
    a_member_pulls_exactly_what_java_would_give_its_id,
    a_broker_that_leaves_the_route_and_returns_is_read_again,
    a_concurrent_hand_over_repeats_only_what_was_past_the_commit,
    a_late_commit_of_the_last_owner_is_put_right,
    a_failed_member_list_keeps_the_share,
    a_fixed_list_and_an_allocator_of_ones_own_are_followed,
);

async fn twin_members_share_the_queues_on_the_brokers_notice(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    let member = || stage.push().rebalance_interval(NEVER);
    let (first, second) = (member().started().await, member().started().await);
    await_shares([&first, &second], [2, 2]).await;
    assert_eq!(BTreeSet::from_iter([first.assignment(), second.assignment()].concat()).len(), 4);
    assert_eq!(BTreeSet::from_iter(cluster.members(&stage.group, BROKER_A).await).len(), 2);
    stage.fill_each("shared").await;
    stage.await_committed(4).await;

    second.shutdown().await.unwrap();
    stage.fill_each("alone").await;
    stage.await_committed(8).await;
    assert_eq!(stage.seen.count(), 8);
    assert!(stage.net.requests([LockQueues::CODE]).is_empty());
}

async fn the_timer_stands_in_for_a_lost_notice(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    let notices = stage.net.on([MembersChanged::CODE]).swallow();
    let consumer = stage.push().rebalance_interval(SHORT).started().await;
    let other = cluster.stand_in("z@1", &stage.group, &stage.topic, "*").await;
    await_shares([&consumer], [2]).await;
    drop(other);
    await_shares([&consumer], [4]).await;
    assert!(notices.hits() > 0);
}

async fn a_member_pulls_exactly_what_java_would_give_its_id(cluster: Cluster) {
    let ids = ["10.0.0.10@7#1", "10.0.0.9@7#1", "192.168.0.1@DEFAULT"];
    // Our id sorts second, as text.
    for (queues, others, share) in [(3, 2, 2..4), (4, 2, 3..6), (5, 3, 3..6), (1, 3, 1..2)] {
        let stage = Stage::two_brokers(&cluster, queues).await;
        let mut stand_ins = Vec::new();
        for id in &ids[..others] {
            stand_ins.push(cluster.stand_in(id, &stage.group, &stage.topic, "*").await);
        }
        stage.fill_each("x").await;
        let consumer = stage.push().client_name("10.0.0.2").started().await;
        stage.await_committed(share.len() as i64).await;
        consumer.shutdown().await.unwrap();
        let pulls = stage.net.requests([Pull::CODE]).into_iter().map(|pull| pull.command::<Pull>());
        let pulled = pulls.map(|pull| queue(&pull.topic, &pull.broker_name, pull.queue_id));
        let pulled = BTreeSet::from_iter(pulled.filter(|queue| queue.topic == stage.topic));
        assert_eq!(Vec::from_iter(pulled), cluster.queues(&stage.topic).await[share]);
    }
}

async fn a_broker_that_leaves_the_route_and_returns_is_read_again(cluster: Cluster) {
    for is_orderly in [false, true] {
        let stage = Stage::two_brokers(&cluster, 2).await;
        let builder = stage.push().route_refresh_interval(SHORT).rebalance_interval(NEVER);
        let consumer = if is_orderly { builder.orderly() } else { builder }.started().await;
        stage.seen.await_texts(stage.fill_each("before").await).await;
        stage.net.hide(BROKER_B);
        await_shares([&consumer], [2]).await;
        stage.net.reveal(BROKER_B);
        stage.fill_each("after").await;
        stage.await_committed(8).await;
        assert_eq!(stage.seen.count(), 8);
        stage.await_report("2 readable queues").await;
    }
}

/// Ten messages, all handled but offset 6, and a second member that has taken their queue.
async fn taken_over(cluster: &Cluster, gate: &Gate) -> (Stage, [PushConsumer; 2]) {
    let stage = Stage::with(cluster, texts(0..10)).await;
    let handler = stage.seen.then(gate.before(|message| message.offset() == 6));
    let old = stage.push().client_name("z").grace(PATIENCE).handler(handler).started().await;
    stage.seen.await_texts(10).await;
    stage.await_committed(6).await;
    let new = stage.push().client_name("a").started().await;
    stage.await_committed(10).await;
    (stage, [old, new])
}

async fn a_concurrent_hand_over_repeats_only_what_was_past_the_commit(cluster: Cluster) {
    let (stage, _members) = taken_over(&cluster, &Gate::default()).await;
    let mut repeats = stage.seen.texts().split_off(10);
    repeats.sort();
    assert_eq!(repeats, texts(6..10));
}

async fn a_late_commit_of_the_last_owner_is_put_right(cluster: Cluster) {
    let gate = Gate::default();
    let (stage, [old, _new]) = taken_over(&cluster, &gate).await;
    stage.fill(["more"]).await;
    stage.await_committed(11).await;
    gate.open();
    old.shutdown().await.unwrap();
    stage.await_committed(11).await;
}

async fn a_failed_member_list_keeps_the_share(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 1).await;
    let consumer = stage.push().rebalance_interval(SHORT).started().await;
    stage.net.on([GetMembers::CODE]).answer(code::SYSTEM_ERROR);
    stage.await_report("cannot list the members").await;
    stage.seen.await_texts(stage.fill_each("x").await).await;
    assert_eq!(consumer.assignment().len(), 2);
}

async fn a_fixed_list_and_an_allocator_of_ones_own_are_followed(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    let fixed = stage.push().allocator(Fixed::new([stage.first_queue()]));
    let fixed = fixed.handler(stage.seen.failing("A", 1)).started().await;
    stage.fill_each("A").await;
    stage.seen.await_texts(2).await;
    assert_eq!(fixed.assignment(), [stage.first_queue()]);
    fixed.shutdown().await.unwrap();

    let last = |_: &str, _: &[String], queues: &[Queue]| queues[queues.len() - 1..].to_vec();
    let own = stage.push().allocator(last).started().await;
    assert_eq!(own.assignment(), [Queue::new(&stage.topic, BROKER_B, 1)]);
    let broken = |_: &str, _: &[String], _: &[Queue]| -> Vec<Queue> { panic!("no share") };
    let _broken = stage.push().allocator(broken).started().await;
    stage.await_report("the allocator panicked: no share").await;
}
