//! The settings of all three consumers, and the setters that their builders share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::allocate::{Allocator, Average};
use super::filter::Subscription;
use super::handler::Handler;
use super::{Filter, StartFrom};
use crate::error::{Error, Result};
use crate::event::Listener;
use crate::settings::{Settings, positive};

const MEBIBYTE: usize = 1024 * 1024;
const MAX_CONCURRENCY: usize = 65_536;
const DEFAULT_MAX_RETRIES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    Push,
    Pull,
    Pop,
}

#[derive(Clone)]
pub(super) struct Options {
    pub style: Style,
    pub group: String,
    pub subscriptions: Vec<(String, Filter)>,
    pub strict_subscriptions: bool,
    pub start_from: StartFrom,
    pub allocator: Arc<dyn Allocator>,
    pub broadcast: bool,
    pub offset_file: Option<PathBuf>,
    pub commits_to_broker: bool,
    pub commit_interval: Duration,
    pub orderly: bool,
    pub lock_lease: Duration,
    pub handler: Option<Handler>,
    pub concurrency: usize,
    pub handler_timeout: Duration,
    pub grace: Duration,
    pub rate_limit: Option<u32>,
    pub max_retries: Option<u32>,
    pub retry_delay: Duration,
    pub max_buffered_bytes: usize,
    pub max_body_size: usize,
    pub invisible_time: Duration,
    pub auto_extend: bool,
    pub shutdown_timeout: Duration,
}

/// Checked options, with the group under its wire name.
pub(super) struct Config {
    pub settings: Settings,
    pub listener: Listener,
    pub options: Options,
}

impl Options {
    pub fn new(style: Style, group: String) -> Self {
        Self {
            style,
            group,
            subscriptions: Vec::new(),
            strict_subscriptions: false,
            start_from: StartFrom::Last,
            allocator: Arc::new(Average),
            broadcast: false,
            offset_file: None,
            commits_to_broker: true,
            commit_interval: Duration::from_secs(1),
            orderly: false,
            lock_lease: Duration::from_secs(30),
            handler: None,
            concurrency: 20,
            handler_timeout: Duration::from_secs(15 * 60),
            grace: Duration::from_secs(if style == Style::Pull { 2 } else { 10 }),
            rate_limit: None,
            max_retries: None,
            retry_delay: Duration::from_secs(1),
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

    /// Whether failed messages go back to the broker, to come again through the group's retry topic.
    pub fn retries_through_broker(&self) -> bool {
        self.reads_retry_topic() && !self.orderly
    }

    /// As in Java, also when orderly: members must agree on the group's topics.
    pub fn reads_retry_topic(&self) -> bool {
        self.style == Style::Push && !self.broadcast
    }

    pub fn takes_locks(&self) -> bool {
        self.orderly && !self.broadcast
    }

    pub fn checked(mut self, settings: Settings, listener: Listener) -> Result<Arc<Config>> {
        let settings = settings.checked()?;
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
        self.handler.as_ref().map_or(Ok(()), |handler| positive("the batch size", handler.batch_size))?;
        self.rate_limit.map_or(Ok(()), |rate| positive("rate_limit", rate))?;
        positive("commit_interval", self.commit_interval)?;
        positive("lock_lease", self.lock_lease)?;
        positive("handler_timeout", self.handler_timeout)?;
        positive("invisible_time", self.invisible_time)?;
        positive("max_buffered_bytes", self.max_buffered_bytes)?;
        positive("max_body_size", self.max_body_size)?;
        Ok(Arc::new(Config { settings, listener, options: self }))
    }
}

/// Declares a consumer's builder, with the setters that all three have.
macro_rules! consumer_builder {
    ($(#[$doc:meta])* $builder:ident) => {
        $(#[$doc])*
        #[derive(Clone)]
        #[must_use]
        pub struct $builder {
            settings: $crate::settings::Settings,
            listener: $crate::event::Listener,
            options: $crate::consumer::options::Options,
        }

        impl std::fmt::Debug for $builder {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut shown = f.debug_struct(stringify!($builder));
                shown.field("group", &self.options.group).field("settings", &self.settings).finish_non_exhaustive()
            }
        }

        impl $builder {
            pub(super) fn new(options: $crate::consumer::options::Options) -> Self {
                Self { settings: Default::default(), listener: Default::default(), options }
            }

            service_settings!();

            /// Subscribes to a topic, with tags (`"*"` for all, or `"eu || us"`) or a [`Filter`](crate::Filter).
            /// A topic that does not exist yet is reported, and read from its start once it does.
            pub fn subscribe(mut self, topic: impl Into<String>, filter: impl Into<$crate::Filter>) -> Self {
                self.options.subscriptions.push((topic.into(), filter.into()));
                self
            }

            /// Fails `start` if the group's live members subscribe differently, rather than only reporting it.
            pub fn strict_subscriptions(mut self) -> Self {
                self.options.strict_subscriptions = true;
                self
            }

            /// Sets where a group starts on a topic for which it has no offsets. Default: the end.
            pub fn start_from(mut self, start: $crate::StartFrom) -> Self {
                self.options.start_from = start;
                self
            }

            /// Dead-letters a message that still fails after this many redeliveries. Default: 16,
            /// but no limit for an orderly or a pull consumer.
            pub fn max_retries(mut self, retries: u32) -> Self {
                self.options.max_retries = Some(retries);
                self
            }

            /// Sets the first wait before a redelivery that the consumer times itself. It doubles with
            /// each failure, up to 30 times this. Default: 1 s.
            pub fn retry_delay(mut self, delay: std::time::Duration) -> Self {
                self.options.retry_delay = delay;
                self
            }

            /// Treats a body that decompresses to more than this as corrupt. Default: 16 MiB.
            pub fn max_body_size(mut self, bytes: usize) -> Self {
                self.options.max_body_size = bytes;
                self
            }

            /// Sets how long work on a message may go on after it is [`cancelled`](crate::Received::cancelled).
            /// Default: 10 s for a handler, and 2 s for a pull consumer's acknowledgement.
            pub fn grace(mut self, grace: std::time::Duration) -> Self {
                self.options.grace = grace;
                self
            }

            /// Takes the settings that `tuning` names. Those of other kinds of consumer have no effect.
            pub fn tuning(mut self, tuning: &$crate::ConsumerTuning) -> Self {
                tuning.apply(&mut self.options);
                self
            }

            /// Limits `shutdown`, cutting the grace short if need be. Default: 30 s.
            pub fn shutdown_timeout(mut self, timeout: std::time::Duration) -> Self {
                self.options.shutdown_timeout = timeout;
                self
            }
        }
    };
}

/// The setters of consumers that own queues.
macro_rules! queue_owner_settings {
    () => {
        /// Sets how members share the queues. All members must use the same. Default: [`Average`](crate::allocate::Average).
        pub fn allocator(mut self, allocator: impl $crate::Allocator) -> Self {
            self.options.allocator = std::sync::Arc::new(allocator);
            self
        }

        /// Gives every member every message. Each keeps its own offsets: in memory, or in its
        /// [`offset_file`](Self::offset_file).
        pub fn broadcast(mut self) -> Self {
            self.options.broadcast = true;
            self
        }

        /// Keeps a broadcast consumer's offsets in this file, which no other consumer may use.
        /// If it is damaged, `start` fails and leaves it as it is.
        pub fn offset_file(mut self, path: impl Into<std::path::PathBuf>) -> Self {
            self.options.offset_file = Some(path.into());
            self
        }

        /// Sets how long finished messages may stay uncommitted, and so be repeated after a crash. Default: 1 s.
        pub fn commit_interval(mut self, interval: std::time::Duration) -> Self {
            self.options.commit_interval = interval;
            self
        }

        /// Hands over no more than this many messages a second.
        pub fn rate_limit(mut self, per_second: u32) -> Self {
            self.options.rate_limit = Some(per_second);
            self
        }

        /// Limits the bytes of fetched and unfinished messages, over all queues and after
        /// decompression. Default: 32 MiB.
        pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
            self.options.max_buffered_bytes = bytes;
            self
        }
    };
}

/// The setters of consumers that call a handler.
macro_rules! handler_settings {
    () => {
        /// Sets what is done with each message. An error (any that `?` converts), a panic or a
        /// time-out means that it comes again.
        pub fn handler<F, Fut>(mut self, handler: F) -> Self
        where
            F: Fn($crate::Received) -> Fut + Send + Sync + 'static,
            Fut: Future<Output = Result<(), $crate::Reject>> + Send + 'static,
        {
            self.options.handler = Some($crate::consumer::handler::Handler::single(handler));
            self
        }

        /// Like [`handler`](Self::handler), with the body parsed from JSON. A body that does not
        /// parse is dead-lettered or, when orderly, holds its queue.
        pub fn json_handler<T, F, Fut>(mut self, handler: F) -> Self
        where
            T: serde::de::DeserializeOwned,
            F: Fn(T, $crate::Received) -> Fut + Send + Sync + 'static,
            Fut: Future<Output = Result<(), $crate::Reject>> + Send + 'static,
        {
            self.options.handler = Some($crate::consumer::handler::Handler::json(handler));
            self
        }

        /// Sets how many handler calls run at once, over all queues. Default: 20. At most 65,536.
        pub fn concurrency(mut self, calls: usize) -> Self {
            self.options.concurrency = calls;
            self
        }

        /// Cancels a handler call that takes longer. After the grace it is dropped, and has failed. Default: 15 min.
        pub fn handler_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.options.handler_timeout = timeout;
            self
        }
    };
}
