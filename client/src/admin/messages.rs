//! Finding and reading stored messages, without joining a group.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use liftmq_remoting::protocol::command::{QueryByKey, ViewMessage};
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, names};

use super::fan_out::{Missing, Partial, ask_each};
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Item, Queue, Received, Refusal, Result, Route, unless};
use crate::wire::remoting::{PullPage, RemoteQueue, Split, split_records, unpacked};

/// The most that a broker returns for one key.
const MAX_FOUND: i32 = 64;
/// The most that a broker returns for one pull.
pub(super) const PAGE: u32 = 32;
/// The most that the bodies of one page decompress to.
pub(super) const MAX_INFLATED: usize = 16 * 1024 * 1024;

/// Consecutive messages of one queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessagePage {
    /// The messages, by offset.
    pub messages: Vec<Received>,
    /// Why others among them cannot be read.
    pub unreadable: Vec<Error>,
    /// The offset to go on from. At the end of the queue, the page is empty.
    pub next: u64,
}

impl Admin {
    /// The messages with this key, oldest first. Each broker gives its newest 64. One that gave a
    /// damaged record is among the missing, and its other messages are returned.
    pub async fn find_by_key(&self, topic: &str, key: &str) -> Result<Partial<Vec<Received>>> {
        let (session, topic) = self.for_topic("find messages", topic)?;
        session.find(&topic, key, has_key).await
    }

    /// The copies of a message, oldest first, by its [`id`](Received::id) or [`offset_id`](Received::offset_id).
    /// Either id of a batch that is stored as one record gives all its messages.
    pub async fn find_by_id(&self, topic: &str, id: &str) -> Result<Partial<Vec<Received>>> {
        let (session, topic) = self.for_topic("find a message", topic)?;
        if let Ok(place) = id.parse()
            && let Some(messages) = session.view(&topic, place).await?
        {
            return Ok(Partial::whole(messages));
        }
        session.find(&topic, id, |record, id| record.property(key::UNIQUE_ID) == Some(id)).await
    }

    /// Up to `most` messages of a queue, and at most 32, from `offset` or else from its oldest on.
    pub async fn read(&self, queue: &Queue, offset: u64, most: u32) -> Result<MessagePage> {
        let (session, topic) = self.for_topic("read messages", queue.topic())?;
        let (records, next) = session.pull(&session.routed(&topic, queue).await?, offset, most).await?;
        let (mut page, mut size) = (MessagePage { messages: Vec::new(), unreadable: Vec::new(), next }, 0);
        for (offset, record) in records {
            if size > MAX_INFLATED {
                page.next = offset;
                break;
            }
            match record.and_then(|record| {
                Received::from_item(Item::new(record, offset, MAX_INFLATED), queue.clone())
            }) {
                Ok(message) => {
                    size += message.body().len();
                    page.messages.push(message);
                }
                Err(error) => page.unreadable.push(error.context(queue)),
            }
        }
        Ok(page)
    }

    /// The offset of a queue's first message stored at or after `time`, or else its end.
    pub async fn offset_at(&self, queue: &Queue, time: SystemTime) -> Result<u64> {
        let (session, topic) = self.for_topic("look up a time", queue.topic())?;
        session.remote(names::TOOLS_GROUP, &session.routed(&topic, queue).await?).offset_at(time).await
    }
}

pub(super) fn has_key(record: &Record, wanted: &str) -> bool {
    record.property(key::KEYS).is_some_and(|keys| keys.split(' ').any(|key| key == wanted))
}

/// Up to `most` records from `offset` on, each with its offset, and the offset after them.
pub(super) fn split_page(page: PullPage, mut offset: u64, most: u32) -> (Vec<(u64, Result<Record>)>, u64) {
    let (mut records, mut next) = (Vec::new(), page.next.max(offset));
    // A packed batch comes whole, and so may reach beyond either end of what was asked for.
    for split in split_records(page.records) {
        let end = split.as_ref().map_or(offset + 1, |split| split.end_from(offset, page.offset_delta));
        if end > offset && records.len() == most as usize {
            return (records, end - 1);
        } else if end > offset {
            // The records behind an unreadable one may not have been found.
            next = if split.is_ok() { page.next.max(end) } else { end };
            records.push((end - 1, split.map(|split| split.record)));
            offset = end;
        }
    }
    (records, next)
}

fn no_such_queue(queue: &Queue) -> Error {
    Error::new(ErrorKind::NoRoute, format!("there is no queue {queue}"))
}

impl Session {
    /// The queue with its broker. It need not be readable.
    pub(super) async fn routed(&self, topic: &str, queue: &Queue) -> Result<Queue> {
        let find = |route: Arc<Route>| {
            let exists = route.raw.queue_datas.iter().any(|data| {
                data.broker_name == queue.broker()
                    && i64::from(queue.id()) < data.read_queue_nums.max(data.write_queue_nums).into()
            });
            let named = route.brokers.iter().find(|broker| exists && broker.name == queue.broker());
            let unreadable = || Some(Queue::on(named?, queue.topic(), topic, queue.id()));
            route.find_readable(queue).cloned().or_else(unreadable)
        };
        match find(self.instance.routes.get(topic).await?) {
            Some(found) => Ok(found),
            // The queue may be newer than the cached route.
            None => find(self.instance.routes.fresh(topic).await?).ok_or_else(|| no_such_queue(queue)),
        }
    }

    pub(super) fn remote<'a>(&'a self, group: &'a str, queue: &'a Queue) -> RemoteQueue<'a> {
        RemoteQueue::new(&self.instance.remoting, group, queue).master_first()
    }

    /// The records from `offset` on, each with its offset, and the offset after them.
    pub(super) async fn pull(
        &self,
        queue: &Queue,
        mut offset: u64,
        most: u32,
    ) -> Result<(Vec<(u64, Result<Record>)>, u64)> {
        let (remote, asked) = (self.remote(names::TOOLS_GROUP, queue), most.clamp(1, PAGE) as usize);
        let mut page = remote.read(offset, asked).await?;
        if page.records.is_empty() && page.next > offset {
            offset = page.next;
            page = remote.read(offset, asked).await?;
        }
        Ok(split_page(page, offset, most))
    }

    fn received(&self, broker: &Broker, record: Record) -> Result<Received> {
        let queue = Queue::new(self.unwrap(record.topic()), &broker.name, record.queue_id().max(0) as u32);
        Received::from_record(record, queue, MAX_INFLATED)
    }

    /// The broker's index holds hashes of keys, so it can give unrelated records. `matches` checks each.
    pub(super) async fn find(
        &self,
        topic: &str,
        key: &str,
        matches: fn(&Record, &str) -> bool,
    ) -> Result<Partial<Vec<Received>>> {
        if key.is_empty() {
            return Err(Error::invalid("the key or id to find is empty"));
        }
        let request = &QueryByKey {
            topic: topic.into(),
            key: key.into(),
            max_messages: MAX_FOUND,
            begin_timestamp: 0,
            end_timestamp: i64::MAX,
        };
        let ask = |broker: Arc<Broker>| async move {
            let reply = unless(Refusal::NotFound, self.instance.remoting.call_any(&broker, request).await)?;
            let (mut records, mut errors) = (Vec::new(), Vec::new());
            let reply = reply.unwrap_or_default().records;
            let is_wanted = |record: &Record| record.topic() == topic && matches(record, key);
            // The index has a packed batch under the batch's own id, which none of its messages carries.
            let mut rest = reply.clone();
            let whole = std::iter::from_fn(|| Record::split_from(&mut rest).ok());
            let batches: Vec<_> =
                whole.filter(|record| record.is_packed_batch() && is_wanted(record)).collect();
            let is_in_batch =
                |record: &Record| batches.iter().any(|batch| batch.offset_id() == record.offset_id());
            for split in split_records(reply) {
                match split {
                    Ok(Split { record, .. }) if is_wanted(&record) || is_in_batch(&record) => {
                        records.push(record)
                    }
                    Ok(_) => {}
                    Err(error) => errors.push(error),
                }
            }
            records.sort_by_key(|record| (record.commit_log_offset(), record.queue_offset()));
            records.dedup_by_key(|record| (record.commit_log_offset(), record.queue_offset()));
            let readable = |record| self.received(&broker, record).map_err(|error| errors.push(error)).ok();
            let messages: Vec<_> = records.into_iter().filter_map(readable).collect();
            Ok((messages, errors.pop().map(|error| Missing { broker: broker.name.to_string(), error })))
        };
        let Partial { value, mut missing } = ask_each(&self.hosts(topic).await?, ask).await?;
        let (messages, damaged): (Vec<_>, Vec<_>) = value.into_iter().unzip();
        missing.extend(damaged.into_iter().flatten());
        Ok(Partial { value: messages, missing }.merged(Received::stored_at))
    }

    /// The address within the id is used only to choose among the topic's brokers. Nothing connects to
    /// it, as the id is the user's input.
    async fn view(&self, topic: &str, id: OffsetId) -> Result<Option<Vec<Received>>> {
        let could_be_host = |address: &str| match address.parse::<SocketAddr>() {
            Ok(address) => address == id.store_host,
            Err(_) => address.ends_with(&format!(":{}", id.store_host.port())),
        };
        for broker in self.hosts(topic).await? {
            if broker.addresses().iter().any(|(_, address)| could_be_host(address))
                && let Some(record) =
                    self.record_at(&broker, topic, id).await?.filter(|found| found.topic() == topic)
            {
                let messages = unpacked(record)?.into_iter().map(|record| self.received(&broker, record));
                return messages.collect::<Result<_>>().map(Some);
            }
        }
        Ok(None)
    }

    pub(super) async fn record_at(
        &self,
        broker: &Broker,
        topic: &str,
        id: OffsetId,
    ) -> Result<Option<Record>> {
        let request = ViewMessage { topic: topic.into(), commit_log_offset: id.commit_log_offset };
        match self.instance.remoting.call_any(broker, &request).await {
            Ok(mut reply) => {
                Ok(Record::split_from(&mut reply).ok().filter(|record| record.offset_id() == id))
            }
            Err(error) if error.kind() == ErrorKind::Refused => Ok(None),
            Err(error) => Err(error),
        }
    }
}
