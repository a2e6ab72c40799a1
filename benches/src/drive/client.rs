use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use liftmq::{Compression, DefaultProducer, ProducerBuilder};
use tokio::runtime::{Builder, Runtime};

use super::consume::{self, Listener};
use super::send::Sender;
use super::{Driver, Load, Mode, Round, Work, keyed};

/// liftmq at its default settings, but for compression, which is off for every client unless asked for.
pub struct Liftmq {
    load: Load,
    sender: Arc<Sender>,
    listener: Option<Arc<Listener>>,
    runtime: Runtime,
}

impl Liftmq {
    pub fn start(load: &Load) -> Result<Self> {
        let mut runtime =
            if load.one_thread { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let runtime = runtime.enable_all().build()?;
        let mut builder = DefaultProducer::builder("bench").name_server(&load.name_server);
        if !load.compress {
            builder = builder.compression(Compression::None);
        }
        if let Some(count) = load.max_pending {
            builder = builder.max_pending_messages(count);
        }
        let builder = with_features(builder, load)?;
        let producer = builder.batching(load.mode != Mode::Unbatched).build()?;
        runtime.block_on(producer.start())?;
        let listener =
            matches!(load.work, Work::Latency | Work::Idle).then(|| runtime.block_on(Listener::start(load)));
        let (sender, listener) =
            (Arc::new(Sender::new(producer, load)?), listener.transpose()?.map(Arc::new));
        Ok(Self { load: load.clone(), sender, listener, runtime })
    }
}

#[cfg(feature = "full")]
fn with_features(mut builder: ProducerBuilder, load: &Load) -> Result<ProducerBuilder> {
    if let Some(certificate) = &load.secure {
        let (key, secret) = super::CREDENTIALS;
        let tls = liftmq::Tls::new().ca_certificate(std::fs::read(certificate)?);
        builder = builder.tls(tls).credentials(liftmq::Credentials::new(key, secret));
    }
    if load.metrics {
        super::telemetry::install_recorder()?;
    }
    load.sample_one_in.into_iter().for_each(super::telemetry::install_tracer);
    Ok(builder.opentelemetry(load.sample_one_in.is_some()))
}

#[cfg(not(feature = "full"))]
fn with_features(builder: ProducerBuilder, load: &Load) -> Result<ProducerBuilder> {
    let is_plain = load.secure.is_none() && !load.metrics && load.sample_one_in.is_none();
    anyhow::ensure!(is_plain, "TLS, metrics and spans need a build with the feature `full`");
    Ok(builder)
}

impl Driver for Liftmq {
    fn round(&mut self, length: Duration) -> Result<Round> {
        let (load, sender, listener) = (self.load.clone(), self.sender.clone(), self.listener.clone());
        // On a task, as an application's work would be, rather than on the thread that blocks.
        let round = self.runtime.spawn(async move {
            match (listener, load.work) {
                (Some(listener), Work::Latency) => listener.time_deliveries(sender, &load, length).await,
                (Some(listener), _) => listener.idle(length).await,
                (None, Work::Consume | Work::Pop) => consume::drain(&load, length).await,
                (None, Work::ConsumeKeyed) => keyed::drain(&load, length).await,
                (None, Work::Build) => Ok(sender.build_only(&load, length)),
                (None, _) => sender.round(&load, length).await,
            }
        });
        self.runtime.block_on(round)?
    }
}
