use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use liftmq::Resolver;

use super::DestinationPolicy;
use crate::model::{Result, TIMEOUTS, within};
use crate::transport::delay;

/// How a node keeps and delivers webhooks. All nodes that have them should use the same settings.
///
/// ```
/// use liftmq_bus::webhooks::{DestinationPolicy, WebhookSettings};
///
/// # let key = [7; 32];
/// let settings = WebhookSettings::new(key)
///     .file("/var/lib/vms/webhooks.json")
///     .policy(DestinationPolicy::new().allow("10.20.0.0/16")?);
/// # Ok::<(), liftmq_bus::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct WebhookSettings {
    /// The first seals.
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) file: Option<PathBuf>,
    pub(super) policy: DestinationPolicy,
    pub(super) timeout: Duration,
    pub(super) max_attempts: u32,
    pub(super) max_retry_after: Duration,
    pub(super) concurrency: usize,
    pub(super) refresh_interval: Duration,
    pub(super) roots: Vec<Vec<u8>>,
    pub(super) resolver: Option<Arc<dyn Resolver>>,
}

impl WebhookSettings {
    /// `key` is at least 32 random bytes that all nodes share. Definitions are encrypted under it, on the
    /// brokers and in the file.
    pub fn new(key: impl AsRef<[u8]>) -> Self {
        Self {
            keys: vec![key.as_ref().to_vec()],
            file: None,
            policy: DestinationPolicy::new(),
            timeout: Duration::from_secs(10),
            max_attempts: 16,
            max_retry_after: Duration::from_secs(3600),
            concurrency: 8,
            refresh_interval: Duration::from_secs(3600),
            roots: Vec::new(),
            resolver: None,
        }
    }

    /// Also reads definitions under this key, while the nodes change from one key to another.
    pub fn also_read(mut self, key: impl AsRef<[u8]>) -> Self {
        self.keys.push(key.as_ref().to_vec());
        self
    }

    /// Keeps a copy of the definitions in this file, for when all nodes are down for longer than the
    /// brokers keep messages. If it is damaged, `start` fails and leaves it as it is.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// Sets which addresses may be contacted. Default: only public ones.
    pub fn policy(self, policy: DestinationPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Limits an attempt, from resolving the host to the response's status. Default: 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Dead-letters a delivery after this many attempts. Default: 16.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// Limits how long an endpoint's `Retry-After` can put deliveries off, to at most 2 h. Default: 1 h.
    pub fn max_retry_after(self, max_retry_after: Duration) -> Self {
        Self { max_retry_after, ..self }
    }

    /// Sets how many requests this node makes to one webhook at once, up to 256. Default: 8.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// Stores a definition again once its newest copy is this old. Keep it well below the brokers'
    /// retention. Default: 1 h.
    pub fn refresh_interval(self, refresh_interval: Duration) -> Self {
        Self { refresh_interval, ..self }
    }

    /// Trusts the certificate authorities in this PEM text, beside the system's.
    pub fn extra_ca_certificate(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.roots.push(pem.as_ref().to_vec());
        self
    }

    /// Resolves webhooks' host names with `resolver` instead of the system's.
    pub fn resolver(self, resolver: Arc<dyn Resolver>) -> Self {
        Self { resolver: Some(resolver), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        within("timeout", self.timeout, TIMEOUTS)?;
        within("refresh_interval", self.refresh_interval, TIMEOUTS)?;
        within("max_attempts", self.max_attempts, 1..=u32::MAX)?;
        within("max_retry_after", self.max_retry_after, Duration::ZERO..=delay::LONGEST)?;
        within("concurrency", self.concurrency, 1..=256)
    }
}

impl fmt::Debug for WebhookSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("WebhookSettings");
        shown.field("file", &self.file).field("policy", &self.policy).finish_non_exhaustive()
    }
}
