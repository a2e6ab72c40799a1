//! Bare requests on a connection of one's own. The `wire_` modules hold the mock to Apache with them.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, MessageQueue, Record, code, names, properties};
use liftmq_remoting::transport::{Connection, Endpoint, Handler, TcpDial, parse_reply};
use liftmq_tests::*;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Keeps the broker's requests, and answers each with [`ANSWER`].
#[derive(Default)]
struct Inbox(Mutex<Vec<Frame>>);

pub const ANSWER: &str = r#"{"consumeResult":"CR_SUCCESS","messageQueueTable":{}}"#;

impl Handler for Inbox {
    fn request(&self, connection: &Connection, frame: Frame) {
        let (opaque, is_oneway) = (frame.header.opaque, frame.header.is_oneway());
        self.0.lock().push(frame);
        if !is_oneway {
            connection.respond(opaque, Frame { body: ANSWER.into(), ..Frame::new(code::SUCCESS) });
        }
    }
}

/// A connection to [`BROKER_A`], with a new group and a new topic that has one queue there.
pub struct Line {
    pub cluster: Cluster,
    pub topic: String,
    pub group: String,
    pub connection: Connection,
    inbox: Arc<Inbox>,
}

impl Line {
    pub async fn open(cluster: &Cluster) -> Self {
        let topic = cluster.topic_on(&[BROKER_A], 1).await;
        Self::connect(cluster, &cluster.broker_address(BROKER_A).await, topic, cluster.group())
    }

    /// The same topic and group on a second connection.
    pub fn another(&self) -> Self {
        self.to(self.connection.address())
    }

    pub fn to(&self, address: &str) -> Self {
        Self::connect(&self.cluster, address, self.topic.clone(), self.group.clone())
    }

    fn connect(cluster: &Cluster, address: &str, topic: String, group: String) -> Self {
        let inbox = Arc::new(Inbox::default());
        let endpoint = Endpoint { connect_timeout: PATIENCE, ..Endpoint::new(inbox.clone()) };
        let connection = endpoint.connect(Arc::new(TcpDial), address.into());
        Self { cluster: cluster.clone(), topic, group, connection, inbox }
    }

    /// The topic and the group.
    pub fn names(&self) -> (String, String) {
        (self.topic.clone(), self.group.clone())
    }

    pub fn queue(&self) -> MessageQueue {
        queue(&self.topic, BROKER_A, 0)
    }

    /// Repeats the request while a starved broker sheds it.
    pub async fn exchange(&self, request: Frame) -> Frame {
        eventually_some("the broker is not busy", async || {
            let response = self.connection.exchange(request.clone().into(), Instant::now() + PATIENCE).await;
            Some(response.unwrap()).filter(|response| response.header.code != code::SYSTEM_BUSY)
        })
        .await
    }

    pub async fn code(&self, command: impl Command) -> i32 {
        self.exchange(command.to_request()).await.header.code
    }

    pub async fn ok<C: Command>(&self, command: C) -> C::Reply {
        let reply = parse_reply::<C>(&self.exchange(command.to_request()).await);
        reply.unwrap_or_else(|error| panic!("request {} failed: {error}", C::CODE))
    }

    /// Waits for the broker's next request with this code.
    pub async fn next_request(&self, code: i32) -> Frame {
        eventually_some("the broker sends its request", async || {
            let mut inbox = self.inbox.0.lock();
            inbox.iter().position(|frame| frame.header.code == code).map(|position| inbox.remove(position))
        })
        .await
    }

    pub fn message(&self, body: impl Into<Bytes>, properties: &[(&str, &str)]) -> SendMessage {
        SendMessage {
            group: self.group.clone(),
            topic: self.topic.clone(),
            default_topic: names::AUTO_CREATE_TOPIC.into(),
            default_queue_count: 4,
            queue_id: Some(0),
            sys_flag: Some(0),
            born_timestamp: Some(now()),
            flag: Some(0),
            properties: encode(properties),
            body: body.into(),
            ..SendMessage::default()
        }
    }

    /// Sends a message, and returns it once it can be read.
    pub async fn store(&self, body: impl Into<Bytes>, properties: &[(&str, &str)]) -> Record {
        let offset = self.ok(self.message(body, properties)).await.queue_offset;
        self.read(&self.topic, offset).await
    }

    /// Waits for a record in queue 0 of any topic.
    pub async fn read(&self, topic: &str, offset: i64) -> Record {
        let pull = Pull { topic: topic.into(), max_messages: 1, ..self.pull(offset) }.to_request();
        eventually_some("the record can be read", async || {
            records(self.exchange(pull.clone()).await.body).pop()
        })
        .await
    }

    /// Of every tag, and needing no heartbeat.
    pub fn pull(&self, offset: i64) -> Pull {
        let (topic, group) = self.names();
        let (sys_flag, subscription) = (pull_flag::INLINE_SUBSCRIPTION, "*".into());
        Pull { topic, group, offset, max_messages: 32, sys_flag, subscription, ..Pull::default() }
    }

    pub async fn committed(&self) -> Option<i64> {
        let (topic, group) = self.names();
        let query = QueryOffset { topic, group, zero_if_not_found: Some(false), ..QueryOffset::default() };
        parse_reply::<QueryOffset>(&self.exchange(query.to_request()).await).ok().map(|reply| reply.offset)
    }

    pub fn commit(&self, offset: i64) -> CommitOffset {
        let (topic, group) = self.names();
        CommitOffset { topic, group, offset, ..CommitOffset::default() }
    }

    pub fn subscription(&self) -> SubscriptionData {
        SubscriptionData {
            topic: self.topic.clone(),
            sub_string: "*".into(),
            sub_version: 1,
            expression_type: expression_type::TAG.into(),
            ..SubscriptionData::default()
        }
    }

    /// Joins the group as both a producer and a consumer.
    pub async fn join(&self, client_id: &str, subscription: SubscriptionData) {
        let consumer = ConsumerData {
            group_name: self.group.clone(),
            consume_type: consume_type::PUSH.into(),
            message_model: message_model::CLUSTERING.into(),
            consume_from_where: "CONSUME_FROM_FIRST_OFFSET".into(),
            unit_mode: false,
            subscription_data_set: vec![subscription],
        };
        let data = HeartbeatData {
            client_id: client_id.into(),
            producer_data_set: vec![ProducerData { group_name: self.group.clone() }],
            consumer_data_set: vec![consumer],
        };
        self.ok(Heartbeat { data, ..Heartbeat::default() }).await;
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.connection.close();
    }
}

/// A request that has no typed command.
pub fn untyped(code: i32, fields: &[(&str, &str)]) -> Frame {
    let mut request = Frame::new(code);
    request.header.fields = fields.iter().copied().collect();
    request
}

pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

pub fn encode(pairs: &[(&str, &str)]) -> String {
    let mut encoded = String::new();
    pairs.iter().for_each(|(name, value)| properties::push(&mut encoded, name, value));
    encoded
}

pub fn records(mut body: Bytes) -> Vec<Record> {
    std::iter::from_fn(|| (!body.is_empty()).then(|| Record::split_from(&mut body).unwrap())).collect()
}

pub fn texts(body: &Bytes) -> Vec<String> {
    records(body.clone()).iter().map(|record| String::from_utf8_lossy(record.body()).into()).collect()
}

/// Sorted, and joined by spaces.
pub fn property_names(record: &Record) -> String {
    let mut names: Vec<_> = properties::iter(record.properties()).map(|(name, _)| name).collect();
    names.sort_unstable();
    names.join(" ")
}

/// Sends each request, and reports all whose response code is not the expected one.
pub async fn assert_codes<C: Command>(line: &Line, cases: impl IntoIterator<Item = (&str, C, i32)>) {
    let mut wrong = Vec::new();
    for (case, command, expected) in cases {
        let header = line.exchange(command.to_request()).await.header;
        if header.code != expected {
            wrong.push(format!("{case}: {} ({:.200}), not {expected}", header.code, header.remark));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
