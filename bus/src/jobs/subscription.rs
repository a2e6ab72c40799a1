//! A node's membership of one consumer group, from joining to leaving.

use std::fmt;
use std::sync::{Arc, Weak};

use liftmq::{PushConsumer, Router, StartFrom};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::worker::{Handler, Worker};
use super::{Jobs, SubscriptionSettings};
use crate::model::{Error, ErrorKind, Message, Model, Result, names};

/// This node's part in consuming a type of job or publication. Dropping it starts a [`stop`](Self::stop).
#[must_use = "dropping it stops the handler; call `detach` to keep that until shutdown"]
pub struct Subscription {
    /// Empty once it is stopped or detached.
    jobs: Weak<Jobs>,
    group: String,
    stop: CancellationToken,
    ended: oneshot::Receiver<Result<()>>,
}

impl Subscription {
    /// The RocketMQ consumer group, by which operators find the backlog and the dead letters.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// Keeps consuming until the node shuts down.
    pub fn detach(mut self) {
        self.jobs = Weak::new();
    }

    /// Lets running calls finish, and leaves the rest to other nodes or for later. Dropping the future
    /// stops the wait, not the stopping.
    pub async fn stop(mut self) -> Result<(), Error> {
        self.release();
        (&mut self.ended).await.unwrap_or(Ok(()))
    }

    fn release(&mut self) {
        if let Some(jobs) = std::mem::take(&mut self.jobs).upgrade() {
            jobs.groups.lock().remove(&self.group);
            self.stop.cancel();
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscription").field(&self.group).finish()
    }
}

impl Jobs {
    pub(super) async fn attach<M: Message>(
        self: &Arc<Self>,
        model: Model,
        group: String,
        settings: SubscriptionSettings,
        handler: impl Handler<M>,
    ) -> Result<Subscription> {
        names::check("message type", M::NAME)?;
        let (transport, topic) = (&self.transport, self.topic_of(model, M::NAME));
        let (worker, timeout) =
            (Arc::new(Worker { jobs: self.clone(), model, handler }), transport.settings.shutdown_timeout);
        let label = settings.label.as_deref().unwrap_or("*");
        let mut builder = PushConsumer::builder(&group)
            .client(&transport.client)
            .on_event(transport.reporter.of_group(&group))
            .router(Router::new().route(&topic, label, move |message| worker.clone().work(message)))
            .start_from(if model == Model::Job { StartFrom::First } else { StartFrom::Last })
            .concurrency(settings.concurrency)
            .max_retries(settings.max_retries)
            .handler_timeout(settings.handler_timeout)
            .grace(timeout)
            .shutdown_timeout(transport.settings.client_shutdown_timeout(timeout));
        if let Some(policy) = settings.retry_policy {
            builder = builder.retry_policy(policy);
        }
        if M::ORDER_KEY.is_some() {
            builder = builder.orderly_by_key();
        }
        let consumer = builder.build().map_err(Error::client)?;

        transport.tasks.check_open()?;
        if !self.groups.lock().insert(group.clone()) {
            let text = format!("this node already consumes {} in that way (group {group})", M::NAME);
            return Err(Error::invalid(text));
        }
        let subscription = self.supervise(group, topic.clone(), consumer.clone());
        transport.ensure_topics(&[(&topic, transport.settings.queues)]).await?;
        transport.start_in_group(&subscription.group, || consumer.start()).await?;
        Ok(subscription)
    }

    /// Keeps the consumer's topic in being, and shuts the consumer down when it or the node is stopped.
    fn supervise(self: &Arc<Self>, group: String, topic: String, consumer: PushConsumer) -> Subscription {
        let (transport, probed) = (self.transport.clone(), consumer.clone());
        let probed = transport.probes.add(&group, move || probed.health());
        let (stop, (end, ended)) = (transport.tasks.closing.child_token(), oneshot::channel());
        let subscription = Subscription { jobs: Arc::downgrade(self), group, stop: stop.clone(), ended };
        self.transport.tasks.spawn_consumer(async move {
            stop.run_until_cancelled(transport.keep_topic(&topic, transport.settings.queues)).await;
            drop(probed);
            let result = consumer.shutdown().await.map_err(|error| match error.kind() {
                // Here a time-out is a handler's rather than the brokers'.
                liftmq::ErrorKind::Timeout => Error::new(ErrorKind::Timeout, error),
                _ => Error::client(error),
            });
            let _ = end.send(result.clone());
            result
        });
        subscription
    }
}
