//! What a member asks the brokers about its group.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use liftmq_remoting::protocol::command::{
    CheckSubscription, GetGroupConnections, GetMembers, GroupConnections, SubscriptionCheck, SubscriptionData,
};
use liftmq_remoting::protocol::{java, names};

use super::Group;
use crate::model::{Broker, Error, ErrorKind, Event, Result, Subscription, describe_subscription};

/// How long one broker is waited for before the next is asked as well.
const HEDGE_AFTER: Duration = Duration::from_millis(250);

impl Group {
    /// Has the brokers check an SQL92 filter. Fails if any refuses it, or if none answers.
    pub async fn check_sql(&self, subscription: &Subscription, brokers: &[Arc<Broker>]) -> Result<()> {
        // Over gRPC, the first receive checks it.
        if !subscription.is_sql() || self.config.settings.is_grpc() {
            return Ok(());
        }
        let check = SubscriptionCheck {
            client_id: self.instance.client_id.clone(),
            group: self.name().into(),
            subscription_data: subscription.0.clone(),
        };
        let ask = |broker: &Arc<Broker>| {
            let (broker, request) = (
                broker.clone(),
                CheckSubscription { broker_name: broker.name.to_string(), check: check.clone() },
            );
            async move { self.instance.remoting.call(&broker.reader()?, &request).await }
        };
        let results = futures_util::future::join_all(brokers.iter().map(ask)).await;
        let any_accepted = results.iter().any(Result::is_ok);
        match results
            .into_iter()
            .filter_map(Result::err)
            .find(|error| error.code().is_some() || !any_accepted)
        {
            Some(error) if error.kind() == ErrorKind::Unsupported => {
                Err(error.context("SQL92 filters need `enablePropertyFilter=true` on the broker"))
            }
            Some(error) => Err(error.context(format_args!(
                "the SQL92 filter on topic {} was not accepted",
                subscription.topic()
            ))),
            None => Ok(()),
        }
    }

    /// The ids of the group's members, sorted as in Java.
    pub async fn members(&self, brokers: &[Arc<Broker>]) -> Result<Vec<String>> {
        let ask = |broker: Arc<Broker>, address: Arc<str>| async move {
            let request = GetMembers { group: self.name().into(), broker_name: broker.name.to_string() };
            let mut listed =
                self.instance.remoting.call(&address, &request).await.map(|reply| reply.0.consumer_id_list);
            let lacks_us = listed
                .as_ref()
                .map_or_else(|error| error.code().is_some(), |ids| !ids.contains(&self.instance.client_id));
            if lacks_us {
                self.instance.heartbeats.announce(&broker, &address, Some(self.name())).await?;
                listed = self
                    .instance
                    .remoting
                    .call(&address, &request)
                    .await
                    .map(|reply| reply.0.consumer_id_list);
            }
            listed
        };
        let mut ids = first_answer(brokers, ask).await.map_err(|error| {
            error.context(format_args!("cannot list the members of group {}", self.name()))
        })?;
        ids.sort_by(|a, b| java::compare(a, b));
        Ok(ids)
    }

    /// The event to report if the group's subscriptions differ from ours, unless it has been reported.
    pub async fn find_mismatch(&self, brokers: &[Arc<Broker>]) -> Option<Event> {
        if self.config.settings.is_grpc() {
            return None;
        }
        let ask = |broker: Arc<Broker>, address: Arc<str>| async move {
            let request =
                GetGroupConnections { group: self.name().into(), broker_name: broker.name.to_string() };
            match self.instance.remoting.call(&address, &request).await {
                Err(error) if error.code().is_some() => Ok(GroupConnections::default()),
                answer => answer.map(|answer| answer.0),
            }
        };
        let live = first_answer(brokers, ask).await.ok()?;
        let describe = |subscriptions: Vec<&SubscriptionData>| {
            let own = subscriptions.into_iter().filter(|data| data.topic != names::retry_topic(self.name()));
            own.map(describe_subscription).collect::<Vec<_>>().join(", ")
        };
        let ours = describe(self.subscriptions.lock().values().map(|subscription| &subscription.0).collect());
        let theirs = describe(live.subscription_table.values().collect());
        let has_others = live.connection_set.iter().any(|member| member.client_id != self.instance.client_id);
        let is_news = has_others
            && ours != theirs
            && std::mem::replace(&mut *self.reported_mismatch.lock(), theirs.clone()) != theirs;
        is_news.then_some(Event::SubscriptionMismatch { ours, theirs })
    }
}

/// Asks brokers in name order, so that members mostly ask the same one, and moves on quickly from a silent one.
pub(super) async fn first_answer<T, F: Future<Output = Result<T>>>(
    brokers: &[Arc<Broker>],
    ask: impl Fn(Arc<Broker>, Arc<str>) -> F,
) -> Result<T> {
    let mut candidates: Vec<_> =
        brokers.iter().filter_map(|broker| Some((broker.clone(), broker.reader().ok()?))).collect();
    candidates.sort_by_key(|(broker, _)| (broker.is_unreachable(), broker.name.clone()));
    let mut candidates = candidates.into_iter();
    let mut asking = FuturesUnordered::new();
    let mut failure = Error::new(ErrorKind::Connection, "the topic has no broker");
    loop {
        asking.extend(candidates.next().map(|(broker, address)| ask(broker, address)));
        match tokio::time::timeout(HEDGE_AFTER, asking.next()).await {
            Ok(Some(Ok(answer))) => return Ok(answer),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}
