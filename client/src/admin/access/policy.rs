//! What a policy says.

use std::fmt;
use std::net::IpAddr;

use liftmq_remoting::protocol::names;

use crate::model::{Error, Namespace, Result};

/// What a policy is about. A name may end in `*`, to stand for all that start so; ACL 1.0 takes that only alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource {
    /// A topic.
    Topic(String),
    /// A consumer group, with its retries.
    Group(String),
    /// A cluster's own settings and status. ACL 1.0 has no such resource.
    Cluster(String),
}

impl Resource {
    pub(super) fn on_wire(&self, namespace: &Namespace) -> Result<Self> {
        let wrap = |name: &str, check: fn(&Namespace, &str) -> Result<String>| match name.strip_suffix('*') {
            Some("") if namespace.0.is_empty() => Ok("*".into()),
            Some("") => Ok(format!("{}%*", namespace.0)),
            Some(prefix) => Ok(check(namespace, prefix)? + "*"),
            None => check(namespace, name),
        };
        match self {
            Self::Topic(name) => wrap(name, Namespace::topic).map(Self::Topic),
            Self::Group(name) => wrap(name, Namespace::group).map(Self::Group),
            Self::Cluster(name) if !(1..=names::MAX_TOPIC_LEN).contains(&name.trim().len()) => {
                Err(Error::invalid(format!("a cluster's name has 1 to {} bytes", names::MAX_TOPIC_LEN)))
            }
            Self::Cluster(_) => Ok(self.clone()),
        }
    }
}

/// As brokers write it, such as `Topic:orders`.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "Topic:{name}"),
            Self::Group(name) => write!(f, "Group:{name}"),
            Self::Cluster(name) => write!(f, "Cluster:{name}"),
        }
    }
}

/// What a user does with a resource. ACL 1.0 has only the first three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Everything.
    All,
    /// Sends.
    Pub,
    /// Consumes.
    Sub,
    /// Creates it.
    Create,
    /// Changes it.
    Update,
    /// Deletes it.
    Delete,
    /// Reads its settings and figures.
    Get,
    /// Lists it.
    List,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Allows or denies a user some actions on one resource.
#[derive(Clone, Debug)]
#[must_use]
pub struct Policy {
    pub(super) resource: Resource,
    pub(super) actions: Vec<Action>,
    pub(super) allows: bool,
    pub(super) sources: Vec<String>,
}

impl Policy {
    /// Allows these actions.
    pub fn allow(resource: Resource, actions: impl IntoIterator<Item = Action>) -> Self {
        Self { resource, actions: actions.into_iter().collect(), allows: true, sources: Vec::new() }
    }

    /// Denies these actions, where a wider policy allows them. ACL 1.0 can deny only [`Action::All`].
    pub fn deny(resource: Resource, actions: impl IntoIterator<Item = Action>) -> Self {
        Self { allows: false, ..Self::allow(resource, actions) }
    }

    /// Applies it only to clients at this IP address or in this range, such as `10.0.0.0/8`, and any others
    /// named. Needs ACL 2.0.
    pub fn source(mut self, addresses: impl Into<String>) -> Self {
        self.sources.push(addresses.into());
        self
    }

    pub(super) fn checked(&self, namespace: &Namespace) -> Result<Self> {
        let is_range = |text: &&String| {
            let (address, bits) = text.split_once('/').unwrap_or((text, "0"));
            let most = address.parse::<IpAddr>().map(|address| if address.is_ipv4() { 32 } else { 128 });
            most.is_ok_and(|most| bits.parse::<u8>().is_ok_and(|bits| bits <= most))
        };
        if let Some(text) = self.sources.iter().find(|text| !is_range(text)) {
            return Err(Error::invalid(format!(
                "{text:?} is not an IP address, or a range such as 10.0.0.0/8"
            )));
        }
        if self.actions.is_empty() {
            return Err(Error::invalid("a policy needs at least one action"));
        }
        Ok(Self { resource: self.resource.on_wire(namespace)?, ..self.clone() })
    }
}

/// A policy as brokers have it. It is listed twice if servers disagree about it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct PolicyInfo {
    /// The user's name.
    pub user: String,
    /// Such as `Topic:orders` or `Group:*`.
    pub resource: String,
    /// Such as `Pub` and `Sub`.
    pub actions: Vec<String>,
    /// Whether it allows them, or denies them.
    pub allows: bool,
    /// The addresses that it applies to. With none, it applies to all.
    pub sources: Vec<String>,
    /// The servers that have it, named as for a [user](super::UserInfo::servers).
    pub servers: Vec<String>,
}
