//! The verbs of broadcasts and events.

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::{Bus, Context};
use crate::events::{Interest, Listener};
use crate::model::pattern::{Pattern, Variables};
use crate::model::{Error, Message, Origin, Result, names};

/// Something that happened at a path, as a listener gets it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let bus = liftmq_bus::Bus::builder("compute").name_server(cluster.name_server()).start().await?;
/// let (heard, mut states) = tokio::sync::mpsc::unbounded_channel();
/// let _listener = bus.listen("/vm/{id}/state", move |event| {
///     let state: String = event.data().unwrap();
///     heard.send(format!("{} is {state}", event.variable("id").unwrap())).unwrap();
///     async {}
/// })?;
/// bus.fire("/vm/42/state", "running").await?;
/// assert_eq!(states.recv().await.unwrap(), "42 is running");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Event {
    context: Context,
    variables: Variables,
    stop: CancellationToken,
}

impl Event {
    /// The path that it was fired at.
    pub fn path(&self) -> &str {
        self.context.envelope().target()
    }

    /// The segment that `{name}` matched in the listener's pattern.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Parses its data.
    pub fn data<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.context.envelope().body()
    }

    /// The node that fired it.
    pub fn origin(&self) -> &Origin {
        self.context.origin()
    }

    /// Its envelope, and the bus.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Makes this the listener's last event.
    pub fn stop_listening(&self) {
        self.stop.cancel();
    }
}

impl Bus {
    /// Tells every live node, this one included.
    ///
    /// This node's listeners get it at once. An error means that the others may not.
    pub async fn broadcast<M: Message>(&self, message: &M) -> Result<(), Error> {
        self.node.events.broadcast(message).await
    }

    /// Calls `handler` for each [broadcast](Self::broadcast) of one type, one call at a time.
    pub fn on_broadcast<M, F, Fut>(&self, handler: F) -> Result<Listener, Error>
    where
        M: Message,
        F: Fn(M, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        names::check("message type", M::NAME)?;
        let bus = self.borrowed();
        self.node.events.listen(Interest::Broadcasts(M::NAME), move |envelope, _, _| {
            let call = envelope.body().map(|message| handler(message, Context::new(&bus, envelope, 1)));
            async move {
                call?.await;
                Ok(())
            }
        })
    }

    /// Announces an [`Event`] at a path such as `/vm/42/state`, to listeners and webhooks.
    ///
    /// This node's listeners get it at once. An error means that the others may not.
    pub async fn fire(&self, path: &str, data: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        self.node.events.fire(path, data).await
    }

    /// Calls `handler` for each event of any node whose path matches, one call at a time.
    ///
    /// In `pattern`, `*` matches one segment, `{name}` does too and captures it, and `**` matches any
    /// number, or none.
    pub fn listen<F, Fut>(&self, pattern: &str, handler: F) -> Result<Listener, Error>
    where
        F: Fn(Event) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.listen_for(Interest::Events(Pattern::parse(pattern)?), handler)
    }

    /// Like [`listen`](Self::listen), for the events that this node fires.
    pub fn listen_local<F, Fut>(&self, pattern: &str, handler: F) -> Result<Listener, Error>
    where
        F: Fn(Event) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.listen_for(Interest::LocalEvents(Pattern::parse(pattern)?), handler)
    }

    fn listen_for<Fut: Future<Output = ()> + Send + 'static>(
        &self,
        interest: Interest,
        handler: impl Fn(Event) -> Fut + Send + Sync + 'static,
    ) -> Result<Listener> {
        let bus = self.borrowed();
        self.node.events.listen(interest, move |envelope, variables, stop| {
            let context = Context::new(&bus, envelope, 1);
            handler(Event { context, variables, stop: stop.clone() }).map(Ok)
        })
    }
}
