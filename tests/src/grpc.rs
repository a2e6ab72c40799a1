//! A bare gRPC client, which sends a proxy exactly what a test says, and the messages that tests need most.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::signing;
use liftmq_remoting::transport::{Dial, TcpDial};

use crate::within;

const DATE_TIME: &str = "20260101T000000Z";

pub fn resource(name: &str) -> Option<Resource> {
    Some(Resource { name: name.into(), ..Resource::default() })
}

pub fn duration(time: Duration) -> Option<Time> {
    Some(Time::from_millis(time.as_millis() as i64))
}

/// A message with an id of its own.
pub fn message(topic: &str, body: &str, amend: impl FnOnce(&mut SystemProperties)) -> Message {
    let born_at = Some(Time::from_millis(crate::cluster::now_millis()));
    let mut system = SystemProperties { message_id: unique("ID"), born_at, ..SystemProperties::default() };
    amend(&mut system);
    let body = Bytes::copy_from_slice(body.as_bytes());
    Message { topic: resource(topic), system_properties: Some(system), body, ..Message::default() }
}

pub fn system(message: &Message) -> &SystemProperties {
    message.system_properties.as_ref().expect("a message has system properties")
}

pub fn text(message: &Message) -> &str {
    str::from_utf8(&message.body).expect("the body is text")
}

pub fn producer_settings(topic: &str) -> Settings {
    let publishing = Some(Publishing { topics: resource(topic).into_iter().collect(), ..Default::default() });
    Settings { client_type: Some(ClientType::Producer as i32), publishing, ..Settings::default() }
}

pub fn consumer_settings(kind: ClientType, group: &str, topic: &str) -> Settings {
    let subscriptions = vec![SubscriptionEntry { topic: resource(topic), expression: None }];
    let subscription = Some(Subscription { group: resource(group), subscriptions, ..Default::default() });
    Settings { client_type: Some(kind as i32), subscription, ..Settings::default() }
}

/// A short poll of one broker for up to 32 messages.
pub fn poll(group: &str, topic: &str, broker: &str, invisible_time: Duration) -> Receive {
    let broker = Some(Broker { name: broker.into(), ..Broker::default() });
    Receive {
        group: resource(group),
        queue: Some(MessageQueue { topic: resource(topic), broker, ..MessageQueue::default() }),
        batch_size: 32,
        invisible_time: duration(invisible_time),
        poll_time: duration(Duration::ZERO),
        ..Receive::default()
    }
}

/// Acknowledges messages of one topic.
pub fn ack<'a>(group: &str, topic: &str, messages: impl IntoIterator<Item = &'a Message>) -> Ack {
    let entry = |message| {
        let SystemProperties { message_id, receipt_handle, lite_topic, .. } = system(message).clone();
        AckEntry { message_id, receipt_handle: receipt_handle.unwrap_or_default(), lite_topic }
    };
    Ack { group: resource(group), topic: resource(topic), entries: messages.into_iter().map(entry).collect() }
}

fn unique(kind: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{kind}{}X{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// One connection and one client id. Clones share both.
#[derive(Clone)]
pub struct BareClient {
    http: SendRequest<Bytes>,
    metadata: HeaderMap,
}

/// How a stream ended: gRPC's own status, or `None` if it was reset or its connection closed.
pub type Ending = Option<u32>;

impl BareClient {
    /// Takes an address such as `grpc://127.0.0.1:8081`.
    pub async fn connect(address: &str) -> Self {
        Self::connect_by(&TcpDial, address).await
    }

    pub async fn connect_by(dial: &dyn Dial, address: &str) -> Self {
        let socket = dial.dial(address.trim_start_matches("grpc://")).await.expect("the proxy listens");
        let (http, connection) = h2::client::handshake(socket).await.expect("the proxy speaks HTTP/2");
        tokio::spawn(connection);
        Self { http, metadata: HeaderMap::new() }
            .with("content-type", "application/grpc")
            .with("te", "trailers")
            .with("grpc-timeout", "40S")
            .with(header::LANGUAGE, "RUST")
            .with(header::CLIENT_VERSION, "5.2.2")
            .with(header::DATE_TIME, DATE_TIME)
            .another()
    }

    /// The same connection under a new client id.
    pub fn another(&self) -> Self {
        self.with(header::CLIENT_ID, &unique("bare@"))
    }

    /// The same client with other metadata. An empty value removes it.
    pub fn with(&self, name: &'static str, value: &str) -> Self {
        let mut other = self.clone();
        match value {
            "" => other.metadata.remove(name),
            _ => other.metadata.insert(name, value.parse().expect("it is a header's value")),
        };
        other
    }

    pub fn signed(&self, access_key: &str, secret: &str) -> Self {
        self.with(header::AUTHORIZATION, &signing::authorization(access_key, secret, DATE_TIME))
    }

    /// Starts a call with these bytes, which need not be a message.
    pub async fn open(&self, path: &str, bytes: Bytes, is_all: bool) -> Stream {
        let mut request = http::Request::post(format!("http://proxy{path}")).body(()).unwrap();
        *request.headers_mut() = self.metadata.clone();
        let mut http = self.http.clone().ready().await.expect("the connection is open");
        let (response, mut out) = http.send_request(request, false).expect("the connection is open");
        out.send_data(bytes, is_all).expect("the stream is open");
        Stream { out, response, body: None, deframer: Deframer::default(), ending: None }
    }

    pub async fn try_call<C: Call>(&self, call: &C) -> Result<Vec<C::Reply>, Ending> {
        let (mut stream, mut parts) = (self.open(C::PATH, frame(call), true).await, Vec::new());
        loop {
            match stream.next().await {
                Ok(part) => parts.push(part),
                Err(Some(0)) => return Ok(parts),
                Err(ending) => return Err(ending),
            }
        }
    }

    /// The reply, or the first part of one, whatever its status.
    pub async fn call<C: Call>(&self, call: &C) -> C::Reply {
        self.try_call(call).await.expect("the call is answered").remove(0)
    }

    pub async fn status<C: Call>(&self, call: &C) -> i32 {
        C::status(&self.call(call).await).expect("a reply has a status").code
    }

    /// The reply to a call that must succeed. Busy replies are retried.
    pub async fn ok<C: Call>(&self, call: &C) -> C::Reply {
        let taken = async || {
            let reply = self.call(call).await;
            let status = C::status(&reply).expect("a reply has a status");
            assert!(
                [status::OK, status::TOO_MANY_REQUESTS].contains(&status.code),
                "{}: {status:?}",
                C::PATH
            );
            (status.code == status::OK).then_some(reply)
        };
        crate::eventually_some("the broker has time", taken).await
    }

    pub async fn send(&self, messages: impl IntoIterator<Item = Message>) -> SendEntry {
        self.ok(&SendMessage { messages: messages.into_iter().collect() }).await.entries.remove(0)
    }

    /// The messages of one poll, which must succeed or find nothing.
    pub async fn receive(&self, poll: &Receive) -> Vec<Message> {
        let parts = self.try_call(poll).await.expect("the poll is answered");
        let status = parts[0].status.as_ref().expect("the status comes first");
        assert!([status::OK, status::MESSAGE_NOT_FOUND].contains(&status.code), "{status:?}");
        assert!(parts.last().unwrap().delivered_at.is_some());
        parts.into_iter().filter_map(|part| part.message).collect()
    }

    /// Polls until at least `count` messages have come.
    pub async fn receive_all(&self, poll: &Receive, count: usize) -> Vec<Message> {
        let mut messages = Vec::new();
        let gather = async {
            while messages.len() < count {
                messages.extend(self.receive(poll).await);
            }
        };
        within("the messages come", gather).await;
        messages
    }

    /// Opens the telemetry stream, and returns it with the proxy's answer.
    pub async fn try_announce(&self, settings: Settings) -> Result<(Stream, TelemetryCommand), Ending> {
        let command = TelemetryCommand { settings: Some(settings), ..Default::default() };
        let mut stream =
            self.with("grpc-timeout", "").open(TelemetryCommand::PATH, frame(&command), false).await;
        let answer = stream.next().await?;
        Ok((stream, answer))
    }

    pub async fn announce(&self, settings: Settings) -> (Stream, Settings) {
        let (stream, answer) = self.try_announce(settings).await.expect("the proxy takes the settings");
        (stream, answer.settings.expect("the proxy returns the settings"))
    }
}

/// An open call. Dropping it resets it.
pub struct Stream {
    out: SendStream<Bytes>,
    response: ResponseFuture,
    body: Option<RecvStream>,
    deframer: Deframer,
    ending: Ending,
}

fn ending(headers: &HeaderMap) -> Ending {
    headers.get("grpc-status")?.to_str().ok()?.parse().ok()
}

impl Stream {
    pub async fn next<M: prost::Message + Default>(&mut self) -> Result<M, Ending> {
        if self.body.is_none() {
            let response = (&mut self.response).await.map_err(|_| None)?;
            (self.ending, self.body) = (ending(response.headers()), Some(response.into_body()));
        }
        let body = self.body.as_mut().expect("it was just set");
        loop {
            if let Some(message) = self.deframer.pop().expect("the proxy writes messages") {
                return Ok(message);
            }
            let Some(chunk) = body.data().await.transpose().map_err(|_| None)? else {
                return Err(body.trailers().await.ok().flatten().as_ref().and_then(ending).or(self.ending));
            };
            drop(body.flow_control().release_capacity(chunk.len()));
            self.deframer.push(&chunk);
        }
    }

    /// The proxy's next command on a telemetry stream.
    pub async fn command(&mut self) -> TelemetryCommand {
        within("the proxy sends a command", self.next()).await.expect("the stream stays open")
    }

    /// Ends our side in good order.
    pub fn finish(&mut self) {
        self.out.send_data(Bytes::new(), true).expect("the stream is open");
    }
}
