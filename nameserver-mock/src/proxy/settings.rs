//! What a proxy fills into a client's settings: its own limits, and the group's policy.

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::GroupConfig;
use serde_json::Value;

use super::check::MAX_LITE_TOPIC_BYTES;
use super::message::MAX_BODY_BYTES;
use super::receive::{MAX_BATCH, MAX_POLL_MILLIS};
use crate::builder::DELAY_LEVEL_SECONDS;

fn attribute<'a>(group: &'a GroupConfig, name: &str) -> Option<&'a str> {
    group.others.get("attributes")?[name].as_str().filter(|value| !value.is_empty())
}

/// The topic whose lite topics the group reads, if it is such a group.
pub(super) fn lite_parent(group: &GroupConfig) -> Option<&str> {
    attribute(group, "lite.bind.topic")
}

pub(super) fn lite_quota(group: &GroupConfig) -> i32 {
    attribute(group, "lite.sub.client.quota").and_then(|quota| quota.parse().ok()).unwrap_or(2000)
}

fn exponential(initial: i64, max: i64, multiplier: i64) -> Option<ExponentialBackoff> {
    let [initial, max] = [initial, max].map(|millis| Some(Time::from_millis(millis)));
    Some(ExponentialBackoff { initial, max, multiplier: multiplier as f32 })
}

fn retry_policy(group: &GroupConfig) -> RetryPolicy {
    let max_attempts = group.retry_max_times.unwrap_or(16).saturating_add(1);
    let policy = group.others.get("groupRetryPolicy").unwrap_or(&Value::Null);
    if policy["type"] == "EXPONENTIAL" {
        let number = |name, default| policy["exponentialRetryPolicy"][name].as_i64().unwrap_or(default);
        let exponential =
            exponential(number("initial", 5000), number("max", 7_200_000), number("multiplier", 2));
        return RetryPolicy { max_attempts, exponential, customized: None };
    }
    let next = match policy["customizedRetryPolicy"]["next"].as_array() {
        Some(delays) => delays.iter().filter_map(Value::as_i64).map(Time::from_millis).collect(),
        None => DELAY_LEVEL_SECONDS.map(|seconds| Time::from_millis(seconds as i64 * 1000)).into(),
    };
    RetryPolicy { max_attempts, exponential: None, customized: Some(CustomizedBackoff { next }) }
}

/// `group` counts only for a consumer.
pub(super) fn complete(mut settings: Settings, group: &GroupConfig) -> Settings {
    if let Some(publishing) = &mut settings.publishing {
        (publishing.max_body_size, publishing.validate_message_type) = (MAX_BODY_BYTES as i32, true);
        let exponential = exponential(10, 1000, 2);
        settings.backoff_policy = Some(RetryPolicy { max_attempts: 3, exponential, customized: None });
    } else if let Some(subscription) = &mut settings.subscription {
        subscription.fifo = Some(group.consume_message_orderly == Some(true));
        subscription.receive_batch_size = Some(MAX_BATCH);
        subscription.long_polling_timeout = Some(Time::from_millis(MAX_POLL_MILLIS));
        subscription.lite_subscription_quota = Some(lite_quota(group));
        subscription.max_lite_topic_size = Some(MAX_LITE_TOPIC_BYTES as i32);
        settings.backoff_policy = Some(retry_policy(group));
    }
    Settings { metric: Some(Metric { on: false }), ..settings }
}
