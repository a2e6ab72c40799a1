//! Who is in a group, and what each member says of itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{
    GetGroupConnections, GetRunningInfo, GroupConnections, MemberConnection, SubscriptionData, consume_type,
    expression_type, message_model,
};
use liftmq_remoting::protocol::names;

use super::fan_out::{Partial, ask_each};
use super::{Admin, Session};
use crate::model::{Broker, Queue, Refusal, Result, unless};

/// A group's live members.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Membership {
    /// One for each connection, by client id. An id that is here twice is used by two processes.
    pub members: Vec<MemberInfo>,
    /// What the brokers take the group to subscribe to: the word of its latest heartbeat.
    pub subscriptions: Vec<SubscriptionInfo>,
    /// Every member gets every message, and keeps its own offsets.
    pub broadcasts: bool,
    /// Members POP, and so own no queues.
    pub pops: bool,
}

impl Membership {
    /// The member that says it reads a queue. Members that pop or broadcast own none.
    pub fn owner(&self, queue: &Queue) -> Option<&MemberInfo> {
        let reads = |report: &MemberReport| report.queues.binary_search(queue).is_ok();
        let mut members = self.members.iter().filter(|_| !self.pops && !self.broadcasts);
        members.find(|member| member.report.as_ref().is_ok_and(reads))
    }

    /// The members' activity together, on one topic or on all, if any of them reports it.
    pub fn activity(&self, topic: Option<&str>) -> Option<Activity> {
        let reports = self.members.iter().flat_map(|member| &member.report);
        reports.filter_map(|report| report.activity(topic)).reduce(Activity::plus)
    }
}

/// What handlers have done in about the last minute. Java's figures are up to 10 s old.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Activity {
    /// Deliveries that succeeded.
    pub handled_per_second: f64,
    /// Deliveries that failed.
    pub failed_per_second: f64,
    /// How long a call took on average, if there was one.
    pub handler_time: Option<Duration>,
}

impl Activity {
    /// The share of deliveries that failed, from 0 to 1, if there were any.
    pub fn failure_rate(&self) -> Option<f64> {
        (self.deliveries() > 0.0).then(|| self.failed_per_second / self.deliveries())
    }

    fn deliveries(&self) -> f64 {
        self.handled_per_second + self.failed_per_second
    }

    fn reported(status: &serde_json::Value) -> Self {
        let figure = |name: &str| status[name].as_f64().unwrap_or(0.0).max(0.0);
        let (handled_per_second, failed_per_second) = (figure("consumeOKTPS"), figure("consumeFailedTPS"));
        let handler_time = Duration::try_from_secs_f64(figure("consumeRT") / 1000.0).ok();
        let handler_time = handler_time.filter(|_| handled_per_second + failed_per_second > 0.0);
        Self { handled_per_second, failed_per_second, handler_time }
    }

    fn plus(self, other: Self) -> Self {
        let busy = |part: Self| part.handler_time.unwrap_or_default().as_secs_f64() * part.deliveries();
        let mean = (busy(self) + busy(other)) / (self.deliveries() + other.deliveries());
        Self {
            handled_per_second: self.handled_per_second + other.handled_per_second,
            failed_per_second: self.failed_per_second + other.failed_per_second,
            handler_time: Duration::try_from_secs_f64(mean).ok(),
        }
    }
}

/// One member of a group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberInfo {
    /// The id by which members share out queues.
    pub client_id: String,
    /// Where it connects from.
    pub address: String,
    /// Such as `JAVA`, `GO` or `RUST`. A broker before 4.9.4 does not know Rust, and has `OTHER`.
    pub language: String,
    /// Its own account of itself, or why it gave none.
    pub report: Result<MemberReport>,
}

/// What a member says that it is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberReport {
    /// By topic, without the group's retry topic.
    pub subscriptions: Vec<SubscriptionInfo>,
    /// The queues that it reads, sorted, those of the retry topic included.
    pub queues: Vec<Queue>,
    /// By topic.
    activities: BTreeMap<String, Activity>,
}

impl MemberReport {
    /// Its activity on one topic or on all, if it reports any. Retries count under their retry topic.
    pub fn activity(&self, topic: Option<&str>) -> Option<Activity> {
        let chosen = self.activities.iter().filter(|(name, _)| topic.is_none_or(|topic| topic == *name));
        chosen.map(|(_, activity)| *activity).reduce(Activity::plus)
    }
}

/// A broker lists no language if the client's is newer than itself.
pub(super) fn language_of(listed: &str) -> String {
    if listed.is_empty() { "OTHER" } else { listed }.into()
}

/// A topic and its filter, in a form that is equal for equal tags in any order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct SubscriptionInfo {
    /// The topic.
    pub topic: String,
    /// The tags that it takes, sorted. With none it takes every tag.
    pub tags: Vec<String>,
    /// The SQL92 condition, if it has one instead of tags.
    pub sql: Option<String>,
}

impl fmt::Display for SubscriptionInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sql {
            Some(condition) => write!(f, "{} (SQL92 {condition})", self.topic),
            None if self.tags.is_empty() => write!(f, "{} (*)", self.topic),
            None => write!(f, "{} ({})", self.topic, self.tags.join(" || ")),
        }
    }
}

impl Admin {
    /// A group's live members, each of which is asked, through a broker, for its subscriptions and queues.
    pub async fn members(&self, group: &str) -> Result<Partial<Membership>> {
        let (session, group) = &self.for_group("list members", group)?;
        let ask = |broker: Arc<Broker>| async move {
            Ok(Vec::from_iter(session.connections(&broker, group).await?.map(|view| (broker, view))))
        };
        let Partial { value: views, missing } = ask_each(&session.brokers().await?, ask)
            .await?
            .merged(|(_, view)| std::cmp::Reverse(view.connection_set.len()));

        // Each broker sees a member on another port, so an id's connections are all taken from one broker.
        let (mut known, mut asking) = (BTreeSet::new(), Vec::new());
        for (broker, view) in &views {
            for member in view.connection_set.iter().filter(|member| !known.contains(&member.client_id)) {
                asking.push(session.member(broker, group, member));
            }
            known.extend(view.connection_set.iter().map(|member| &member.client_id));
        }
        let mut membership = Membership { members: join_all(asking).await, ..Membership::default() };
        membership.members.sort_by_cached_key(|member| (member.client_id.clone(), member.address.clone()));
        if let Some((_, view)) = views.first() {
            membership.subscriptions = session.subscriptions(group, view.subscription_table.values());
            membership.broadcasts = view.message_model == message_model::BROADCASTING;
            membership.pops = view.consume_type == consume_type::POP;
        }
        Ok(Partial { value: membership, missing })
    }
}

impl Session {
    /// Nothing while the group has no member.
    pub(super) async fn connections(&self, broker: &Broker, group: &str) -> Result<Option<GroupConnections>> {
        let request = GetGroupConnections { group: group.into(), broker_name: broker.name.to_string() };
        let view = unless(Refusal::NoMembers, self.instance.remoting.call_master(broker, &request).await)?;
        Ok(view.map(|view| view.0).filter(|view| !view.connection_set.is_empty()))
    }

    async fn member(&self, broker: &Broker, group: &str, member: &MemberConnection) -> MemberInfo {
        let request =
            GetRunningInfo { group: group.into(), client_id: member.client_id.clone(), stack_traces: false };
        let report = self.instance.remoting.call_master(broker, &request).await.map(|info| {
            let pulled =
                info.0.mq_table.0.iter().filter(|(_, progress)| !progress.dropped).map(|(queue, _)| queue);
            let popped = info.0.mq_pop_table.iter().flat_map(|table| &table.0).map(|(queue, _)| queue);
            let mut queues: Vec<_> = pulled.chain(popped).map(|queue| self.queue(queue)).collect();
            queues.sort();
            let statuses = info.0.status_table.iter();
            let activities = statuses.map(|(topic, status)| (self.unwrap(topic), Activity::reported(status)));
            let subscriptions = self.subscriptions(group, &info.0.subscription_set);
            MemberReport { subscriptions, queues, activities: activities.collect() }
        });
        let (address, language) = (member.client_addr.clone(), language_of(&member.language));
        MemberInfo { client_id: request.client_id, address, language, report }
    }

    fn subscriptions<'a>(
        &self,
        group: &str,
        listed: impl IntoIterator<Item = &'a SubscriptionData>,
    ) -> Vec<SubscriptionInfo> {
        let describe = |data: &SubscriptionData| {
            let (topic, expression) = (self.unwrap(&data.topic), data.sub_string.trim());
            if data.expression_type == expression_type::SQL92 {
                return SubscriptionInfo { topic, tags: Vec::new(), sql: Some(expression.into()) };
            }
            let tags =
                expression.split("||").map(str::trim).filter(|tag| !tag.is_empty() && expression != "*");
            let mut tags: Vec<_> = tags.map(String::from).collect();
            tags.sort();
            tags.dedup();
            SubscriptionInfo { topic, tags, sql: None }
        };
        let retry_topic = names::retry_topic(group);
        let mut all: Vec<_> =
            listed.into_iter().filter(|data| data.topic != retry_topic).map(describe).collect();
        all.sort();
        all
    }
}
