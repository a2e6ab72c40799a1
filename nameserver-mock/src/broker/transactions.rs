//! Half messages, their ends, and asking producers about those left open.

use std::collections::BTreeMap;
use std::time::Duration;

use liftmq_remoting::protocol::command::{CheckTransaction, Command, EndTransaction};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, RecordParts, code, sys_flag};

use super::dispatch::Serving;
use super::send::{Draft, Placed};
use super::topics::{ABANDONED_TOPIC, HALF_TOPIC};
use super::{Answer, Role, State, schedule};
use crate::clock::{millis, wall_time};
use crate::server::Refusal;

const MAX_CHECKS: u32 = 15;
const CHECKS: &str = "TRANSACTION_CHECK_TIMES";
const TRANSACTION_ID: &str = "__transactionId__";
const LEAST_IMMUNITY: Duration = Duration::from_secs(6);

/// When each open half message is next checked, by its place in the log.
pub(super) type OpenTransactions = BTreeMap<i64, i64>;

pub(super) fn is_half(draft: &Draft) -> Answer<bool> {
    let is_marked = draft.get(key::TRANSACTION).is_some_and(|mark| mark.eq_ignore_ascii_case("true"));
    // Old consumers leave the mark on a message that they send back themselves.
    Ok(is_marked && !(draft.reconsume_times > 0 && schedule::delay_level(draft)? > 0))
}

impl State {
    fn check_interval(&self) -> i64 {
        millis(self.shared.settings.transaction_check_interval)
    }

    /// How long after its birth a half message is left alone, given its own wish in seconds.
    fn immunity(&self, wish: Option<&str>) -> i64 {
        let wish = wish.and_then(|seconds| seconds.parse::<i64>().ok()).unwrap_or(0);
        wish.saturating_mul(1000).max(self.check_interval().min(millis(LEAST_IMMUNITY)))
    }

    pub(super) fn put_half(&mut self, draft: &mut Draft) -> Answer<Placed> {
        draft.set(TRANSACTION_ID, draft.get(key::UNIQUE_ID).unwrap_or_default().to_owned());
        draft.sys_flag &= !sys_flag::TRANSACTION_MASK;
        draft.park(HALF_TOPIC, 0);
        let born = self.shared.clock.adjust(draft.born_timestamp);
        self.open(draft, born.saturating_add(self.immunity(draft.get(key::IMMUNITY))))
    }

    fn open(&mut self, half: &Draft, immune_until: i64) -> Answer<Placed> {
        let placed = self.put_now(half)?;
        let due = immune_until.max(self.now + self.check_interval());
        self.open_transactions.insert(placed.log_offsets[0], due);
        self.wake_at(due);
        Ok(placed)
    }

    /// As on Apache, nothing remembers an end: every commit delivers a copy, even after a rollback.
    pub(super) fn end_transaction(&mut self, request: EndTransaction, serving: &Serving) -> Answer {
        if serving.role == Role::Replica {
            return Err(Refusal::new(code::REPLICA_NOT_AVAILABLE, ""));
        }
        if ![sys_flag::TRANSACTION_COMMIT, sys_flag::TRANSACTION_ROLLBACK].contains(&request.decision) {
            return Ok(());
        }
        let half = self.store.at(request.commit_log_offset).map(|entry| entry.record());
        let half = half.filter(|record| record.topic() == HALF_TOPIC);
        let Some((mut draft, half)) = half.and_then(|half| Some((Draft::unparked(&half)?, half))) else {
            return Err(Refusal::system("Find prepared transaction message failed"));
        };
        let age = wall_time().saturating_sub(half.born_timestamp());
        if !request.from_check
            && half.property(key::IMMUNITY).is_some_and(|wish| age > self.immunity(Some(wish)))
        {
            return Err(Refusal::new(code::ILLEGAL_OPERATION, ""));
        }
        if half.property(key::PRODUCER_GROUP) != Some(&request.group) {
            return Err(Refusal::system("The producer group wrong"));
        }
        if half.queue_offset() != request.queue_offset {
            return Err(Refusal::system("The transaction state table offset wrong"));
        }
        if request.decision == sys_flag::TRANSACTION_COMMIT {
            draft.sys_flag |= sys_flag::TRANSACTION_COMMIT;
            draft.prepared_offset = request.commit_log_offset;
            draft.set(key::REAL_TOPIC, "");
            draft.set(key::REAL_QUEUE_ID, "");
            self.put(&mut draft)?;
        }
        self.open_transactions.remove(&request.commit_log_offset);
        serving.call.answer(Ok(()));
        Ok(())
    }

    /// Its offset in the half topic, or else that topic's end.
    pub(super) fn first_open_transaction(&self) -> i64 {
        let first = self.open_transactions.keys().find_map(|log_offset| self.store.at(*log_offset));
        first.map_or(self.store.range(HALF_TOPIC, 0).end, |entry| entry.record().queue_offset())
    }

    pub(super) fn check_transactions(&mut self) {
        let (kept, mut due) = (self.store.log_range(), Vec::new());
        self.open_transactions.retain(|log_offset, time| {
            if *time <= self.now {
                due.push(*log_offset);
            }
            *time > self.now && kept.contains(log_offset)
        });
        self.wake_at(self.open_transactions.values().copied().min().unwrap_or(i64::MAX));
        for log_offset in due {
            if let Some(half) = self.store.at(log_offset).map(|entry| entry.record()) {
                // One whose properties have no room for the count is abandoned, as on Apache.
                drop(self.check_back(&half));
            }
        }
    }

    /// Each check stores the half message again, so the answer has to name the new offsets.
    fn check_back(&mut self, half: &Record) -> Answer {
        let mut copy = Draft::copy_of(half);
        let checks = copy.get(CHECKS).and_then(|count| count.parse().ok()).unwrap_or(0);
        if checks >= MAX_CHECKS {
            copy.topic = ABANDONED_TOPIC.into();
            self.ensure_topic(ABANDONED_TOPIC, 1)?;
            return self.put_now(&copy).map(drop);
        }
        copy.set(CHECKS, checks + 1);
        let placed = self.open(&copy, self.now)?;
        let (queue_offset, commit_log_offset) = (placed.queue_offset, placed.log_offsets[0]);

        let turn = self.pick(i32::MAX).unsigned_abs() as usize;
        let producers =
            self.members.master().producers.get(copy.get(key::PRODUCER_GROUP).unwrap_or_default());
        let producer = producers.and_then(|members| members.values().nth(turn.checked_rem(members.len())?));
        let (Some(producer), Some(real)) = (producer, Draft::unparked(half)) else { return Ok(()) };
        let mut record = Vec::new();
        let (topic, queue_id, properties) = (&*real.topic, real.queue_id, copy.properties.as_bytes());
        RecordParts { topic, queue_id, queue_offset, commit_log_offset, properties, ..half.parts() }
            .encode(&mut record);
        let id = copy.get(key::UNIQUE_ID).unwrap_or_default();
        let mut request = CheckTransaction {
            queue_offset,
            commit_log_offset,
            message_id: id.into(),
            transaction_id: id.into(),
            offset_id: self.offset_id(commit_log_offset).to_string(),
            broker_name: self.name.to_string(),
            record: record.into(),
        }
        .to_request();
        request.header.fields.set("topic", HALF_TOPIC);
        producer.heartbeat.peer.notify(request);
        Ok(())
    }
}
