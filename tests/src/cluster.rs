//! A running cluster of either kind: its addresses, names that are unique to a test, and topics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use liftmq_nameserver_mock::MockCluster;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{MessageQueue, code, names, signing};
use liftmq_remoting::transport::{
    CallError, Connection, Dial, Endpoint, Handler, Pool, Request, TcpDial, parse_reply,
};
use serde_json::json;
use tokio::time::Instant;

use crate::runner::from_script;
use crate::wait::poll;
use crate::{Fixture, PATIENCE, Relay, Target, eventually};

pub const BROKER_A: &str = "broker-a";
pub const BROKER_B: &str = "broker-b";
/// Only in an [`OwnCluster`](crate::OwnCluster) that asks for it.
pub const BROKER_C: &str = "broker-c";

pub fn queue(topic: &str, broker: &str, id: i32) -> MessageQueue {
    MessageQueue { topic: topic.into(), broker_name: broker.into(), queue_id: id }
}

/// How the harness itself reaches servers.
#[derive(Clone)]
pub(crate) struct Access {
    pub dial: Arc<dyn Dial>,
    pub credentials: Option<(String, String)>,
}

impl Default for Access {
    fn default() -> Self {
        Self { dial: Arc::new(TcpDial), credentials: None }
    }
}

impl Access {
    pub fn pool(&self) -> Pool {
        struct Refuse;
        impl Handler for Refuse {}
        Pool::new(
            Endpoint { connect_timeout: PATIENCE, ..Endpoint::new(Arc::new(Refuse)) },
            self.dial.clone(),
        )
    }

    pub async fn call<C: Command>(&self, to: &Connection, command: &C) -> Result<C::Reply, CallError> {
        let mut request = Request::from(command.to_request());
        if let Some((key, secret)) = &self.credentials {
            signing::sign(&mut request.header.fields, &request.body, key, secret, None);
        }
        // A starved broker sheds whatever has queued for 200 ms, without having run it.
        let exchange = async || match to.exchange(request.clone(), Instant::now() + PATIENCE).await {
            Ok(reply) if reply.header.code == code::SYSTEM_BUSY => Err(Ok(reply)),
            other => Ok(other),
        };
        parse_reply::<C>(&poll(PATIENCE, exchange).await.unwrap_or_else(|busy| busy)?)
    }
}

/// A cluster, and an observer of it that shares no code with the client. Clones are cheap.
///
/// As a test's argument it has [`BROKER_A`] and [`BROKER_B`]. The mock is the test's own; Apache's
/// cluster is shared by all tests, which keep apart by their names.
#[derive(Clone)]
pub struct Cluster(Arc<Inner>);

struct Inner {
    target: Target,
    test: &'static str,
    name_server: String,
    access: Access,
    pool: Pool,
    mock: Option<MockCluster>,
}

impl Fixture for Cluster {
    async fn prepare(target: Target, test: &'static str) -> Self {
        if target.is_mock() {
            let mock = crate::own::mock_like_apache().brokers(2).start().await.expect("the mock starts");
            Self::new(target, test, mock.name_server(), Access::default(), Some(mock))
        } else {
            Self::new(target, test, from_script("LIFTMQ_APACHE_NAMESRV"), Access::default(), None)
        }
    }
}

impl Cluster {
    pub(crate) fn new(
        target: Target,
        test: &'static str,
        name_server: String,
        access: Access,
        mock: Option<MockCluster>,
    ) -> Self {
        Self(Arc::new(Inner { target, test, name_server, pool: access.pool(), access, mock }))
    }

    pub(crate) fn access(&self) -> &Access {
        &self.0.access
    }

    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// For tests that are declared for the mock alone.
    pub fn mock(&self) -> &MockCluster {
        self.0.mock.as_ref().expect("this test runs on the mock")
    }

    /// What to give a client. Several addresses are joined by `;`.
    pub fn name_server(&self) -> &str {
        &self.0.name_server
    }

    /// What to give a client of the gRPC wire, such as `grpc://127.0.0.1:8081`. On Apache, from 5.5.0.
    pub fn grpc_address(&self) -> String {
        self.0.mock.as_ref().map_or_else(|| from_script("LIFTMQ_APACHE_GRPC"), MockCluster::grpc_address)
    }

    /// A new port in front of [`grpc_address`](Self::grpc_address), whose faults touch no other test.
    pub fn grpc_relay(&self) -> Relay {
        Relay::to(&self.grpc_address())
    }

    /// A topic or group name that no other test or run uses, and that shows the test in logs.
    pub fn unique(&self, kind: &str) -> String {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let test: String = self.0.test.chars().take(24).collect();
        format!("{kind}-{test}-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// A new group's name. Brokers create the group on first use.
    pub fn group(&self) -> String {
        self.unique("g")
    }

    /// Creates a topic with `queues` queues on every broker, and waits for its route.
    pub async fn topic(&self, queues: i32) -> String {
        let brokers = self.brokers().await;
        self.topic_on(&brokers.iter().map(String::as_str).collect::<Vec<_>>(), queues).await
    }

    /// Creates a topic with `queues` queues on each of `brokers`, and waits for its route.
    pub async fn topic_on(&self, brokers: &[&str], queues: i32) -> String {
        let topic = self.unique("t");
        self.put_topic(&topic, brokers, queues).await;
        topic
    }

    /// [`topic`](Self::topic) for one type of message: `NORMAL`, `FIFO`, `DELAY`, `TRANSACTION`, `PRIORITY` or `LITE`.
    pub async fn topic_of(&self, message_type: &str, queues: i32) -> String {
        let (topic, brokers) = (self.unique("t"), self.brokers().await);
        let brokers = Vec::from_iter(brokers.iter().map(String::as_str));
        let attributes = format!("+message.type={message_type}");
        self.put_topic_with(&topic, &brokers, queues, |put| put.attributes = attributes).await;
        topic
    }

    /// Creates, resizes or extends the named topic, and waits until the route shows that.
    pub async fn put_topic(&self, topic: &str, brokers: &[&str], queues: i32) {
        self.put_topic_with(topic, brokers, queues, |_| {}).await;
    }

    /// [`put_topic`](Self::put_topic) with other permissions or attributes.
    pub async fn put_topic_with(
        &self,
        topic: &str,
        brokers: &[&str],
        queues: i32,
        amend: impl FnOnce(&mut PutTopic),
    ) {
        let mut put = PutTopic {
            topic: topic.into(),
            default_topic: names::AUTO_CREATE_TOPIC.into(),
            read_queues: queues,
            write_queues: queues,
            perm: perm::READ | perm::WRITE,
            filter_type: "SINGLE_TAG".into(),
            ..PutTopic::default()
        };
        amend(&mut put);
        for broker in brokers {
            let is_wanted = |data: &QueueData| {
                (data.broker_name.as_str(), data.read_queue_nums, data.write_queue_nums, data.perm)
                    == (*broker, put.read_queues, put.write_queues, put.perm)
            };
            let routed = async || {
                self.route(topic).await.filter(|route| route.queue_datas.iter().any(is_wanted)).ok_or(())
            };
            // A name server can miss one of two registrations that a broker makes at the same moment.
            eventually(&format!("{topic} is routed to {broker}"), async || {
                self.call(broker, &put).await.expect("the broker takes the topic");
                let is_routed = poll(Duration::from_secs(2), routed).await.is_ok();
                if !is_routed {
                    // 5.x registers again only after a change, so make the next attempt one.
                    let other = PutTopic { order: !put.order, ..put.clone() };
                    self.call(broker, &other).await.expect("the broker takes the topic");
                }
                is_routed
            })
            .await;
        }
    }

    /// Creates the group on every broker, with default settings.
    pub async fn put_group(&self, group: &str) {
        self.put_group_with(group, |_| {}).await;
    }

    /// Creates a group whose messages are retried `retries` times, each after `delay`.
    pub async fn group_with_retries(&self, fifo: bool, retries: i32, delay: Duration) -> String {
        let next = [delay.as_millis() as u64];
        let policy = json!({ "type": "CUSTOMIZED", "customizedRetryPolicy": { "next": next } });
        let group = self.group();
        self.put_group_with(&group, |config| {
            (config.consume_message_orderly, config.retry_max_times) = (Some(fifo), Some(retries));
            config.others.insert("groupRetryPolicy".into(), policy);
        })
        .await;
        group
    }

    /// Creates a group for the lite topics of `topic`, with more attributes such as `("lite.sub.model", "Exclusive")`.
    pub async fn lite_group(&self, topic: &str, attributes: &[(&str, &str)]) -> String {
        let (group, bound) = (self.group(), [("lite.bind.topic", topic)]);
        let changes = bound.iter().chain(attributes).map(|(name, value)| (format!("+{name}"), *value));
        self.put_group_with(&group, |config| {
            drop(config.others.insert("attributes".into(), changes.collect()))
        })
        .await;
        if !self.target().is_mock() {
            for broker in self.brokers().await {
                let address = self.broker_address(&broker).await;
                tokio::spawn(self.clone().keep_finding_lite_backlog(address, group.clone()));
            }
        }
        group
    }

    /// Apache's broker now and then overlooks a lite message, and no client of a proxy can have it look again.
    async fn keep_finding_lite_backlog(self, address: String, group: String) {
        let search = FindLiteBacklog { group, client_id: String::new() };
        loop {
            tokio::time::sleep(crate::PATIENCE / 3).await;
            let deadline = tokio::time::Instant::now() + crate::PATIENCE;
            self.0.pool.connection(&address).oneway(search.to_request(), deadline);
        }
    }

    /// [`put_group`](Self::put_group) with other settings.
    pub async fn put_group_with(&self, group: &str, amend: impl FnOnce(&mut GroupConfig)) {
        let mut put = PutGroup { config: GroupConfig { group_name: group.into(), ..GroupConfig::default() } };
        amend(&mut put.config);
        for broker in self.brokers().await {
            self.call(&broker, &put).await.expect("the broker takes the group");
        }
    }

    pub async fn route(&self, topic: &str) -> Option<TopicRoute> {
        match self.call_name_server(&GetRoute { topic: topic.into(), ..GetRoute::default() }).await {
            Ok(Json(route)) => Some(route),
            Err(error) if error.code() == Some(code::TOPIC_NOT_EXIST) => None,
            Err(error) => panic!("no route for {topic}: {error}"),
        }
    }

    /// The topic's readable queues, in Java's order.
    pub async fn queues(&self, topic: &str) -> Vec<MessageQueue> {
        let datas = self.route(topic).await.unwrap_or_default().queue_datas;
        let of_broker =
            |data: QueueData| (0..data.read_queue_nums).map(move |id| queue(topic, &data.broker_name, id));
        let mut queues: Vec<_> = datas.into_iter().flat_map(of_broker).collect();
        queues.sort();
        queues
    }

    /// The names of the registered brokers, sorted.
    pub async fn brokers(&self) -> Vec<String> {
        self.broker_table().await.into_keys().collect()
    }

    /// The master's address or, without one, a replica's.
    pub async fn broker_address(&self, broker: &str) -> String {
        let address =
            self.broker_table().await.remove(broker).and_then(|data| data.broker_addrs.into_values().next());
        address.unwrap_or_else(|| panic!("{broker} is not registered"))
    }

    pub(crate) async fn broker_table(&self) -> BTreeMap<String, BrokerData> {
        let Json(info) = self.call_name_server(&GetClusterInfo {}).await.expect("a name server answers");
        info.broker_addr_table
    }

    /// Sends any request to a broker. Busy replies are retried.
    pub async fn call<C: Command>(&self, broker: &str, command: &C) -> Result<C::Reply, CallError> {
        self.call_address(&self.broker_address(broker).await, command).await
    }

    /// Asks the first name server that can be reached.
    pub async fn call_name_server<C: Command>(&self, command: &C) -> Result<C::Reply, CallError> {
        let mut addresses = self.name_server().split(';').peekable();
        loop {
            match self.call_address(addresses.next().expect("there is a name server"), command).await {
                Err(CallError::Closed { .. }) if addresses.peek().is_some() => {}
                result => return result,
            }
        }
    }

    pub async fn call_address<C: Command>(&self, address: &str, command: &C) -> Result<C::Reply, CallError> {
        self.0.access.call(&self.0.pool.connection(address), command).await
    }

    pub(crate) fn hang_up(&self, address: &str) {
        if let Some(connection) = self.0.pool.existing(address) {
            connection.close();
        }
    }
}

pub(crate) fn now_millis() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970").as_millis() as i64
}
