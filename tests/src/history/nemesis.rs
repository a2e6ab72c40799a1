//! Carries faults out, and undoes them.

use super::node::{Launcher, Node};
use super::schedule::{Fault, NAME_SERVERS};
use crate::{Interposer, OwnCluster, Server, within};

pub(super) struct Nemesis<'a> {
    pub cluster: &'a mut OwnCluster,
    /// In front of Apache. The mock does its own network faults.
    pub proxy: Option<Interposer>,
    pub launcher: &'a Launcher,
    pub consumers: Vec<Option<Node>>,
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
                    self.front(label).expect("there is a proxy").resume();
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
