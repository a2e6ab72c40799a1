//! Nodes and messages for the tests.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use liftmq::{Admin, Client};
use liftmq_bus::{Bus, BusBuilder, Error, ErrorKind, Message, NodeEvent, Request, Service};
use liftmq_tests::{Cluster, PATIENCE, eventually_eq, eventually_some};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

macro_rules! messages {
    ($($name:ident),+) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct $name(pub String);

        impl Message for $name {
            const NAME: &str = concat!("test.", stringify!($name));
        }

        impl Request for $name {
            type Reply = String;
        }
    )+};
}

messages!(Ask, Other);

pub fn ask(text: impl ToString) -> Ask {
    Ask(text.to_string())
}

/// Answers an [`Ask`] with its node's name.
pub fn who(service: &str) -> Service {
    Service::new(service).on(|_: Ask, context| async move { Ok(context.bus().origin().node().to_owned()) })
}

pub fn client(name_server: &str) -> Client {
    Client::builder().name_server(name_server).request_timeout(PATIENCE).build().unwrap()
}

/// A node whose time limits leave room for a starved machine. Tests of a limit set their own.
pub fn patient(name_server: &str, bus: &str, app: &str, node: &str) -> BusBuilder {
    let builder = Bus::builder(app).client(&client(name_server)).name(bus).node(node).queues(2);
    builder.lease(PATIENCE).send_timeout(PATIENCE).call_timeout(PATIENCE).shutdown_timeout(PATIENCE)
}

/// A bus that no other test uses.
pub struct Rig {
    pub cluster: Cluster,
    pub name: String,
    /// What its nodes are given as their name server.
    pub address: String,
    /// How many queues each node has of a group, by group and node.
    pub shares: Arc<Mutex<BTreeMap<(String, String), usize>>>,
}

impl Rig {
    pub fn new(cluster: &Cluster) -> Self {
        let (name, address) = (cluster.unique("b"), cluster.name_server().to_owned());
        crate::proxy::interpose_if_asked(Self {
            cluster: cluster.clone(),
            name,
            address,
            shares: Arc::default(),
        })
    }

    pub fn builder(&self, app: &str, node: &str) -> BusBuilder {
        let (shares, name) = (self.shares.clone(), node.to_owned());
        patient(&self.address, &self.name, app, node).on_event(move |event| {
            if let NodeEvent::Client {
                group, event: liftmq::Event::AssignmentChanged { queues, .. }, ..
            } = event
            {
                shares.lock().insert((group, name.clone()), queues.len());
            }
        })
    }

    /// Waits until the group's two members have this many queues each, so that none changes hands.
    pub async fn await_balance(&self, group: &str, queues: usize) {
        let shares = async || {
            Vec::from_iter(
                self.shares.lock().iter().filter(|(key, _)| key.0 == group).map(|(_, queues)| *queues),
            )
        };
        eventually_eq("the members' queues", [queues; 2], shares).await;
    }

    pub async fn node(&self, app: &str, node: &str) -> Bus {
        self.builder(app, node).start().await.unwrap()
    }

    pub fn topic(&self, kind: &str) -> String {
        format!("{}--{kind}", self.name)
    }

    pub async fn admin(&self) -> Admin {
        let admin = Admin::builder().client(&client(self.cluster.name_server())).build().unwrap();
        admin.start().await.unwrap();
        admin
    }
}

pub async fn await_offers(bus: &Bus, service: &str, count: usize) {
    let offers =
        async || bus.nodes().iter().filter(|node| node.services.iter().any(|it| it == service)).count();
    eventually_eq("the nodes that offer the service", count, offers).await;
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{error:?} is no {kind:?} with {text:?}"
    );
}

/// What handlers have seen. Clones share it.
pub struct Seen<T = String>(Arc<Mutex<Vec<T>>>);

impl<T> Clone for Seen<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Seen<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, item: impl Into<T>) {
        self.0.lock().push(item.into());
    }

    /// For a handler that does nothing else.
    pub fn note(&self, item: impl Into<T>) -> std::future::Ready<()> {
        self.push(item);
        std::future::ready(())
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Takes the oldest item.
    pub fn take(&self) -> Option<T> {
        let mut items = self.0.lock();
        (!items.is_empty()).then(|| items.remove(0))
    }

    /// Waits for the oldest item, and takes it.
    pub async fn next(&self) -> T {
        eventually_some("a handler is called", async || self.take()).await
    }
}

impl<T: Clone> Seen<T> {
    pub fn all(&self) -> Vec<T> {
        self.0.lock().clone()
    }
}

impl Seen<NodeEvent> {
    /// For a builder's `on_event`.
    pub fn listener(&self) -> impl Fn(NodeEvent) + Send + Sync + use<> {
        let seen = self.clone();
        move |event| seen.push(event)
    }

    /// Waits for an event of which `read` makes something, and takes it with all before it.
    pub async fn until<T>(&self, read: impl Fn(NodeEvent) -> Option<T>) -> T {
        loop {
            if let Some(found) = read(self.next().await) {
                return found;
            }
        }
    }
}

impl Seen {
    /// Waits until exactly these have been seen, in any order.
    pub async fn becomes(&self, expected: &[impl ToString]) {
        let sorted = |mut items: Vec<String>| {
            items.sort();
            items
        };
        let expected = sorted(expected.iter().map(ToString::to_string).collect());
        eventually_eq("what was seen", expected, async || sorted(self.all())).await;
    }
}
