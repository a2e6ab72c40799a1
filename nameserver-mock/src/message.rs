use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::properties::{self, key};

const MAX_DECOMPRESSED: usize = 64 << 20;

/// A message as a broker holds it.
///
/// ```
/// use liftmq_nameserver_mock::MockCluster;
/// # use liftmq_remoting::{protocol::command::SendMessage, transport::*};
/// # use std::{sync::Arc, time::Duration};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cluster = MockCluster::start().await?;
/// cluster.create_topic("orders", 1);
/// # struct Idle;
/// # impl Handler for Idle {}
/// # let (zero, address) = (Some(0), cluster.broker("broker-a").address().to_string());
/// # let send = SendMessage {
/// #     topic: "orders".into(), body: "paid".into(), properties: "TAGS\u{1}eu".into(),
/// #     queue_id: zero, sys_flag: zero, flag: zero, born_timestamp: Some(0), ..Default::default()
/// # };
/// # let connection = Endpoint::new(Arc::new(Idle)).connect(Arc::new(TcpDial), address.into());
/// # connection.call(&send, tokio::time::Instant::now() + Duration::from_secs(60)).await?;
///
/// // After the code under test has sent one:
/// let message = &cluster.messages("orders")[0];
/// assert_eq!(message.body(), "paid");
/// assert_eq!(message.tag(), Some("eu"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct StoredMessage {
    pub(crate) broker: Arc<str>,
    pub(crate) record: Record,
}

impl StoredMessage {
    /// The name of the broker that holds it.
    pub fn broker(&self) -> &str {
        &self.broker
    }

    /// The topic that holds it.
    pub fn topic(&self) -> &str {
        self.record.topic()
    }

    /// Its queue on that broker.
    pub fn queue_id(&self) -> u32 {
        self.record.queue_id().unsigned_abs()
    }

    /// Its place in the queue.
    pub fn offset(&self) -> u64 {
        self.record.queue_offset().unsigned_abs()
    }

    /// The id that its producer gave it, which retries keep.
    pub fn id(&self) -> Option<&str> {
        self.property(key::UNIQUE_ID)
    }

    /// The body, decompressed. One that is corrupt, or over 64 MiB when decompressed, comes as stored.
    pub fn body(&self) -> Bytes {
        let codec = Codec::of(self.record.sys_flag()).ok().flatten();
        let plain = codec.and_then(|codec| codec.decompress(self.record.body(), MAX_DECOMPRESSED).ok());
        plain.map_or_else(|| self.record.shared_body(), Bytes::from)
    }

    /// Whether its producer compressed the body.
    pub fn is_compressed(&self) -> bool {
        Codec::of(self.record.sys_flag()) != Ok(None)
    }

    /// Its tag.
    pub fn tag(&self) -> Option<&str> {
        self.property(key::TAG)
    }

    /// The keys by which it can be looked up.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.property(key::KEYS).unwrap_or_default().split(' ').filter(|key| !key.is_empty())
    }

    /// The key whose messages keep their order.
    pub fn order_key(&self) -> Option<&str> {
        self.property(key::ORDER_KEY)
    }

    /// One property, the application's or RocketMQ's own.
    pub fn property(&self, name: &str) -> Option<&str> {
        self.record.property(name)
    }

    /// The application's own properties, by name.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all_properties().into_iter().filter(|(name, _)| !properties::is_system(name))
    }

    /// RocketMQ's own properties, by name.
    pub fn system_properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all_properties().into_iter().filter(|(name, _)| properties::is_system(name))
    }

    fn all_properties(&self) -> BTreeMap<&str, &str> {
        properties::iter(self.record.properties()).collect()
    }

    /// How often consumers have failed it.
    pub fn reconsume_times(&self) -> u32 {
        self.record.reconsume_times().try_into().unwrap_or(0)
    }
}

impl fmt::Debug for StoredMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredMessage")
            .field("broker", &self.broker())
            .field("topic", &self.topic())
            .field("queue_id", &self.queue_id())
            .field("offset", &self.offset())
            .field("properties", &self.all_properties())
            .field("stored_body_size", &self.record.body().len())
            .finish()
    }
}
