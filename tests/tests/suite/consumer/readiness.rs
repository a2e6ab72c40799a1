//! Typed problems, readiness and lag.

use std::collections::BTreeMap;

use liftmq::{Problem, RetryPolicy};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};

use super::*;

on_every_kind!(
    a_misspelt_topic_is_a_problem_until_it_exists,
    hung_calls_are_a_problem_until_they_return,
    failing_calls_are_a_problem_until_one_succeeds,
);
on_push_and_pop!(the_lag_counts_what_is_unfinished_and_ages, an_operator_sees_rates_and_handler_times,);
behaviour!(pulls_tell_the_lag_and_a_consumer_that_has_stopped_pulling_asks, the_lag_is_exported_as_metrics,);

async fn await_problem(consumer: &Handling, is_wanted: impl Fn(&Problem) -> bool) -> Problem {
    let found = async || consumer.health().problems().into_iter().find(&is_wanted);
    let problem = eventually_some("the problem is listed", found).await;
    assert!(!consumer.health().is_ready());
    problem
}

async fn await_ready(consumer: &Handling) {
    let problems = async || Vec::from_iter(consumer.health().problems().iter().map(Problem::to_string));
    eventually_eq("the problems", NOTHING, problems).await;
    assert!(consumer.health().is_ready());
}

async fn a_misspelt_topic_is_a_problem_until_it_exists(cluster: Cluster, kind: Kind) {
    let (stage, misspelt) = (Stage::with(&cluster, NOTHING).await, cluster.unique("topic"));
    let consumer = start!(stage, kind, |builder| {
        builder
            .subscribe(&stage.topic, "*")
            .subscribe(&misspelt, "*")
            .route_refresh_interval(SHORT)
            .handler(stage.seen.accepting())
    });
    let health = consumer.health();
    assert!(health.is_ok() && !health.is_ready());
    assert!(matches!(&health.problems()[..], [Problem::MissingTopic { topic, .. }] if *topic == misspelt));
    cluster.put_topic(&misspelt, &[BROKER_A], 1).await;
    await_ready(&consumer).await;
    consumer.shutdown().await.unwrap();
    await_problem(&consumer, |problem| matches!(problem, Problem::NotRunning { .. })).await;
}

async fn hung_calls_are_a_problem_until_they_return(cluster: Cluster, kind: Kind) {
    let (stage, gate) = (Stage::with(&cluster, ["A", "B"]).await, Gate::default());
    let consumer = start!(stage, kind, |builder| {
        builder
            .subscribe(&stage.topic, "*")
            .handler_timeout(SHORT)
            .grace(NEVER)
            .handler(gate.before(|_| true))
    });
    await_problem(&consumer, |problem| matches!(problem, Problem::HungCalls { calls: 2, .. })).await;
    gate.open();
    await_ready(&consumer).await;
}

async fn failing_calls_are_a_problem_until_one_succeeds(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, ["A"; 4]).await;
    let handler = stage.seen.failing("A", u32::MAX);
    let consumer =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").max_retries(0).handler(handler));
    stage.dead_letters(4).await;
    await_ready(&consumer).await;
    stage.fill(["A"]).await;
    let problem = await_problem(&consumer, |problem| matches!(problem, Problem::FailingCalls { .. })).await;
    assert_mentions(&problem, &["the last 5 deliveries failed", "out of stock"]);
    assert!(consumer.health().is_ok());
    stage.fill(["B"]).await;
    await_ready(&consumer).await;
}

async fn the_lag_counts_what_is_unfinished_and_ages(cluster: Cluster, kind: Kind) {
    let (stage, gate) = (Stage::with(&cluster, texts(0..10)).await, Gate::default());
    let handler = stage.seen.then(gate.before(|message| message.offset() == 3));
    let consumer = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .concurrency(1)
        .orderly()
        .handler(handler));
    eventually_eq("the lag", 7, async || consumer.total_lag().await.messages()).await;
    stage.fill(["more"]).await;
    eventually_eq("the lag", 8, async || consumer.total_lag().await.messages()).await;
    eventually("it ages", async || consumer.total_lag().await.oldest_age() > Some(A_WHILE)).await;
    assert!(consumer.total_lag().await.oldest_age() <= stage.seen.all()[3].stored_at().elapsed().ok());
    gate.open();
    eventually_eq("the lag", liftmq::Lag::default(), async || consumer.total_lag().await).await;
}

async fn pulls_tell_the_lag_and_a_consumer_that_has_stopped_pulling_asks(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..5)).await;
    let mut consumer = stage.pull().started().await;
    let _held = next(&mut consumer).await;
    eventually("the lag needs no request", async || {
        let asked = || stage.net.requests([GetMaxOffset::CODE]).len();
        let before = asked();
        consumer.total_lag().await.unwrap().messages() == 5 && asked() == before
    })
    .await;

    stage.flood(BROKER_A, 0, 0..2000).await;
    eventually_eq("the lag", 2005, async || consumer.total_lag().await.unwrap().messages()).await;
    eventually("it has fetched enough", async || consumer.stats().fetched_messages() >= 512).await;
    stage.fill(["unheard of"]).await;
    eventually_eq("the lag", 2006, async || consumer.total_lag().await.unwrap().messages()).await;
    assert_eq!(consumer.lag(&stage.first_queue()).await.unwrap(), 2006);
}

async fn the_lag_is_exported_as_metrics(cluster: Cluster) {
    let recorder = DebuggingRecorder::new();
    // Instruments belong to the recorder of the thread that starts the service.
    let _local = metrics::set_default_local_recorder(&recorder);
    let stage = Stage::with(&cluster, texts(0..5)).await;
    let _consumer = stage.pull().started().await;
    let mut gauges = BTreeMap::<String, f64>::new();
    eventually("both are exported", async || {
        // A snapshot resets what it reads.
        for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
            if let DebugValue::Gauge(level) = value {
                *gauges.entry(key.key().name().to_owned()).or_default() += level.0;
            }
        }
        gauges["liftmq_lag_messages"] == 5.0 && gauges["liftmq_lag_seconds"] > 1.0
    })
    .await;
}

async fn an_operator_sees_rates_and_handler_times(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, ["A", "B", "C"]).await;
    let failing = stage.seen.failing("A", 2);
    let handler = move |message| {
        let result = failing(message);
        async move {
            sleep(Duration::from_millis(20)).await;
            result.await
        }
    };
    let consumer = start!(stage, kind, |builder| {
        builder.subscribe(&stage.topic, "*").retry_policy(RetryPolicy::fixed(Duration::ZERO)).handler(handler)
    });
    stage.seen.await_texts(5).await;
    eventually_eq("the lag", 0, async || consumer.total_lag().await.messages()).await;
    let request = GetRunningInfo { group: stage.group.clone(), ..Default::default() };
    let reply = stage.net.broker(BROKER_A).ask(request.to_request()).await;
    let Json(info) = Json::<RunningInfo>::read(&reply).unwrap();
    let figure = |name: &str| info.status_table[&stage.topic][name].as_f64().unwrap();
    assert_eq!(figure("consumeFailedMsgs"), 2.0);
    assert!(figure("consumeRT") >= 20.0 && figure("pullRT") > 0.0, "{:?}", info.status_table);
    let of_handled = |name| (figure(name) / figure("consumeOKTPS") * 3.0).round();
    assert_eq!((of_handled("pullTPS"), of_handled("consumeFailedTPS")), (3.0, 2.0));
}
