//! Finds out whether a broker bans a group from broadcasting, or from a topic.
//!
//! A broker checks both only for a pull that relies on the group's subscription, and ours carry their own.
//! So now and then a pull is preceded by one of the other kind, whose messages are not used.

use std::time::Duration;

use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{Pull, PullReply};
use rustc_hash::FxHashMap;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::Remoting;
use crate::model::{Queue, Refusal, Result};
use crate::support::{Mutex, clock};

/// How soon a broker is asked again that could not tell, as it had had no heartbeat from the group.
const UNHEARD_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Bans {
    is_broadcast: bool,
    interval: Duration,
    /// By broker index and wire topic.
    allowed_until: Mutex<FxHashMap<(usize, SmolStr), Instant>>,
}

impl Bans {
    /// A ban that is set later takes hold within `interval`.
    pub fn new(is_broadcast: bool, interval: Duration) -> Self {
        Self { is_broadcast, interval, allowed_until: Mutex::default() }
    }

    fn key(queue: &Queue) -> (usize, SmolStr) {
        (queue.host().index, queue.topic_broker.wire_topic.clone())
    }

    /// While no ban is known, only the first pull after each interval asks, and the others go on.
    pub(super) fn is_due(&self, queue: &Queue) -> bool {
        // 4.9 has no ban on a topic.
        if !self.is_broadcast && queue.host().is_v5() == Some(false) {
            return false;
        }
        match (self.allowed_until.lock().get_mut(&Self::key(queue)), Instant::now()) {
            (Some(until), now) if now < *until => false,
            (until, now) => {
                until.into_iter().for_each(|until| *until = clock::after(now, self.interval));
                true
            }
        }
    }

    /// Fails if there is a ban, or no answer. Returns a reply that moves the offset, as a broker announces
    /// a reset only once.
    pub(super) async fn ask(
        &self,
        wire: &Remoting,
        address: &str,
        queue: &Queue,
        pull: Pull,
    ) -> Result<Option<PullReply>> {
        // Every queue asks at first, and a version that is too new spares each the transfer of a message. The
        // broker logs a warning for that, so the later, single pulls have an ordinary version.
        let is_first = !self.allowed_until.lock().contains_key(&Self::key(queue));
        let subscription_version = if is_first { i64::MAX } else { 0 };
        let pull = Pull { sys_flag: 0, max_messages: 1, subscription_version, ..pull };
        let (reply, interval) = match wire.call(address, &pull).await {
            Ok(reply) => (Some(reply), self.interval),
            // A static topic's older messages are fetched from their former broker, which has not heard of
            // the group. The present one passes that on as a failure of its own.
            Err(error)
                if error.is(Refusal::NoMembers) || (queue.is_static() && error.is(Refusal::Failed)) =>
            {
                (None, self.interval.min(UNHEARD_INTERVAL))
            }
            // A broker looks at the subscription only after it has found no ban.
            Err(error) if error.is(Refusal::Unsupported) || error.is(Refusal::NoSubscription) => {
                (None, self.interval)
            }
            Err(error) => {
                self.allowed_until.lock().remove(&Self::key(queue));
                return Err(error);
            }
        };
        self.allowed_until.lock().insert(Self::key(queue), clock::deadline(interval));
        Ok(reply.filter(|reply| reply.code == code::PULL_OFFSET_MOVED))
    }
}
