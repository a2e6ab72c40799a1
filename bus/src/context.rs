//! What a handler is given beside its message, and how it is run.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use tracing::Instrument;

use crate::error::{Error, ErrorKind, Result};
use crate::node::Node;
use crate::{Bus, Envelope, Origin};

/// Where a handler's message comes from, and the bus to go on with.
#[derive(Clone, Debug)]
pub struct Context {
    bus: Bus,
    envelope: Arc<Envelope>,
    attempt: u32,
}

impl Context {
    pub(crate) fn new(node: &Arc<Node>, envelope: Arc<Envelope>, attempt: u32) -> Self {
        Self { bus: Bus::borrowed(node), envelope, attempt }
    }

    /// This node. Unlike a handle that the handler has captured, it does not keep the node running.
    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// The sender.
    pub fn origin(&self) -> &Origin {
        self.envelope.origin()
    }

    /// The message's id, headers, trace and times.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// Which try at a job or a publication this is, from 1. A repeat after a crash is not counted.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Runs the application's code within the message's trace, and turns its panic into an error.
    pub(crate) async fn run<F: Future>(self, handler: impl FnOnce(Self) -> F) -> Result<F::Output> {
        let envelope = self.envelope.clone();
        let span = tracing::info_span!(
            target: "liftmq_bus",
            "handle",
            message_type = envelope.message_type(),
            from = envelope.origin().node(),
            trace_id = envelope.trace().id(),
        );
        let call = AssertUnwindSafe(async move { handler(self).await }).catch_unwind();
        envelope.trace().clone().scope(call).instrument(span).await.map_err(|panic| {
            let text = format!("the handler of {} panicked: {}", envelope.target(), describe_panic(&*panic));
            Error::new(ErrorKind::Panicked, text)
        })
    }
}

pub(crate) fn describe_panic(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
