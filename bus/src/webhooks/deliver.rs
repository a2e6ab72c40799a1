//! From an event to its POSTs.
//!
//! The nodes share the events as one consumer group, and make each first attempt straight away. What
//! fails, or finds its webhook busy, waits on a topic of its own, so no new event queues behind it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use liftmq::{PullConsumer, Pulled, StartFrom};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

use super::table::Hook;
use super::{Store, seal};
use crate::error::{Error, ErrorKind, Result};
use crate::events::pattern;
use crate::node::Node;
use crate::record::{self, Version};
use crate::{BoxError, Envelope, Stage, clock, names};

const MAX_UNDER_WAY: usize = 16_384;
const MAX_BUFFERED_BYTES: usize = 128 * 1024 * 1024;
const LAST_DELAY_LEVEL: u32 = 18;
/// A minute, among the broker's default levels.
const LAST_LEVEL_WHEN_BUSY: u32 = 5;
/// For how long a delivery is put off because its webhook is busy.
const MAX_BUSY_MILLIS: u64 = 24 * 3600 * 1000;
/// An event from before a webhook was created is not for it, but two nodes' clocks decide that.
const CLOCK_MARGIN_MILLIS: u64 = 5000;

/// One event for one webhook, as it waits for a retry and as a dead letter.
#[derive(Serialize, Deserialize)]
struct Delivery {
    v: Version,
    webhook: String,
    attempts: u32,
    /// How often, and since when, it has found its webhook busy since the last attempt.
    put_off: u32,
    busy_since: Option<u64>,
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
enum Source {
    Events,
    Retries,
}

#[derive(Clone)]
struct Courier {
    node: Arc<Node>,
    store: Arc<Store>,
}

pub(super) async fn start(node: &Arc<Node>, store: &Arc<Store>) -> Result<()> {
    let courier = Courier { node: node.clone(), store: store.clone() };
    let (group, retries) = (names::join([&*node.settings.bus, "webhook-events"]), &store.topics.retries);
    let events = courier.start(Source::Events, &group, &node.names.events, StartFrom::Last);
    tokio::try_join!(events, courier.start(Source::Retries, retries, retries, StartFrom::First)).map(drop)
}

impl Courier {
    async fn start(&self, source: Source, group: &str, topic: &str, from: StartFrom) -> Result<()> {
        let node = &self.node;
        node.topics.offer_group(group).await;
        let mut consumer = PullConsumer::builder(group)
            .client(&node.client)
            .subscribe(topic, "*")
            .start_from(from)
            .max_buffered_bytes(MAX_BUFFERED_BYTES)
            .grace(Duration::from_secs(2).min(node.settings.shutdown_timeout / 2))
            .build()
            .map_err(Error::client)?;
        consumer.start().await.map_err(Error::client)?;
        let (courier, room) = (self.clone(), Arc::new(Semaphore::new(MAX_UNDER_WAY)));
        node.spawn_work(async move {
            let take = async {
                while let (Ok(place), Some(message)) =
                    (room.clone().acquire_owned().await, consumer.receive().await)
                {
                    let settled = courier.clone().settle(source, message);
                    courier.node.spawn(async move {
                        settled.await;
                        drop(place);
                    });
                }
            };
            courier.node.closing.run_until_cancelled(take).await;
            // What is not committed comes again.
            let _ = consumer.shutdown().await;
        });
        Ok(())
    }

    async fn settle(self, source: Source, message: Pulled) {
        let handled = async {
            // A webhook may have been created or deleted on another node a moment ago.
            self.store.catch_up(&self.node).await?;
            match source {
                Source::Events => self.fan_out(Envelope::parse(message.body())?).await,
                Source::Retries => self.retry(record::decode("a delivery", message.body())?).await,
            }
        };
        match handled.await {
            Ok(()) => message.ack(),
            Err(error) => {
                tracing::warn!(target: "liftmq_bus", id = message.id(), "cannot deliver to webhooks: {error}");
                match error.kind() {
                    ErrorKind::Decode | ErrorKind::InvalidInput => {
                        message.reject(liftmq::Reject::dead_letter())
                    }
                    ErrorKind::Stopped => message.ack(),
                    _ => message.reject(liftmq::Reject::retry()),
                }
            }
        }
    }

    async fn fan_out(&self, mut event: Envelope) -> Result<()> {
        let mut hooks = self.store.hooks_for(&pattern::segments(event.target())?);
        hooks.retain(|hook| hook.definition.created_at <= event.sent_at.saturating_add(CLOCK_MARGIN_MILLIS));
        if hooks.is_empty() {
            return Ok(());
        }
        self.node.settings.interceptors.run(Stage::Delivery, &mut event)?;
        let event = Arc::new(event);
        let first = |hook: &Hook| Delivery {
            v: Version,
            webhook: hook.definition.id.clone(),
            attempts: 0,
            put_off: 0,
            busy_since: None,
            last_error: None,
            event: event.clone(),
        };
        join_all(hooks.iter().map(|hook| self.deliver(hook, first(hook)))).await.into_iter().collect()
    }

    async fn retry(&self, delivery: Delivery) -> Result<()> {
        match self.store.hook(&delivery.webhook) {
            Some(hook) => self.deliver(&hook, delivery).await,
            None if self.store.was_deleted(&delivery.webhook) => Ok(()),
            None => {
                self.store_delivery(
                    Delivery { last_error: Some("its definition is lost".into()), ..delivery },
                    None,
                )
                .await
            }
        }
    }

    /// Succeeds once the endpoint has the event, or a broker has the delivery.
    async fn deliver(&self, hook: &Hook, mut delivery: Delivery) -> Result<()> {
        let level = if let Some(_slot) = hook.gate.enter().await {
            delivery.attempts = delivery.attempts.saturating_add(1);
            (delivery.put_off, delivery.busy_since) = (0, None);
            let result = self.post(hook, &delivery).await;
            hook.gate.note(result.is_ok());
            let Err(error) = result else { return Ok(()) };
            delivery.last_error = Some(error.to_string());
            (delivery.attempts < self.store.settings.max_attempts)
                .then_some(delivery.attempts.min(LAST_DELAY_LEVEL))
        } else {
            delivery.put_off = delivery.put_off.saturating_add(1);
            delivery.last_error.get_or_insert_with(|| "its endpoint was busy".into());
            let now = clock::now();
            // A dead letter has none, and so gets its day again if it is replayed.
            delivery.busy_since = delivery
                .busy_since
                .or(Some(now))
                .filter(|since| now.saturating_sub(*since) < MAX_BUSY_MILLIS);
            delivery.busy_since.map(|_| delivery.put_off.min(LAST_LEVEL_WHEN_BUSY))
        };
        self.store_delivery(delivery, level).await
    }

    /// For a retry at this delay level, or else as a dead letter.
    async fn store_delivery(&self, delivery: Delivery, level: Option<u32>) -> Result<()> {
        let (topics, body) = (&self.store.topics, record::encode(&delivery));
        let message = match level {
            Some(level) => liftmq::Message::new(&topics.retries, body).delay_level(level as u8),
            None => {
                let (webhook, event, error) = (&delivery.webhook, delivery.event.id(), &delivery.last_error);
                tracing::warn!(target: "liftmq_bus", webhook, event, error, "dead-lettered a webhook delivery");
                liftmq::Message::new(&topics.dead_letters, body).key(webhook)
            }
        };
        self.node.bulk.send(message).await.map(drop).map_err(Error::client)
    }

    async fn post(&self, hook: &Hook, delivery: &Delivery) -> Result<(), BoxError> {
        let Delivery { webhook, event, .. } = delivery;
        let body = serde_json::to_string(&Payload {
            v: Version,
            id: event.id(),
            webhook,
            path: event.target(),
            variables: hook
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
        let signature = hook
            .definition
            .secret
            .as_ref()
            .map(|secret| seal::sign(secret, &id, &timestamp, body.as_bytes()));
        let mut headers = vec![
            ("webhook-id", id),
            ("webhook-timestamp", timestamp),
            ("webhook-attempt", delivery.attempts.to_string()),
        ];
        headers.extend(signature.map(|signature| ("webhook-signature", signature)));
        self.store.http.post(&hook.endpoint, &headers, body).await
    }
}
