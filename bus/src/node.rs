//! A node's parts, and its life from joining to leaving.

use std::sync::Arc;

use liftmq::Client;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::events::Events;
use crate::jobs::Jobs;
use crate::model::{Error, ErrorKind, Health, Problem, Result};
use crate::presence::Presence;
use crate::services::Services;
use crate::transport::{Settings, Transport};
#[cfg(feature = "webhooks")]
use crate::webhooks;

pub(crate) struct Node {
    pub transport: Arc<Transport>,
    pub presence: Arc<Presence>,
    pub services: Arc<Services>,
    pub jobs: Arc<Jobs>,
    pub events: Arc<Events>,
    #[cfg(feature = "webhooks")]
    pub webhooks: std::sync::OnceLock<Arc<webhooks::Store>>,
    ended: watch::Receiver<Option<Result<()>>>,
}

impl Node {
    /// Waits for no server. From here on, cancelling the tasks' `closing` undoes everything.
    pub async fn open(settings: Settings, client: Client) -> Result<Arc<Self>> {
        let transport = Transport::open(settings, client).await?;
        let (presence, (end, ended)) = (Presence::new(&transport), watch::channel(None));
        let node = Arc::new(Self {
            services: Services::new(&transport, &presence),
            jobs: Jobs::new(&transport),
            events: Events::new(&transport),
            #[cfg(feature = "webhooks")]
            webhooks: std::sync::OnceLock::new(),
            transport,
            presence,
            ended,
        });
        let leaving = node.clone();
        tokio::spawn(async move {
            leaving.transport.tasks.closing.cancelled().await;
            end.send_replace(Some(leaving.leave().await));
        });
        Ok(node)
    }

    /// Takes the `further` topics that this node needs, so that one error can name all that are missing.
    pub async fn join(&self, further: &[&String]) -> Result<()> {
        let Self { presence, services, events, .. } = self;
        let core =
            [&presence.topic, &services.requests, &services.replies, &events.broadcasts, &events.events];
        let topics = Vec::from_iter(core.iter().chain(further).map(|topic| (topic.as_str(), 1)));
        self.transport.ensure_topics(&topics).await?;
        tokio::try_join!(presence.listen(), services.start(), events.start())?;
        presence.announce().await
    }

    /// Joins as a node that manages and delivers webhooks.
    #[cfg(feature = "webhooks")]
    pub async fn join_with(&self, settings: webhooks::WebhookSettings) -> Result<()> {
        let store = webhooks::Store::new(&self.transport, &self.presence, settings).await?;
        self.join(&store.topics.needed_at_start()).await?;
        webhooks::start(&store, &self.events.events).await?;
        self.webhooks.get_or_init(|| store);
        Ok(())
    }

    pub fn health(&self) -> Health {
        if self.transport.tasks.closing.is_cancelled() {
            return Health(vec![Problem::ShutDown]);
        }
        let absence = Vec::from_iter(self.presence.problem(&self.presence.view()));
        Health([absence, self.services.problems(), self.transport.problems()].concat())
    }

    pub async fn shutdown(&self) -> Result<()> {
        self.transport.tasks.closing.cancel();
        // With no sender, the runtime has ended and taken every task with it.
        let mut ended = self.ended.clone();
        ended.wait_for(Option::is_some).await.ok().and_then(|result| result.clone()).unwrap_or(Ok(()))
    }

    /// The consumers see `closing` for themselves, and keep to the same deadline.
    async fn leave(&self) -> Result<()> {
        let Transport { settings, tasks, bulk, .. } = &*self.transport;
        let deadline = Instant::now() + settings.shutdown_timeout;
        self.events.listeners.close();
        for tracker in [&tasks.handlers, &tasks.consumers, &tasks.background] {
            tracker.close();
        }
        let drained = async {
            // Requests keep coming until the others have heard, and are served.
            self.presence.withdraw_all().await;
            tokio::join!(tasks.handlers.wait(), tasks.consumers.wait());
            let _ = bulk.flush().await;
            tasks.handlers.wait().await;
        };
        let is_drained = timeout_at(deadline - settings.time_to_leave(), drained).await.is_ok();
        let dropped = if is_drained { 0 } else { tasks.handlers.len() };

        tasks.halted.cancel();
        self.services.close();
        self.events.listeners.close();
        let closed = async {
            let _ =
                timeout_at(Instant::now() + settings.time_to_leave() / 4, self.presence.say_goodbye()).await;
            self.transport.close().await;
        };
        // A handler that blocks its thread cannot be dropped, and is left behind.
        let ended = async {
            tokio::join!(closed, tasks.handlers.wait(), tasks.consumers.wait(), tasks.background.wait())
        };
        let _ = timeout_at(deadline, ended).await;

        let timeout = settings.shutdown_timeout;
        let text = match (dropped, tasks.consumers.len()) {
            (0, 0) => return tasks.consumers_result(),
            (0, consumers) => {
                format!("{consumers} consumers did not stop within {timeout:?}; their jobs may come again")
            }
            (dropped, _) => format!("{dropped} handlers did not end within {timeout:?}, and were dropped"),
        };
        Err(Error::new(ErrorKind::Timeout, text))
    }
}
