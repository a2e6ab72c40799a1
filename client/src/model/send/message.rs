use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use liftmq_remoting::protocol::java;
use liftmq_remoting::protocol::properties::{self, key};
use serde::Serialize;
use smol_str::SmolStr;

use super::message_id::MessageId;
use super::order_key::{KeyText, OrderKey};
use super::properties::Properties;
use super::selector::QueueSelector;
use crate::model::{Queue, check_lite_topic};
use crate::support::clock;

const MAX_DELAY_LEVEL: u8 = 18;

/// A message to send, and how to send it.
///
/// Setters never fail. One that is given bad input makes the send fail, with an error that says why.
///
/// ```
/// # use std::time::Duration;
/// let message = liftmq::Message::new("orders", "paid")
///     .tag("eu")
///     .key("o-17")
///     .property("currency", "EUR")
///     .timeout(Duration::from_secs(10));
/// assert_eq!(message.get_property("currency"), Some("EUR"));
/// ```
#[derive(Clone)]
pub struct Message {
    pub(crate) topic: SmolStr,
    pub(crate) body: Bytes,
    /// In wire form, without the id.
    pub(crate) properties: Properties,
    pub(crate) id: MessageId,
    /// Java's hash of the order key, or of the lite topic.
    pub(crate) order_hash: Option<i32>,
    /// Boxed, because most messages have none and are moved several times.
    pub(crate) options: Option<Box<SendOptions>>,
}

#[derive(Clone, Default)]
pub(crate) struct SendOptions {
    pub kind: Kind,
    pub flag: i32,
    pub timeout: Option<Duration>,
    /// What the coming send has already used of its time-out.
    pub waited: Duration,
    pub queue: Option<Queue>,
    pub selector: Option<Arc<dyn QueueSelector>>,
    /// The first bad input to a setter.
    pub flaw: Option<String>,
    /// What hooks and spans keep for the length of a send, if any are watching.
    pub watch: Option<Arc<dyn Any + Send + Sync>>,
}

/// What a broker does with a message. It does so only for one that is sent singly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    Delayed,
    Timed,
    /// A transaction's message.
    Half,
    Reply,
    Priority,
    Lite,
}

impl Message {
    /// A message with no tag, keys or properties. The body must not be empty.
    #[inline]
    pub fn new(topic: impl AsRef<str>, body: impl Into<Bytes>) -> Self {
        let (topic, body) = (SmolStr::new(topic), body.into());
        Self {
            topic,
            body,
            properties: Properties::EMPTY,
            id: MessageId::NONE,
            order_hash: None,
            options: None,
        }
    }

    /// A message whose body is `value` in JSON. If that cannot be written, the send fails.
    ///
    /// ```
    /// #[derive(serde::Serialize)]
    /// struct Paid {
    ///     cents: u64,
    /// }
    ///
    /// let message = liftmq::Message::json("orders", &Paid { cents: 350 });
    /// assert_eq!(message.body(), br#"{"cents":350}"#);
    /// ```
    pub fn json(topic: impl AsRef<str>, value: &(impl Serialize + ?Sized)) -> Self {
        match serde_json::to_vec(value) {
            Ok(body) => Self::new(topic, body),
            Err(error) => Self::new(topic, "").flawed(format!("the body cannot be written as JSON: {error}")),
        }
    }

    /// Sets the one tag that subscriptions filter on.
    #[inline]
    pub fn tag(self, tag: impl AsRef<str>) -> Self {
        self.with_system(key::TAG, "the tag", tag.as_ref())
    }

    /// Adds a key by which the broker can find the message. It must hold no space.
    #[inline]
    pub fn key(mut self, key: impl AsRef<str>) -> Self {
        self.add_key(key.as_ref());
        self
    }

    fn add_key(&mut self, key: &str) {
        if key.is_empty() || key.as_bytes().contains(&b' ') {
            return self
                .note_flaw(format!("the key {key:?} is empty or holds a space, which separates keys"));
        }
        match self.properties.get(key::KEYS).map(|earlier| format!("{earlier} {key}")) {
            Some(keys) => self.set_system(key::KEYS, "a key", &keys),
            None => self.set_system(key::KEYS, "a key", key),
        }
    }

    /// Sets a property of the application's own. Name and value must not be empty or hold the
    /// bytes 1 or 2, and the name must not be one of RocketMQ's.
    #[inline]
    pub fn property(mut self, name: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.add_property(name.as_ref(), value.as_ref());
        self
    }

    /// The builders work in place, as each move of a message is a copy of it.
    fn add_property(&mut self, name: &str, value: &str) {
        let flaw = if name.is_empty() || value.is_empty() {
            "has an empty name or value, which the broker would drop"
        } else if properties::has_separator(name) || properties::has_separator(value) {
            "holds the byte 0x01 or 0x02, which separate properties"
        } else if properties::is_system(name) {
            "is reserved by RocketMQ"
        } else {
            return self.properties.set(name, value);
        };
        self.note_flaw(format!("the property {name:?} {flaw}"));
    }

    /// Keeps this message in order with others of the same key, in the queue that Java's
    /// `SelectMessageQueueByHash` picks for a `String`, `Integer` or `Long`.
    pub fn order_key<'a>(mut self, key: impl Into<OrderKey<'a>>) -> Self {
        let OrderKey { text, hash } = key.into();
        self.order_hash = Some(hash);
        let mut digits = itoa::Buffer::new();
        let text = match &text {
            KeyText::Borrowed(text) => text,
            KeyText::Owned(text) => text.as_str(),
            KeyText::Integer(integer) => digits.format(*integer),
        };
        self.with_system(key::ORDER_KEY, "the order key", text)
    }

    /// Sets an integer that RocketMQ passes on and does not read.
    pub fn flag(mut self, flag: i32) -> Self {
        self.options_mut().flag = flag;
        self
    }

    /// Delays delivery by one of the broker's levels, 1 to 18: by default 1 s, 5 s, 10 s, 30 s,
    /// each minute to 10 min, 20 min, 30 min, 1 h and 2 h.
    pub fn delay_level(self, level: u8) -> Self {
        if !(1..=MAX_DELAY_LEVEL).contains(&level) {
            return self.flawed(format!("the delay level {level} is not from 1 to {MAX_DELAY_LEVEL}"));
        }
        self.with_delay(Kind::Delayed, key::DELAY_LEVEL, level.into())
    }

    /// Delivers no sooner than `delay` after the broker stores it. Needs a 5.x broker.
    pub fn deliver_after(self, delay: Duration) -> Self {
        // Beyond any broker's limit, so it is still refused, but cannot overflow there into the past.
        self.with_delay(Kind::Timed, key::TIMER_DELAY_MS, clock::millis(delay).min(i64::MAX / 2))
    }

    /// Delivers no sooner than `time`, by the broker's clock. Needs a 5.x broker.
    pub fn deliver_at(self, time: SystemTime) -> Self {
        self.with_delay(Kind::Timed, key::TIMER_DELIVER_MS, clock::epoch_millis(time))
    }

    /// Has POP deliver it ahead of messages with a lower priority, on a topic of type `PRIORITY`. Such a topic
    /// has one level for each of a broker's queues, from 0, and a higher number counts as the top level.
    /// Needs a broker from 5.4.
    pub fn priority(self, priority: u16) -> Self {
        self.with_kind(Kind::Priority).with_system(key::PRIORITY, "the priority", &priority.to_string())
    }

    /// Sends it to a lite topic: a named queue within a topic of type `LITE`, which is made on first use and
    /// keeps its messages in order. Needs a broker from 5.5.
    pub fn lite_topic(mut self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        if let Err(error) = check_lite_topic(name) {
            return self.flawed(error.to_string());
        }
        self.order_hash = Some(java::string_hash(name));
        self.with_kind(Kind::Lite).with_system(key::LITE_TOPIC, "the lite topic", name)
    }

    /// Replaces the producer's time-out for this send. It includes any wait for room.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options_mut().timeout = Some(timeout);
        self
    }

    /// Sends to this queue and no other, whatever the selector or order key.
    pub fn queue(mut self, queue: Queue) -> Self {
        self.options_mut().queue = Some(queue);
        self
    }

    /// Picks the queue with `selector`, ahead of the order key and the producer's selector.
    pub fn selector(mut self, selector: impl QueueSelector) -> Self {
        self.options_mut().selector = Some(Arc::new(selector));
        self
    }

    /// Replaces the body, as a [`Hook`](crate::Hook) might.
    pub fn set_body(&mut self, body: impl Into<Bytes>) {
        self.body = body.into();
    }

    /// [`property`](Self::property), in place.
    pub fn set_property(&mut self, name: impl AsRef<str>, value: impl AsRef<str>) {
        self.add_property(name.as_ref(), value.as_ref());
    }

    /// The topic, without any namespace.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The body as given, never compressed.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The body as a shared handle, without a copy.
    pub fn body_bytes(&self) -> Bytes {
        self.body.clone()
    }

    /// The id, which is set by the first send and kept by later ones.
    pub fn id(&self) -> Option<&str> {
        self.id.is_set().then(|| self.id.as_str())
    }

    /// The tag.
    pub fn get_tag(&self) -> Option<&str> {
        self.get_property(key::TAG)
    }

    /// The keys.
    pub fn get_keys(&self) -> impl Iterator<Item = &str> {
        self.get_property(key::KEYS).into_iter().flat_map(|keys| keys.split(' '))
    }

    /// The order key; an integer is in decimal.
    pub fn get_order_key(&self) -> Option<&str> {
        self.ordering_key().filter(|_| self.kind() != Kind::Lite)
    }

    /// The order key or the lite topic. It keeps its place among the messages that have the same.
    pub(crate) fn ordering_key(&self) -> Option<&str> {
        let name = if self.kind() == Kind::Lite { key::LITE_TOPIC } else { key::ORDER_KEY };
        self.order_hash.map(|_| self.get_property(name).unwrap_or_default())
    }

    /// Why it cannot be sent on any wire. Only a message with options can have such a flaw.
    pub(crate) fn flaw(&self) -> Option<&str> {
        let options = self.options.as_ref()?;
        let has_order_key = || self.get_property(key::ORDER_KEY).is_some();
        match options.kind {
            _ if options.flaw.is_some() => options.flaw.as_deref(),
            Kind::Priority | Kind::Lite if has_order_key() => {
                Some("a message with a priority or a lite topic cannot also have an order key")
            }
            Kind::Lite if options.queue.is_some() || options.selector.is_some() => {
                Some("a lite topic has its own queue, so it takes no `queue` or `selector`")
            }
            _ => None,
        }
    }

    /// What it has that a gRPC proxy would ignore.
    pub(crate) fn remoting_only(&self) -> Option<&'static str> {
        if self.get_order_key() == Some("") {
            return Some("an empty order key");
        }
        match self.options.as_deref()? {
            SendOptions { kind: Kind::Reply, .. } => Some("a reply"),
            SendOptions { kind: Kind::Delayed, .. } => Some("`delay_level`, unlike `deliver_after`,"),
            SendOptions { queue: Some(_), .. } => Some("sending to a given `queue`"),
            SendOptions { selector: Some(_), .. } => Some("a `selector`"),
            SendOptions { flag, .. } => (*flag != 0).then_some("a message's `flag`"),
        }
    }

    /// One property.
    pub fn get_property(&self, name: &str) -> Option<&str> {
        self.properties.get(name)
    }

    /// The application's own properties.
    pub fn get_properties(&self) -> impl Iterator<Item = (&str, &str)> {
        properties::iter(self.properties.as_bytes()).filter(|(name, _)| !properties::is_system(name))
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.options.as_ref().map_or(Kind::Plain, |options| options.kind)
    }

    #[inline]
    pub(crate) fn get_flag(&self) -> i32 {
        self.options.as_ref().map_or(0, |options| options.flag)
    }

    pub(crate) fn options_mut(&mut self) -> &mut SendOptions {
        self.options.get_or_insert_default()
    }

    #[inline]
    pub(crate) fn with_system(mut self, name: &str, what: &str, value: &str) -> Self {
        self.set_system(name, what, value);
        self
    }

    #[inline]
    fn set_system(&mut self, name: &str, what: &str, value: &str) {
        if properties::has_separator(value) {
            return self.note_flaw(format!("{what} holds the byte 0x01 or 0x02, which separate properties"));
        }
        self.properties.set(name, value);
    }

    /// The last delay set wins.
    fn with_delay(mut self, kind: Kind, name: &str, value: i64) -> Self {
        if self.kind() == Kind::Reply {
            return self.flawed("a reply cannot be delayed".to_owned());
        }
        let delays = [key::DELAY_LEVEL, key::TIMER_DELAY_MS, key::TIMER_DELIVER_MS];
        self.properties.retain(&|name| !delays.contains(&name));
        self.with_kind(kind).with_system(name, "the delay", &value.to_string())
    }

    /// A broker would honour only one of two kinds, and drop the other in silence.
    fn with_kind(mut self, kind: Kind) -> Self {
        let is_delay = |kind| matches!(kind, Kind::Delayed | Kind::Timed);
        let before = std::mem::replace(&mut self.options_mut().kind, kind);
        if before == Kind::Plain || before == kind || (is_delay(before) && is_delay(kind)) {
            return self;
        }
        self.flawed(
            "a message can be only one of these: delayed, a reply, of a priority, in a lite topic".into(),
        )
    }

    pub(crate) fn flawed(mut self, flaw: String) -> Self {
        self.note_flaw(flaw);
        self
    }

    #[cold]
    fn note_flaw(&mut self, flaw: String) {
        self.options_mut().flaw.get_or_insert(flaw);
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("topic", &self.topic)
            .field("id", &self.id())
            .field("body_len", &self.body.len())
            .field("properties", &properties::iter(self.properties.as_bytes()).collect::<Vec<_>>())
            .finish()
    }
}
