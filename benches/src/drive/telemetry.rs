//! A Prometheus recorder, and OpenTelemetry's SDK with an exporter that drops what it gets.

use anyhow::Result;
use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::global;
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

/// Samples one trace in `one_in`.
pub fn install(one_in: Option<u32>) -> Result<()> {
    let recorder = PrometheusBuilder::new().install_recorder()?;
    // Histograms keep every sample until this has run.
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(1));
            recorder.run_upkeep();
        }
    });
    if let Some(one_in) = one_in {
        let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(1.0 / f64::from(one_in))));
        global::set_tracer_provider(
            SdkTracerProvider::builder().with_sampler(sampler).with_batch_exporter(Discard).build(),
        );
        global::set_text_map_propagator(TraceContextPropagator::new());
    }
    Ok(())
}
