//! What the handles of one node share, and its life from joining to leaving.

use std::sync::Arc;

use liftmq::{Client, DefaultProducer, Message};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::builder::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{self, Listeners};
use crate::names::{self, CoreTopics};
use crate::presence::{self, Presence};
use crate::queues::Consumers;
use crate::services::{self, Registry, WaitingCalls};
use crate::stats::Stats;
use crate::topics::Topics;
use crate::{Envelope, Origin, Stage, record};

pub(crate) struct Node {
    pub settings: Settings,
    pub client: Client,
    pub me: Origin,
    pub names: CoreTopics,
    pub topics: Topics,
    /// For heartbeats, requests and replies, which so never wait for room behind the rest.
    pub urgent: DefaultProducer,
    pub bulk: DefaultProducer,
    pub presence: Presence,
    pub services: Registry,
    pub waiting: WaitingCalls,
    pub consumers: Consumers,
    pub listeners: Listeners,
    pub stats: Stats,
    #[cfg(feature = "webhooks")]
    pub webhooks: std::sync::OnceLock<Arc<crate::webhooks::Store>>,
    /// A shutdown has begun: nothing new is taken on, but handlers can still send.
    pub closing: CancellationToken,
    /// Handlers have had their time, and everything stops.
    pub halted: CancellationToken,
    runtime: Handle,
    work: TaskTracker,
    pub background: TaskTracker,
    ended: watch::Receiver<Option<Result<()>>>,
}

impl Node {
    /// Contacts no server. From here on, cancelling `closing` undoes everything.
    pub async fn open(settings: Settings, client: Client) -> Result<Arc<Self>> {
        let producer = async |role| {
            let builder = DefaultProducer::builder(names::join([&*settings.bus, role])).client(&client);
            let builder = builder.timeout(settings.send_timeout).shutdown_timeout(settings.send_timeout);
            let producer = builder.auto_create_queues(0).build().map_err(Error::client)?;
            producer.start().await.map(|()| producer).map_err(Error::client)
        };
        let (end, ended) = watch::channel(None);
        let node = Arc::new(Self {
            me: Origin { app: settings.app.clone(), node: settings.node.clone(), run: names::random_id() },
            names: CoreTopics::new(&settings.bus),
            urgent: producer("urgent").await?,
            bulk: producer("bulk").await?,
            topics: Topics::open(&client, &settings).await?,
            presence: Presence::default(),
            services: Registry::default(),
            waiting: WaitingCalls::new(settings.max_waiting_calls),
            consumers: Consumers::default(),
            listeners: Listeners::default(),
            stats: Stats::default(),
            #[cfg(feature = "webhooks")]
            webhooks: std::sync::OnceLock::new(),
            closing: CancellationToken::new(),
            halted: CancellationToken::new(),
            runtime: Handle::current(),
            work: TaskTracker::new(),
            background: TaskTracker::new(),
            ended,
            settings,
            client,
        });
        let leaving = node.clone();
        tokio::spawn(async move {
            leaving.closing.cancelled().await;
            end.send_replace(Some(leaving.leave().await));
        });
        Ok(node)
    }

    /// Takes the `further` topics that this node needs, so that one error can name all that are missing.
    pub async fn join(self: &Arc<Self>, further: &[(&str, u32)]) -> Result<()> {
        let core = self.names.all().map(|topic| (topic, 1));
        self.topics.ensure(&[&core, further].concat()).await?;
        tokio::try_join!(services::start(self), events::start(self))?;
        presence::start(self).await
    }

    /// Runs a task that a shutdown waits for.
    pub fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.work.spawn_on(self.halted.clone().run_until_cancelled_owned(task), &self.runtime);
    }

    /// Runs a task that a shutdown drops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_to_end(self.halted.clone().run_until_cancelled_owned(task));
    }

    /// Runs a task that ends by itself once the node has halted.
    pub fn spawn_to_end<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) {
        self.background.spawn_on(task, &self.runtime);
    }

    /// Runs a task that a shutdown neither drops nor waits for.
    pub fn spawn_detached(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closing.is_cancelled() { Err(Error::shut_down()) } else { Ok(()) }
    }

    /// The last step before a message leaves.
    pub fn clear(&self, stage: Stage, envelope: &mut Envelope) -> Result<()> {
        if self.halted.is_cancelled() {
            return Err(Error::shut_down());
        }
        self.settings.interceptors.run(stage, envelope)?;
        envelope.check_headers()
    }

    /// Stores a job, publication, broadcast or event, where operators can find it by its id.
    pub async fn store(
        &self,
        topic: &str,
        envelope: &Envelope,
        amend: impl FnOnce(Message) -> Message,
    ) -> Result<()> {
        let message = amend(Message::new(topic, record::encode(envelope)).key(&envelope.id));
        self.bulk.send(message).await.map(drop).map_err(Error::client)
    }

    pub async fn shutdown(&self) -> Result<()> {
        self.closing.cancel();
        // With no sender, the runtime has ended and taken every task with it.
        let mut ended = self.ended.clone();
        ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone()).unwrap_or(Ok(()))
    }

    async fn leave(&self) -> Result<()> {
        let timeout = self.settings.shutdown_timeout;
        let drained = async {
            // Requests keep coming until the others have heard, and are served.
            presence::withdraw_all(self).await;
            self.listeners.close();
            self.work.close();
            self.work.wait().await;
        };
        let (drained, consumed) =
            tokio::join!(tokio::time::timeout(timeout, drained), self.consumers.stop_all());
        let dropped = if drained.is_ok() { 0 } else { self.work.len() };

        self.halted.cancel();
        self.waiting.close();
        self.listeners.close();
        self.services.clear();
        for tasks in [&self.work, &self.background] {
            tasks.close();
        }
        // A handler that blocks its thread cannot be dropped.
        let joined = async { tokio::join!(self.work.wait(), self.background.wait()) };
        let _ = tokio::join!(
            presence::say_goodbye(self),
            tokio::time::timeout(self.settings.send_timeout, joined)
        );
        // Each send's failure has gone to its own caller.
        let _ = tokio::join!(self.urgent.shutdown(), self.bulk.shutdown(), self.topics.close());
        if dropped > 0 {
            let text = format!("{dropped} handlers did not end within {timeout:?}, and were dropped");
            return Err(Error::new(ErrorKind::Timeout, text));
        }
        consumed
    }
}
