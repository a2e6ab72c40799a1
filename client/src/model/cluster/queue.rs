use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use liftmq_remoting::protocol::{MessageQueue, java};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::broker::Broker;

/// One queue of a topic, on one broker. Queues sort as in Java: by topic, broker, then id.
#[derive(Clone)]
pub struct Queue {
    pub(crate) topic_broker: Arc<TopicBroker>,
    pub(crate) id: u32,
}

/// What the queues of one topic on one broker share.
pub(crate) struct TopicBroker {
    pub topic: SmolStr,
    /// The topic's name under the namespace.
    pub wire_topic: SmolStr,
    /// The broker's name or, for a static topic, the name of its scope.
    pub name: SmolStr,
    /// Absent from a queue that the application made up. Behind `dyn`, or clippy would see the
    /// broker's changing health and warn every application that uses a queue as a map's key.
    pub broker: Option<Box<dyn Borrow<Arc<Broker>> + Send + Sync>>,
}

impl Queue {
    /// Names a queue, to send to it, read from it, or test a selector with.
    pub fn new(topic: impl AsRef<str>, broker: impl AsRef<str>, id: u32) -> Self {
        let topic = SmolStr::new(topic);
        Self {
            topic_broker: Arc::new(TopicBroker {
                wire_topic: topic.clone(),
                topic,
                name: SmolStr::new(broker),
                broker: None,
            }),
            id,
        }
    }

    /// The topic, without any namespace.
    pub fn topic(&self) -> &str {
        &self.topic_broker.topic
    }

    /// The broker's name.
    pub fn broker(&self) -> &str {
        &self.topic_broker.name
    }

    /// The queue's number on its broker.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// False while the queue's broker is unreachable, or is being avoided as slow or failing.
    pub fn is_healthy(&self) -> bool {
        self.topic_broker.broker.is_none() || self.host().is_healthy(Instant::now)
    }

    /// The broker behind a queue that came from a route.
    pub(crate) fn host(&self) -> &Arc<Broker> {
        self.topic_broker
            .broker
            .as_deref()
            .expect("queues are looked up in a route before they are used")
            .borrow()
    }

    /// A queue on `broker` that no route need list.
    pub(crate) fn on(broker: &Arc<Broker>, topic: &str, wire_topic: &str, id: u32) -> Self {
        let (topic, wire_topic, name) = (topic.into(), wire_topic.into(), broker.name.clone());
        let topic_broker = TopicBroker { topic, wire_topic, name, broker: Some(Box::new(broker.clone())) };
        Self { topic_broker: Arc::new(topic_broker), id }
    }

    /// A queue of another topic on the same broker.
    pub(crate) fn beside(&self, wire_topic: &str, id: u32) -> Self {
        Self::on(self.host(), wire_topic, wire_topic, id)
    }

    /// The same queue under another broker's name. Requests for it still go the same way.
    #[cfg(feature = "grpc")]
    pub(crate) fn named(&self, broker: &str) -> Self {
        let TopicBroker { topic, wire_topic, .. } = &*self.topic_broker;
        let (topic, wire_topic, name) = (topic.clone(), wire_topic.clone(), broker.into());
        let topic_broker =
            TopicBroker { topic, wire_topic, name, broker: Some(Box::new(self.host().clone())) };
        Self { topic_broker: Arc::new(topic_broker), id: self.id }
    }

    /// A static topic's queue has a name of its own in place of its broker's.
    pub(crate) fn is_static(&self) -> bool {
        self.broker() != self.host().name
    }

    /// Whether the offsets in the replies to its sends are sure to be its own, and so to rise.
    pub(crate) fn has_own_offsets(&self) -> bool {
        !self.is_static() && !self.host().is_behind_proxy()
    }

    /// Stands for whichever queue of the topic a gRPC proxy has chosen.
    pub(crate) fn unnamed(&self) -> Self {
        let TopicBroker { topic, wire_topic, .. } = &*self.topic_broker;
        let (topic, wire_topic) = (topic.clone(), wire_topic.clone());
        Self {
            topic_broker: Arc::new(TopicBroker { topic, wire_topic, name: "".into(), broker: None }),
            id: 0,
        }
    }

    pub(crate) fn wire_topic(&self) -> &str {
        &self.topic_broker.wire_topic
    }

    /// The topic, queue id and broker name, as requests carry them.
    pub(crate) fn wire_parts(&self) -> (String, i32, String) {
        (self.topic_broker.wire_topic.to_string(), self.id as i32, self.host().name.to_string())
    }

    pub(crate) fn to_wire(&self) -> MessageQueue {
        MessageQueue {
            topic: self.topic_broker.wire_topic.to_string(),
            broker_name: self.broker().to_owned(),
            queue_id: self.id as i32,
        }
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
            && (Arc::ptr_eq(&self.topic_broker, &other.topic_broker)
                || (self.broker() == other.broker() && self.topic() == other.topic()))
    }
}

impl Eq for Queue {}

impl Hash for Queue {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.topic(), self.broker(), self.id).hash(state);
    }
}

impl Ord for Queue {
    fn cmp(&self, other: &Self) -> Ordering {
        java::compare(self.topic(), other.topic())
            .then_with(|| java::compare(self.broker(), other.broker()))
            .then(self.id.cmp(&other.id))
    }
}

impl PartialOrd for Queue {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.topic().escape_debug(), self.broker().escape_debug(), self.id)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
