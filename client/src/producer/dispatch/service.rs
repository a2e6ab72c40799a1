//! A running producer: what its senders and its dispatcher share, and how it starts and ends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use liftmq_remoting::transport::{BoxFuture, Handler};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::compress::Compressor;
use super::{Dispatcher, Signal, callback};
use crate::instance::{Instance, Member, Registration, Role, Routes};
use crate::model::{Broker, Error, ErrorKind, Health, Result, Route};
use crate::observe::{Reporter, SendObserver, UnwatchedFailures};
use crate::producer::outbox::{Outbox, Target, Topic};
use crate::producer::transaction::Checks;
use crate::settings::ProducerConfig;
use crate::support::{Mutex, clock};

const FIRST_LOOKUP_RETRY: Duration = Duration::from_millis(50);
const LONGEST_LOOKUP_RETRY: Duration = Duration::from_millis(500);

pub(crate) struct Producer {
    pub config: Arc<ProducerConfig>,
    pub instance: Arc<Instance>,
    pub reporter: Reporter,
    pub outbox: Mutex<Outbox>,
    /// Wakes the dispatcher for something new in the outbox.
    pub news: Arc<Notify>,
    pub compressor: Compressor,
    /// Wakes senders and flushes when sends have ended.
    pub room: Notify,
    /// Bounded by the windows: it carries one reply for each request in flight.
    pub signals: mpsc::UnboundedSender<Signal>,
    pub callbacks: mpsc::Sender<callback::Job>,
    /// Callbacks of accepted sends that have not returned yet.
    pub pending_callbacks: AtomicUsize,
    /// The reply topics of the clusters that requests have gone to.
    pub reply_topics: Mutex<BTreeSet<String>>,
    pub has_sent_to_lite_topic: AtomicBool,
    /// Cancelled once the last send has ended.
    pub ended: CancellationToken,
    pub observer: Arc<SendObserver>,
    checks: Option<Checks>,
    unwatched: Arc<UnwatchedFailures>,
}

impl Producer {
    pub async fn open(
        config: Arc<ProducerConfig>,
        stop: CancellationToken,
    ) -> Result<(Arc<Self>, BoxFuture<'static, Result<()>>)> {
        let registration = Registration::acquire(&config.settings, Role::Producer(config.group.clone()))?;
        let (reporter, events) = config.listener.open();
        let (signals, signal_receiver) = mpsc::unbounded_channel();
        let (callbacks, jobs) = mpsc::channel(callback::BACKLOG);
        let observer = Arc::new(SendObserver::new(
            &config.settings.observation,
            registration.instance.tracer(),
            config.settings.namespace.unwrap(&config.group),
        ));
        let unwatched = Arc::new(UnwatchedFailures::new(reporter.clone(), observer.clone()));
        let (checks, check_runner) = config.checker.clone().map(Checks::open).unzip();
        let news = Arc::<Notify>::default();
        let producer = Arc::new(Self {
            instance: registration.instance.clone(),
            outbox: Mutex::new(Outbox::new(config.options.clone(), unwatched.clone())),
            compressor: Compressor::new(news.clone()),
            news,
            room: Notify::new(),
            config,
            reporter,
            signals,
            callbacks,
            pending_callbacks: AtomicUsize::new(0),
            reply_topics: Mutex::default(),
            has_sent_to_lite_topic: AtomicBool::new(false),
            ended: CancellationToken::new(),
            observer,
            checks,
            unwatched,
        });
        registration.register(producer.clone());
        try_join_all(producer.config.options.topics.iter().map(|topic| producer.declare(topic).boxed()))
            .await?;

        let (dispatcher, running) = (Dispatcher::new(producer.clone(), signal_receiver), producer.clone());
        let task = events.beside(async move {
            let drained = running.ended.clone();
            let checking = check_runner.map(|runner| {
                tokio::spawn(runner.run(running.instance.clone(), running.reporter.clone(), drained.clone()))
            });
            let callbacks = tokio::spawn(callback::run(jobs, running.clone()));
            let drained = drained.drop_guard();
            let deadline = dispatcher.run(stop).await;
            drop(drained);
            let _ = tokio::time::timeout_at(deadline, callbacks).await;
            if let Some(checking) = checking {
                let _ = tokio::time::timeout_at(deadline, checking).await;
            }
            registration.release(deadline).await;
            callback::check_all_ran(
                running.pending_callbacks.load(Ordering::Relaxed),
                running.unwatched.settle(),
            )
        });
        Ok((producer, Box::pin(task)))
    }

    /// Finds a topic's route and sends its masters a heartbeat. It fails if none of them answers.
    async fn declare(&self, name: &str) -> Result<()> {
        let mut topic = Topic::new(name, &self.config.settings.namespace, &self.config.group)?;
        let route = self.find_route(&topic.wire_name).await?;
        topic.adopt_queues(&route, Instant::now());
        topic.route = Some(route.clone());
        self.outbox.lock().topics().insert(topic);
        self.instance.announce_to(&route.brokers, None).await
    }

    /// The topic's route or, where brokers create topics on a first send, the one that it will have.
    pub async fn find_route(&self, wire_topic: &str) -> Result<Arc<Route>> {
        let queues = self.config.options.auto_create_queues;
        match self.instance.routes.get(wire_topic).await {
            Err(missing)
                if missing.kind() == ErrorKind::NoRoute && queues > 0 && !self.config.options.is_grpc() =>
            {
                let template = self.instance.routes.template(wire_topic, queues.into()).await;
                template.map_err(|error| if is_outage(&error) { error } else { missing })
            }
            found => found,
        }
    }

    /// Like [`find_route`](Self::find_route), but waits out an outage of the name servers for as long
    /// as `is_wanted`, which is shown each failure.
    pub async fn await_route(
        &self,
        wire_topic: &str,
        is_wanted: impl Fn(&Error) -> bool,
    ) -> Result<Arc<Route>> {
        let mut failures = 0;
        loop {
            match self.find_route(wire_topic).await {
                Err(error) if is_outage(&error) && is_wanted(&error) => failures += 1,
                result => return result,
            }
            tokio::time::sleep(clock::backoff(FIRST_LOOKUP_RETRY, LONGEST_LOOKUP_RETRY, failures)).await;
        }
    }

    pub fn health(&self) -> Health {
        let (mut health, now) = (self.instance.health(self), Instant::now());
        let mut outbox = self.outbox.lock();
        let failing = outbox.topics().iter().filter(|topic| topic.is_failing(now));
        health.add_failing(failing.map(|topic| topic.name.to_string()));
        health
    }

    pub async fn flush(&self) -> Result<()> {
        let mark = self.outbox.lock().mark();
        loop {
            let room = self.room.notified();
            if self.outbox.lock().has_ended_before(mark) {
                return self.unwatched.settle();
            }
            room.await;
        }
    }

    pub fn close_intake(&self) {
        self.outbox.lock().close_intake();
        self.room.notify_waiters();
    }
}

/// Whether a look-up failed for want of a working name server, rather than by its answer.
pub(crate) fn is_outage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NoNameServer | ErrorKind::Busy | ErrorKind::Refused)
}

impl Member for Producer {
    fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    fn topics(&self) -> Vec<String> {
        let mut topics = Vec::from_iter(self.reply_topics.lock().iter().cloned());
        topics.extend(self.outbox.lock().topics().iter().map(|topic| topic.wire_name.to_string()));
        topics
    }

    /// Beyond the instance's routes, a producer has those of topics that it is about to create,
    /// and messages for queues that have left their route.
    fn brokers(&self, routes: &Routes) -> Vec<Arc<Broker>> {
        let mut brokers = Vec::new();
        for route in self.reply_topics.lock().iter().filter_map(|topic| routes.cached(topic)) {
            brokers.extend(route.brokers.iter().cloned());
        }
        for topic in self.outbox.lock().topics().iter() {
            brokers.extend(topic.route.iter().flat_map(|route| route.brokers.clone()));
            brokers.extend(topic.lanes.iter().filter_map(|lane| match &lane.target {
                Target::Queue(queue, _) if lane.load.messages > 0 => Some(queue.host().clone()),
                _ => None,
            }));
        }
        brokers
    }

    fn uses_lite_topics(&self) -> bool {
        self.has_sent_to_lite_topic.load(Ordering::Relaxed)
    }

    fn handler(&self) -> Option<&dyn Handler> {
        self.checks.as_ref().map(|checks| checks as _)
    }

    #[cfg(feature = "grpc")]
    fn check_transaction(&self, record: liftmq_remoting::protocol::Record, proxy: &Arc<str>, id: String) {
        if let Some(checks) = &self.checks {
            checks.take_from_proxy(record, proxy, id, &self.config.group);
        }
    }

    fn route_changed(&self, topic: &str) {
        let _ = self.signals.send(Signal::RouteChanged(topic.to_owned()));
    }
}
