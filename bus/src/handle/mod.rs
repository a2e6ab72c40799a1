//! What applications hold: [`Bus`], its verbs, and the values that lead back to it.

mod builder;
mod context;
mod events;
mod jobs;
mod services;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use builder::BusBuilder;
pub use context::Context;
pub use events::Event;
pub use services::{Responder, Service};
use tokio_util::sync::DropGuard;

use crate::model::{Error, Health, Origin, TypeStats};
use crate::node::Node;
use crate::presence::NodeInfo;

/// One node of a bus.
///
/// Clones are cheap and share the node. Dropping the last starts a [`shutdown`](Self::shutdown) that
/// nobody waits for.
///
/// Dropping the future of any verb that sends stops the wait. The message is not recalled, and may or may
/// not be delivered.
///
/// ```
/// use liftmq_bus::{Bus, Message, Request, Service};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct StartVm {
///     id: u32,
/// }
///
/// impl Message for StartVm {
///     const NAME: &str = "StartVm";
/// }
///
/// impl Request for StartVm {
///     type Reply = String;
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let name_server = cluster.name_server();
/// let host = Bus::builder("compute").name_server(&name_server).start().await?;
/// let vms = Service::new("vm").on(|vm: StartVm, _| async move { Ok(format!("{} is running", vm.id)) });
/// host.register(vms).await?;
///
/// let api = Bus::builder("api").name_server(&name_server).start().await?;
/// assert_eq!(api.call("vm", &StartVm { id: 42 }).await?, "42 is running");
/// api.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Bus {
    node: Arc<Node>,
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code, reason = "it acts when dropped"))]
    keeps_running: Option<Arc<DropGuard>>,
}

impl Bus {
    /// Starts describing a node of the application `app`.
    pub fn builder(app: impl Into<String>) -> BusBuilder {
        BusBuilder::new(app.into())
    }

    fn owning(node: Arc<Node>) -> Self {
        Self { keeps_running: Some(Arc::new(node.transport.tasks.closing.clone().drop_guard())), node }
    }

    /// A handle that does not keep the node running.
    fn borrowed(&self) -> Self {
        Self { node: self.node.clone(), keeps_running: None }
    }

    /// This node's name and application, as others see them.
    pub fn origin(&self) -> &Origin {
        &self.node.transport.me
    }

    /// The live nodes, by name. This one is among them unless it is cut off from the brokers.
    pub fn nodes(&self) -> Vec<NodeInfo> {
        self.node.presence.view().nodes()
    }

    /// This node's counts and latencies, by message type. All events count under `event`.
    pub fn stats(&self) -> BTreeMap<String, TypeStats> {
        self.node.transport.stats.snapshot()
    }

    /// What is wrong with this node, if anything. It contacts no server.
    pub fn health(&self) -> Health {
        self.node.health()
    }

    /// The bus's webhooks. Fails unless this node was built with [`webhooks`](BusBuilder::webhooks).
    #[cfg(feature = "webhooks")]
    pub fn webhooks(&self) -> Result<crate::webhooks::Webhooks, Error> {
        let store = self.node.webhooks.get().cloned();
        let store = store.ok_or_else(|| Error::invalid("this node was built without `webhooks`"))?;
        Ok(crate::webhooks::Webhooks::new(store, self.keeps_running.clone()))
    }

    /// Withdraws this node's services, lets running handlers finish, fails the calls still waiting, and
    /// tells the other nodes, all within the builder's `shutdown_timeout`.
    ///
    /// Fails if a handler had to be dropped, or a commit failed; such jobs come again. Dropping the
    /// future stops the wait, not the shutdown.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.node.shutdown().await
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Origin { app, node, .. } = self.origin();
        f.debug_struct("Bus")
            .field("name", &self.node.transport.settings.bus)
            .field("app", app)
            .field("node", node)
            .finish()
    }
}
