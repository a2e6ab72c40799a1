//! Popping lite topics. Each is an ordered queue, and a pop reads those that its client has events for.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::command::{
    Ack, ChangeInvisibleTime, InvisibleTimeReply, PopLite, PopLiteReply,
};
use liftmq_remoting::protocol::pop::{Checkpoint, ORDERED};
use liftmq_remoting::protocol::{code, names};

use super::dispatch::Serving;
use super::filter::Filter;
use super::pop::{MAX_REPLY_BYTES, nothing_found};
use super::pop_leases::GroupQueue;
use super::{Answer, State};
use crate::server::{Call, Refusal};

const MAX_HELD: usize = 100_000;

pub(super) struct HeldLitePop {
    request: PopLite,
    call: Call,
    deadline: i64,
}

fn invalid(remark: impl AsRef<str>) -> Refusal {
    Refusal::new(code::INVALID_PARAMETER, remark)
}

/// Apache gives one count for all, or else only those of the messages that came before.
fn note_counts(list: &mut Vec<String>, offsets: &[i64], deliveries: &[i32]) {
    if deliveries.iter().all(|count| *count == 0) {
        return list.extend(offsets.iter().map(|_| "0".into()));
    }
    let repeated = offsets.iter().zip(deliveries).filter(|(_, count)| **count > 0);
    list.extend(repeated.map(|(offset, count)| format!("0 qo0%{offset} {count}")));
}

impl State {
    pub(super) fn pop_lite(&mut self, request: PopLite, serving: &Serving) -> Answer {
        serving.require_master()?;
        let PopLite { topic, group, born_time, poll_time, max_messages, .. } = &request;
        let deadline = self.pop_deadline(*born_time, *poll_time, *max_messages)?;
        self.check_readable(topic, 0)?;
        if self.topic(topic)?.message_type() != "LITE" {
            return Err(invalid(format!("the topic [{topic}] message type not match")));
        } else if self.consuming_group(group)?.lite_parent() != Some(topic) {
            return Err(invalid(format!("subscription bind topic not match, {group}")));
        } else if self.held_lite_pops.len() >= MAX_HELD {
            return Err(Refusal::new(code::POLLING_FULL, format!("{MAX_HELD} pops are waiting already")));
        }
        let pop = HeldLitePop { request, call: serving.call.clone(), deadline };
        if !self.try_to_answer_lite(&pop) {
            self.held_lite_pops.push(pop);
        }
        Ok(())
    }

    pub(super) fn wake_lite_pops(&mut self) {
        let mut held = std::mem::take(&mut self.held_lite_pops);
        held.retain(|pop| pop.call.peer.connection.is_usable() && !self.try_to_answer_lite(pop));
        self.held_lite_pops = held;
    }

    fn try_to_answer_lite(&mut self, pop: &HeldLitePop) -> bool {
        match self.gather_lite(&pop.request) {
            Some(reply) => pop.call.answer(Ok(reply)),
            None if pop.deadline <= self.now => pop.call.refuse(nothing_found()),
            None => {
                self.wake_at(pop.deadline);
                return false;
            }
        }
        true
    }

    /// An event is used up even if its queue is blocked. The end of the block raises another.
    fn gather_lite(&mut self, request: &PopLite) -> Option<PopLiteReply> {
        let PopLite { client_id, group, attempt_id, invisible_time, .. } = request;
        let (mut records, mut counts, mut read) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut wanted = usize::try_from(request.max_messages).unwrap_or(0);
        while wanted > 0
            && records.len() < MAX_REPLY_BYTES
            && let Some(topic) = self.lite.next_event(client_id, self.now)
        {
            let queue = GroupQueue { group: group.clone(), topic, queue_id: 0 };
            if !read.insert(queue.topic.clone()) || self.is_blocked(&queue, attempt_id) {
                continue;
            }
            let start = self.pop_position(&queue, false);
            self.offsets.commit(group, &queue.topic, 0, start);
            let entries = self.store.read(&queue.topic, 0, start, wanted, &Filter::All).entries;
            if !entries.is_empty() {
                let offsets = Vec::from_iter(entries.iter().map(|(offset, _)| *offset));
                note_counts(&mut counts, &offsets, &self.block(queue, attempt_id, *invisible_time, &offsets));
                entries.iter().for_each(|(_, entry)| records.extend_from_slice(&entry.raw));
                wanted -= entries.len();
                self.wake_at(self.now.saturating_add(*invisible_time));
            }
        }
        (!records.is_empty()).then(|| PopLiteReply {
            pop_time: self.now,
            invisible_time: *invisible_time,
            revive_queue: ORDERED,
            order_counts: counts.join(";"),
            records: records.into(),
        })
    }

    /// Raises an event for each lite topic whose unacknowledged messages have become visible again.
    pub(super) fn revive_lite_topics(&mut self) {
        let lite =
            self.ordered_pops.iter().filter(|(queue, _)| queue.topic.starts_with(names::LITE_QUEUE_PREFIX));
        for queue in Vec::from_iter(lite.filter(|(_, pop)| pop.is_open()).map(|(queue, _)| queue.clone())) {
            if !self.is_blocked(&queue, "") {
                self.raise_lite_event(&queue.topic, Some(&queue.group), "");
            }
        }
    }

    fn popped_lite_queue(
        &self,
        group: String,
        topic: &str,
        lite_topic: &str,
        offset: i64,
    ) -> Answer<GroupQueue> {
        self.topic(topic)?;
        let topic = names::lite_queue(topic, lite_topic);
        if offset > self.store.range(&topic, 0).end {
            return Err(Refusal::new(code::NO_MESSAGE, "ack offset illegal."));
        }
        Ok(GroupQueue { group, topic, queue_id: 0 })
    }

    pub(super) fn ack_lite(
        &mut self,
        Ack { group, topic, lite_topic, queue_id, offset, checkpoint, .. }: Ack,
    ) -> Answer {
        if self.group(&group)?.lite_parent() != Some(&topic) {
            return Err(invalid("group type or bind topic not match."));
        }
        let queue = self.popped_lite_queue(group, &topic, &lite_topic, offset)?;
        let Checkpoint { pop_time, revive_queue, .. } = checkpoint.parse()?;
        if queue_id != 0 || revive_queue != ORDERED {
            return Err(invalid("ack queue illegal."));
        }
        self.ack_in_order(&queue, offset, pop_time)?;
        self.resume_lite_topic(&queue);
        Ok(())
    }

    pub(super) fn hide_lite(&mut self, request: ChangeInvisibleTime) -> Answer<InvisibleTimeReply> {
        let ChangeInvisibleTime {
            group, topic, lite_topic, offset, checkpoint, invisible_time, suspend, ..
        } = request;
        let queue = self.popped_lite_queue(group, &topic, &lite_topic, offset)?;
        let Checkpoint { pop_time, revive_queue, .. } = checkpoint.parse()?;
        let until = self.now.saturating_add(invisible_time);
        match self.ordered_pops.get_mut(&queue).filter(|_| suspend == Some(true)) {
            Some(pop) => pop.suspend(pop_time, until),
            None => self.block_until(&queue, offset, pop_time, until),
        }
        self.resume_lite_topic(&queue);
        Ok(InvisibleTimeReply { pop_time, invisible_time: until.saturating_sub(pop_time), revive_queue })
    }

    fn resume_lite_topic(&mut self, queue: &GroupQueue) {
        if !self.is_blocked(queue, "") {
            self.raise_lite_event(&queue.topic, Some(&queue.group), "");
            self.wake_lite_pops();
        }
    }
}
