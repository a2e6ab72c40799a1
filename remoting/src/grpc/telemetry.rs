//! The `Telemetry` stream, on which a client announces itself and a proxy makes its requests.
//!
//! A `oneof` is declared as optional fields, which are the same on the wire.

use super::values::{Endpoints, FilterExpression, Message, Resource, Status, Time};

#[derive(Clone, PartialEq, prost::Message)]
pub struct TelemetryCommand {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(message, optional, tag = "2")]
    pub settings: Option<Settings>,
    #[prost(message, optional, tag = "3")]
    pub stack_trace: Option<Nonce>,
    #[prost(message, optional, tag = "4")]
    pub verify_result: Option<Nonce>,
    #[prost(message, optional, tag = "5")]
    pub check_transaction: Option<CheckTransaction>,
    #[prost(message, optional, tag = "6")]
    pub print_stack_trace: Option<Nonce>,
    #[prost(message, optional, tag = "7")]
    pub verify_message: Option<Nonce>,
    #[prost(message, optional, tag = "8")]
    pub reconnect: Option<Nonce>,
    #[prost(message, optional, tag = "9")]
    pub unsubscribe_lite: Option<UnsubscribeLite>,
}

/// A request or an answer of which only the field that pairs them is read.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Nonce {
    #[prost(string, tag = "1")]
    pub nonce: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CheckTransaction {
    #[prost(message, optional, tag = "1")]
    pub message: Option<Message>,
    #[prost(string, tag = "2")]
    pub transaction_id: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct UnsubscribeLite {
    #[prost(string, tag = "1")]
    pub lite_topic: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum ClientType {
    Unspecified = 0,
    Producer = 1,
    PushConsumer = 2,
    SimpleConsumer = 3,
    PullConsumer = 4,
    LitePushConsumer = 5,
    LiteSimpleConsumer = 6,
}

/// A client sends its own, and the proxy returns them with its limits and the group's settings filled in.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Settings {
    #[prost(enumeration = "ClientType", optional, tag = "1")]
    pub client_type: Option<i32>,
    #[prost(message, optional, tag = "2")]
    pub access_point: Option<Endpoints>,
    #[prost(message, optional, tag = "3")]
    pub backoff_policy: Option<RetryPolicy>,
    #[prost(message, optional, tag = "4")]
    pub request_timeout: Option<Time>,
    #[prost(message, optional, tag = "5")]
    pub publishing: Option<Publishing>,
    #[prost(message, optional, tag = "6")]
    pub subscription: Option<Subscription>,
    #[prost(message, optional, tag = "7")]
    pub user_agent: Option<UserAgent>,
    #[prost(message, optional, tag = "8")]
    pub metric: Option<Metric>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct RetryPolicy {
    #[prost(int32, tag = "1")]
    pub max_attempts: i32,
    #[prost(message, optional, tag = "2")]
    pub exponential: Option<ExponentialBackoff>,
    #[prost(message, optional, tag = "3")]
    pub customized: Option<CustomizedBackoff>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ExponentialBackoff {
    #[prost(message, optional, tag = "1")]
    pub initial: Option<Time>,
    #[prost(message, optional, tag = "2")]
    pub max: Option<Time>,
    #[prost(float, tag = "3")]
    pub multiplier: f32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CustomizedBackoff {
    #[prost(message, repeated, tag = "1")]
    pub next: Vec<Time>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Publishing {
    #[prost(message, repeated, tag = "1")]
    pub topics: Vec<Resource>,
    #[prost(int32, tag = "2")]
    pub max_body_size: i32,
    #[prost(bool, tag = "3")]
    pub validate_message_type: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Subscription {
    #[prost(message, optional, tag = "1")]
    pub group: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    pub subscriptions: Vec<SubscriptionEntry>,
    #[prost(bool, optional, tag = "3")]
    pub fifo: Option<bool>,
    #[prost(int32, optional, tag = "4")]
    pub receive_batch_size: Option<i32>,
    #[prost(message, optional, tag = "5")]
    pub long_polling_timeout: Option<Time>,
    #[prost(int32, optional, tag = "6")]
    pub lite_subscription_quota: Option<i32>,
    #[prost(int32, optional, tag = "7")]
    pub max_lite_topic_size: Option<i32>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SubscriptionEntry {
    #[prost(message, optional, tag = "1")]
    pub topic: Option<Resource>,
    #[prost(message, optional, tag = "2")]
    pub expression: Option<FilterExpression>,
}

/// `language` is 5 for Rust.
#[derive(Clone, PartialEq, prost::Message)]
pub struct UserAgent {
    #[prost(int32, tag = "1")]
    pub language: i32,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(string, tag = "3")]
    pub platform: String,
    #[prost(string, tag = "4")]
    pub hostname: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Metric {
    #[prost(bool, tag = "1")]
    pub on: bool,
}
