//! A process with a consumer of each topic. The groups are named after the topics.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use liftmq::*;
use liftmq_remoting::transport::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::network::Host;
use super::plan::{Order, SECOND, Style};
use super::{ORDERED, PLAIN, World};
use crate::history::workload;

/// The first delivery of one message in this many fails.
const FLAKY_EVERY: u64 = 29;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Member {
    pub host: Host,
    consumers: Arc<Mutex<Vec<Consumer>>>,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

#[derive(Clone)]
enum Consumer {
    Push(PushConsumer),
    Pull(PullConsumer),
    Pop(PopConsumer),
}

macro_rules! on_any {
    ($consumer:expr, $name:ident => $call:expr) => {
        match $consumer {
            Consumer::Push($name) => $call,
            Consumer::Pull($name) => $call,
            Consumer::Pop($name) => $call,
        }
    };
}

/// What the handlers of one process share.
#[derive(Clone)]
struct Process {
    world: Arc<World>,
    host: Host,
    client: Client,
    replier: DefaultProducer,
    running_keys: Arc<Mutex<BTreeSet<String>>>,
}

/// A key that is in a call, until this is dropped.
struct RunningKey(Arc<Mutex<BTreeSet<String>>>, String);

impl Drop for RunningKey {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Member {
    /// It goes on trying to start, with newly built consumers, as a supervisor would have it do.
    pub fn spawn(world: &Arc<World>, host: Host, replier: &DefaultProducer) -> Self {
        let (client, running_keys) = (world.client(host), Arc::default());
        let process = Process { world: world.clone(), host, client, replier: replier.clone(), running_keys };
        let (consumers, stop) = (Arc::<Mutex<Vec<Consumer>>>::default(), CancellationToken::new());
        let (started, stopped) = (consumers.clone(), stop.clone());
        let task = tokio::spawn(async move {
            join_all([PLAIN, ORDERED].map(|topic| process.serve(topic, &started, &stopped))).await;
        });
        Self { host, consumers, stop, task }
    }

    pub fn has_started(&self) -> bool {
        self.consumers.lock().len() == 2
    }

    pub fn health(&self) -> Vec<Health> {
        self.consumers
            .lock()
            .iter()
            .map(|consumer| on_any!(consumer, consumer => consumer.health()))
            .collect()
    }

    pub fn buffered_bytes(&self) -> u64 {
        let consumers = self.consumers.lock();
        consumers
            .iter()
            .map(|consumer| on_any!(consumer, consumer => consumer.stats().buffered_bytes()))
            .sum()
    }

    /// Begins a shutdown, whose end the result awaits.
    pub fn stop(self) -> JoinHandle<()> {
        self.stop.cancel();
        self.task
    }
}

macro_rules! reading {
    ($consumer:ident, $process:expr, $topic:expr) => {{
        let (Process { world, host, client, .. }, topic) = ($process, $topic);
        let (journal, Host(host)) = (world.journal.clone(), *host);
        let builder = $consumer::builder(topic)
            .client(client)
            .subscribe(topic, "*")
            .on_event(move |event| journal.lock().event(format_args!("member {host}"), &event));
        let builder =
            if world.plan.is_grpc() { builder } else { builder.start_from(*world.start_from.lock()) };
        world
            .plan
            .settings
            .into_iter()
            .fold(builder, |builder, settings| builder.retry_delay(settings.retry_delay))
    }};
}

macro_rules! owning_queues {
    ($consumer:ident, $process:expr, $topic:expr) => {
        $process.world.plan.settings.into_iter().fold(
            reading!($consumer, $process, $topic),
            |builder, settings| {
                builder
                    .commit_interval(settings.commit_interval)
                    .max_buffered_bytes(settings.max_buffered_bytes)
            },
        )
    };
}

macro_rules! in_order {
    ($builder:expr, $process:expr) => {
        match $process.world.plan.order {
            Order::Queues => $builder.orderly().handler($process.handler()),
            Order::Keys => $builder.orderly_by_key().handler($process.handler()),
            Order::KeysInBatches => $builder
                .orderly_by_key()
                .retry_policy(RetryPolicy::exponential(SECOND / 10, SECOND))
                .batch_handler(8, $process.batch_handler())
                .batch_wait(SECOND / 5),
        }
    };
}

impl Process {
    async fn serve(&self, topic: &str, started: &Mutex<Vec<Consumer>>, stop: &CancellationToken) {
        let journal = &self.world.journal;
        let starting = async {
            loop {
                let consumer = self.build(topic).expect("the settings are valid");
                match on_any!(&consumer, consumer => consumer.start().await) {
                    Ok(()) => return consumer,
                    Err(error) => {
                        journal.lock().trace(format_args!("member {} cannot start: {error}", self.host.0))
                    }
                }
                sleep(SECOND / 2).await;
            }
        };
        let Some(consumer) = stop.run_until_cancelled(starting).await else { return };
        started.lock().push(consumer.clone());
        stop.run_until_cancelled(self.receive(consumer.clone(), topic)).await;
        let began = Instant::now();
        let result = on_any!(&consumer, consumer => consumer.shutdown().await);
        journal.lock().trace(format_args!("member {} has shut down for {topic}: {result:?}", self.host.0));
        if began.elapsed() > SHUTDOWN_TIMEOUT + SECOND / 100 {
            journal.lock().problem(format!("a shutdown took {:?}", began.elapsed()));
        }
    }

    fn build(&self, topic: &str) -> Result<Consumer, Error> {
        let (plan, is_orderly) = (&self.world.plan, topic == ORDERED);
        if plan.style.is_pop() {
            let mut builder =
                plan.settings.into_iter().fold(reading!(PopConsumer, self, topic), |builder, settings| {
                    builder.invisible_time(settings.invisible_time).concurrency(settings.concurrency.max(20))
                });
            if is_orderly {
                builder = in_order!(builder, self);
            } else if !self.receives(topic) {
                builder = builder.handler(self.handler());
            }
            return builder.build().map(Consumer::Pop);
        }
        if self.receives(topic) {
            return owning_queues!(PullConsumer, self, topic).build().map(Consumer::Pull);
        }
        let builder =
            plan.settings.into_iter().fold(owning_queues!(PushConsumer, self, topic), |builder, settings| {
                let tuning = serde_json::json!({ "invisible_time": format!("{}ms", settings.invisible_time.as_millis()) });
                let builder = builder.tuning(&serde_json::from_value(tuning).expect("it is a setting"));
                builder.concurrency(settings.concurrency).lock_lease(settings.lock_lease)
            });
        let (builder, handler) = (builder.handler(self.handler()), self.handler());
        let builder = match plan.style {
            _ if is_orderly => in_order!(builder, self),
            Style::Broadcast => builder.broadcast(),
            Style::Batches => {
                builder.batch_handler(8, move |messages| join_all(messages.into_iter().map(&handler)))
            }
            _ => builder,
        };
        builder.build().map(Consumer::Push)
    }

    /// Whether the application asks for the topic's messages, rather than giving a handler.
    fn receives(&self, topic: &str) -> bool {
        topic == PLAIN && matches!(self.world.plan.style, Style::Pull { .. } | Style::PopReceive)
    }

    async fn receive(&self, consumer: Consumer, topic: &str) {
        match consumer {
            Consumer::Pull(mut consumer) => {
                let commits_each = self.world.plan.style == Style::Pull { commits_each: true };
                while let Some(message) = consumer.receive().await {
                    // One that is dropped comes again.
                    if self.handle(&message).await.is_ok() {
                        message.ack();
                    }
                    if commits_each {
                        // It does not wait for long, or a dead broker's queue would hold up the rest.
                        let _committed = tokio::time::timeout(SECOND / 50, consumer.commit()).await;
                    }
                }
            }
            Consumer::Pop(consumer) if self.receives(topic) => loop {
                let Ok(messages) = consumer.receive(16, 10 * SECOND).await else {
                    sleep(SECOND / 10).await;
                    continue;
                };
                let mut handled = Vec::new();
                for message in messages {
                    match self.handle(&message).await {
                        Ok(()) => handled.push(message),
                        Err(reject) => drop(tokio::spawn(message.reject(reject))),
                    }
                }
                let consumer = consumer.clone();
                tokio::spawn(async move { consumer.ack_all(handled).await });
            },
            _ => std::future::pending().await,
        }
    }

    fn handler(&self) -> impl Fn(Received) -> BoxFuture<'static, Result<(), Reject>> + Send + Sync + use<> {
        let process = Arc::new(self.clone());
        move |message| {
            let process = process.clone();
            Box::pin(async move { process.handle(&message).await })
        }
    }

    /// Handles a batch's messages one after another, and none that follows a failure of its key.
    fn batch_handler(
        &self,
    ) -> impl Fn(Vec<Received>) -> BoxFuture<'static, Vec<Result<(), Reject>>> + Send + Sync + use<> {
        let process = Arc::new(self.clone());
        move |messages| {
            let process = process.clone();
            Box::pin(async move {
                let _running = Vec::from_iter(
                    messages.iter().filter_map(|message| process.begin_call(message, &messages)),
                );
                process.take_time().await;
                let mut failed = Vec::new();
                let each = |message| {
                    let lane = (Received::queue(message), message.order_key());
                    let result =
                        if failed.contains(&lane) { Err(Reject::retry()) } else { process.note(message) };
                    result.inspect_err(|_| failed.push(lane))
                };
                messages.iter().map(each).collect()
            })
        }
    }

    /// Reports a second call for a key in this process. None unless `message` is its key's first of the `call`.
    fn begin_call(&self, message: &Received, call: &[Received]) -> Option<RunningKey> {
        let lane = |message: &Received| Some(format!("key {} of {}", message.order_key()?, message.queue()));
        let key = lane(message)?;
        call.iter()
            .find(|first| lane(first).as_ref() == Some(&key))
            .filter(|first| std::ptr::eq(*first, message))?;
        if !self.running_keys.lock().insert(key.clone()) {
            self.world.journal.lock().problem(format!("member {} has two calls for {key}", self.host.0));
        }
        Some(RunningKey(self.running_keys.clone(), key))
    }

    async fn handle(&self, message: &Received) -> Result<(), Reject> {
        let _running = self.begin_call(message, std::slice::from_ref(message));
        self.take_time().await;
        self.note(message)
    }

    async fn take_time(&self) {
        let world = &self.world;
        let time = world.plan.handler_time.max(*world.handler_time.lock());
        if !time.is_zero() {
            sleep(time).await;
        }
    }

    fn note(&self, message: &Received) -> Result<(), Reject> {
        let world = &self.world;
        // A killed process lives on here, cut off from the network, and must have no effect.
        if world.network.is_killed(self.host) {
            return Err(Reject::retry());
        }
        let accepts = message.reconsume_times() > 0 || workload::number_of(message.body()) % FLAKY_EVERY != 3;
        world.journal.lock().delivered(format_args!("member {}", self.host.0), message, accepts);
        if message.expects_reply() {
            drop(self.replier.try_send(Message::reply_to(message, "done")));
        }
        if accepts { Ok(()) } else { Err(Reject::retry()) }
    }
}
