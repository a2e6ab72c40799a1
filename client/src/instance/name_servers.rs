//! Asks all name servers at once, so that none that is down, stale or newly restarted misleads us.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use liftmq_remoting::protocol::command::{
    BrokerData, Command, GetClusterInfo, GetRoute, MASTER_ID, TopicRoute,
};
use liftmq_remoting::transport::BoxFuture;

use super::merge;
use crate::model::{Brokers, Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::support::{Mutex, panic};
use crate::wire::remoting::Remoting;

/// How long the others get once one server has answered.
const GRACE: Duration = Duration::from_millis(250);

pub(crate) struct NameServers {
    settings: Settings,
    wire: Arc<Remoting>,
    brokers: Arc<Brokers>,
    /// The last list from each address server, by its URL, and from the application's source, under no name.
    discovered: Mutex<BTreeMap<String, Vec<String>>>,
    /// Name servers that did not answer within the grace last time. They are waited for only briefly
    /// until they answer again.
    laggards: Mutex<BTreeSet<String>>,
}

impl NameServers {
    pub(super) fn new(settings: &Settings, wire: &Arc<Remoting>, brokers: &Arc<Brokers>) -> Self {
        let (discovered, laggards) = Default::default();
        Self {
            settings: settings.clone(),
            wire: wire.clone(),
            brokers: brokers.clone(),
            discovered,
            laggards,
        }
    }

    /// The name servers that were set, and those that address servers and the application's source last gave.
    pub async fn addresses(&self) -> Result<Vec<String>> {
        if self.discovered.lock().is_empty() {
            let discovery = self.discover();
            if self.settings.name_servers.is_empty() {
                // One source that works is enough.
                discovery
                    .await
                    .or_else(|error| if self.discovered.lock().is_empty() { Err(error) } else { Ok(()) })?;
            } else {
                // If the source takes longer, the known addresses serve. It is asked again at the next
                // refresh, or as soon as those do not answer.
                let _ = tokio::time::timeout(GRACE, discovery).await;
            }
        }
        let mut all = self.settings.name_servers.clone();
        all.extend(self.discovered.lock().values().flatten().cloned());
        all.sort();
        all.dedup();
        Ok(all)
    }

    pub(super) async fn discover(&self) -> Result<()> {
        #[cfg(feature = "address-server")]
        if !self.settings.address_servers.is_empty() {
            let asking = self.settings.address_servers.iter().map(|url| self.ask_address_server(url));
            let (listed, given) = tokio::join!(futures_util::future::join_all(asking), self.ask_source());
            return listed.into_iter().chain([given]).collect();
        }
        self.ask_source().await
    }

    #[cfg(feature = "address-server")]
    async fn ask_address_server(&self, url: &str) -> Result<()> {
        let asking = Box::pin(super::address_server::name_servers(url));
        let answer = tokio::time::timeout_at(self.wire.request_deadline(), asking).await;
        let found =
            answer.unwrap_or_else(|_| Err("it gave no answer in time".into())).map_err(|failure| {
                // The query is left out, as it may hold a token.
                let shown = url.split('?').next().unwrap_or(url);
                Error::new(ErrorKind::NoNameServer, format!("the address server {shown} failed: {failure}"))
            })?;
        self.discovered.lock().insert(url.to_owned(), found);
        Ok(())
    }

    async fn ask_source(&self) -> Result<()> {
        let Some(source) = &self.settings.name_server_source else { return Ok(()) };
        let asking = panic::contain_async(|| source.0.name_servers());
        let failure = match tokio::time::timeout_at(self.wire.request_deadline(), asking).await {
            Ok(Ok(Ok(found))) if !found.is_empty() => {
                self.discovered.lock().insert(String::new(), found);
                return Ok(());
            }
            Ok(Ok(Ok(_))) => "it gave an empty list".to_owned(),
            Ok(Ok(Err(error))) => error.to_string(),
            Ok(Err(panic)) => format!("it panicked: {panic}"),
            Err(_) => "it gave no answer in time".to_owned(),
        };
        Err(Error::new(ErrorKind::NoNameServer, format!("the name server source failed: {failure}")))
    }

    /// The successful answers, of which there is at least one.
    ///
    /// Boxed, or the code of this large future would be copied into each of its callers.
    pub fn ask<'a, C: Command<Reply: Send> + Sync>(
        &'a self,
        command: &'a C,
    ) -> BoxFuture<'a, Result<Vec<C::Reply>>> {
        Box::pin(self.ask_with_successors(command))
    }

    async fn ask_with_successors<C: Command + Sync>(&self, command: &C) -> Result<Vec<C::Reply>> {
        let servers = self.addresses().await?;
        let failure = match self.ask_each(&servers, command).await {
            Err(error) if error.kind() == ErrorKind::NoNameServer => error,
            answers => return answers,
        };
        // No name server answered, and the application's source may list new ones.
        let _ = self.discover().await;
        match self.addresses().await {
            Ok(current) if current != servers => self.ask_each(&current, command).await,
            _ => Err(failure),
        }
    }

    async fn ask_each<C: Command + Sync>(&self, servers: &[String], command: &C) -> Result<Vec<C::Reply>> {
        let ask = |(index, address)| async move { (index, self.wire.call(address, command).await) };
        let mut calls: FuturesUnordered<_> =
            servers.iter().map(String::as_str).enumerate().map(ask).collect();
        let mut waiting: BTreeSet<_> = servers.iter().collect();
        let (mut answers, mut refusal, mut failures) = (Vec::new(), None, Vec::new());
        loop {
            let next = if answers.is_empty() && refusal.is_none() {
                calls.next().await
            } else {
                let only_laggards = waiting.iter().all(|address| self.laggards.lock().contains(*address));
                // A refusal may come from a server that has just restarted, so the rest get longer.
                let grace = match (answers.is_empty(), only_laggards) {
                    (true, _) => GRACE * 4,
                    (false, false) => GRACE,
                    (false, true) => GRACE / 10,
                };
                tokio::time::timeout(grace, calls.next()).await.ok().flatten()
            };
            let Some((index, result)) = next else { break };
            waiting.remove(&servers[index]);
            match result {
                Ok(answer) => answers.push((index, answer)),
                Err(error) if error.code().is_some() || error.kind() == ErrorKind::Vetoed => {
                    refusal = Some(error)
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        *self.laggards.lock() = waiting.into_iter().cloned().collect();
        if answers.is_empty() {
            let text = format!("no name server answered: {}", failures.join("; "));
            return Err(refusal.unwrap_or_else(|| Error::new(ErrorKind::NoNameServer, text)));
        }
        // In a fixed order, so that a tie between them is settled the same way every time.
        answers.sort_by_key(|(index, _)| *index);
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    pub(super) async fn look_up(&self, topic: &str) -> Result<TopicRoute> {
        let zone = self.settings.zone.clone();
        let request =
            GetRoute { topic: topic.to_owned(), zone_mode: (!zone.is_empty()).then_some(true), zone };
        let answers = self.ask(&request).await?;
        let (route, cluster) =
            (self.merged(answers.into_iter().map(|answer| answer.0)), &self.settings.cluster);
        if cluster.is_empty() {
            return Ok(route);
        }
        let elsewhere = || Error::new(ErrorKind::NoRoute, format!("no broker of cluster {cluster:?} has it"));
        merge::within_cluster(route, cluster).ok_or_else(elsewhere)
    }

    /// Every broker that any name server lists, by name and whatever its cluster.
    pub async fn listed_brokers(&self) -> Result<Vec<BrokerData>> {
        let answers = self.ask(&GetClusterInfo {}).await?;
        let lists = answers.into_iter().map(|info| TopicRoute {
            broker_datas: info.0.broker_addr_table.into_values().collect(),
            ..TopicRoute::default()
        });
        Ok(self.merged(lists).broker_datas)
    }

    fn merged(&self, answers: impl Iterator<Item = TopicRoute>) -> TopicRoute {
        let is_dead = |data: &BrokerData| {
            data.broker_addrs
                .get(&MASTER_ID)
                .is_some_and(|master| self.brokers.failing.lock().contains(master.as_str()))
        };
        merge::merge(answers.collect(), is_dead)
    }
}
