//! The transactions that this process is deciding right now.
//!
//! A checker that ran beside the local work would find nothing committed yet and roll back, and
//! two deciders that both commit deliver two copies. The table is the whole process's, as a broker
//! may ask any producer of the group.

use std::collections::BTreeMap;

use super::Half;
use crate::support::Mutex;

static UNDECIDED: Mutex<BTreeMap<String, Entry>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Entry {
    deciders: usize,
    /// The copy that the broker last asked about.
    checked: Option<Half>,
}

/// While this exists, the checker is not called for its message id.
pub(crate) struct Deciding(String);

impl Deciding {
    pub fn new(id: &str) -> Self {
        UNDECIDED.lock().entry(id.to_owned()).or_default().deciders += 1;
        Self(id.to_owned())
    }

    /// Claims a checked message or, if it is being decided already, only notes where it is now.
    pub fn for_check(half: &Half) -> Option<Self> {
        let id = &half.end.message_id;
        let mut undecided = UNDECIDED.lock();
        let entry = undecided.entry(id.clone()).or_default();
        if entry.deciders > 0 {
            entry.checked = Some(half.clone());
            return None;
        }
        entry.deciders = 1;
        Some(Self(id.clone()))
    }

    /// `known`, or the copy that a check has replaced it with.
    pub fn latest_copy(&self, known: Half) -> Half {
        let checked = UNDECIDED.lock().get(&self.0).and_then(|entry| entry.checked.clone());
        let is_later = |copy: &Half| {
            let follows = copy.address == known.address && copy.end.queue_offset > known.end.queue_offset;
            // A check may come through any proxy, and has no offset there.
            copy.end.group == known.end.group && (follows || (copy.is_behind_proxy && known.is_behind_proxy))
        };
        checked.filter(is_later).unwrap_or(known)
    }
}

impl Drop for Deciding {
    fn drop(&mut self) {
        let mut undecided = UNDECIDED.lock();
        if let Some(entry) = undecided.get_mut(&self.0) {
            entry.deciders -= 1;
            if entry.deciders == 0 {
                undecided.remove(&self.0);
            }
        }
    }
}
