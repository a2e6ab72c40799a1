//! A webhook as it is asked for, shown and searched for.

use std::fmt;
use std::time::SystemTime;

use serde::Serialize;

use super::definition::Definition;
use super::endpoint::Endpoint;
use super::{DestinationPolicy, signature};
use crate::model::pattern::Pattern;
use crate::model::{Error, Result, clock, names};

const MAX_SECRET_BYTES: usize = 256;
const MAX_NAME_BYTES: usize = 256;

/// A webhook to [`create`](super::Webhooks::create).
#[derive(Clone)]
#[must_use]
pub struct NewWebhook {
    url: String,
    pattern: String,
    name: Option<String>,
    secret: Option<String>,
    is_standard: bool,
}

impl NewWebhook {
    /// POSTs the events that match `pattern`, as in [`listen`](crate::Bus::listen), to an `http` or
    /// `https` URL.
    pub fn new(url: impl Into<String>, pattern: impl Into<String>) -> Self {
        Self { url: url.into(), pattern: pattern.into(), name: None, secret: None, is_standard: false }
    }

    /// Gives it a name to find it by, which need not be unique.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Has each request signed as the libraries of [Standard Webhooks](https://www.standardwebhooks.com)
    /// expect. The secret is `whsec_` and 24 to 64 bytes in base64, as from
    /// [`generate_secret`](super::generate_secret). No call gives it back.
    pub fn standard_secret(self, secret: impl Into<String>) -> Self {
        Self { secret: Some(secret.into()), is_standard: true, ..self }
    }

    /// Has each request signed with the secret's text as the key. [`verify`](super::verify) checks that,
    /// and the libraries of Standard Webhooks do not. No call gives the secret back.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { secret: Some(secret.into()), is_standard: false, ..self }
    }

    pub(super) fn checked(self, policy: &DestinationPolicy) -> Result<Definition> {
        let Self { url, pattern, name, secret, is_standard } = self;
        if let Some(address) = Endpoint::parse(&url)?.address().filter(|address| !policy.permits(*address)) {
            return Err(Error::invalid(format!("the destination policy does not allow {address}")));
        }
        Pattern::parse(&pattern)?;
        for (what, text, limit) in [("name", &name, MAX_NAME_BYTES), ("secret", &secret, MAX_SECRET_BYTES)] {
            if text.as_ref().is_some_and(|text| !(1..=limit).contains(&text.len())) {
                return Err(Error::invalid(format!("a webhook's {what} must have 1 to {limit} bytes")));
            }
        }
        if let Some(secret) = secret.as_ref().filter(|_| is_standard) {
            signature::check_standard(secret)?;
        }
        let (id, created_at) = (names::random_id().into(), clock::now());
        Ok(Definition { id, url, pattern, name, secret, created_at, is_standard, ..Definition::default() })
    }
}

/// A URL often holds a token, so it is left out with the secret.
impl fmt::Debug for NewWebhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewWebhook")
            .field("name", &self.name)
            .field("pattern", &self.pattern)
            .finish_non_exhaustive()
    }
}

/// A webhook that exists. `Debug` leaves out its URL, which often holds a token.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Webhook {
    /// The id that the bus gave it.
    pub id: String,
    /// Where events go.
    pub url: String,
    /// Which events go there.
    pub pattern: String,
    /// Its name.
    pub name: Option<String>,
    /// Whether its requests are signed.
    pub has_secret: bool,
    /// When it was created.
    pub created_at: SystemTime,
    /// Whether it is signed as [Standard Webhooks](NewWebhook::standard_secret) are.
    pub is_standard: bool,
    /// Why it gets no events, until it is [enabled](super::Webhooks::enable) again.
    pub disabled: Option<String>,
}

impl Webhook {
    pub(super) fn of(definition: &Definition) -> Self {
        let Definition { id, url, pattern, name, secret, created_at, is_standard, disabled, .. } =
            definition.clone();
        let (has_secret, created_at) = (secret.is_some(), clock::time(created_at));
        Self { id, url, pattern, name, has_secret, created_at, is_standard, disabled }
    }
}

impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhook")
            .field("id", &self.id)
            .field("name", &self.name)
            .field("pattern", &self.pattern)
            .field("has_secret", &self.has_secret)
            .field("created_at", &self.created_at)
            .field("is_standard", &self.is_standard)
            .field("disabled", &self.disabled)
            .finish_non_exhaustive()
    }
}

/// Conditions for [`query`](super::Webhooks::query).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Query {
    name: Option<String>,
    url_prefix: String,
    pub(super) path: Option<String>,
}

impl Query {
    /// Finds every webhook.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only those with this name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Only those whose URL starts with this.
    pub fn url_prefix(self, prefix: impl Into<String>) -> Self {
        Self { url_prefix: prefix.into(), ..self }
    }

    /// Only those that an event at this path would go to.
    pub fn matching(self, path: impl Into<String>) -> Self {
        Self { path: Some(path.into()), ..self }
    }

    pub(super) fn admits(&self, webhook: &Webhook) -> bool {
        (self.name.is_none() || self.name == webhook.name) && webhook.url.starts_with(&self.url_prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_shows_neither_the_url_nor_the_secret() {
        let new = NewWebhook::new("http://hooks.test/?token=hidden", "**").secret("hidden");
        let created = Webhook::of(&new.clone().checked(&DestinationPolicy::new()).unwrap());
        assert!(!format!("{new:?} {created:?}").contains("hidden"));
    }
}
