//! Messages that are delivered later, by delay level or by timer.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::command::DelayOffsets;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Frame, Record, code, fastjson};

use super::send::Draft;
use super::topics::{SCHEDULE_TOPIC, TIMER_TOPIC};
use super::{Answer, State};
use crate::clock::millis;
use crate::server::Refusal;

pub(super) const MAX_TIMER_MILLIS: i64 = 3 * 86_400_000;
/// Marks a message that has been through a timer, and holds the millisecond before it is due.
pub(super) const TIMER_OUT: &str = "TIMER_OUT_MS";
/// In order of precedence.
const TIMER_KEYS: [&str; 3] = [key::TIMER_DELAY_SEC, key::TIMER_DELAY_MS, key::TIMER_DELIVER_MS];

/// When each parked message is due, and its place in the log.
pub(super) type Schedule = BTreeSet<(i64, i64)>;

pub(super) fn delay_level(draft: &Draft) -> Answer<i32> {
    let Some(level) = draft.get(key::DELAY_LEVEL) else { return Ok(0) };
    level.parse().map_err(|_| Refusal::system(format!("the delay level {level:?} is not a number")))
}

pub(super) fn has_timer(draft: &Draft) -> bool {
    TIMER_KEYS.iter().any(|name| draft.get(name).is_some()) && draft.get(TIMER_OUT).is_none()
}

fn illegal_timer() -> Refusal {
    let remark = format!(
        "timer message illegal, the delay time should not be bigger than the max delay {MAX_TIMER_MILLIS}ms"
    );
    Refusal::new(code::MESSAGE_ILLEGAL, remark)
}

impl State {
    /// Returns when the message is due, if that is later.
    pub(super) fn park_if_delayed(&self, draft: &mut Draft) -> Answer<Option<i64>> {
        if let Ok(level @ 1..) = usize::try_from(delay_level(draft)?) {
            let levels = &self.shared.settings.delay_levels;
            let level = level.min(levels.len());
            TIMER_KEYS.iter().for_each(|name| draft.set(name, ""));
            draft.set(key::DELAY_LEVEL, level);
            draft.park(SCHEDULE_TOPIC, level as i32 - 1);
            return Ok(Some(self.now + millis(levels[level - 1])));
        }
        if !has_timer(draft) {
            return Ok(None);
        }
        let timer = TIMER_KEYS.iter().find_map(|name| Some((*name, draft.get(name)?.parse::<i64>())));
        let due = match timer {
            Some((key::TIMER_DELAY_SEC, Ok(seconds))) => {
                self.now.saturating_add(seconds.saturating_mul(1000))
            }
            Some((key::TIMER_DELAY_MS, Ok(delay))) => self.now.saturating_add(delay),
            Some((_, Ok(time))) => time,
            _ => return Err(illegal_timer()),
        };
        if due <= self.now {
            return Ok(None);
        }
        if due - self.now > MAX_TIMER_MILLIS {
            return Err(illegal_timer());
        }
        draft.set(TIMER_OUT, due - 1);
        draft.park(TIMER_TOPIC, 0);
        Ok(Some(due))
    }

    pub(super) fn deliver_at(&mut self, due: i64, log_offset: i64) {
        self.schedule.insert((due, log_offset));
        self.wake_at(due);
        // Entries for messages that retention has dropped would otherwise pile up.
        if self.schedule.len() > 2 * self.store.message_count() {
            let kept = self.store.log_range();
            self.schedule.retain(|(_, log_offset)| kept.contains(log_offset));
        }
    }

    /// The messages of one of the two topics that are not yet due, the soonest first.
    pub(super) fn parked(&self, topic: &'static str) -> impl Iterator<Item = Record> {
        let records = self.schedule.iter().filter_map(|(_, at)| Some(self.store.at(*at)?.record()));
        records.filter(move |record| record.topic() == topic)
    }

    pub(super) fn delay_offsets(&self) -> Frame {
        let levels = 1..=self.topics[SCHEDULE_TOPIC].read_queues;
        let offset_table = levels.map(|level| (level, self.store.range(SCHEDULE_TOPIC, level - 1).end));
        let mut offsets = DelayOffsets { offset_table: offset_table.collect() };
        for record in self.parked(SCHEDULE_TOPIC) {
            let level = offsets.offset_table.entry(record.queue_id() + 1);
            level.and_modify(|first| *first = record.queue_offset().min(*first));
        }
        Frame { body: fastjson::to_vec_with_bare_keys(&offsets).into(), ..Frame::new(code::SUCCESS) }
    }

    pub(super) fn deliver_scheduled(&mut self) {
        while let Some(&(due, log_offset)) = self.schedule.first() {
            if due > self.now {
                return self.wake_at(due);
            }
            self.schedule.pop_first();
            let Some(parked) = self.store.at(log_offset).map(|entry| entry.record()) else { continue };
            let Some(mut draft) = Draft::unparked(&parked) else { continue };
            if parked.topic() == TIMER_TOPIC {
                draft.set("TIMER_ENQUEUE_MS", parked.store_timestamp());
                draft.set("TIMER_DEQUEUE_MS", self.now);
            }
            self.put_again(draft, &parked);
        }
    }
}
