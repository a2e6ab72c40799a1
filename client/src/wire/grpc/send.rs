//! A producer's calls: sends, the ends of transactions, and recalls.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use liftmq_remoting::grpc::{self, BodyEncoding, Decider, MessageType, Resolution, SendMessage, SendReply};
use liftmq_remoting::protocol::command::{self, EndTransaction, RecallMessage};
use liftmq_remoting::protocol::{Fields, sys_flag};
use tokio::time::Instant;

use super::channel::Failure;
use super::convert::to_message;
use super::{Grpc, Proxy, status};
use crate::model::{AttemptResult, Broker, Entry, Error, ErrorKind, Kind, Receipt, Refusal, Result};
use crate::wire::SendRequest;
use crate::wire::remoting::offset_of;

/// A send request whose task has been started.
pub(crate) struct Submitted(Arc<OnceLock<Arc<Proxy>>>);

impl Submitted {
    /// None until the request has left.
    pub fn proxy(&self) -> Option<&Arc<Proxy>> {
        self.0.get()
    }
}

impl Grpc {
    pub(in crate::wire) fn submit(
        self: &Arc<Self>,
        request: &SendRequest<'_>,
        reply: impl FnOnce(AttemptResult) + Send + 'static,
    ) -> Result<Submitted> {
        let topic = request.queue.wire_topic();
        let message_type = self.message_type(topic, &request.entries[0])?;
        let message = |entry: &Entry| {
            let (encoded, body) = (entry.message.properties.as_bytes(), entry.wire_body().clone());
            let mut message = to_message(self.resource(topic), encoded, body, request.born_millis);
            let system = message.system_properties.get_or_insert_default();
            system.message_id = entry.id().as_str().to_owned();
            system.set_message_type(message_type);
            if entry.compressed_body().is_some() {
                // It is zlib, as the proxy marks it so for consumers on remoting.
                system.set_body_encoding(BodyEncoding::Gzip);
            }
            message
        };
        let framed = grpc::frame(&SendMessage { messages: request.entries.iter().map(message).collect() });
        let (grpc, broker, count) = (self.clone(), request.queue.host().clone(), request.entries.len());
        let (times, gone_to) = ((request.leave_by, request.deadline), Arc::<OnceLock<_>>::default());
        let submitted = Submitted(gone_to.clone());
        self.tasks.spawn(async move {
            reply(match grpc.send(&broker, framed, times, &gone_to).await {
                Ok((proxy, answer)) => read_reply(&proxy, answer, count),
                Err(Failure { error, may_have_run }) => AttemptResult::Failed { error, may_have_run },
            });
        });
        Ok(submitted)
    }

    fn message_type(&self, topic: &str, first: &Entry) -> Result<MessageType> {
        let (kind, name) = match first.message.kind() {
            Kind::Priority => (MessageType::Priority, "PRIORITY"),
            Kind::Lite => (MessageType::Lite, "LITE"),
            Kind::Half => return Ok(MessageType::Transaction),
            Kind::Timed => return Ok(MessageType::Delay),
            _ if first.message.order_hash.is_some() => return Ok(MessageType::Fifo),
            _ => return Ok(MessageType::Normal),
        };
        // An older proxy would ignore the field that it does not know, and store a plain message.
        if self.topic_types.lock().get(topic) == Some(&kind) {
            return Ok(kind);
        }
        let text = format!("topic {topic} is not of type {name}, or the proxy is too old to have that type");
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    async fn send(
        &self,
        broker: &Broker,
        framed: Bytes,
        (leave_by, deadline): (Instant, Instant),
        gone_to: &OnceLock<Arc<Proxy>>,
    ) -> Result<(Arc<Proxy>, SendReply), Failure> {
        let proxy = self.proxies.pick(Some(&broker.name), leave_by).await.map_err(Failure::unsent)?;
        let leaving = || drop(gone_to.set(proxy.clone()));
        let mut replies = self.exchange::<SendMessage>(&proxy, framed, (leave_by, deadline), leaving).await?;
        Ok((proxy, replies.pop().unwrap_or_default()))
    }

    pub(in crate::wire) async fn send_alone(
        &self,
        broker: &Broker,
        request: &command::SendMessage,
    ) -> Result<()> {
        let (topic, born) = (self.resource(&request.topic), request.born_timestamp.unwrap_or_default());
        let messages = vec![to_message(topic, request.properties.as_bytes(), request.body.clone(), born)];
        self.call(&broker.name, &SendMessage { messages }).await.map(drop)
    }

    /// Only the proxy at `address` knows where the half message is.
    pub(in crate::wire) async fn end_transaction(&self, address: &str, end: &EndTransaction) -> Result<()> {
        let gone = || Error::new(ErrorKind::Connection, format!("proxy {address} has left the route"));
        let proxy = self.proxies.all().remove(address).ok_or_else(gone)?;
        let commits = end.decision == sys_flag::TRANSACTION_COMMIT;
        let request = grpc::EndTransaction {
            topic: self.resource(&end.topic),
            message_id: end.message_id.clone(),
            transaction_id: end.transaction_id.clone(),
            resolution: if commits { Resolution::Commit } else { Resolution::Rollback }.into(),
            source: if end.from_check { Decider::Check } else { Decider::Client }.into(),
        };
        self.call_by(&proxy, &request, self.request_deadline()).await.map(drop)
    }

    pub(in crate::wire) async fn recall(&self, broker: &Broker, request: &RecallMessage) -> Result<()> {
        let request = grpc::Recall { topic: self.resource(&request.topic), handle: request.handle.clone() };
        self.call(&broker.name, &request).await.map(drop)
    }
}

/// Apache's proxy gives one entry for a whole batch. The protocol allows one for each message.
fn read_reply(proxy: &Proxy, reply: SendReply, count: usize) -> AttemptResult {
    let statuses = Vec::from_iter(reply.entries.iter().map(|entry| entry.status.as_ref()));
    let is_uniform =
        statuses.windows(2).all(|pair| pair[0].map(|one| one.code) == pair[1].map(|other| other.code));
    let checked = status::check(proxy, statuses.first().copied().flatten().or(reply.status.as_ref()));
    // A broker behind a proxy adds nothing that a client could add in its place.
    let added = Some("".into());
    let failed = |error| AttemptResult::Failed { error, may_have_run: true };
    match checked {
        _ if !is_uniform => {
            let text = format!("{proxy} has stored only part of a batch");
            failed(Error::refused(grpc::status::MULTIPLE_RESULTS, Refusal::Failed, text))
        }
        Err(error) if error.kind() == ErrorKind::Unconfirmed => AttemptResult::Unconfirmed { error, added },
        Err(error) => failed(error),
        Ok(()) if ![1, count].contains(&reply.entries.len()) => {
            let text = format!("{proxy} gave {} results for {count} messages", reply.entries.len());
            failed(Error::new(ErrorKind::Corrupt, text))
        }
        Ok(()) => {
            let (first, mut fields) = (&reply.entries[0], Fields::default());
            fields.push(Receipt::PROXY, &proxy.address);
            fields.set("transactionId", &first.transaction_id);
            fields.set("recallHandle", &first.recall_handle);
            if reply.entries.len() > 1 {
                let offsets = reply.entries.iter().map(|entry| offset_of(entry.offset).to_string());
                fields.push(Receipt::OFFSETS, &Vec::from_iter(offsets).join(","));
            }
            AttemptResult::Stored { first_offset: offset_of(first.offset), reply: fields, added }
        }
    }
}
