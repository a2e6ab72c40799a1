//! POP: the broker keeps the position, and hands each message to whichever consumer asks.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::command::{Pop, PopReply};
use liftmq_remoting::protocol::pop::{Checkpoint, ORDERED, Source};
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{RecordParts, code};

use super::dispatch::Serving;
use super::filter::{self, Filter};
use super::pop_leases::GroupQueue;
use super::store::{Entry, MAX_READ_MESSAGES};
use super::{Answer, State};
use crate::clock::wall_time;
use crate::server::{Call, Refusal};

const MAX_HELD_PER_TOPIC: usize = 1024;
const REVIVE_QUEUES: i32 = 8;
/// One pop in this many reads retries first, so that a backlog does not starve them.
const RETRIES_FIRST_EVERY: i32 = 5;
/// How late a pop may arrive, by its sender's clock, and still be served.
const LATENESS_MILLIS: i64 = 500;
/// Keeps a reply with several large messages within one frame.
pub(super) const MAX_REPLY_BYTES: usize = 8 << 20;

pub(super) struct HeldPop {
    request: Pop,
    filter: Filter,
    call: Call,
    deadline: i64,
}

/// By topic.
pub(super) type HeldPops = BTreeMap<String, Vec<HeldPop>>;

/// A reply as it is put together from several queues.
struct Gathered {
    reply: PopReply,
    records: Vec<u8>,
    count: usize,
}

/// Adds to one of a reply's lists, whose entries are `source queue value`.
fn note(list: &mut String, source: Source, queue: impl ToString, value: impl ToString) {
    let separator = if list.is_empty() { "" } else { ";" };
    *list += &format!("{separator}{} {} {}", source as u8, queue.to_string(), value.to_string());
}

pub(super) fn nothing_found() -> Refusal {
    Refusal::new(code::POLLING_TIMEOUT, "NO_MESSAGE_IN_QUEUE")
}

impl State {
    /// Checks what every kind of pop has, and returns when its poll ends.
    pub(super) fn pop_deadline(&self, born_time: i64, poll_time: i64, max_messages: i32) -> Answer<i64> {
        let age = if born_time == 0 { 0 } else { wall_time().saturating_sub(born_time) };
        let patience = poll_time.saturating_sub(age);
        if patience < -LATENESS_MILLIS {
            return Err(Refusal::new(code::POLLING_TIMEOUT, "pop message is timeout too much"));
        }
        if max_messages > MAX_READ_MESSAGES as i32 {
            return Err(Refusal::new(code::INVALID_PARAMETER, "pop message's num is greater than 32"));
        }
        Ok(self.now.saturating_add(patience))
    }

    pub(super) fn pop(&mut self, request: Pop, serving: &Serving) -> Answer {
        serving.require_master()?;
        let deadline = self.pop_deadline(request.born_time, request.poll_time, request.max_messages)?;
        self.check_readable(&request.topic, request.queue_id.max(0))?;
        self.consuming_group(&request.group)?;
        let filter = match &*request.expression {
            "" => Filter::All,
            expression => {
                Filter::inline(&request.expression_type, expression)?.ok_or_else(filter::unparsable)?
            }
        };
        let pop = HeldPop { request, filter, call: serving.call.clone(), deadline };
        if self.try_to_answer(&pop) {
            return Ok(());
        }
        let held = self.held_pops.entry(pop.request.topic.clone()).or_default();
        if held.len() >= MAX_HELD_PER_TOPIC {
            return Err(Refusal::new(
                code::POLLING_FULL,
                format!("{MAX_HELD_PER_TOPIC} pops are waiting already"),
            ));
        }
        held.push(pop);
        Ok(())
    }

    /// Tries the topic's held pops again, oldest first.
    pub(super) fn wake_pops(&mut self, topic: &str) {
        if let Some((topic, mut held)) = self.held_pops.remove_entry(topic) {
            held.retain(|pop| pop.call.peer.connection.is_usable() && !self.try_to_answer(pop));
            if !held.is_empty() {
                self.held_pops.insert(topic, held);
            }
        }
    }

    pub(super) fn wake_all_pops(&mut self) {
        for topic in self.held_pops.keys().cloned().collect::<Vec<_>>() {
            self.wake_pops(&topic);
        }
    }

    fn try_to_answer(&mut self, pop: &HeldPop) -> bool {
        match self.gather(&pop.request, &pop.filter).transpose() {
            Some(result) => pop.call.answer(result),
            None if pop.deadline <= self.now => pop.call.refuse(nothing_found()),
            None => {
                self.wake_at(pop.deadline);
                return false;
            }
        }
        true
    }

    fn gather(&mut self, request: &Pop, filter: &Filter) -> Answer<Option<PopReply>> {
        self.leases.check_room()?;
        let queue_count = self.topic(&request.topic)?.read_queues;
        let turn = self.pick(i32::MAX);
        let by_priority = self.pops_by_priority(request, turn);
        let mut queues: Vec<_> = match request.queue_id {
            ..0 if by_priority => (0..queue_count).rev().map(|id| (Source::Topic, id)).collect(),
            ..0 => {
                (0..queue_count).map(|id| (Source::Topic, (id + turn % queue_count) % queue_count)).collect()
            }
            id => vec![(Source::Topic, id)],
        };
        if !request.ordered
            && self.topics.contains_key(&Source::RetryV1.topic(&request.group, &request.topic))
        {
            let retries_first = turn % RETRIES_FIRST_EVERY == 0 && !by_priority;
            queues.insert(if retries_first { 0 } else { queues.len() }, (Source::RetryV1, 0));
        }
        let reply = PopReply {
            pop_time: self.now,
            invisible_time: request.invisible_time,
            revive_queue: if request.ordered { ORDERED } else { turn % REVIVE_QUEUES },
            ..PopReply::default()
        };
        let mut gathered = Gathered { reply, records: Vec::new(), count: 0 };
        for (source, queue_id) in queues {
            self.gather_from(source, queue_id, request, filter, &mut gathered);
        }
        Ok((gathered.count > 0).then(|| PopReply { records: gathered.records.into(), ..gathered.reply }))
    }

    /// A group's `priority.factor` is the percentage of its pops that read the highest queue first.
    fn pops_by_priority(&self, request: &Pop, turn: i32) -> bool {
        let factor = self.groups.get(&request.group).and_then(|group| group.attribute("priority.factor"));
        self.topic(&request.topic).is_ok_and(|config| config.message_type() == "PRIORITY")
            && !request.ordered
            && turn % 100 < factor.and_then(|factor| factor.parse().ok()).unwrap_or(100)
    }

    fn gather_from(
        &mut self,
        source: Source,
        queue_id: i32,
        request: &Pop,
        filter: &Filter,
        into: &mut Gathered,
    ) {
        let topic = source.topic(&request.group, &request.topic);
        let queue = GroupQueue { group: request.group.clone(), topic, queue_id };
        let GroupQueue { group, topic, .. } = &queue;
        let end = self.store.range(topic, queue_id).end;
        let mut start = self.pop_position(&queue, source != Source::Topic || request.init_mode == 0);
        if request.ordered && self.is_blocked(&queue, &request.attempt_id) {
            return;
        }
        let wanted = usize::try_from(request.max_messages).unwrap_or(0).saturating_sub(into.count);
        let (mut next, mut entries) = (start, Vec::new());
        while entries.is_empty() && next < end && wanted > 0 && into.records.len() < MAX_REPLY_BYTES {
            let found = self.store.read(topic, queue_id, next, wanted, filter);
            (start, next, entries) = (next, found.next_offset, found.entries);
        }
        into.reply.remaining += end - next;
        // An ordered queue moves on only as its messages are acknowledged.
        let position = if request.ordered && !entries.is_empty() { start } else { next };
        self.offsets.commit(group, topic, queue_id, position);
        if entries.is_empty() {
            return;
        }

        let offsets: Vec<_> = entries.iter().map(|(offset, _)| *offset).collect();
        let listed: Vec<_> = offsets.iter().map(i64::to_string).collect();
        note(&mut into.reply.start_offsets, source, queue_id, start);
        note(&mut into.reply.message_offsets, source, queue_id, listed.join(","));
        if request.ordered {
            let deliveries = self.block(queue, &request.attempt_id, request.invisible_time, &offsets);
            for (offset, count) in offsets.iter().zip(&deliveries).filter(|(_, count)| **count > 0) {
                note(&mut into.reply.order_counts, source, format!("qo{queue_id}%{offset}"), count);
            }
            note(&mut into.reply.order_counts, source, queue_id, deliveries.iter().min().unwrap_or(&0));
        } else {
            offsets
                .iter()
                .for_each(|offset| self.lease(queue.clone(), start, *offset, request.invisible_time, true));
        }
        into.count += entries.len();
        for (offset, entry) in entries {
            if source == Source::Topic {
                into.records.extend_from_slice(&entry.raw);
                continue;
            }
            let PopReply { pop_time, invisible_time, revive_queue, .. } = into.reply;
            let broker_name = self.name.to_string();
            let checkpoint = Checkpoint {
                start,
                pop_time,
                invisible_time,
                revive_queue,
                source,
                broker_name,
                queue_id,
                offset,
            };
            encode_retry(&entry, &request.topic, &checkpoint, &mut into.records);
        }
    }

    pub(super) fn pop_position(&mut self, queue: &GroupQueue, from_first: bool) -> i64 {
        let GroupQueue { group, topic, queue_id } = queue;
        let range = self.store.range(topic, *queue_id);
        let reset = self.offsets.take_reset(group, topic, *queue_id);
        if reset.is_some() {
            self.ordered_pops.remove(queue);
        }
        // "From the last" is from the first while that is kept, and otherwise includes the last.
        let initial = if from_first || range.start == 0 { range.start } else { range.end - 1 };
        reset.or(self.offsets.get(group, topic, *queue_id)).unwrap_or(initial).clamp(range.start, range.end)
    }
}

/// A retried message goes out under its first topic, so it needs a checkpoint that names the real one.
fn encode_retry(entry: &Entry, topic: &str, checkpoint: &Checkpoint, out: &mut Vec<u8>) {
    let record = entry.record();
    let mut encoded = String::from_utf8_lossy(record.properties()).into_owned();
    properties::set(&mut encoded, key::POP_CHECKPOINT, &checkpoint.to_string());
    let properties =
        if encoded.len() <= properties::MAX_SIZE { encoded.as_bytes() } else { record.properties() };
    RecordParts { topic, properties, ..record.parts() }.encode(out);
}
