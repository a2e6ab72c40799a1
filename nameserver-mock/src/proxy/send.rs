//! Sending and recalling messages.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use bytes::Bytes;
use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::batch::BatchWriter;
use liftmq_remoting::protocol::command::{self as remoting, Command, TopicRoute, perm};
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::{code, java, names, sys_flag};

use super::backend::{BROKER_TIMEOUT, failure, master, status_of};
use super::call::Context;
use super::check::{self, require};
use super::message::{self, BORN_TIMESTAMP};
use super::{Answer, internal, ok, refusal};

/// Each with its broker's name, and its master's address, in Java's order.
fn writable_queues(route: &TopicRoute) -> Vec<(&str, i32, &str)> {
    let writable = route.queue_datas.iter().filter(|data| data.perm & perm::WRITE != 0);
    let hosted = writable.filter_map(|data| Some((data, master(route, &data.broker_name)?)));
    let queues =
        hosted.flat_map(|(data, at)| (0..data.write_queue_nums).map(move |id| (&*data.broker_name, id, at)));
    let mut queues = Vec::from_iter(queues);
    queues.sort_unstable();
    queues
}

fn batch_body(messages: &[Message], properties: &[String]) -> Answer<Bytes> {
    let mut batch = BatchWriter::new(Vec::new());
    for (message, properties) in messages.iter().zip(properties) {
        if properties::get(properties.as_bytes(), key::TIMER_DELIVER_MS).is_some() {
            return Err(internal("Delayed messages are not supported for batching"));
        } else if properties.len() > properties::MAX_SIZE {
            return Err(internal("the properties of a message in the batch exceed 32767 bytes"));
        }
        batch.push(0, &message.body, [properties.as_bytes()]);
    }
    Ok(batch.finish(Bytes::from).concat().into())
}

impl Context {
    /// Several messages go as one batch, which takes its type and encoding from the first, and any queue.
    pub async fn send(&self, SendMessage { messages }: SendMessage) -> Answer<SendReply> {
        let first =
            messages.first().ok_or_else(|| refusal(status::MESSAGE_CORRUPTED, "no message to send"))?;
        let topic = check::topic(&first.topic)?;
        let (client, now) = (self.connection.link.client, self.process.shared.clock.now());
        let encode = |message: &Message| {
            require(message.topic == first.topic, status::MESSAGE_CORRUPTED, "topic in message is not same")?;
            message::properties_of(message, client, now)
        };
        let properties = messages.iter().map(encode).collect::<Answer<Vec<_>>>()?;
        let property = |index: usize, name| properties::get(properties[index].as_bytes(), name);
        let kind = message::type_of(properties[0].as_bytes());
        if !topic.starts_with(names::RETRY_PREFIX) && !topic.starts_with(names::DEAD_LETTER_PREFIX) {
            check::message_type(
                &self.process.message_type(topic).await,
                &format!("{kind:?}").to_uppercase(),
            )?;
        }

        let route = self.process.route(topic).await?;
        let (queues, is_batch) = (writable_queues(&route), messages.len() > 1);
        let queue = match property(0, key::ORDER_KEY).or(property(0, key::LITE_TOPIC)).filter(|_| !is_batch) {
            Some(key) => queues.get(java::consistent_hash(key, queues.len())),
            None => self.process.pick(&queues),
        };
        let &(broker, queue_id, address) =
            queue.ok_or_else(|| refusal(status::FORBIDDEN, "no writable queue"))?;

        let is_compressed =
            first.system_properties.as_ref().is_some_and(|own| own.body_encoding() == BodyEncoding::Gzip);
        let is_half = kind == MessageType::Transaction;
        let mut request = remoting::SendMessage {
            group: topic.into(),
            topic: topic.into(),
            default_topic: names::AUTO_CREATE_TOPIC.into(),
            default_queue_count: 4,
            queue_id: Some(queue_id),
            sys_flag: Some(
                (i32::from(is_compressed) * sys_flag::COMPRESSED)
                    | (i32::from(is_half) * sys_flag::TRANSACTION_PREPARED),
            ),
            born_timestamp: property(0, BORN_TIMESTAMP).and_then(|time| time.parse().ok()),
            flag: Some(0),
            properties: properties[0].clone(),
            batch: Some(is_batch),
            body: if is_batch { batch_body(&messages, &properties)? } else { first.body.clone() },
            ..Default::default()
        }
        .to_request();
        if is_batch {
            request.header.code = remoting::SendMessage::CODE_BATCH;
        }
        let stored = self.process.exchange::<remoting::SendMessage>(address, request, BROKER_TIMEOUT);
        let stored = stored.await.map_err(failure)?;
        if stored.code != code::SUCCESS {
            let status = Some(status_of(stored.code, "send message failed"));
            return Ok(SendReply {
                status: status.clone(),
                entries: vec![SendEntry { status, ..Default::default() }],
            });
        }
        if is_half {
            self.process.note_half_message(topic, broker, &stored);
        }
        let ids = Vec::from_iter((0..messages.len()).filter_map(|index| property(index, key::UNIQUE_ID)));
        let entry = SendEntry {
            status: ok(),
            message_id: ids.join(","),
            transaction_id: stored.transaction_id,
            offset: stored.queue_offset,
            recall_handle: stored.recall_handle,
        };
        Ok(SendReply { status: ok(), entries: vec![entry] })
    }

    pub async fn recall(&self, recall: Recall) -> Answer<RecallReply> {
        let topic = check::topic(&recall.topic)?;
        check::message_type(&self.process.message_type(topic).await, "DELAY")?;
        let handle =
            String::from_utf8(URL_SAFE.decode(&recall.handle).unwrap_or_default()).unwrap_or_default();
        let ["v1", _, broker, _, _] = handle.splitn(5, ' ').collect::<Vec<_>>()[..] else {
            return Err(internal("recall handle is invalid"));
        };
        let address = self.process.broker_address(broker).await;
        let address =
            address.ok_or_else(|| refusal(status::BAD_REQUEST, format!("cannot find broker {broker}")))?;
        let (topic, broker_name) = (topic.into(), broker.into());
        let request =
            remoting::RecallMessage { topic, handle: recall.handle, broker_name, ..Default::default() };
        let recalled = self.process.call(&address, &request).await.map_err(failure)?;
        Ok(RecallReply { status: ok(), message_id: recalled.message_id })
    }
}
