//! Request-reply: a message that asks for an answer, which a broker pushes straight to its sender.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use liftmq_remoting::protocol::names::REPLY_SUFFIX;
use liftmq_remoting::protocol::properties::key;
use smol_str::SmolStr;
use tokio::time::{Instant, timeout_at};

use super::DefaultProducer;
use crate::model::{
    Broker, Error, ErrorKind, Kind, Message, Outcome, Queue, QueueSelector, Received, Result,
};
use crate::producer::dispatch::Producer;
use crate::support::clock;

impl DefaultProducer {
    /// Sends `message` and waits for a consumer's [reply](Message::reply_to), all within `timeout`.
    ///
    /// The first reply wins; later ones, and those after the time-out, are dropped. A request that
    /// timed out, or whose future was dropped, may still be handled.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use liftmq::{Message, PushConsumer, Received};
    /// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
    /// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
    /// # let name_server = cluster.name_server();
    /// # cluster.create_topic("prices", 1);
    /// # let producer = liftmq::DefaultProducer::builder("checkout").name_server(&name_server).build()?;
    /// # producer.start().await?;
    /// let replier = producer.clone();
    /// let prices = PushConsumer::builder("prices")
    ///     .name_server(&name_server)
    ///     .subscribe("prices", "*")
    ///     .handler(move |request: Received| {
    ///         let replier = replier.clone();
    ///         async move {
    ///             replier.send(Message::reply_to(&request, "3.50")).await?;
    ///             Ok(())
    ///         }
    ///     })
    ///     .build()?;
    /// prices.start().await?;
    ///
    /// let reply = producer.request(Message::new("prices", "tea"), Duration::from_secs(30)).await?;
    /// assert_eq!(reply.body(), b"3.50");
    /// # Ok(()) }
    /// ```
    pub async fn request(&self, message: Message, timeout: Duration) -> Result<Received, Error> {
        let producer = self.0.lifecycle.running("send a request")?;
        if producer.config.options.is_grpc() {
            return Err(Error::needs_remoting("request-reply"));
        }
        if message.kind() == Kind::Reply {
            return Err(Error::new(ErrorKind::InvalidMessage, "a reply cannot be sent as a request"));
        }
        let (deadline, topic) = (clock::deadline(timeout), message.topic.clone());
        let late = |what| {
            Error::new(ErrorKind::Timeout, format!("a request to topic {topic} {what} within {timeout:?}"))
        };
        let listening = timeout_at(deadline, producer.listen_for_replies(&topic, timeout / 3)).await;
        listening.map_err(|_| late("could not be sent"))??;

        let mut awaited = producer.instance.replies.expect();
        let limit = message.options.as_ref().and_then(|options| options.timeout).unwrap_or(timeout);
        let message = message
            .with_system(key::CORRELATION_ID, "the correlation id", awaited.correlation_id())
            .with_system(key::REPLY_TO, "the client id", &producer.instance.client_id)
            .with_system(key::TTL, "the time-out", &clock::millis(timeout).to_string())
            .timeout(limit.min(deadline.saturating_duration_since(Instant::now())));
        let delivery = self.send_async(message).await?;
        let failure = async {
            let unheard = match delivery.await {
                Ok(_) => late("was stored, but had no reply"),
                Err(error) if error.outcome() == Outcome::NotStored => return error.into(),
                Err(error) => Error::from(error).recast(ErrorKind::Timeout, late("had no reply")),
            };
            match timeout_at(deadline, producer.ended.cancelled()).await {
                Ok(()) => Error::new(ErrorKind::WrongState, "the producer shut down before a reply came"),
                Err(_) => unheard,
            }
        };
        tokio::select! {
            biased;
            (record, address) = awaited.arrival() => producer.instance.pushed_message(record, &address, ""),
            error = failure => Err(error),
        }
    }
}

impl Producer {
    /// A reply may be sent to any master of the cluster, and a broker can push it to us only if it has
    /// had our heartbeat. Those masters are found by the route of the cluster's reply topic.
    async fn listen_for_replies(&self, topic: &str, patience: Duration) -> Result<()> {
        let route = self.await_route(&self.config.settings.namespace.topic(topic)?, |_| true).await?;
        let clusters: BTreeSet<_> = route.brokers.iter().map(|broker| broker.cluster()).collect();
        let mut brokers: Vec<Arc<Broker>> = route.brokers.clone();
        for cluster in clusters {
            let reply_topic = format!("{cluster}{REPLY_SUFFIX}");
            brokers.extend(self.instance.routes.get(&reply_topic).await?.brokers.iter().cloned());
            if self.reply_topics.lock().insert(reply_topic) {
                self.instance.routes.topics_changed();
            }
        }
        brokers.sort_by_key(|broker| broker.index);
        brokers.dedup_by_key(|broker| broker.index);
        brokers.retain(|broker| !broker.is_unreachable() && !self.instance.heartbeats.is_announced(broker));
        if brokers.is_empty() {
            return Ok(());
        }
        // Any other failure leaves the send to find a broker that works, or to say why none does.
        match tokio::time::timeout(patience, self.instance.heartbeats.announce_to(&brokers, None)).await {
            Ok(Err(error)) if error.is_denial() => Err(error),
            _ => Ok(()),
        }
    }
}

impl Message {
    /// The reply to a [`request`](DefaultProducer::request) from liftmq or Java, to be sent by any
    /// producer. The send fails if `request` [expects no reply](Received::expects_reply), or if
    /// its sender has gone.
    pub fn reply_to(request: &Received, body: impl Into<Bytes>) -> Self {
        let cluster = request.property(key::CLUSTER).map(SmolStr::new);
        let cluster = cluster.or_else(|| {
            request.queue().topic_broker.broker.is_some().then(|| request.queue().host().cluster())
        });
        let mut reply = Self::new(format!("{}{REPLY_SUFFIX}", cluster.unwrap_or_default()), body);
        if !request.expects_reply() {
            return reply
                .flawed(format!("message {} was not sent as a request, so it takes no reply", request.id()));
        }
        for name in [key::CORRELATION_ID, key::REPLY_TO, key::TTL] {
            reply = reply.with_system(name, "the request", request.property(name).unwrap_or_default());
        }
        reply.options_mut().kind = Kind::Reply;
        reply
            .with_system(key::MESSAGE_TYPE, "the type", "reply")
            .selector(Via(request.queue().broker().into()))
    }
}

impl Received {
    /// Whether it was sent by a [`request`](DefaultProducer::request).
    pub fn expects_reply(&self) -> bool {
        self.property(key::REPLY_TO).is_some() && self.property(key::CORRELATION_ID).is_some()
    }
}

/// Prefers the broker that stored the request: a Java requester may be unknown to the others.
struct Via(SmolStr);

impl QueueSelector for Via {
    fn select(&self, queues: &[Queue], _: &Message) -> Option<usize> {
        Some(queues.iter().position(|queue| queue.broker() == self.0).unwrap_or(0))
    }

    fn may_fail_over(&self) -> bool {
        true
    }
}
