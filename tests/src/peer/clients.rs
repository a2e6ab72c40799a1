//! The producers and consumers inside a peer.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::{Outgoing, Peer, PeerMessage, PeerReceipt, merged};
use crate::PATIENCE;
use crate::wait::poll;

#[derive(Deserialize)]
struct Queue {
    broker: String,
    queue: i32,
}

fn pairs(queues: Vec<Queue>) -> Vec<(String, i32)> {
    queues.into_iter().map(|Queue { broker, queue }| (broker, queue)).collect()
}

pub struct PeerProducer {
    peer: Peer,
    name: String,
}

pub struct PeerConsumer {
    peer: Peer,
    name: String,
    pub client_id: String,
}

impl Peer {
    /// Starts a producer. `options` is a JSON object, often `json!({})`.
    pub async fn producer(&self, options: Value) -> PeerProducer {
        let name = self.cluster.unique("p");
        self.call::<IgnoredAny>("start_producer", merged(options, json!({ "producer": name }))).await;
        PeerProducer { peer: self.clone(), name }
    }

    /// Starts a push consumer, by default of every tag and from the first message.
    pub async fn consumer(&self, group: &str, topic: &str, options: Value) -> PeerConsumer {
        let name = self.cluster.unique("c");
        let arguments = merged(options, json!({ "consumer": name, "group": group, "topic": topic }));
        let started: Value = self.call("start_consumer", arguments).await;
        let client_id = started["client_id"].as_str().unwrap_or_default().to_owned();
        PeerConsumer { peer: self.clone(), name, client_id }
    }
}

impl PeerProducer {
    /// Runs any operation on this producer.
    pub async fn try_call<T: DeserializeOwned>(&self, op: &str, arguments: Value) -> Result<T, String> {
        self.peer.try_call(op, merged(arguments, json!({ "producer": self.name }))).await
    }

    pub async fn call<T: DeserializeOwned>(&self, op: &str, arguments: Value) -> T {
        self.peer.call(op, merged(arguments, json!({ "producer": self.name }))).await
    }

    /// Sends the messages one by one.
    pub async fn send(&self, topic: &str, messages: &[Outgoing]) -> Vec<PeerReceipt> {
        self.send_with(topic, messages, json!({})).await
    }

    /// [`send`](Self::send) with options such as `batch` and `codec`.
    pub async fn send_with(&self, topic: &str, messages: &[Outgoing], options: Value) -> Vec<PeerReceipt> {
        self.call("send", merged(options, json!({ "topic": topic, "messages": messages }))).await
    }

    /// The broker and queue that Java's hash selector picks for each key, such as `{"int": -1}`.
    pub async fn hash_select(&self, topic: &str, keys: &[Value]) -> Vec<(String, i32)> {
        pairs(self.call("hash_select", json!({ "topic": topic, "keys": keys })).await)
    }

    pub async fn query_by_key(&self, topic: &str, key: &str) -> Vec<PeerMessage> {
        self.call("query_by_key", json!({ "topic": topic, "key": key })).await
    }

    pub async fn query_by_id(&self, topic: &str, id: &str) -> Vec<PeerMessage> {
        self.call("query_by_id", json!({ "topic": topic, "msg_id": id })).await
    }

    /// A message's trace records, as Apache's decoder reads them.
    pub async fn trace(&self, id: &str) -> Vec<Value> {
        // Java gives its route look-up 3 s, and reports missing that as a missing topic.
        let read = async || self.try_call("trace", json!({ "msg_id": id })).await;
        poll(PATIENCE, read).await.unwrap_or_else(|error| panic!("the peer's trace failed: {error}"))
    }

    /// The messages that brokers have checked back on.
    pub fn checked(&self) -> Vec<PeerMessage> {
        self.peer.events(|event| event["event"] == "checked" && event["producer"] == *self.name)
    }

    pub async fn stop(&self) {
        self.call::<IgnoredAny>("stop_producer", json!({})).await;
    }
}

impl PeerConsumer {
    /// Every delivery so far, in order.
    pub fn received(&self) -> Vec<PeerMessage> {
        self.peer.events(|event| self.is_delivery(event))
    }

    /// Waits for at least `count` deliveries, and returns all there are.
    pub async fn await_received(&self, count: usize) -> Vec<PeerMessage> {
        let enough = async || {
            let found = self.peer.events::<IgnoredAny>(|event| self.is_delivery(event)).len();
            if found >= count { Ok(()) } else { Err(found) }
        };
        poll(PATIENCE, enough).await.unwrap_or_else(|found| panic!("the peer received {found} of {count}"));
        self.received()
    }

    fn is_delivery(&self, event: &Value) -> bool {
        event["event"] == "received" && event["consumer"] == *self.name
    }

    /// The broker and id of each queue that it owns now.
    pub async fn assigned(&self) -> Vec<(String, i32)> {
        pairs(self.peer.call("assigned", json!({ "consumer": self.name })).await)
    }

    /// Shuts it down cleanly.
    pub async fn stop(&self) {
        self.peer.call::<IgnoredAny>("stop_consumer", json!({ "consumer": self.name })).await;
    }
}
