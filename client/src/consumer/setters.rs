//! The setters that the consumers' builders share.

/// Declares a consumer's builder, with the setters that all three have.
macro_rules! consumer_builder {
    ($(#[$doc:meta])* $builder:ident $({ $field:ident: $type:ty })?) => {
        $(#[$doc])*
        #[derive(Clone)]
        #[must_use]
        pub struct $builder {
            settings: $crate::settings::Settings,
            listener: $crate::model::Listener,
            options: $crate::settings::ConsumerOptions,
            $($field: $type,)?
        }

        impl std::fmt::Debug for $builder {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut shown = f.debug_struct(stringify!($builder));
                shown.field("group", &self.options.group).field("settings", &self.settings).finish_non_exhaustive()
            }
        }

        impl $builder {
            pub(super) fn new(options: $crate::settings::ConsumerOptions) -> Self {
                Self { settings: Default::default(), listener: Default::default(), options, $($field: Default::default())? }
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
                self.options.remoting_setting = Some("`strict_subscriptions`");
                self
            }

            /// Sets where a group starts on a topic for which it has no offsets. Default: the end.
            pub fn start_from(mut self, start: $crate::StartFrom) -> Self {
                self.options.start_from = start;
                self.options.remoting_setting = Some("`start_from`");
                self
            }

            /// Dead-letters a message that still fails after this many redeliveries. Default: 16,
            /// but no limit for an orderly or a pull consumer. Over gRPC, the group's limit is the default
            /// and the most.
            pub fn max_retries(mut self, retries: u32) -> Self {
                self.options.max_retries = Some(retries);
                self
            }

            /// Sets the first wait before a redelivery that the consumer times itself. It doubles with
            /// each failure, up to 30 times this. Default: 1 s or, over gRPC, the group's retry policy.
            ///
            /// A concurrent push consumer that shares queues leaves its retries to the broker, whose first
            /// wait is 10 s. For shorter ones, give it a [`retry_policy`](Self::retry_policy).
            pub fn retry_delay(mut self, delay: std::time::Duration) -> Self {
                self.options.retry_delay = Some(delay);
                self
            }

            /// Sets the waits before retries, in place of `retry_delay` and the broker's steps. The consumer
            /// then times any wait of under 10 s itself, and holds the message meanwhile.
            pub fn retry_policy(mut self, policy: $crate::RetryPolicy) -> Self {
                self.options.retry_policy = Some(policy);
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
        /// Sets how members share the queues. All members must use the same. Default: [`Average`](crate::allocator::Average).
        pub fn allocator(mut self, allocator: impl $crate::Allocator) -> Self {
            self.options.allocator = std::sync::Arc::new(allocator);
            self.options.remoting_setting = Some("an `allocator`");
            self
        }

        /// Gives every member every message. Each keeps its own offsets: in memory, or in its
        /// [`offset_file`](Self::offset_file).
        pub fn broadcast(mut self) -> Self {
            self.options.broadcast = true;
            self.options.remoting_setting = Some("`broadcast`");
            self
        }

        /// Keeps the offsets of a broadcast consumer, or of a pull consumer with `local_offsets`, in this
        /// file, which no other consumer may use. If it is damaged, `start` fails and leaves it as it is.
        pub fn offset_file(mut self, path: impl Into<std::path::PathBuf>) -> Self {
            self.options.offset_file = Some(path.into());
            self
        }

        /// Sets how long finished messages may stay uncommitted, and so be repeated after a crash. Default:
        /// 100 ms for up to 20 queues, growing to 1 s for 200; 1 s with an offset file.
        pub fn commit_interval(mut self, interval: std::time::Duration) -> Self {
            self.options.commit_interval = Some(interval);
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
        /// Reads these lite topics of `topic`, which is of type `LITE`, and more of them once it is running.
        /// The group must be bound to that topic. Needs brokers from 5.5.
        ///
        /// Each lite topic's messages are handled in order, and any number of lite topics at once.
        pub fn subscribe_lite(
            mut self,
            topic: impl Into<String>,
            names: impl IntoIterator<Item = impl Into<String>>,
        ) -> Self {
            self.options.lite = Some((topic.into(), names.into_iter().map(Into::into).collect()));
            self
        }

        /// Sets what is done with each message. An error (any that `?` converts), a panic or a
        /// time-out means that it comes again.
        ///
        /// One handler gets every subscription's messages, and a second replaces the first. For one
        /// handler each, use a [`router`](Self::router).
        pub fn handler<F, Fut>(mut self, handler: F) -> Self
        where
            F: Fn($crate::Received) -> Fut + Send + Sync + 'static,
            Fut: Future<Output = Result<(), $crate::Reject>> + Send + 'static,
        {
            self.setup.set_handler($crate::model::Handler::single(handler), &mut self.options);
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
            self.setup.set_handler($crate::model::Handler::json(handler), &mut self.options);
            self
        }

        /// Like [`handler`](Self::handler), for up to `most` messages at a time. It returns one result for
        /// each, in order; a missing one means retry.
        ///
        /// Without a [`batch_wait`](Self::batch_wait), a batch has what one queue has waiting.
        pub fn batch_handler<F, Fut>(mut self, most: usize, handler: F) -> Self
        where
            F: Fn(Vec<$crate::Received>) -> Fut + Send + Sync + 'static,
            Fut: Future<Output = Vec<Result<(), $crate::Reject>>> + Send + 'static,
        {
            self.setup.set_handler($crate::model::Handler::batch(most, handler), &mut self.options);
            self
        }

        /// Has the `batch_handler`'s batches take from all queues, and wait up to this long to fill. The
        /// wait begins once a worker is free for a batch's first message.
        pub fn batch_wait(mut self, longest: std::time::Duration) -> Self {
            self.setup.batch_wait = Some(longest);
            self
        }

        /// Gives each topic and tag a handler of its own, and subscribes to them.
        pub fn router(mut self, router: $crate::Router) -> Self {
            self.setup.add_router(router);
            self
        }

        /// Makes a tower service the handler. Calls take turns at waiting for it to be ready, and then
        /// overlap. Its error means a retry, unless that is from [`Reject::into_error`](crate::Reject::into_error).
        #[cfg(feature = "tower")]
        pub fn service<S>(mut self, service: S) -> Self
        where
            S: tower_service::Service<$crate::Received, Error: Into<$crate::Reject>, Future: Send>
                + Send
                + 'static,
        {
            self.setup.set_handler($crate::model::Handler::service(service), &mut self.options);
            self
        }

        /// Wraps every call, of any handler or route. The first one added is the outermost.
        pub fn middleware(mut self, middleware: impl $crate::Middleware) -> Self {
            self.setup.add_middleware(middleware);
            self
        }

        /// Makes one call at a time for each [order key](crate::Received::order_key) of a queue, in order,
        /// and calls for any number of keys at once. Messages with no key keep their order among themselves.
        ///
        /// To the broker it is an [`orderly`](Self::orderly) consumer. A failed message is retried in place,
        /// and only its own key waits. A crash repeats what was handled past a queue's oldest unfinished message.
        pub fn orderly_by_key(mut self) -> Self {
            self.options.order_by_key();
            self
        }

        /// Like [`orderly_by_key`](Self::orderly_by_key), with the key that `key` reads from each message
        /// as it arrives. It should be quick. The sender must still keep each key in one queue.
        pub fn orderly_by<K: std::hash::Hash>(
            mut self,
            key: impl Fn(&$crate::Received) -> Option<K> + Send + Sync + 'static,
        ) -> Self {
            self.options.orderly = true;
            self.options.key_of =
                Some(std::sync::Arc::new(move |message| $crate::model::hash_key(key(message))));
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
