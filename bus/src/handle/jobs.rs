//! The verbs of jobs and publications.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Bus, Context};
use crate::jobs::{Subscription, SubscriptionSettings};
use crate::model::{Envelope, Error, Failure, Message, clock};

impl Bus {
    /// Stores a job, which waits for one [worker](Self::consume) of any application.
    pub async fn produce<J: Message>(&self, job: &J) -> Result<(), Error> {
        self.node.jobs.produce(job, Duration::ZERO).await
    }

    /// Stores a job that no worker gets before `delay` has passed.
    ///
    /// A 5.x broker times it, by default for up to 3 days. On 4.9 the delay is rounded up to one of the
    /// broker's levels, and may be at most 2 h.
    pub async fn produce_after<J: Message>(&self, job: &J, delay: Duration) -> Result<(), Error> {
        self.node.jobs.produce(job, delay).await
    }

    /// Like [`produce_after`](Self::produce_after), until `time`. If that has passed, there is no delay.
    pub async fn produce_at<J: Message>(&self, job: &J, time: SystemTime) -> Result<(), Error> {
        self.produce_after(job, time.duration_since(clock::time(clock::now())).unwrap_or_default()).await
    }

    /// Works on jobs of one type, including those stored before. A failure or a panic means a retry,
    /// and in the end a dead letter.
    ///
    /// Dropping the future stops the worker.
    ///
    /// ```
    /// # use liftmq_bus::{Bus, Message};
    /// # #[derive(serde::Serialize, serde::Deserialize)] struct Backup { vm: u32 }
    /// # impl Message for Backup { const NAME: &str = "Backup"; }
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
    /// # let bus = Bus::builder("compute").name_server(cluster.name_server()).start().await?;
    /// bus.produce(&Backup { vm: 42 }).await?;
    ///
    /// let (done, mut backups) = tokio::sync::mpsc::unbounded_channel();
    /// let worker = bus.consume(move |job: Backup, _| {
    ///     let done = done.clone();
    ///     async move { Ok(done.send(job.vm)?) }
    /// });
    /// let worker = worker.await?;
    /// assert_eq!(backups.recv().await, Some(42));
    /// worker.stop().await?;
    /// # Ok(()) }
    /// ```
    pub async fn consume<J, F, Fut>(&self, handler: F) -> Result<Subscription, Error>
    where
        J: Message,
        F: Fn(J, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.consume_with(SubscriptionSettings::new(), handler).await
    }

    /// Like [`consume`](Self::consume), with other [`SubscriptionSettings`].
    pub async fn consume_with<J, F, Fut>(
        &self,
        settings: SubscriptionSettings,
        handler: F,
    ) -> Result<Subscription, Error>
    where
        J: Message,
        F: Fn(J, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.node.jobs.consume(settings, self.with_context(handler)).await
    }

    /// Stores a message for one node of each application that [subscribes](Self::subscribe) to its type.
    pub async fn publish<M: Message>(&self, message: &M) -> Result<(), Error> {
        self.node.jobs.publish(message).await
    }

    /// Takes a share of this application's publications of one type, from its first subscription on.
    /// They wait while none of its nodes is there, and are retried as jobs are.
    ///
    /// Dropping the future stops the handler.
    pub async fn subscribe<M, F, Fut>(&self, handler: F) -> Result<Subscription, Error>
    where
        M: Message,
        F: Fn(M, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.subscribe_with(SubscriptionSettings::new(), handler).await
    }

    /// Like [`subscribe`](Self::subscribe), with other [`SubscriptionSettings`].
    pub async fn subscribe_with<M, F, Fut>(
        &self,
        settings: SubscriptionSettings,
        handler: F,
    ) -> Result<Subscription, Error>
    where
        M: Message,
        F: Fn(M, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.node.jobs.subscribe(settings, self.with_context(handler)).await
    }

    /// Gives a handler's calls their context.
    fn with_context<M, Fut, F: Fn(M, Context) -> Fut>(
        &self,
        handler: F,
    ) -> impl Fn(M, Arc<Envelope>, u32) -> Fut + use<M, Fut, F> {
        let bus = self.borrowed();
        move |message, envelope, attempt| handler(message, Context::new(&bus, envelope, attempt))
    }
}
