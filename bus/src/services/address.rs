use std::time::Duration;

use smol_str::SmolStr;

use super::Services;
use crate::model::{Error, ErrorKind, Origin, Result, names};

/// A service, and which of the nodes that offer it. A service's name converts to [`Address::any`].
///
/// ```
/// # use std::time::Duration;
/// let address = liftmq_bus::Address::owner("vm", "vm-42").timeout(Duration::from_secs(5));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) service: SmolStr,
    which: Which,
    pub(super) timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Which {
    Any,
    Local,
    Named(String),
    Owner(String),
}

impl Address {
    fn new(service: impl Into<String>, which: Which) -> Self {
        Self { service: service.into().into(), which, timeout: None }
    }

    /// A live node that offers the service, chosen at random from those where it is not busy.
    pub fn any(service: impl Into<String>) -> Self {
        Self::new(service, Which::Any)
    }

    /// This node. Like any request that a node makes of itself, it passes no broker.
    pub fn local(service: impl Into<String>) -> Self {
        Self::new(service, Which::Local)
    }

    /// The node with this name.
    pub fn node(service: impl Into<String>, node: impl Into<String>) -> Self {
        Self::new(service, Which::Named(node.into()))
    }

    /// The node that owns `id` on the consistent-hash ring of the live nodes that offer the service.
    pub fn owner(service: impl Into<String>, id: impl Into<String>) -> Self {
        Self::new(service, Which::Owner(id.into()))
    }

    /// Replaces the builder's `call_timeout`: 1 ms to a day. It also has a send expire. A forwarded
    /// request keeps its caller's deadline instead.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        names::check("service name", &self.service)
    }
}

impl Services {
    /// Before saying that there is no such thing, makes sure that it has not just been announced.
    pub(super) async fn resolve(&self, to: &Address) -> Result<Origin> {
        match self.pick(to) {
            Err(error) if to.which == Which::Local => Err(error),
            Err(_) => Box::pin(self.presence.catch_up()).await.and_then(|()| self.pick(to)),
            found => found,
        }
    }

    /// Whether the address allows a node where the service is not known to be busy.
    pub(super) fn has_choice_with_room(&self, to: &Address) -> bool {
        self.pick(to).is_ok_and(|node| !self.busy.has(&node, &to.service))
    }

    fn pick(&self, Address { service, which, .. }: &Address) -> Result<Origin> {
        let view = self.presence.view();
        let lacking = |who: &str| Error::new(ErrorKind::NoSuchService, format!("{who} service {service}"));
        let peer = match which {
            Which::Local if self.registry.get(service).is_some() => return Ok(self.transport.me.clone()),
            Which::Local => return Err(lacking("this node does not offer")),
            Which::Any => {
                let mut peers = view.offering(service);
                peers.clone().find(|peer| !self.busy.has(&peer.origin, service)).or_else(|| peers.next())
            }
            Which::Owner(id) => view.owner(service, id),
            Which::Named(name) => match view.named(name) {
                None => {
                    return Err(Error::new(ErrorKind::NoSuchNode, format!("no live node is named {name}")));
                }
                Some(peer) if peer.services.contains(service.as_str()) => Some(peer),
                Some(_) => return Err(lacking(&format!("node {name} does not offer"))),
            },
        };
        peer.map(|peer| peer.origin.clone()).ok_or_else(|| lacking("no live node offers"))
    }
}

impl From<&str> for Address {
    fn from(service: &str) -> Self {
        Self { service: service.into(), which: Which::Any, timeout: None }
    }
}

impl From<String> for Address {
    fn from(service: String) -> Self {
        Self::any(service)
    }
}
