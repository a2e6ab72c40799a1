use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use liftmq::{Compression, Credentials, DefaultProducer, Tls};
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
        if let Some(certificate) = &load.secure {
            let tls = Tls::new().ca_certificate(std::fs::read(certificate)?);
            builder = builder.tls(tls).credentials(Credentials::new("bench-key", "bench-secret"));
        }
        #[cfg(feature = "telemetry")]
        {
            super::telemetry::install(load.sample_one_in)?;
            builder = builder.opentelemetry(load.sample_one_in.is_some());
        }
        let producer = builder.batching(load.mode != Mode::Unbatched).build()?;
        runtime.block_on(producer.start())?;
        let listener =
            matches!(load.work, Work::Latency | Work::Idle).then(|| runtime.block_on(Listener::start(load)));
        let (sender, listener) =
            (Arc::new(Sender::new(producer, load)?), listener.transpose()?.map(Arc::new));
        Ok(Self { load: load.clone(), sender, listener, runtime })
    }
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
                (None, _) => sender.round(&load, length).await,
            }
        });
        self.runtime.block_on(round)?
    }
}
