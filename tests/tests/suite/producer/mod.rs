//! `DefaultProducer`, and the client instance under it.

mod back_pressure;
mod bad_input;
mod batches;
mod chaos;
mod deadlines;
mod end_to_end;
mod failover;
mod instance;
mod lifecycle;
mod modes;
mod name_servers;
mod order;
mod outcomes;
mod selectors;
mod topics;

use std::time::Duration;

use liftmq::{DefaultProducer, ErrorKind, Outcome, ProducerBuilder, Receipt, SendError};
use liftmq_tests::producing::*;
use liftmq_tests::*;

/// A deadline that is meant to pass.
const SHORT: Duration = Duration::from_millis(600);
/// How long to watch for something that must not happen.
const A_WHILE: Duration = Duration::from_millis(500);

/// A new topic, and a warmed-up producer behind an interposer whose log is empty.
struct Scene {
    cluster: Cluster,
    net: Interposer,
    topic: String,
    producer: DefaultProducer,
}

impl Scene {
    async fn new(
        cluster: Cluster,
        brokers: &[&str],
        queues: i32,
        amend: impl FnOnce(ProducerBuilder) -> ProducerBuilder,
    ) -> Self {
        let (topic, net) = (cluster.topic_on(brokers, queues).await, cluster.interpose().await);
        let producer = started(amend(net.producer().topic(&topic))).await;
        warm_up(&producer, &topic).await;
        net.clear_log();
        Self { cluster, net, topic, producer }
    }

    async fn one_queue(cluster: Cluster) -> Self {
        Self::new(cluster, &[BROKER_A], 1, |builder| builder).await
    }

    async fn two_brokers(cluster: Cluster) -> Self {
        Self::new(cluster, &[BROKER_A, BROKER_B], 2, |builder| builder).await
    }

    fn message(&self, body: &str) -> liftmq::Message {
        liftmq::Message::new(&self.topic, body.to_owned())
    }

    fn queue(&self, broker: &str, id: u32) -> liftmq::Queue {
        liftmq::Queue::new(&self.topic, broker, id)
    }

    async fn stored(&self) -> Vec<Stored> {
        stored_after_warm_up(&self.cluster, &self.topic).await
    }

    async fn stored_texts(&self) -> Vec<String> {
        self.stored().await.iter().map(Stored::text).collect()
    }

    /// Returns once a callback is running, which goes on until the result is dropped.
    async fn block_callbacks(&self) -> std::sync::mpsc::Sender<()> {
        let (entered, inside) = tokio::sync::oneshot::channel();
        let (release, released) = std::sync::mpsc::channel();
        let block = move |_| {
            entered.send(()).unwrap();
            tokio::task::block_in_place(|| released.recv().unwrap_err());
        };
        self.producer.send_with_callback(self.message("blocks"), block).await.unwrap();
        inside.await.unwrap();
        release
    }

    /// How often the message with this id has been in a request.
    fn attempts(&self, id: &str) -> usize {
        self.net.requests(SENDS).iter().flat_map(Exchange::message_ids).filter(|sent| sent == id).count()
    }
}

#[track_caller]
fn assert_failed(result: Result<Receipt, SendError>, kind: ErrorKind, outcome: Outcome) -> SendError {
    let error = result.expect_err("the send fails");
    assert_eq!((error.kind(), error.outcome()), (kind, outcome), "{error}");
    error
}

/// Every receipt names the place of a record with its id.
#[track_caller]
fn assert_receipts_match(receipts: &[Receipt], records: &[Stored]) {
    for receipt in receipts {
        let is_there = |record: &&Stored| {
            (record.queue.broker_name.clone(), record.queue_id()) == place(receipt.queue())
                && record.queue_offset() as u64 == receipt.offset()
        };
        let record = records.iter().find(is_there).unwrap_or_else(|| panic!("nothing is at {receipt:?}"));
        assert_eq!(record.id(), receipt.id());
        assert_eq!(Some(record.offset_id().to_string().as_str()), receipt.offset_id());
    }
}
