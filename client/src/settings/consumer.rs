//! The settings of all three consumers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{Settings, positive};
use crate::model::{
    Allocator, Average, Classifier, Error, ErrorKind, Filter, GroupPolicy, Handlers, Listener, Received,
    Reject, Result, RetryPolicy, StartFrom, Subscription, check_lite_topic, hash_key,
};

const MEBIBYTE: usize = 1024 * 1024;
const MAX_CONCURRENCY: usize = 65_536;
const DEFAULT_MAX_RETRIES: u32 = 16;
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    Push,
    Pull,
    Pop,
}

#[derive(Clone)]
pub(crate) struct ConsumerOptions {
    pub style: Style,
    /// Whether messages are popped, rather than pulled from queues that the consumer owns.
    pub is_leased: bool,
    /// The last setting given that needs queues' offsets or a list of members. gRPC and lite topics have neither.
    pub remoting_setting: Option<&'static str>,
    pub group: String,
    pub subscriptions: Vec<(String, Filter)>,
    /// A topic of type `LITE`, and the lite topics within it to start with.
    pub lite: Option<(String, Vec<String>)>,
    pub strict_subscriptions: bool,
    pub start_from: StartFrom,
    pub allocator: Arc<dyn Allocator>,
    pub broadcast: bool,
    pub offset_file: Option<PathBuf>,
    pub commits_to_broker: bool,
    pub commit_interval: Option<Duration>,
    pub orderly: bool,
    /// Set if an orderly consumer keeps the order of each key, rather than of each queue.
    pub key_of: Option<Classifier<u64>>,
    pub max_span: usize,
    pub lock_lease: Duration,
    pub handlers: Option<Handlers>,
    /// A likely mistake that cannot fail `build`, as programs of 0.1.0 must still build.
    pub warning: Option<Error>,
    pub concurrency: usize,
    pub handler_timeout: Duration,
    pub grace: Duration,
    pub rate_limit: Option<u32>,
    pub max_retries: Option<u32>,
    pub retry_delay: Option<Duration>,
    pub retry_policy: Option<RetryPolicy>,
    /// Over gRPC, the group's, unless the application has set waits of its own.
    pub group_retry_policy: Option<RetryPolicy>,
    pub max_buffered_bytes: usize,
    pub max_body_size: usize,
    pub invisible_time: Duration,
    pub auto_extend: bool,
    pub shutdown_timeout: Duration,
}

/// Checked options, with the group under its wire name.
#[derive(Clone)]
pub(crate) struct ConsumerConfig {
    pub settings: Settings,
    pub listener: Listener,
    pub options: ConsumerOptions,
}

impl ConsumerOptions {
    pub fn new(style: Style, group: String) -> Self {
        Self {
            style,
            is_leased: style == Style::Pop,
            remoting_setting: None,
            group,
            subscriptions: Vec::new(),
            lite: None,
            strict_subscriptions: false,
            start_from: StartFrom::Last,
            allocator: Arc::new(Average),
            broadcast: false,
            offset_file: None,
            commits_to_broker: true,
            commit_interval: None,
            orderly: false,
            key_of: None,
            max_span: 10_000,
            lock_lease: Duration::from_secs(30),
            handlers: None,
            warning: None,
            concurrency: 20,
            handler_timeout: Duration::from_secs(15 * 60),
            grace: Duration::from_secs(if style == Style::Pull { 2 } else { 10 }),
            rate_limit: None,
            max_retries: None,
            retry_delay: None,
            retry_policy: None,
            group_retry_policy: None,
            max_buffered_bytes: 32 * MEBIBYTE,
            max_body_size: 16 * MEBIBYTE,
            invisible_time: Duration::from_secs(60),
            auto_extend: true,
            shutdown_timeout: Duration::from_secs(30),
        }
    }

    /// The redeliveries after which a message is dead-lettered, if there is such a limit.
    pub fn retry_limit(&self) -> Option<u32> {
        let has_default = !self.orderly && self.style != Style::Pull;
        self.max_retries.or(has_default.then_some(DEFAULT_MAX_RETRIES))
    }

    pub fn first_retry_delay(&self) -> Duration {
        self.retry_delay.unwrap_or(DEFAULT_RETRY_DELAY)
    }

    pub fn order_by_key(&mut self) {
        self.orderly = true;
        self.key_of = Some(Arc::new(|message| hash_key(message.order_key())));
    }

    /// Over gRPC, order and the limit of retries are the group's, and the proxy enforces both.
    pub fn follow(&mut self, group: GroupPolicy) -> Result<()> {
        let refuse = |text: String| Err(Error::new(ErrorKind::Unsupported, text));
        let name = &self.group;
        if self.orderly && !group.is_fifo && self.lite.is_none() {
            return refuse(format!(
                "over gRPC, only a FIFO group gets messages in order; set `consumeMessageOrderly` on group \
                 {name}, or use remoting"
            ));
        }
        if let Some((ours, theirs)) =
            self.max_retries.zip(group.max_retries).filter(|(ours, theirs)| ours > theirs)
        {
            return refuse(format!(
                "`max_retries` is {ours}, but over gRPC the proxy makes a dead letter after {theirs}; raise \
                 `retryMaxTimes` on group {name}, or use remoting"
            ));
        }
        if group.is_fifo && !self.orderly && self.handlers.is_some() {
            self.order_by_key();
        }
        self.orderly |= group.is_fifo;
        self.max_retries = self.max_retries.or(group.max_retries);
        self.group_retry_policy = group.retry_policy.filter(|_| self.retry_delay.is_none());
        Ok(())
    }

    /// Has the retry policy, which is the application's code, give `reject` its wait.
    pub fn timed(&self, message: &Received, reject: Reject) -> Reject {
        match self.retry_policy.as_ref().or(self.group_retry_policy.as_ref()) {
            Some(policy) => policy.apply(message, reject),
            None => reject,
        }
    }

    /// As in Java, also when orderly: members must agree on the group's topics.
    pub fn reads_retry_topic(&self) -> bool {
        self.style == Style::Push && !self.broadcast && !self.is_leased
    }

    /// By default it is short, so that a crash repeats little, but grows with the number of `queues`
    /// to keep commits to some 200 a second. Each commit to a file is a sync, so those get the longest.
    pub fn commit_interval(&self, queues: usize) -> Duration {
        let (shortest, longest) = (Duration::from_millis(100), Duration::from_secs(1));
        let shortest = if self.offset_file.is_some() { longest } else { shortest };
        self.commit_interval.unwrap_or((Duration::from_millis(5) * queues as u32).clamp(shortest, longest))
    }

    pub fn is_orderly_by_key(&self) -> bool {
        self.key_of.is_some()
    }

    pub fn is_orderly_by_queue(&self) -> bool {
        self.orderly && !self.is_orderly_by_key()
    }

    pub fn largest_batch(&self) -> usize {
        self.handlers.as_ref().map_or(1, Handlers::largest_batch)
    }

    /// How long a queue that is given up may go on with its gaps. A shutdown keeps time for the rest.
    pub fn time_for_gaps(&self, is_shutdown: bool) -> Duration {
        if is_shutdown { self.grace.min(self.shutdown_timeout / 2) } else { self.grace }
    }

    pub fn takes_locks(&self) -> bool {
        self.orderly && !self.broadcast
    }

    /// Whether the consumer keeps its offsets itself, rather than on the brokers.
    pub fn has_local_offsets(&self) -> bool {
        self.broadcast || !self.commits_to_broker
    }

    /// A broker hands over each lite topic's messages in order.
    fn prepare_for_lite(&mut self, topic: String) -> Result<()> {
        if let Some(what) = self.remoting_setting {
            return Err(Error::new(ErrorKind::Unsupported, format!("{what} does not work with lite topics")));
        }
        if self.subscriptions.iter().any(|(other, filter)| *other != topic || filter.is_sql()) {
            return Err(Error::invalid(
                "a consumer of lite topics can have no other topic, and no SQL92 filter",
            ));
        }
        if self.subscriptions.is_empty() {
            self.subscriptions.push((topic, "*".into()));
        }
        if !self.orderly && self.handlers.is_some() {
            self.key_of = Some(Arc::new(|message| hash_key(message.lite_topic())));
        }
        (self.orderly, self.is_leased) = (true, true);
        Ok(())
    }

    pub fn checked(mut self, settings: Settings, listener: Listener) -> Result<Arc<ConsumerConfig>> {
        let settings = settings.checked()?;
        if settings.is_grpc() {
            let pull = (self.style == Style::Pull).then_some("`PullConsumer`");
            if let Some(what) = pull.or(self.remoting_setting) {
                return Err(Error::needs_remoting(what));
            }
            self.is_leased = true;
        }
        if let Some((topic, names)) = &self.lite {
            names.iter().try_for_each(|name| check_lite_topic(name))?;
            self.prepare_for_lite(topic.clone())?;
        }
        self.group = settings.namespace.group(&self.group)?;
        for (index, (topic, filter)) in self.subscriptions.iter().enumerate() {
            Subscription::new(topic, filter, &settings.namespace)?;
            if self.subscriptions[..index].iter().any(|(earlier, _)| earlier == topic) {
                return Err(Error::invalid(format!(
                    "topic {topic} is subscribed twice; join its tags with `||` instead"
                )));
            }
        }
        if self.offset_file.is_some() && !self.broadcast && self.commits_to_broker {
            return Err(Error::invalid(
                "`offset_file` needs `broadcast`: a group that shares queues keeps its offsets on the brokers",
            ));
        }
        if !(1..=MAX_CONCURRENCY).contains(&self.concurrency) {
            return Err(Error::invalid(format!(
                "`concurrency` is {}, and must be from 1 to {MAX_CONCURRENCY}",
                self.concurrency
            )));
        }
        if self.is_orderly_by_key() && self.handlers.is_none() {
            return Err(Error::invalid("order by key needs a handler; with `receive`, use `orderly`"));
        }
        let mut handlers = self.handlers.iter().flat_map(|handlers| &handlers.by_route);
        handlers.try_for_each(|handler| positive("the batch size", handler.batch_size))?;
        positive("max_span", self.max_span)?;
        self.rate_limit.map_or(Ok(()), |rate| positive("rate_limit", rate))?;
        self.commit_interval.map_or(Ok(()), |interval| positive("commit_interval", interval))?;
        positive("lock_lease", self.lock_lease)?;
        positive("handler_timeout", self.handler_timeout)?;
        positive("invisible_time", self.invisible_time)?;
        positive("max_buffered_bytes", self.max_buffered_bytes)?;
        positive("max_body_size", self.max_body_size)?;
        Ok(Arc::new(ConsumerConfig { settings, listener, options: self }))
    }
}
