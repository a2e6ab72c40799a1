//! Asks a proxy for a topic's route, and puts that in a name server's terms.

use std::collections::BTreeMap;
use std::net::IpAddr;

use liftmq_remoting::grpc::{self, AddressScheme, Endpoints, MessageType, Permission, QueryRoute};
use liftmq_remoting::protocol::command::{BrokerData, QueueData, TopicRoute, perm};
use liftmq_remoting::transport::Address;

use super::Grpc;
use crate::model::{Error, ErrorKind, Result};

/// A broker's master or replica, with how many of its queues can be read and written.
#[derive(Default)]
struct Server<'a> {
    endpoints: &'a [grpc::Address],
    readable: i32,
    writable: i32,
}

impl Grpc {
    pub async fn route(&self, topic: &str) -> Result<TopicRoute> {
        let request = QueryRoute { topic: self.resource(topic), endpoints: Some(self.endpoints()) };
        let mut untried = self.proxies.addresses.len();
        let reply = loop {
            let deadline = self.request_deadline();
            let asking =
                async { self.call_by(&*self.proxies.pick(None, deadline).await?, &request, deadline).await };
            untried -= 1;
            match asking.await {
                Err(error) if !matches!(error.kind(), ErrorKind::Connection | ErrorKind::Timeout) => {
                    return Err(error);
                }
                Err(error) if untried == 0 => {
                    return Err(error.recast(ErrorKind::NoNameServer, "no proxy answered"));
                }
                Err(_) => {}
                Ok(reply) => break reply,
            }
        };

        // Each queue is listed once for every server of its broker.
        let mut brokers = BTreeMap::<&str, BTreeMap<i64, Server<'_>>>::new();
        for (queue, broker) in reply.queues.iter().filter_map(|queue| Some((queue, queue.broker.as_ref()?))) {
            let server = brokers.entry(&broker.name).or_default().entry(broker.id.into()).or_default();
            server.endpoints = broker.endpoints.as_ref().map_or(&[], |endpoints| &endpoints.addresses);
            server.readable +=
                i32::from(matches!(queue.permission(), Permission::Read | Permission::ReadWrite));
            server.writable +=
                i32::from(matches!(queue.permission(), Permission::Write | Permission::ReadWrite));
        }
        let mut route = TopicRoute::default();
        for (name, servers) in brokers {
            let first = servers.values().next().expect("it came with a queue");
            let address = self.proxies.learn(name, &addresses(first.endpoints)?)?;
            let bit = |count, bit| if count > 0 { bit } else { 0 };
            route.queue_datas.push(QueueData {
                broker_name: name.to_owned(),
                read_queue_nums: first.readable,
                write_queue_nums: first.writable,
                perm: bit(first.readable, perm::READ) | bit(first.writable, perm::WRITE),
                topic_sys_flag: 0,
            });
            let broker_addrs = servers.keys().map(|id| (*id, address.clone())).collect();
            route.broker_datas.push(BrokerData {
                broker_name: name.into(),
                broker_addrs,
                ..BrokerData::default()
            });
        }

        let mut types = reply.queues.iter().take(1).flat_map(|queue| queue.accepted_types());
        match types
            .find(|kind| matches!(kind, MessageType::Priority | MessageType::Lite | MessageType::Unspecified))
        {
            Some(kind @ (MessageType::Priority | MessageType::Lite)) => {
                self.topic_types.lock().insert(topic.to_owned(), kind);
            }
            // The proxy could not ask a broker, so the type that it gave before stands.
            Some(MessageType::Unspecified) => {}
            _ => drop(self.topic_types.lock().remove(topic)),
        }
        Ok(route)
    }

    /// The proxies that the application gave.
    pub(super) fn endpoints(&self) -> Endpoints {
        let given = &self.proxies.addresses;
        let scheme = match given[0].host.parse() {
            Ok(IpAddr::V4(_)) => AddressScheme::Ipv4,
            Ok(IpAddr::V6(_)) => AddressScheme::Ipv6,
            Err(_) => AddressScheme::DomainName,
        };
        let address = |given: &Address| grpc::Address { host: given.host.clone(), port: given.port.into() };
        Endpoints { scheme: scheme.into(), addresses: given.iter().map(address).collect() }
    }
}

fn addresses(endpoints: &[grpc::Address]) -> Result<Vec<Address>> {
    let parse = |grpc::Address { host, port }: &grpc::Address| format!("{host}:{port}").parse();
    let parsed: std::io::Result<_> = endpoints.iter().map(parse).collect();
    parsed.map_err(|error| Error::new(ErrorKind::Corrupt, format!("the route has a bad endpoint: {error}")))
}
