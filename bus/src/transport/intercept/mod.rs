//! Code that sees every message on its way, and the two kinds that come with the bus.

mod audit;
mod permissions;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use audit::AuditLog;
use liftmq::BoxError;
pub use permissions::Permissions;
use serde::Serialize;

use crate::model::{Envelope, Error, ErrorKind, Result, describe_panic};

/// What is about to happen to a message, and so what stopping it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// A request or a job is sent, or a request forwarded. If stopped, the sender gets the error.
    Send,
    /// A publication, a broadcast or an event is sent. If stopped, the sender gets the error.
    Publish,
    /// A message goes to this node's handlers. If stopped, a caller gets the error, a job or a
    /// publication is dead-lettered, and a broadcast or an event is dropped.
    Delivery,
    /// A reply is sent. One with an [`error`](Envelope::error) has `null` for a body. If stopped, the
    /// caller gets the interceptor's error instead.
    Reply,
}

/// Sees messages on one node, and can amend or stop them. A closure is one too.
///
/// It runs on the task that has the message, so it must not block.
///
/// ```
/// use liftmq_bus::{BoxError, Bus, Envelope, Stage};
///
/// let stamp = |stage: Stage, envelope: &mut Envelope| -> Result<(), BoxError> {
///     match stage {
///         Stage::Send | Stage::Publish => envelope.set_header("tenant", "acme"),
///         Stage::Delivery if envelope.header("tenant").is_none() => return Err("it has no tenant".into()),
///         _ => {}
///     }
///     Ok(())
/// };
/// let builder = Bus::builder("api").interceptor(stamp);
/// ```
pub trait Interceptor: Send + Sync + 'static {
    /// An error or a panic stops the message, as [`ErrorKind::Stopped`].
    fn intercept(&self, stage: Stage, envelope: &mut Envelope) -> Result<(), BoxError>;

    /// Hears that some interceptor has stopped a message, whether before or after this one's turn.
    fn stopped(&self, stage: Stage, envelope: &Envelope, error: &Error) {
        let _ = (stage, envelope, error);
    }
}

impl<F: Fn(Stage, &mut Envelope) -> Result<(), BoxError> + Send + Sync + 'static> Interceptor for F {
    fn intercept(&self, stage: Stage, envelope: &mut Envelope) -> Result<(), BoxError> {
        self(stage, envelope)
    }
}

/// Each interceptor with the one type that it is for, if any.
#[derive(Default)]
pub(crate) struct Chain(Vec<(Option<&'static str>, Arc<dyn Interceptor>)>);

impl Chain {
    pub fn add(&mut self, message_type: Option<&'static str>, interceptor: Arc<dyn Interceptor>) {
        self.0.push((message_type, interceptor));
    }

    pub fn run(&self, stage: Stage, envelope: &mut Envelope) -> Result<()> {
        let applies = |only: &Option<&str>, envelope: &Envelope| {
            only.is_none_or(|only| only == envelope.message_type())
        };
        let refusal = self.0.iter().find_map(|(only, interceptor)| {
            if !applies(only, envelope) {
                return None;
            }
            match catch_unwind(AssertUnwindSafe(|| interceptor.intercept(stage, envelope))) {
                Ok(verdict) => verdict.err().map(|error| error.to_string()),
                Err(panic) => Some(format!("it panicked: {}", describe_panic(&*panic))),
            }
        });
        let Some(reason) = refusal else { return Ok(()) };
        let text = format!("an interceptor stopped a {} at {stage:?}: {reason}", envelope.message_type());
        let error = Error::new(ErrorKind::Stopped, text);
        for (_, interceptor) in self.0.iter().filter(|(only, _)| applies(only, envelope)) {
            let _ = catch_unwind(AssertUnwindSafe(|| interceptor.stopped(stage, envelope, &error)));
        }
        Err(error)
    }
}
