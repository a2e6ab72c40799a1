//! The cluster's servers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{GetClusterInfo, GetRuntimeInfo};
use tokio::time::Instant;

use super::fan_out::Server;
use super::{Admin, Session};
use crate::model::{Broker, Refusal, Result};

const STATUS_RETRY: Duration = Duration::from_millis(100);

/// One server of a broker: its master or a replica.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BrokerInfo {
    /// The cluster's name.
    pub cluster: String,
    /// The name that a master and its replicas share.
    pub name: String,
    /// 0 for the master.
    pub id: i64,
    /// The address that it advertises to clients.
    pub address: String,
    /// Its own figures under Apache's names, such as `putTps`, or why it gave none.
    pub status: Result<BTreeMap<String, String>>,
}

impl BrokerInfo {
    /// Such as `5.5.0`, if it answered.
    pub fn version(&self) -> Option<String> {
        Some(self.status.as_ref().ok()?.get("brokerVersionDesc")?.trim_start_matches('V').replace('_', "."))
    }
}

/// One of the name servers that the admin was given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NameServerInfo {
    /// Its address.
    pub address: String,
    /// The brokers that it lists, each with its cluster's name, or why it gave no answer.
    pub brokers: Result<BTreeMap<String, String>>,
}

impl Admin {
    /// Every master and replica that the name servers list, by name and id.
    pub async fn brokers(&self) -> Result<Vec<BrokerInfo>> {
        let session = self.0.lifecycle.running("list brokers")?;
        let describe = |Server { broker, id, address }| async move {
            let (cluster, name) = (broker.cluster().to_string(), broker.name.to_string());
            BrokerInfo {
                cluster,
                name,
                id,
                status: session.status(&address).await,
                address: address.to_string(),
            }
        };
        Ok(join_all(session.servers(&[]).await?.into_iter().map(describe)).await)
    }

    /// The names of the clusters that the name servers list, sorted, whichever this admin is set to.
    pub async fn clusters(&self) -> Result<Vec<String>> {
        let instance = &self.0.lifecycle.running("list clusters")?.instance;
        let listed = instance.name_servers.listed_brokers().await?;
        Ok(Vec::from_iter(BTreeSet::from_iter(listed.into_iter().map(|data| data.cluster))))
    }

    /// What each name server knows, by address.
    pub async fn name_servers(&self) -> Result<Vec<NameServerInfo>> {
        let instance = &self.0.lifecycle.running("list name servers")?.instance;
        let ask = |address: String| async move {
            let answer = instance.remoting.call(&address, &GetClusterInfo {}).await;
            let listed = answer.map(|info| info.0.broker_addr_table.into_iter());
            let brokers = listed.map(|listed| listed.map(|(name, data)| (name, data.cluster)).collect());
            NameServerInfo { address, brokers }
        };
        Ok(join_all(instance.name_servers.addresses().await?.into_iter().map(ask)).await)
    }
}

impl Session {
    /// Waits for a broker that has only just started.
    pub(super) async fn status(&self, address: &str) -> Result<BTreeMap<String, String>> {
        let give_up_at = self.instance.remoting.request_deadline();
        loop {
            match self.instance.remoting.call(address, &GetRuntimeInfo {}).await {
                Err(error) if error.is(Refusal::NotReady) && Instant::now() < give_up_at => {
                    tokio::time::sleep(crate::support::clock::jitter(STATUS_RETRY)).await;
                }
                answer => return answer.map(|info| info.0.table),
            }
        }
    }

    /// The master's major and minor version. 5.x gives it only as text, such as `V5_5_0`.
    pub(super) async fn version(&self, broker: &Broker) -> Result<(u32, u32)> {
        let status = self.status(&broker.require_master()?).await?;
        let text = status.get("brokerVersionDesc").map_or("", |text| text.trim_start_matches('V'));
        let mut numbers = text.split('_').map(|number| number.parse().unwrap_or(0));
        Ok((numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)))
    }
}
