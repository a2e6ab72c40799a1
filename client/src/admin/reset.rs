//! Moving a group's offsets.

use std::collections::BTreeSet;
use std::sync::Arc;

use liftmq_remoting::protocol::command::ResetOffsets;
use liftmq_remoting::protocol::names;

use super::fan_out::{Partial, ask_each};
use super::groups::GroupSettings;
use super::offsets::QueueRange;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Queue, Result, SeekTo};
use crate::support::clock;
use crate::wire::remoting::offset_of;

/// The first release whose brokers carry out resets themselves by default.
const V5_2: (u32, u32) = (5, 2);
/// The timestamp that stands for the end of a queue.
const END: i64 = -1;

/// Where to move a group's offsets.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reset {
    group: String,
    topic: Option<String>,
    to: Target,
    only: Option<Queue>,
}

#[derive(Clone, Debug)]
enum Target {
    Place(SeekTo),
    /// Wherever this other group is.
    Group(String),
}

impl Reset {
    /// Moves every queue of `topic`.
    pub fn topic(group: impl Into<String>, topic: impl Into<String>, to: SeekTo) -> Self {
        Self { topic: Some(topic.into()), ..Self::all_topics(group, to) }
    }

    /// Moves one queue.
    pub fn queue(group: impl Into<String>, queue: Queue, to: SeekTo) -> Self {
        Self { topic: Some(queue.topic().into()), only: Some(queue), ..Self::all_topics(group, to) }
    }

    /// Moves every topic on which the group has offsets or to which its members subscribe. Its retries stay.
    pub fn all_topics(group: impl Into<String>, to: SeekTo) -> Self {
        Self { group: group.into(), topic: None, to: Target::Place(to), only: None }
    }

    /// Moves `group` to where the group `from` is, on one topic or on all of that one's. It creates `group`
    /// where it is missing. The other's retries are not copied.
    pub fn copy(from: impl Into<String>, group: impl Into<String>, topic: Option<&str>) -> Self {
        Self { group: group.into(), topic: topic.map(Into::into), to: Target::Group(from.into()), only: None }
    }
}

/// What a reset does to one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffsetChange {
    /// The queue.
    pub queue: Queue,
    /// The committed offset before; 0 also if there was none.
    pub from: u64,
    /// The offset from which the group reads afterwards.
    pub to: u64,
}

/// How one broker is made to move offsets.
#[derive(Clone, Copy)]
enum Method {
    /// The broker stores each offset, and tells whoever pulls next.
    Assign,
    /// The group has no live member that could overwrite the offset, so a plain commit is enough.
    Commit,
    /// A commit on a broker that assigns offsets. It ignores one until a pull has heard of the last assignment.
    Overrule,
    /// The broker looks this time up in every queue, and tells the live members.
    Push(i64),
}

struct Plan {
    broker: Arc<Broker>,
    topic: String,
    method: Method,
    changes: Vec<OffsetChange>,
}

impl Admin {
    /// What [`reset_offsets`](Self::reset_offsets) would do now, by queue. It changes nothing.
    pub async fn preview_reset(&self, reset: &Reset) -> Result<Partial<Vec<OffsetChange>>> {
        let plans = self.plan_reset(reset).await?;
        Ok(plans
            .map(|plans| plans.into_iter().map(|plan| plan.changes).collect())
            .merged(|change: &OffsetChange| change.queue.clone()))
    }

    /// Moves a group's offsets, backwards or forwards, whether or not it has live members.
    ///
    /// A broker before 5.2 can move live members only on a whole topic and not to an exact offset,
    /// and may put them a little before a given time.
    pub async fn reset_offsets(&self, reset: &Reset) -> Result<Partial<Vec<OffsetChange>>> {
        let (session, group) = &self.for_group("reset offsets", &reset.group)?;
        let Partial { value: plans, missing } = self.plan_reset(reset).await?;
        let mut brokers: Vec<_> = plans.iter().map(|plan| plan.broker.clone()).collect();
        brokers.sort_by_key(|broker| broker.index);
        brokers.dedup_by_key(|broker| broker.index);
        let plans = &plans;
        let apply = |broker: Arc<Broker>| async move {
            if let Target::Group(_) = reset.to {
                session.put_group(group, &GroupSettings::new(), std::slice::from_ref(&broker)).await?;
            }
            let mut changes = Vec::new();
            for plan in plans {
                if plan.broker.name == broker.name {
                    changes.extend(session.apply(plan, group).await?);
                }
            }
            Ok(changes)
        };
        let mut applied = ask_each(&brokers, apply).await?.merged(|change| change.queue.clone());
        applied.missing.extend(missing);
        Ok(applied)
    }

    async fn plan_reset(&self, reset: &Reset) -> Result<Partial<Vec<Plan>>> {
        let (session, group) = &self.for_group("reset offsets", &reset.group)?;
        let Partial { value: topics, mut missing } = self.topics_to_reset(reset).await?;
        let mut plans = Vec::new();
        for topic in &topics {
            let brokers = match &reset.only {
                Some(queue) => vec![session.routed(topic, queue).await?.host().clone()],
                None => session.hosts(topic).await?,
            };
            let planned = ask_each(&brokers, |broker| session.plan(broker, reset, group, topic)).await?;
            plans.extend(planned.value);
            missing.extend(planned.missing);
        }
        // The request itself is at fault, so no part of it is carried out.
        match missing.iter().find(|missing| missing.error.kind() == ErrorKind::InvalidInput) {
            Some(missing) => Err(missing.error.clone()),
            None => Ok(Partial { value: plans, missing }),
        }
    }

    /// By their names on the wire.
    async fn topics_to_reset(&self, reset: &Reset) -> Result<Partial<BTreeSet<String>>> {
        let named = reset.topic.as_ref().map(|topic| self.0.settings.namespace.topic(topic)).transpose()?;
        let reader = match (&reset.to, &named) {
            (Target::Place(_), Some(topic)) => return Ok(Partial::whole([topic.clone()].into())),
            (Target::Place(_), None) => &reset.group,
            (Target::Group(other), _) => other,
        };
        let is_wanted = |topic: &String| {
            !topic.starts_with(names::RETRY_PREFIX) && named.as_ref().is_none_or(|named| named == topic)
        };
        let lags = self.lag(reader, None).await?;
        let topics = lags
            .map(|lags| BTreeSet::from_iter(lags.into_iter().map(|lag| lag.wire_topic).filter(is_wanted)));
        if topics.value.is_empty() {
            topics.complete()?;
            let text =
                format!("group {reader} has no offsets on {}", reset.topic.as_deref().unwrap_or("any topic"));
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        Ok(topics)
    }
}

impl Session {
    async fn plan(&self, broker: Arc<Broker>, reset: &Reset, group: &str, topic: &str) -> Result<Plan> {
        let (mut method, mut ranges, lags) = tokio::try_join!(
            self.method(&broker, reset, group),
            self.ranges(&broker, topic),
            self.lags(&broker, group, topic)
        )?;
        let copied = match &reset.to {
            Target::Group(other) => {
                self.lags(&broker, &self.instance.settings.namespace.group(other)?, topic).await?
            }
            Target::Place(_) => Vec::new(),
        };
        if let Some(queue) = &reset.only {
            ranges.retain(|range| range.queue == *queue);
        }
        if let Method::Push(_) = method {
            self.require_all_written(&broker, topic).await?;
        }
        let is_compacted = matches!(method, Method::Assign) && self.is_compacted(&broker, topic).await?;
        let (mut changes, mut is_before_log) = (Vec::new(), false);
        for range in ranges {
            let Some(lag) = lags.iter().find(|lag| lag.queue == range.queue) else { continue };
            let queue = Queue::on(&broker, range.queue.topic(), topic, range.queue.id());
            let remote = self.remote(names::TOOLS_GROUP, &queue);
            let to = match (&reset.to, method) {
                (Target::Place(SeekTo::First), _) => range.first,
                (Target::Place(SeekTo::Last), _) => range.end,
                (Target::Place(SeekTo::Offset(offset)), _) => within(&range, *offset)?,
                (Target::Place(SeekTo::Time(_)), Method::Push(time)) => remote.search(time).await?,
                (Target::Place(SeekTo::Time(time)), _) => remote.offset_at(*time).await?,
                (Target::Group(_), _) => {
                    let Some(other) = copied.iter().find(|other| other.queue == range.queue) else {
                        continue;
                    };
                    other.committed.max(range.first).min(range.end)
                }
            };
            is_before_log |= is_compacted && to < remote.min_offset().await?;
            changes.push(OffsetChange { queue: range.queue, from: lag.committed, to });
        }
        if changes.is_empty() {
            let text = format!(
                "topic {topic} has no such queue here, or the group's members do not subscribe to it"
            );
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        // A broker assigns no offset that has left its commit log, though a compacted queue still has it.
        if is_before_log {
            if self.connections(&broker, group).await?.is_some() {
                let text =
                    "it cannot move live members to the older messages of a compacted topic; stop them first";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            method = Method::Overrule;
        }
        Ok(Plan { broker, topic: topic.into(), method, changes })
    }

    /// A broker pushes offsets only for the queues that are written to.
    async fn require_all_written(&self, broker: &Broker, topic: &str) -> Result<()> {
        let route = self.instance.routes.get(topic).await?;
        let mut here = route.raw.queue_datas.iter().filter(|data| data.broker_name == broker.name);
        let Some(data) = here.find(|data| data.write_queue_nums < data.read_queue_nums) else {
            return Ok(());
        };
        let text = format!(
            "it would move live members on only {} of its {} queues, as the others are not written to; stop them first",
            data.write_queue_nums, data.read_queue_nums
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// A broker that does not assign offsets would ignore the queue and offset, and move the whole topic.
    async fn method(&self, broker: &Broker, reset: &Reset, group: &str) -> Result<Method> {
        let assigns = match self.config(&broker.require_master()?).await {
            Ok(config) => config.get("useServerSideResetOffset").is_some_and(|is_on| is_on == "true"),
            Err(error) if error.code().is_some() => self.version(broker).await? >= V5_2,
            Err(error) => return Err(error),
        };
        if assigns {
            return Ok(Method::Assign);
        }
        if self.connections(broker, group).await?.is_none() {
            return Ok(Method::Commit);
        }
        match (&reset.to, &reset.only) {
            (Target::Place(SeekTo::First), None) => Ok(Method::Push(0)),
            (Target::Place(SeekTo::Last), None) => Ok(Method::Push(END)),
            // The broker's search returns any one of the messages of a millisecond. So it is asked for
            // the millisecond before, and skips none.
            (Target::Place(SeekTo::Time(time)), None) => {
                Ok(Method::Push((clock::whole_millis(*time) - 1).max(0)))
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "it can move live members only to the start, the end or a time, on a whole topic; stop them first",
            )),
        }
    }

    async fn apply(&self, plan: &Plan, group: &str) -> Result<Vec<OffsetChange>> {
        let topic = &plan.topic;
        let request =
            ResetOffsets { topic: topic.into(), group: group.into(), force: true, ..ResetOffsets::default() };
        let mut changes = plan.changes.clone();
        if let Method::Push(timestamp) = plan.method {
            let moved = self
                .instance
                .remoting
                .call_master(&plan.broker, &ResetOffsets { timestamp, ..request })
                .await?
                .0;
            for (queue, offset) in &moved.offset_table.0 {
                let named = changes.iter_mut().filter(|change| change.queue == self.queue(queue));
                named.for_each(|change| change.to = offset_of(*offset));
            }
            return Ok(changes);
        }
        for OffsetChange { queue, to, .. } in &changes {
            let hosted = Queue::on(&plan.broker, queue.topic(), topic, queue.id());
            if let Method::Overrule = plan.method {
                self.remote(group, &hosted).read(*to, 1).await?;
            }
            if let Method::Commit | Method::Overrule = plan.method {
                self.remote(group, &hosted).commit(*to).await?;
            } else {
                let (queue_id, offset) = (Some(queue.id() as i32), Some(*to as i64));
                self.instance
                    .remoting
                    .call_master(&plan.broker, &ResetOffsets { queue_id, offset, ..request.clone() })
                    .await?;
            }
        }
        Ok(changes)
    }
}

fn within(QueueRange { queue, first, end, .. }: &QueueRange, offset: u64) -> Result<u64> {
    let outside = || Error::invalid(format!("{queue} has no offset {offset}: it runs from {first} to {end}"));
    Some(offset).filter(|offset| (first..=end).contains(&offset)).ok_or_else(outside)
}
