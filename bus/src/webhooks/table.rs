//! The definitions that a node knows of. It does no I/O.
//!
//! A deletion always wins, and two copies of a definition merge the same way in either order. So nodes
//! that have read the same records agree, whatever their order and however often they were repeated.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use liftmq::Queue;
use serde::{Deserialize, Serialize};

use super::definition::Definition;
use super::endpoint::Endpoint;
use super::gate::Gate;
use super::http::Connections;
use crate::model::pattern::Pattern;

pub(super) const MAX_WEBHOOKS: usize = 1000;
const MAX_DELETIONS: usize = 10_000;

/// What a record holds.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Changes {
    pub webhooks: Vec<Definition>,
    /// Version 0.1.0 does not read this list. From the other, it would sign them its own way, and store
    /// them again as old ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub standard_webhooks: Vec<Definition>,
    /// Ids, each with the time of its deletion.
    pub deleted: BTreeMap<String, u64>,
}

impl Changes {
    pub fn new(definitions: impl IntoIterator<Item = Definition>, deleted: BTreeMap<String, u64>) -> Self {
        let (standard_webhooks, webhooks) =
            definitions.into_iter().partition(|definition| definition.is_standard);
        Self { webhooks, standard_webhooks, deleted }
    }

    pub fn into_parts(mut self) -> (Vec<Definition>, BTreeMap<String, u64>) {
        let standard = self.standard_webhooks.into_iter().map(|it| Definition { is_standard: true, ..it });
        self.webhooks.extend(standard);
        (self.webhooks, self.deleted)
    }
}

/// Where a record is stored.
#[derive(Clone)]
pub(super) struct Stored {
    pub queue: Queue,
    pub offset: u64,
    pub stored_at: SystemTime,
}

pub(super) struct Hook {
    pub definition: Definition,
    /// It outlasts changes to the definition, as those leave the URL and the pattern alone.
    pub target: Arc<Target>,
}

pub(super) struct Target {
    pub pattern: Pattern,
    pub endpoint: Endpoint,
    pub gate: Gate,
    pub connections: OnceLock<Connections>,
}

/// Each entry has the last copy that was read with all that is known of it.
pub(super) struct Table {
    hooks: BTreeMap<String, (Arc<Hook>, Option<Stored>)>,
    deleted: BTreeMap<String, (u64, Option<Stored>)>,
    concurrency: usize,
}

impl Table {
    pub fn new(concurrency: usize) -> Self {
        Self { hooks: BTreeMap::new(), deleted: BTreeMap::new(), concurrency }
    }

    pub fn hook(&self, id: &str) -> Option<Arc<Hook>> {
        self.hooks.get(id).map(|(hook, _)| hook.clone())
    }

    pub fn was_deleted(&self, id: &str) -> bool {
        self.deleted.contains_key(id)
    }

    pub fn hooks(&self) -> impl Iterator<Item = &Arc<Hook>> {
        self.hooks.values().map(|(hook, _)| hook)
    }

    /// Returns whether any of it was news.
    pub fn merge(&mut self, changes: Changes, copy: Option<&Stored>) -> bool {
        let mut is_news = false;
        let note = |known: &mut Option<Stored>| *known = copy.cloned().or(known.take());
        let (definitions, deleted) = changes.into_parts();
        for (id, at) in deleted {
            self.hooks.remove(&id);
            is_news |= !self.deleted.contains_key(&id);
            note(&mut self.deleted.entry(id).or_insert((at, None)).1);
        }
        for definition in
            definitions.into_iter().filter(|definition| !self.deleted.contains_key(&definition.id))
        {
            if let Some((hook, known)) = self.hooks.get_mut(&definition.id) {
                let merged = hook.definition.merged_with(&definition);
                let is_whole = merged == definition;
                if merged != hook.definition {
                    (*hook, *known) =
                        (Arc::new(Hook { definition: merged, target: hook.target.clone() }), None);
                    is_news = true;
                }
                if is_whole {
                    note(known);
                }
            } else if let (Ok(pattern), Ok(endpoint)) =
                (Pattern::parse(&definition.pattern), Endpoint::parse(&definition.url))
            {
                let (gate, connections) = (Gate::new(self.concurrency), OnceLock::new());
                let hook = Arc::new(Hook {
                    definition,
                    target: Arc::new(Target { pattern, endpoint, gate, connections }),
                });
                self.hooks.insert(hook.definition.id.clone(), (hook, copy.cloned()));
                is_news = true;
            } else {
                tracing::warn!(target: "liftmq_bus", "this node cannot use the URL or pattern of webhook {}", definition.id);
            }
        }
        if self.deleted.len() > MAX_DELETIONS {
            let mut by_age: Vec<_> = self.deleted.iter().map(|(id, (at, _))| (*at, id.clone())).collect();
            by_age.sort_unstable();
            by_age.iter().rev().skip(MAX_DELETIONS).for_each(|(_, id)| drop(self.deleted.remove(id)));
        }
        is_news
    }

    /// The entries that have no copy of which `is_safe` holds.
    pub fn at_risk(&self, is_safe: impl Fn(&Stored) -> bool) -> Changes {
        let lacks = |copy: &Option<Stored>| !copy.as_ref().is_some_and(&is_safe);
        let hooks = self.hooks.values().filter(|(_, copy)| lacks(copy));
        let deleted = self.deleted.iter().filter(|(_, (_, copy))| lacks(copy));
        let deleted = deleted.map(|(id, (at, _))| (id.clone(), *at)).collect();
        Changes::new(hooks.map(|(hook, _)| hook.definition.clone()), deleted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::webhooks::{DestinationPolicy, NewWebhook};

    fn deletions(ids: impl IntoIterator<Item = (String, u64)>) -> Changes {
        Changes { deleted: ids.into_iter().collect(), ..Changes::default() }
    }

    #[test]
    fn a_deletion_wins_in_any_order() {
        let definition =
            NewWebhook::new("http://hooks.test", "**").checked(&DestinationPolicy::new()).unwrap();
        let creation = || Changes { webhooks: vec![definition.clone()], ..Changes::default() };
        let deletion = || deletions([(definition.id.clone(), 1)]);
        for records in [[creation(), deletion(), creation()], [deletion(), creation(), creation()]] {
            let mut table = Table::new(1);
            let news = records.map(|record| table.merge(record, None));
            assert!(news[0] && !news[2] && table.hook(&definition.id).is_none());
        }
    }

    #[test]
    fn a_copy_that_lacks_something_is_not_a_safe_one() {
        let bare = NewWebhook::new("http://hooks.test", "**").checked(&DestinationPolicy::new()).unwrap();
        let disabled = bare.switched(Some("it is gone".into()));
        let copy =
            |offset| Stored { queue: Queue::new("t", "b", 0), offset, stored_at: SystemTime::UNIX_EPOCH };
        let mut table = Table::new(1);
        for (offset, definition) in (0..).zip([&bare, &disabled, &bare]) {
            table.merge(Changes::new([definition.clone()], BTreeMap::new()), Some(&copy(offset)));
        }
        assert!(table.at_risk(|copy| copy.offset == 1).webhooks.is_empty());
        assert!(table.at_risk(|copy| copy.offset != 1).webhooks == [disabled]);
    }

    #[test]
    fn only_the_latest_deletions_are_kept() {
        let mut table = Table::new(1);
        table.merge(deletions((0..MAX_DELETIONS as u64 + 5).map(|at| (at.to_string(), at))), None);
        let kept = table.at_risk(|_| false).deleted;
        assert_eq!((kept.len(), kept.values().min()), (MAX_DELETIONS, Some(&5)));
    }
}
