//! Who is connected to send.

use std::sync::Arc;

use liftmq_remoting::protocol::command::{GetProducerConnections, GetProducers};
use liftmq_remoting::protocol::version;

use super::fan_out::{Partial, ask_each};
use super::members::language_of;
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Refusal, Result, unless};

/// Every Java client has a producer of this group, even one that only consumes.
const INNER_GROUP: &str = "CLIENT_INNER_PRODUCER";

/// A producer's connection to one broker.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct ProducerInfo {
    /// The producer's group.
    pub group: String,
    /// The id of its client.
    pub client_id: String,
    /// The broker's name.
    pub broker: String,
    /// Where it connects from.
    pub address: String,
    /// As for a [member](super::MemberInfo::language).
    pub language: String,
}

impl Admin {
    /// The connections of one producer group or, from 4.9.4, of all, sorted. A broker learns of a producer
    /// from its first heartbeat.
    pub async fn producers(&self, group: Option<&str>) -> Result<Partial<Vec<ProducerInfo>>> {
        let session = self.0.lifecycle.running("list producers")?;
        let group = group.map(|group| self.0.settings.namespace.group(group)).transpose()?;
        let ask = |broker| session.producers(broker, group.as_deref());
        Ok(ask_each(&session.brokers().await?, ask).await?.merged(Clone::clone))
    }
}

impl Session {
    async fn producers(&self, broker: Arc<Broker>, group: Option<&str>) -> Result<Vec<ProducerInfo>> {
        let remoting = &self.instance.remoting;
        let describe = |group: &str, client_id, address: &str, language: &str| ProducerInfo {
            group: self.unwrap(group),
            client_id,
            broker: broker.name.to_string(),
            address: address.rsplit('/').next().unwrap_or_default().into(),
            language: language_of(language),
        };
        if let Some(group) = group {
            let reply = remoting.call_master(&broker, &GetProducerConnections { group: group.into() }).await;
            let listed = unless(Refusal::NoMembers, reply)?.unwrap_or_default().0.connection_set.into_iter();
            return Ok(listed
                .map(|one| describe(group, one.client_id, &one.client_addr, &one.language))
                .collect());
        }
        // An older broker may never answer a request that it lacks. Any reply tells its version.
        let master = broker.require_master()?;
        self.status(&master).await?;
        if remoting.pool.connection(&master).peer_version().is_some_and(|release| release < version::V4_9_4) {
            return Err(Error::new(ErrorKind::Unsupported, "before 4.9.4, it lists producers only by group"));
        }
        let mut all = Vec::new();
        for (group, listed) in remoting.call_master(&broker, &GetProducers {}).await?.0.data {
            let listed =
                listed.into_iter().filter(|_| group != INNER_GROUP && self.own_name(&group).is_some());
            all.extend(listed.map(|one| describe(&group, one.client_id, &one.remote_address, &one.language)));
        }
        Ok(all)
    }
}
