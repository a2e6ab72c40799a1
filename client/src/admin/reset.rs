//! Moving a group's offsets.

use std::sync::Arc;

use liftmq_remoting::protocol::command::{GetBrokerConfig, ResetOffsets};
use liftmq_remoting::protocol::names;

use super::fan_out::{Partial, ask_each};
use super::offsets::QueueRange;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Queue, Result, SeekTo};
use crate::support::clock;
use crate::wire::remoting::offset_of;

/// The first release whose brokers carry out resets themselves by default.
const V5_2: (u32, u32) = (5, 2);
/// The timestamp that stands for the end of a queue.
const END: i64 = -1;

/// Where to move a group's offsets on a topic.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reset {
    group: String,
    topic: String,
    to: SeekTo,
    only: Option<Queue>,
}

impl Reset {
    /// Moves every queue of `topic`.
    pub fn topic(group: impl Into<String>, topic: impl Into<String>, to: SeekTo) -> Self {
        Self { group: group.into(), topic: topic.into(), to, only: None }
    }

    /// Moves one queue.
    pub fn queue(group: impl Into<String>, queue: Queue, to: SeekTo) -> Self {
        Self { group: group.into(), topic: queue.topic().into(), to, only: Some(queue) }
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
        let topic = &self.0.settings.namespace.topic(&reset.topic)?;
        let Partial { value: plans, missing } = self.plan_reset(reset).await?;
        let brokers: Vec<_> = plans.iter().map(|plan| plan.broker.clone()).collect();
        let plans = &plans;
        let apply = |broker: Arc<Broker>| async move {
            let plan =
                plans.iter().find(|plan| plan.broker.name == broker.name).expect("each broker has a plan");
            session.apply(plan, group, topic).await
        };
        let mut applied = ask_each(&brokers, apply).await?.merged(|change| change.queue.clone());
        applied.missing.extend(missing);
        Ok(applied)
    }

    async fn plan_reset(&self, reset: &Reset) -> Result<Partial<Vec<Plan>>> {
        let (session, group) = &self.for_group("reset offsets", &reset.group)?;
        let topic = &self.0.settings.namespace.topic(&reset.topic)?;
        let brokers = match &reset.only {
            Some(queue) => vec![session.routed(topic, queue).await?.host().clone()],
            None => session.hosts(topic).await?,
        };
        let plans = ask_each(&brokers, |broker| session.plan(broker, reset, group, topic)).await?;
        // The request itself is at fault, so no part of it is carried out.
        match plans.missing.iter().find(|missing| missing.error.kind() == ErrorKind::InvalidInput) {
            Some(missing) => Err(missing.error.clone()),
            None => Ok(plans),
        }
    }
}

impl Session {
    async fn plan(&self, broker: Arc<Broker>, reset: &Reset, group: &str, topic: &str) -> Result<Plan> {
        let (mut method, mut ranges, lags) = tokio::try_join!(
            self.method(&broker, reset, group),
            self.ranges(&broker, topic),
            self.lags(&broker, group, topic)
        )?;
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
            let to = match (reset.to, method) {
                (SeekTo::First, _) => range.first,
                (SeekTo::Last, _) => range.end,
                (SeekTo::Offset(offset), _) => within(&range, offset)?,
                (SeekTo::Time(_), Method::Push(time)) => remote.search(time).await?,
                (SeekTo::Time(time), _) => remote.offset_at(time).await?,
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
        Ok(Plan { broker, method, changes })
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
        let assigns = match self.instance.remoting.call_master(broker, &GetBrokerConfig {}).await {
            Ok(config) => {
                String::from_utf8_lossy(&config).lines().any(|line| line == "useServerSideResetOffset=true")
            }
            Err(error) if error.code().is_some() => self.version(broker).await? >= V5_2,
            Err(error) => return Err(error),
        };
        if assigns {
            return Ok(Method::Assign);
        }
        if self.connections(broker, group).await?.is_none() {
            return Ok(Method::Commit);
        }
        match (reset.to, &reset.only) {
            (SeekTo::First, None) => Ok(Method::Push(0)),
            (SeekTo::Last, None) => Ok(Method::Push(END)),
            // The broker's search returns any one of the messages of a millisecond. So it is asked for
            // the millisecond before, and skips none.
            (SeekTo::Time(time), None) => Ok(Method::Push((clock::whole_millis(time) - 1).max(0))),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "it can move live members only to the start, the end or a time, on a whole topic; stop them first",
            )),
        }
    }

    async fn apply(&self, plan: &Plan, group: &str, topic: &str) -> Result<Vec<OffsetChange>> {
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
