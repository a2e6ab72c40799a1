use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use liftmq::Client;

use super::{Bus, Node};
use crate::model::{Error, Message, NodeEvent};
use crate::transport::{Interceptor, Settings};

/// Describes a node of a [`Bus`], and starts it.
#[must_use]
pub struct BusBuilder {
    settings: Settings,
    client: Option<Client>,
    name_server: Option<String>,
    #[cfg(feature = "webhooks")]
    webhooks: Option<crate::webhooks::WebhookSettings>,
}

impl BusBuilder {
    pub(super) fn new(app: String) -> Self {
        Self {
            settings: Settings::new(app),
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

    /// Limits the whole of [`shutdown`](Bus::shutdown). Handlers get all of it but about the last second,
    /// or the last quarter if that is less. Default: 10 s.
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

    /// Creates topics only on the brokers of this cluster. Default: the clusters that have the bus's
    /// topics already, and for a new bus all that the name servers list.
    pub fn cluster(mut self, name: impl Into<String>) -> Self {
        self.settings.cluster = Some(name.into());
        self
    }

    /// Receives background events, one at a time, instead of having them logged. It must not block.
    pub fn on_event(mut self, listener: impl Fn(NodeEvent) + Send + Sync + 'static) -> Self {
        self.settings.on_event = Some(Arc::new(listener));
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

    /// Joins the bus, and returns once this node knows the others and can be reached. One broker
    /// that answers is enough.
    ///
    /// Dropping the future shuts down whatever it had started.
    pub async fn start(self) -> Result<Bus, Error> {
        self.settings.check()?;
        let client = match (self.client, self.name_server) {
            (Some(client), _) => Ok(client),
            (None, Some(addresses)) => Client::builder().name_server(addresses).build(),
            (None, None) => Client::builder().build(),
        };

        let bus = Bus::owning(Node::open(self.settings, client.map_err(Error::client)?).await?);
        let joined = async {
            #[cfg(feature = "webhooks")]
            if let Some(webhooks) = self.webhooks {
                return bus.node.join_with(webhooks).await;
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
