//! A webhook as it is stored, and how two copies of it merge. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::signature;
use crate::model::clock;

/// Only its secrets and whether it is disabled ever change. Each of the two has the time of its last
/// change, so that a rotation on one node and a `410` on another do not undo each other.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Definition {
    pub id: String,
    pub url: String,
    pub pattern: String,
    pub name: Option<String>,
    pub secret: Option<String>,
    pub created_at: u64,
    /// A record shows it by the list that it has the definition in.
    #[serde(skip)]
    pub is_standard: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotated_at: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_secret: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_secret_until: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switched_at: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disabled: Option<String>,
    /// Fields of later releases, which must survive being stored again by this one.
    #[serde(flatten)]
    pub unknown: BTreeMap<String, Value>,
}

/// A time for a change that wins over the last one, whatever this node's clock says.
fn after(last: Option<u64>) -> Option<u64> {
    last.map(|last| last.saturating_add(1)).max(Some(clock::now()))
}

impl Definition {
    /// Repeating a rotation keeps the secret from before it, as a caller repeats one that may have failed.
    pub fn rotated(&self, secret: &str, overlap: Duration) -> Self {
        let is_repeat = self.secret.as_deref() == Some(secret);
        let old_secret = if is_repeat { self.overlapping_secret() } else { self.secret.as_ref() };
        Self {
            secret: Some(secret.to_owned()),
            rotated_at: after(self.rotated_at),
            old_secret: old_secret.filter(|_| !overlap.is_zero()).cloned(),
            old_secret_until: Some(clock::now() + clock::millis(overlap)),
            ..self.clone()
        }
    }

    pub fn switched(&self, disabled: Option<String>) -> Self {
        Self { disabled, switched_at: after(self.switched_at), ..self.clone() }
    }

    /// The later of each change, and the unknown fields of both. Ties go by the values, on every node alike.
    pub fn merged_with(&self, other: &Self) -> Self {
        let secrets =
            |it: &Self| (it.rotated_at, it.secret.clone(), it.old_secret.clone(), it.old_secret_until);
        let (rotated_at, secret, old_secret, old_secret_until) = secrets(self).max(secrets(other));
        let switch = |it: &Self| (it.switched_at, it.disabled.clone());
        let (switched_at, disabled) = switch(self).max(switch(other));
        let mut unknown = self.unknown.clone();
        for (name, value) in &other.unknown {
            if unknown.get(name).is_none_or(|ours| ours.to_string().cmp(&value.to_string()).is_lt()) {
                unknown.insert(name.clone(), value.clone());
            }
        }
        Self {
            rotated_at,
            secret,
            old_secret,
            old_secret_until,
            switched_at,
            disabled,
            unknown,
            ..self.clone()
        }
    }

    fn overlapping_secret(&self) -> Option<&String> {
        self.old_secret.as_ref().filter(|_| self.old_secret_until > Some(clock::now()))
    }

    /// The keys that sign a request now.
    pub fn keys(&self) -> Vec<Vec<u8>> {
        let key = |secret: &String| match self.is_standard {
            true => signature::standard_key(secret),
            false => Some(secret.clone().into_bytes()),
        };
        self.secret.iter().chain(self.overlapping_secret()).filter_map(key).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn changes_made_at_once_all_survive_in_either_order() {
        let first = Definition { secret: Some("a".into()), ..Definition::default() };
        let mut rotated = first.rotated("b", Duration::from_secs(60));
        let mut disabled = first.switched(Some("it is gone".into()));
        rotated.unknown.extend([("x".into(), json!(1)), ("z".into(), json!(1))]);
        disabled.unknown.extend([("y".into(), json!(2)), ("z".into(), json!(2))]);
        let merged = rotated.merged_with(&disabled);
        assert!(merged == disabled.merged_with(&rotated) && merged == merged.merged_with(&first));
        assert_eq!((merged.secret.as_deref(), merged.old_secret.as_deref()), (Some("b"), Some("a")));
        assert!(merged.disabled.is_some() && merged.switched(None).merged_with(&merged).disabled.is_none());
        assert_eq!(json!(merged.unknown), json!({ "x": 1, "y": 2, "z": 2 }));
    }

    #[test]
    fn the_old_secret_signs_until_the_overlap_ends_also_after_a_repeat() {
        let first = Definition { secret: Some("a".into()), ..Definition::default() };
        let rotated = first.rotated("b", Duration::from_secs(60)).rotated("b", Duration::from_secs(60));
        assert_eq!(rotated.keys(), [b"b", b"a"]);
        let ended = Definition { old_secret_until: Some(clock::now()), ..rotated };
        assert_eq!(ended.keys(), [b"b"]);
        assert_eq!(ended.rotated("b", Duration::from_secs(60)).keys(), [b"b"]);
    }
}
