use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use liftmq::Client;

use crate::error::{Error, Result};
use crate::intercept::Chain;
use crate::node::Node;
use crate::presence::LEASES;
use crate::{Bus, Interceptor, Message, names};

pub(crate) const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(86_400);

pub(crate) struct Settings {
    pub bus: String,
    pub app: String,
    pub node: String,
    pub lease: Duration,
    pub call_timeout: Duration,
    pub send_timeout: Duration,
    pub shutdown_timeout: Duration,
    pub max_waiting_calls: usize,
    pub queues: u32,
    pub creates_topics: bool,
    pub interceptors: Chain,
}

/// Describes a node of a [`Bus`], and starts it.
#[must_use]
pub struct BusBuilder {
    settings: Settings,
    client: Option<Client>,
    name_server: Option<String>,
    #[cfg(feature = "webhooks")]
    webhooks: Option<crate::webhooks::WebhookSettings>,
}

pub(crate) fn within<T: PartialOrd + fmt::Debug>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "`{name}` is {value:?}, and must be from {:?} to {:?}",
        range.start(),
        range.end()
    )))
}

impl BusBuilder {
    pub(crate) fn new(app: String) -> Self {
        let settings = Settings {
            bus: "bus".to_owned(),
            node: format!("node-{:012x}", rand::random::<u64>() >> 16),
            app,
            lease: Duration::from_secs(10),
            call_timeout: Duration::from_secs(30),
            send_timeout: Duration::from_secs(10),
            shutdown_timeout: Duration::from_secs(10),
            max_waiting_calls: 65_536,
            queues: 8,
            creates_topics: true,
            interceptors: Chain::default(),
        };
        Self {
            settings,
            client: None,
            name_server: None,
            #[cfg(feature = "webhooks")]
            webhooks: None,
        }
    }

    /// Sets the name servers, as `HOST:PORT`, joined by `;` if several. Default: `NAMESRV_ADDR`.
    pub fn name_server(mut self, addresses: impl Into<String>) -> Self {
        (self.name_server, self.client) = (Some(addresses.into()), None);
        self
    }

    /// Takes all connection settings from `client` instead: credentials, TLS, a namespace.
    pub fn client(mut self, client: &Client) -> Self {
        self.client = Some(client.clone());
        self
    }

    /// Names the bus. Its topics start with this, so buses on one cluster stay apart. Default: `bus`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.bus = name.into();
        self
    }

    /// Names this node, for addressing and for its place on hash rings. Of two live nodes with one
    /// name, the later started replaces the other. Default: a random name.
    pub fn node(mut self, name: impl Into<String>) -> Self {
        self.settings.node = name.into();
        self
    }

    /// Sets how long after its last heartbeat this node counts as dead: 200 ms to 5 min. Default: 10 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// Sets how long a call waits, unless its [`Address`](crate::Address) says. Default: 30 s.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.settings.call_timeout = timeout;
        self
    }

    /// Sets how long the brokers get to store a message, and to show that this node is there. Default: 10 s.
    pub fn send_timeout(mut self, timeout: Duration) -> Self {
        self.settings.send_timeout = timeout;
        self
    }

    /// Sets how long [`shutdown`](Bus::shutdown) waits for handlers. Default: 10 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.settings.shutdown_timeout = timeout;
        self
    }

    /// Limits the calls and sends that are under way; one more fails at once. Default: 65,536.
    pub fn max_waiting_calls(mut self, count: usize) -> Self {
        self.settings.max_waiting_calls = count;
        self
    }

    /// Sets the queues on each broker of the job and publication topics that this node creates. A queue
    /// feeds one node of an application at a time. Default: 8.
    pub fn queues(mut self, queues: u32) -> Self {
        self.settings.queues = queues;
        self
    }

    /// Whether to create missing topics and groups, rather than name the topics in an error. Default: true.
    pub fn create_topics(mut self, create: bool) -> Self {
        self.settings.creates_topics = create;
        self
    }

    /// Adds an interceptor for all messages. Interceptors run in the order added.
    pub fn interceptor(mut self, interceptor: impl Interceptor) -> Self {
        self.settings.interceptors.add(None, Arc::new(interceptor));
        self
    }

    /// Adds an interceptor for messages of one type, and for the replies to them.
    pub fn interceptor_for<M: Message>(mut self, interceptor: impl Interceptor) -> Self {
        self.settings.interceptors.add(Some(M::NAME), Arc::new(interceptor));
        self
    }

    /// Has this node manage and deliver [webhooks](crate::webhooks).
    #[cfg(feature = "webhooks")]
    pub fn webhooks(mut self, settings: crate::webhooks::WebhookSettings) -> Self {
        self.webhooks = Some(settings);
        self
    }

    /// Joins the bus, and returns once this node knows the others and can be reached.
    ///
    /// Dropping the future shuts down whatever it had started.
    pub async fn start(self) -> Result<Bus, Error> {
        let settings = self.settings;
        names::check("bus name", &settings.bus)?;
        names::check("application name", &settings.app)?;
        names::check("node name", &settings.node)?;
        within("lease", settings.lease, LEASES)?;
        within("call_timeout", settings.call_timeout, TIMEOUTS)?;
        within("send_timeout", settings.send_timeout, TIMEOUTS)?;
        within("shutdown_timeout", settings.shutdown_timeout, TIMEOUTS)?;
        within("max_waiting_calls", settings.max_waiting_calls, 1..=usize::MAX)?;
        within("queues", settings.queues, 1..=1024)?;
        let client = match (self.client, self.name_server) {
            (Some(client), _) => Ok(client),
            (None, Some(addresses)) => Client::builder().name_server(addresses).build(),
            (None, None) => Client::builder().build(),
        };

        let bus = Bus::owning(Node::open(settings, client.map_err(Error::client)?).await?);
        let joined = async {
            #[cfg(feature = "webhooks")]
            if let Some(webhooks) = self.webhooks {
                return crate::webhooks::join_with(&bus.node, webhooks).await;
            }
            bus.node.join(&[]).await
        };
        match Box::pin(joined).await {
            Ok(()) => Ok(bus),
            Err(error) => {
                let _ = bus.shutdown().await;
                Err(error)
            }
        }
    }
}

impl fmt::Debug for BusBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { bus, app, node, .. } = &self.settings;
        let mut shown = f.debug_struct("BusBuilder");
        shown.field("name", bus).field("app", app).field("node", node).finish_non_exhaustive()
    }
}
