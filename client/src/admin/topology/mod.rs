//! A cluster's topics and groups as a document: exporting it, and making the cluster match it.

mod format;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use format::Topology;
use format::{Entry, GroupEntry, QUEUES, TopicEntry, Values, WRITE_QUEUES};
use liftmq_remoting::protocol::command::{GetTopicConfigs, TopicConfig};
pub use plan::{Change, ChangeKind, Difference, TopologyPlan};

use super::fan_out::ask_each;
use super::system::{SystemTopics, is_system_group};
use super::{Admin, GroupInfo, Session};
use crate::model::{Broker, Result};

/// By name, without the namespace, and then by broker.
type Table<T> = BTreeMap<String, BTreeMap<String, T>>;

/// The applications' topics and groups as they are.
struct Actual {
    brokers: Vec<Arc<Broker>>,
    system: SystemTopics,
    topics: Table<TopicConfig>,
    groups: Table<GroupInfo>,
}

impl Session {
    /// Fails unless every broker answers, as what a silent one has would look absent.
    async fn actual(&self) -> Result<Actual> {
        let (brokers, system) = tokio::try_join!(self.brokers(), self.system_topics())?;
        let ask = |broker: Arc<Broker>| async move {
            let topics = self.instance.remoting.call_master(&broker, &GetTopicConfigs {}).await?.0;
            Ok((topics.topic_config_table, self.group_configs(&broker).await?, broker))
        };
        let (mut topics, mut groups) = (Table::new(), Table::new());
        for (own_topics, own_groups, broker) in ask_each(&brokers, ask).await?.complete()? {
            for (name, config) in own_topics.into_iter().filter(|(name, _)| !system.contains(name)) {
                let Some(name) = self.own_name(&name) else { continue };
                topics.entry(name).or_default().insert(broker.name.to_string(), config);
            }
            for (name, config) in own_groups.into_iter().filter(|(name, _)| !is_system_group(name)) {
                let Some(name) = self.own_name(&name) else { continue };
                groups
                    .entry(name)
                    .or_default()
                    .insert(broker.name.to_string(), GroupInfo::new(&broker, &config));
            }
        }
        Ok(Actual { brokers, system, topics, groups })
    }
}

fn values_of<T, E: Entry>(table: &Table<T>, entry: fn(&T) -> E) -> Table<Values> {
    let by_broker = |all: &BTreeMap<String, T>| {
        all.iter().map(|(broker, one)| (broker.clone(), entry(one).values())).collect()
    };
    table.iter().map(|(name, all)| (name.clone(), by_broker(all))).collect()
}

/// One entry for all brokers: each setting as most of them have it, and the exceptions under `on`.
fn folded<E: Entry>(mut by_broker: BTreeMap<String, Values>, broker_count: usize) -> E {
    if by_broker.values().all(|values| values.get(QUEUES) == values.get(WRITE_QUEUES)) {
        by_broker.values_mut().for_each(|values| drop(values.remove(WRITE_QUEUES)));
    }
    let mut common = Values::new();
    for name in by_broker.values().take(1).flat_map(Values::keys) {
        // An exception can change a setting, but not take it away.
        let all: Vec<_> =
            by_broker.values().map(|values| values.get(name)).collect::<Option<_>>().unwrap_or_default();
        let usual = all.iter().rev().max_by_key(|value| all.iter().filter(|other| other == value).count());
        common.extend(usual.map(|value| (name.clone(), (*value).clone())));
    }
    let mut entry = E::from_values(&common);
    let (brokers, exceptions) = entry.placement();
    *brokers = (by_broker.len() < broker_count).then(|| by_broker.keys().cloned().collect());
    for (broker, mut values) in by_broker {
        values.retain(|name, value| common.get(name) != Some(value));
        exceptions.extend((!values.is_empty()).then(|| (broker, E::from_values(&values))));
    }
    entry
}

impl Admin {
    /// The applications' topics and groups, with their settings. It has no messages, offsets, order lists,
    /// consume modes or users. Fails unless every broker answers.
    pub async fn topology(&self) -> Result<Topology> {
        let Actual { brokers, topics, groups, .. } =
            self.0.lifecycle.running("export a topology")?.actual().await?;
        let (topics, groups) = (values_of(&topics, TopicEntry::of), values_of(&groups, GroupEntry::of));
        Ok(Topology {
            version: Topology::VERSION,
            topics: topics.into_iter().map(|(name, all)| (name, folded(all, brokers.len()))).collect(),
            groups: groups.into_iter().map(|(name, all)| (name, folded(all, brokers.len()))).collect(),
        })
    }
}
