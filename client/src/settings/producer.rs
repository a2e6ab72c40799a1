//! A producer's settings.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::compression::Codec;

use super::Settings;
use crate::model::{Checker, Kind, Listener, Message, QueueSelector};

#[derive(Clone)]
pub(crate) struct ProducerOptions {
    pub topics: Vec<String>,
    pub selector: Option<Arc<dyn QueueSelector>>,
    pub timeout: Duration,
    pub attempt_timeout: Option<Duration>,
    pub retries: u32,
    pub retry_unknown: bool,
    pub slow_broker_threshold: Duration,
    pub codec: Option<Codec>,
    pub compression_threshold: usize,
    pub max_body_size: usize,
    pub batching: bool,
    pub max_batch_messages: usize,
    pub max_batch_bytes: usize,
    pub max_pending_messages: usize,
    /// Whether that limit grows by what is on its way to distant brokers. It does unless it was set.
    pub allows_for_distance: bool,
    pub max_pending_bytes: usize,
    pub auto_create_queues: u16,
    pub shutdown_timeout: Duration,
    /// How many gRPC proxies were given. On remoting there are none.
    pub proxies: usize,
}

pub(crate) struct ProducerConfig {
    pub settings: Settings,
    pub listener: Listener,
    /// The name on the wire.
    pub group: String,
    pub options: ProducerOptions,
    pub checker: Option<Checker>,
}

const MEBIBYTE: usize = 1024 * 1024;

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            topics: Vec::new(),
            selector: None,
            timeout: Duration::from_secs(3),
            attempt_timeout: None,
            retries: 2,
            retry_unknown: true,
            slow_broker_threshold: Duration::from_millis(500),
            codec: Some(Codec::Zlib),
            compression_threshold: 4096,
            max_body_size: 4 * MEBIBYTE,
            batching: true,
            max_batch_messages: 1024,
            max_batch_bytes: MEBIBYTE / 4,
            max_pending_messages: 16_384,
            allows_for_distance: true,
            max_pending_bytes: 32 * MEBIBYTE,
            auto_create_queues: 4,
            shutdown_timeout: Duration::from_secs(30),
            proxies: 0,
        }
    }
}

impl ProducerOptions {
    #[inline]
    pub fn is_grpc(&self) -> bool {
        cfg!(feature = "grpc") && self.proxies > 0
    }

    /// A proxy puts a batch into any queue, whatever its messages' order keys.
    #[inline]
    pub fn may_batch(&self, message: &Message) -> bool {
        message.kind() == Kind::Plain && !(self.is_grpc() && message.order_hash.is_some())
    }
    #[inline]
    pub fn codec_for(&self, message: &Message) -> Option<Codec> {
        self.codec.filter(|_| message.body.len() >= self.compression_threshold)
    }

    #[inline]
    pub fn timeout_of(&self, message: &Message) -> Duration {
        message.options.as_ref().and_then(|options| options.timeout).unwrap_or(self.timeout)
    }
}
