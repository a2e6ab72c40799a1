//! Jobs and publications: what waits on the brokers until a consumer group has handled it.
//!
//! Each type has a topic of its own. Each distinct subscription is a group of its own, so all members
//! of a group subscribe alike, whatever else their nodes listen to.

mod settings;
mod subscription;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
pub use settings::SubscriptionSettings;
pub use subscription::Subscription;
use worker::Handler;

use crate::model::{Envelope, Error, Message, Model, Result, clock, names};
use crate::transport::{Stage, Transport, delay, keyed};

pub(crate) struct Jobs {
    transport: Arc<Transport>,
    /// Those that this node consumes in.
    groups: Mutex<BTreeSet<String>>,
}

impl Jobs {
    pub fn new(transport: &Arc<Transport>) -> Arc<Self> {
        Arc::new(Self { transport: transport.clone(), groups: Mutex::default() })
    }

    pub async fn produce<J: Message>(&self, job: &J, delay: Duration) -> Result<()> {
        let mut envelope = Envelope::new(Model::Job, J::NAME, &self.transport.me, job)?;
        envelope.not_before =
            (!delay.is_zero()).then(|| envelope.sent_at.saturating_add(clock::millis(delay)));
        self.transport.clear(Stage::Send, &mut envelope)?;
        self.enqueue(job, keyed(&self.topic_of(Model::Job, J::NAME), &envelope), delay).await
    }

    pub async fn publish<M: Message>(&self, body: &M) -> Result<()> {
        body.label().map_or(Ok(()), |label| names::check("label", label))?;
        let mut envelope = Envelope::new(Model::Publication, M::NAME, &self.transport.me, body)?;
        self.transport.clear(Stage::Publish, &mut envelope)?;
        let message = keyed(&self.topic_of(Model::Publication, M::NAME), &envelope);
        self.enqueue(body, body.label().into_iter().fold(message, liftmq::Message::tag), Duration::ZERO).await
    }

    pub async fn consume<J: Message>(
        self: &Arc<Self>,
        settings: SubscriptionSettings,
        handler: impl Handler<J>,
    ) -> Result<Subscription> {
        if settings.label.is_some() || settings.name.is_some() {
            return Err(Error::invalid(
                "`label` and `name` are for publications: any worker may get any job",
            ));
        }
        self.attach(Model::Job, self.topic_of(Model::Job, J::NAME), settings, handler).await
    }

    pub async fn subscribe<M: Message>(
        self: &Arc<Self>,
        settings: SubscriptionSettings,
        handler: impl Handler<M>,
    ) -> Result<Subscription> {
        let mut parts = vec![&*self.transport.settings.bus, "sub", &self.transport.me.app, M::NAME];
        for (mark, what, value) in
            [("is", "label", &settings.label), ("as", "subscription name", &settings.name)]
        {
            if let Some(value) = value {
                names::check(what, value)?;
                parts.extend([mark, value]);
            }
        }
        self.attach(Model::Publication, names::join(parts), settings, handler).await
    }

    fn topic_of(&self, model: Model, message_type: &str) -> String {
        names::join([
            &*self.transport.settings.bus,
            if model == Model::Job { "job" } else { "pub" },
            message_type,
        ])
    }

    async fn enqueue<M: Message>(&self, body: &M, message: liftmq::Message, delay: Duration) -> Result<()> {
        let key = M::ORDER_KEY.map(|key_of| key_of(body));
        self.store(key.as_deref().into_iter().fold(message, liftmq::Message::order_key), delay).await?;
        self.transport.stats.count(M::NAME, |stats| stats.sent += 1);
        Ok(())
    }

    /// Uses a timer where the brokers have them, and otherwise a delay level.
    async fn store(&self, message: liftmq::Message, delay: Duration) -> Result<()> {
        let store = |message| self.transport.store(message, self.transport.settings.queues);
        if delay.is_zero() {
            return store(message).await;
        }
        match store(message.clone().deliver_after(delay)).await {
            Err(error) if error.client_kind() != Some(liftmq::ErrorKind::Unsupported) => Err(error),
            Err(_) if delay > delay::LONGEST => Err(Error::invalid(format!(
                "a delay of {delay:?} needs the timers of RocketMQ 5; without them the limit is {:?}",
                delay::LONGEST
            ))),
            Err(_) => store(message.delay_level(delay::level_for(delay))).await,
            stored => stored,
        }
    }
}
