use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{Record, RecordParts};
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::page::{Extra, Generation, Item, Page};
use crate::model::{Error, ErrorKind, Message, Queue};
use crate::support::clock;

/// A message as a consumer sees it.
///
/// It is a view of the broker's reply, so cloning is cheap, and keeping one keeps that whole reply
/// (up to 256 KiB, or one larger message) in memory. Copy out what you keep for long.
#[derive(Clone)]
pub struct Received {
    pub(crate) page: Arc<Page>,
    pub(crate) index: u32,
    /// Deliveries that failed without the stored record knowing.
    pub(crate) failures: u32,
    /// Set in the copy that a handler gets.
    pub(crate) call: Option<Arc<CallState>>,
}

/// What the messages of a handler call know of it.
pub(crate) struct CallState {
    pub timed_out: CancellationToken,
    /// The threads that run a blocking handler for this call, and for any call of the consumer. Dropping
    /// a call does not stop its thread, so the call lasts for as long as that does.
    pub threads: [TaskTracker; 2],
}

impl Received {
    pub(crate) const DEAD_LETTER_CAUSE: &str = "DEAD_LETTER_CAUSE";

    /// What a consumer would get for `message`, for testing a handler without a broker.
    ///
    /// ```
    /// use liftmq::{Message, Received};
    ///
    /// let message = Received::new(Message::new("orders", "paid").tag("eu"))?.with_reconsume_times(2);
    /// assert_eq!((message.body(), message.tag(), message.reconsume_times()), (&b"paid"[..], Some("eu"), 2));
    /// # Ok::<(), liftmq::Error>(())
    /// ```
    pub fn new(mut message: Message) -> Result<Self, Error> {
        let invalid = |text: String| Error::new(ErrorKind::InvalidMessage, text);
        if let Some(flaw) = message.flaw() {
            return Err(invalid(flaw.to_owned()));
        }
        let mut encoded = message.properties.clone();
        let id = message.id.ensure(tokio::time::Instant::now());
        encoded.set(key::UNIQUE_ID, id.as_str());
        let now = clock::now_millis();
        let parts = RecordParts {
            topic: message.topic(),
            flag: message.get_flag(),
            born_timestamp: now,
            store_timestamp: now,
            body: message.body(),
            properties: encoded.as_bytes(),
            ..RecordParts::default()
        };
        let record =
            parts.to_record().map_err(|_| invalid("its topic or its properties are too long".into()))?;
        let given = message.options.as_ref().and_then(|options| options.queue.clone());
        Self::from_record(
            record,
            given.unwrap_or_else(|| Queue::new(message.topic(), "broker-a", 0)),
            usize::MAX,
        )
    }

    /// For tests: the same message, as if it had been redelivered this often.
    #[must_use]
    pub fn with_reconsume_times(self, times: u32) -> Self {
        Self { failures: times.saturating_sub(self.reconsume_times() - self.failures), ..self }
    }

    /// A record that arrived outside any pull. `queue` gives its topic, as the application knows it.
    pub(crate) fn from_record(record: Record, queue: Queue, max_body_size: usize) -> Result<Self, Error> {
        let offset = record.queue_offset().max(0) as u64;
        Self::from_item(Item::new(record, offset, max_body_size), queue)
    }

    pub(crate) fn from_item(item: Item, queue: Queue) -> Result<Self, Error> {
        let message = Self::alone(item, Generation::new(queue));
        message.item().flaw().cloned().map_or(Ok(message), Err)
    }

    pub(crate) fn alone(item: Item, generation: Arc<Generation>) -> Self {
        Self { page: Page::new(generation, 0, vec![item]), index: 0, failures: 0, call: None }
    }

    #[inline]
    pub(crate) fn item(&self) -> &Item {
        &self.page.items[self.index as usize]
    }

    #[inline]
    pub(crate) fn record(&self) -> &Record {
        &self.item().record
    }

    /// Whether a broker could not find this message by its place in the commit log.
    pub(crate) fn needs_copy(&self) -> bool {
        self.page.is_replaced.load(Ordering::Relaxed)
            || self.item().extra.as_ref().is_some_and(|extra| extra.needs_copy)
    }

    /// The body, decompressed.
    #[inline]
    pub fn body(&self) -> &[u8] {
        let item = self.item();
        item.inflated().map_or(item.record.body(), Bytes::as_ref)
    }

    /// The body as a shared handle, without a copy.
    pub fn body_bytes(&self) -> Bytes {
        self.item().inflated().cloned().unwrap_or_else(|| self.record().shared_body())
    }

    /// Parses the body as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(self.body()).map_err(|error| {
            let text = format!("the body is not a {} in JSON: {error}", std::any::type_name::<T>());
            Error::new(ErrorKind::Corrupt, text.replace(char::is_control, " "))
        })
    }

    /// The topic that it was sent to, without any namespace, also when it comes as a retry.
    pub fn topic(&self) -> &str {
        self.item().extra.as_ref().and_then(|extra| extra.topic.as_deref()).unwrap_or(self.queue().topic())
    }

    /// The queue that it was read from, which for a retry is one of the group's retry topic.
    pub fn queue(&self) -> &Queue {
        &self.page.generation.queue
    }

    /// Its offset in [`queue`](Self::queue).
    #[inline]
    pub fn offset(&self) -> u64 {
        self.item().offset
    }

    /// The id that the sender gave it, the same in every delivery. Where the sender gave none, the
    /// [`offset_id`](Self::offset_id) of its first copy.
    pub fn id(&self) -> &str {
        let given = self.property(key::UNIQUE_ID).or_else(|| self.property(key::ORIGIN_MESSAGE_ID));
        given.unwrap_or_else(|| self.offset_id())
    }

    /// The broker's id for this stored copy: Java's `offsetMsgId`.
    pub fn offset_id(&self) -> &str {
        self.page.offset_id(self.index as usize)
    }

    /// The tag.
    pub fn tag(&self) -> Option<&str> {
        self.property(key::TAG)
    }

    /// The keys.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.property(key::KEYS).unwrap_or_default().split(' ').filter(|key| !key.is_empty())
    }

    /// The order key, if the sender stored one; an integer is in decimal.
    pub fn order_key(&self) -> Option<&str> {
        self.property(key::ORDER_KEY)
    }

    /// The sender's [`priority`](Message::priority).
    pub fn priority(&self) -> Option<u32> {
        self.property(key::PRIORITY)?.parse().ok()
    }

    /// The [`lite_topic`](Message::lite_topic) that it was sent to.
    pub fn lite_topic(&self) -> Option<&str> {
        self.property(key::LITE_TOPIC)
    }

    /// Why it became a dead letter, if a liftmq consumer made it one and knew the cause.
    pub fn dead_letter_cause(&self) -> Option<&str> {
        self.property(Self::DEAD_LETTER_CAUSE)
    }

    /// One property, the application's or RocketMQ's.
    pub fn property(&self, name: &str) -> Option<&str> {
        self.record().property(name)
    }

    /// The application's own properties, by name.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all_properties().filter(|(name, _)| !properties::is_system(name))
    }

    /// RocketMQ's own properties, by name.
    pub fn system_properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all_properties().filter(|(name, _)| properties::is_system(name))
    }

    fn all_properties(&self) -> impl Iterator<Item = (&str, &str)> {
        properties::iter(self.record().properties()).collect::<BTreeMap<_, _>>().into_iter()
    }

    /// The sender's [`flag`](Message::flag).
    pub fn flag(&self) -> i32 {
        self.record().flag()
    }

    /// How many earlier deliveries are known to have failed. A repeat after a crash is not counted.
    pub fn reconsume_times(&self) -> u32 {
        (self.record().reconsume_times().max(0) as u32).saturating_add(self.failures)
    }

    /// When it was sent, by the sender's clock.
    pub fn born_at(&self) -> SystemTime {
        time(self.record().born_timestamp())
    }

    /// When this copy was stored, by the broker's clock.
    pub fn stored_at(&self) -> SystemTime {
        time(self.record().store_timestamp())
    }

    /// Completes when work on this message should stop: the handler has timed out, the consumer has
    /// lost or rewound the queue, or it is shutting down. Finishing within the grace still counts.
    pub async fn cancelled(&self) {
        let ended = self.page.generation.ended.cancelled();
        match &self.call {
            Some(call) => drop(call.timed_out.run_until_cancelled(ended).await),
            None => ended.await,
        }
    }

    /// Whether [`cancelled`](Self::cancelled) has completed.
    pub fn is_cancelled(&self) -> bool {
        self.page.generation.ended.is_cancelled()
            || self.call.as_ref().is_some_and(|call| call.timed_out.is_cancelled())
    }
}

fn time(epoch_millis: i64) -> SystemTime {
    UNIX_EPOCH.checked_add(Duration::from_millis(epoch_millis.max(0) as u64)).unwrap_or(UNIX_EPOCH)
}

impl fmt::Debug for Received {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Received")
            .field("id", &self.id())
            .field("queue", self.queue())
            .field("offset", &self.offset())
            .field("reconsume_times", &self.reconsume_times())
            .field("body_len", &self.body().len())
            .finish_non_exhaustive()
    }
}

impl Received {
    /// Replaces the body in this copy, as a [`Hook`](crate::Hook) might. Retries and dead letters
    /// keep the stored one.
    pub fn set_body(&mut self, body: impl Into<Bytes>) {
        let topic = self.item().extra.as_ref().and_then(|extra| extra.topic.clone());
        let extra = Some(Box::new(Extra { inflated: Some(body.into()), topic, ..Extra::default() }));
        let item = Item { record: self.record().clone(), extra, ..*self.item() };
        (self.page, self.index) = (Self::alone(item, self.page.generation.clone()).page, 0);
    }
}
