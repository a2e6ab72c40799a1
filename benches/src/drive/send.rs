use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::ThreadTime;
use liftmq::{DefaultProducer, Delivery, Message};
use tokio::task::JoinSet;

use super::{Latencies, Load, Mode, Round, Stopwatch, on_schedule};
use crate::shape::Shape;

const DELIVERIES_KEPT: usize = 16_384;
const KEYS_PER_TASK: u64 = 1 << 24;
const SENDS_PER_CLOCK_READ: usize = 64;

pub struct Sender {
    pub producer: DefaultProducer,
    topics: Vec<String>,
    deliveries_kept: usize,
    /// One array for all messages, as in the other drivers.
    body: &'static [u8],
    shape: Shape,
    next_key: AtomicU64,
}

impl Sender {
    pub fn new(producer: DefaultProducer, load: &Load) -> Result<Self> {
        let name = |index| if index == 0 { load.topic.clone() } else { format!("{}-{index}", load.topic) };
        Ok(Self {
            producer,
            topics: (0..load.topics).map(name).collect(),
            deliveries_kept: load.in_flight.unwrap_or(DELIVERIES_KEPT),
            body: load.read_body()?.leak(),
            shape: load.shape,
            next_key: AtomicU64::new(0),
        })
    }

    fn messages(&self) -> impl FnMut() -> Message {
        let mut topics = self.topics.iter().cycle();
        let mut key = self.next_key.fetch_add(KEYS_PER_TASK, Ordering::Relaxed);
        move || {
            key += 1;
            self.shape.dress(Message::new(topics.next().expect("there is a topic"), self.body), key)
        }
    }

    pub async fn round(self: Arc<Self>, load: &Load, length: Duration) -> Result<Round> {
        let watch = Stopwatch::start();
        let until = watch.began + length;
        if let Some(rate) = load.rate {
            let latencies = self.scheduled(load.clone(), rate, length).await?;
            return Ok(latencies.describe(watch.stop(latencies.0.len())));
        }
        if load.compress {
            let (mut sending, mut longest) =
                (pin!(self.pipelined(until, |message, _| message)), Duration::ZERO);
            let timed = poll_fn(|cx| {
                let (began, poll) = (ThreadTime::now(), sending.as_mut().poll(cx));
                longest = longest.max(began.elapsed());
                poll
            });
            let round = watch.stop(timed.await?);
            return Ok(Round { longest_poll_us: Some(longest.as_secs_f64() * 1e6), ..round });
        }
        let count = match load.mode {
            Mode::Async | Mode::Unbatched => self.pipelined(until, |message, _| message).await?,
            Mode::Ordered => {
                self.pipelined(until, |message, index| message.order_key(index as i32 % load.keys)).await?
            }
            Mode::Oneway => self.oneway(until).await?,
            Mode::Sync => {
                let callers: JoinSet<_> =
                    (0..load.threads).map(|_| self.clone().one_at_a_time(until)).collect();
                callers.join_all().await.into_iter().sum::<Result<u64>>()?
            }
        };
        Ok(watch.stop(count))
    }

    /// What a sending task spends before the producer has the message.
    #[cfg_attr(not(feature = "full"), allow(unused_variables))]
    pub fn build_only(&self, load: &Load, length: Duration) -> Round {
        let (mut next, mut built, watch) = (self.messages(), 0, Stopwatch::start());
        #[cfg(feature = "full")]
        let tracer = load.sample_one_in.map(|_| opentelemetry::global::tracer("bench"));
        while built % SENDS_PER_CLOCK_READ != 0 || watch.began.elapsed() < length {
            let message = std::hint::black_box(next());
            #[cfg(feature = "full")]
            tracer.iter().for_each(|tracer| super::telemetry::least_span(tracer, message.topic()));
            drop(message);
            built += 1;
        }
        watch.stop(built as u64)
    }

    async fn pipelined(&self, until: Instant, amend: impl Fn(Message, u64) -> Message) -> Result<u64> {
        let (mut next, mut sent) = (self.messages(), 0);
        let mut deliveries = VecDeque::<Delivery>::with_capacity(self.deliveries_kept);
        while Instant::now() < until {
            for _ in 0..SENDS_PER_CLOCK_READ {
                if deliveries.len() == self.deliveries_kept {
                    deliveries.pop_front().expect("it is full").await?;
                }
                deliveries.push_back(self.producer.send_async(amend(next(), sent)).await?);
                sent += 1;
            }
        }
        for delivery in deliveries {
            delivery.await?;
        }
        Ok(sent)
    }

    async fn oneway(&self, until: Instant) -> Result<u64> {
        let (mut next, mut sent) = (self.messages(), 0);
        while sent % SENDS_PER_CLOCK_READ != 0 || Instant::now() < until {
            self.producer.send_oneway(next()).await?;
            sent += 1;
        }
        self.producer.flush().await?;
        Ok(sent as u64)
    }

    async fn one_at_a_time(self: Arc<Self>, until: Instant) -> Result<u64> {
        let (mut next, mut sent) = (self.messages(), 0);
        while Instant::now() < until {
            self.producer.send(next()).await?;
            sent += 1;
        }
        Ok(sent)
    }

    /// Times each send until its result or, when oneway, until it is accepted.
    async fn scheduled(self: Arc<Self>, load: Load, rate: u32, length: Duration) -> Result<Latencies> {
        let (sent, mut deliveries) = tokio::sync::mpsc::unbounded_channel();
        let runtime = tokio::runtime::Handle::current();
        let schedule = tokio::task::spawn_blocking(move || {
            let (mut next, mut keys) = (self.messages(), (0..load.keys).cycle());
            on_schedule(rate, length, |due| {
                let mut delivery = None;
                match load.mode {
                    Mode::Sync => drop(runtime.block_on(self.producer.send(next()))?),
                    Mode::Oneway => runtime.block_on(self.producer.send_oneway(next()))?,
                    Mode::Ordered => {
                        delivery = Some(self.producer.try_send(next().order_key(keys.next().unwrap_or(0)))?)
                    }
                    Mode::Async | Mode::Unbatched => delivery = Some(self.producer.try_send(next())?),
                }
                Ok(sent.send((due, delivery.ok_or_else(|| due.elapsed())))?)
            })
        });
        let mut latencies = Latencies::new();
        while let Some((due, pending)) = deliveries.recv().await {
            latencies.record(match pending {
                Ok(delivery) => delivery.await.map(|_| due.elapsed())?,
                Err(took) => took,
            });
        }
        schedule.await??;
        Ok(latencies)
    }
}
