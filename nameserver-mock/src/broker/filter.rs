//! Which messages a subscription selects.

use std::sync::Arc;

use liftmq_remoting::protocol::command::{SubscriptionData, expression_type};
use liftmq_remoting::protocol::{code, java};

use super::Answer;
use super::store::Entry;
use crate::server::Refusal;

#[derive(Clone)]
pub(super) enum Filter {
    All,
    /// As on a real broker, only hashes are compared. Sorted.
    TagHashes(Arc<[i32]>),
}

impl Filter {
    /// The filter of a heartbeat, whose hashes are trusted. `None` if its expression is invalid.
    pub fn registered(subscription: &SubscriptionData) -> Option<Self> {
        if !is_tag_type(&subscription.expression_type) {
            return None;
        }
        Some(match &*subscription.sub_string {
            "*" => Self::All,
            _ => Self::tag_hashes(subscription.code_set.clone()),
        })
    }

    /// The filter that a pull or a pop carries. `None` if it is invalid SQL92.
    pub fn inline(kind: &str, expression: &str) -> Answer<Option<Self>> {
        if !is_tag_type(kind) {
            return Ok(None);
        }
        if matches!(expression, "" | "*") {
            return Ok(Some(Self::All));
        }
        if expression.split("||").all(str::is_empty) {
            return Err(unparsable());
        }
        let tags = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty());
        Ok(Some(Self::tag_hashes(tags.map(java::string_hash).collect())))
    }

    fn tag_hashes(mut hashes: Vec<i32>) -> Self {
        hashes.sort_unstable();
        Self::TagHashes(hashes.into())
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        match self {
            Self::All => true,
            Self::TagHashes(hashes) => hashes.binary_search(&entry.tag_hash).is_ok(),
        }
    }
}

pub(super) fn is_tag_type(kind: &str) -> bool {
    matches!(kind, "" | expression_type::TAG)
}

pub(super) fn unparsable() -> Refusal {
    Refusal::new(code::SUBSCRIPTION_PARSE_FAILED, "parse the consumer's subscription failed")
}

impl super::State {
    pub(super) fn check_filter_type(&self, kind: &str) -> Answer {
        if is_tag_type(kind) || self.shared.settings.sql_filters {
            return Ok(());
        }
        Err(Refusal::system(format!("The broker does not support consumer to filter message by {kind}")))
    }
}
