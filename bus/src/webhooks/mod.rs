//! POSTs events to URLs. [`Webhooks`] has an example.

mod definition;
mod deliver;
mod file;
mod gate;
mod http;
mod policy;
mod seal;
mod settings;
mod store;
mod table;

use std::fmt;
use std::sync::Arc;

pub use definition::{NewWebhook, Query, Webhook};
pub use policy::DestinationPolicy;
pub use seal::verify;
pub use settings::WebhookSettings;
pub(crate) use store::Store;
use table::{Changes, MAX_WEBHOOKS};

use crate::error::{Error, ErrorKind, Result};
use crate::events::pattern;
use crate::node::Node;
use crate::{Bus, clock};

/// Joins the bus as a node that manages and delivers webhooks.
pub(crate) async fn join_with(node: &Arc<Node>, settings: WebhookSettings) -> Result<()> {
    let store = Arc::new(Store::new(&node.settings.bus, settings).await?);
    let topics = &store.topics;
    node.join(&[(&topics.definitions, 1), (&topics.retries, 1), (&topics.dead_letters, 1)]).await?;
    store.start(node).await?;
    deliver::start(node, &store).await?;
    node.webhooks.get_or_init(|| store);
    Ok(())
}

/// The webhooks of a bus, which all its nodes share.
///
/// Each call sees what any node had done before it began. One that changes something, and fails or is
/// dropped, may have taken effect all the same.
///
/// ```
/// use liftmq_bus::Bus;
/// use liftmq_bus::webhooks::{NewWebhook, Query, WebhookSettings};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let (name_server, key) = (cluster.name_server(), [7; 32]);
/// let bus = Bus::builder("api").name_server(name_server).webhooks(WebhookSettings::new(key)).start().await?;
/// let webhooks = bus.webhooks()?;
///
/// let hook = NewWebhook::new("https://ops.example/vms", "/vm/{id}/state").secret("shared with ops");
/// let hook = webhooks.create(hook).await?;
/// assert_eq!(webhooks.query(&Query::new().matching("/vm/42/state")).await?, [hook.clone()]);
/// assert!(webhooks.delete(&hook.id).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Webhooks {
    bus: Bus,
    store: Arc<Store>,
}

impl Bus {
    /// The bus's webhooks. Fails unless this node was built with [`webhooks`](crate::BusBuilder::webhooks).
    pub fn webhooks(&self) -> Result<Webhooks, Error> {
        let store = self.node.webhooks.get().cloned();
        let store = store.ok_or_else(|| Error::invalid("this node was built without `webhooks`"))?;
        Ok(Webhooks { bus: self.clone(), store })
    }
}

impl Webhooks {
    /// Adds a webhook, which gets every matching event fired after this returns.
    ///
    /// A host name is judged by the [`DestinationPolicy`] at each delivery, and an address also here.
    pub async fn create(&self, webhook: NewWebhook) -> Result<Webhook, Error> {
        let definition = webhook.checked(&self.store.settings.policy)?;
        self.catch_up().await?;
        if self.store.hooks().len() >= MAX_WEBHOOKS {
            return Err(Error::new(ErrorKind::Full, format!("a bus has at most {MAX_WEBHOOKS} webhooks")));
        }
        let created = definition.describe();
        self.store
            .change(&self.bus.node, &Changes { webhooks: vec![definition], ..Changes::default() })
            .await?;
        Ok(created)
    }

    /// All webhooks, oldest first.
    pub async fn list(&self) -> Result<Vec<Webhook>, Error> {
        self.query(&Query::new()).await
    }

    /// The webhook with this id.
    pub async fn get(&self, id: &str) -> Result<Option<Webhook>, Error> {
        self.catch_up().await?;
        Ok(self.store.hook(id).map(|hook| hook.definition.describe()))
    }

    /// The webhooks that meet every condition of `query`, oldest first.
    pub async fn query(&self, query: &Query) -> Result<Vec<Webhook>, Error> {
        let path = query.path.as_deref().map(pattern::segments).transpose()?;
        self.catch_up().await?;
        let mut hooks = self.store.hooks();
        hooks.retain(|hook| path.as_ref().is_none_or(|path| hook.pattern.capture(path).is_some()));
        let mut found: Vec<_> = hooks.iter().map(|hook| hook.definition.describe()).collect();
        found.retain(|hook| query.admits(hook));
        found.sort_by_key(|hook| hook.created_at);
        Ok(found)
    }

    /// Removes a webhook and drops its pending retries. Returns whether it was there.
    pub async fn delete(&self, id: &str) -> Result<bool, Error> {
        if self.get(id).await?.is_none() {
            return Ok(false);
        }
        let deleted = [(id.to_owned(), clock::now())].into();
        self.store.change(&self.bus.node, &Changes { deleted, ..Changes::default() }).await.map(|()| true)
    }

    async fn catch_up(&self) -> Result<()> {
        self.bus.node.check_open()?;
        self.store.catch_up(&self.bus.node).await.map(drop)
    }
}

impl fmt::Debug for Webhooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Webhooks").field(&self.bus).finish()
    }
}
