//! Asking several brokers at once, so that one failure hides no other broker's answer.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{Command, MASTER_ID};

use super::Session;
use crate::model::{Broker, Error, ErrorKind, Result};

/// What some brokers answered, and which did not. When none answers, the call fails instead.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Partial<T> {
    /// The answers that came.
    pub value: T,
    /// The brokers whose part is not in `value`, or not all of it.
    pub missing: Vec<Missing>,
}

/// A broker that gave no answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Missing {
    /// The broker's name.
    pub broker: String,
    /// Why, with its address.
    pub error: Error,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "broker {}: {}", self.broker.escape_debug(), self.error)
    }
}

impl<T> Partial<T> {
    /// The value if every broker answered, or else an error that names those that did not.
    pub fn complete(self) -> Result<T> {
        let all: Vec<_> = self.missing.iter().map(Missing::to_string).collect();
        self.missing.first().map_or(Ok(self.value), |first| Err(first.error.reworded(all.join("; "))))
    }

    pub(super) fn whole(value: T) -> Self {
        Self { value, missing: Vec::new() }
    }

    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Partial<U> {
        Partial { value: change(self.value), missing: self.missing }
    }
}

impl<T> Partial<Vec<Vec<T>>> {
    /// All brokers' items as one sorted list.
    pub(super) fn merged<K: Ord>(self, key: impl FnMut(&T) -> K) -> Partial<Vec<T>> {
        self.map(|lists| {
            let mut all: Vec<_> = lists.into_iter().flatten().collect();
            all.sort_by_cached_key(key);
            all
        })
    }
}

/// A broker's master, or one of its replicas.
#[derive(Clone)]
pub(super) struct Server {
    pub broker: Arc<Broker>,
    pub id: i64,
    pub address: Arc<str>,
}

impl Server {
    pub fn label(&self) -> String {
        let name = &self.broker.name;
        if self.id == MASTER_ID { name.to_string() } else { format!("{name}#{}", self.id) }
    }
}

impl Borrow<Broker> for Server {
    fn borrow(&self) -> &Broker {
        &self.broker
    }
}

/// Runs `ask` for every broker, or every server, at once.
pub(super) async fn ask_each<B: Borrow<Broker> + Clone, T, F: Future<Output = Result<T>>>(
    brokers: &[B],
    ask: impl Fn(B) -> F,
) -> Result<Partial<Vec<T>>> {
    let asking: Vec<_> = brokers.iter().cloned().map(ask).collect();
    let mut gathered = Partial::whole(Vec::new());
    for (answer, broker) in join_all(asking).await.into_iter().zip(brokers) {
        match answer {
            Ok(answer) => gathered.value.push(answer),
            Err(error) => gathered.missing.push(Missing { broker: broker.borrow().name.to_string(), error }),
        }
    }
    if gathered.value.is_empty() { gathered.complete().map(Partial::whole) } else { Ok(gathered) }
}

pub(super) fn no_broker(name: &str, brokers: &[Arc<Broker>]) -> Error {
    let known = Vec::from_iter(brokers.iter().map(|broker| broker.name.as_str())).join(", ");
    Error::new(ErrorKind::NoRoute, format!("there is no broker {name:?}, only {known}"))
}

impl Session {
    /// Every broker of the cluster, or else every one that any name server lists, by name.
    pub(super) async fn brokers(&self) -> Result<Vec<Arc<Broker>>> {
        let (mut listed, cluster) =
            (self.instance.name_servers.listed_brokers().await?, &self.instance.settings.cluster);
        let others = listed.extract_if(.., |data| !cluster.is_empty() && data.cluster != *cluster);
        let others = BTreeSet::from_iter(others.map(|data| data.cluster));
        if listed.is_empty() {
            let text = match Vec::from_iter(others).join(", ") {
                others if others.is_empty() => "the name servers list no broker".into(),
                others => format!("the name servers list no cluster {cluster:?}, only {others}"),
            };
            return Err(Error::new(ErrorKind::NoRoute, text));
        }
        Ok(listed.iter().map(|data| self.instance.brokers.learn(data)).collect())
    }

    pub(super) async fn broker(&self, name: &str) -> Result<Arc<Broker>> {
        let brokers = self.brokers().await?;
        brokers.iter().find(|broker| broker.name == name).cloned().ok_or_else(|| no_broker(name, &brokers))
    }

    /// The masters and replicas that `wanted` has the broker's name or the address of; all if it is empty.
    pub(super) async fn servers(&self, wanted: &[String]) -> Result<Vec<Server>> {
        let (brokers, mut servers) = (self.brokers().await?, Vec::new());
        for broker in &brokers {
            let addresses = broker.addresses().into_iter();
            servers.extend(addresses.map(|(id, address)| Server { broker: broker.clone(), id, address }));
        }
        let is_named =
            |server: &Server, name: &String| server.broker.name == *name || *server.address == **name;
        if let Some(name) = wanted.iter().find(|name| !servers.iter().any(|server| is_named(server, name))) {
            return Err(no_broker(name, &brokers));
        }
        servers.retain(|server| wanted.is_empty() || wanted.iter().any(|name| is_named(server, name)));
        Ok(servers)
    }

    /// The brokers that have a topic, by name.
    pub(super) async fn hosts(&self, topic: &str) -> Result<Vec<Arc<Broker>>> {
        let mut brokers = self.instance.routes.fresh(topic).await?.brokers.clone();
        brokers.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(brokers)
    }

    /// Sends `command` to every master and replica.
    pub(super) async fn tell_all<C: Command + Sync>(&self, command: &C) -> Result<()> {
        let tell = |Server { address, .. }| async move {
            self.instance.remoting.call(&address, command).await.map(drop)
        };
        ask_each(&self.servers(&[]).await?, tell).await?.complete().map(drop)
    }

    /// Fails with one error that names every failure, and has the kind of the first.
    pub(super) async fn tell<C: Command + Sync>(&self, addresses: &[String], command: &C) -> Result<()> {
        let calls: Vec<_> =
            addresses.iter().map(|address| self.instance.remoting.call(address, command)).collect();
        let errors: Vec<_> = join_all(calls).await.into_iter().filter_map(Result::err).collect();
        let all: Vec<_> = errors.iter().map(Error::to_string).collect();
        errors.first().map_or(Ok(()), |first| Err(first.reworded(all.join("; "))))
    }
}
