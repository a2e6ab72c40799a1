//! Subscriptions to lite topics, which the proxy passes on to every broker of the parent topic.

use std::sync::Arc;

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{
    GroupConfig, LiteChange, LiteChanges, LiteTopicTaken, SyncLiteTopics, lite_action, perm,
};

use super::backend::{failure, master};
use super::call::Context;
use super::check::{self, name};
use super::settings::{lite_parent, lite_quota};
use super::{Answer, Process, ok, refusal};

/// How far one request may exceed the group's quota, which only clients enforce across requests.
const QUOTA_SLACK: i64 = 300;

impl Process {
    pub fn lite_topic_taken(&self, LiteTopicTaken { lite_topic, client_id, .. }: LiteTopicTaken) {
        let command =
            TelemetryCommand { unsubscribe_lite: Some(UnsubscribeLite { lite_topic }), ..Default::default() };
        if let Some(client) = self.client(&client_id) {
            client.tell(command);
        }
    }
}

impl Context {
    pub async fn existing_group(&self, group: &str) -> Answer<Arc<GroupConfig>> {
        let missing = || refusal(status::ILLEGAL_GROUP, format!("group not found: {group}"));
        self.process.group(group).await.ok_or_else(missing)
    }

    /// The settings of a group that must be bound to `topic`.
    pub async fn lite_group(&self, group: &str, topic: &str) -> Answer<Arc<GroupConfig>> {
        let config = self.existing_group(group).await?;
        let bound = lite_parent(&config).unwrap_or("null");
        if lite_parent(&config) != Some(topic) {
            let text = format!("lite group {group} is expected to bind topic {bound}, but actual is {topic}");
            return Err(refusal(status::ILLEGAL_TOPIC, text));
        }
        Ok(config)
    }

    pub async fn sync_lite(&self, sync: SyncLite) -> Answer<StatusReply> {
        let (topic, group) = (check::topic(&sync.topic)?, check::group(&sync.group)?);
        check::require(
            sync.offset_option.is_none(),
            status::NOT_IMPLEMENTED,
            "the mock does not support offset_option",
        )?;
        let action = match sync.action() {
            LiteAction::PartialAdd => lite_action::ADD,
            LiteAction::PartialRemove => lite_action::REMOVE,
            LiteAction::CompleteAdd => lite_action::REPLACE,
            LiteAction::CompleteRemove => lite_action::REMOVE_ALL,
        };
        if action == lite_action::ADD {
            sync.lite_topics.iter().try_for_each(|name| check::lite_topic(name))?;
        }
        let quota = lite_quota(&*self.lite_group(group, topic).await?);
        if sync.lite_topics.len() as i64 > i64::from(quota) + QUOTA_SLACK {
            let text = format!("lite subscription quota exceeded: {quota}");
            return Err(refusal(status::LITE_SUBSCRIPTION_QUOTA, text));
        }
        self.tell_brokers(action, topic, group, sync.lite_topics).await?;
        Ok(StatusReply { status: ok() })
    }

    /// For a client that terminates, or whose telemetry stream breaks.
    pub async fn leave_lite_topics(&self) {
        if let Some(client) = self.process.client(self.client_id())
            && client.settings.client_type() == ClientType::LitePushConsumer
            && let Some(Subscription { group, subscriptions, .. }) = &client.settings.subscription
            && let Some(first) = subscriptions.first()
        {
            drop(
                self.tell_brokers(lite_action::REMOVE_ALL, name(&first.topic), name(group), Vec::new()).await,
            );
        }
    }

    async fn tell_brokers(
        &self,
        action: &str,
        topic: &str,
        group: &str,
        lite_topic_set: Vec<String>,
    ) -> Answer {
        let route = self.process.route(topic).await?;
        let [action, client_id, group, topic] = [action, self.client_id(), group, topic].map(str::to_owned);
        let subscription_set =
            vec![LiteChange { action, client_id, group, topic, lite_topic_set, offset_option: None }];
        let request = SyncLiteTopics { changes: LiteChanges { subscription_set }, ..Default::default() };
        let readable = route.queue_datas.iter().filter(|data| data.perm & perm::READ != 0);
        let masters = readable.filter_map(|data| master(&route, &data.broker_name));
        let mut result = Ok(());
        for reply in Vec::from_iter(masters.map(|address| self.process.call(address, &request))) {
            result = result.and(reply.await);
        }
        result.map_err(failure)
    }
}
