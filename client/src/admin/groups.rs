use liftmq_remoting::protocol::command::{DeleteGroup, GroupConfig, PutGroup};

use super::{Admin, Reach};
use crate::error::Result;

impl Admin {
    /// Creates a consumer group with the broker's default settings, for clusters that do not
    /// create groups on first use. An existing group keeps its offsets, and gets those settings.
    pub async fn create_group(&self, group: &str) -> Result<()> {
        let session = self.0.lifecycle.running("create a group")?;
        let group = self.0.settings.namespace.group(group)?;
        let request =
            PutGroup { config: GroupConfig { group_name: group.clone(), ..GroupConfig::default() } };
        let created =
            async { session.tell_brokers(&session.brokers().await?, Reach::Masters, &request).await };
        created.await.map_err(|error| error.context(format_args!("cannot create group {group}")))
    }

    /// Deletes a consumer group and its offsets. Its retry and dead-letter topics stay, as they may
    /// hold messages. The group need not exist.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let session = self.0.lifecycle.running("delete a group")?;
        let group = self.0.settings.namespace.group(group)?;
        let request = DeleteGroup { group: group.clone(), remove_offsets: true, clean_offsets: true };
        let deleted = async {
            session.tell_brokers(&session.brokers().await?, Reach::MastersAndReplicas, &request).await
        };
        deleted.await.map_err(|error| error.context(format_args!("cannot delete group {group}")))
    }
}
