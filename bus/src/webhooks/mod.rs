//! POSTs events to URLs. [`Webhooks`] has an example.

mod definition;
mod endpoint;
mod file;
mod gate;
mod http;
mod intake;
mod policy;
mod seal;
mod sender;
mod settings;
mod signature;
mod store;
mod table;
mod webhook;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use definition::Definition;
pub(crate) use intake::start;
pub use policy::DestinationPolicy;
pub use settings::WebhookSettings;
pub use signature::{generate_secret, verify};
pub(crate) use store::Store;
use table::{Changes, MAX_WEBHOOKS};
use tokio_util::sync::DropGuard;
pub use webhook::{NewWebhook, Query, Webhook};

use crate::model::{Error, ErrorKind, Result, clock, pattern, within};

const LONGEST_OVERLAP: Duration = Duration::from_secs(30 * 86_400);

/// The webhooks of a bus, which all its nodes share.
///
/// Each call sees what any node had done before it began. One that changes something, and fails or is
/// dropped, may have taken effect all the same.
///
/// ```
/// use liftmq_bus::Bus;
/// use liftmq_bus::webhooks::{NewWebhook, Query, WebhookSettings, generate_secret};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let (name_server, key) = (cluster.name_server(), [7; 32]);
/// let bus = Bus::builder("api").name_server(name_server).webhooks(WebhookSettings::new(key)).start().await?;
/// let webhooks = bus.webhooks()?;
///
/// let secret = generate_secret(); // for the receiver
/// let hook = NewWebhook::new("https://ops.example/vms", "/vm/{id}/state").standard_secret(&secret);
/// let hook = webhooks.create(hook).await?;
/// assert_eq!(webhooks.query(&Query::new().matching("/vm/42/state")).await?, [hook.clone()]);
/// assert!(webhooks.delete(&hook.id).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Webhooks {
    store: Arc<Store>,
    _keeps_running: Option<Arc<DropGuard>>,
}

impl Webhooks {
    pub(crate) fn new(store: Arc<Store>, keeps_running: Option<Arc<DropGuard>>) -> Self {
        Self { store, _keeps_running: keeps_running }
    }

    /// Adds a webhook, which gets every matching event fired after this returns.
    ///
    /// A host name is judged by the [`DestinationPolicy`] at each delivery, and an address also here.
    pub async fn create(&self, webhook: NewWebhook) -> Result<Webhook, Error> {
        let definition = webhook.checked(&self.store.settings.policy)?;
        self.catch_up().await?;
        if self.store.hooks().len() >= MAX_WEBHOOKS {
            return Err(Error::new(ErrorKind::Full, format!("a bus has at most {MAX_WEBHOOKS} webhooks")));
        }
        if definition.is_standard {
            self.store.transport.ensure_topics(&[(&self.store.topics.standard_retries, 1)]).await?;
        }
        let created = Webhook::of(&definition);
        self.store.put(definition).await.map(|()| created)
    }

    /// All webhooks, oldest first.
    pub async fn list(&self) -> Result<Vec<Webhook>, Error> {
        self.query(&Query::new()).await
    }

    /// The webhook with this id.
    pub async fn get(&self, id: &str) -> Result<Option<Webhook>, Error> {
        self.catch_up().await?;
        Ok(self.store.hook(id).map(|hook| Webhook::of(&hook.definition)))
    }

    /// The webhooks that meet every condition of `query`, oldest first.
    pub async fn query(&self, query: &Query) -> Result<Vec<Webhook>, Error> {
        let path = query.path.as_deref().map(pattern::segments).transpose()?;
        self.catch_up().await?;
        let mut hooks = self.store.hooks();
        hooks.retain(|hook| path.as_ref().is_none_or(|path| hook.target.pattern.capture(path).is_some()));
        let mut found: Vec<_> = hooks.iter().map(|hook| Webhook::of(&hook.definition)).collect();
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
        self.store.change(&Changes::new([], deleted)).await.map(|()| true)
    }

    /// Gives a [standard](NewWebhook::standard_secret) webhook a new secret, and returns whether the
    /// webhook was there.
    ///
    /// For `overlap`, of at most 30 days, each request has two signatures, so the receiver can change to
    /// the new secret at any time meanwhile. A secret from before the one that this replaces ends at once.
    pub async fn rotate_secret(&self, id: &str, secret: &str, overlap: Duration) -> Result<bool, Error> {
        signature::check_standard(secret)?;
        within("overlap", overlap, Duration::ZERO..=LONGEST_OVERLAP)?;
        self.update(id, |definition| match definition.is_standard {
            true => Ok(definition.rotated(secret, overlap)),
            false => {
                Err(Error::invalid("only a standard webhook's secret can be rotated; create a new webhook"))
            }
        })
        .await
    }

    /// Has a [disabled](Webhook::disabled) webhook get events again, and returns whether it was there.
    pub async fn enable(&self, id: &str) -> Result<bool, Error> {
        self.update(id, |definition| Ok(definition.switched(None))).await
    }

    async fn update(&self, id: &str, change: impl FnOnce(&Definition) -> Result<Definition>) -> Result<bool> {
        self.catch_up().await?;
        let Some(hook) = self.store.hook(id) else { return Ok(false) };
        self.store.put(change(&hook.definition)?).await.map(|()| true)
    }

    async fn catch_up(&self) -> Result<()> {
        self.store.transport.tasks.check_open()?;
        self.store.catch_up().await.map(drop)
    }
}

impl fmt::Debug for Webhooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhooks").field("bus", &self.store.transport.settings.bus).finish_non_exhaustive()
    }
}
