use liftmq::{Message, PullConsumer, StartFrom, Verdict, blocking};
use liftmq_tests::producing::*;
use liftmq_tests::*;

behaviour!(
    threads_without_a_runtime_send_and_dropping_drains,
    a_thread_without_a_runtime_reads_and_dropping_commits
);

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
