//! Inspecting and managing a cluster: what [`Admin`]'s calls take and return.

mod access;
mod broker_config;
mod brokers;
mod copy;
mod dead_letters;
mod drain;
mod fan_out;
mod groups;
mod members;
mod messages;
mod offsets;
mod order_list;
mod pop_mode;
mod producers;
mod replication;
mod reset;
mod route;
mod schedule;
mod status;
mod system;
mod topics;
mod topology;
mod traces;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use access::{Action, Policy, PolicyInfo, Resource, UserInfo, UserSettings};
pub use broker_config::{BrokerConfig, BrokerSettings, SettingChange};
pub use brokers::{BrokerInfo, NameServerInfo};
pub use copy::{BackedUp, Copier, CopyProgress, QueueCopy, Restorer, TopicCopy};
pub use dead_letters::{DeadLetterFilter, DeadLetters, ReplayTo};
pub use drain::{DrainStatus, Unread};
pub use fan_out::{Missing, Partial};
pub use groups::{GroupInfo, GroupSettings};
use liftmq_remoting::protocol::MessageQueue;
pub use members::{Activity, MemberInfo, MemberReport, Membership, SubscriptionInfo};
pub use messages::MessagePage;
pub use offsets::{QueueLag, QueueRange};
pub use pop_mode::{ConsumeMode, ModeInfo};
pub use producers::ProducerInfo;
pub use replication::{ReplicaInfo, ReplicationMode};
pub use reset::{OffsetChange, Reset};
pub use route::RouteInfo;
pub use status::{GroupStatus, QueueStatus};
pub use system::is_system_group;
pub use topics::{TopicInfo, TopicSettings};
pub use topology::{Change, ChangeKind, Difference, Topology, TopologyPlan};
pub use traces::{TraceEvent, TraceStep};

use crate::instance::{Instance, Lifecycle, Member, Registration, Role};
use crate::model::{Broker, Listener, Queue, Result, State};
use crate::observe::Reporter;
use crate::settings::Settings;

/// Inspects and manages topics, groups, offsets and messages, on every broker that the name servers list,
/// or on those of one [`cluster`](AdminBuilder::cluster).
///
/// A question for several brokers returns a [`Partial`], which names those that gave no answer. A change
/// can be repeated, which is how to finish one that failed on some brokers or was dropped.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let name_server = cluster.name_server();
/// let admin = liftmq::Admin::builder().name_server(&name_server).build()?;
/// admin.start().await?;
/// admin.create_topic("orders", 8).await?;
/// for topic in admin.describe_topic("orders").await?.complete()? {
///     assert_eq!(topic.write_queues, 8, "on {}", topic.broker);
/// }
/// admin.shutdown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin(Arc<Inner>);

struct Inner {
    settings: Settings,
    listener: Listener,
    lifecycle: Lifecycle<Session>,
}

/// Builds an [`Admin`].
#[derive(Clone)]
#[must_use]
pub struct AdminBuilder {
    settings: Settings,
    listener: Listener,
}

impl AdminBuilder {
    service_settings!();

    /// Checks the settings. Nothing connects before the first call.
    pub fn build(self) -> Result<Admin> {
        let (settings, listener) = (self.settings.checked()?, self.listener);
        if settings.is_grpc() {
            return Err(crate::model::Error::needs_remoting("`Admin`"));
        }
        Ok(Admin(Arc::new(Inner { settings, listener, lifecycle: Lifecycle::new("admin") })))
    }
}

impl Admin {
    /// Starts describing an admin.
    pub fn builder() -> AdminBuilder {
        AdminBuilder { settings: Settings::default(), listener: Listener::default() }
    }

    /// Makes the admin ready for calls.
    pub async fn start(&self) -> Result<()> {
        let open = |stop: tokio_util::sync::CancellationToken| async move {
            let registration = Registration::acquire(&self.0.settings, Role::Guest)?;
            let (reporter, events) = self.0.listener.open();
            let (instance, schedules) = (registration.instance.clone(), Default::default());
            let session = Arc::new(Session { instance, reporter, schedules });
            registration.register(session.clone());
            let task = events.beside(async move {
                stop.cancelled().await;
                let deadline = registration.instance.remoting.request_deadline();
                registration.release(deadline).await;
                Ok(())
            });
            Ok((session, task))
        };
        self.0.lifecycle.start(open).await
    }

    /// Releases the admin's connections. Dropping the last clone does so too, without waiting.
    pub async fn shutdown(&self) -> Result<()> {
        self.0.lifecycle.shutdown().await
    }

    /// Where the admin is in its life.
    pub fn state(&self) -> State {
        self.0.lifecycle.state()
    }
}

struct Session {
    instance: Arc<Instance>,
    reporter: Reporter,
    schedules: schedule::Schedules,
}

impl Admin {
    /// The running session, and a topic's name on the wire.
    fn for_topic(&self, verb: &'static str, topic: &str) -> Result<(&Session, String)> {
        Ok((self.0.lifecycle.running(verb)?, self.0.settings.namespace.topic(topic)?))
    }

    /// The running session, and a group's name on the wire.
    fn for_group(&self, verb: &'static str, group: &str) -> Result<(&Session, String)> {
        Ok((self.0.lifecycle.running(verb)?, self.0.settings.namespace.group(group)?))
    }

    /// A topic's name on the wire with the brokers that have it or, without a topic, every broker.
    async fn hosts_or_all(
        &self,
        session: &Session,
        topic: Option<&str>,
    ) -> Result<(Option<String>, Vec<Arc<Broker>>)> {
        let Some(topic) = topic else { return Ok((None, session.brokers().await?)) };
        let topic = self.0.settings.namespace.topic(topic)?;
        let hosts = session.hosts(&topic).await?;
        Ok((Some(topic), hosts))
    }
}

impl Session {
    fn queue(&self, wire: &MessageQueue) -> Queue {
        Queue::new(self.unwrap(&wire.topic), &wire.broker_name, wire.queue_id.max(0) as u32)
    }

    fn unwrap(&self, name: &str) -> String {
        self.instance.settings.namespace.unwrap(name)
    }

    /// A name without the namespace's prefix, unless it is outside the namespace.
    fn own_name(&self, name: &str) -> Option<String> {
        Some(self.unwrap(name)).filter(|bare| self.instance.settings.namespace.0.is_empty() || bare != name)
    }

    fn own_names(&self, names: impl IntoIterator<Item = String>) -> Vec<String> {
        Vec::from_iter(BTreeSet::from_iter(names.into_iter().filter_map(|name| self.own_name(&name))))
    }
}

/// Brokers give 0 or less for "never".
fn time_of(epoch_millis: i64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(epoch_millis.try_into().ok().filter(|millis| *millis > 0)?))
}

impl Member for Session {
    fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    fn topics(&self) -> Vec<String> {
        Vec::new()
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("state", &self.state()).finish()
    }
}

impl fmt::Debug for AdminBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
