//! Shorthand for tests that run our producer.

use std::sync::Arc;

use liftmq::{DefaultProducer, Delivery, Event, Message, ProducerBuilder, Queue, Receipt};
use parking_lot::Mutex;

use crate::{Cluster, Interposer, PATIENCE, Stored, eventually};

/// A producer whose time limits leave room for a starved machine. Tests of a limit set their own.
pub fn patient(group: &str, name_server: &str) -> ProducerBuilder {
    DefaultProducer::builder(group)
        .name_server(name_server)
        .timeout(PATIENCE)
        .request_timeout(PATIENCE)
        .slow_broker_threshold(PATIENCE)
}

pub async fn started(builder: ProducerBuilder) -> DefaultProducer {
    let producer = builder.build().expect("the settings are valid");
    producer.start().await.expect("the producer starts");
    producer
}

impl Cluster {
    /// A [`patient`] producer in a new group.
    pub fn producer(&self) -> ProducerBuilder {
        patient(&self.group(), self.name_server())
    }
}

impl Interposer {
    /// A [`patient`] producer in a new group, behind this interposer.
    pub fn producer(&self) -> ProducerBuilder {
        patient(&self.cluster().group(), &self.address())
    }
}

/// Stores `warm-up` in each of the topic's queues, since a queue's first message goes alone.
pub async fn warm_up(producer: &DefaultProducer, topic: &str) {
    for queue in producer.queues(topic).await.expect("it has a route") {
        producer.send(Message::new(topic, "warm-up").queue(queue)).await.expect("it is stored");
    }
}

/// The records of the topic, but for those of [`warm_up`].
pub async fn stored_after_warm_up(cluster: &Cluster, topic: &str) -> Vec<Stored> {
    cluster.stored(topic).await.into_iter().filter(|record| record.body() != b"warm-up").collect()
}

/// Messages whose bodies are these numbers.
pub fn numbered(topic: &str, numbers: std::ops::Range<usize>) -> impl Iterator<Item = Message> {
    numbers.map(move |number| Message::new(topic, number.to_string()))
}

/// The numbers in the bodies of [`numbered`] messages.
pub fn numbers(records: &[Stored]) -> Vec<usize> {
    records.iter().map(|record| record.text().parse().expect("the body is a number")).collect()
}

pub async fn accept_all(
    producer: &DefaultProducer,
    messages: impl IntoIterator<Item = Message>,
) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    for message in messages {
        deliveries.push(producer.send_async(message).await.expect("the message is accepted"));
    }
    deliveries
}

pub async fn receipts(deliveries: Vec<Delivery>) -> Vec<Receipt> {
    let mut receipts = Vec::new();
    for delivery in deliveries {
        receipts.push(delivery.await.expect("the message is stored"));
    }
    receipts
}

/// Sends without waiting in between, so that messages may be batched.
pub async fn send_all(
    producer: &DefaultProducer,
    messages: impl IntoIterator<Item = Message>,
) -> Vec<Receipt> {
    receipts(accept_all(producer, messages).await).await
}

/// A queue as the peers name it.
pub fn place(queue: &Queue) -> (String, i32) {
    (queue.broker().to_owned(), queue.id() as i32)
}

/// Bytes that no codec can shrink; the same on every run.
pub fn noise(len: usize) -> Vec<u8> {
    use rand::{RngCore, SeedableRng};
    let mut bytes = vec![0; len];
    rand::rngs::StdRng::seed_from_u64(len as u64).fill_bytes(&mut bytes);
    bytes
}

/// Collects what a builder's `on_event` is given.
#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<Event>>>);

impl Events {
    pub fn listener(&self) -> impl Fn(Event) + Send + Sync + 'static {
        let events = self.clone();
        move |event| events.0.lock().push(event)
    }

    pub fn count(&self, is_wanted: impl Fn(&Event) -> bool) -> usize {
        self.0.lock().iter().filter(|event| is_wanted(event)).count()
    }

    pub async fn await_one(&self, what: &str, is_wanted: impl Fn(&Event) -> bool) {
        eventually(what, async || self.count(&is_wanted) > 0).await;
    }
}

#[track_caller]
pub fn assert_mentions(error: &impl ToString, phrases: &[&str]) {
    let text = error.to_string();
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "{phrase:?} is not in: {text}"));
}
