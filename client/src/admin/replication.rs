//! How far each replica is behind its master, and which of them are in sync.

use std::sync::Arc;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{
    GetControllerLeader, GetHaStatus, GetSyncState, MASTER_ID, SyncState,
};

use super::broker_config::Config;
use super::fan_out::{Missing, Partial, ask_each};
use super::{Admin, Session};
use crate::model::{Broker, Error, ErrorKind, Result};

/// How a broker's master is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplicationMode {
    /// By its settings. It confirms a message without waiting for a replica.
    Async,
    /// By its settings. It waits for replicas before it confirms a message.
    Sync,
    /// By a 5.x controller, among those in sync.
    Controller,
    /// By the servers' own vote.
    DLedger,
}

/// A broker's master, or one of its replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplicaInfo {
    /// The broker's name.
    pub broker: String,
    /// 0 for the master.
    pub id: i64,
    /// The server's address.
    pub address: String,
    /// How the broker replicates.
    pub mode: ReplicationMode,
    /// Where its commit log ends, if it answered.
    pub log_end: Option<u64>,
    /// How many bytes of the master's commit log it lacks, if both answered.
    pub bytes_behind: Option<u64>,
    /// Whether it is in the controller's set or, without one, within the distance that the master allows.
    /// DLedger has no such set.
    pub is_in_sync: Option<bool>,
}

fn mode(config: &Config) -> ReplicationMode {
    let is = |name: &str, value: &str| config.get(name).is_some_and(|found| found == value);
    match () {
        () if is("enableControllerMode", "true") => ReplicationMode::Controller,
        () if is("enableDLegerCommitLog", "true") => ReplicationMode::DLedger,
        () if is("brokerRole", "SYNC_MASTER") => ReplicationMode::Sync,
        () => ReplicationMode::Async,
    }
}

impl Admin {
    /// Every master and replica, by name and id. Only a controller knows of a replica that is down; the
    /// name servers forget it.
    pub async fn replicas(&self) -> Result<Partial<Vec<ReplicaInfo>>> {
        let session = self.0.lifecycle.running("examine replicas")?;
        let Partial { value, mut missing } =
            ask_each(&session.brokers().await?, |broker| session.replicas(broker)).await?;
        missing.extend(value.iter().flat_map(|broker| broker.missing.clone()));
        let value = value.into_iter().map(|broker| broker.value).collect();
        Ok(Partial { value, missing }.merged(|replica: &ReplicaInfo| (replica.broker.clone(), replica.id)))
    }
}

impl Session {
    async fn replicas(&self, broker: Arc<Broker>) -> Result<Partial<Vec<ReplicaInfo>>> {
        let (servers, mut errors) = (broker.addresses(), Vec::new());
        let config = match self.config(&broker.reader()?).await {
            Err(error) if error.code().is_none() && servers.len() > 1 => self.config(&servers[1].1).await?,
            config => config?,
        };
        let log_end = |address: Arc<str>| async move {
            Ok(self.status(&address).await?.get("commitLogMaxOffset").and_then(|end| end.parse().ok()))
        };
        let ends: Vec<Result<Option<u64>>> =
            join_all(servers.iter().map(|(_, address)| log_end(address.clone()))).await;
        let ends = Vec::from_iter(ends.into_iter().map(|end| end.map_err(|error| errors.push(error)).ok()?));
        let master_end =
            servers.iter().zip(&ends).find(|((id, _), _)| *id == MASTER_ID).and_then(|(_, end)| *end);
        let mode = mode(&config);
        let describe = |id, address: &str, log_end: Option<u64>| ReplicaInfo {
            broker: broker.name.to_string(),
            id,
            address: address.into(),
            mode,
            log_end,
            bytes_behind: master_end.zip(log_end).map(|(master, own)| master.saturating_sub(own)),
            is_in_sync: None,
        };
        let mut replicas =
            Vec::from_iter(servers.iter().zip(ends).map(|((id, address), end)| describe(*id, address, end)));
        let judged = match mode {
            ReplicationMode::DLedger => Ok(()),
            ReplicationMode::Controller => self.sync_state(&broker, &config).await.map(|state| {
                let in_sync = state.in_sync_replicas.into_iter().map(|replica| (replica, true));
                for (known, is_in_sync) in
                    in_sync.chain(state.not_in_sync_replicas.into_iter().map(|r| (r, false)))
                {
                    let at = replicas.iter().position(|listed| listed.address == known.broker_address);
                    let at = at.unwrap_or_else(|| {
                        replicas.push(describe(known.broker_id, &known.broker_address, None));
                        replicas.len() - 1
                    });
                    replicas[at].is_in_sync = Some(is_in_sync);
                }
            }),
            _ => self.judge_by_distance(&broker, &config, &mut replicas).await,
        };
        errors.extend(judged.err());
        let missing = errors.into_iter().map(|error| Missing { broker: broker.name.to_string(), error });
        Ok(Partial { value: replicas, missing: missing.collect() })
    }

    async fn sync_state(&self, broker: &Broker, config: &Config) -> Result<SyncState> {
        let (remoting, request) =
            (&self.instance.remoting, GetSyncState { brokers: vec![broker.name.to_string()] });
        let mut failure = Error::new(ErrorKind::NoRoute, "the broker names none");
        for controller in config.get("controllerAddr").into_iter().flat_map(|list| list.split_terminator(';'))
        {
            let asked = async {
                let leader = remoting.call(controller.trim(), &GetControllerLeader {}).await?;
                remoting.call(&leader.address, &request).await
            };
            match asked.await {
                Ok(mut states) => {
                    return Ok(states.0.replicas_info_table.remove(&*broker.name).unwrap_or_default());
                }
                Err(error) => failure = error,
            }
        }
        Err(failure.context("cannot ask its controller"))
    }

    /// A 5.x master also wants a connection from a replica. It names those only by a port that nobody else
    /// knows, so its count of them is all that can be used.
    async fn judge_by_distance(
        &self,
        broker: &Broker,
        config: &Config,
        all: &mut [ReplicaInfo],
    ) -> Result<()> {
        let limit = ["haMaxGapNotInSync", "haSlaveFallbehindMax"].iter().find_map(|name| config.get(*name));
        let limit = limit.and_then(|limit| limit.parse::<u64>().ok());
        for replica in &mut *all {
            replica.is_in_sync = replica.bytes_behind.zip(limit).map(|(behind, limit)| behind < limit);
        }
        let is_near =
            |replica: &&mut ReplicaInfo| replica.id != MASTER_ID && replica.is_in_sync == Some(true);
        let near = Vec::from_iter(all.iter_mut().filter(is_near));
        if !near.is_empty() && self.instance.remoting.is_v5(broker).await? {
            let connected =
                self.instance.remoting.call_master(broker, &GetHaStatus {}).await?.0.in_sync_slave_nums;
            if (connected.max(0) as usize) < near.len() {
                near.into_iter().for_each(|replica| replica.is_in_sync = (connected == 0).then_some(false));
            }
        }
        Ok(())
    }
}
