//! Broadcasts and events: what every live node hears.

mod listeners;
pub(crate) mod pattern;

use std::sync::Arc;

use futures_util::FutureExt;
use liftmq::{Pulled, Queue, QueueSelector, StartFrom};
use listeners::Interest;
pub use listeners::Listener;
pub(crate) use listeners::Listeners;
use pattern::{Pattern, Variables};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::names::stable_hash;
use crate::node::Node;
use crate::{Bus, Context, Envelope, Message, Model, Origin, Stage, names, reader};

/// The type of every event.
const EVENT: &str = "event";

pub(crate) async fn start(node: &Arc<Node>) -> Result<()> {
    let read = |topic| reader::start(node, topic, "*", StartFrom::Last, take);
    tokio::try_join!(read(&node.names.broadcasts), read(&node.names.events)).map(drop)
}

fn take(node: &Arc<Node>, message: Pulled) {
    match Envelope::parse(message.body()) {
        // This node's listeners had it when it was sent.
        Ok(envelope) if envelope.origin().run == node.me.run => {}
        Ok(envelope) => listeners::dispatch(node, envelope),
        Err(error) => {
            tracing::warn!(target: "liftmq_bus", "dropped a message of {}: {error}", message.queue())
        }
    }
    message.ack();
}

/// Keeps a path's events, or a type's broadcasts, in one queue and so in order, unless its broker fails.
struct UsualQueue(u64);

impl QueueSelector for UsualQueue {
    fn select(&self, queues: &[Queue], _: &liftmq::Message) -> Option<usize> {
        let usual = self.0.checked_rem(queues.len() as u64)? as usize;
        Some((usual..queues.len()).chain(0..usual).find(|index| queues[*index].is_healthy()).unwrap_or(usual))
    }

    fn may_fail_over(&self) -> bool {
        true
    }
}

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
        let envelope = Envelope::new(Model::Broadcast, M::NAME, &self.node.me, message)?;
        self.tell_all(&self.node.names.broadcasts, M::NAME, envelope).await
    }

    /// Calls `handler` for each [broadcast](Self::broadcast) of one type, one call at a time.
    pub fn on_broadcast<M, F, Fut>(&self, handler: F) -> Result<Listener, Error>
    where
        M: Message,
        F: Fn(M, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        names::check("message type", M::NAME)?;
        listeners::add(&self.node, Interest::Broadcasts(M::NAME), move |context, _, _| {
            let call = context.envelope().body().map(|message| handler(message, context));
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
        pattern::segments(path)?;
        let mut envelope = Envelope::new(Model::Event, EVENT, &self.node.me, data)?;
        envelope.to = Some(path.to_owned());
        self.tell_all(&self.node.names.events, EVENT, envelope).await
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
        listeners::add(&self.node, interest, move |context, variables, stop| {
            handler(Event { context, variables, stop: stop.clone() }).map(Ok)
        })
    }

    async fn tell_all(&self, topic: &str, message_type: &'static str, mut envelope: Envelope) -> Result<()> {
        self.node.clear(Stage::Publish, &mut envelope)?;
        listeners::dispatch(&self.node, envelope.clone());
        let queue = UsualQueue(stable_hash(envelope.target()));
        self.node.store(topic, &envelope, |message| message.selector(queue)).await?;
        self.node.stats.count(message_type, |stats| stats.sent += 1);
        Ok(())
    }
}
