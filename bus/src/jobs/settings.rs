use std::time::Duration;

use liftmq::RetryPolicy;

/// How jobs or publications are consumed.
///
/// ```
/// let settings = liftmq_bus::SubscriptionSettings::new().concurrency(4).max_retries(3).label("eu");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SubscriptionSettings {
    pub(super) concurrency: usize,
    pub(super) max_retries: u32,
    pub(super) retry_policy: Option<RetryPolicy>,
    pub(super) handler_timeout: Duration,
    pub(super) label: Option<String>,
    pub(super) name: Option<String>,
}

impl Default for SubscriptionSettings {
    fn default() -> Self {
        let handler_timeout = Duration::from_secs(15 * 60);
        Self {
            concurrency: 20,
            max_retries: 16,
            retry_policy: None,
            handler_timeout,
            label: None,
            name: None,
        }
    }
}

impl SubscriptionSettings {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many handler calls run at once on this node. Default: 20.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// Dead-letters a message that still fails after this many retries. Default: 16.
    pub fn max_retries(self, max_retries: u32) -> Self {
        Self { max_retries, ..self }
    }

    /// Waits this long before each retry. It is short for a fixed [`retry_policy`](Self::retry_policy).
    pub fn retry_delay(self, delay: Duration) -> Self {
        self.retry_policy(RetryPolicy::fixed(delay))
    }

    /// Sets the waits before retries. One of 10 s or more passes on the brokers, rounded up to a delay
    /// level, unless the type is ordered.
    ///
    /// Default: 10 s, and one level more each time. For an ordered type, from 1 s doubling to 30 s.
    pub fn retry_policy(self, policy: RetryPolicy) -> Self {
        Self { retry_policy: Some(policy), ..self }
    }

    /// Drops a handler call, as a failure, once this and then the builder's `shutdown_timeout` have passed.
    /// Default: 15 min.
    pub fn handler_timeout(self, handler_timeout: Duration) -> Self {
        Self { handler_timeout, ..self }
    }

    /// Has the brokers pass only publications with this [`label`](crate::Message::label). It makes a
    /// subscription of its own, beside any with another label or none.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Makes a subscription of its own, for a second use of the same publications in one application.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }
}
