//! Asking several brokers at once, so that one failure hides no other broker's answer.

use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::Command;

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

/// Runs `ask` for every broker at once.
pub(super) async fn ask_each<T, F: Future<Output = Result<T>>>(
    brokers: &[Arc<Broker>],
    ask: impl Fn(Arc<Broker>) -> F,
) -> Result<Partial<Vec<T>>> {
    let asking: Vec<_> = brokers.iter().cloned().map(ask).collect();
    let mut gathered = Partial::whole(Vec::new());
    for (answer, broker) in join_all(asking).await.into_iter().zip(brokers) {
        match answer {
            Ok(answer) => gathered.value.push(answer),
            Err(error) => gathered.missing.push(Missing { broker: broker.name.to_string(), error }),
        }
    }
    if gathered.value.is_empty() { gathered.complete().map(Partial::whole) } else { Ok(gathered) }
}

impl Session {
    /// Every broker that any name server lists, by name.
    pub(super) async fn brokers(&self) -> Result<Vec<Arc<Broker>>> {
        let listed = self.instance.name_servers.listed_brokers().await?;
        if listed.is_empty() {
            return Err(Error::new(ErrorKind::NoRoute, "the name servers list no broker"));
        }
        Ok(listed.iter().map(|data| self.instance.brokers.learn(data)).collect())
    }

    /// The brokers that have a topic, by name.
    pub(super) async fn hosts(&self, topic: &str) -> Result<Vec<Arc<Broker>>> {
        let mut brokers = self.instance.routes.fresh(topic).await?.brokers.clone();
        brokers.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(brokers)
    }

    /// Sends `command` to every master and replica.
    pub(super) async fn tell_all<C: Command + Sync>(&self, command: &C) -> Result<()> {
        let tell = |broker: Arc<Broker>| async move {
            let addresses: Vec<_> =
                broker.addresses().iter().map(|(_, address)| address.to_string()).collect();
            self.tell(&addresses, command).await
        };
        ask_each(&self.brokers().await?, tell).await?.complete().map(drop)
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
