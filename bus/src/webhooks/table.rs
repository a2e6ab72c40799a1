//! The definitions that a node knows of. It does no I/O.
//!
//! A webhook is only ever added and then deleted, and a deletion always wins. So nodes that have read
//! the same records agree, whatever their order and however often they were repeated.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use liftmq::Queue;
use serde::{Deserialize, Serialize};

use super::definition::Definition;
use super::gate::Gate;
use super::http::Endpoint;
use crate::events::pattern::Pattern;

pub(super) const MAX_WEBHOOKS: usize = 1000;
const MAX_DELETIONS: usize = 10_000;

/// What a record holds.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Changes {
    pub webhooks: Vec<Definition>,
    /// Ids, each with the time of its deletion.
    pub deleted: BTreeMap<String, u64>,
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
    pub pattern: Pattern,
    pub endpoint: Endpoint,
    pub gate: Gate,
}

/// Each entry has the copy of it that was read last.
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
        for (id, at) in changes.deleted {
            self.hooks.remove(&id);
            is_news |= !self.deleted.contains_key(&id);
            note(&mut self.deleted.entry(id).or_insert((at, None)).1);
        }
        for definition in
            changes.webhooks.into_iter().filter(|definition| !self.deleted.contains_key(&definition.id))
        {
            if let Some((_, known)) = self.hooks.get_mut(&definition.id) {
                note(known);
            } else if let (Ok(pattern), Ok(endpoint)) =
                (Pattern::parse(&definition.pattern), Endpoint::parse(&definition.url))
            {
                let hook =
                    Arc::new(Hook { definition, pattern, endpoint, gate: Gate::new(self.concurrency) });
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
        Changes {
            webhooks: hooks.map(|(hook, _)| hook.definition.clone()).collect(),
            deleted: deleted.map(|(id, (at, _))| (id.clone(), *at)).collect(),
        }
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
    fn only_the_latest_deletions_are_kept() {
        let mut table = Table::new(1);
        table.merge(deletions((0..MAX_DELETIONS as u64 + 5).map(|at| (at.to_string(), at))), None);
        let kept = table.at_risk(|_| false).deleted;
        assert_eq!((kept.len(), kept.values().min()), (MAX_DELETIONS, Some(&5)));
    }
}
