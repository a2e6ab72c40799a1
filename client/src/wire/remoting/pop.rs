//! POP's requests.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{
    Ack, AckBatch, AckRange, BatchAck, ChangeInvisibleTime, Pop, PopReply,
};
use liftmq_remoting::protocol::pop::{Checkpoint, ORDERED, PopInfo, Source};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, version};
use tokio::time::Instant;

use super::Remoting;
use super::queue::{RemoteQueue, offset_of};
use super::records::split_records;
use crate::model::{Broker, Error, ErrorKind, Queue, Refusal, Result, unless};
use crate::support::clock;
use crate::wire::{MOST_PER_POP, PopHandle, PopPage, PopRequest, PoppedRecord};
/// The widest span of offsets that one batched acknowledgement covers. A filter can spread a pop wider.
const MAX_ACK_SPAN: i64 = 64 * 1024;

pub(crate) fn require_pop(broker: &Broker) -> Result<()> {
    if broker.is_v5() != Some(false) {
        return Ok(());
    }
    let name = &broker.name;
    let text = format!(
        "POP needs RocketMQ 5.x, and broker {name} is older; use a `PushConsumer` or a `PullConsumer`"
    );
    Err(Error::new(ErrorKind::Unsupported, text))
}

impl PopRequest {
    pub(in crate::wire) async fn send(&self, wire: &Remoting, group: &str) -> Result<PopPage> {
        let (filter, broker) = (&self.subscription.0, self.queue.host());
        require_pop(broker)?;
        // 5.0 confirms a change of an ordered message's invisible time, and does not make it.
        if self.is_ordered && broker.is_at_least(version::V5_1_0) == Some(false) {
            let text = format!("an orderly POP needs RocketMQ 5.1, and broker {} is older", broker.name);
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let request = Pop {
            group: group.into(),
            topic: filter.topic.clone(),
            queue_id: if self.is_for_all_queues { -1 } else { self.queue.id() as i32 },
            max_messages: self.most.min(MOST_PER_POP) as i32,
            invisible_time: clock::millis(self.invisible_time),
            poll_time: if self.may_be_held { clock::millis(self.hold) } else { 0 },
            expression_type: filter.expression_type.clone(),
            expression: filter.sub_string.clone(),
            ordered: self.is_ordered,
            broker_name: broker.name.to_string(),
            ..Pop::default()
        };
        // The broker's time starts at some moment between the request and the reply.
        let visible_at = clock::deadline(self.invisible_time);
        let reply =
            wire.call_by(&broker.require_master()?, &request, wire.request_deadline() + self.hold).await;
        let Some(reply) = unless(Refusal::NotFound, reply)? else { return Ok(PopPage::default()) };
        let info = PopInfo::parse(&reply)
            .map_err(|error| Error::new(ErrorKind::Corrupt, format!("unreadable reply: {error}")))?;

        let popped = |record| self.popped(record, &reply, &info, visible_at);
        let (mut page, mut is_damaged) =
            (PopPage { has_backlog: reply.remaining > 0, ..PopPage::default() }, false);
        for split in split_records(reply.records.clone()) {
            match split.ok().filter(|split| split.record.crc_matches()) {
                Some(split) => {
                    page.records.push(PoppedRecord { was_packed: split.was_packed, ..popped(split.record) })
                }
                None => is_damaged = true,
            }
        }
        if is_damaged {
            Box::pin(self.read_missing(wire, group, &info, &mut page, popped)).await;
        }
        Ok(page)
    }

    fn popped(&self, record: Record, reply: &PopReply, info: &PopInfo, visible_at: Instant) -> PoppedRecord {
        let (source, queue_id, offset) =
            (Source::of(record.topic()), record.queue_id(), record.queue_offset());
        // A retried message comes under its original topic, with a checkpoint that says where it really is.
        let given = record.property(key::POP_CHECKPOINT).and_then(|text| text.parse::<Checkpoint>().ok());
        let checkpoint =
            given.filter(|given| given.pop_time == reply.pop_time).unwrap_or_else(|| Checkpoint {
                start: info.start(source, queue_id).unwrap_or(offset),
                pop_time: reply.pop_time,
                invisible_time: reply.invisible_time,
                revive_queue: reply.revive_queue,
                source,
                broker_name: self.queue.broker().to_owned(),
                queue_id,
                offset,
            });
        let earlier =
            info.earlier_deliveries(source, queue_id, offset).filter(|_| reply.revive_queue == ORDERED);
        let queue = Queue { id: queue_id.max(0) as u32, ..self.queue.clone() };
        PoppedRecord {
            // A message that is kept for long must not pin the whole reply.
            record: if record.size() < reply.records.len() { record.detached() } else { record },
            handle: PopHandle::new(queue, visible_at, checkpoint),
            earlier_deliveries: earlier.unwrap_or(0).max(0) as u32,
            was_packed: false,
        }
    }

    /// The reply's header lists what was popped. Each message that was damaged, or lay behind one that
    /// was, is read again with a pull, which spends none of its retries.
    async fn read_missing(
        &self,
        wire: &Remoting,
        group: &str,
        info: &PopInfo,
        page: &mut PopPage,
        popped: impl Fn(Record) -> PoppedRecord,
    ) {
        let place = |popped: &PoppedRecord| {
            let Checkpoint { source, queue_id, offset, .. } = popped.handle.checkpoint;
            (source, queue_id, offset)
        };
        let arrived: Vec<_> = page.records.iter().map(place).collect();
        let missing = info.listed().take(2 * MOST_PER_POP).filter(|listed| !arrived.contains(listed));
        let read = |listed @ (source, queue_id, offset): (Source, i32, i64)| async move {
            let queue =
                self.queue.beside(&source.topic(group, self.queue.wire_topic()), queue_id.max(0) as u32);
            (listed, RemoteQueue::new(wire, group, &queue).peek(offset_of(offset)).await.ok().flatten())
        };
        let (mut copies, mut gaps) = (join_all(missing.take(MOST_PER_POP).map(read)).await, Vec::new());
        for (listed, copy) in &mut copies {
            match copy.take().map(&popped).filter(|copy| place(copy) == *listed) {
                Some(copy) => page.records.push(copy),
                None => gaps.push(*listed),
            }
        }
        page.records.sort_by_key(place);
        for (_, queue_id, offset) in gaps.iter().filter(|_| self.is_ordered) {
            page.records.retain(|popped| place(popped).1 != *queue_id || place(popped).2 < *offset);
        }
        if copies.is_empty() || !gaps.is_empty() {
            let text = "a popped record cannot be read, and comes again after its invisible time";
            page.flaw = Some(Error::new(ErrorKind::Corrupt, text));
        }
    }
}

impl Remoting {
    async fn ack_one(&self, group: &str, handle: &PopHandle) -> Result<()> {
        let PopHandle { queue, checkpoint, lite_topic, .. } = handle;
        let request = Ack {
            lite_topic: lite_topic.clone().unwrap_or_default(),
            group: group.into(),
            topic: checkpoint.source.topic(group, queue.wire_topic()),
            queue_id: checkpoint.queue_id,
            offset: checkpoint.offset,
            checkpoint: checkpoint.to_string(),
            broker_name: queue.host().name.to_string(),
        };
        self.call_master(queue.host(), &request).await
    }

    pub(in crate::wire) async fn hide_for(
        &self,
        group: &str,
        handle: &mut PopHandle,
        millis: i64,
    ) -> Result<()> {
        let PopHandle { queue, checkpoint, lite_topic, .. } = handle;
        let request = ChangeInvisibleTime {
            group: group.into(),
            topic: checkpoint.source.topic(group, queue.wire_topic()),
            queue_id: checkpoint.queue_id,
            offset: checkpoint.offset,
            checkpoint: checkpoint.to_string(),
            invisible_time: millis,
            broker_name: queue.host().name.to_string(),
            lite_topic: lite_topic.clone().unwrap_or_default(),
            ..ChangeInvisibleTime::default()
        };
        let reply = self.call_master(queue.host(), &request).await?;
        (checkpoint.pop_time, checkpoint.invisible_time) = (reply.pop_time, reply.invisible_time);
        (checkpoint.revive_queue, checkpoint.start) = (reply.revive_queue, checkpoint.offset);
        Ok(())
    }

    /// Acknowledges messages of one broker in one request, as far as their offsets allow.
    pub(in crate::wire) async fn ack(&self, group: &str, handles: &[&PopHandle]) -> Result<()> {
        let (mut ranges, mut singles) = (BTreeMap::<_, Vec<u8>>::new(), Vec::new());
        for handle in handles {
            let Checkpoint {
                start, pop_time, invisible_time, revive_queue, source, queue_id, offset, ..
            } = handle.checkpoint;
            let fits =
                handle.lite_topic.is_none() && (0..MAX_ACK_SPAN).contains(&offset.saturating_sub(start));
            if handles.len() == 1 || !fits {
                singles.push(self.ack_one(group, handle));
                continue;
            }
            let range =
                (handle.queue.wire_topic(), source, queue_id, start, pop_time, invisible_time, revive_queue);
            let (bits, bit) = (ranges.entry(range).or_default(), (offset - start) as usize);
            bits.resize(bits.len().max(bit / 8 + 1), 0);
            bits[bit / 8] |= 1 << (bit % 8);
        }
        let acks = Vec::from_iter(ranges.into_iter().map(
            |((topic, source, queue_id, start, pop_time, invisible_time, revive_queue), bits)| AckRange {
                group: group.into(),
                topic: topic.to_owned(),
                source: (source as u8).to_string(),
                bits: STANDARD.encode(bits),
                start,
                queue_id,
                revive_queue,
                pop_time,
                invisible_time,
            },
        ));
        let batch = async {
            let Some(broker) = handles.first().map(|handle| handle.queue.host()).filter(|_| !acks.is_empty())
            else {
                return Ok(());
            };
            let batch = AckBatch { broker_name: broker.name.to_string(), acks };
            self.call_master(broker, &BatchAck { broker_name: broker.name.to_string(), batch }).await
        };
        let (batch, singles) = tokio::join!(batch, join_all(singles));
        // Early 5.x has only single acknowledgements. Repeating one does no harm.
        if batch.as_ref().is_err_and(|error| error.is(Refusal::Unsupported)) {
            return join_all(handles.iter().map(|handle| self.ack_one(group, handle)))
                .await
                .into_iter()
                .collect();
        }
        singles.into_iter().fold(batch, Result::and)
    }
}
