//! Watches one producer's sends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;
use tracing::field::Empty;

use super::meter::{Counter, Gauge, Tally, TopicMeter};
use super::trace_record::TraceRecord;
use super::tracer::Tracer;
use crate::model::{Hooks, Kind, Message, Observation, ProducerStats, Receipt, Result, SendError};
use crate::support::lock;

pub(crate) struct SendObserver {
    is_on: bool,
    /// Whether any message has been given a watch, as one is for a span alone.
    has_watched: AtomicBool,
    /// Without the namespace.
    group: String,
    hooks: Hooks,
    tracer: Option<Arc<Tracer>>,
    #[cfg(feature = "otel")]
    opentelemetry: bool,
    sent_messages: AtomicU64,
    sent_bytes: AtomicU64,
    failed_messages: AtomicU64,
    requests: Tally,
    failed_requests: Tally,
    pending: [Gauge; 2],
}

/// Travels inside a message until its send ends.
pub(crate) struct SendWatch {
    /// The message before any hook changed it, which is what a failed send gives back.
    given: Message,
    started: Instant,
    span: tracing::Span,
    #[cfg(feature = "otel")]
    otel: Option<super::otel::Span>,
}

impl SendObserver {
    pub fn new(observation: &Observation, tracer: Option<Arc<Tracer>>, group: String) -> Self {
        let labels = &[("group", &*group)];
        Self {
            is_on: observation.is_on(),
            has_watched: AtomicBool::new(false),
            hooks: observation.hooks.clone(),
            tracer,
            #[cfg(feature = "otel")]
            opentelemetry: observation.opentelemetry,
            sent_messages: AtomicU64::new(0),
            sent_bytes: AtomicU64::new(0),
            failed_messages: AtomicU64::new(0),
            requests: Tally::new("liftmq_send_requests_total", labels),
            failed_requests: Tally::new("liftmq_failed_send_requests_total", labels),
            pending: ["liftmq_pending_messages", "liftmq_pending_bytes"].map(|name| Gauge::new(name, labels)),
            group,
        }
    }

    #[inline]
    pub fn wants_messages(&self) -> bool {
        self.is_on | super::wants_spans()
    }

    /// Opens the message's spans and lets the hooks at it. An error is their veto.
    #[inline(never)]
    pub fn begin(&self, message: &mut Message, started: Instant) -> Result<()> {
        let id = *message.id.ensure(started);
        let span = tracing::debug_span!(
            target: "liftmq",
            "send",
            group = self.group,
            topic = message.topic(),
            id = id.as_str(),
            queue = Empty,
            error = Empty,
        );
        if !self.is_on && span.is_disabled() {
            return Ok(());
        }
        #[cfg(feature = "otel")]
        let mut otel = None;
        #[cfg(feature = "otel")]
        if self.opentelemetry && span.is_disabled() && self.hooks.is_empty() && self.tracer.is_none() {
            let only_watcher = otel.insert(super::otel::Span::send(message));
            // Nobody will ask how this send ends, and a watch would cost more than the rest of it.
            if !only_watcher.is_recording() {
                only_watcher.inject(message);
                return Ok(());
            }
        }
        let given = message.clone();
        let verdict = span.in_scope(|| self.hooks.before(|hook| hook.before_send(&self.group, message)));
        // A hook may have put a new message in its place.
        message.id = id;
        if matches!(given.kind(), Kind::Half | Kind::Reply) {
            message.options_mut().kind = given.kind();
        }
        #[cfg(feature = "otel")]
        if self.opentelemetry {
            otel.get_or_insert_with(|| super::otel::Span::send(message)).inject(message);
        }
        let watch = SendWatch {
            #[cfg(feature = "otel")]
            otel,
            given,
            started,
            span,
        };
        message.options_mut().watch = Some(Arc::new(watch));
        self.has_watched.store(true, Ordering::Relaxed);
        verdict
    }

    #[inline]
    pub fn has_watched(&self) -> bool {
        self.has_watched.load(Ordering::Relaxed)
    }

    /// A broker has confirmed a request. Its oldest message was accepted `took` ago.
    #[inline]
    pub fn request_stored(&self, topic: &TopicMeter, messages: u64, bytes: u64, took: Duration) {
        self.requests.add(1);
        self.sent_messages.fetch_add(messages, Ordering::Relaxed);
        self.sent_bytes.fetch_add(bytes, Ordering::Relaxed);
        topic.stored(messages, bytes, took);
    }

    pub fn request_failed(&self) {
        self.requests.add(1);
        self.failed_requests.add(1);
    }

    #[inline]
    pub fn pending(&self, messages: usize, bytes: usize) {
        self.pending[0].set(messages as u64);
        self.pending[1].set(bytes as u64);
    }

    pub fn stored(&self, message: &mut Message, receipt: &Receipt) {
        if let Some(watch) = take_watch(message) {
            self.end(&watch, message, Ok(receipt));
        }
    }

    /// Ends a send that has failed, and restores its message to what the application gave.
    pub fn failed(self: &Arc<Self>, mut error: SendError) -> SendError {
        self.failed_messages.fetch_add(1, Ordering::Relaxed);
        if cfg!(feature = "metrics") {
            let (observer, kind) = (self.clone(), error.kind());
            lock::outside(move || {
                let labels = [("group", &*observer.group), ("error", &format!("{kind:?}"))];
                Counter::new("liftmq_failed_messages_total", &labels).add(1);
            });
        }
        if let Some(watch) = take_watch(error.message_mut()) {
            let amended = std::mem::replace(error.message_mut(), watch.given.clone());
            let (observer, error) = (self.clone(), error.clone());
            lock::outside(move || observer.end(&watch, &amended, Err(&error)));
        }
        error
    }

    pub fn stats(&self, pending_messages: usize, pending_bytes: usize) -> ProducerStats {
        ProducerStats {
            sent_messages: self.sent_messages.load(Ordering::Relaxed),
            sent_bytes: self.sent_bytes.load(Ordering::Relaxed),
            failed_messages: self.failed_messages.load(Ordering::Relaxed),
            requests: self.requests.total(),
            failed_requests: self.failed_requests.total(),
            pending_messages: pending_messages as u64,
            pending_bytes: pending_bytes as u64,
        }
    }

    fn end(&self, watch: &SendWatch, message: &Message, result: Result<&Receipt, &SendError>) {
        let took = watch.started.elapsed();
        match result {
            Ok(receipt) => watch.span.record("queue", tracing::field::display(receipt.queue())),
            Err(error) => watch.span.record("error", tracing::field::display(error)),
        };
        #[cfg(feature = "otel")]
        if let Some(span) = &watch.otel {
            span.end_send(result);
        }
        if let Some(tracer) = &self.tracer
            && let Some(record) = TraceRecord::published(&self.group, message, result.ok(), took)
        {
            tracer.add(record);
        }
        watch.span.in_scope(|| self.hooks.after(|hook| hook.after_send(&self.group, message, result, took)));
    }
}

fn take_watch(message: &mut Message) -> Option<Arc<SendWatch>> {
    message.options.as_mut()?.watch.take()?.downcast().ok()
}
