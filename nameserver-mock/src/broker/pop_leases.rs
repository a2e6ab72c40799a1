//! Popped messages that await acknowledgement, and their return when none comes.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use liftmq_remoting::protocol::command::{Ack, AckRange, BatchAck, ChangeInvisibleTime, InvisibleTimeReply};
use liftmq_remoting::protocol::pop::{Checkpoint, ORDERED, Source};
use liftmq_remoting::protocol::{code, names};
use rustc_hash::FxHashMap;

use super::dispatch::Serving;
use super::send::Draft;
use super::{Answer, State, TopicConfig};
use crate::server::Refusal;

const MAX_LEASES: usize = 1_000_000;
/// A pop's messages lie within one scan, so bits beyond this many bytes stand for none.
const MAX_ACK_BYTES: usize = 1024;
const FIRST_POP_TIME: &str = "1ST_POP_TIME";

/// One group's view of one queue.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct GroupQueue {
    pub group: String,
    pub topic: String,
    pub queue_id: i32,
}

/// An acknowledgement counts only if all of this matches, so an outdated one does nothing.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Lease {
    queue: GroupQueue,
    start: i64,
    offset: i64,
    pop_time: i64,
}

#[derive(Default)]
pub(super) struct Leases {
    /// When each ends, and whether its message's return then counts as a retry.
    ends: FxHashMap<Lease, (i64, bool)>,
    by_end: BTreeSet<(i64, Lease)>,
}

impl Leases {
    pub fn check_room(&self) -> Answer {
        if self.ends.len() < MAX_LEASES {
            return Ok(());
        }
        Err(Refusal::new(code::POLLING_FULL, format!("{MAX_LEASES} popped messages are unacknowledged")))
    }

    pub fn count(&self, group: &str) -> usize {
        self.ends.keys().filter(|lease| lease.queue.group == group).count()
    }

    /// Keeps those whose queue and offset `keep` accepts.
    pub fn retain(&mut self, keep: impl Fn(&GroupQueue, i64) -> bool) {
        self.ends.retain(|lease, _| keep(&lease.queue, lease.offset));
        self.by_end.retain(|(_, lease)| keep(&lease.queue, lease.offset));
    }

    /// Returns whether there was one whose end counts as a retry.
    fn remove(&mut self, lease: &Lease) -> bool {
        let Some((lease, (end, counts))) = self.ends.remove_entry(lease) else { return false };
        self.by_end.remove(&(end, lease));
        counts
    }
}

impl State {
    pub(super) fn lease(
        &mut self,
        queue: GroupQueue,
        start: i64,
        offset: i64,
        invisible_time: i64,
        counts: bool,
    ) {
        let lease = Lease { queue, start, offset, pop_time: self.now };
        let end = self.now.saturating_add(invisible_time.max(0));
        self.leases.remove(&lease);
        self.leases.ends.insert(lease.clone(), (end, counts));
        self.leases.by_end.insert((end, lease));
        self.wake_at(end);
    }

    pub(super) fn ack(&mut self, request: Ack, _: &Serving) -> Answer {
        if !request.lite_topic.is_empty() {
            return self.ack_lite(request);
        }
        let Ack { group, topic, queue_id, offset, checkpoint, .. } = request;
        let queue = GroupQueue { group, topic, queue_id };
        self.check_popped(&queue, offset, 1)?;
        let Checkpoint { start, pop_time, revive_queue, .. } = checkpoint.parse()?;
        self.settle(Lease { queue, start, offset, pop_time }, revive_queue)
    }

    pub(super) fn batch_ack(&mut self, request: BatchAck, _: &Serving) -> Answer {
        if request.batch.acks.is_empty() {
            return Err(Refusal::new(code::NO_MESSAGE, ""));
        }
        for AckRange { group, topic, source, start, queue_id, revive_queue, pop_time, bits, .. } in
            request.batch.acks
        {
            let source =
                Source::parse(&source).ok_or_else(|| Refusal::system("an ack has an unknown source"))?;
            let bits =
                STANDARD.decode(bits).map_err(|_| Refusal::system("an ack's bit set is not base64"))?;
            let queue = GroupQueue { topic: source.topic(&group, &topic), group, queue_id };
            if !self.topics.contains_key(&queue.topic) || !self.groups.contains_key(&queue.group) {
                continue;
            }
            for bit in
                (0..8 * bits.len().min(MAX_ACK_BYTES)).filter(|bit| bits[bit / 8] >> (bit % 8) & 1 == 1)
            {
                let offset = start.saturating_add(bit as i64);
                self.settle(Lease { queue: queue.clone(), start, offset, pop_time }, revive_queue)?;
            }
        }
        Ok(())
    }

    fn settle(&mut self, lease: Lease, revive_queue: i32) -> Answer {
        if revive_queue == ORDERED {
            return self.ack_in_order(&lease.queue, lease.offset, lease.pop_time);
        }
        self.leases.remove(&lease);
        Ok(())
    }

    /// As on Apache, it starts a new lease even if the old one has ended.
    pub(super) fn change_invisible_time(
        &mut self,
        request: ChangeInvisibleTime,
        _: &Serving,
    ) -> Answer<InvisibleTimeReply> {
        if !request.lite_topic.is_empty() {
            return self.hide_lite(request);
        }
        let ChangeInvisibleTime { group, topic, queue_id, offset, checkpoint, invisible_time, .. } = request;
        self.group(&group)?;
        let queue = GroupQueue { group, topic, queue_id };
        self.check_popped(&queue, offset, 0)?;
        let Checkpoint { start, pop_time, revive_queue, .. } = checkpoint.parse()?;
        if revive_queue == ORDERED {
            let until = self.now.saturating_add(invisible_time);
            self.block_until(&queue, offset, pop_time, until);
            return Ok(InvisibleTimeReply {
                pop_time,
                invisible_time: until.saturating_sub(pop_time),
                revive_queue,
            });
        }
        self.leases.check_room()?;
        self.leases.remove(&Lease { queue: queue.clone(), start, offset, pop_time });
        self.lease(queue, offset, offset, invisible_time, request.suspend != Some(true));
        Ok(InvisibleTimeReply { pop_time: self.now, invisible_time, revive_queue })
    }

    /// Apache takes an acknowledgement, but no extension, for the offset that is not yet written.
    fn check_popped(
        &self,
        GroupQueue { topic, queue_id, .. }: &GroupQueue,
        offset: i64,
        slack: i64,
    ) -> Answer {
        if !(0..self.topic(topic)?.read_queues).contains(queue_id) {
            return Err(Refusal::new(
                code::MESSAGE_ILLEGAL,
                format!("queueId[{queue_id}] is illegal, topic:[{topic}]"),
            ));
        }
        let range = self.store.range(topic, *queue_id);
        if !(range.start..range.end + slack).contains(&offset) {
            return Err(Refusal::new(
                code::NO_MESSAGE,
                format!("offset is illegal, commit:{offset}, store:{range:?}"),
            ));
        }
        Ok(())
    }

    /// Stores each message whose lease has ended in its group's retry topic.
    pub(super) fn revive_unacknowledged(&mut self) {
        while let Some((end, lease)) = self.leases.by_end.first().cloned() {
            if end > self.now {
                return self.wake_at(end);
            }
            let counts = self.leases.remove(&lease);
            let GroupQueue { group, topic, queue_id } = lease.queue;
            let Some(record) = self.store.tail(&topic, queue_id, lease.offset).next().map(|e| e.record())
            else {
                continue;
            };
            let is_retry = topic.starts_with(names::RETRY_PREFIX);
            let mut draft = Draft {
                topic: if is_retry { topic } else { Source::RetryV1.topic(&group, &topic) },
                queue_id: 0,
                born_host: self.address,
                reconsume_times: record.reconsume_times().saturating_add(counts.into()),
                ..Draft::copy_of(&record)
            };
            draft.set("ORIGIN_GROUP", group);
            if draft.get(FIRST_POP_TIME).is_none() {
                draft.set(FIRST_POP_TIME, lease.pop_time);
            }
            // Not registered: this topic has no route.
            self.topics.entry(draft.topic.clone()).or_insert_with(|| TopicConfig::open(1));
            self.put_again(draft, &record);
        }
    }
}
