//! A node's way to the brokers: topics, sending, reading and interceptors. It knows no model.

pub(crate) mod delay;
mod groups;
mod health;
mod intercept;
pub(crate) mod reader;
mod report;
mod settings;
mod tasks;
mod topics;
mod waits;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use groups::Groups;
use health::Probes;
pub use intercept::{AuditLog, Interceptor, Permissions, Stage};
use liftmq::{Admin, Client, DefaultProducer, Message};
use report::Reporter;
pub(crate) use settings::Settings;
pub(crate) use tasks::Tasks;
use topics::Topics;
pub(crate) use waits::*;

use crate::model::{Envelope, Error, Origin, Problem, Result, Stats, names, record};

const URGENT: &str = "urgent";
const BULK: &str = "bulk";

pub(crate) struct Transport {
    pub settings: Settings,
    pub me: Origin,
    pub client: Client,
    /// For heartbeats, requests and replies, which so never wait for room behind the rest.
    pub urgent: DefaultProducer,
    pub bulk: DefaultProducer,
    pub tasks: Tasks,
    pub reporter: Reporter,
    pub probes: Probes,
    pub stats: Stats,
    admin: Admin,
    topics: Topics,
    groups: Groups,
    is_behind_proxy: AtomicBool,
}

impl Transport {
    /// Waits for no server. From here on, halting the tasks and [`close`](Self::close) undo everything.
    pub async fn open(settings: Settings, client: Client) -> Result<Arc<Self>> {
        let tasks = Tasks::new();
        let unless_opened = tasks.halted.clone().drop_guard();
        let reporter = Reporter::open(settings.on_event.clone(), &tasks);
        let producer = |role| {
            let (group, to_leave) = (settings.name_of(role), settings.time_to_leave());
            let builder =
                DefaultProducer::builder(&group).client(&client).on_event(reporter.of_group(&group));
            let builder = builder.timeout(settings.send_timeout).auto_create_queues(0);
            builder
                .shutdown_timeout(settings.client_shutdown_timeout(to_leave))
                .build()
                .map_err(Error::client)
        };
        let (urgent, bulk) = (producer(URGENT)?, producer(BULK)?);
        let admin = Admin::builder().client(&client).on_event(drop).build().map_err(Error::client)?;
        tokio::try_join!(urgent.start(), bulk.start(), admin.start()).map_err(Error::client)?;

        let transport = Arc::new(Self {
            me: Origin {
                app: (&settings.app).into(),
                node: (&settings.node).into(),
                run: names::random_id(),
            },
            probes: Probes::default(),
            stats: Stats::default(),
            topics: Topics::default(),
            groups: Groups::default(),
            is_behind_proxy: AtomicBool::new(false),
            settings,
            client,
            urgent,
            bulk,
            tasks,
            reporter,
            admin,
        });
        unless_opened.disarm();
        transport.tasks.spawn(transport.clone().look_for_proxy());
        Ok(transport)
    }

    /// A proxy, unlike a name server, does not list its cluster's brokers.
    async fn look_for_proxy(self: Arc<Self>) {
        use liftmq::ErrorKind::{Authentication, PermissionDenied, Unsupported};
        loop {
            let servers = self.admin.name_servers().await.into_iter().flatten();
            let errors = Vec::from_iter(servers.map(|server| server.brokers.err().map(|error| error.kind())));
            if errors.contains(&Some(Unsupported)) {
                return self.is_behind_proxy.store(true, Ordering::Relaxed);
            }
            if errors.iter().any(|error| matches!(error, None | Some(Authentication | PermissionDenied))) {
                return;
            }
            tokio::time::sleep(topics::LOOK_UP_INTERVAL).await;
        }
    }

    /// Whether brokers push replies to this node and for it. A proxy does neither.
    pub fn can_push_replies(&self) -> bool {
        !self.is_behind_proxy.load(Ordering::Relaxed)
    }

    /// The last step before a message leaves.
    pub fn clear(&self, stage: Stage, envelope: &mut Envelope) -> Result<()> {
        if self.tasks.halted.is_cancelled() {
            return Err(Error::shut_down());
        }
        self.settings.interceptors.run(stage, envelope)?;
        envelope.check_headers()
    }

    /// The first step after a message has arrived.
    pub fn admit(&self, envelope: &mut Envelope) -> Result<()> {
        self.settings.interceptors.run(Stage::Delivery, envelope)
    }

    /// Stores a message that is not urgent. If its topic is on no broker, it is made with `queues` on each.
    pub async fn store(self: &Arc<Self>, message: Message, queues: u32) -> Result<()> {
        self.ensure_topics(&[(message.topic(), queues)]).await?;
        let unsent = match self.bulk.send(message).await {
            Err(error) if error.kind() == liftmq::ErrorKind::NoRoute => error.into_message(),
            result => return result.map(drop).map_err(Error::client),
        };
        self.route(unsent.topic(), queues).await?;
        self.bulk.send(unsent).await.map(drop).map_err(Error::client)
    }

    pub fn problems(&self) -> Vec<Problem> {
        let producers = [(URGENT, &self.urgent), (BULK, &self.bulk)];
        let producers = producers.map(|(role, producer)| (self.settings.name_of(role), producer.health()));
        self.probes.problems(producers, &self.settings.name_of(""))
    }

    /// Each send's failure has gone to its own caller, so there is no result.
    pub async fn close(&self) {
        let _ = tokio::join!(self.urgent.shutdown(), self.bulk.shutdown(), self.admin.shutdown());
    }
}

/// A job, publication, broadcast or event as a message, which operators can find by the envelope's id.
pub(crate) fn keyed(topic: &str, envelope: &Envelope) -> Message {
    Message::new(topic, record::encode(envelope)).key(envelope.id())
}
