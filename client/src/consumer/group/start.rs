//! Where a group that is new to a topic starts.
//!
//! The start position applies once, to the whole topic, and is committed there and then. From then
//! on a queue without an offset can only be a new queue, and is read from its first message.
//!
//! Those commits are many requests, and a start can fail or be seen halfway. So it first commits a
//! marker on each broker, and clears it last. Whoever finds a marker finishes that start.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq_remoting::simulation;

use super::offsets::Offsets;
use crate::model::{Queue, Result, StartFrom};
use crate::support::clock;

const PARALLEL_REQUESTS: usize = 256;
/// The queue id whose committed offset marks an unfinished start. No topic has such a queue, so no
/// tool shows it. The offset is the time to start from, in epoch milliseconds, or 0 once cleared.
/// Other releases read it too: a marker with another meaning needs another id.
pub(crate) const START_MARKER: u32 = 1_000_000_001;

impl Offsets {
    /// Commits the start position on `queues`, all of one topic, unless the group has been there.
    pub async fn fix_start(&self, queues: &[Queue], from: StartFrom) -> Result<()> {
        if from == StartFrom::First {
            return Ok(());
        }
        if let Some(read) = self.wire.with_retries(|| self.find_read(queues)).await? {
            return self.finish_start(&read, queues).await;
        }
        let time = if let StartFrom::Time(time) = from { time } else { simulation::time_of_day() };
        let positions = self.wire.with_retries(|| self.positions(queues, from)).await?;
        // Asked again, after the positions were read: a member that starts beside us then cannot
        // commit a later position over the one from which we have promised to deliver.
        if let Some(read) = self.wire.with_retries(|| self.find_read(queues)).await? {
            return self.finish_start(&read, queues).await;
        }
        let mark = |marker| async move {
            match self
                .wire
                .with_retries(|| self.commit_first(&marker, clock::whole_millis(time).max(1) as u64))
                .await
            {
                // A server that refuses unknown queue ids gets no marker. A passing failure is an error,
                // as that server could take the other commits a moment later, and those must not be seen
                // without the marker.
                Err(error) if error.refusal().is_some_and(|refusal| !refusal.is_transient()) => Ok(()),
                result => result,
            }
        };
        try_join_all(self.markers(queues).into_iter().map(mark)).await?;
        self.commit_start(positions, queues).await
    }

    /// Gives the queues without an offset their start position, if the broker of `read` has a marker.
    async fn finish_start(&self, read: &Queue, queues: &[Queue]) -> Result<()> {
        let Some(marker) = self.markers(std::slice::from_ref(read)).pop() else { return Ok(()) };
        let millis = match self.wire.with_retries(|| self.committed(&marker)).await {
            Err(error) if error.code().is_some() => None,
            result => result?,
        };
        let Some(millis) = millis.filter(|millis| *millis > 0) else { return Ok(()) };
        let from = StartFrom::Time(UNIX_EPOCH + Duration::from_millis(millis));
        let unstarted = |(queue, position): (Queue, u64)| async move {
            let offset = self.wire.with_retries(|| self.committed(&queue)).await?;
            // 4.9 answers 0 for a queue with no offset. If the 0 was really committed, committing the
            // start position again changes nothing.
            let is_unstarted = offset.is_none() || (offset == Some(0) && queue.host().is_v5() != Some(true));
            Result::<_>::Ok(is_unstarted.then_some((queue, position)))
        };
        let positions = stream::iter(self.wire.with_retries(|| self.positions(queues, from)).await?);
        let positions: Vec<_> =
            positions.map(unstarted).buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
        self.commit_start(positions.into_iter().flatten().collect(), queues).await
    }

    async fn commit_start(&self, positions: Vec<(Queue, u64)>, queues: &[Queue]) -> Result<()> {
        let commits = stream::iter(positions).map(|(queue, offset)| async move {
            self.wire.with_retries(|| self.commit_first(&queue, offset)).await
        });
        commits.buffer_unordered(PARALLEL_REQUESTS).try_collect::<()>().await?;
        // A marker that stays does no harm: a queue that is added later has nothing before its time.
        join_all(self.markers(queues).iter().map(|marker| self.commit(marker, 0))).await;
        Ok(())
    }

    /// One for each broker. Local offsets need none, and a static topic's brokers refuse unknown queues.
    fn markers(&self, queues: &[Queue]) -> Vec<Queue> {
        let mut brokers = BTreeSet::new();
        let takes_marker = |queue: &&Queue| self.local.is_none() && !queue.is_static();
        let firsts = queues.iter().filter(takes_marker).filter(|queue| brokers.insert(queue.host().index));
        firsts.map(|queue| Queue { id: START_MARKER, ..queue.clone() }).collect()
    }

    /// Any queue on whose broker the group has an offset for the topic. A failed query is never taken
    /// for "no offset": that would skip the group's backlog.
    async fn find_read(&self, queues: &[Queue]) -> Result<Option<Queue>> {
        let ask = |queue: Queue| async move { (self.committed(&queue).await, queue) };
        let mut answers = stream::iter(queues.to_vec()).map(ask).buffer_unordered(PARALLEL_REQUESTS);
        let (mut asked_brokers, mut verdict) = (BTreeSet::new(), Ok(None));
        while let Some((answer, queue)) = answers.next().await {
            let has_read = match answer {
                Ok(None) => Ok(false),
                // This 0 is either committed, or 4.9's answer for a queue with no offset.
                Ok(Some(0)) if asked_brokers.insert(queue.host().index) => {
                    self.has_offsets_beside(&queue).await
                }
                Ok(Some(offset)) => Ok(offset > 0),
                Err(error) => Err(error),
            };
            match has_read {
                Ok(true) => return Ok(Some(queue)),
                Ok(false) => {}
                Err(error) => {
                    verdict =
                        Err(error.context("cannot tell whether the group is new, and so where to start"))
                }
            }
        }
        verdict
    }

    async fn positions(&self, queues: &[Queue], from: StartFrom) -> Result<Vec<(Queue, u64)>> {
        let position = |queue: Queue| async move {
            let offset = self.remote(&queue).start_offset(from).await;
            offset.map(|offset| (queue, offset))
        };
        stream::iter(queues.to_vec()).map(position).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }
}
