//! Finds where a topic's newest messages start, by merging its queues backwards.

use std::collections::BinaryHeap;
use std::time::{SystemTime, UNIX_EPOCH};

use liftmq::admin::QueueRange;
use liftmq::{Admin, Queue};

use crate::failure::Result;

const PAGE: u64 = 32;

/// Walks one queue from its end.
struct Cursor<'a> {
    range: &'a QueueRange,
    /// The messages from here on are taken.
    start: u64,
    /// When those just before `start` were stored.
    times: Vec<SystemTime>,
}

impl Cursor<'_> {
    /// When the newest message that is not yet taken was stored.
    async fn newest(&mut self, admin: &Admin) -> Result<Option<SystemTime>> {
        if self.times.is_empty() {
            let from = self.start.saturating_sub(PAGE).max(self.range.first);
            while from + (self.times.len() as u64) < self.start {
                let next = from + self.times.len() as u64;
                let page = admin.read(&self.range.queue, next, (self.start - next) as u32).await?;
                // One that is unreadable or has expired counts as being as old as the one before it.
                for offset in next..page.next.clamp(next + 1, self.start) {
                    let found = page.messages.iter().find(|message| message.offset() == offset);
                    let time = found.map(|message| message.stored_at()).or(self.times.last().copied());
                    self.times.push(time.unwrap_or(UNIX_EPOCH));
                }
            }
        }
        Ok(self.times.last().copied())
    }
}

/// For each queue, the offset from which the topic's newest `count` messages follow.
pub async fn starts(admin: &Admin, ranges: &[QueueRange], count: u64) -> Result<Vec<(Queue, u64)>> {
    let mut cursors: Vec<_> =
        ranges.iter().map(|range| Cursor { range, start: range.end, times: Vec::new() }).collect();
    let mut newest = BinaryHeap::new();
    for (index, cursor) in cursors.iter_mut().enumerate() {
        newest.extend(cursor.newest(admin).await?.map(|time| (time, index)));
    }
    for _ in 0..count {
        let Some((_, index)) = newest.pop() else { break };
        let cursor = &mut cursors[index];
        cursor.times.pop();
        cursor.start -= 1;
        newest.extend(cursor.newest(admin).await?.map(|time| (time, index)));
    }
    Ok(cursors.into_iter().map(|cursor| (cursor.range.queue.clone(), cursor.start)).collect())
}
