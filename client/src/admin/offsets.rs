//! What queues hold, and how far groups have read them.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq_remoting::protocol::command::{GetConsumeStats, GetTopicStats, GroupConnections};
use liftmq_remoting::protocol::names::TOOLS_GROUP;

use super::fan_out::{Partial, ask_each};
use super::{Admin, Session, time_of};
use crate::model::{Broker, Queue, Refusal, Result, queue_lag};
use crate::wire::remoting::offset_of;

pub(super) const PARALLEL_QUEUES: usize = 16;

/// The offsets that a queue holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueRange {
    /// The queue.
    pub queue: Queue,
    /// The offset of its oldest message.
    pub first: u64,
    /// The offset that its next message will have.
    pub end: u64,
    /// When its newest message was stored.
    pub last_stored_at: Option<SystemTime>,
}

impl QueueRange {
    /// How many messages it holds, counting those that compaction has removed between them.
    pub fn messages(&self) -> u64 {
        self.end.saturating_sub(self.first)
    }
}

/// A group's place in a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueLag {
    /// The queue.
    pub queue: Queue,
    /// The offset that the group reads next; 0 also if it has none.
    pub committed: u64,
    /// The offset that the queue's next message will have.
    pub end: u64,
    /// When the last message that the group has passed was stored.
    pub last_consumed_stored_at: Option<SystemTime>,
    /// Everything before this offset is known to have expired.
    expired_before: u64,
    pub(super) wire_topic: String,
}

impl QueueLag {
    /// How many messages the queue holds past the committed offset, wanted by the group's filter or not.
    pub fn lag(&self) -> u64 {
        queue_lag(self.committed, self.expired_before..self.end)
    }

    pub(super) fn on(&self, broker: &Arc<Broker>) -> Queue {
        Queue::on(broker, self.queue.topic(), &self.wire_topic, self.queue.id())
    }
}

impl Admin {
    /// The range of each of a topic's queues, sorted.
    pub async fn queue_ranges(&self, topic: &str) -> Result<Partial<Vec<QueueRange>>> {
        let (session, topic) = &self.for_topic("read queue ranges", topic)?;
        let ask = |broker: Arc<Broker>| async move { session.ranges(&broker, topic).await };
        Ok(ask_each(&session.hosts(topic).await?, ask).await?.merged(|range| range.queue.clone()))
    }

    /// A group's place in each queue of `topic`, sorted. Without one, of every topic on which it has
    /// offsets or to which its live members subscribe.
    pub async fn lag(&self, group: &str, topic: Option<&str>) -> Result<Partial<Vec<QueueLag>>> {
        let (session, group) = &self.for_group("read a lag", group)?;
        let (topic, brokers) = &self.hosts_or_all(session, topic).await?;
        let ask = |broker: Arc<Broker>| async move {
            let lags = match topic {
                Some(topic) => session.lags(&broker, group, topic).await?,
                None => session.all_lags(&broker, group).await?.0,
            };
            session.without_expired(&broker, lags).await
        };
        Ok(ask_each(brokers, ask).await?.merged(|lag| lag.queue.clone()))
    }
}

impl Session {
    pub(super) async fn ranges(&self, broker: &Arc<Broker>, topic: &str) -> Result<Vec<QueueRange>> {
        let stats =
            self.instance.remoting.call_master(broker, &GetTopicStats { topic: topic.into() }).await?.0;
        let ranges = stats.offset_table.0.iter().map(|(queue, range)| QueueRange {
            queue: self.queue(queue),
            first: offset_of(range.min_offset),
            end: offset_of(range.max_offset),
            last_stored_at: time_of(range.last_update_timestamp),
        });
        let mut ranges: Vec<_> = ranges.collect();
        let on_broker = |id| Queue::on(broker, &self.unwrap(topic), topic, id);

        // 4.9 lists only the queues that are written to.
        let route = self.instance.routes.get(topic).await?;
        let here = route.raw.queue_datas.iter().find(|data| data.broker_name == broker.name);
        let unlisted = ranges.len() as u32..here.map_or(0, |data| data.read_queue_nums.max(0) as u32);
        let unlisted = stream::iter(unlisted).map(|id| self.range_of(on_broker(id)));
        ranges.extend(unlisted.buffered(PARALLEL_QUEUES).try_collect::<Vec<_>>().await?);

        if ranges.iter().all(|range| range.first == 0) || !self.is_compacted(broker, topic).await? {
            return Ok(ranges);
        }
        let widen = |range: QueueRange| async move {
            let first = self.first_up_to(&on_broker(range.queue.id()), range.first).await?;
            Ok(QueueRange { first, ..range })
        };
        stream::iter(ranges).map(widen).buffered(PARALLEL_QUEUES).try_collect().await
    }

    /// False also if the broker will not say.
    pub(super) async fn is_compacted(&self, broker: &Arc<Broker>, topic: &str) -> Result<bool> {
        match self.remote(TOOLS_GROUP, &Queue::on(broker, topic, topic, 0)).is_compacted().await {
            Err(error) if error.is_denial() || error.is(Refusal::Unsupported) => Ok(false),
            answer => answer,
        }
    }

    async fn range_of(&self, queue: Queue) -> Result<QueueRange> {
        let remote = self.remote(TOOLS_GROUP, &queue);
        let (first, end) = tokio::try_join!(remote.min_offset(), remote.end_offset())?;
        // Only a pull tells the time, and a user who may see the range may not be allowed one.
        let last = if first < end { remote.peek(end - 1).await.ok().flatten() } else { None };
        let last_stored_at = last.and_then(|record| time_of(record.store_timestamp()));
        Ok(QueueRange {
            queue: Queue::new(queue.topic(), queue.broker(), queue.id()),
            first,
            end,
            last_stored_at,
        })
    }

    /// An empty `topic` stands for all on which the group has offsets. Their lags count expired messages.
    pub(super) async fn lags(&self, broker: &Broker, group: &str, topic: &str) -> Result<Vec<QueueLag>> {
        let request = GetConsumeStats { group: group.into(), topic: topic.into() };
        let stats = self.instance.remoting.call_master(broker, &request).await?.0;
        let lags = stats.offset_table.0.into_iter().map(|(queue, lag)| QueueLag {
            queue: self.queue(&queue),
            committed: offset_of(lag.consumer_offset),
            end: offset_of(lag.broker_offset),
            last_consumed_stored_at: time_of(lag.last_timestamp),
            expired_before: 0,
            wire_topic: queue.topic,
        });
        Ok(lags.collect())
    }

    pub(super) async fn without_expired(
        &self,
        broker: &Arc<Broker>,
        lags: Vec<QueueLag>,
    ) -> Result<Vec<QueueLag>> {
        let narrow = |lag: QueueLag| async move {
            // If the broker still has the last message that the group passed, it has all later ones too.
            if lag.lag() == 0 || lag.last_consumed_stored_at.is_some() {
                return Ok(lag);
            }
            let queue = lag.on(broker);
            let min_offset = self.remote(TOOLS_GROUP, &queue).min_offset().await?;
            Ok(QueueLag { expired_before: self.first_up_to(&queue, min_offset).await?, ..lag })
        };
        stream::iter(lags).map(narrow).buffered(PARALLEL_QUEUES).try_collect().await
    }

    /// Looks for what compaction has kept before `min_offset`, if the queue may be read.
    async fn first_up_to(&self, queue: &Queue, min_offset: u64) -> Result<u64> {
        match self.remote(TOOLS_GROUP, queue).first_up_to(min_offset).await {
            Err(error)
                if error.is_denial() || error.is(Refusal::Forbidden) || error.is(Refusal::WrongPlace) =>
            {
                Ok(min_offset)
            }
            first => first,
        }
    }

    /// A group that is stuck on its very first message has no offset, and must show all the same.
    /// Also returns the broker's view of its members.
    pub(super) async fn all_lags(
        &self,
        broker: &Broker,
        group: &str,
    ) -> Result<(Vec<QueueLag>, GroupConnections)> {
        let (mut lags, view) =
            tokio::try_join!(self.lags(broker, group, ""), self.connections(broker, group))?;
        let view = view.unwrap_or_default();
        for topic in view.subscription_table.keys() {
            if lags.iter().all(|lag| lag.wire_topic != *topic) {
                lags.extend(self.lags(broker, group, topic).await?);
            }
        }
        Ok((lags, view))
    }
}
