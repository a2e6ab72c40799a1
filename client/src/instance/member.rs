use std::sync::Arc;

use liftmq_remoting::protocol::command::ConsumerData;
use liftmq_remoting::transport::Handler;
use tokio::sync::Notify;

use super::routes::Routes;
use crate::model::{Broker, Event};
use crate::observe::Reporter;
use crate::support::Mutex;

/// How a producer, consumer or admin appears to the brokers. Group names are the ones on the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Producer(String),
    Consumer(String),
    /// Joins no group.
    Guest,
}

/// The producers, consumers and admins that use one instance.
#[derive(Default)]
pub(super) struct Members {
    pub entries: Mutex<Vec<MemberEntry>>,
    /// Roles that some broker may still list, although their member has gone.
    pub leaving: Mutex<Vec<Role>>,
    /// Wakes the heartbeat task, as the members, their brokers or their connections have changed.
    pub changed: Notify,
}

pub(super) struct MemberEntry {
    pub id: u64,
    pub role: Role,
    /// Absent while the member is being built, and while it is leaving.
    pub member: Option<Arc<dyn Member>>,
}

impl Members {
    pub fn all(&self) -> Vec<Arc<dyn Member>> {
        self.entries.lock().iter().filter_map(|entry| entry.member.clone()).collect()
    }

    pub fn with_role(&self, role: &Role) -> Vec<Arc<dyn Member>> {
        let entries = self.entries.lock();
        entries.iter().filter(|entry| entry.role == *role).filter_map(|entry| entry.member.clone()).collect()
    }

    pub fn has_role(&self, role: &Role) -> bool {
        self.entries.lock().iter().any(|entry| entry.role == *role) || self.leaving.lock().contains(role)
    }

    pub fn producer_groups(&self) -> Vec<String> {
        let group = |entry: &MemberEntry| match &entry.role {
            Role::Producer(group) if entry.member.is_some() => Some(group.clone()),
            _ => None,
        };
        self.entries.lock().iter().filter_map(group).collect()
    }

    pub fn report(&self, event: &Event) {
        self.all().iter().for_each(|member| member.reporter().report(event.clone()));
    }
}

/// A producer or consumer, as its instance sees it. No method may block.
pub(crate) trait Member: Send + Sync + 'static {
    fn reporter(&self) -> &Reporter;

    /// The topics, by their wire names, whose routes to keep fresh.
    fn topics(&self) -> Vec<String>;

    /// The brokers to heartbeat. There may be repeats.
    fn brokers(&self, routes: &Routes) -> Vec<Arc<Broker>> {
        let routes = self.topics().into_iter().filter_map(|topic| routes.cached(&topic));
        routes.flat_map(|route| route.brokers.clone()).collect()
    }

    /// A consumer's part of the heartbeat.
    fn consumer_data(&self) -> Option<ConsumerData> {
        None
    }

    /// A route was found for the first time, or differs from the last.
    fn route_changed(&self, _topic: &str) {}

    /// The group's members may have changed.
    fn rebalance(&self) {}

    /// A gRPC proxy asks about a half message, which has this transaction id.
    #[cfg(feature = "grpc")]
    fn check_transaction(&self, _half: liftmq_remoting::protocol::Record, _proxy: &Arc<str>, _id: String) {}

    /// Whether heartbeats are to find out which brokers have lite topics.
    fn uses_lite_topics(&self) -> bool {
        false
    }

    /// Another member has taken a lite topic that only one may have.
    fn lite_topic_taken(&self, _name: &str) {}

    /// Serves the requests that brokers address to this member's group.
    fn handler(&self) -> Option<&dyn Handler> {
        None
    }
}
