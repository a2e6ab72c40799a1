//! [`BROKER_A`] as a group of Apache brokers that elects its master.

use std::time::Duration;

use liftmq_remoting::protocol::command::*;

use super::jvm::next_port;
use super::{OwnCluster, Setup};
use crate::wait::poll;
use crate::{BROKER_A, eventually, eventually_eq, eventually_some};

const LABELS: [&str; 3] = ["n0", "n1", "n2"];
/// A 5.x master that is demoted during a transaction check waits up to 90 s for it before it registers.
const STEPPING_DOWN: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replication {
    /// Two brokers, and a controller inside the name server. 5.x only.
    Controller,
    /// Three brokers that run Raft among themselves.
    DLedger,
}

impl Replication {
    pub fn labels(self) -> &'static [&'static str] {
        &LABELS[..if self == Self::Controller { 2 } else { 3 }]
    }
}

impl Setup {
    /// Starts one name server and the group, and returns once it has a master and every replica.
    pub async fn start_replicated(self, replication: Replication) -> OwnCluster {
        let address = || format!("127.0.0.1:{}", next_port());
        let controller = address();
        let setup = self.name_servers(1).brokers(0).apache_broker(["mappedFileSizeCommitLog=16777216"]);
        let setup = match replication {
            Replication::Controller => {
                let setup = setup.apache_name_server([
                    "enableControllerInNamesrv=true",
                    "controllerDLegerGroup=controllers",
                    "controllerDLegerSelfId=n0",
                    &format!("controllerDLegerPeers=n0-{controller}"),
                    "mappedFileSize=16777216",
                ]);
                // Without the last, a master confirms what its successor may not have.
                setup.apache_broker([
                    "enableControllerMode=true",
                    &format!("controllerAddr={controller}"),
                    "allAckInSyncStateSet=true",
                ])
            }
            Replication::DLedger => setup.apache_broker([
                "enableDLegerCommitLog=true",
                &format!("dLegerGroup={BROKER_A}"),
                &format!("dLegerPeers={}", LABELS.map(|label| format!("{label}-{}", address())).join(";")),
            ]),
        };
        let mut cluster = setup.start().await;
        cluster.controller = (replication == Replication::Controller).then_some(controller);
        for label in replication.labels() {
            cluster.spawn_broker(label, BROKER_A, &[&format!("dLegerSelfId={label}")]);
        }
        for label in replication.labels() {
            cluster.await_ready(label).await;
        }
        cluster.await_master().await;
        cluster
    }
}

impl OwnCluster {
    /// The label of the master that the name server lists.
    pub async fn master(&self) -> Option<&'static str> {
        let address = self.broker_table().await.remove(BROKER_A)?.broker_addrs.remove(&MASTER_ID)?;
        LABELS.into_iter().find(|label| self.jvms.get(*label).is_some_and(|jvm| jvm.address() == address))
    }

    pub async fn await_master(&self) -> &'static str {
        eventually_some("a master is listed", async || self.master().await).await
    }

    /// Waits until every replica has copied these topics, without which it could not take over.
    pub async fn await_replicas(&self, topics: &[String]) {
        for jvm in LABELS.iter().filter_map(|label| self.jvms.get(*label)) {
            eventually("a replica has the topics", async || {
                self.call_address(&jvm.address(), &GetTopicConfigs {}).await.is_ok_and(|Json(configs)| {
                    topics.iter().all(|topic| configs.topic_config_table.contains_key(topic))
                })
            })
            .await;
        }
    }

    /// Waits until every replica could take over: it is listed, has all that the master has of the topic
    /// now, and is in the controller's set of those in sync.
    pub async fn await_caught_up(&self, topic: &str) {
        let end = self.max_offset(&crate::queue(topic, BROKER_A, 0)).await;
        let ask = GetMaxOffset { topic: topic.into(), queue_id: 0, broker_name: BROKER_A.into() };
        for jvm in LABELS.iter().filter_map(|label| self.jvms.get(*label)) {
            let has_caught_up = async || {
                let listed = self.broker_table().await.remove(BROKER_A).unwrap_or_default().broker_addrs;
                if !listed.values().any(|address| *address == jvm.address()) {
                    return Err(format!("{} is not among {listed:?}", jvm.address()));
                }
                match self.call_address(&jvm.address(), &ask).await {
                    Ok(reply) if reply.offset >= end => Ok(()),
                    reply => Err(format!("{} says {reply:?}, and the master {end}", jvm.address())),
                }
            };
            poll(STEPPING_DOWN, has_caught_up).await.expect("a replica catches up");
        }
        let Some(controller) = &self.controller else { return };
        eventually_eq("the replicas in sync", Replication::Controller.labels().len(), async || {
            let states =
                self.call_address(controller, &GetSyncState { brokers: vec![BROKER_A.into()] }).await;
            let state = states.ok().and_then(|mut states| states.0.replicas_info_table.remove(BROKER_A));
            state.map_or(0, |state| state.in_sync_replicas.len())
        })
        .await;
    }
}
