use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Fields;

use super::error::{BoxError, Error, ErrorKind, Result};
use crate::model::{Message, Receipt, Received, SendError};
use crate::support::{ByPointer, panic};

/// Sees each send, delivery and remote call, and can amend or veto it.
///
/// `before_` methods run in the order that the hooks were added, and the first error or panic is
/// a veto. `after_` methods run in reverse order, also after a veto, and a panic in one is logged.
/// None runs on a connection's task, but all hold up other work, so they must not block.
/// `group` is the producer's or the consumer's, without any namespace.
///
/// ```
/// use liftmq::{BoxError, DefaultProducer, Hook, Message};
///
/// struct Tenant;
///
/// impl Hook for Tenant {
///     fn before_send(&self, _group: &str, message: &mut Message) -> Result<(), BoxError> {
///         message.set_property("tenant", "acme");
///         Ok(())
///     }
/// }
///
/// let builder = DefaultProducer::builder("checkout").hook(std::sync::Arc::new(Tenant));
/// ```
#[allow(unused_variables)]
pub trait Hook: Send + Sync + 'static {
    /// Runs once a send, on the sender's task, before the message is checked and compressed. A
    /// veto fails the send as [`Vetoed`](ErrorKind::Vetoed) and not stored.
    fn before_send(&self, group: &str, message: &mut Message) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs once a send has ended, possibly after its sender has the result. `message` is as amended.
    fn after_send(
        &self,
        group: &str,
        message: &Message,
        result: Result<&Receipt, &SendError>,
        took: Duration,
    ) {
    }

    /// Runs before each delivery to the application. A veto counts as a failure to handle the
    /// message, which therefore comes again.
    fn before_consume(&self, group: &str, message: &mut Received) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs when a delivery has ended. `handled` is false if it failed or was not acknowledged.
    fn after_consume(&self, group: &str, message: &Received, handled: bool, took: Duration) {}

    /// Runs before each request to a server is signed, retries and heartbeats included. A veto
    /// fails it as [`Vetoed`](ErrorKind::Vetoed).
    fn before_call(&self, call: &mut Call) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs with the server's response code, or with the reason that there is none. A request
    /// that is abandoned, such as a long poll at shutdown, has no such call.
    fn after_call(&self, call: &Call, response: Result<i32, &Error>, took: Duration) {}
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Hooks(Vec<ByPointer<dyn Hook>>);

impl Hooks {
    pub fn add(&mut self, hook: Arc<dyn Hook>) {
        self.0.push(ByPointer(hook));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn before(&self, mut ask: impl FnMut(&dyn Hook) -> Result<(), BoxError>) -> Result<()> {
        self.0.iter().try_for_each(|hook| match panic::contain(|| ask(&*hook.0)) {
            Ok(Ok(())) => Ok(()),
            Ok(Err(veto)) => Err(Error::new(ErrorKind::Vetoed, format!("a hook vetoed it: {veto}"))),
            Err(panic) => Err(Error::new(ErrorKind::Vetoed, format!("a hook panicked: {panic}"))),
        })
    }

    pub(crate) fn after(&self, tell: impl Fn(&dyn Hook)) {
        for hook in self.0.iter().rev() {
            if let Err(panic) = panic::contain(|| tell(&*hook.0)) {
                tracing::error!(target: "liftmq", "a hook panicked: {panic}");
            }
        }
    }
}

/// A request to a name server or broker, for a [`Hook`](crate::Hook). It holds no credentials.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) address: String,
    pub(crate) code: i32,
    pub(crate) fields: Fields,
}

impl Call {
    /// The server, as the settings or the route name it.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// RocketMQ's request code, such as 310 for a send and 320 for a batch. A gRPC call has the code of the
    /// remoting request that does the same.
    pub fn code(&self) -> i32 {
        self.code
    }

    /// One of the header's `extFields`.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.get(name)
    }

    /// Adds or replaces a header field or, over gRPC, an item of metadata. An empty value removes it.
    pub fn set_field(&mut self, name: &str, value: &str) {
        self.fields.set(name, value);
    }
}

/// What the application has asked to watch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Observation {
    pub hooks: Hooks,
    pub trace_topic: Option<String>,
    pub opentelemetry: bool,
}

impl Observation {
    pub fn is_on(&self) -> bool {
        *self != Self::default()
    }
}
