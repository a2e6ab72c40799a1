//! Carries faults out, and undoes them.

use std::time::Duration;

use super::node::{Launcher, Node};
use super::schedule::{Fault, NAME_SERVERS};
use super::{Election, now};
use crate::{Interposer, OwnCluster, PATIENCE, Replication, Server, within};

pub(super) struct Nemesis<'a> {
    pub cluster: &'a mut OwnCluster,
    /// In front of Apache. The mock does its own network faults.
    pub proxy: Option<Interposer>,
    pub launcher: &'a Launcher,
    pub consumers: Vec<Option<Node>>,
    pub replication: Option<Replication>,
    /// The members of a replicated broker that are killed or paused.
    pub struck: Vec<&'static str>,
}

impl Nemesis<'_> {
    fn front(&self, label: &str) -> Option<Server> {
        let proxy = self.proxy.as_ref()?;
        Some(match NAME_SERVERS.iter().position(|name| *name == label) {
            Some(index) => proxy.name_servers()[index].clone(),
            None => proxy.broker(label),
        })
    }

    pub async fn strike(&mut self, fault: &Fault) {
        match *fault {
            Fault::Kill(label) | Fault::Stop(label) => {
                if matches!(fault, Fault::Kill(_)) {
                    self.cluster.kill(label).await;
                } else {
                    let process = self.cluster.process(label);
                    process.signal("TERM").await;
                    within("the server stops", process.child.wait()).await.unwrap();
                }
                if let Some(front) = self.front(label) {
                    front.refuse().await;
                }
            }
            Fault::Pause(label) => self.cluster.freeze(label).await,
            Fault::Cut(label) => match self.front(label) {
                Some(front) => front.cut(),
                None => self.cluster.mock_server(label).disconnect_clients(),
            },
            Fault::Silence(label) => self.front(label).expect("there is a proxy").silence(),
            Fault::KillConsumer(index) => {
                if let Some(node) = self.consumers[index].take() {
                    node.kill().await;
                }
            }
            Fault::PauseConsumer(index) => self.signal_consumer(index, "STOP").await,
            Fault::StopConsumer(index) => {
                self.signal_consumer(index, "CONT").await;
                if let Some(node) = self.consumers[index].take() {
                    node.stop().await;
                }
            }
            Fault::KillMaster | Fault::PauseMaster => self.depose(fault).await,
            Fault::LoseQuorum => {
                let master = self.cluster.await_master().await;
                let labels = self.replication.expect("the broker is replicated").labels();
                for label in labels.iter().filter(|label| **label != master) {
                    self.cluster.freeze(label).await;
                    self.struck.push(label);
                }
            }
            Fault::Move(label) => {
                self.cluster.mock_server(label).restart_on_new_port().expect("a port is free")
            }
            Fault::ExpireLocks(label) => self.cluster.mock().broker(label).expire_locks(),
            Fault::StaleRoutes(index) => self.cluster.mock().name_servers()[index].freeze_routes(),
            Fault::ForgottenRoutes(index) => self.cluster.mock().name_servers()[index].forget_routes(),
            Fault::ShuffledRoutes(index) => self.cluster.mock().name_servers()[index].shuffle_routes(),
            Fault::Requests(label, ref fault) => self.cluster.mock_server(label).inject(fault.clone()),
        }
    }

    /// Returns once another master is listed.
    async fn depose(&mut self, fault: &Fault) {
        let (old, struck) = (self.cluster.await_master().await, now());
        match fault {
            Fault::KillMaster => self.cluster.kill(old).await,
            _ => self.cluster.freeze(old).await,
        }
        self.struck.push(old);
        // Not `eventually`, whose pauses would hide a tenth of a second of the client's delay.
        let elected = async {
            while self.cluster.master().await.is_none_or(|master| master == old) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(2 * PATIENCE, elected).await.expect("another master is listed");
        let election = Election { cause: format!("{fault:?}"), struck, listed: now() };
        self.launcher.history.lock().elections.push(election);
    }

    /// Returns once every server and consumer is up again.
    pub async fn heal(&mut self, faults: &[Fault]) {
        let is_mock = self.cluster.target().is_mock();
        if is_mock {
            self.cluster.mock().heal().expect("the servers restart");
        }
        for fault in faults {
            match *fault {
                Fault::PauseConsumer(index) => self.signal_consumer(index, "CONT").await,
                _ if is_mock => {}
                Fault::Pause(label) => self.cluster.thaw(label).await,
                Fault::Kill(label) | Fault::Stop(label) | Fault::Silence(label) => {
                    if !matches!(fault, Fault::Silence(_)) {
                        self.cluster.restart(label).await;
                    }
                    self.front(label).into_iter().for_each(|front| front.resume());
                }
                Fault::KillMaster | Fault::PauseMaster | Fault::LoseQuorum => {
                    for label in std::mem::take(&mut self.struck) {
                        match fault {
                            Fault::KillMaster => self.cluster.restart(label).await,
                            _ => self.cluster.thaw(label).await,
                        }
                    }
                    self.cluster.await_caught_up(&self.launcher.workload.plain_topic).await;
                }
                _ => {}
            }
        }
        for place in self.consumers.iter_mut().filter(|place| place.is_none()) {
            *place = Some(self.launcher.start("consumer").await);
        }
    }

    async fn signal_consumer(&self, index: usize, signal: &str) {
        if let Some(node) = &self.consumers[index] {
            node.process.signal(signal).await;
        }
    }
}
