//! The methods that the consumers' handles share.

/// For a handle whose field has a `config` and a `lifecycle`.
macro_rules! consumer_service {
    ($handle:ident) => {
        impl $handle {
            /// Where the consumer is in its life.
            pub fn state(&self) -> $crate::State {
                self.inner.lifecycle.state()
            }

            /// Whether it is ready for work, and what is wrong if not.
            pub fn health(&self) -> $crate::Health {
                self.inner
                    .lifecycle
                    .running("")
                    .map_or_else(|_| $crate::Health::of(self.state()), |running| running.health())
            }

            /// What it has fetched and handled so far.
            pub fn stats(&self) -> $crate::ConsumerStats {
                self.inner.lifecycle.started().map(|running| running.stats()).unwrap_or_default()
            }

            /// How far it is behind, over this member's queues or, with POP, over all of the group's.
            ///
            /// It asks a broker only about queues whose pulls do not say where they end, and fails if that
            /// broker does. It does not work over gRPC, or for lite topics. Cancel safe.
            pub async fn total_lag(&self) -> Result<$crate::Lag, $crate::Error> {
                let consumer = self.inner.lifecycle.running("read a lag")?;
                consumer.require_offsets("`total_lag`")?;
                let (lag, result) = consumer.lag().await;
                result.map(|()| lag)
            }

            /// The id under which brokers list this member, once it has started.
            pub fn client_id(&self) -> Option<&str> {
                self.inner.lifecycle.started().map(|running| running.group.instance.client_id.as_str())
            }

            /// Adds a subscription while running, or replaces a topic's filter, and returns once its
            /// start position is fixed. Every member of the group should do the same.
            pub async fn subscribe(
                &self,
                topic: &str,
                filter: impl Into<$crate::Filter>,
            ) -> Result<(), $crate::Error> {
                self.inner.lifecycle.running("subscribe")?.subscribe(topic, &filter.into()).await
            }

            /// Ends a subscription while running. Its offsets stay.
            pub async fn unsubscribe(&self, topic: &str) -> Result<(), $crate::Error> {
                self.inner.lifecycle.running("unsubscribe")?.unsubscribe(topic).await
            }
        }

        impl std::fmt::Debug for $handle {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut shown = f.debug_struct(stringify!($handle));
                shown.field("group", &self.inner.config.options.group).field("state", &self.state()).finish()
            }
        }
    };
}

/// For a handle whose builder has `subscribe_lite`.
macro_rules! lite_service {
    ($handle:ident) => {
        impl $handle {
            /// Reads these lite topics too, up to 50,000 in all. The builder's `subscribe_lite` names their topic.
            ///
            /// It fails, and changes nothing, if a server refuses. One that does not answer is told later.
            pub async fn subscribe_lite(
                &self,
                names: impl IntoIterator<Item = impl Into<String>>,
            ) -> Result<(), $crate::Error> {
                let names = names.into_iter().map(Into::into).collect();
                self.inner.lifecycle.running("subscribe")?.group.subscribe_lite(names).await
            }

            /// Stops reading these lite topics. Messages that have arrived are still handed over.
            pub async fn unsubscribe_lite(
                &self,
                names: impl IntoIterator<Item = impl Into<String>>,
            ) -> Result<(), $crate::Error> {
                let names = names.into_iter().map(Into::into).collect();
                self.inner.lifecycle.running("unsubscribe")?.group.unsubscribe_lite(names).await
            }
        }
    };
}

/// [`consumer_service`], and what a handle that owns queues has beside.
macro_rules! queue_owner_service {
    ($handle:ident) => {
        consumer_service!($handle);

        impl $handle {
            /// Stops handing over messages. The consumer keeps its queues, and work in hand goes on.
            pub fn pause(&self) -> Result<(), $crate::Error> {
                self.inner.lifecycle.running("pause").map(|consumer| consumer.set_paused(true))
            }

            /// Undoes [`pause`](Self::pause).
            pub fn resume(&self) -> Result<(), $crate::Error> {
                self.inner.lifecycle.running("resume").map(|consumer| consumer.set_paused(false))
            }

            /// The queues that this member has now, without the retry topic's. Changes are reported
            /// as [`Event::AssignmentChanged`](crate::Event::AssignmentChanged). Over gRPC, and with lite
            /// topics, no member owns a queue.
            pub fn assignment(&self) -> Vec<$crate::Queue> {
                self.inner
                    .lifecycle
                    .started()
                    .filter(|consumer| !consumer.group.options().is_leased)
                    .map(|consumer| consumer.queues().assignment())
                    .unwrap_or_default()
            }

            /// Commits what is finished now, rather than at the next interval. Fails unless every
            /// offset is stored, as when an orderly queue's lock is stale. Cancel safe.
            ///
            /// It also fails over gRPC and with lite topics, where each message is acknowledged as it ends.
            pub async fn commit(&self) -> Result<(), $crate::Error> {
                let consumer = self.inner.lifecycle.running("commit")?;
                consumer.require_offsets("`commit`")?;
                consumer.queues().commit().await
            }

            /// Stops handing over messages, cancels those that are out and waits for them through the
            /// grace, commits, unlocks and leaves the group, all within the builder's `shutdown_timeout`.
            ///
            /// Fails if a commit did, or if a handler had to be dropped; those messages come again.
            /// Dropping the future stops the wait, not the shutdown.
            pub async fn shutdown(&self) -> Result<(), $crate::Error> {
                self.inner.shutdown().await
            }
        }
    };
}
