//! Broadcasts and events: what every live node hears.

mod listeners;

use std::sync::Arc;

use liftmq::{Queue, QueueSelector, Received, StartFrom};
pub(crate) use listeners::Interest;
pub use listeners::Listener;
use listeners::Listeners;
use serde::Serialize;

use crate::model::names::stable_hash;
use crate::model::{Envelope, Message, Model, Result, pattern};
use crate::transport::{Stage, Transport, keyed, reader};

/// The type of every event.
const EVENT: &str = "event";

pub(crate) struct Events {
    transport: Arc<Transport>,
    pub broadcasts: String,
    pub events: String,
    pub listeners: Listeners,
}

impl Events {
    pub fn new(transport: &Arc<Transport>) -> Arc<Self> {
        let [broadcasts, events] = ["broadcasts", "events"].map(|kind| transport.settings.name_of(kind));
        Arc::new(Self { transport: transport.clone(), broadcasts, events, listeners: Listeners::default() })
    }

    pub async fn start(self: &Arc<Self>) -> Result<()> {
        let read = |topic| {
            let events = self.clone();
            reader::start(&self.transport, topic, "*", StartFrom::Last, move |message| events.take(message))
        };
        tokio::try_join!(read(&self.broadcasts), read(&self.events)).map(drop)
    }

    fn take(&self, message: &Received) {
        match Envelope::parse(message.body()) {
            // This node's listeners had it when it was sent.
            Ok(envelope) if envelope.origin().run == self.transport.me.run => {}
            Ok(envelope) => self.dispatch(envelope),
            Err(error) => self
                .transport
                .reporter
                .error(error.context(format_args!("dropped a message of {}", message.queue()))),
        }
    }

    pub async fn broadcast<M: Message>(&self, message: &M) -> Result<()> {
        let envelope = Envelope::new(Model::Broadcast, M::NAME, &self.transport.me, message)?;
        self.tell_all(&self.broadcasts, M::NAME, envelope).await
    }

    pub async fn fire(&self, path: &str, data: &(impl Serialize + ?Sized)) -> Result<()> {
        pattern::segments(path)?;
        let mut envelope = Envelope::new(Model::Event, EVENT, &self.transport.me, data)?;
        envelope.to = Some(path.into());
        self.tell_all(&self.events, EVENT, envelope).await
    }

    async fn tell_all(&self, topic: &str, message_type: &'static str, mut envelope: Envelope) -> Result<()> {
        self.transport.clear(Stage::Publish, &mut envelope)?;
        let message = keyed(topic, &envelope).selector(UsualQueue(stable_hash(envelope.target())));
        self.dispatch(envelope);
        self.transport.store(message, 1).await?;
        self.transport.stats.count(message_type, |stats| stats.sent += 1);
        Ok(())
    }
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
