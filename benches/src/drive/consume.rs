use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use liftmq::{Message, PopConsumer, PushConsumer, PushConsumerBuilder, Received, StartFrom};
use parking_lot::Mutex;

use super::send::Sender;
use super::{Latencies, Load, Round, Stopwatch, Work, on_schedule};
use crate::shape::Shape;

pub(super) const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn new_group() -> Result<String> {
    Ok(format!("bench{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos()))
}

/// A consumer in a group of its own.
pub(super) fn consumer(load: &Load) -> Result<PushConsumerBuilder> {
    Ok(PushConsumer::builder(new_group()?).name_server(&load.name_server).subscribe(&load.topic, "*"))
}

pub(super) async fn wait_until(mut is_done: impl FnMut() -> bool, patience: Duration) -> Result<()> {
    let waiting = async {
        while !is_done() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(patience, waiting).await.context("messages stopped arriving")
}

/// Reads the topic from its start, one message a call, timed from the first.
pub async fn drain(load: &Load, length: Duration) -> Result<Round> {
    let tally: &'static (AtomicU64, OnceLock<Stopwatch>) = Box::leak(Box::default());
    let ((count, watch), shape) = (tally, load.shape);
    let handler = move |message: Received| async move {
        std::hint::black_box(message.body());
        if shape == Shape::App {
            std::hint::black_box((message.tag(), message.keys().next(), message.property("tenant")));
        }
        watch.get_or_init(Stopwatch::start);
        count.fetch_add(1, Ordering::Relaxed);
        Ok(())
    };
    let is_over =
        |watch: &Stopwatch| watch.began.elapsed() >= length || count.load(Ordering::Relaxed) >= load.backlog;
    let measure = async {
        wait_until(|| watch.get().is_some_and(is_over), length + PATIENCE).await?;
        Ok(watch.wait().stop(count.load(Ordering::Relaxed)))
    };
    if load.work == Work::Pop {
        let builder = PopConsumer::builder(new_group()?).name_server(&load.name_server);
        let consumer =
            builder.subscribe(&load.topic, "*").start_from(StartFrom::First).handler(handler).build()?;
        consumer.start().await?;
        let round = measure.await;
        consumer.shutdown().await?;
        return round;
    }
    let mut builder = consumer(load)?;
    // A proxy takes no start position, and starts a new group at the first message while that is recent.
    if !load.name_server.starts_with("grpc") {
        builder = builder.start_from(StartFrom::First);
    }
    let consumer = builder.handler(handler).build()?;
    consumer.start().await?;
    let round = measure.await;
    consumer.shutdown().await?;
    round
}

/// A consumer that stays up between rounds, and reads from each body when it was due.
pub struct Listener {
    consumer: PushConsumer,
    epoch: Instant,
    latencies: Arc<Mutex<Latencies>>,
}

impl Listener {
    pub async fn start(load: &Load) -> Result<Self> {
        let (epoch, latencies) = (Instant::now(), Arc::new(Mutex::new(Latencies::new())));
        let recorded = latencies.clone();
        let builder = consumer(load)?.handler(move |message: Received| {
            let due = message.body().first_chunk().map_or(0, |nanos| u64::from_be_bytes(*nanos));
            recorded.lock().record(epoch.elapsed().saturating_sub(Duration::from_nanos(due)));
            async { Ok(()) }
        });
        let consumer = builder.build()?;
        consumer.start().await?;
        Ok(Self { consumer, epoch, latencies })
    }

    pub async fn time_deliveries(&self, sender: Arc<Sender>, load: &Load, length: Duration) -> Result<Round> {
        let (watch, epoch) = (Stopwatch::start(), self.epoch);
        let (topic, size, rate) =
            (load.topic.clone(), load.size, load.rate.context("`latency` needs `--rate`")?);
        let send = move |due: Instant| {
            let mut body = ((due - epoch).as_nanos() as u64).to_be_bytes().to_vec();
            body.resize(size.max(8), b'x');
            Ok(sender.producer.try_send(Message::new(&topic, body)).map(drop)?)
        };
        let sent = tokio::task::spawn_blocking(move || on_schedule(rate, length, send)).await??;
        wait_until(|| self.latencies.lock().0.len() >= sent, PATIENCE).await?;
        let latencies = std::mem::replace(&mut *self.latencies.lock(), Latencies::new());
        Ok(latencies.describe(watch.stop(sent)))
    }

    /// Counts the queues that it has, in place of messages.
    pub async fn idle(&self, length: Duration) -> Result<Round> {
        let watch = Stopwatch::start();
        tokio::time::sleep(length).await;
        Ok(watch.stop(self.consumer.assignment().len() as u64))
    }
}
