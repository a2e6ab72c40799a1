//! The service's calls, each tied to its path and its reply.

use super::telemetry::{ClientType, TelemetryCommand};
use super::values::{Endpoints, FilterExpression, Message, MessageQueue, Resource, Status, Time};

pub trait Call: prost::Message + Default {
    const PATH: &str;
    /// `Receive` and `Telemetry` are answered with a stream of these.
    type Reply: prost::Message + Default;

    fn status(reply: &Self::Reply) -> Option<&Status>;
}

macro_rules! calls {
    ($($request:ident => $reply:ident at $method:literal,)*) => {$(
        impl Call for $request {
            const PATH: &str = concat!("/apache.rocketmq.v2.MessagingService/", $method);
            type Reply = $reply;

            fn status(reply: &$reply) -> Option<&Status> {
                reply.status.as_ref()
            }
        }
    )*};
}

calls! {
    QueryRoute => QueryRouteReply at "QueryRoute",
    QueryAssignment => QueryAssignmentReply at "QueryAssignment",
    Heartbeat => StatusReply at "Heartbeat",
    Terminate => StatusReply at "NotifyClientTermination",
    SendMessage => SendReply at "SendMessage",
    EndTransaction => StatusReply at "EndTransaction",
    Recall => RecallReply at "RecallMessage",
    Receive => ReceivePart at "ReceiveMessage",
    Ack => AckReply at "AckMessage",
    ChangeInvisible => ChangeInvisibleReply at "ChangeInvisibleDuration",
    DeadLetter => StatusReply at "ForwardMessageToDeadLetterQueue",
    SyncLite => StatusReply at "SyncLiteSubscription",
    TelemetryCommand => TelemetryCommand at "Telemetry",
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct StatusReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct QueryRoute {
    #[prost(message, optional, tag = "1")]
    pub topic: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub endpoints: Option<Endpoints>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct QueryRouteReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub queues: Vec<MessageQueue>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct QueryAssignment {
    #[prost(message, optional, tag = "1")]
    pub topic: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub group: Option<Resource>,
    #[prost(message, optional, tag = "3")]
    pub endpoints: Option<Endpoints>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct QueryAssignmentReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Assignment {
    #[prost(message, optional, tag = "1")]
    pub queue: Option<MessageQueue>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Heartbeat {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
    #[prost(enumeration = "ClientType", tag = "2")]
    pub client_type: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Terminate {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
}

/// Several messages become one batch on the broker, which gets one entry in the reply.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SendMessage {
    #[prost(message, repeated, tag = "1")]
    pub messages: Vec<Message>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SendReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<SendEntry>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SendEntry {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(string, tag = "2")]
    pub message_id: String,
    #[prost(string, tag = "3")]
    pub transaction_id: String,
    #[prost(int64, tag = "4")]
    pub offset: i64,
    #[prost(string, tag = "5")]
    pub recall_handle: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Resolution {
    Unspecified = 0,
    Commit = 1,
    Rollback = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Decider {
    Unspecified = 0,
    Client = 1,
    Check = 2,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct EndTransaction {
    #[prost(message, optional, tag = "1")]
    pub topic: Option<Resource>,
    #[prost(string, tag = "2")]
    pub message_id: String,
    #[prost(string, tag = "3")]
    pub transaction_id: String,
    #[prost(enumeration = "Resolution", tag = "4")]
    pub resolution: i32,
    #[prost(enumeration = "Decider", tag = "5")]
    pub source: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Recall {
    #[prost(message, optional, tag = "1")]
    pub topic: Option<Resource>,
    #[prost(string, tag = "2")]
    pub handle: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct RecallReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(string, tag = "2")]
    pub message_id: String,
}

/// Of `queue`, a proxy reads only the topic and the broker's name.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Receive {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub queue: Option<MessageQueue>,
    #[prost(message, optional, tag = "3")]
    pub filter: Option<FilterExpression>,
    #[prost(int32, tag = "4")]
    pub batch_size: i32,
    #[prost(message, optional, tag = "5")]
    pub invisible_time: Option<Time>,
    #[prost(bool, tag = "6")]
    pub auto_renew: bool,
    #[prost(message, optional, tag = "7")]
    pub poll_time: Option<Time>,
    #[prost(string, optional, tag = "8")]
    pub attempt_id: Option<String>,
}

/// One of these is set.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ReceivePart {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, optional, tag = "2")]
    pub message: Option<Message>,
    #[prost(message, optional, tag = "3")]
    pub delivered_at: Option<Time>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Ack {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub topic: Option<Resource>,
    #[prost(message, repeated, tag = "3")]
    pub entries: Vec<AckEntry>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct AckEntry {
    #[prost(string, tag = "1")]
    pub message_id: String,
    #[prost(string, tag = "2")]
    pub receipt_handle: String,
    #[prost(string, optional, tag = "3")]
    pub lite_topic: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct AckReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<AckResult>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct AckResult {
    #[prost(string, tag = "1")]
    pub message_id: String,
    #[prost(string, tag = "2")]
    pub receipt_handle: String,
    #[prost(message, optional, tag = "3")]
    pub status: Option<Status>,
}

/// With `suspend`, the message's return is not counted as a retry.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ChangeInvisible {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub topic: Option<Resource>,
    #[prost(string, tag = "3")]
    pub receipt_handle: String,
    #[prost(message, optional, tag = "4")]
    pub invisible_time: Option<Time>,
    #[prost(string, tag = "5")]
    pub message_id: String,
    #[prost(string, optional, tag = "6")]
    pub lite_topic: Option<String>,
    #[prost(bool, optional, tag = "7")]
    pub suspend: Option<bool>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ChangeInvisibleReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(string, tag = "2")]
    pub receipt_handle: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct DeadLetter {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub topic: Option<Resource>,
    #[prost(string, tag = "3")]
    pub receipt_handle: String,
    #[prost(string, tag = "4")]
    pub message_id: String,
    #[prost(int32, tag = "5")]
    pub delivery_attempt: i32,
    #[prost(int32, tag = "6")]
    pub max_attempts: i32,
    #[prost(string, optional, tag = "7")]
    pub lite_topic: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum LiteAction {
    PartialAdd = 0,
    PartialRemove = 1,
    CompleteAdd = 2,
    CompleteRemove = 3,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SyncLite {
    #[prost(enumeration = "LiteAction", tag = "1")]
    pub action: i32,
    #[prost(message, optional, tag = "2")]
    pub topic: Option<Resource>,
    #[prost(message, optional, tag = "3")]
    pub group: Option<Resource>,
    #[prost(string, repeated, tag = "4")]
    pub lite_topics: Vec<String>,
    #[prost(int64, optional, tag = "5")]
    pub version: Option<i64>,
    /// A message that moves the group's offset in each lite topic that is added, left undecoded.
    #[prost(bytes = "vec", optional, tag = "6")]
    pub offset_option: Option<Vec<u8>>,
}
