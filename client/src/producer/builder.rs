use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::{MAX_FRAME_SIZE, batch};

use super::{DefaultProducer, Inner};
use crate::instance::Lifecycle;
use crate::model::{BoxError, Checker, Error, Listener, QueueSelector, Received, Verdict};
use crate::settings::{ProducerConfig, ProducerOptions, Settings, positive};

const MEBIBYTE: usize = 1024 * 1024;
/// What a frame holds beside the largest header.
const MAX_BODY_LIMIT: usize = MAX_FRAME_SIZE - MEBIBYTE / 2;
/// A broker's default limit, which it applies to a whole batch.
const MAX_BATCH_BYTES: usize = 4 * MEBIBYTE;

/// How large bodies are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    None,
    /// Every RocketMQ client reads it.
    #[default]
    Zlib,
    /// The fastest. Java reads it from 4.9.4, and Go does not.
    Lz4,
    /// Java reads it from 4.9.4, and Go does not.
    Zstd,
}

/// Builds a [`DefaultProducer`].
#[derive(Clone)]
#[must_use]
pub struct ProducerBuilder {
    settings: Settings,
    listener: Listener,
    group: String,
    options: ProducerOptions,
    checker: Option<Checker>,
}

impl ProducerBuilder {
    pub(super) fn new(group: String) -> Self {
        Self {
            settings: Settings::default(),
            listener: Listener::default(),
            group,
            options: ProducerOptions::default(),
            checker: None,
        }
    }

    service_settings!();

    /// Declares a topic, so that `start` finds its route and connects to its brokers, or fails.
    /// Other topics are looked up on their first send.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.options.topics.push(topic.into());
        self
    }

    /// Picks the queue of each message that has no queue, selector or order key of its own.
    /// By default such messages take their queue a batch at a time, evenly over time.
    pub fn selector(mut self, selector: impl QueueSelector) -> Self {
        self.options.selector = Some(Arc::new(selector));
        self
    }

    /// Decides the group's transactions that were left open, by this process or an earlier one. An
    /// error, a panic or taking over 30 s counts as [`Verdict::NotYet`]. Up to 8 checks run at once.
    ///
    /// Brokers ask only producers that they know, so declare the transactions' [`topic`](Self::topic)s.
    pub fn transaction_checker<F>(mut self, checker: impl Fn(Received) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Verdict, BoxError>> + Send + 'static,
    {
        self.checker = Some(Arc::new(move |message| Box::pin(checker(message))));
        self
    }

    /// Limits a whole send: waiting for room, finding the route, and all attempts. Default: 3 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Limits one attempt. By default, an attempt that could be repeated on another broker gets an
    /// equal share of the time left, and any other gets all of it.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.options.attempt_timeout = Some(timeout);
        self
    }

    /// Sets how often a failed attempt is repeated. Default: 2. Unless this is 0, a request that never
    /// left, or that a busy broker turned away, is repeated until the deadline and does not count.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.options.retries = retries;
        self
    }

    /// Whether to repeat an attempt that may have stored the message, at the risk of a duplicate
    /// with the same id. Default: true.
    pub fn retry_unknown(mut self, retry: bool) -> Self {
        self.options.retry_unknown = retry;
        self
    }

    /// Avoids a broker for a while after it takes this long to answer. Default: 500 ms.
    pub fn slow_broker_threshold(mut self, threshold: Duration) -> Self {
        self.options.slow_broker_threshold = threshold;
        self
    }

    /// Sets the codec for large bodies. It runs on the sender's task. Default: zlib.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.options.codec = match compression {
            Compression::None => None,
            Compression::Zlib => Some(Codec::Zlib),
            Compression::Lz4 => Some(Codec::Lz4),
            Compression::Zstd => Some(Codec::Zstd),
        };
        self
    }

    /// Compresses bodies of at least this many bytes, if that makes them smaller. Default: 4096.
    pub fn compression_threshold(mut self, bytes: usize) -> Self {
        self.options.compression_threshold = bytes;
        self
    }

    /// Refuses larger bodies, measured before compression. Default: 4 MiB, as on the broker. At most 15.5 MiB.
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        self.options.max_body_size = bytes;
        self
    }

    /// Turns automatic batching on or off. Default: on.
    pub fn batching(mut self, on: bool) -> Self {
        self.options.batching = on;
        self
    }

    /// Limits the messages in one request. Default: 1,024. At most 32,767.
    pub fn max_batch_messages(mut self, count: usize) -> Self {
        self.options.max_batch_messages = count;
        self
    }

    /// Limits a batch's size; a larger message goes alone. Default: 256 KiB. At most 4 MiB.
    pub fn max_batch_bytes(mut self, bytes: usize) -> Self {
        self.options.max_batch_bytes = bytes;
        self
    }

    /// Limits the sends that are accepted and not yet ended. Default: 16,384, and twice what the brokers
    /// answer in one round trip, so that distance does not limit the rate.
    ///
    /// One topic, or one chosen queue, takes no more than remains free, so at most half, and all
    /// that only one broker can take at most four fifths: a stuck one leaves room for the others.
    pub fn max_pending_messages(mut self, count: usize) -> Self {
        (self.options.max_pending_messages, self.options.allows_for_distance) = (count, false);
        self
    }

    /// Like [`max_pending_messages`](Self::max_pending_messages), for their bytes. Default: 32 MiB.
    /// A message larger than this is accepted when nothing else is pending.
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.options.max_pending_bytes = bytes;
        self
    }

    /// Sets the queues per broker of a topic that a send creates, on brokers that allow that.
    /// With 0, and over gRPC, a send to an unknown topic fails. Default: 4.
    pub fn auto_create_queues(mut self, queues: u16) -> Self {
        self.options.auto_create_queues = queues;
        self
    }

    /// Limits `shutdown`; sends still pending then fail. Default: 30 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.options.shutdown_timeout = timeout;
        self
    }

    /// Checks the settings. Nothing connects before `start`.
    pub fn build(self) -> Result<DefaultProducer, Error> {
        let Self { settings, listener, group, mut options, checker } = self;
        let settings = settings.checked()?;
        options.proxies = settings.proxies.len();
        if options.is_grpc() && options.selector.is_some() {
            return Err(Error::needs_remoting("a `selector`"));
        }
        if options.is_grpc() && options.codec.is_some_and(|codec| codec != Codec::Zlib) {
            return Err(Error::needs_remoting("`compression` other than zlib"));
        }
        let group = settings.namespace.group(&group)?;
        options.topics.iter().try_for_each(|topic| settings.namespace.topic(topic).map(drop))?;
        positive("timeout", options.timeout)?;
        options.attempt_timeout.map_or(Ok(()), |timeout| positive("attempt_timeout", timeout))?;
        positive("max_pending_messages", options.max_pending_messages)?;
        positive("max_pending_bytes", options.max_pending_bytes)?;
        for (setting, value, limit) in [
            ("max_body_size", options.max_body_size, MAX_BODY_LIMIT),
            ("max_batch_messages", options.max_batch_messages, batch::MAX_MESSAGES),
            ("max_batch_bytes", options.max_batch_bytes, MAX_BATCH_BYTES),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(Error::invalid(format!("`{setting}` is {value}, and must be from 1 to {limit}")));
            }
        }
        let config = Arc::new(ProducerConfig { settings, listener, group, options, checker });
        Ok(DefaultProducer(Arc::new(Inner { config, lifecycle: Lifecycle::new("producer") })))
    }
}

impl fmt::Debug for ProducerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProducerBuilder")
            .field("group", &self.group)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
