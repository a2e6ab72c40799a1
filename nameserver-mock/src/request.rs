//! Requests as tests see them, and the log of the latest.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, Header};

/// Stands for a code, as remoting has nothing like it.
pub(crate) const TELEMETRY: i32 = -1;
const MAX_LOGGED: usize = 10_000;
const MAX_LOGGED_BYTES: usize = 32 << 20;

/// What a request is for. Several request codes can share a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RequestKind {
    /// A topic's route, from a name server.
    Route,
    /// A message, a batch, or the reply to a request message.
    Send,
    /// A transaction's commit or rollback.
    EndTransaction,
    /// Reading a queue from an offset.
    Pull,
    /// Handing a message back for a retry, or as a dead letter.
    SendBack,
    /// Asking for a group's committed offset.
    QueryOffset,
    /// Committing a group's offset. A pull can carry a commit too.
    CommitOffset,
    /// Asking for a queue's first or last offset, or the one at a time.
    FindOffset,
    /// Joining groups, and staying in them.
    Heartbeat,
    /// Leaving a group.
    Unregister,
    /// Asking who is in a group.
    Members,
    /// Taking or renewing queue locks.
    Lock,
    /// Releasing queue locks.
    Unlock,
    /// Receiving messages with POP.
    Pop,
    /// Acknowledging popped messages.
    Ack,
    /// Extending or postponing a popped message.
    ChangeInvisibleTime,
    /// From a broker: a group's members have changed.
    RebalanceNotice,
    /// From a broker: asking a producer about an open transaction.
    TransactionCheck,
    /// Any other, mostly operators' requests. A later release may give some a kind of their own, so
    /// pick one out by its [`code`](Request::code).
    Other,
    /// Subscribing to lite topics, or leaving them.
    LiteSubscription,
    /// A gRPC client announcing its settings to a proxy.
    Telemetry,
}

/// A request to a server, or a broker's notice or transaction check to a client.
///
/// ```
/// use liftmq_nameserver_mock::{Fault, MockCluster};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cluster = MockCluster::start().await?;
/// cluster.intercept(|request| (request.is_batch() && request.body_size() > 1000).then(Fault::busy));
///
/// // After the code under test has run:
/// let batches = cluster.requests().iter().filter(|request| request.is_batch()).count();
/// # assert_eq!(batches, 0);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Request {
    server: Arc<str>,
    client: SocketAddr,
    header: Header,
    body: Bytes,
    body_size: usize,
}

impl Request {
    pub(crate) fn new(server: Arc<str>, client: SocketAddr, frame: &Frame) -> Self {
        let Frame { header, body } = frame.clone();
        Self { server, client, header, body_size: body.len(), body }
    }

    /// For a gRPC call, whose message is not kept.
    #[cfg(feature = "grpc")]
    pub(crate) fn with_body_size(self, body_size: usize) -> Self {
        Self { body_size, ..self }
    }

    /// The server's [name](crate::MockServer::name).
    pub fn server(&self) -> &str {
        &self.server
    }

    /// The client's end of the connection.
    pub fn client(&self) -> SocketAddr {
        self.client
    }

    /// What it is for.
    pub fn kind(&self) -> RequestKind {
        match self.code() {
            GetRoute::CODE => RequestKind::Route,
            SendMessage::CODE
            | SendMessage::CODE_V1
            | SendMessage::CODE_BATCH
            | SendMessage::CODE_REPLY
            | SendMessage::CODE_REPLY_V1 => RequestKind::Send,
            EndTransaction::CODE => RequestKind::EndTransaction,
            Pull::CODE | Pull::CODE_LITE => RequestKind::Pull,
            SendBack::CODE => RequestKind::SendBack,
            QueryOffset::CODE => RequestKind::QueryOffset,
            CommitOffset::CODE => RequestKind::CommitOffset,
            SearchOffset::CODE | GetMinOffset::CODE | GetMaxOffset::CODE => RequestKind::FindOffset,
            Heartbeat::CODE => RequestKind::Heartbeat,
            Unregister::CODE => RequestKind::Unregister,
            GetMembers::CODE => RequestKind::Members,
            LockQueues::CODE => RequestKind::Lock,
            UnlockQueues::CODE => RequestKind::Unlock,
            Pop::CODE | PopLite::CODE => RequestKind::Pop,
            SyncLiteTopics::CODE => RequestKind::LiteSubscription,
            TELEMETRY => RequestKind::Telemetry,
            Ack::CODE | BatchAck::CODE => RequestKind::Ack,
            ChangeInvisibleTime::CODE => RequestKind::ChangeInvisibleTime,
            MembersChanged::CODE => RequestKind::RebalanceNotice,
            CheckTransaction::CODE => RequestKind::TransactionCheck,
            _ => RequestKind::Other,
        }
    }

    /// RocketMQ's request code. A call to a proxy has that of the remoting request that does its job.
    pub fn code(&self) -> i32 {
        self.header.code
    }

    /// Whether its sender wants no reply.
    pub fn is_oneway(&self) -> bool {
        self.header.is_oneway()
    }

    /// Whether it is a send of several messages.
    pub fn is_batch(&self) -> bool {
        self.field("m").or_else(|| self.field("batch")) == Some("true")
    }

    /// The topic in its header. Heartbeats, locks and batched acknowledgements have none there.
    pub fn topic(&self) -> Option<&str> {
        ["b", "topic", "originTopic"].into_iter().find_map(|name| self.field(name))
    }

    /// A header field, by its name on the wire.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.header.fields.get(name)
    }

    /// The body. It is empty in the log.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The size of the body as it was sent.
    pub fn body_size(&self) -> usize {
        self.body_size
    }
}

#[derive(Default)]
pub(crate) struct RequestLog {
    requests: VecDeque<Request>,
    bytes: usize,
}

impl RequestLog {
    pub fn push(&mut self, request: Request) {
        self.bytes += request.header.size_bound();
        self.requests.push_back(Request { body: Bytes::new(), ..request });
        while (self.requests.len() > MAX_LOGGED || self.bytes > MAX_LOGGED_BYTES)
            && let Some(oldest) = self.requests.pop_front()
        {
            self.bytes -= oldest.header.size_bound();
        }
    }

    pub fn snapshot(&self) -> Vec<Request> {
        self.requests.iter().cloned().collect()
    }
}
