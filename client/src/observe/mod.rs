//! Everything that watches the traffic: hooks, spans, RocketMQ's trace records and metrics.
//!
//! Counting is always on, and is done once for a request rather than for each message. The rest
//! is per message, behind one check of [`Observation::is_on`].

mod call;
mod consume;
mod hook;
mod meter;
#[cfg(feature = "otel")]
mod otel;
mod send;
mod stats;
mod trace_record;
mod tracer;

pub use call::Call;
pub(crate) use call::CallWatch;
pub(crate) use consume::{ConsumeCounts, ConsumeObserver, ConsumeWatch};
pub use hook::Hook;
pub(crate) use hook::Hooks;
pub(crate) use meter::TopicMeter;
pub(crate) use send::{SendObserver, SendWatch};
pub use stats::{ConsumerStats, ProducerStats};
pub(crate) use trace_record::{Subject, TraceRecord};
pub(crate) use tracer::Tracer;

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

/// Whether a subscriber may want a span for each message. It reads one shared word.
#[inline]
fn wants_spans() -> bool {
    use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
    STATIC_MAX_LEVEL >= LevelFilter::DEBUG && LevelFilter::current() >= LevelFilter::DEBUG
}
