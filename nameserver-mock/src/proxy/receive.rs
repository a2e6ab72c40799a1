//! Receiving, which is a pop from every queue of one broker.

use std::time::Duration;

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{Command, Pop, PopLite, PopReply, expression_type, perm};
use liftmq_remoting::protocol::pop::{Checkpoint, PopInfo, Source, lite_leases};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{DecodeError, Record, code};
use liftmq_remoting::transport::CallError;
use tokio::time::Instant;

use super::backend::{failure, master};
use super::call::{Context, Reply};
use super::check::{self, require};
use super::leases::{Lease, RENEWED_MILLIS};
use super::{Answer, internal, message, ok, refusal};
use crate::clock::millis;

pub(super) const MAX_BATCH: i32 = 32;
pub(super) const MAX_POLL_MILLIS: i64 = 20_000;
/// A lite consumer with more messages under renewal is refused.
const MAX_RENEWED_LITE: usize = 100;

/// A message, its checkpoint, and how often it was delivered before.
type Popped = (Record, Checkpoint, i32);

/// The tags that a filter wants. None means any.
pub(super) fn tags(filter: &Option<FilterExpression>) -> Answer<Vec<&str>> {
    let Some(filter) = filter else { return Ok(Vec::new()) };
    let expression = &*filter.expression;
    if filter.filter_type() == FilterType::Sql || matches!(expression, "" | "*") {
        return Ok(Vec::new());
    }
    require(!expression.replace("||", "").is_empty(), status::ILLEGAL_FILTER, "subString split error")?;
    Ok(expression.split("||").map(str::trim).filter(|tag| !tag.is_empty()).collect())
}

fn read_pop(reply: &PopReply, broker: &str) -> Result<Vec<Popped>, DecodeError> {
    let (info, mut rest, mut popped) = (PopInfo::parse(reply)?, reply.records.clone(), Vec::new());
    while !rest.is_empty() {
        let record = Record::split_from(&mut rest)?;
        let (source, queue_id, offset) =
            (Source::of(record.topic()), record.queue_id(), record.queue_offset());
        let checkpoint = match record.property(key::POP_CHECKPOINT) {
            Some(of_retry) => of_retry.parse()?,
            None => Checkpoint {
                start: info.start(source, queue_id).unwrap_or(offset),
                pop_time: reply.pop_time,
                invisible_time: reply.invisible_time,
                revive_queue: reply.revive_queue,
                source,
                broker_name: broker.into(),
                queue_id,
                offset,
            },
        };
        let in_place = info.earlier_deliveries(source, queue_id, offset).filter(|count| *count > 0);
        let earlier = in_place.unwrap_or(record.reconsume_times());
        popped.push((record, checkpoint, earlier));
    }
    Ok(popped)
}

fn pop_failure(error: CallError) -> Status {
    match error.code() {
        Some(code::POLLING_TIMEOUT | code::PULL_NOT_FOUND) => {
            refusal(status::MESSAGE_NOT_FOUND, "no new message")
        }
        Some(code::POLLING_FULL) => refusal(status::TOO_MANY_REQUESTS, "polling full"),
        _ => failure(error),
    }
}

impl Context {
    /// Every reply is a status, any messages, and the time.
    pub fn receive_reply(&self, status: Option<Status>, messages: Vec<(Message, Lease)>) -> Reply {
        let (mut parts, mut leases) =
            (vec![frame(&ReceivePart { status, ..Default::default() })], Vec::new());
        for (message, lease) in messages {
            parts.push(frame(&ReceivePart { message: Some(message), ..Default::default() }));
            leases.push(lease);
        }
        let delivered_at = Some(Time::from_millis(self.process.shared.clock.now()));
        parts.push(frame(&ReceivePart { delivered_at, ..Default::default() }));
        Reply { framed: parts.concat().into(), leases }
    }

    fn poll_time(&self, request: &Receive, settings: &Settings, remaining: Duration) -> Answer<i64> {
        let (remaining, min) =
            (millis(remaining), millis(self.process.shared.settings.proxies.min_poll_time));
        let reserve = settings.request_timeout.as_ref().map_or(0, Time::millis) / 2;
        let wanted = request.poll_time.as_ref().map_or(remaining - reserve, Time::millis);
        // Apache compares the versions as text.
        let is_old = self.metadata(header::CLIENT_VERSION) < "5.0.3";
        let code = if is_old { status::BAD_REQUEST } else { status::ILLEGAL_POLL_TIME };
        require(remaining >= min, code, "The deadline time remaining is not enough for polling")?;
        Ok(wanted.max(min).min(MAX_POLL_MILLIS).min(remaining))
    }

    pub async fn receive(&self, request: Receive) -> Answer<Reply> {
        // Apache throws a NullPointerException for each of these two.
        let client = self.process.client(self.client_id());
        let client = client.ok_or_else(|| internal("NullPointerException: the client has no settings"))?;
        let deadline =
            self.deadline.ok_or_else(|| internal("NullPointerException: the call has no deadline"))?;
        let settings = self.process.complete(&client.settings).await;
        let remaining = deadline.saturating_duration_since(Instant::now());
        let poll_time = self.poll_time(&request, &settings, remaining)?;
        let queue = request.queue.clone().unwrap_or_default();
        let (topic, group) = (check::topic(&queue.topic)?, check::group(&request.group)?);
        let invisible_time = if request.auto_renew {
            RENEWED_MILLIS
        } else {
            let min = millis(self.process.shared.settings.proxies.min_invisible_time);
            check::invisible_time(request.invisible_time.as_ref().map_or(0, Time::millis), min)?
        };
        let tags = tags(&request.filter)?;

        // If the broker that the client names is not readable, any other serves.
        let route = self.process.route(topic).await?;
        let readable =
            route.queue_datas.iter().filter(|data| data.perm & perm::READ != 0 && data.read_queue_nums > 0);
        let brokers =
            readable.filter_map(|data| Some((&*data.broker_name, master(&route, &data.broker_name)?)));
        let brokers = Vec::from_iter(brokers);
        let named =
            brokers.iter().find(|(name, _)| queue.broker.as_ref().is_some_and(|own| own.name == *name));
        let chosen = named.or_else(|| self.process.pick(&brokers));
        let &(broker, address) = chosen.ok_or_else(|| refusal(status::FORBIDDEN, "no readable queue"))?;

        let filter = request.filter.clone().unwrap_or_default();
        let is_sql = filter.filter_type() == FilterType::Sql;
        let pop = Pop {
            group: group.into(),
            topic: topic.into(),
            queue_id: -1,
            max_messages: request.batch_size.min(MAX_BATCH),
            invisible_time,
            poll_time,
            init_mode: 1,
            expression_type: if is_sql { expression_type::SQL92 } else { expression_type::TAG }.into(),
            expression: if filter.expression.is_empty() { "*".into() } else { filter.expression },
            ordered: settings.subscription.as_ref().is_some_and(Subscription::fifo),
            attempt_id: request.attempt_id().into(),
            ..Pop::default()
        };
        let popped = if settings.client_type() == ClientType::LitePushConsumer {
            let has_room = client.renewals.count().await <= MAX_RENEWED_LITE;
            require(has_room, status::FORBIDDEN, "The client has too many unacked messages")?;
            let Pop { group, topic, max_messages, attempt_id, .. } = pop;
            let client_id = self.client_id().into();
            let pop = PopLite {
                client_id,
                group,
                topic,
                max_messages,
                invisible_time,
                poll_time,
                attempt_id,
                ..Default::default()
            };
            let reply = self.process.exchange::<PopLite>(address, pop.to_request(), remaining);
            lite_leases(&reply.await.map_err(pop_failure)?, broker)
        } else {
            let reply = self.process.exchange::<Pop>(address, pop.to_request(), remaining);
            read_pop(&reply.await.map_err(pop_failure)?, broker)
        };

        let max_attempts = settings.backoff_policy.map_or(0, |policy| policy.max_attempts);
        let mut messages = Vec::new();
        for (record, checkpoint, earlier) in popped.map_err(|error| internal(error.to_string()))? {
            let (mut message, offset) = (message::from_record(&record, topic), checkpoint.offset);
            let system = message.system_properties.get_or_insert_default();
            let lease = Lease {
                group: group.into(),
                topic: topic.into(),
                lite_topic: system.lite_topic().into(),
                checkpoint,
                commit_log_offset: record.commit_log_offset(),
            };
            let process = self.process.clone();
            // A broker compares only the tags' hashes.
            if !tags.is_empty() && !tags.contains(&system.tag()) {
                self.process.spawn(async move { drop(process.acknowledge(&lease).await) });
            } else if earlier >= max_attempts {
                let id = system.message_id.clone();
                self.process.spawn(async move { drop(process.dead_letter(&lease, id).await) });
            } else {
                system.receipt_handle = Some(lease.handle());
                system.delivery_attempt = Some(earlier.saturating_add(1));
                if settings.client_type == Some(ClientType::LitePushConsumer as i32) {
                    system.queue_offset = Some(offset);
                }
                messages.push((message, lease));
            }
        }
        require(!messages.is_empty(), status::MESSAGE_NOT_FOUND, "no match message")?;
        if request.auto_renew {
            let leases = messages.iter().map(|(_, lease)| lease.clone()).collect();
            self.process.keep_renewing(self.client_id(), &client.renewals, leases).await;
        }
        Ok(self.receive_reply(ok(), messages))
    }
}
