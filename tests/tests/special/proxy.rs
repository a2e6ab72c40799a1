//! The remoting port of the 5.x proxy, which checks a message's kind against its topic's type.

use std::time::Duration;

use liftmq::{ErrorKind, Message, Outcome, Verdict};
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

behaviour!([apache5] within 400: through_the_proxy);

struct Proxied {
    cluster: OwnCluster,
    address: String,
}

async fn through_the_proxy(setup: Setup) {
    let mut cluster = setup.brokers(2).apache_broker(["transactionCheckMax=1000"]).start().await;
    let proxied = Proxied { address: cluster.add_proxy(&[]).await, cluster };
    for batching in [false, true] {
        for topic_type in ["NORMAL", "FIFO"] {
            proxied.ordered_sends_keep_their_key_and_order(topic_type, batching).await;
        }
        proxied.plain_sends_suit_only_a_normal_topic(batching).await;
    }
    proxied.consumers_share_retry_and_commit().await;
    proxied.timers_and_transactions_work_on_topics_of_their_type().await;
}

impl Proxied {
    fn producer(&self) -> liftmq::ProducerBuilder {
        patient(&self.cluster.group(), &self.address)
    }

    async fn ordered_sends_keep_their_key_and_order(&self, topic_type: &str, batching: bool) {
        let topic = self.cluster.topic_of(topic_type, 2).await;
        let producer = started(self.producer().batching(batching)).await;
        let keyed = (0..60).map(|number| Message::new(&topic, number.to_string()).order_key(number % 6));
        let receipts = send_all(&producer, keyed).await;
        producer.send(Message::new(&topic, "60").order_key(0)).await.unwrap();
        assert_eq!(producer.stats().requests() < 60, batching, "{topic_type}: {:?}", producer.stats());

        let inbox = Inbox::start(reader(&self.cluster.group(), &self.address, &topic).orderly()).await;
        let received = inbox.await_received(61).await;
        for key in 0..6 {
            let of_key = received.iter().filter(|message| message.order_key() == Some(&key.to_string()));
            let expected = (key..=60).step_by(6).map(|number| number.to_string());
            assert_eq!(Vec::from_iter(of_key.map(text)), Vec::from_iter(expected), "{topic_type}");
        }
        for (number, receipt) in receipts.iter().enumerate() {
            let message = received.iter().find(|message| text(message) == number.to_string()).unwrap();
            assert_eq!(
                (receipt.id(), receipt.queue(), receipt.offset()),
                (message.id(), message.queue(), message.offset())
            );
        }
        inbox.consumer.shutdown().await.unwrap();
    }

    async fn plain_sends_suit_only_a_normal_topic(&self, batching: bool) {
        let (normal, fifo) =
            (self.cluster.topic_of("NORMAL", 2).await, self.cluster.topic_of("FIFO", 2).await);
        let producer = started(self.producer().batching(batching)).await;
        let mixed = numbered(&normal, 0..60).enumerate();
        send_all(
            &producer,
            mixed.map(|(index, message)| if index % 3 == 0 { message.order_key(7) } else { message }),
        )
        .await;
        assert_eq!(self.cluster.stored(&normal).await.len(), 60);

        producer.send(Message::new(&fifo, "keyed").order_key(1)).await.unwrap();
        for delivery in accept_all(&producer, numbered(&fifo, 0..10)).await {
            let error = delivery.await.unwrap_err();
            assert_eq!((error.kind(), error.outcome()), (ErrorKind::InvalidMessage, Outcome::NotStored));
            assert!(error.to_string().contains("FIFO"), "{error}");
        }
        assert_eq!(self.cluster.stored_texts(&fifo).await, ["keyed"]);
    }

    async fn consumers_share_retry_and_commit(&self) {
        let (topic, group) = (self.cluster.topic_of("NORMAL", 2).await, self.cluster.group());
        let inbox = Inbox::start(reader(&group, &self.address, &topic)).await;
        let java = self.cluster.java_with(&self.address, &[]);
        let theirs = java.consumer(&self.cluster.group(), &topic, json!({})).await;
        java.producer(json!({})).await.send(&topic, &[Outgoing::new("from Java")]).await;
        started(self.producer()).await.send(Message::new(&topic, "retried").tag("flaky")).await.unwrap();

        assert_eq!(inbox.await_sorted(3).await, ["from Java", "retried", "retried"]);
        assert!(theirs.await_received(2).await.iter().any(|message| message.text() == "retried"));

        let second = Inbox::start(reader(&group, &self.address, &topic)).await;
        let producer = started(self.producer().selector(liftmq::selector::RoundRobin::default())).await;
        eventually("the second member gets a share", async || {
            producer.send(Message::new(&topic, "shared")).await.unwrap();
            !second.received().is_empty()
        })
        .await;
        let total = self.cluster.stored(&topic).await.len() as i64;
        eventually_eq("the commits", total, async || self.cluster.committed_total(&group, &topic).await)
            .await;
    }

    async fn timers_and_transactions_work_on_topics_of_their_type(&self) {
        let (delayed, transactional) =
            (self.cluster.topic_of("DELAY", 2).await, self.cluster.topic_of("TRANSACTION", 2).await);
        // The proxy confirms a first-hand commit or rollback and drops it, so all rests on the checker.
        let checker = |message: liftmq::Received| async move {
            Ok(if text(&message) == "undone" { Verdict::Rollback } else { Verdict::Commit })
        };
        let producer = started(self.producer().transaction_checker(checker).topic(&transactional)).await;
        producer.send(Message::new(&delayed, "level").delay_level(1)).await.unwrap();
        producer.send(Message::new(&delayed, "timer").deliver_after(Duration::from_secs(1))).await.unwrap();
        self.cluster.await_stored(&delayed, 2).await;

        producer.begin(Message::new(&transactional, "undone")).await.unwrap().rollback().await.unwrap();
        producer.begin(Message::new(&transactional, "committed")).await.unwrap().commit().await.unwrap();
        assert_eq!(self.cluster.await_stored(&transactional, 1).await[0].text(), "committed");
        drop(producer.begin(Message::new(&transactional, "checked")).await.unwrap());
        eventually("the checker is asked", async || {
            self.cluster.stored_texts(&transactional).await.contains(&"checked".into())
        })
        .await;
        assert!(!self.cluster.stored_texts(&transactional).await.contains(&"undone".into()));
    }
}
