use liftmq::Verdict;

use super::*;

behaviour!([mock, apache5]
    only_a_committed_message_is_seen,
    another_producer_with_a_checker_settles_what_was_left_open,
);

/// Time for the tests' brokers to check an open transaction several times.
const SEVERAL_CHECKS: Duration = Duration::from_secs(2);

async fn only_a_committed_message_is_seen(cluster: Cluster) {
    let topic = cluster.topic_of("TRANSACTION", 2).await;
    let producer = started(producer(&cluster).transaction_checker(|_| async { Ok(Verdict::NotYet) })).await;
    let kept = producer.begin(Message::new(&topic, "kept").tag("eu")).await.unwrap();
    let undone = producer.begin(Message::new(&topic, "undone")).await.unwrap();
    assert!(cluster.stored(&topic).await.is_empty());

    let id = kept.id().to_owned();
    undone.rollback().await.unwrap();
    kept.commit().await.unwrap();
    let stored = cluster.await_stored(&topic, 1).await;
    assert_eq!((stored[0].id(), &*stored[0].text(), stored[0].property("TAGS")), (&*id, "kept", Some("eu")));
    stays("no other shows", SEVERAL_CHECKS, async || cluster.visible(&topic).await.len() == 1).await;
}

async fn another_producer_with_a_checker_settles_what_was_left_open(cluster: Cluster) {
    let (topic, asked) = (cluster.topic_of("TRANSACTION", 2).await, Seen::default());
    let first = started(producer(&cluster).transaction_checker(|_| async { Ok(Verdict::NotYet) })).await;
    let long = "kept".repeat(2000);
    for body in [long.clone(), "undone".to_owned()] {
        drop(first.begin(Message::new(&topic, body).key("o-17")).await.unwrap());
    }
    first.shutdown().await.unwrap();

    let log = asked.clone();
    let checker = move |message: Received| {
        log.note(&message);
        std::future::ready(Ok(if message.body() == b"undone" { Verdict::Rollback } else { Verdict::Commit }))
    };
    let _second = started(producer(&cluster).topic(&topic).transaction_checker(checker)).await;
    assert_eq!(cluster.await_stored(&topic, 1).await[0].text(), long);
    asked.await_body("undone").await;
    assert!(asked.all().iter().all(|message| message.topic() == topic && message.keys().eq(["o-17"])));
    stays("no other shows", SEVERAL_CHECKS, async || {
        cluster.visible(&topic).await.iter().all(|record| record.text() == long)
    })
    .await;
}
