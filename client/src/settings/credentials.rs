use std::fmt;

use liftmq_remoting::protocol::signing;
use liftmq_remoting::transport::Request;

use crate::model::{Error, ErrorKind, Result};
use crate::support::{ByPointer, panic};

/// An access key and its secret; under ACL 2.0, a user name and its password.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    access_key: String,
    secret: String,
    session_token: Option<String>,
}

impl Credentials {
    /// Credentials without a session token.
    pub fn new(access_key: impl Into<String>, secret: impl Into<String>) -> Self {
        Self { access_key: access_key.into(), secret: secret.into(), session_token: None }
    }

    /// Adds the token that comes with temporary credentials.
    #[must_use]
    pub fn session_token(mut self, token: impl Into<String>) -> Self {
        self.session_token = Some(token.into());
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.access_key.is_empty() || self.secret.is_empty() {
            return Err(Error::invalid("the access key and the secret must not be empty"));
        }
        Ok(())
    }

    fn sign(&self, request: &mut Request) {
        let token = self.session_token.as_deref();
        signing::sign(&mut request.header.fields, &request.body, &self.access_key, &self.secret, token);
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}

/// Supplies credentials that rotate. A closure is one.
pub trait CredentialsProvider: Send + Sync + 'static {
    /// Called for every request, so it should return a cached value and never block.
    fn credentials(&self) -> Credentials;
}

impl<F: Fn() -> Credentials + Send + Sync + 'static> CredentialsProvider for F {
    fn credentials(&self) -> Credentials {
        self()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Identity {
    Fixed(Credentials),
    Provided(ByPointer<dyn CredentialsProvider>),
}

impl Identity {
    fn with_credentials<T>(&self, step: impl FnOnce(&Credentials) -> T) -> Result<T> {
        match self {
            Self::Fixed(credentials) => Ok(step(credentials)),
            // The panic's text is left out, as it could quote a secret.
            Self::Provided(provider) => panic::contain(|| provider.0.credentials())
                .map(|credentials| step(&credentials))
                .map_err(|_| Error::new(ErrorKind::Authentication, "the credentials provider panicked")),
        }
    }

    pub fn sign(&self, request: &mut Request) -> Result<()> {
        self.with_credentials(|credentials| credentials.sign(request))
    }

    /// The authorization of a gRPC call with this date, and the session token.
    #[cfg(feature = "grpc")]
    pub fn authorize(&self, date_time: &str) -> Result<(String, Option<String>)> {
        self.with_credentials(|Credentials { access_key, secret, session_token }| {
            (signing::authorization(access_key, secret, date_time), session_token.clone())
        })
    }
}
