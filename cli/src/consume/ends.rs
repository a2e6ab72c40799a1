//! Tells when `consume` has read as far as it was asked to.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use liftmq::admin::QueueRange;
use liftmq::{Admin, Queue};

use crate::failure::{Result, failed};

/// How long a queue may be missing from the brokers' answers, as during an election.
const PATIENCE: Duration = Duration::from_secs(60);

/// The queues that are not yet read, each with the offset to reach.
pub struct Ends {
    unread: BTreeMap<Queue, u64>,
    absent_since: Option<Instant>,
}

impl Ends {
    /// The ends of `ranges`, or their first offsets stored at or after `until`.
    pub async fn of(admin: &Admin, ranges: &[QueueRange], until: Option<SystemTime>) -> Result<Self> {
        let mut unread = BTreeMap::new();
        for range in ranges {
            let end = match until {
                Some(time) => admin.offset_at(&range.queue, time).await?.min(range.end),
                None => range.end,
            };
            unread.extend((end > range.first).then(|| (range.queue.clone(), end)));
        }
        Ok(Self { unread, absent_since: None })
    }

    pub fn unread(&self) -> impl Iterator<Item = &Queue> {
        self.unread.keys()
    }

    /// Returns whether all are read. A queue that has no position is not.
    pub fn strike_off(&mut self, positions: &BTreeMap<Queue, u64>) -> Result<bool> {
        self.unread.retain(|queue, end| positions.get(queue).is_none_or(|position| position < end));
        match (self.unread.keys().find(|queue| !positions.contains_key(queue)), self.absent_since) {
            (None, _) => self.absent_since = None,
            (Some(queue), None) => {
                note!("warning: {queue} has messages left, and is no longer listed; waiting for it");
                self.absent_since = Some(Instant::now());
            }
            (Some(queue), Some(since)) if since.elapsed() > PATIENCE => {
                return failed(format!(
                    "{queue} has messages left, and has not been listed for {PATIENCE:?}"
                ));
            }
            (Some(_), Some(_)) => {}
        }
        Ok(self.unread.is_empty())
    }
}
