//! An ordered topic's fixed list of queues, which name servers keep apart from its route.

use liftmq_remoting::protocol::command::{DeleteValue, GetValue, ORDER_LISTS, PutValue};

use super::Session;
use crate::model::{Refusal, Result, unless};

/// How many queues a broker now has to send to.
pub(super) struct Resized<'a> {
    pub broker: &'a str,
    pub queues: i32,
    /// It did not have the topic before. One that did and is not listed was left out on purpose.
    pub is_new: bool,
}

impl Session {
    /// Brings the topic's list up to date, if it has one. Brokers keep their places in it.
    pub(super) async fn update_order_list(&self, topic: &str, changes: &[Resized<'_>]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let Some(mut entries) = self.order_list(topic).await? else { return Ok(()) };
        for Resized { broker, queues, is_new } in changes {
            let entry = format!("{broker}:{queues}");
            match entries.iter_mut().find(|entry| entry.split(':').next() == Some(broker)) {
                Some(listed) => *listed = entry,
                None => entries.extend(is_new.then_some(entry)),
            }
        }
        self.put_order_list(topic, &entries).await
    }

    /// The list would otherwise apply to a later topic of that name. Other clusters' brokers stay in it.
    pub(super) async fn delete_order_list(&self, topic: &str) -> Result<()> {
        if !self.instance.settings.cluster.is_empty() {
            let (mut entries, own) =
                (self.order_list(topic).await?.unwrap_or_default(), self.brokers().await?);
            entries.retain(|entry| own.iter().all(|broker| entry.split(':').next() != Some(&broker.name)));
            if !entries.is_empty() {
                return self.put_order_list(topic, &entries).await;
            }
        }
        let delete = DeleteValue { table: ORDER_LISTS.into(), key: topic.into() };
        let told = self.tell(&self.instance.name_servers.addresses().await?, &delete).await;
        unless(Refusal::Unsupported, told).map(drop)
    }

    /// Entries such as `broker-a:4`.
    async fn order_list(&self, topic: &str) -> Result<Option<Vec<String>>> {
        let request = GetValue { table: ORDER_LISTS.into(), key: topic.into() };
        let lists = self.instance.name_servers.ask(&request).await;
        let lists = unless(Refusal::Unsupported, unless(Refusal::NotFound, lists))?.flatten();
        let list = lists.into_iter().flatten().find(|list| !list.value.is_empty());
        Ok(list.map(|list| list.value.split_terminator(';').map(str::to_owned).collect()))
    }

    async fn put_order_list(&self, topic: &str, entries: &[String]) -> Result<()> {
        let put = PutValue { table: ORDER_LISTS.into(), key: topic.into(), value: entries.join(";") };
        let told = self.tell(&self.instance.name_servers.addresses().await?, &put).await;
        told.map_err(|error| error.context("its order list is stale"))
    }
}
