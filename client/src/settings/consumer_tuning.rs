use std::time::Duration;

use super::consumer::ConsumerOptions;

/// A consumer's own settings in any format that serde reads, for a builder's `tuning`. Each key is
/// optional, and is the name of a setter.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsumerTuning {
    max_retries: Option<u32>,
    #[serde(with = "humantime_serde")]
    retry_delay: Option<Duration>,
    max_body_size: Option<usize>,
    #[serde(with = "humantime_serde")]
    grace: Option<Duration>,
    #[serde(with = "humantime_serde")]
    shutdown_timeout: Option<Duration>,
    concurrency: Option<usize>,
    max_span: Option<usize>,
    #[serde(with = "humantime_serde")]
    handler_timeout: Option<Duration>,
    #[serde(with = "humantime_serde")]
    commit_interval: Option<Duration>,
    rate_limit: Option<u32>,
    max_buffered_bytes: Option<usize>,
    #[serde(with = "humantime_serde")]
    invisible_time: Option<Duration>,
    auto_extend: Option<bool>,
}

impl ConsumerTuning {
    pub(crate) fn apply(&self, options: &mut ConsumerOptions) {
        options.max_retries = self.max_retries.or(options.max_retries);
        options.retry_delay = self.retry_delay.or(options.retry_delay);
        options.max_body_size = self.max_body_size.unwrap_or(options.max_body_size);
        options.grace = self.grace.unwrap_or(options.grace);
        options.shutdown_timeout = self.shutdown_timeout.unwrap_or(options.shutdown_timeout);
        options.concurrency = self.concurrency.unwrap_or(options.concurrency);
        options.max_span = self.max_span.unwrap_or(options.max_span);
        options.handler_timeout = self.handler_timeout.unwrap_or(options.handler_timeout);
        options.commit_interval = self.commit_interval.or(options.commit_interval);
        options.rate_limit = self.rate_limit.or(options.rate_limit);
        options.max_buffered_bytes = self.max_buffered_bytes.unwrap_or(options.max_buffered_bytes);
        options.invisible_time = self.invisible_time.unwrap_or(options.invisible_time);
        options.auto_extend = self.auto_extend.unwrap_or(options.auto_extend);
    }
}
