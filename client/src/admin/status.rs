//! How a group is doing, in one look: its lag, its failures and what they have left behind.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use liftmq_remoting::protocol::names;
use liftmq_remoting::simulation;

use super::dead_letters::DeadLetters;
use super::fan_out::Partial;
use super::members::{Activity, Membership};
use super::offsets::{PARALLEL_QUEUES, QueueLag};
use super::{Admin, Session, time_of};
use crate::model::{Broker, Result};

/// For this long, a dead letter counts as new.
const RECENT: Duration = Duration::from_secs(3600);

/// A group at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupStatus {
    /// Its live members.
    pub membership: Membership,
    /// Its place in each queue, sorted.
    pub queues: Vec<QueueStatus>,
    /// Its failed messages that wait for another delivery, whatever their topic. A popped message
    /// counts only once its invisible time has passed.
    pub retries: u64,
    /// Whether `retries` has them all. If not, the brokers hold more delayed messages than one look
    /// reads, or would not show them.
    pub counts_all_retries: bool,
    /// The queues of its dead letters, unless the brokers would not say.
    pub dead_letters: Option<Vec<DeadLetters>>,
    /// Those of `retries` that are not yet due, and so are in no lag.
    delayed_retries: u64,
    /// Running totals over all its topics: the messages that it has passed, and those that it has failed on.
    totals: (u64, u64),
    taken_at: SystemTime,
}

/// A group's place in a queue, and what waits for it there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The offsets.
    pub lag: QueueLag,
    /// How long ago its oldest waiting message was stored, if there is one and it may be read. This
    /// compares the broker's clock with ours.
    pub oldest_age: Option<Duration>,
}

fn is_retry(lag: &QueueLag) -> bool {
    lag.queue.topic().starts_with(names::RETRY_PREFIX)
}

impl GroupStatus {
    /// The sum of the queues' lags.
    pub fn lag(&self) -> u64 {
        self.queues.iter().map(|queue| queue.lag.lag()).sum()
    }

    /// The lag, and the retries that are not yet due.
    pub fn waiting(&self) -> u64 {
        self.lag() + self.delayed_retries
    }

    /// The age of the oldest message that waits in any queue.
    pub fn oldest_age(&self) -> Option<Duration> {
        self.queues.iter().filter_map(|queue| queue.oldest_age).max()
    }

    /// How many dead letters have not been replayed.
    pub fn unreplayed_dead_letters(&self) -> Option<u64> {
        Some(self.dead_letters.as_ref()?.iter().map(DeadLetters::unreplayed).sum())
    }

    /// The age of the newest dead letter, if that is under an hour and it has not been replayed.
    pub fn new_dead_letter_age(&self) -> Option<Duration> {
        let open = self.dead_letters.iter().flatten().filter(|letters| letters.unreplayed() > 0);
        let newest = open.filter_map(|letters| letters.last_stored_at).max()?;
        Some(self.taken_at.duration_since(newest).unwrap_or_default()).filter(|age| *age < RECENT)
    }

    /// Whether, by its members' word for about the last minute, most deliveries fail and leave work
    /// undone, or retries wait and nothing succeeds.
    pub fn is_failing(&self) -> bool {
        let Some(Activity { handled_per_second: handled, failed_per_second: failed, .. }) =
            self.membership.activity(None)
        else {
            return false;
        };
        let has_work_undone = self.waiting() + self.retries > 0 || self.new_dead_letter_age().is_some();
        (failed > handled && has_work_undone) || (handled == 0.0 && self.retries > 0)
    }

    /// How many messages it has passed since an earlier look, and how many of those became retries or dead
    /// letters. This is by the brokers' word, so it also holds for members that report nothing.
    pub fn passed_and_failed_since(&self, earlier: &Self) -> (u64, u64) {
        let passed = self.totals.0.saturating_sub(earlier.totals.0);
        let is_comparable = self.counts_all_retries && earlier.counts_all_retries;
        let failed = if is_comparable { self.totals.1.saturating_sub(earlier.totals.1) } else { 0 };
        (passed, failed.min(passed))
    }

    /// Whether its lag has grown since an earlier look, and some of what waited then still does.
    pub fn is_falling_behind(&self, earlier: &Self) -> bool {
        let still_waits = |now: &QueueStatus| {
            let before = earlier.queues.binary_search_by_key(&&now.lag.queue, |before| &before.lag.queue);
            before.is_ok_and(|at| now.lag.lag() > now.lag.end.saturating_sub(earlier.queues[at].lag.end))
        };
        self.lag() > earlier.lag() && self.queues.iter().any(still_waits)
    }
}

impl Admin {
    /// A group's members, lag, retries and dead letters. `topic` narrows only the [`queues`](GroupStatus::queues).
    ///
    /// To count retries, it reads the brokers' delayed messages: on each call, up to 4,096 for each delay
    /// level that this admin has not read before.
    pub async fn group_status(&self, group: &str, topic: Option<&str>) -> Result<Partial<GroupStatus>> {
        let (session, wire_group) = &self.for_group("examine a group", group)?;
        let chosen = async {
            match topic {
                Some(_) => self.lag(group, topic).await.map(Some),
                None => Ok(None),
            }
        };
        let (membership, all, chosen, brokers) =
            tokio::try_join!(self.members(group), self.lag(group, None), chosen, session.brokers())?;
        let mut missing = [membership.missing, all.missing.clone()].concat();
        missing.extend(chosen.iter().flat_map(|chosen| chosen.missing.clone()));
        missing.sort_by(|one, other| one.broker.cmp(&other.broker));
        missing.dedup_by(|one, other| one.broker == other.broker);
        let answering = Vec::from_iter(
            brokers.into_iter().filter(|broker| missing.iter().all(|missing| missing.broker != broker.name)),
        );

        // These need more rights than the lag does, so they are left out rather than fail the call.
        let taken_at = simulation::time_of_day();
        let shown = chosen.as_ref().unwrap_or(&all).value.clone();
        let queues = stream::iter(shown).map(|lag| session.queue_status(&answering, lag, taken_at));
        let (delayed, dead_letters, queues) = tokio::join!(
            join_all(answering.iter().map(|broker| session.delayed_retries(broker, wire_group))),
            self.dead_letters(group),
            queues.buffered(PARALLEL_QUEUES).collect()
        );
        let dead_letters = dead_letters.ok().map(|letters| letters.value);
        let delayed_retries = delayed.iter().flatten().map(|(count, _)| count).sum();
        let retry_queues = || all.value.iter().filter(|lag| is_retry(lag));
        let failed =
            retry_queues().map(|lag| lag.end).chain(dead_letters.iter().flatten().map(|all| all.end));
        let status = GroupStatus {
            membership: membership.value,
            queues,
            retries: delayed_retries + retry_queues().map(QueueLag::lag).sum::<u64>(),
            counts_all_retries: missing.is_empty()
                && delayed.iter().all(|count| matches!(count, Ok((_, true)))),
            delayed_retries,
            totals: (all.value.iter().map(|lag| lag.committed).sum(), delayed_retries + failed.sum::<u64>()),
            dead_letters,
            taken_at,
        };
        Ok(Partial { value: status, missing })
    }
}

impl Session {
    async fn queue_status(&self, brokers: &[Arc<Broker>], lag: QueueLag, now: SystemTime) -> QueueStatus {
        let stored_at = async {
            let broker = brokers.iter().find(|broker| lag.lag() > 0 && broker.name == lag.queue.broker())?;
            let oldest = self.remote(names::TOOLS_GROUP, &lag.on(broker)).peek(lag.end - lag.lag()).await;
            time_of(oldest.ok()??.store_timestamp())
        };
        let oldest_age = stored_at.await.map(|time| now.duration_since(time).unwrap_or_default());
        QueueStatus { lag, oldest_age }
    }
}
