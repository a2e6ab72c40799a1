//! A Prometheus recorder, and OpenTelemetry's SDK with an exporter that drops what it gets.

use anyhow::Result;
use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::propagation::Injector;
use opentelemetry::trace::{SpanBuilder, SpanKind, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider, SpanData, SpanExporter};

#[derive(Debug)]
struct Discard;

impl SpanExporter for Discard {
    async fn export(&self, _: Vec<SpanData>) -> OTelSdkResult {
        Ok(())
    }
}

impl Injector for Discard {
    fn set(&mut self, _: &str, value: String) {
        std::hint::black_box(value);
    }
}

/// The SDK's share of a send: a span with the attributes that a sampler is due, and its context as text.
pub fn least_span(tracer: &BoxedTracer, topic: &str) {
    let span =
        SpanBuilder::from_name(["send ", topic].concat()).with_kind(SpanKind::Producer).with_attributes([
            KeyValue::new("messaging.system", "rocketmq"),
            KeyValue::new("messaging.operation.name", "send"),
            KeyValue::new("messaging.operation.type", "send"),
            KeyValue::new("messaging.destination.name", topic.to_owned()),
        ]);
    let context = Context::current_with_span(span.start(tracer));
    global::get_text_map_propagator(|propagator| propagator.inject_context(&context, &mut Discard));
}

pub fn install_recorder() -> Result<()> {
    let recorder = PrometheusBuilder::new().install_recorder()?;
    // Histograms keep every sample until this has run.
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(1));
            recorder.run_upkeep();
        }
    });
    Ok(())
}

/// Samples one trace in `one_in`.
pub fn install_tracer(one_in: u32) {
    let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(1.0 / f64::from(one_in))));
    global::set_tracer_provider(
        SdkTracerProvider::builder().with_sampler(sampler).with_batch_exporter(Discard).build(),
    );
    global::set_text_map_propagator(TraceContextPropagator::new());
}
