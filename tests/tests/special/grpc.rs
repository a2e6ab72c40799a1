//! gRPC and lite topics, on Apache's servers as they come and as they fail.

use std::time::Duration;

use liftmq::{DefaultProducer, ErrorKind, Message, Outcome, PushConsumer};
use liftmq_tests::consuming::*;
use liftmq_tests::history::{Program, Trial};
use liftmq_tests::producing::*;
use liftmq_tests::*;

behaviour!([apache5] within 600:
    faults_of_proxies_brokers_and_consumers_break_no_promise,
    defaults_work_with_a_stock_proxy_and_wait_out_a_dead_broker,
);

async fn faults_of_proxies_brokers_and_consumers_break_no_promise(setup: Setup) {
    let trial = Trial::short(Program::Liftmq(env!("CARGO_BIN_EXE_reliability").into()), 1);
    let history = trial.over_grpc(1, Duration::from_secs(8)).run(setup).await;
    history.assert_sound();
    println!("{}", history.figures());
}

async fn defaults_work_with_a_stock_proxy_and_wait_out_a_dead_broker(setup: Setup) {
    let stock = ["grpcClientConsumerMinLongPollingTimeoutMillis=5000", "minInvisibleTimeMillsForRecv=10000"];
    let setup =
        setup.proxies(1).apache_proxy(stock).apache_broker(["enableLmq=false", "flushDiskType=SYNC_FLUSH"]);
    let (mut cluster, seen) = (setup.start().await, Seen::default());
    let (topic, address) = (cluster.topic_of("NORMAL", 4).await, cluster.grpc_address());

    let consumer = PushConsumer::builder(cluster.group()).name_server(&address).subscribe(&topic, "*");
    let consumer = eventually_some("a cold proxy answers in time", async || {
        consumer.clone().handler(seen.accepting()).try_started().await.ok()
    })
    .await;
    let producer = started(DefaultProducer::builder("checkout").name_server(&address)).await;
    producer.send(Message::new(&topic, "before").timeout(PATIENCE)).await.unwrap();
    seen.await_body("before").await;

    let brief =
        grpc_pop(&cluster.group(), &address).subscribe(&topic, "*").invisible_time(Duration::from_secs(9));
    assert_mentions(&brief.try_started().await.unwrap_err(), &["min is 10000"]);

    let lite = cluster.topic_of("LITE", 1).await;
    let error =
        started(cluster.producer()).await.send(Message::new(&lite, "x").lite_topic("a")).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Unsupported, Outcome::NotStored), "{error}");
    let reader =
        grpc_pop(&cluster.lite_group(&lite, &[]).await, cluster.name_server()).subscribe_lite(&lite, ["a"]);
    assert_mentions(&reader.try_started().await.unwrap_err(), &["enableLmq=true"]);

    cluster.kill(BROKER_A).await;
    eventually("the consumer is unwell", async || !consumer.health().is_ok()).await;
    let waiting = producer.send_async(Message::new(&topic, "during").timeout(4 * PATIENCE)).await.unwrap();
    cluster.restart(BROKER_A).await;
    waiting.await.unwrap();
    seen.await_body("during").await;
    eventually("the consumer is well", async || consumer.health().is_ok()).await;
}
