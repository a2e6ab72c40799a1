use std::sync::mpsc;
use std::time::Duration;

use liftmq::{Dedup, Message, PullConsumer, Received, Router, StartFrom, Verdict, blocking};
use liftmq_tests::consuming::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;

behaviour!(
    threads_without_a_runtime_send_and_dropping_drains,
    a_thread_without_a_runtime_reads_and_dropping_commits,
    blocking_handlers_overlap_and_may_use_a_blocking_producer,
    a_blocked_thread_keeps_its_key_past_its_grace,
);
behaviour!([mock, apache5] a_blocking_pop_consumer_calls_a_router, a_blocking_consumer_changes_its_lite_topics);

/// Runs `work` on a plain thread, which knows nothing of the test's runtime.
async fn without_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let thread = std::thread::spawn(work);
    eventually("the thread ends", async || thread.is_finished()).await;
    thread.join().unwrap()
}

async fn threads_without_a_runtime_send_and_dropping_drains(cluster: Cluster) {
    let topic = cluster.topic(2).await;
    let (name, builder) =
        (topic.clone(), cluster.producer().transaction_checker(|_| async { Ok(Verdict::NotYet) }));
    without_runtime(move || {
        let producer = blocking::Producer::start(builder).unwrap();
        std::thread::scope(|threads| {
            for message in numbered(&name, 0..4) {
                threads.spawn(|| producer.send(message).unwrap());
            }
        });
        producer.begin(Message::new(&name, "4")).unwrap().commit().unwrap();
        numbered(&name, 5..100).for_each(|message| producer.send_oneway(message).unwrap());
    })
    .await;
    let mut stored = numbers(&cluster.stored(&topic).await);
    stored.sort();
    assert_eq!(stored, Vec::from_iter(0..100));
}

async fn a_thread_without_a_runtime_reads_and_dropping_commits(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    cluster.fill(&queue(&topic, BROKER_B, 0), ["1", "2"]).await;
    let tuning = serde_json::from_str(r#"{ "commit_interval": "1h", "max_retries": 0 }"#).unwrap();
    let builder = PullConsumer::builder(&group).name_server(cluster.name_server()).request_timeout(PATIENCE);
    let builder = builder.subscribe(&topic, "*").start_from(StartFrom::First).tuning(&tuning);
    let start = without_runtime(|| {
        let consumer = blocking::PullConsumer::start(builder).unwrap();
        let first = consumer.receive().unwrap();
        assert_eq!(first.json::<u8>().unwrap(), 1);
        first.ack();
        drop(consumer.receive_timeout(PATIENCE).unwrap());
        assert!(consumer.receive_timeout(super::SEVERAL_CHECKS).is_none());
        consumer
    });
    let consumer = start.await;
    assert_eq!(cluster.await_stored(&format!("%DLQ%{group}"), 1).await[0].text(), "2");
    without_runtime(|| drop(consumer)).await;
    assert!(cluster.committed_total(&group, &topic).await >= 1);
    eventually("it has left", async || cluster.members(&group, BROKER_B).await.is_empty()).await;
}

async fn blocking_handlers_overlap_and_may_use_a_blocking_producer(cluster: Cluster) {
    let (stage, copies) = (Stage::with(&cluster, ["1", "2"]).await, cluster.topic(1).await);
    let (builder, producer, topic) = (stage.push(), cluster.producer(), copies.clone());
    let consumer = without_runtime(move || {
        let (producer, both) = (blocking::Producer::start(producer).unwrap(), std::sync::Barrier::new(2));
        let handler = blocking::json_handler(move |number: u8, _| {
            both.wait();
            producer.send(Message::new(&topic, (number * 2).to_string()))?;
            Ok(())
        });
        blocking::PushConsumer::start(
            builder.orderly_by(|message| Some(message.offset())).json_handler(handler),
        )
        .unwrap()
    })
    .await;
    stage.await_committed(2).await;
    assert_eq!(numbers(&cluster.await_stored(&copies, 2).await).iter().sum::<usize>(), 6);
    without_runtime(move || {
        assert!(consumer.get_ref().health().is_ready() && consumer.total_lag().unwrap().messages() == 0);
        consumer.shutdown().unwrap();
    })
    .await;
}

async fn a_blocked_thread_keeps_its_key_past_its_grace(cluster: Cluster) {
    let (stage, short) = (Stage::with(&cluster, ["A"]).await, Duration::from_millis(50));
    let ((release, released), seen) = (mpsc::channel::<()>(), stage.seen.clone());
    let released = parking_lot::Mutex::new(released);
    let handler = blocking::handler(move |message: Received| {
        seen.note(&message);
        let _ = released.lock().recv();
        Ok(())
    });
    let builder = stage.push().orderly_by_key().handler_timeout(short).grace(short).handler(handler);
    let consumer = without_runtime(|| blocking::PushConsumer::start(builder).unwrap()).await;
    eventually("it is cancelled", async || stage.seen.all().first().is_some_and(Received::is_cancelled))
        .await;
    stays("it is not retried beside itself", 10 * short, async || stage.seen.count() == 1).await;
    drop(release);
    stage.await_committed(1).await;
    without_runtime(|| drop(consumer)).await;
}

async fn a_blocking_consumer_changes_its_lite_topics(cluster: Cluster) {
    let stage = crate::grpc::lite::lite_stage(&cluster, &[]).await;
    let builder = grpc_push(&stage.group, cluster.name_server()).subscribe_lite(&stage.topic, ["a"]);
    let builder = builder.handler(stage.seen.accepting());
    let consumer = without_runtime(|| {
        let consumer = blocking::PushConsumer::start(builder).unwrap();
        consumer.unsubscribe_lite(["a"]).unwrap();
        consumer.subscribe_lite(["b"]).unwrap();
        consumer
    })
    .await;
    let messages = ["a", "b"].map(|name| Message::new(&stage.topic, name).lite_topic(name));
    send_all(&started(cluster.producer()).await, messages).await;
    assert_eq!(stage.seen.await_texts(1).await, ["b"]);
    without_runtime(|| drop(consumer)).await;
}

async fn a_blocking_pop_consumer_calls_a_router(cluster: Cluster) {
    let (stage, (sizes, seen)) = (Stage::with(&cluster, ["A", "B", "A", "C"]).await, mpsc::channel());
    let handler = blocking::batch_handler(move |batch: Vec<Received>| {
        sizes.send(batch.len()).unwrap();
        vec![Ok(()); batch.len()]
    });
    let builder = patient_pop(&stage.group, cluster.name_server());
    let router = Router::new().batch(&stage.topic, "*", 4, PATIENCE, handler);
    without_runtime(move || {
        assert_mentions(&blocking::PopConsumer::start(builder.clone()).unwrap_err(), &["needs a handler"]);
        let builder = builder.router(router).middleware(Dedup::by(|message| Some(text(message))));
        let _consumer = blocking::PopConsumer::start(builder).unwrap();
        assert_eq!(seen.recv().unwrap(), 3);
    })
    .await;
}
