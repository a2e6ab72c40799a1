//! Routes and assignments, in which the proxy stands for every broker.

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{MASTER_ID, QueueData, perm};

use super::backend::master;
use super::call::Context;
use super::settings::lite_parent;
use super::{Answer, check, internal, ok, status};

/// Each queue of a route repeats the endpoints, so together these bound a reply.
const MAX_ENDPOINTS: usize = 64;
const MAX_ROUTE_BYTES: usize = MAX_MESSAGE_SIZE;

fn permission(bits: i32) -> Permission {
    match (bits & perm::READ != 0, bits & perm::WRITE != 0) {
        (true, true) => Permission::ReadWrite,
        (true, false) => Permission::Read,
        (false, true) => Permission::Write,
        (false, false) => Permission::None,
    }
}

/// Each queue's permission, by id. Apache numbers the one-sided queues first, although they are the last.
fn permissions(data: &QueueData) -> Vec<Permission> {
    let (read, write) = (data.read_queue_nums, data.write_queue_nums);
    let both = read.min(write);
    let runs = match permission(data.perm) {
        Permission::ReadWrite => {
            vec![
                (Permission::Read, read - both),
                (Permission::Write, write - both),
                (Permission::ReadWrite, both),
            ]
        }
        Permission::Read => vec![(Permission::Read, read)],
        Permission::Write => vec![(Permission::Write, write)],
        closed => vec![(closed, read.max(write).max(1))],
    };
    runs.into_iter().flat_map(|(permission, count)| (0..count).map(move |_| permission)).collect()
}

fn accepted_types(topic_type: &str) -> Vec<i32> {
    use MessageType::*;
    let types: &[_] = match topic_type {
        "NORMAL" => &[Normal],
        "FIFO" => &[Fifo],
        "DELAY" => &[Delay],
        "TRANSACTION" => &[Transaction],
        "PRIORITY" => &[Priority],
        "LITE" => &[Lite],
        "MIXED" => &[Normal, Fifo, Delay, Transaction],
        _ => &[Unspecified],
    };
    types.iter().map(|kind| *kind as i32).collect()
}

/// Collects a reply's queues within its size limit.
fn bounded(queues: impl Iterator<Item = MessageQueue>) -> Answer<Vec<MessageQueue>> {
    let mut bytes = 0;
    let counted = |queue| {
        bytes += prost::Message::encoded_len(&queue);
        if bytes <= MAX_ROUTE_BYTES { Ok(queue) } else { Err(internal("the route exceeds 16 MiB")) }
    };
    queues.map(counted).collect()
}

impl Context {
    fn endpoints(&self, asked: Option<Endpoints>) -> Answer<Endpoints> {
        let advertised = self.connection.proxy.advertised.lock().clone();
        if let Some(first) = advertised.first() {
            let scheme = if first.is_ipv4() { AddressScheme::Ipv4 } else { AddressScheme::Ipv6 };
            let addresses =
                advertised.iter().map(|at| Address { host: at.ip().to_string(), port: at.port().into() });
            return Ok(Endpoints { scheme: scheme as i32, addresses: addresses.collect() });
        }
        let mut endpoints = asked.unwrap_or_default();
        if endpoints.addresses.is_empty() {
            endpoints.set_scheme(AddressScheme::Ipv4);
        } else if endpoints.scheme() == AddressScheme::Unspecified
            || endpoints.addresses.len() > MAX_ENDPOINTS
        {
            return Err(internal(format!(
                "the endpoints need a scheme, and at most {MAX_ENDPOINTS} addresses"
            )));
        }
        endpoints.addresses.iter_mut().for_each(|address| address.port = self.connection.port.into());
        Ok(endpoints)
    }

    pub async fn query_route(&self, query: QueryRoute) -> Answer<QueryRouteReply> {
        let topic = check::topic(&query.topic)?;
        let endpoints = &self.endpoints(query.endpoints)?;
        let route = self.process.route(topic).await?;
        let accepted_types = &accepted_types(&self.process.message_type(topic).await);
        let servers = route.queue_datas.iter().flat_map(|data| {
            let broker = route.broker_datas.iter().find(|broker| broker.broker_name == data.broker_name);
            broker.into_iter().flat_map(|broker| broker.broker_addrs.keys()).map(move |id| (data, *id as i32))
        });
        let topic = &query.topic;
        let queues = servers.flat_map(|(data, broker_id)| {
            permissions(data).into_iter().zip(0..).map(move |(permission, id)| MessageQueue {
                topic: topic.clone(),
                id,
                permission: permission as i32,
                broker: Some(Broker {
                    name: data.broker_name.clone(),
                    id: broker_id,
                    endpoints: Some(endpoints.clone()),
                }),
                accepted_types: accepted_types.clone(),
            })
        });
        Ok(QueryRouteReply { status: ok(), queues: bounded(queues)? })
    }

    /// Every member is given everything: each broker, or each queue if the group is FIFO.
    pub async fn query_assignment(&self, query: QueryAssignment) -> Answer<QueryAssignmentReply> {
        let (topic, group) = (check::topic(&query.topic)?, check::group(&query.group)?);
        let endpoints = &self.endpoints(query.endpoints)?;
        let route = self.process.route(topic).await?;
        let config = self.process.group(group).await.unwrap_or_default();
        let by_queue = config.consume_message_orderly == Some(true) && lite_parent(&config).is_none();
        let readable = route.queue_datas.iter().filter(|data| {
            data.perm & perm::READ != 0
                && data.read_queue_nums > 0
                && master(&route, &data.broker_name).is_some()
        });
        let topic = &query.topic;
        let queues = bounded(readable.flat_map(|data| {
            let broker = Broker {
                name: data.broker_name.clone(),
                id: MASTER_ID as i32,
                endpoints: Some(endpoints.clone()),
            };
            (if by_queue { 0..data.read_queue_nums } else { -1..0 }).map(move |id| MessageQueue {
                topic: topic.clone(),
                id,
                permission: permission(data.perm) as i32,
                broker: Some(broker.clone()),
                accepted_types: Vec::new(),
            })
        }))?;
        check::require(!queues.is_empty(), status::FORBIDDEN, "no readable queue")?;
        let assignments = queues.into_iter().map(|queue| Assignment { queue: Some(queue) }).collect();
        Ok(QueryAssignmentReply { status: ok(), assignments })
    }
}
