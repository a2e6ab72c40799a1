//! A consumer's calls: receiving, acknowledging, changing the invisible time, and dead letters.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use liftmq_remoting::grpc::{
    self, Ack, AckEntry, Call, ChangeInvisible, DeadLetter, FilterExpression, FilterType, Message,
    MessageQueue, Receive, Time,
};
use liftmq_remoting::protocol::command::{SubscriptionData, expression_type};
use liftmq_remoting::protocol::names;
use liftmq_remoting::protocol::pop::{Checkpoint, ORDERED, Source};
use liftmq_remoting::protocol::properties::{self, key};
use tokio::time::Instant;

use super::convert::{to_message, to_record};
use super::{Grpc, random_id, status, time};
use crate::model::{Broker, Error, ErrorKind, Queue, Received, Refusal, Result, unless};
use crate::support::clock;
use crate::wire::{LiteAction, LiteSync, MOST_PER_POP, PopHandle, PopPage, PopRequest, PoppedRecord};

/// A proxy's shortest long poll, by default, and the second by which a broker may overrun it.
const LEAST_POLL_TIME: Duration = Duration::from_secs(5 + 1);

/// When a message comes again whose dead letter could not be stored.
const UNCOPIED_WAIT_MILLIS: i64 = 5_000;

#[derive(Clone, Default)]
pub(in crate::wire) struct ReceiptHandle {
    text: String,
    message_id: String,
}

pub(super) fn filter(subscription: &SubscriptionData) -> Option<FilterExpression> {
    let is_sql = subscription.expression_type == expression_type::SQL92;
    let filter_type = if is_sql { FilterType::Sql } else { FilterType::Tag }.into();
    Some(FilterExpression { filter_type, expression: subscription.sub_string.clone() })
}

impl Grpc {
    pub(in crate::wire) async fn receive(&self, group: &str, request: &PopRequest) -> Result<PopPage> {
        let (queue, broker) = (&request.queue, request.queue.host());
        let proxy = self.proxies.pick(Some(&broker.name), self.request_deadline()).await?;
        // If a reply is lost, its queues stay blocked for the invisible time, except to a receive with its id.
        let source = (queue.topic_broker.wire_topic.clone(), broker.index);
        let attempt_id = || self.attempts.lock().entry(source.clone()).or_insert_with(random_id).clone();
        let receive = Receive {
            group: self.resource(group),
            queue: Some(MessageQueue {
                topic: self.resource(queue.wire_topic()),
                id: -1,
                broker: Some(grpc::Broker { name: broker.name.to_string(), ..Default::default() }),
                ..MessageQueue::default()
            }),
            filter: filter(&request.subscription.0),
            batch_size: request.most.min(MOST_PER_POP) as i32,
            invisible_time: time(request.invisible_time),
            auto_renew: false,
            poll_time: time(request.hold),
            attempt_id: request.is_ordered.then(attempt_id),
        };
        let visible_at = clock::deadline(request.invisible_time);
        let deadline = self.request_deadline() + request.hold.max(LEAST_POLL_TIME);
        let parts =
            self.exchange::<Receive>(&proxy, grpc::frame(&receive), (deadline, deadline), || ()).await;
        let parts = parts.map_err(|failure| failure.error)?;
        let checked =
            unless(Refusal::NotFound, status::check(&proxy, parts.iter().find_map(Receive::status)));
        // That is all that a proxy says when it has forgotten our settings.
        checked.inspect_err(|error| _ = error.is(Refusal::Failed).then(|| proxy.suspect()))?;
        self.attempts.lock().remove(&source);

        let mut page = PopPage::default();
        for message in parts.into_iter().filter_map(|part| part.message) {
            match popped(message, request, visible_at) {
                Ok((popped, is_ordered)) => {
                    page.records.push(popped);
                    if is_ordered == Some(!request.is_ordered) {
                        let text = "the group's `consumeMessageOrderly` has changed since this consumer \
                                    started, so order is not kept; start it again";
                        page.flaw = Some(Error::new(ErrorKind::SubscriptionMismatch, text));
                    }
                }
                Err(error) => {
                    page.flaw = Some(error.context(format_args!("{proxy}, which will send it again")));
                    // Nothing may overtake it. The rest come again with it.
                    if request.is_ordered {
                        break;
                    }
                }
            }
        }
        page.has_backlog = !page.records.is_empty();
        Ok(page)
    }

    pub(in crate::wire) async fn ack(&self, group: &str, handles: &[&PopHandle]) -> Result<()> {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for PopHandle { queue, receipt, lite_topic, .. } in handles {
            let ReceiptHandle { text, message_id } = receipt.clone();
            let entry = AckEntry { message_id, receipt_handle: text, lite_topic: lite_topic.clone() };
            by_topic.entry((queue.wire_topic(), &queue.host().name)).or_default().push(entry);
        }
        let ack = |((topic, broker), entries): ((&str, &smol_str::SmolStr), _)| {
            let (request, broker) =
                (Ack { group: self.resource(group), topic: self.resource(topic), entries }, broker.clone());
            async move {
                let deadline = self.request_deadline();
                let proxy = self.proxies.pick(Some(&broker), deadline).await?;
                let reply = self.ask(&proxy, &request, deadline).await?;
                // Only an entry's status says why.
                let statuses = reply.entries.iter().map(|entry| &entry.status).chain([&reply.status]);
                statuses.into_iter().try_for_each(|status| status::check(&proxy, status.as_ref()))
            }
        };
        join_all(Vec::from_iter(by_topic.into_iter().map(ack))).await.into_iter().collect()
    }

    pub(in crate::wire) async fn hide_for(
        &self,
        group: &str,
        handle: &mut PopHandle,
        millis: i64,
    ) -> Result<()> {
        let (ReceiptHandle { text, message_id }, lite_topic) =
            (handle.receipt.clone(), handle.lite_topic.clone());
        let request = ChangeInvisible {
            group: self.resource(group),
            topic: self.resource(handle.queue.wire_topic()),
            receipt_handle: text,
            invisible_time: Some(Time::from_millis(millis)),
            message_id,
            lite_topic,
            // A proxy that counted enough returns would make a dead letter of it by itself.
            suspend: starts_lite_topic(handle).then_some(true),
        };
        let reply = self.call(&handle.queue.host().name, &request).await?;
        // There is none for an ordered message that has been acknowledged meanwhile.
        if !reply.receipt_handle.is_empty() {
            handle.receipt.text = reply.receipt_handle;
        }
        Ok(())
    }

    pub(in crate::wire) async fn sync_lite(&self, broker: &Broker, sync: &LiteSync<'_>) -> Result<()> {
        let action = match sync.action {
            LiteAction::Add => grpc::LiteAction::PartialAdd,
            LiteAction::Remove => grpc::LiteAction::PartialRemove,
            LiteAction::Replace => grpc::LiteAction::CompleteAdd,
            LiteAction::RemoveAll => grpc::LiteAction::CompleteRemove,
        };
        let (topic, group, lite_topics) =
            (self.resource(sync.topic), self.resource(sync.group), sync.names.to_vec());
        let request =
            grpc::SyncLite { action: action.into(), topic, group, lite_topics, ..Default::default() };
        self.call(&broker.name, &request).await.map(drop)
    }

    /// The proxy then acknowledges the message, but does not wait for that or say if it fails.
    pub async fn dead_letter(&self, group: &str, message: &Received, handle: &PopHandle) -> Result<()> {
        if starts_lite_topic(handle) {
            return Box::pin(self.dead_letter_by_copy(group, message, handle)).await;
        }
        let (ReceiptHandle { text, message_id }, lite_topic) =
            (handle.receipt.clone(), handle.lite_topic.clone());
        let attempt = message.reconsume_times().saturating_add(1).try_into().unwrap_or(i32::MAX);
        let request = DeadLetter {
            group: self.resource(group),
            topic: self.resource(handle.queue.wire_topic()),
            receipt_handle: text,
            message_id,
            delivery_attempt: attempt,
            max_attempts: attempt,
            lite_topic,
        };
        self.call(&handle.queue.host().name, &request).await.map(drop)
    }

    async fn dead_letter_by_copy(&self, group: &str, message: &Received, handle: &PopHandle) -> Result<()> {
        let (record, topic) = (message.record(), names::dead_letter_topic(group));
        let mut encoded = String::from_utf8_lossy(record.properties()).into_owned();
        let is_carried = |name: &str| [key::TAG, key::KEYS, key::UNIQUE_ID].contains(&name);
        properties::retain(&mut encoded, |name| is_carried(name) || !properties::is_system(name));
        let (body, born) = (message.body_bytes(), record.born_timestamp());
        let copy = to_message(self.resource(&topic), encoded.as_bytes(), body, born);
        let sent = self.call(&handle.queue.host().name, &grpc::SendMessage { messages: vec![copy] }).await;
        if sent.is_err() {
            // Left to expire, it would be counted. The failure of the copy is the one to report.
            let _ = self.hide_for(group, &mut handle.clone(), UNCOPIED_WAIT_MILLIS).await;
        }
        let explain =
            |error: Error| error.context(format_args!("a lite topic's first message needs topic {topic}"));
        sent.map(drop).map_err(explain)
    }
}

/// When a 5.5 broker makes a dead letter of a lite topic's first message, it writes that over the lite
/// topic's second message, which is then lost.
fn starts_lite_topic(handle: &PopHandle) -> bool {
    handle.lite_topic.is_some() && handle.checkpoint.offset == 0
}

/// Also returns whether the broker popped it in order, if its handle says.
fn popped(
    mut message: Message,
    request: &PopRequest,
    visible_at: Instant,
) -> Result<(PoppedRecord, Option<bool>)> {
    let system = message.system_properties.take().unwrap_or_default();
    // Apache's handle is a checkpoint and a place in the commit log, though the protocol does not promise that.
    let text = system.receipt_handle.clone().unwrap_or_default();
    let given = text.parse::<Checkpoint>().ok();
    let commit_log_offset = text.split(' ').nth(8).and_then(|word| word.parse().ok()).unwrap_or(0);
    let record = to_record(&message, &system, commit_log_offset)?;
    let is_ordered = given.as_ref().map(|given| given.revive_queue == ORDERED);
    let checkpoint = given.unwrap_or(Checkpoint {
        start: 0,
        pop_time: 0,
        invisible_time: 0,
        revive_queue: 0,
        source: Source::Topic,
        broker_name: String::new(),
        queue_id: record.queue_id(),
        offset: record.queue_offset(),
    });
    let mut queue = Queue { id: record.queue_id().max(0) as u32, ..request.queue.clone() };
    // A proxy pops from another broker if the one that was asked for has left its route.
    if !checkpoint.broker_name.is_empty() && checkpoint.broker_name != queue.broker() {
        queue = queue.named(&checkpoint.broker_name);
    }
    let receipt = ReceiptHandle { text, message_id: system.message_id };
    let lite_topic = system.lite_topic.filter(|_| request.is_lite);
    let handle = PopHandle { queue, visible_at, checkpoint, lite_topic, receipt };
    Ok((PoppedRecord { record, handle, earlier_deliveries: 0, was_packed: false }, is_ordered))
}
