//! The changes that make a cluster match a topology.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::format::{Entry, GroupEntry, QUEUES, TopicEntry, Values, WRITE_QUEUES};
use super::{Actual, Table, Topology, values_of};
use crate::admin::fan_out::no_broker;
use crate::admin::{Admin, Session, is_system_group};
use crate::model::{Broker, Error, ErrorKind, Result};

/// What [`Admin::apply_topology`] would do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TopologyPlan {
    /// In the order in which they are made, with deletions last.
    pub changes: Vec<Change>,
    /// What the cluster has beyond the topology and keeps, such as `topic audit`, or `topic orders on broker-b`.
    pub kept: Vec<String>,
}

/// What a [`Change`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ChangeKind {
    /// Adds a topic to brokers that lack it.
    CreateTopic,
    /// Changes a topic's settings.
    UpdateTopic,
    /// Adds a group to brokers that lack it.
    CreateGroup,
    /// Changes a group's settings.
    UpdateGroup,
    /// Deletes a group and its offsets.
    DeleteGroup,
    /// Deletes a topic and its messages.
    DeleteTopic,
}

/// Such as `create topic`.
impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CreateTopic => "create topic",
            Self::UpdateTopic => "update topic",
            Self::CreateGroup => "create group",
            Self::UpdateGroup => "update group",
            Self::DeleteGroup => "delete group",
            Self::DeleteTopic => "delete topic",
        })
    }
}

/// The same change to one topic or group, on one or more brokers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What it does.
    pub kind: ChangeKind,
    /// The topic or the group.
    pub name: String,
    /// The brokers' names.
    pub brokers: Vec<String>,
    /// The settings that change.
    pub differences: Vec<Difference>,
    /// Whether it takes queues away, and so puts their messages out of reach.
    pub drops_queues: bool,
    /// What is sent.
    values: Values,
}

/// A setting that changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// Its name in a [`Topology`].
    pub setting: String,
    /// Its value before, if it had one.
    pub from: Option<String>,
    /// Its value afterwards.
    pub to: String,
}

/// Such as `queues: 4 -> 8`.
impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.from {
            Some(from) => write!(f, "{}: {from} -> {}", self.setting, self.to),
            None => write!(f, "{}: {}", self.setting, self.to),
        }
    }
}

/// Topics or groups.
struct Subject {
    noun: &'static str,
    create: ChangeKind,
    update: ChangeKind,
    delete: ChangeKind,
}

const TOPICS: Subject = Subject {
    noun: "topic",
    create: ChangeKind::CreateTopic,
    update: ChangeKind::UpdateTopic,
    delete: ChangeKind::DeleteTopic,
};
const GROUPS: Subject = Subject {
    noun: "group",
    create: ChangeKind::CreateGroup,
    update: ChangeKind::UpdateGroup,
    delete: ChangeKind::DeleteGroup,
};

/// An entry's settings on each broker that is to have it.
fn unfolded<E: Entry>(entry: &E, known: &[Arc<Broker>]) -> Result<BTreeMap<String, Values>> {
    let (common, mut entry) = (entry.values(), entry.clone());
    let (brokers, exceptions) = entry.placement();
    let brokers =
        brokers.take().unwrap_or_else(|| known.iter().map(|broker| broker.name.to_string()).collect());
    let mut named = brokers.iter().chain(exceptions.keys());
    if let Some(name) = named.find(|name| known.iter().all(|broker| broker.name != **name)) {
        return Err(no_broker(name, known));
    }
    if brokers.is_empty() || exceptions.keys().any(|name| !brokers.contains(name)) {
        return Err(Error::invalid("`brokers` must name at least one, and every one that is under `on`"));
    }
    let mut by_broker = BTreeMap::new();
    for broker in BTreeSet::from_iter(brokers) {
        let mut values = common.clone();
        if let Some(exception) = exceptions.get_mut(&broker) {
            values.extend(exception.values());
            if !matches!(exception.placement(), (None, nested) if nested.is_empty()) {
                return Err(Error::invalid("a table under `on` has only settings, and no `brokers` or `on`"));
            }
        }
        by_broker.insert(broker, E::from_values(&values).normalised()?.values());
    }
    Ok(by_broker)
}

impl Subject {
    /// Nothing if the broker has it as it is wanted. The change names no broker yet.
    fn change(&self, name: &str, wanted: &Values, actual: Option<&Values>) -> Option<Change> {
        let before = |setting: &str| actual?.get(setting);
        let shown = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let mut values = wanted.clone();
        values.retain(|setting, value| before(setting) != Some(value));
        let differences = Vec::from_iter(values.iter().map(|(setting, to)| Difference {
            setting: setting.clone(),
            from: before(setting).map(shown),
            to: shown(to),
        }));
        let queues = values.get(QUEUES).and_then(Value::as_u64);
        // Both counts are checked against each other when the second is given.
        if queues.is_some() {
            values.extend(
                wanted.get_key_value(WRITE_QUEUES).map(|(name, count)| (name.clone(), count.clone())),
            );
        }
        (actual.is_none() || !differences.is_empty()).then(|| Change {
            kind: if actual.is_some() { self.update } else { self.create },
            name: name.into(),
            brokers: Vec::new(),
            differences,
            drops_queues: queues.is_some() && queues < before(QUEUES).and_then(Value::as_u64),
            values,
        })
    }

    fn plan(&self, wanted: &Table<Values>, actual: &Table<Values>, prunes: bool, plan: &mut TopologyPlan) {
        for (name, by_broker) in wanted {
            let mut changes = Vec::<(Change, Vec<String>)>::new();
            for (broker, values) in by_broker {
                let before = actual.get(name).and_then(|all| all.get(broker));
                let Some(change) = self.change(name, values, before) else { continue };
                match changes.iter_mut().find(|(same, _)| *same == change) {
                    Some((_, brokers)) => brokers.push(broker.clone()),
                    None => changes.push((change, vec![broker.clone()])),
                }
            }
            plan.changes.extend(changes.into_iter().map(|(change, brokers)| Change { brokers, ..change }));
        }
        for (name, by_broker) in actual {
            match wanted.get(name) {
                Some(wanted) => {
                    let others = by_broker.keys().filter(|broker| !wanted.contains_key(*broker));
                    plan.kept.extend(others.map(|broker| format!("{} {name} on {broker}", self.noun)));
                }
                None if prunes => plan.changes.push(Change {
                    kind: self.delete,
                    name: name.clone(),
                    brokers: by_broker.keys().cloned().collect(),
                    differences: Vec::new(),
                    drops_queues: false,
                    values: Values::new(),
                }),
                None => plan.kept.push(format!("{} {name}", self.noun)),
            }
        }
    }

    /// `own_name` checks a name, and gives it without the namespace unless it is one of RocketMQ's.
    fn wanted<E: Entry>(
        &self,
        entries: &BTreeMap<String, E>,
        brokers: &[Arc<Broker>],
        own_name: impl Fn(&str) -> Result<Option<String>>,
    ) -> Result<Table<Values>> {
        let mut table = Table::new();
        for (name, entry) in entries {
            let flaw = |flaw: &str| Error::invalid(format!("{} {name} {flaw}", self.noun));
            let own =
                own_name(name)?.ok_or_else(|| flaw("is RocketMQ's own, and has no place in a topology"))?;
            let by_broker = unfolded(entry, brokers)
                .map_err(|error| error.context(format_args!("{} {name}", self.noun)))?;
            if table.insert(own, by_broker).is_some() {
                return Err(flaw("is there twice, with and without the namespace"));
            }
        }
        Ok(table)
    }
}

impl Admin {
    /// The changes that would make the cluster match `topology`. A setting that it leaves out keeps its value.
    /// Only with `prune` are the topics and groups that it lacks deleted, and none is ever taken off just some
    /// brokers. Fails unless every broker answers.
    pub async fn plan_topology(&self, topology: &Topology, prune: bool) -> Result<TopologyPlan> {
        if topology.version != Topology::VERSION {
            let (found, known) = (topology.version, Topology::VERSION);
            return Err(Error::invalid(format!(
                "the topology has version {found}, and this release reads {known}"
            )));
        }
        let (session, namespace) = (self.0.lifecycle.running("plan a topology")?, &self.0.settings.namespace);
        let actual = session.actual().await?;
        let topics = TOPICS.wanted(&topology.topics, &actual.brokers, |name| {
            Ok(Some(namespace.topic(name)?)
                .filter(|name| !actual.system.contains(name))
                .map(|name| session.unwrap(&name)))
        })?;
        let groups = GROUPS.wanted(&topology.groups, &actual.brokers, |name| {
            Ok(Some(namespace.group(name)?)
                .filter(|name| !is_system_group(name))
                .map(|name| session.unwrap(&name)))
        })?;
        let mut plan = TopologyPlan::default();
        TOPICS.plan(&topics, &values_of(&actual.topics, TopicEntry::of), prune, &mut plan);
        GROUPS.plan(&groups, &values_of(&actual.groups, GroupEntry::of), prune, &mut plan);
        plan.changes.sort_by_key(|change| change.kind);
        for change in &plan.changes {
            session.check(change, &actual).await.map_err(|error| change.explain(&error))?;
        }
        Ok(plan)
    }

    /// Makes a plan's changes, in order, and stops at the first that fails. To finish, plan again.
    pub async fn apply_topology(&self, plan: &TopologyPlan) -> Result<()> {
        let (session, namespace) =
            (self.0.lifecycle.running("apply a topology")?, &self.0.settings.namespace);
        let known = session.brokers().await?;
        for change @ Change { name, values, .. } in &plan.changes {
            let brokers = change.hosts(&known)?;
            let applied = match change.kind {
                ChangeKind::CreateTopic | ChangeKind::UpdateTopic => {
                    let settings = TopicEntry::from_values(values).settings();
                    session.put_topic(&namespace.topic(name)?, &settings, brokers).await
                }
                ChangeKind::CreateGroup | ChangeKind::UpdateGroup => {
                    let settings = GroupEntry::from_values(values).settings();
                    session.put_group(&namespace.group(name)?, &settings, &brokers).await
                }
                ChangeKind::DeleteGroup => Ok(self.delete_group(name).await?),
                ChangeKind::DeleteTopic => Ok(self.delete_topic(name).await?),
            };
            applied.map_err(|error| change.explain(&error))?;
        }
        Ok(())
    }
}

impl Change {
    fn explain(&self, error: &Error) -> Error {
        error.context(format_args!("cannot {} {}", self.kind, self.name))
    }

    fn hosts(&self, known: &[Arc<Broker>]) -> Result<Vec<Arc<Broker>>> {
        let find = |name: &String| known.iter().find(|broker| broker.name == *name).cloned();
        self.brokers.iter().map(|name| find(name).ok_or_else(|| no_broker(name, known))).collect()
    }
}

const TYPES_OF_5_5: [&str; 8] =
    ["NORMAL", "FIFO", "DELAY", "TRANSACTION", "PRIORITY", "LITE", "MIXED", "UNSPECIFIED"];

impl Session {
    /// Finds what would stop a plan halfway, or what a broker would confirm and then ignore.
    async fn check(&self, change: &Change, actual: &Actual) -> Result<()> {
        let mut message_type = None;
        let needs_v5 = match change.kind {
            ChangeKind::CreateTopic | ChangeKind::UpdateTopic => {
                let settings = TopicEntry::from_values(&change.values).settings();
                settings.check()?;
                for broker in &change.brokers {
                    let old = actual.topics.get(&change.name).and_then(|all| all.get(broker));
                    settings.request(&change.name, old.cloned())?;
                }
                message_type = settings.message_type.as_deref().map(str::to_uppercase);
                message_type.is_some() || !settings.attributes.is_empty()
            }
            ChangeKind::CreateGroup | ChangeKind::UpdateGroup => {
                let settings = GroupEntry::from_values(&change.values).settings();
                settings.check()?;
                settings.orderly == Some(true) || settings.lite_bind_topic.is_some()
            }
            ChangeKind::DeleteGroup | ChangeKind::DeleteTopic => false,
        };
        for broker in change.hosts(&actual.brokers)? {
            if needs_v5 && !self.instance.remoting.is_v5(&broker).await? {
                let text = format!(
                    "`type`, `attributes`, `orderly` and `lite_bind_topic` need RocketMQ 5, which {} is not",
                    broker.name
                );
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            let Some(name) = &message_type else { continue };
            self.require_type(&broker, name).await?;
            // A later release may have more types.
            if !TYPES_OF_5_5.contains(&name.as_str()) && self.version(&broker).await? <= (5, 5) {
                return Err(Error::invalid(format!(
                    "the type {name} is none of {}",
                    TYPES_OF_5_5.join(", ")
                )));
            }
        }
        Ok(())
    }
}
