//! A producer while servers are killed, frozen and restarted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use liftmq::{DefaultProducer, ErrorKind, Message, Outcome, Receipt};
use liftmq_tests::producing::*;
use liftmq_tests::*;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

behaviour!([mock, apache] within 400:
    unkeyed_sends_go_on_while_a_broker_is_frozen_and_then_killed,
    sends_outlive_their_name_servers,
    two_clusters_with_one_topic_stay_apart,
    the_first_of_three_brokers_never_answers,
);

behaviour!([apache] within 400: a_strict_broker_gets_what_it_can_take, a_master_with_no_replica_does_not_confirm);

/// Senders that stop at the first failure.
struct Traffic {
    senders: JoinSet<()>,
    receipts: Arc<Mutex<Vec<Receipt>>>,
    stop: CancellationToken,
}

impl Traffic {
    fn start(producer: &DefaultProducer, topic: &str) -> Self {
        let mut traffic =
            Self { senders: JoinSet::new(), receipts: Arc::default(), stop: CancellationToken::new() };
        for _ in 0..8 {
            let (producer, message) = (producer.clone(), Message::new(topic, "x"));
            let (receipts, stop) = (traffic.receipts.clone(), traffic.stop.clone());
            traffic.senders.spawn(async move {
                let mut pace = tokio::time::interval(Duration::from_millis(20));
                while stop.run_until_cancelled(pace.tick()).await.is_some() {
                    let receipt = producer.send(message.clone()).await.unwrap();
                    receipts.lock().push(receipt);
                }
            });
        }
        traffic
    }

    /// Waits until `broker` has stored `count` more.
    async fn await_more(&mut self, broker: &str, count: usize) {
        let seen = self.receipts.lock().len();
        eventually(&format!("{broker} stores {count} more"), async || {
            self.senders.try_join_next().transpose().expect("no send fails");
            self.receipts.lock()[seen..].iter().filter(|receipt| receipt.queue().broker() == broker).count()
                >= count
        })
        .await;
    }

    async fn finish(self) -> Vec<Receipt> {
        self.stop.cancel();
        self.senders.join_all().await;
        std::mem::take(&mut self.receipts.lock())
    }
}

/// A producer with default settings, the 3 s deadline among them, on brokers that have sent before.
async fn default_producer(cluster: &Cluster, topic: &str) -> DefaultProducer {
    warm_up(&started(cluster.producer()).await, topic).await;
    started(DefaultProducer::builder(cluster.group()).name_server(cluster.name_server())).await
}

async fn unkeyed_sends_go_on_while_a_broker_is_frozen_and_then_killed(setup: Setup) {
    let mut cluster = setup.brokers(2).start().await;
    let topic = cluster.topic(4).await;
    let producer = default_producer(&cluster, &topic).await;
    let mut traffic = Traffic::start(&producer, &topic);
    traffic.await_more(BROKER_A, 100).await;

    cluster.freeze(BROKER_A).await;
    traffic.await_more(BROKER_B, 2000).await;
    assert_eq!(producer.health().unreachable_brokers(), [BROKER_A]);
    cluster.thaw(BROKER_A).await;
    traffic.await_more(BROKER_A, 100).await;

    cluster.kill(BROKER_A).await;
    traffic.await_more(BROKER_B, 1000).await;
    cluster.restart(BROKER_A).await;
    traffic.await_more(BROKER_A, 100).await;

    let receipts = traffic.finish().await;
    let stored = cluster.stored(&topic).await;
    let ids: HashSet<_> = stored.iter().map(Stored::id).collect();
    assert_eq!(receipts.iter().find(|receipt| !ids.contains(receipt.id())).map(Receipt::id), None);
}

async fn sends_outlive_their_name_servers(setup: Setup) {
    let mut cluster = setup.name_servers(2).start().await;
    let (topic, later_topic) = (cluster.topic(2).await, cluster.topic(1).await);
    let events = Events::default();
    let watchful = cluster.producer().route_refresh_interval(Duration::from_millis(200));
    let producer = started(watchful.on_event(events.listener())).await;
    let mut traffic = Traffic::start(&producer, &topic);
    traffic.await_more(BROKER_A, 50).await;

    cluster.kill("namesrv-0").await;
    cluster.restart("namesrv-0").await;
    producer.send(Message::new(&later_topic, "x")).await.expect("the other name server knows the topic");
    assert_eq!(producer.queues(&later_topic).await.unwrap().len(), 1);

    cluster.kill("namesrv-0").await;
    cluster.kill("namesrv-1").await;
    let has_none = |event: &liftmq::Event| event.to_string().contains("no name server answered");
    events.await_one("their absence is reported", has_none).await;
    traffic.await_more(BROKER_A, 200).await;
    traffic.finish().await;
}

async fn two_clusters_with_one_topic_stay_apart(setup: Setup) {
    let clusters = tokio::join!(setup.another().start(), setup.start());
    let clusters = [(clusters.0, "first"), (clusters.1, "second")];
    let mut producers = Vec::new();
    for (cluster, name) in &clusters {
        cluster.put_topic("orders", &[BROKER_A], 1).await;
        producers.push((started(patient("checkout", cluster.name_server())).await, *name));
    }
    for (producer, name) in producers.iter().cycle().take(4) {
        producer.send(Message::new("orders", *name)).await.unwrap();
    }
    let mut inboxes = Vec::new();
    for (cluster, name) in &clusters {
        assert_eq!(cluster.stored_texts("orders").await, [*name; 2]);
        inboxes.push(Inbox::start(Inbox::builder(cluster, "billing", "orders")).await);
    }
    for (inbox, (_, name)) in inboxes.iter().zip(&clusters) {
        assert_eq!(inbox.await_texts(2).await, [*name; 2]);
    }
}

async fn the_first_of_three_brokers_never_answers(setup: Setup) {
    struct FirstIfPossible;
    impl liftmq::QueueSelector for FirstIfPossible {
        fn select(&self, _: &[liftmq::Queue], _: &Message) -> Option<usize> {
            Some(0)
        }

        fn may_fail_over(&self) -> bool {
            true
        }
    }
    let cluster = setup.brokers(3).start().await;
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let producer = started(net.producer().selector(FirstIfPossible)).await;
    warm_up(&producer, &topic).await;
    net.clear_log();
    net.broker(BROKER_A).on(SENDS).swallow();

    let moved = producer.send(Message::new(&topic, "moves").timeout(Duration::from_secs(6))).await.unwrap();
    assert_eq!(net.requests(SENDS)[0].server, BROKER_A);
    let pinned = Message::new(&topic, "stays").order_key(0).timeout(Duration::from_secs(3));
    let error = producer.send(pinned).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Timeout, Outcome::Unknown));

    net.clear_log();
    stays("no attempt follows the deadline", Duration::from_secs(1), async || net.requests(SENDS).is_empty())
        .await;
    let stored = stored_after_warm_up(&cluster, &topic).await;
    assert_eq!(stored.iter().map(Stored::id).collect::<Vec<_>>(), [moved.id()]);
}

async fn a_strict_broker_gets_what_it_can_take(setup: Setup) {
    let long_name = format!("brokerClusterName={}", "c".repeat(100));
    let cluster = setup
        .apache_broker(["maxMessageSize=65536", "autoCreateTopicEnable=false", &long_name])
        .start()
        .await;
    let (topic, producer) = (cluster.topic(1).await, started(cluster.producer()).await);
    let missing = producer.send(Message::new("missing", "x")).await.unwrap_err();
    assert_eq!((missing.kind(), missing.outcome()), (ErrorKind::NoRoute, Outcome::NotStored));

    // A default batch is eight times what this broker takes.
    let mut messages = vec![Message::new(&topic, noise(1000)); 2000];
    messages.extend(vec![Message::new(&topic, "x").property("pad", "p".repeat(30_700)); 4]);
    messages.insert(1000, Message::new(&topic, noise(200_000)));
    let mut results = producer.send_batch(messages).await;
    let oversized = results.remove(1000).unwrap_err();
    assert_eq!((oversized.kind(), oversized.outcome()), (ErrorKind::InvalidMessage, Outcome::NotStored));
    results.into_iter().for_each(|result| drop(result.unwrap()));
    assert_eq!(cluster.stored(&topic).await.len(), 2004);
}

async fn a_master_with_no_replica_does_not_confirm(setup: Setup) {
    let settings = ["brokerRole=SYNC_MASTER", "totalReplicas=2", "inSyncReplicas=2"];
    let cluster = setup.apache_broker(settings).start().await;
    let (topic, producer) = (cluster.topic(1).await, started(cluster.producer()).await);
    for result in producer.send_batch(numbered(&topic, 0..3)).await {
        let error = result.unwrap_err();
        assert_eq!(error.outcome(), Outcome::Unconfirmed, "{error}");
    }
    assert_eq!(cluster.await_stored(&topic, 3).await.len(), 3);
}
