//! Starting and stopping.

use std::future::pending;

use liftmq::{Filter, State};

use super::*;

behaviour!(
    bad_settings_and_calls_in_the_wrong_state_are_named,
    shutdown_waits_for_the_handler_and_repeats_nothing,
    shutdown_under_load_repeats_nothing,
    a_hung_handler_ends_at_the_deadline_uncommitted,
    shutdown_ends_at_its_deadline_when_the_broker_is_silent,
    a_dropped_start_leaves_the_group_and_can_be_repeated,
    dropping_the_last_handle_still_commits,
    a_consumer_ends_with_its_runtime,
);
behaviour!([mock, apache] within 600: two_hundred_consumers_of_each_fate_leak_no_task_or_socket);

async fn bad_settings_and_calls_in_the_wrong_state_are_named(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    for (builder, phrase) in [
        (patient_push(&stage.group, cluster.name_server()), "handler"),
        (stage.push().concurrency(0), "concurrency"),
        (stage.push().rate_limit(0), "rate_limit"),
        (stage.push().offset_file("offsets.json"), "broadcast"),
        (stage.push().subscribe(&stage.topic, "eu"), "twice"),
        (stage.push().subscribe("no spaces", "*"), "no spaces"),
        (stage.push_of("||"), "no tag"),
        (stage.push_of(Filter::sql(" ")), "empty"),
    ] {
        assert_mentions(&builder.build().unwrap_err(), &[phrase]);
    }
    let consumer = stage.push().build().unwrap();
    let assert_refuses = async |state: &str| {
        for result in [consumer.pause(), consumer.commit().await, consumer.subscribe("t", "*").await] {
            assert_mentions(&result.unwrap_err(), &[state]);
        }
    };
    assert_refuses("`created`").await;
    consumer.start().await.unwrap();
    assert_mentions(&consumer.start().await.unwrap_err(), &["`running`"]);
    consumer.shutdown().await.unwrap();
    consumer.shutdown().await.unwrap();
    assert_refuses("`shut down`").await;
    assert_eq!(consumer.start().await.unwrap_err().kind(), ErrorKind::WrongState);
}

async fn shutdown_waits_for_the_handler_and_repeats_nothing(cluster: Cluster) {
    let (stage, gate) = (Stage::with(&cluster, ["A", "B"]).await, Gate::default());
    let builder = stage.push().concurrency(1).commit_interval(NEVER);
    let consumer = builder.handler(stage.seen.then(gate.before(|_| true))).started().await;
    stage.seen.await_body("A").await;
    tokio::time::timeout(A_WHILE, consumer.shutdown()).await.expect_err("it waits for the handler");
    assert!(stage.seen.all()[0].is_cancelled());
    gate.open();
    consumer.shutdown().await.unwrap();
    assert_eq!((stage.committed().await, cluster.members(&stage.group, BROKER_A).await.len()), (1, 0));

    let _again = stage.push().started().await;
    stage.await_committed(2).await;
    assert_eq!(stage.seen.texts(), ["A", "B"]);
}

async fn shutdown_under_load_repeats_nothing(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 1).await;
    stage.flood(BROKER_A, 0, 0..1500).await;
    stage.flood(BROKER_B, 0, 1500..3000).await;
    while stage.seen.count() < 3000 {
        let handler = stage.seen.then(async |message: Received| {
            sleep(Duration::from_millis(message.offset() % 5)).await;
            Ok(())
        });
        let enough = 3000.min(stage.seen.count() + 300);
        let consumer = stage.push().handler(handler).started().await;
        stage.seen.await_texts(enough).await;
        consumer.shutdown().await.unwrap();
        assert_eq!(stage.committed().await, stage.seen.count() as i64);
    }
    assert_eq!(stage.seen.await_sorted(3000).await, texts(0..3000));
}

async fn a_hung_handler_ends_at_the_deadline_uncommitted(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["done", "hung"]).await;
    let handler = stage.seen.then(Gate::default().before(|message| message.body() == b"hung"));
    let builder = stage.push().orderly().grace(NEVER).shutdown_timeout(Duration::from_secs(3));
    let consumer = builder.handler(handler).started().await;
    stage.seen.await_body("hung").await;
    stage.await_committed(1).await;
    assert_eq!(within("shutdown", consumer.shutdown()).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(stage.committed().await, 1);

    let _again = stage.push().started().await;
    assert_eq!(stage.seen.await_texts(3).await, ["done", "hung", "hung"]);
}

async fn shutdown_ends_at_its_deadline_when_the_broker_is_silent(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let builder = stage.push().orderly().commit_interval(NEVER).request_timeout(NEVER);
    let consumer = builder.shutdown_timeout(SHORT).started().await;
    stage.seen.await_body("A").await;
    stage.net.on([]).swallow();
    assert_mentions(&within("shutdown", consumer.shutdown()).await.unwrap_err(), &["committed"]);
    await_no_connection(&stage.net).await;
}

async fn a_dropped_start_leaves_the_group_and_can_be_repeated(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    // It keeps the connection open, so that only unregistering ends the membership.
    let _producer = started(stage.net.producer().topic(&stage.topic)).await;
    let consumer = stage.push().build().unwrap();
    let stall = stage.net.on([GetMembers::CODE]).hold_reply();
    tokio::select! {
        result = consumer.start() => panic!("start ended: {result:?}"),
        () = stall.await_hits(1) => {}
    }
    assert_eq!(consumer.state(), State::Created);
    eventually_eq("the members", NOTHING, async || cluster.members(&stage.group, BROKER_A).await).await;
    stall.lift();
    consumer.start().await.unwrap();
    assert_eq!(stage.seen.await_texts(1).await, ["A"]);
}

async fn dropping_the_last_handle_still_commits(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let consumer = stage.push().commit_interval(NEVER).started().await;
    stage.seen.await_body("A").await;
    drop(consumer);
    stage.await_committed(1).await;
    await_no_connection(&stage.net).await;
}

async fn a_consumer_ends_with_its_runtime(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let builder = stage.pull();
    let (mut orphan, message) = on_own_runtime(async move || {
        let mut consumer = builder.started().await;
        let message = next(&mut consumer).await;
        (consumer, message)
    })
    .await;
    assert!(orphan.state() == State::ShutDown && message.is_cancelled());
    message.ack();
    assert!(within("the stream", orphan.receive()).await.is_none());
    assert_eq!(orphan.commit().await.unwrap_err().kind(), ErrorKind::WrongState);
    assert_mentions(&within("shutdown", orphan.shutdown()).await.unwrap_err(), &["runtime"]);
    assert_eq!(text(&*next(&mut stage.pull().started().await).await), "A");
}

async fn two_hundred_consumers_of_each_fate_leak_no_task_or_socket(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    on_own_runtime(async move || {
        let witness = Arc::new(());
        let held = witness.clone();
        let builder = stage.push().on_event(drop).handler(move |_| {
            let _ = &held;
            pending()
        });
        for _ in 0..200 {
            builder.clone().started().await.shutdown().await.unwrap();
        }
        eventually_eq("tasks", 0, async || alive_tasks()).await;
        let refusal = stage.net.on([Heartbeat::CODE]).answer(code::NO_PERMISSION);
        for _ in 0..200 {
            builder.clone().try_started().await.unwrap_err();
        }
        refusal.lift();
        for _ in 0..200 {
            drop(builder.clone().started().await);
        }
        drop(builder);
        eventually_eq("tasks", 0, async || alive_tasks()).await;
        await_no_connection(&stage.net).await;
        assert_eq!(Arc::strong_count(&witness), 1, "a handler is still held");
    })
    .await;
}
