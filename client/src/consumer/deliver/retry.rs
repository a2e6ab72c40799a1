//! What becomes of a message that has failed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::{Deliverer, QueueId, open_queue};
use crate::model::{Error, Event, Received, Reject, RejectAction};
use crate::settings::ConsumerOptions;
use crate::support::clock;

/// The broker's default delay levels, from level 1, in seconds.
const DELAY_LEVELS: [u64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];
const FIRST_RETRY_LEVEL: u32 = 3;
/// A local back-off grows to this many times `retry_delay`.
const LONGEST_BACKOFF: u32 = 30;
/// Under a retry policy, the consumer times any wait below this itself. A broker would stretch it, to
/// its next delay level or, with POP, by some seconds.
const SHORT_WAIT: Duration = Duration::from_secs(10);
/// Failures of one message in a row after which an orderly queue counts as stuck.
const FAILURES_TO_BE_STUCK: u32 = 2;
/// The least wait after a broker has not taken a message back.
const SHORTEST_SEND_BACK_RETRY: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryDecision {
    /// Kept here, and delivered again after a wait.
    Redeliver(Duration),
    /// Popped again after a wait, by any member.
    GiveBack(Duration),
    /// Stored in the group's retry topic, with this delay level.
    RetryTopic(u32),
    DeadLetter,
}

/// A failed message that its source has to take to the broker.
pub(crate) struct Failure {
    pub message: Received,
    pub reject: Reject,
    pub decision: RetryDecision,
}

#[derive(Clone, Copy)]
pub(crate) struct RetryRules {
    /// The redeliveries after which a message is dead-lettered.
    pub limit: Option<u32>,
    first_delay: Duration,
    is_orderly: bool,
    uses_retry_topic: bool,
    is_leased: bool,
    /// Whether the consumer times short waits itself, or all waits, where it could leave them to the broker.
    keeps_short_waits: bool,
    keeps_all_waits: bool,
}

impl RetryRules {
    pub fn new(options: &ConsumerOptions) -> Self {
        let uses_retry_topic = options.reads_retry_topic() && !options.orderly;
        let is_leased = options.is_leased;
        let can_keep = !is_leased || (options.handlers.is_some() && options.auto_extend);
        Self {
            is_leased,
            keeps_short_waits: options.retry_policy.is_some() && can_keep,
            keeps_all_waits: options.is_orderly_by_key(),
            limit: options.retry_limit(),
            first_delay: options.first_retry_delay(),
            is_orderly: options.orderly,
            uses_retry_topic,
        }
    }

    /// Whether a failure of this delivery ends the retries.
    pub fn is_last_try(&self, message: &Received) -> bool {
        self.limit.is_some_and(|limit| message.reconsume_times() >= limit)
    }

    pub fn decide(&self, message: &Received, reject: &Reject) -> RetryDecision {
        match reject.action {
            RejectAction::Unreadable if self.is_orderly => self.after(self.backoff(message), message),
            RejectAction::Unreadable | RejectAction::DeadLetter => RetryDecision::DeadLetter,
            RejectAction::Retry(_) if self.is_last_try(message) => RetryDecision::DeadLetter,
            RejectAction::Retry(Some(delay)) if self.keeps_short_waits && delay < SHORT_WAIT => {
                RetryDecision::Redeliver(delay)
            }
            RejectAction::Retry(delay) if self.uses_retry_topic => {
                let level = match delay {
                    Some(delay) => {
                        DELAY_LEVELS.partition_point(|level| Duration::from_secs(*level) < delay) as u32 + 1
                    }
                    None => message.reconsume_times().saturating_add(FIRST_RETRY_LEVEL),
                };
                RetryDecision::RetryTopic(level.min(DELAY_LEVELS.len() as u32))
            }
            RejectAction::Retry(delay) => self.after(delay.unwrap_or_else(|| self.backoff(message)), message),
        }
    }

    fn after(&self, wait: Duration, message: &Received) -> RetryDecision {
        // A broker cannot be told of the tries that a popped message has had here, so it then stays.
        let is_kept = self.keeps_all_waits || (self.keeps_short_waits && message.failures > 0);
        // A corrupt body must not reach the handler. The broker's next copy may be sound.
        if self.is_leased && (!is_kept || message.item().flaw().is_some()) {
            RetryDecision::GiveBack(wait)
        } else {
            RetryDecision::Redeliver(wait)
        }
    }

    fn backoff(&self, message: &Received) -> Duration {
        let longest = self.first_delay.saturating_mul(LONGEST_BACKOFF);
        clock::backoff(self.first_delay, longest, message.reconsume_times().saturating_add(1))
    }
}

/// When a retry is due, and a number that breaks ties.
type RetryKey = (Instant, u64);

/// Failed messages by the time of their next try. A dead letter's goes to the source, and any other to
/// the handler.
#[derive(Default)]
pub(super) struct Retries {
    by_time: BTreeMap<RetryKey, (QueueId, Failure)>,
    /// By queue, page number and tie-breaker.
    by_page: BTreeMap<(QueueId, u64, u64), Instant>,
    added: u64,
}

impl Retries {
    pub fn next_due(&self) -> Option<Instant> {
        self.by_time.keys().next().map(|(due, _)| *due)
    }

    pub fn forget(&mut self, id: QueueId) {
        while self.remove_first(id, 0..=u64::MAX).is_some() {}
    }

    pub fn withdraw(&mut self, id: QueueId, page: u64) -> Option<Received> {
        self.remove_first(id, page..=page)
    }

    fn remove_first(&mut self, id: QueueId, pages: RangeInclusive<u64>) -> Option<Received> {
        let ((_, _, number), due) =
            self.by_page.range((id, *pages.start(), 0)..=(id, *pages.end(), u64::MAX)).next()?;
        self.remove((*due, *number)).map(|(_, failure)| failure.message)
    }

    fn remove(&mut self, key: RetryKey) -> Option<(QueueId, Failure)> {
        let (id, failure) = self.by_time.remove(&key)?;
        self.by_page.remove(&(id, failure.message.page.number, key.1));
        Some((id, failure))
    }

    fn take_due(&mut self, now: Instant) -> Option<(QueueId, Failure)> {
        self.remove(self.by_time.keys().next().copied().filter(|(due, _)| *due <= now)?)
    }
}

impl Deliverer {
    pub(super) fn call_failed(&mut self, id: QueueId, message: Received, reject: Reject, now: Instant) {
        if !message.page.generation.ended.is_cancelled() {
            self.count_failure(Some(id), reject.reason(), now);
            return self.fail(id, message, reject, now);
        }
        // A call that fails because it was cancelled spends no retry. The message stays uncommitted or,
        // if it is leased, is given back.
        if self.is_leased {
            let queue = open_queue(&mut self.queues, id);
            queue.set_aside += 1;
            // Short of a shutdown, it was cancelled for outlasting its invisible time.
            if !queue.is_revoked {
                self.count_failure(Some(id), reject.reason(), now);
            }
            self.pass_to_source(
                id,
                Failure { message, reject, decision: RetryDecision::GiveBack(Duration::ZERO) },
            );
        }
    }

    pub(super) fn fail(&mut self, id: QueueId, message: Received, reject: Reject, now: Instant) {
        self.output.events.push(reject.event(&message));
        open_queue(&mut self.queues, id).set_aside += 1;
        let failure = Failure { decision: self.rules.decide(&message, &reject), message, reject };
        match failure.decision {
            RetryDecision::Redeliver(wait) => {
                let Failure { message, reject, .. } = &failure;
                if self.rules.is_orderly
                    && (message.failures >= FAILURES_TO_BE_STUCK || reject.action == RejectAction::Unreadable)
                {
                    self.mark_stuck(id, message, reject.reason());
                }
                self.retry_at(clock::after(now, wait), id, failure);
            }
            _ => self.pass_to_source(id, failure),
        }
    }

    fn pass_to_source(&mut self, id: QueueId, failure: Failure) {
        let queue = open_queue(&mut self.queues, id);
        queue.failures.push(failure);
        self.output.wake(queue);
    }

    /// The source answers each with [`sent_back`](Self::sent_back) or [`not_sent_back`](Self::not_sent_back).
    pub fn take_failures(&mut self, id: QueueId) -> Vec<Failure> {
        std::mem::take(&mut open_queue(&mut self.queues, id).failures)
    }

    /// The broker has the message again, so here it is finished.
    pub fn sent_back(&mut self, id: QueueId, message: &Received) {
        if let Some(queue) = self.queues.get_mut(&id).filter(|queue| queue.pages.contains(message)) {
            queue.set_aside -= 1;
            self.finish(id, message, 1);
            self.offer(id);
        }
    }

    /// The message stays here, unfinished, and is tried again.
    pub fn not_sent_back(&mut self, id: QueueId, failure: Failure, error: Error, now: Instant) {
        if self.pages(id).contains(&failure.message) {
            self.mark_stuck(id, &failure.message, error);
            let wait = match (failure.reject.action, failure.decision) {
                (RejectAction::Retry(Some(delay)), RetryDecision::RetryTopic(_)) => delay,
                _ => self.rules.backoff(&failure.message).max(SHORTEST_SEND_BACK_RETRY),
            };
            self.retry_at(clock::after(now, wait), id, failure);
        }
    }

    fn mark_stuck(&mut self, id: QueueId, message: &Received, error: Error) {
        let queue = open_queue(&mut self.queues, id);
        if !queue.is_stuck() {
            self.output.events.push(Event::QueueStuck {
                queue: message.queue().clone(),
                offset: message.offset(),
                error,
            });
        }
        queue.stuck_on = queue.stuck_on.max(Some((message.page.number, message.index)));
    }

    fn retry_at(&mut self, due: Instant, id: QueueId, failure: Failure) {
        self.output.wake_timer |= self.retries.next_due().is_none_or(|next| due < next);
        self.retries.added += 1;
        self.retries.by_page.insert((id, failure.message.page.number, self.retries.added), due);
        self.retries.by_time.insert((due, self.retries.added), (id, failure));
    }

    pub(super) fn retry_due(&mut self, now: Instant) {
        while let Some((id, failure)) = self.retries.take_due(now) {
            let (queue, message) = (open_queue(&mut self.queues, id), &failure.message);
            if failure.decision == RetryDecision::DeadLetter {
                self.pass_to_source(id, failure);
                continue;
            }
            queue.set_aside -= 1;
            queue.retry(Received { failures: message.failures.saturating_add(1), ..failure.message });
            self.offer(id);
        }
    }
}
