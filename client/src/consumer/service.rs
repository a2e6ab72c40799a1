//! A running consumer: its parts, and how it starts and ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use liftmq_remoting::protocol::command::ConsumerData;
use liftmq_remoting::transport::BoxFuture;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::operator::Operator;
use crate::consumer::deliver::Deliverer;
use crate::consumer::group::Group;
use crate::consumer::handle::Workers;
use crate::consumer::shared::SharedDeliverer;
use crate::consumer::source::leases::{LeaseSource, LeaseTask};
use crate::consumer::source::queues::{QueueSource, Rebalancer};
use crate::instance::{Lifecycle, Member, Registration, Role};
use crate::model::{ConsumerStats, Error, ErrorKind, Filter, Health, Lag, Problem, Result};
use crate::observe::{ConsumeObserver, LagMeter, Reporter};
use crate::settings::ConsumerConfig;
use crate::support::clock;

/// The most of a shutdown's time that is kept back from handlers, for committing and leaving.
const TIME_TO_LEAVE: Duration = Duration::from_secs(1);

const LAG_INTERVAL: Duration = Duration::from_secs(5);

/// What the clones of a handle share.
pub(crate) struct Service {
    pub config: Arc<ConsumerConfig>,
    pub lifecycle: Lifecycle<Consumer>,
}

impl Service {
    pub fn new(config: Arc<ConsumerConfig>) -> Arc<Self> {
        Arc::new(Self { config, lifecycle: Lifecycle::new("consumer") })
    }

    pub async fn start(&self) -> Result<()> {
        self.lifecycle.start(|stop| Consumer::open(self.config.clone(), stop)).await
    }

    pub async fn shutdown(&self) -> Result<()> {
        let ending = self.lifecycle.shutdown();
        if let Some(consumer) = self.lifecycle.started() {
            consumer.deliverer.close();
        }
        ending.await
    }
}

pub(crate) enum Source {
    Queues(Arc<QueueSource>),
    Leases(Arc<LeaseSource>),
}

/// The part of a source that runs on the consumer's own task.
enum SourceTask {
    Queues(Rebalancer),
    Leases(LeaseTask),
}

pub(crate) struct Consumer {
    pub group: Arc<Group>,
    pub deliverer: Arc<SharedDeliverer>,
    pub source: Source,
    pub workers: Arc<Workers>,
    pub operator: Operator,
}

impl Consumer {
    async fn open(
        config: Arc<ConsumerConfig>,
        stop: CancellationToken,
    ) -> Result<(Arc<Self>, BoxFuture<'static, Result<()>>)> {
        let ConsumerConfig { settings, listener, options } = &*config;
        let registration = Registration::acquire(settings, Role::Consumer(options.group.clone()))?;
        let (reporter, events) = listener.open();
        let observer = ConsumeObserver::new(
            &settings.observation,
            registration.instance.tracer(),
            settings.namespace.unwrap(&options.group),
        );
        let group = Arc::new(Group::new(config.clone(), &registration, reporter.clone()).await?);
        // The group's own settings may have changed the options.
        let config = group.config.clone();
        let deliverer = Arc::new(SharedDeliverer::new(&config.options, observer.meter(), reporter));
        let source = match config.options.is_leased {
            true => {
                Source::Leases(Arc::new(LeaseSource::new(group.clone(), deliverer.clone(), stop.clone())))
            }
            false => Source::Queues(Arc::new(QueueSource::new(group.clone(), deliverer.clone()))),
        };
        group.options().warning.iter().for_each(|warning| group.reporter.error(warning.clone()));
        let workers = Arc::new(Workers {
            threads: TaskTracker::new(),
            config,
            deliverer: deliverer.clone(),
            observer,
            dropped_calls: AtomicUsize::new(0),
        });
        let consumer = Arc::new_cyclic(|consumer| Self {
            group,
            deliverer,
            source,
            workers,
            operator: Operator::new(consumer.clone()),
        });
        consumer.group.join(&registration, consumer.clone()).await?;
        let mut source_task = match &consumer.source {
            Source::Queues(queues) => {
                let mut rebalancer = Rebalancer::new(queues.clone());
                rebalancer.round().await;
                SourceTask::Queues(rebalancer)
            }
            Source::Leases(leases) => {
                let mut task = LeaseTask::new(leases.clone());
                tokio::select! {
                    biased;
                    started = leases.first_receives() => started?,
                    () = task.run() => {}
                }
                SourceTask::Leases(task)
            }
        };

        let (running, lag_meter) = (consumer.clone(), consumer.workers.observer.lag_meter());
        let task = events.beside(async move {
            let mut tasks = running.workers.spawn();
            tasks.spawn(running.deliverer.clone().run_timer());
            if cfg!(feature = "metrics") && running.group.has_offsets() {
                tasks.spawn(
                    stop.clone().run_until_cancelled_owned(running.clone().export_lag(lag_meter)).map(drop),
                );
            }
            match &mut source_task {
                SourceTask::Queues(rebalancer) => stop.run_until_cancelled(rebalancer.run()).await,
                SourceTask::Leases(task) => {
                    let both = futures_util::future::join(task.run(), running.group.keep_lite_topics());
                    stop.run_until_cancelled(both.map(drop)).await
                }
            };
            let deadline = clock::deadline(running.group.options().shutdown_timeout);
            let ending = running.wind_down(source_task, tasks, deadline).await;
            registration.release(deadline).await;
            ending
        });
        Ok((consumer, Box::pin(task)))
    }

    /// Stops delivering, lets running calls finish, and has the source give up what it holds.
    async fn wind_down(
        &self,
        mut source_task: SourceTask,
        mut tasks: JoinSet<()>,
        deadline: Instant,
    ) -> Result<()> {
        let (options, dropped_calls) = (self.group.options(), &self.workers.dropped_calls);
        self.deliverer.close();
        let released = async {
            match &mut source_task {
                SourceTask::Queues(rebalancer) => rebalancer.release_all().await,
                SourceTask::Leases(task) => {
                    tokio::join!(self.group.leave_lite_topics(), task.release_all());
                    Ok(())
                }
            }
        };
        let cut_off_at = deadline - TIME_TO_LEAVE.min(options.shutdown_timeout / 4);
        let cut_off = async {
            tokio::time::sleep_until(cut_off_at).await;
            tasks.shutdown().await;
            // A blocking handler's thread cannot be stopped, and its queue must stay locked while it runs.
            self.workers.threads.close();
            self.workers.threads.wait().await;
            let abandoned = self.deliverer.with(Deliverer::abandon_calls);
            if options.handlers.is_some() {
                dropped_calls.fetch_add(abandoned, Ordering::Relaxed);
            }
            std::future::pending().await
        };
        let undone = if options.is_leased {
            "all messages were acknowledged or given back"
        } else {
            "all offsets were committed"
        };
        let released = async {
            tokio::select! {
                biased;
                released = released => released,
                never = cut_off => never,
                () = tokio::time::sleep_until(deadline) => {
                    Err(Error::new(ErrorKind::Timeout, format!("the shutdown's deadline passed before {undone}")))
                }
            }
        };
        let (released, ()) = tokio::join!(released, self.operator.close(cut_off_at));
        let _ = tokio::time::timeout_at(deadline, tasks.shutdown()).await;
        let _ = tokio::time::timeout_at(deadline, self.group.offsets.close()).await;
        released?;
        match dropped_calls.load(Ordering::Relaxed) {
            0 => Ok(()),
            count => {
                let text = format!(
                    "{count} handler calls did not end in time and were dropped; their messages will come again"
                );
                Err(Error::new(ErrorKind::Timeout, text))
            }
        }
    }

    /// Fails if `what` cannot be done, as this consumer cannot see its group's offsets.
    pub fn require_offsets(&self, what: &str) -> Result<()> {
        self.refuse_for_lite(what)?;
        if self.group.has_offsets() { Ok(()) } else { Err(Error::needs_remoting(what)) }
    }

    fn refuse_for_lite(&self, what: &str) -> Result<()> {
        let refusal =
            |_| Err(Error::new(ErrorKind::Unsupported, format!("{what} does not work with lite topics")));
        self.group.lite.as_ref().map_or(Ok(()), refusal)
    }

    /// For the handles of push and pull consumers that own queues.
    pub fn queues(&self) -> &QueueSource {
        let Source::Queues(queues) = &self.source else { unreachable!("a POP consumer owns no queues") };
        queues
    }

    /// For the handle of a POP consumer.
    pub fn leases(&self) -> &LeaseSource {
        let Source::Leases(leases) = &self.source else { unreachable!("only a POP consumer has leases") };
        leases
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.deliverer.with(|deliverer| deliverer.set_paused(is_paused));
        if let Source::Leases(leases) = &self.source {
            leases.update_queues();
        }
    }

    pub fn stats(&self) -> ConsumerStats {
        self.deliverer.with(|deliverer| deliverer.stats)
    }

    pub fn health(&self) -> Health {
        let mut health = self.group.instance.health(self);
        match &self.source {
            Source::Queues(queues) => queues.add_problems(&mut health),
            Source::Leases(leases) => leases.add_problems(&mut health),
        }
        let (routes, namespace) = (&self.group.instance.routes, &self.group.config.settings.namespace);
        let unsynced = self.group.lite.iter().filter(|lite| lite.is_failing());
        health.add_failing(unsynced.map(|lite| namespace.unwrap(&lite.topic)));
        let missing = self.topics().into_iter().filter(|topic| {
            !self.group.is_retry_topic(topic)
                && routes.cached(topic).is_none_or(|route| route.readable.is_empty())
        });
        health
            .other_problems
            .extend(missing.map(|topic| Problem::MissingTopic { topic: namespace.unwrap(&topic) }));
        health.other_problems.extend(self.deliverer.with(|deliverer| deliverer.problems(Instant::now())));
        health
    }

    /// The error is for a broker that had to be asked, and whose queues are left out of the count.
    pub async fn lag(&self) -> (Lag, Result<()>) {
        let standings = match &self.source {
            Source::Queues(queues) => queues.standings(),
            Source::Leases(leases) => leases.standings(),
        };
        self.group.total_lag(standings).await
    }

    async fn export_lag(self: Arc<Self>, meter: LagMeter) {
        loop {
            tokio::time::sleep(LAG_INTERVAL).await;
            let (lag, result) = self.lag().await;
            meter.export(lag, result.is_ok());
        }
    }

    pub async fn subscribe(&self, topic: &str, filter: &Filter) -> Result<()> {
        self.refuse_for_lite("`subscribe`")?;
        if !self.chosen_topics().is_empty() {
            return Err(Error::invalid(
                "a consumer with assigned queues cannot also subscribe; assign none first",
            ));
        }
        let (topic, replaced) = self.group.subscribe(topic, filter).await?;
        self.apply_subscriptions().await;
        if let Source::Leases(leases) = &self.source
            && let Err(error) = leases.first_receives().await
        {
            self.group.set_subscription(&topic, replaced);
            leases.update_queues();
            return Err(error);
        }
        Ok(())
    }

    pub async fn unsubscribe(&self, topic: &str) -> Result<()> {
        self.refuse_for_lite("`unsubscribe`")?;
        self.group.set_subscription(&self.group.config.settings.namespace.topic(topic)?, None);
        self.apply_subscriptions().await;
        self.group.leave_if_unsubscribed().await;
        Ok(())
    }

    async fn apply_subscriptions(&self) {
        match &self.source {
            Source::Queues(queues) => queues.next_round().await,
            Source::Leases(leases) => leases.update_queues(),
        }
    }

    fn chosen_topics(&self) -> Vec<String> {
        match &self.source {
            Source::Queues(queues) => queues.chosen_topics(),
            Source::Leases(_) => Vec::new(),
        }
    }
}

impl Member for Consumer {
    fn reporter(&self) -> &Reporter {
        &self.group.reporter
    }

    fn topics(&self) -> Vec<String> {
        [self.group.topics(), self.chosen_topics()].concat()
    }

    fn consumer_data(&self) -> Option<ConsumerData> {
        self.group.consumer_data()
    }

    fn route_changed(&self, topic: &str) {
        self.group.lite.iter().filter(|lite| lite.topic == topic).for_each(|lite| lite.sync_soon());
        match &self.source {
            Source::Queues(queues) if queues.subscription(topic).is_some() => queues.rebalance_soon(),
            Source::Leases(leases) if self.group.subscription(topic).is_some() => leases.update_queues(),
            _ => {}
        }
    }

    fn uses_lite_topics(&self) -> bool {
        self.group.lite.is_some()
    }

    fn lite_topic_taken(&self, name: &str) {
        self.group.lite_topic_taken(name);
    }

    fn rebalance(&self) {
        self.group.lite.iter().for_each(|lite| lite.sync_soon());
        if let Source::Queues(queues) = &self.source {
            queues.rebalance_soon();
        }
    }

    fn handler(&self) -> Option<&dyn liftmq_remoting::transport::Handler> {
        Some(&self.operator)
    }
}
