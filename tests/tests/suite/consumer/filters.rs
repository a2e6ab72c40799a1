//! Subscriptions and their filters.

use liftmq::Filter;

use super::*;

behaviour!(
    tags_whose_hashes_collide_are_told_apart,
    an_sql_filter_selects_and_a_bad_one_fails_the_start,
    members_that_subscribe_differently_are_reported,
    topics_come_and_go_while_running,
    a_new_filter_applies_to_what_is_sent_next,
    subscribing_again_during_a_slow_rebalance_stalls_nothing,
);

async fn send_tagged(stage: &Stage, tags: &[&'static str]) {
    for tag in tags {
        stage.cluster.send_raw(&stage.first(), *tag, &[("TAGS", tag)]).await;
    }
}

async fn tags_whose_hashes_collide_are_told_apart(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["untagged"]).await;
    // "Aa" and "BB" have one hash.
    send_tagged(&stage, &["Aa", "BB", "欧洲😀", "us", "BB"]).await;
    let _consumer = stage.push_of(" Aa ||欧洲😀").started().await;
    stage.await_committed(6).await;
    assert_eq!(stage.seen.await_sorted(2).await, ["Aa", "欧洲😀"]);
}

async fn an_sql_filter_selects_and_a_bad_one_fails_the_start(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    for amount in ["50", "150", "100", "101"] {
        cluster.send_raw(&stage.first(), amount, &[("amount", amount)]).await;
    }
    let error = stage.push_of(Filter::sql("amount >")).try_started().await.unwrap_err();
    assert_mentions(&error, &["SQL92", &stage.topic]);
    assert!(stage.net.requests([Pull::CODE, Heartbeat::CODE]).is_empty());

    let consumer = stage.push_of(Filter::sql("amount > 100")).started().await;
    consumer.subscribe(&stage.topic, Filter::sql("AND")).await.unwrap_err();
    stage.await_committed(4).await;
    assert_eq!(stage.seen.await_sorted(2).await, ["101", "150"]);
}

async fn members_that_subscribe_differently_are_reported(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let is_mismatch = |event: &Event| matches!(event, Event::SubscriptionMismatch { .. });
    let _first = stage.push_of("eu || uk").started().await;
    stage.push_of("uk||eu").strict_subscriptions().started().await.shutdown().await.unwrap();
    let error = stage.push_of("us").strict_subscriptions().try_started().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SubscriptionMismatch);
    assert_mentions(&error, &["(eu || uk)", "(us)"]);
    assert_eq!(stage.events.count(is_mismatch), 0);

    let _second = stage.push_of("us").started().await;
    let names_both =
        |event: &Event| ["(eu || uk)", "(us)"].iter().all(|tags| event.to_string().contains(tags));
    eventually("both members report it", async || stage.events.count(names_both) >= 2).await;
}

async fn topics_come_and_go_while_running(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["one"]).await;
    let other = queue(&cluster.topic_on(&[BROKER_B], 1).await, BROKER_B, 0);
    let consumer = stage.push().started().await;
    consumer.subscribe(&other.topic, "*").await.unwrap();
    cluster.fill(&other, ["two"]).await;
    stage.seen.await_texts(2).await;

    consumer.unsubscribe(&stage.topic).await.unwrap();
    stage.fill(["three"]).await;
    stays("nothing is delivered", A_WHILE, async || stage.seen.count() == 2).await;
    consumer.unsubscribe(&other.topic).await.unwrap();
    for broker in [BROKER_A, BROKER_B] {
        eventually_eq("the members", NOTHING, async || cluster.members(&stage.group, broker).await).await;
    }
    consumer.subscribe(&stage.topic, "*").await.unwrap();
    assert_eq!(stage.seen.await_sorted(3).await, ["one", "two", "three"]);
}

async fn a_new_filter_applies_to_what_is_sent_next(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let consumer = stage.push_of("eu").started().await;
    let is_held = |pull: Pull| pull.topic == stage.topic && pull.suspend_millis > 0;
    eventually("a pull is held", async || {
        stage.net.requests([Pull::CODE]).iter().map(Exchange::command).any(is_held)
    })
    .await;
    consumer.subscribe(&stage.topic, "us").await.unwrap();
    send_tagged(&stage, &["us", "eu"]).await;
    stage.await_committed(2).await;
    assert_eq!(stage.seen.texts(), ["us"]);
}

async fn subscribing_again_during_a_slow_rebalance_stalls_nothing(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let consumer = stage.push().rebalance_interval(SHORT).started().await;
    let slow = stage.net.on([GetMembers::CODE]).hold_reply();
    slow.await_hits(1).await;
    let (unsubscribed, subscribed, ()) = tokio::join!(
        consumer.unsubscribe(&stage.topic),
        async {
            stage.fill(["between"]).await;
            sleep(SHORT).await;
            consumer.subscribe(&stage.topic, "*").await
        },
        async {
            sleep(SHORT * 4).await;
            slow.lift();
        }
    );
    unsubscribed.and(subscribed).unwrap();
    stage.fill(["after"]).await;
    stage.seen.await_distinct(2).await;
}
