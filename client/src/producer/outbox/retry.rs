//! What a failed attempt means, and what to do about it.

use std::time::Duration;

use super::batch::History;
use crate::model::{Error, ErrorKind, Refusal};
use crate::settings::ProducerOptions;
use crate::support::clock;

/// An attempt gets at least this long, so that a sound broker is not taken for a silent one.
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The request never reached the broker.
    Unsent,
    /// The request left, and nothing came back.
    Unanswered,
    Busy,
    /// The broker is shutting down, and did not run the request.
    GoingAway,
    /// The broker failed, perhaps after storing.
    Erred,
    /// The broker stores nothing for now, as when its disk is full.
    Unavailable,
    /// The broker does not serve this topic or queue, so the route may be stale.
    WrongPlace,
    /// A new topic of the same name has confirmed the batch, and may not have kept all of it.
    Remade,
    /// A proxy wants the order key in the header, or out of it.
    WrongType,
    /// Some message is not acceptable, or all together are too large.
    Illegal,
    Final,
}

impl Fault {
    pub fn of(error: &Error, may_have_run: bool) -> Self {
        let Some(refusal) = error.refusal() else {
            return match error.kind() {
                ErrorKind::Busy => Self::Busy,
                // The request was too large for a frame.
                ErrorKind::InvalidInput => Self::Illegal,
                ErrorKind::NoRoute => Self::Remade,
                _ if may_have_run => Self::Unanswered,
                _ => Self::Unsent,
            };
        };
        match refusal {
            Refusal::Busy => Self::Busy,
            Refusal::GoingAway => Self::GoingAway,
            Refusal::WrongMessageType => Self::WrongType,
            Refusal::BadMessage | Refusal::NeedsKey => Self::Illegal,
            Refusal::WrongPlace | Refusal::Forbidden | Refusal::NoTopic => Self::WrongPlace,
            Refusal::Unavailable => Self::Unavailable,
            Refusal::Failed | Refusal::Stalled | Refusal::NotReady | Refusal::Expired => Self::Erred,
            _ => Self::Final,
        }
    }

    pub fn is_ambiguous(self) -> bool {
        matches!(self, Self::Unanswered | Self::Erred | Self::Remade)
    }

    /// How long to keep other sends from a broker that has now failed `failures` times in a row.
    pub fn avoidance(self, failures: u32) -> Option<Duration> {
        let (first, longest) = match self {
            Self::Busy | Self::GoingAway => (50, 2_000),
            Self::Erred | Self::Unavailable => (200, 10_000),
            Self::Unanswered => (2_000, 30_000),
            _ => return None,
        };
        Some(clock::backoff(Duration::from_millis(first), Duration::from_millis(longest), failures))
    }

    /// Records the attempt, and returns the pause before another on the same broker, if one is allowed.
    pub fn retry_after(self, history: &mut History, options: &ProducerOptions) -> Option<Duration> {
        history.consecutive_failures += 1;
        let is_allowed = match self {
            Self::WrongType | Self::Illegal | Self::Final => false,
            Self::GoingAway if history.consecutive_failures == 1 => true,
            Self::Unsent | Self::Busy => options.retries > 0,
            _ => {
                history.attempts += 1;
                history.attempts <= options.retries && (options.retry_unknown || !self.is_ambiguous())
            }
        };
        // A route takes a moment to refresh.
        let first = Duration::from_millis(if matches!(self, Self::WrongPlace | Self::Unavailable) {
            200
        } else {
            10
        });
        is_allowed.then(|| clock::backoff(first, Duration::from_millis(400), history.consecutive_failures))
    }
}

/// How long an attempt may take. `timeout` is all the time that its messages were given.
///
/// It may outlive them. A reply that comes too late for them still shows that the broker works, and
/// opens the window for the messages behind. And giving up early on the only broker that a batch can
/// go to would just store it twice.
pub(crate) fn attempt_limit(
    history: &History,
    options: &ProducerOptions,
    could_fail_over: bool,
    (timeout, time_left): (Duration, Duration),
    round_trip: Duration,
) -> Duration {
    let retries_left = options.retries.saturating_sub(history.attempts);
    let share = (time_left / (retries_left.min(2) + 1)).max(SHORTEST_ATTEMPT).max(round_trip * 3);
    let leaves_time_for_another =
        could_fail_over && retries_left > 0 && options.retry_unknown && share < time_left;
    options.attempt_timeout.unwrap_or(if leaves_time_for_another { share } else { timeout })
}
