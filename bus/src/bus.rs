//! The handle. Its verbs are beside the code of their model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tokio_util::sync::DropGuard;

use crate::node::Node;
use crate::{BusBuilder, Error, NodeInfo, Origin, TypeStats};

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
    pub(crate) node: Arc<Node>,
    _keeps_running: Option<Arc<DropGuard>>,
}

impl Bus {
    /// Starts describing a node of the application `app`.
    pub fn builder(app: impl Into<String>) -> BusBuilder {
        BusBuilder::new(app.into())
    }

    pub(crate) fn owning(node: Arc<Node>) -> Self {
        Self { _keeps_running: Some(Arc::new(node.closing.clone().drop_guard())), node }
    }

    pub(crate) fn borrowed(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), _keeps_running: None }
    }

    /// This node's name and application, as others see them.
    pub fn origin(&self) -> &Origin {
        &self.node.me
    }

    /// The live nodes, by name. This one is among them unless it is cut off from the brokers.
    pub fn nodes(&self) -> Vec<NodeInfo> {
        self.node.presence.view().nodes()
    }

    /// This node's counts and latencies, by message type. All events count under `event`.
    pub fn stats(&self) -> BTreeMap<String, TypeStats> {
        self.node.stats.snapshot()
    }

    /// Withdraws this node's services, lets running handlers finish within the builder's
    /// `shutdown_timeout`, fails the calls still waiting, and tells the other nodes.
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
            .field("name", &self.node.settings.bus)
            .field("app", app)
            .field("node", node)
            .finish()
    }
}
