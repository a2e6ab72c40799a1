//! Which messages a subscription selects.

use std::sync::Arc;

use liftmq_remoting::protocol::command::{CheckSubscription, SubscriptionData, expression_type};
use liftmq_remoting::protocol::{code, java};

use super::dispatch::Serving;
use super::store::Entry;
use super::{Answer, State};
use crate::server::Refusal;
use crate::sql;

#[derive(Clone)]
pub(super) enum Filter {
    All,
    /// As on a real broker, only hashes are compared. Sorted.
    TagHashes(Arc<[i32]>),
    Sql(Arc<sql::Expr>),
}

impl Filter {
    /// The filter of a heartbeat, whose hashes are trusted. `None` if its expression is invalid.
    pub fn registered(subscription: &SubscriptionData) -> Option<Self> {
        if !is_tag_type(&subscription.expression_type) {
            return Self::sql(&subscription.expression_type, &subscription.sub_string).ok();
        }
        Some(match &*subscription.sub_string {
            "*" => Self::All,
            _ => Self::tag_hashes(subscription.code_set.clone()),
        })
    }

    /// The filter that a pull or a pop carries. `None` if it is invalid SQL92.
    pub fn inline(kind: &str, expression: &str) -> Answer<Option<Self>> {
        if !is_tag_type(kind) {
            return Ok(Self::sql(kind, expression).ok());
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

    fn sql(kind: &str, expression: &str) -> Result<Self, String> {
        if kind != expression_type::SQL92 {
            return Err(format!("unknown expression type {kind:?}"));
        }
        sql::parse(expression).map(|parsed| Self::Sql(Arc::new(parsed)))
    }

    fn tag_hashes(mut hashes: Vec<i32>) -> Self {
        hashes.sort_unstable();
        Self::TagHashes(hashes.into())
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        match self {
            Self::All => true,
            Self::TagHashes(hashes) => hashes.binary_search(&entry.tag_hash).is_ok(),
            Self::Sql(condition) => condition.matches(entry.record().properties()),
        }
    }
}

fn is_tag_type(kind: &str) -> bool {
    matches!(kind, "" | expression_type::TAG)
}

pub(super) fn unparsable() -> Refusal {
    Refusal::new(code::SUBSCRIPTION_PARSE_FAILED, "parse the consumer's subscription failed")
}

impl State {
    pub(super) fn check_subscription(&mut self, request: CheckSubscription, _: &Serving) -> Answer {
        let SubscriptionData { expression_type: kind, sub_string, .. } = &request.check.subscription_data;
        if is_tag_type(kind) {
            return Ok(());
        }
        self.check_filter_type(kind)?;
        Filter::sql(kind, sub_string)
            .map(drop)
            .map_err(|error| Refusal::new(code::SUBSCRIPTION_PARSE_FAILED, error))
    }

    pub(super) fn check_filter_type(&self, kind: &str) -> Answer {
        if is_tag_type(kind) || self.shared.settings.sql_filters {
            return Ok(());
        }
        Err(Refusal::system(format!("The broker does not support consumer to filter message by {kind}")))
    }
}
