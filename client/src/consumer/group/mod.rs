//! A consumer's place in its group: joining it, and its subscriptions.

mod classify;
mod first_commit;
mod hand_back;
mod lag;
mod lite;
mod local_offsets;
mod members;
mod offset_file;
mod offsets;
mod pop_mode;
mod start;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
pub(crate) use lag::Standing;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::names;
use lite::LiteTopics;
use offsets::Offsets;
use pop_mode::PopModes;

use crate::instance::{Instance, Member, Registration, Role, unregister};
use crate::model::{
    Broker, Error, ErrorKind, Event, Filter, Queue, Received, Reject, Result, Route, StartFrom, Subscription,
};
use crate::observe::Reporter;
use crate::settings::{ConsumerConfig, ConsumerOptions, Style};
use crate::support::Mutex;
use crate::wire::remoting::{Bans, RemoteQueue, require_pop};
use crate::wire::{PopHandle, Wire};

pub(crate) struct Group {
    pub config: Arc<ConsumerConfig>,
    pub instance: Arc<Instance>,
    pub reporter: Reporter,
    pub offsets: Offsets,
    /// Absent unless this kind of consumer reads it.
    pub retry: Option<Arc<Subscription>>,
    pub lite: Option<LiteTopics>,
    /// By wire topic.
    subscriptions: Mutex<BTreeMap<String, Arc<Subscription>>>,
    /// The other members' subscriptions, when last they were reported as different.
    reported_mismatch: Mutex<String>,
    bans: Bans,
    pop_modes: PopModes,
}

impl Group {
    pub async fn new(
        config: Arc<ConsumerConfig>,
        registration: &Registration,
        reporter: Reporter,
    ) -> Result<Self> {
        let (options, namespace) = (&config.options, &config.settings.namespace);
        let subscribe =
            |topic: &str, filter: &Filter| Subscription::new(topic, filter, namespace).map(Arc::new);
        let mut subscriptions = BTreeMap::new();
        for (topic, filter) in &options.subscriptions {
            let subscription = subscribe(topic, filter)?;
            subscriptions.insert(subscription.topic().to_owned(), subscription);
        }
        let retry =
            options.reads_retry_topic().then(|| subscribe(&names::retry_topic(&options.group), &"*".into()));
        let lite_topic = options.lite.as_ref().map(|(topic, _)| namespace.topic(topic)).transpose()?;
        let mut group = Self {
            lite: lite_topic.map(LiteTopics::new),
            instance: registration.instance.clone(),
            offsets: Offsets::open(options, registration.instance.remoting.clone()).await?,
            retry: retry.transpose()?,
            subscriptions: Mutex::new(subscriptions),
            reported_mismatch: Mutex::default(),
            bans: Bans::new(options.broadcast, config.settings.rebalance_interval),
            pop_modes: PopModes::default(),
            config,
            reporter,
        };
        if let Some(settings) = group.instance.group_policy(group.describe()).await? {
            group.lite.iter_mut().for_each(|lite| lite.quota = settings.lite_quota);
            Arc::make_mut(&mut group.config).options.follow(settings)?;
        }
        Ok(group)
    }

    pub fn options(&self) -> &ConsumerOptions {
        &self.config.options
    }

    /// The name on the wire.
    pub fn name(&self) -> &str {
        &self.options().group
    }

    /// The application's subscriptions, and the retry topic's if there are any.
    pub fn subscriptions(&self) -> Vec<Arc<Subscription>> {
        let own = self.subscriptions.lock();
        own.values().chain(self.retry.iter().filter(|_| !own.is_empty())).cloned().collect()
    }

    pub fn subscription(&self, wire_topic: &str) -> Option<Arc<Subscription>> {
        self.retry
            .clone()
            .filter(|retry| retry.topic() == wire_topic)
            .or_else(|| self.subscriptions.lock().get(wire_topic).cloned())
    }

    pub fn is_retry_topic(&self, wire_topic: &str) -> bool {
        self.retry.as_ref().is_some_and(|retry| retry.topic() == wire_topic)
    }

    pub fn topics(&self) -> Vec<String> {
        self.subscriptions().iter().map(|subscription| subscription.topic().to_owned()).collect()
    }

    /// The group's part of a heartbeat. A consumer with no subscription has none, or it would be assigned
    /// queues that it does not read.
    pub fn consumer_data(&self) -> Option<ConsumerData> {
        Some(self.describe()).filter(|data| !data.subscription_data_set.is_empty())
    }

    fn describe(&self) -> ConsumerData {
        let options = self.options();
        let subscriptions = self.subscriptions().iter().map(|subscription| subscription.0.clone()).collect();
        ConsumerData {
            group_name: options.group.clone(),
            consume_type: match options.style {
                Style::Push if self.lite.is_some() => consume_type::POP,
                Style::Push => consume_type::PUSH,
                Style::Pull => consume_type::PULL,
                Style::Pop => consume_type::POP,
            }
            .into(),
            message_model: if options.broadcast {
                message_model::BROADCASTING
            } else if self.lite.is_some() && self.config.settings.is_grpc() {
                message_model::LITE
            } else {
                message_model::CLUSTERING
            }
            .into(),
            consume_from_where: match options.start_from {
                StartFrom::First => "CONSUME_FROM_FIRST_OFFSET",
                StartFrom::Last => "CONSUME_FROM_LAST_OFFSET",
                StartFrom::Time(_) => "CONSUME_FROM_TIMESTAMP",
            }
            .into(),
            unit_mode: false,
            subscription_data_set: subscriptions,
        }
    }

    /// Checks the subscriptions, joins on every broker, and fixes the start positions.
    pub async fn join(&self, registration: &Registration, member: Arc<dyn Member>) -> Result<()> {
        let own: Vec<_> = self.subscriptions.lock().values().cloned().collect();
        let routes: Vec<_> =
            try_join_all(own.iter().map(|subscription| self.check_subscription(subscription)))
                .await?
                .into_iter()
                .flatten()
                .collect();
        let mut brokers: Vec<_> = routes.iter().flat_map(|route| route.brokers.clone()).collect();
        brokers.sort_by_key(|broker| broker.index);
        brokers.dedup_by_key(|broker| broker.index);
        // Before our first heartbeat, which overwrites what the others have subscribed to.
        if let Some(mismatch) = self.find_mismatch(&brokers).await {
            if self.options().strict_subscriptions {
                return Err(Error::new(ErrorKind::SubscriptionMismatch, mismatch.to_string()));
            }
            self.reporter.report(mismatch);
        }
        registration.register(member);
        self.instance.announce_to(&brokers, Some(self.name())).await?;
        if self.options().is_leased {
            brokers.iter().try_for_each(|broker| require_pop(broker))?;
        }
        if let Some((_, names)) = &self.options().lite {
            self.subscribe_lite(names.clone()).await?;
        }
        try_join_all(routes.iter().map(|route| self.fix_start(&route.readable))).await?;
        if let Some(retry) = self.retry.as_ref().filter(|_| !brokers.is_empty()) {
            // The broker makes the retry topic on our heartbeat. If the name servers do not list it yet,
            // a later refresh finds it.
            let _ = self.instance.routes.fresh(retry.topic()).await;
        }
        Ok(())
    }

    /// Adds or replaces a subscription while running. Returns its wire topic, and the one that it replaces.
    pub async fn subscribe(
        &self,
        topic: &str,
        filter: &Filter,
    ) -> Result<(String, Option<Arc<Subscription>>)> {
        let mut subscription = Subscription::new(topic, filter, &self.config.settings.namespace)?;
        let route = self.check_subscription(&subscription).await?;
        if let Some(route) = &route {
            self.fix_start(&route.readable).await?;
        }
        // A broker replaces a subscription only with a strictly newer one.
        let topic = subscription.topic().to_owned();
        let newer = self.subscription(&topic).map_or(0, |old| old.0.sub_version + 1);
        subscription.0.sub_version = subscription.0.sub_version.max(newer);
        let replaced = self.set_subscription(&topic, Some(Arc::new(subscription)));
        Ok((topic, replaced))
    }

    /// Returns the one that it replaces.
    pub fn set_subscription(
        &self,
        wire_topic: &str,
        to: Option<Arc<Subscription>>,
    ) -> Option<Arc<Subscription>> {
        let replaced = match to {
            Some(subscription) => self.subscriptions.lock().insert(wire_topic.to_owned(), subscription),
            None => self.subscriptions.lock().remove(wire_topic),
        };
        self.instance.heartbeats.membership_changed();
        replaced
    }

    /// Unregisters once nothing is subscribed. A broker keeps a member whose heartbeats merely omit its
    /// group.
    pub async fn leave_if_unsubscribed(&self) {
        if self.consumer_data().is_none() && !self.config.settings.is_grpc() {
            let role = Role::Consumer(self.name().into());
            unregister(&self.instance, &role, self.instance.remoting.request_deadline()).await;
        }
    }

    /// Finds the topic's route, if it has one yet, and has its brokers check an SQL92 filter: they
    /// would take a bad one in a pull as no filter at all.
    pub async fn check_subscription(&self, subscription: &Subscription) -> Result<Option<Arc<Route>>> {
        let topic = subscription.topic();
        let route = match self.instance.routes.fresh(topic).await {
            Ok(route) => route,
            Err(error) if error.kind() == ErrorKind::NoRoute => {
                self.reporter.error(error);
                return Ok(None);
            }
            Err(error) => self.instance.routes.cached(topic).ok_or(error)?,
        };
        self.check_sql(subscription, &route.brokers).await?;
        Ok(Some(route))
    }

    /// Over gRPC and with lite topics, only the brokers see the group's offsets. The first receive sets them.
    pub fn has_offsets(&self) -> bool {
        !self.config.settings.is_grpc() && self.lite.is_none()
    }

    /// Commits the start position on `queues`, all of one topic, unless the group has been there.
    pub async fn fix_start(&self, queues: &[Queue]) -> Result<()> {
        if !self.has_offsets() {
            return Ok(());
        }
        self.offsets.fix_start(queues, self.options().start_from).await
    }

    pub fn remote<'a>(&'a self, queue: &'a Queue) -> RemoteQueue<'a> {
        // Queues that the application chose are read outside the group, where a broker knows of no ban.
        let bans = self.subscription(queue.wire_topic()).map(|_| &self.bans);
        self.offsets.remote(queue).heeding(bans)
    }

    /// The queue as its topic's route has it.
    pub async fn routed(&self, queue: &Queue) -> Result<Queue> {
        let topic = self.config.settings.namespace.topic(queue.topic())?;
        self.instance.routes.get(&topic).await?.require_readable(queue)
    }

    pub async fn dead_letter(&self, message: &Received, reject: &Reject) -> Result<()> {
        let has_cause = match reject.cause() {
            Some(cause) => self.remote(message.queue()).dead_letter_with_cause(message, cause).await,
            None => false,
        };
        if !has_cause {
            self.send_back(message, None).await?;
        }
        self.report_dead_letter(message, reject);
        Ok(())
    }

    /// The message still has to be acknowledged.
    #[cfg_attr(not(feature = "grpc"), allow(unused_variables))]
    pub async fn dead_letter_popped(
        &self,
        message: &Received,
        handle: &PopHandle,
        reject: &Reject,
    ) -> Result<()> {
        match &self.instance.wire {
            Wire::Remoting(_) => self.dead_letter(message, reject).await,
            #[cfg(feature = "grpc")]
            Wire::Grpc(grpc) => grpc
                .dead_letter(self.name(), message, handle)
                .await
                .map(|()| self.report_dead_letter(message, reject)),
        }
    }

    fn report_dead_letter(&self, message: &Received, reject: &Reject) {
        let (queue, offset, id) = (message.queue().clone(), message.offset(), message.id().to_owned());
        self.reporter.report(Event::DeadLettered { queue, offset, id, reason: reject.reason() });
    }

    /// Has the broker store the message again: for a retry at `level`, or else as a dead letter.
    pub async fn send_back(&self, message: &Received, level: Option<u32>) -> Result<()> {
        let queue = message.queue();
        let sent = self.hand_back(message, |through, by_place| async move {
            self.remote(&through).send_back(message, level, by_place).await
        });
        sent.await.map_err(|error| {
            error.context(format_args!("cannot hand back offset {} of {queue}", message.offset()))
        })
    }

    /// Whether a route shows that the group has a retry queue on this broker.
    async fn has_retry_queue(&self, broker: &Broker) -> Result<bool> {
        let (topic, routes) = (names::retry_topic(self.name()), &self.instance.routes);
        let route = match self.retry {
            Some(_) => routes.cached(&topic),
            // A consumer that does not read the retry topic has no cached route for it, so look it up.
            None => routes.get(&topic).await.ok(),
        };
        match route
            .iter()
            .flat_map(|route| &route.raw.queue_datas)
            .find(|data| data.broker_name == broker.name)
        {
            Some(data) if data.read_queue_nums <= 0 => {
                Err(Error::new(ErrorKind::Unsupported, "the group's `retryQueueNums` is 0"))
            }
            Some(_) => Ok(true),
            None => {
                routes.refresh_soon(&topic);
                Ok(false)
            }
        }
    }
}
