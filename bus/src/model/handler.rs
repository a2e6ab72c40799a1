//! How the application's code is run.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tracing::Instrument;

use super::{Envelope, Error, ErrorKind, Result};

/// Runs a handler within its message's trace, and turns its panic into an error.
pub(crate) fn run_handler<F: Future>(
    envelope: &Envelope,
    handler: impl FnOnce() -> F,
) -> impl Future<Output = Result<F::Output>> {
    let span = tracing::info_span!(
        target: "liftmq_bus",
        "handle",
        message_type = envelope.message_type(),
        from = envelope.origin().node(),
        trace_id = envelope.trace().id(),
    );
    let call = AssertUnwindSafe(async move { handler().await }).catch_unwind();
    envelope.trace().clone().scope(call).instrument(span).map(|result| {
        result.map_err(|panic| {
            let text = format!("the handler of {} panicked: {}", envelope.target(), describe_panic(&*panic));
            Error::new(ErrorKind::Panicked, text)
        })
    })
}

pub(crate) fn describe_panic(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
