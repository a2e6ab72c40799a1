//! The topics and groups that RocketMQ makes for itself.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::names;

use super::Admin;
use crate::model::Result;

const TOPIC_PREFIXES: [&str; 4] = [names::RETRY_PREFIX, names::DEAD_LETTER_PREFIX, "rmq_sys_", "RMQ_SYS_"];
const TOPICS: [&str; 7] = [
    "BenchmarkTest",
    "CHECKPOINT_TOPIC",
    "OFFSET_MOVED_EVENT",
    names::SCHEDULE_TOPIC,
    "SELF_TEST_TOPIC",
    names::AUTO_CREATE_TOPIC,
    "TRANS_CHECK_MAX_TIME_TOPIC",
];
const GROUP_PREFIXES: [&str; 2] = ["CID_RMQ_SYS_", "CID_ONS"];
const GROUPS: [&str; 5] =
    ["CID_SYS_RMQ_TRANS", "FILTERSRV_CONSUMER", "SCHEDULE_CONSUMER", "SELF_TEST_C_GROUP", names::TOOLS_GROUP];

/// Whether a consumer group is one of RocketMQ's own, rather than an application's.
pub fn is_system_group(name: &str) -> bool {
    GROUPS.contains(&name) || GROUP_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Each broker also has a topic with its own name, and one with its cluster's.
pub(super) struct SystemTopics(BTreeSet<String>);

impl SystemTopics {
    pub fn contains(&self, name: &str) -> bool {
        TOPICS.contains(&name)
            || TOPIC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || name.ends_with(names::REPLY_SUFFIX)
            || self.0.contains(name)
    }
}

impl super::Session {
    pub(super) async fn system_topics(&self) -> Result<SystemTopics> {
        let listed = self.instance.name_servers.listed_brokers().await?;
        Ok(SystemTopics(listed.into_iter().flat_map(|data| [data.broker_name, data.cluster]).collect()))
    }
}

impl Admin {
    /// The [`topics`](Self::topics), less RocketMQ's own and the groups' retry and dead-letter topics.
    pub async fn application_topics(&self) -> Result<Vec<String>> {
        let session = self.0.lifecycle.running("list topics")?;
        let (mut topics, system) = tokio::try_join!(self.topics(), session.system_topics())?;
        topics.retain(|topic| !system.contains(topic));
        Ok(topics)
    }
}
