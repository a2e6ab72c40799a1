//! From an event to its POSTs.
//!
//! The nodes share the events as one consumer group, and make each first attempt straight away. What
//! fails, or finds its webhook busy, waits on a topic of its own, so no new event queues behind it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::StatusCode;
use liftmq::{BoxError, Pulled, Reject};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::http::Answer;
use super::table::Hook;
use super::{Store, signature};
use crate::model::record::{self, Version};
use crate::model::{Envelope, ErrorKind, NodeEvent, Result, clock, pattern};
use crate::transport::delay;

/// A minute, among the broker's default levels.
const LAST_LEVEL_WHEN_BUSY: u8 = 5;
/// For how long a delivery is put off because its webhook is busy.
const MAX_BUSY_MILLIS: u64 = 24 * 3600 * 1000;
/// An event from before a webhook was created is not for it, but two nodes' clocks decide that.
pub(super) const CLOCK_MARGIN_MILLIS: u64 = 5000;

/// One event for one webhook, as it waits for a retry and as a dead letter.
#[derive(Serialize, Deserialize)]
struct Delivery {
    v: Version,
    webhook: String,
    attempts: u32,
    /// How often, and since when, it has found its webhook busy since the last attempt.
    put_off: u32,
    busy_since: Option<u64>,
    /// The time that the endpoint has asked it to wait for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    not_before: Option<u64>,
    last_error: Option<String>,
    event: Arc<Envelope>,
}

#[derive(Serialize)]
struct Payload<'a> {
    v: Version,
    id: &'a str,
    webhook: &'a str,
    path: &'a str,
    variables: BTreeMap<String, String>,
    app: &'a str,
    node: &'a str,
    fired_at: u64,
    trace: &'a str,
    data: &'a RawValue,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    /// For the standard webhooks, or for the others.
    Events {
        is_standard: bool,
    },
    Retries,
}

#[derive(Clone)]
pub(super) struct WebhookSender {
    pub store: Arc<Store>,
}

impl WebhookSender {
    pub fn new(store: &Arc<Store>) -> Self {
        Self { store: store.clone() }
    }

    pub async fn settle(self, source: Source, message: Pulled) {
        let handled = async {
            // A webhook may have been created or changed on another node a moment ago.
            self.store.catch_up().await?;
            match source {
                Source::Events { is_standard } => {
                    self.fan_out(Envelope::parse(message.body())?, is_standard).await
                }
                Source::Retries => self.retry(record::decode("a delivery", message.body())?).await,
            }
        };
        let Err(error) = handled.await else { return message.ack() };
        let error = error.context(format_args!("cannot deliver message {} to webhooks", message.id()));
        match error.kind() {
            // If a broker has refused to store a retry, the event itself is sound.
            ErrorKind::Decode | ErrorKind::InvalidInput if error.client_kind().is_none() => {
                message.reject(Reject::dead_letter().because(error))
            }
            ErrorKind::Stopped => {
                self.store.transport.reporter.error(error);
                message.ack()
            }
            _ => message.reject(Reject::retry().because(error)),
        }
    }

    async fn fan_out(&self, mut event: Envelope, is_standard: bool) -> Result<()> {
        let mut hooks = self.store.hooks_for(&pattern::segments(event.target())?);
        hooks.retain(|hook| {
            let is_in_time = hook.definition.created_at <= event.sent_at.saturating_add(CLOCK_MARGIN_MILLIS);
            hook.definition.is_standard == is_standard && hook.definition.disabled.is_none() && is_in_time
        });
        if hooks.is_empty() {
            return Ok(());
        }
        self.store.transport.admit(&mut event)?;
        let event = Arc::new(event);
        let first = |hook: &Hook| Delivery {
            v: Version,
            webhook: hook.definition.id.clone(),
            attempts: 0,
            put_off: 0,
            busy_since: None,
            not_before: None,
            last_error: None,
            event: event.clone(),
        };
        join_all(hooks.iter().map(|hook| self.deliver(hook, first(hook)))).await.into_iter().collect()
    }

    async fn retry(&self, delivery: Delivery) -> Result<()> {
        let Some(hook) = self.store.hook(&delivery.webhook) else {
            return match self.store.was_deleted(&delivery.webhook) {
                true => Ok(()),
                false => self.dead_letter(delivery, "its definition is lost".into()).await,
            };
        };
        match &hook.definition.disabled {
            Some(reason) => self.dead_letter(delivery, format!("its webhook is disabled: {reason}")).await,
            // The broker's delay levels are shorter than the stock ones.
            None if delivery.not_before > Some(clock::now()) => self.store_retry(&hook, delivery, 1).await,
            None => self.deliver(&hook, delivery).await,
        }
    }

    /// Succeeds once the endpoint has the event, or a broker has the delivery.
    async fn deliver(&self, hook: &Hook, mut delivery: Delivery) -> Result<()> {
        let (gate, settings) = (&hook.target.gate, &self.store.settings);
        let Some(slot) = gate.enter().await else { return self.put_off(hook, delivery).await };
        delivery.attempts = delivery.attempts.saturating_add(1);
        (delivery.put_off, delivery.busy_since, delivery.not_before) = (0, None, None);
        let answer = self.post(hook, &delivery).await;
        gate.note(answer.as_ref().is_ok_and(|answer| answer.status.is_success()));
        let (status, failure) = match answer {
            Ok(Answer { status, .. }) if status.is_success() => return Ok(()),
            Ok(Answer { status, .. }) if status.is_redirection() => {
                (Some(status), format!("it answered {status}, and redirects are not followed"))
            }
            Ok(Answer { status, retry_after }) => {
                let is_overloaded =
                    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
                if let Some(wait) = retry_after.filter(|_| is_overloaded) {
                    gate.pause_until(clock::now() + clock::millis(wait.min(settings.max_retry_after)));
                }
                (Some(status), format!("it answered {status}"))
            }
            Err(error) => (None, error.to_string()),
        };
        drop(slot);
        let is_gone = status == Some(StatusCode::GONE);
        if is_gone {
            self.store.disable(hook, &failure).await?;
        }
        if is_gone || delivery.attempts >= settings.max_attempts {
            return self.dead_letter(delivery, failure).await;
        }
        let level = delivery.attempts.min(delay::LAST_LEVEL.into()) as u8;
        self.store_retry(hook, Delivery { last_error: Some(failure), ..delivery }, level).await
    }

    /// Has a delivery that found its webhook busy or paused wait on the brokers, which costs no attempt.
    async fn put_off(&self, hook: &Hook, mut delivery: Delivery) -> Result<()> {
        delivery.put_off = delivery.put_off.saturating_add(1);
        let failure = delivery.last_error.get_or_insert_with(|| "its endpoint was busy".into()).clone();
        let now = clock::now();
        if now.saturating_sub(*delivery.busy_since.get_or_insert(now)) >= MAX_BUSY_MILLIS {
            return self.dead_letter(delivery, failure).await;
        }
        let level = delivery.put_off.min(LAST_LEVEL_WHEN_BUSY.into()) as u8;
        self.store_retry(hook, delivery, level).await
    }

    /// Waits for this delay level, or for longer if the endpoint has asked for that.
    async fn store_retry(&self, hook: &Hook, mut delivery: Delivery, level: u8) -> Result<()> {
        delivery.not_before = delivery.not_before.max(hook.target.gate.paused_until());
        let level = level.max(delay::level_for(delivery.not_before.map_or(Duration::ZERO, clock::until)));
        let topics = &self.store.topics;
        let topic = if hook.definition.is_standard { &topics.standard_retries } else { &topics.retries };
        self.store
            .transport
            .store(liftmq::Message::new(topic, record::encode(&delivery)).delay_level(level), 1)
            .await
    }

    async fn dead_letter(&self, delivery: Delivery, reason: String) -> Result<()> {
        // Without its times, a letter that is replayed goes at once, and gets its day of waiting again.
        let letter =
            Delivery { last_error: Some(reason.clone()), busy_since: None, not_before: None, ..delivery };
        let message = liftmq::Message::new(&self.store.topics.dead_letters, record::encode(&letter));
        self.store.transport.store(message.key(&letter.webhook), 1).await?;
        let (webhook, event) = (letter.webhook, letter.event.id().to_owned());
        self.store.transport.reporter.report(NodeEvent::WebhookDeadLettered { webhook, event, reason });
        Ok(())
    }

    async fn post(&self, hook: &Hook, delivery: &Delivery) -> Result<Answer, BoxError> {
        let (Delivery { webhook, event, .. }, target) = (delivery, &hook.target);
        let body = serde_json::to_string(&Payload {
            v: Version,
            id: event.id(),
            webhook,
            path: event.target(),
            variables: target
                .pattern
                .capture(&pattern::segments(event.target())?)
                .into_iter()
                .flatten()
                .collect(),
            app: event.origin().app(),
            node: event.origin().node(),
            fired_at: event.sent_at,
            trace: event.trace().id(),
            data: &event.body,
        })?;
        let (id, timestamp) = (format!("{}-{webhook}", event.id()), (clock::now() / 1000).to_string());
        let keys = hook.definition.keys();
        let signature = (!keys.is_empty()).then(|| signature::sign(&keys, &id, &timestamp, body.as_bytes()));
        let mut headers = vec![
            ("webhook-id", id),
            ("webhook-timestamp", timestamp),
            ("webhook-attempt", delivery.attempts.to_string()),
        ];
        headers.extend(signature.map(|signature| ("webhook-signature", signature)));
        let connections = target.connections.get_or_init(|| self.store.http.connections_to(&target.endpoint));
        self.store.http.post((connections, &target.endpoint), &headers, body).await
    }
}
