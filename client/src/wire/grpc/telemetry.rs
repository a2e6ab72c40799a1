//! A service's session with one proxy: the stream on which it announces itself, and its heartbeats.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::grpc::{
    self, Call, ClientType, Heartbeat, Nonce, Publishing, Settings, Status, Subscription, SubscriptionEntry,
    TelemetryCommand, Terminate, Time, UserAgent,
};
use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::command::{ConsumerData, SubscriptionData, consume_type, message_model};
use tokio::time::Instant;

use super::channel::Stream;
use super::convert::to_record;
use super::receive::filter;
use super::{Grpc, Proxy, status, time};
use crate::model::{Error, ErrorKind, GroupPolicy, Result, RetryPolicy};

/// In `UserAgent`.
const RUST: i32 = 5;
/// The steps that are kept of a group's retry policy.
const MAX_RETRY_STEPS: usize = 1024;

#[derive(Clone, PartialEq)]
pub(crate) enum Announcement {
    /// With the topics whose transactions it can be asked about.
    Producer(Vec<String>),
    Consumer(ConsumerData),
}

impl Announcement {
    fn client_type(&self) -> ClientType {
        match self {
            Self::Producer(_) => ClientType::Producer,
            Self::Consumer(data) if data.message_model == message_model::LITE => ClientType::LitePushConsumer,
            Self::Consumer(data) if data.consume_type == consume_type::PUSH => ClientType::PushConsumer,
            Self::Consumer(_) => ClientType::SimpleConsumer,
        }
    }
}

/// What a proxy says on the stream.
pub(crate) enum Notice {
    /// The answer to an announcement.
    Settings(GroupPolicy),
    /// A half message, and the id of its transaction.
    CheckTransaction(Record, String),
    Reconnect,
    /// Another member has taken a lite topic that only one may have.
    LiteTopicTaken(String),
}

pub(crate) struct Telemetry {
    proxy: Arc<Proxy>,
    stream: Stream,
}

impl Grpc {
    pub async fn telemetry(&self, proxy: &Arc<Proxy>) -> Result<Telemetry> {
        let (metadata, _) = self.metadata::<TelemetryCommand>(proxy, None)?;
        let opened = proxy.channel.open(TelemetryCommand::PATH, metadata).await;
        Ok(Telemetry { proxy: proxy.clone(), stream: opened.map_err(|failure| failure.at(proxy).error)? })
    }

    /// The proxy answers with [`Notice::Settings`].
    pub fn announce(&self, telemetry: &mut Telemetry, announcement: &Announcement) {
        let version = concat!("liftmq ", env!("CARGO_PKG_VERSION")).to_owned();
        let mut settings = Settings {
            client_type: Some(announcement.client_type().into()),
            access_point: Some(self.endpoints()),
            request_timeout: time(self.settings.request_timeout),
            user_agent: Some(UserAgent { language: RUST, version, ..UserAgent::default() }),
            ..Settings::default()
        };
        match announcement {
            Announcement::Producer(topics) => {
                let topics = topics.iter().filter_map(|topic| self.resource(topic)).collect();
                settings.publishing = Some(Publishing { topics, ..Publishing::default() });
            }
            Announcement::Consumer(data) => {
                let entry = |data: &SubscriptionData| SubscriptionEntry {
                    topic: self.resource(&data.topic),
                    expression: filter(data),
                };
                settings.subscription = Some(Subscription {
                    group: self.resource(&data.group_name),
                    subscriptions: data.subscription_data_set.iter().map(entry).collect(),
                    ..Subscription::default()
                });
            }
        }
        telemetry.send(&TelemetryCommand { settings: Some(settings), ..TelemetryCommand::default() });
    }

    fn group_of(&self, announcement: &Announcement) -> Option<grpc::Resource> {
        let Announcement::Consumer(data) = announcement else { return None };
        self.resource(&data.group_name)
    }

    /// Fails with [`NoSubscription`](crate::model::Refusal::NoSubscription) if the proxy has forgotten the
    /// announcement.
    pub async fn heartbeat(&self, proxy: &Proxy, announcement: &Announcement) -> Result<()> {
        let request =
            Heartbeat { group: self.group_of(announcement), client_type: announcement.client_type().into() };
        self.unless_silent(proxy, self.call_by(proxy, &request, self.request_deadline())).await.map(drop)
    }

    /// Runs `step`. If that times out while the proxy sends nothing at all, the connection is given up.
    /// Otherwise the connection is only congested, and there is no result.
    pub async fn unless_silent<T>(
        &self,
        proxy: &Proxy,
        step: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let before = proxy.channel.bytes_read();
        match step.await {
            Err(error) if error.kind() != ErrorKind::Timeout => Err(error),
            Err(_) if proxy.channel.bytes_read() > before => Ok(None),
            Err(error) => {
                proxy.channel.close();
                Err(error)
            }
            Ok(answer) => Ok(Some(answer)),
        }
    }

    pub async fn terminate(
        &self,
        proxy: &Proxy,
        announcement: &Announcement,
        deadline: Instant,
    ) -> Result<()> {
        self.call_by(proxy, &Terminate { group: self.group_of(announcement) }, deadline).await.map(drop)
    }
}

impl Telemetry {
    fn send(&mut self, command: &TelemetryCommand) {
        self.stream.send(grpc::frame(command), false);
    }

    /// Ends the stream in a way that the proxy does not take for a lost client.
    pub async fn finish(mut self) {
        self.stream.send(bytes::Bytes::new(), true);
        while let Ok(Some(_)) = self.stream.next::<TelemetryCommand>().await {}
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<Notice> {
        loop {
            let next = self.stream.next::<TelemetryCommand>().await;
            let ended = || Error::new(ErrorKind::Connection, format!("{} has ended the session", self.proxy));
            let command = next.map_err(|failure| failure.at(&self.proxy).error)?.ok_or_else(ended)?;
            if command.status.is_some() {
                status::check(&self.proxy, command.status.as_ref())?;
            }
            if let Some(settings) = &command.settings {
                return Ok(Notice::Settings(group_policy(settings)));
            } else if command.reconnect.is_some() {
                return Ok(Notice::Reconnect);
            } else if let Some(lost) = command.unsubscribe_lite {
                return Ok(Notice::LiteTopicTaken(lost.lite_topic));
            } else if let Some(check) = command.check_transaction {
                let mut message = check.message.unwrap_or_default();
                let system = message.system_properties.take().unwrap_or_default();
                // The broker asks again about one that was damaged.
                if let Ok(record) = to_record(&message, &system, 0) {
                    return Ok(Notice::CheckTransaction(record, check.transaction_id));
                }
            } else if command.print_stack_trace.is_some() || command.verify_message.is_some() {
                self.refuse(command.print_stack_trace, command.verify_message);
            }
        }
    }

    fn refuse(&mut self, stack_trace: Option<Nonce>, verify_result: Option<Nonce>) {
        let status = Some(Status::new(grpc::status::NOT_IMPLEMENTED, "liftmq does this only over remoting"));
        self.send(&TelemetryCommand { status, stack_trace, verify_result, ..TelemetryCommand::default() });
    }
}

fn group_policy(settings: &Settings) -> GroupPolicy {
    let policy = settings.backoff_policy.clone().unwrap_or_default();
    let duration = |time: &Time| Duration::from_millis(time.millis().max(0) as u64);
    let retry_policy = if let Some(steps) = policy.customized.filter(|steps| !steps.next.is_empty()) {
        let steps = Vec::from_iter(steps.next.iter().take(MAX_RETRY_STEPS).map(duration));
        Some(RetryPolicy::custom(move |message, _| {
            steps.get(message.reconsume_times() as usize).or(steps.last()).copied()
        }))
    } else {
        policy.exponential.map(|backoff| {
            let [first, longest] =
                [backoff.initial, backoff.max].map(|time| duration(&time.unwrap_or_default()));
            RetryPolicy::custom(move |message, _| {
                let factor = f64::from(backoff.multiplier).powf(message.reconsume_times().into());
                Some(
                    Duration::try_from_secs_f64(first.as_secs_f64() * factor).unwrap_or(longest).min(longest),
                )
            })
        })
    };
    let subscription = settings.subscription.as_ref();
    GroupPolicy {
        is_fifo: subscription.and_then(|subscription| subscription.fifo) == Some(true),
        max_retries: u32::try_from(policy.max_attempts).ok().and_then(|attempts| attempts.checked_sub(1)),
        retry_policy,
        lite_quota: subscription
            .and_then(|subscription| subscription.lite_subscription_quota?.try_into().ok()),
    }
}
