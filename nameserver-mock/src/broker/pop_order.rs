//! Ordered POP: a queue is blocked until its latest pop is acknowledged or visible again.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::code;

use super::pop_leases::GroupQueue;
use super::{Answer, State};
use crate::server::Refusal;

pub(super) type OrderedPops = BTreeMap<GroupQueue, OrderedPop>;

pub(super) struct OrderedPop {
    attempt_id: String,
    pop_time: i64,
    messages: Vec<Popped>,
}

struct Popped {
    offset: i64,
    earlier_deliveries: i32,
    /// `None` once acknowledged.
    hidden_until: Option<i64>,
}

impl State {
    /// Repeating an attempt id gets past the block, for a consumer whose reply was lost.
    pub(super) fn is_blocked(&mut self, queue: &GroupQueue, attempt_id: &str) -> bool {
        let latest = self.ordered_pops.get(queue).filter(|pop| !pop.is_attempt(attempt_id));
        let until =
            latest.and_then(|pop| pop.messages.iter().filter_map(|message| message.hidden_until).max());
        let until = until.filter(|until| *until > self.now);
        if let Some(until) = until {
            self.wake_at(until);
        }
        until.is_some()
    }

    /// Records a pop, and returns how often each of its messages was delivered before.
    pub(super) fn block(
        &mut self,
        queue: GroupQueue,
        attempt_id: &str,
        invisible_time: i64,
        offsets: &[i64],
    ) -> Vec<i32> {
        let previous = self.ordered_pops.get(&queue);
        let deliveries_of = |offset: &i64| {
            let previous = previous?;
            let message = previous.messages.iter().find(|message| message.offset == *offset)?;
            Some(message.earlier_deliveries.saturating_add(i32::from(!previous.is_attempt(attempt_id))))
        };
        let deliveries: Vec<_> = offsets.iter().map(|offset| deliveries_of(offset).unwrap_or(0)).collect();
        let hidden_until = Some(self.now.saturating_add(invisible_time));
        let messages = (offsets.iter().zip(&deliveries))
            .map(|(&offset, &earlier_deliveries)| Popped { offset, earlier_deliveries, hidden_until })
            .collect();
        let pop = OrderedPop { attempt_id: attempt_id.into(), pop_time: self.now, messages };
        self.ordered_pops.insert(queue, pop);
        deliveries
    }

    pub(super) fn block_until(&mut self, queue: &GroupQueue, offset: i64, pop_time: i64, until: i64) {
        let pop = self.ordered_pops.get_mut(queue).filter(|pop| pop.pop_time == pop_time);
        if let Some(hidden_until) = pop.and_then(|pop| pop.message(offset)?.hidden_until.as_mut()) {
            *hidden_until = until;
            self.wake_pops(&queue.topic);
        }
    }

    pub(super) fn ack_in_order(&mut self, queue: &GroupQueue, offset: i64, pop_time: i64) -> Answer {
        let GroupQueue { group, topic, queue_id } = queue;
        let is_behind = self.offsets.get(group, topic, *queue_id).is_some_and(|position| offset < position);
        let pop = self.ordered_pops.get_mut(queue).filter(|pop| pop.pop_time == pop_time && !is_behind);
        let Some(pop) = pop else { return Ok(()) };
        let Some(message) = pop.message(offset) else {
            return Err(Refusal::new(code::MESSAGE_ILLEGAL, format!("offset is illegal, commit:{offset}")));
        };
        message.hidden_until = None;
        let first_open = pop.messages.iter().find(|message| message.hidden_until.is_some());
        let after_last = pop.messages.last().map_or(offset, |last| last.offset) + 1;
        self.offsets.commit(group, topic, *queue_id, first_open.map_or(after_last, |message| message.offset));
        self.wake_pops(topic);
        Ok(())
    }
}

impl OrderedPop {
    /// Forgets its messages from `end` on, and returns whether any are left.
    pub fn keep_below(&mut self, end: i64) -> bool {
        self.messages.retain(|message| message.offset < end);
        !self.messages.is_empty()
    }

    /// Whether any of its messages is unacknowledged.
    pub fn is_open(&self) -> bool {
        self.messages.iter().any(|message| message.hidden_until.is_some())
    }

    /// Hides all of the pop until then, and takes back one delivery of each message that came before.
    pub fn suspend(&mut self, pop_time: i64, until: i64) {
        for message in self.messages.iter_mut().filter(|_| self.pop_time == pop_time) {
            message.earlier_deliveries = (message.earlier_deliveries - 1).max(0);
            message.hidden_until = message.hidden_until.and(Some(until));
        }
    }

    fn is_attempt(&self, attempt_id: &str) -> bool {
        !attempt_id.is_empty() && self.attempt_id == attempt_id
    }

    fn message(&mut self, offset: i64) -> Option<&mut Popped> {
        self.messages.iter_mut().find(|message| message.offset == offset)
    }
}
