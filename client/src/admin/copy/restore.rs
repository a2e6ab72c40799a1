//! Putting the messages of a backup back into a topic.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::properties::{self, key};
use tokio::time::Instant;

use super::placement::{Position, place};
use super::send::{Outgoing, batch_len, is_kept, is_lasting};
use crate::admin::Admin;
use crate::admin::offsets::PARALLEL_QUEUES;
use crate::model::{Error, ErrorKind, Message, Queue, Result};
use crate::support::clock;

/// As a producer does by default. A body may have fitted into the broker only when compressed.
const COMPRESS_FROM: usize = 4096;
const MAX_ID_BYTES: usize = 256;
const BACKOFF: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));

/// A message as a backup has it.
#[derive(Clone, Debug)]
#[must_use]
pub struct BackedUp {
    message: Message,
    from: Queue,
    position: Option<Position>,
    born_at: Option<SystemTime>,
}

impl BackedUp {
    /// `message` has the body, tag, keys, order key, flag and properties. `from` is the queue that it was in.
    pub fn new(message: Message, id: &str, from: Queue) -> Self {
        let message = match id.len() {
            1..=MAX_ID_BYTES => message.with_system(key::UNIQUE_ID, "the id", id),
            size => message.flawed(format!("the id has {size} bytes, and must have 1 to {MAX_ID_BYTES}")),
        };
        Self { message, from, position: None, born_at: None }
    }

    /// Says that its queue was number `index`, from 0, of its topic's `count` sorted queues. It then keeps that
    /// place in a topic with equally many, even on brokers with other names.
    pub fn position(self, index: usize, count: usize) -> Self {
        Self { position: Some(Position { index, count }), ..self }
    }

    /// Sets when it was first sent. Default: when it is restored.
    pub fn born_at(self, time: SystemTime) -> Self {
        Self { born_at: Some(time), ..self }
    }

    /// Adds one of RocketMQ's own properties, unless a [copy](Admin::copier) would drop it, or it is the id, tag,
    /// keys or order key.
    pub fn system_property(self, name: &str, value: &str) -> Self {
        let is_given = [key::UNIQUE_ID, key::TAG, key::KEYS, key::ORDER_KEY].contains(&name);
        if is_given || !properties::is_system(name) || !is_kept(name) {
            return self;
        }
        Self { message: self.message.with_system(name, "a system property", value), ..self }
    }

    fn outgoing(&self) -> Result<Outgoing> {
        let message = &self.message;
        let flaw = message.options.as_ref().and_then(|options| options.flaw.clone());
        if let Some(flaw) = flaw.or(message.body.is_empty().then(|| "the body is empty".into())) {
            return Err(Error::new(ErrorKind::InvalidMessage, flaw));
        }
        let packed = (message.body.len() >= COMPRESS_FROM).then(|| Codec::Zlib.compress(&message.body));
        let packed = packed.and_then(Result::ok).filter(|packed| packed.len() < message.body.len());
        let mut encoded = String::from_utf8_lossy(message.properties.as_bytes()).into_owned();
        properties::retain(&mut encoded, is_kept);
        Ok(Outgoing {
            sys_flag: if packed.is_some() { Codec::Zlib.sys_flag() } else { 0 },
            body: packed.map_or_else(|| message.body.clone(), Into::into),
            flag: message.get_flag(),
            born_millis: self.born_at.map_or_else(clock::now_millis, clock::whole_millis),
            properties: encoded,
        })
    }
}

/// Stores [`BackedUp`] messages in the queues that a topic had when this was made.
pub struct Restorer {
    admin: Admin,
    queues: Vec<Queue>,
    may_batch: bool,
    timeout: Duration,
}

impl Admin {
    /// Prepares to restore messages to a topic that exists. `timeout` limits each send, retries included.
    pub async fn restorer(&self, topic: &str, timeout: Duration) -> Result<Restorer> {
        let (session, topic) = self.for_topic("restore messages", topic)?;
        let missing =
            || Error::new(ErrorKind::NoRoute, format!("topic {topic} does not exist, so create it first"));
        let queues = session.writable_queues(&topic).await?.ok_or_else(missing)?;
        let may_batch = session.takes_batches(&queues[0]).await?;
        Ok(Restorer { admin: self.clone(), queues, may_batch, timeout })
    }
}

impl Restorer {
    /// The queues that it sends to, sorted.
    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    /// Stores the messages as a [copy](Admin::copier) would, each queue's in order, and returns a result for each.
    ///
    /// An [`InvalidMessage`](ErrorKind::InvalidMessage) is not stored, and fails alone. After any other error
    /// the message may or may not be stored, and its queue's later ones fail as
    /// [`EarlierSendFailed`](ErrorKind::EarlierSendFailed). To keep the order, let one call end before the next.
    pub async fn restore(&self, messages: &[BackedUp]) -> Vec<Result<()>> {
        let (mut results, mut lanes) = (Vec::new(), BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
        for (index, message) in messages.iter().enumerate() {
            results.push(message.outgoing().map(|outgoing| {
                let lane = lanes.entry(place(&message.from, message.position, &self.queues)).or_default();
                lane.0.push(index);
                lane.1.push(outgoing);
            }));
        }
        let sending =
            Vec::from_iter(lanes.iter().map(|(queue, (_, messages))| self.send_all(queue, messages)));
        let ended: Vec<_> = stream::iter(sending).buffered(PARALLEL_QUEUES).concat().await;
        for (index, result) in lanes.values().flat_map(|(indices, _)| indices).zip(ended) {
            results[*index] = result;
        }
        results
    }

    async fn send_all(&self, queue: &Queue, messages: &[Outgoing]) -> Vec<Result<()>> {
        let mut results = Vec::new();
        while results.len() < messages.len() {
            let rest = &messages[results.len()..];
            match self.send_some(queue, rest).await.map_err(|error| error.context(queue)) {
                Ok(count) => results.extend(vec![Ok(()); count]),
                Err(error) if error.kind() == ErrorKind::InvalidMessage => results.push(Err(error)),
                Err(error) => {
                    results.extend(vec![Err(error); if self.may_batch { batch_len(rest) } else { 1 }]);
                    let text = format!("an earlier message for {queue} failed");
                    results.resize(messages.len(), Err(Error::new(ErrorKind::EarlierSendFailed, text)));
                }
            }
        }
        results
    }

    async fn send_some(&self, queue: &Queue, messages: &[Outgoing]) -> Result<usize> {
        let session = self.admin.0.lifecycle.running("restore messages")?;
        let (give_up_at, mut failures) = (clock::deadline(self.timeout), 0);
        loop {
            let sent =
                tokio::time::timeout_at(give_up_at, session.store_some(queue, messages, self.may_batch));
            let error = match sent.await {
                Ok(Ok(stored)) => return Ok(stored.count),
                Ok(Err(error)) => error,
                Err(_) => Error::new(ErrorKind::Timeout, format!("no answer came within {:?}", self.timeout)),
            };
            failures += 1;
            let retry_at = Instant::now() + clock::backoff(BACKOFF.0, BACKOFF.1, failures);
            if is_lasting(&error) || retry_at >= give_up_at {
                return Err(error);
            }
            // The broker may have a new master.
            let _ =
                tokio::time::timeout_at(give_up_at, session.instance.routes.fresh(queue.wire_topic())).await;
            tokio::time::sleep_until(retry_at).await;
        }
    }
}

impl fmt::Debug for Restorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Restorer").field("topic", &self.queues[0].topic()).finish_non_exhaustive()
    }
}
