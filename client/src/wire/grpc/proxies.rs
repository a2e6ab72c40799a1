//! The proxies that a service knows, and which of them to call.
//!
//! In cluster mode, any proxy serves every broker, so the ones that the application gave are used. In local
//! mode, each runs inside a broker and serves only that one, so the route has to be followed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::simulation;
use liftmq_remoting::transport::Address;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use crate::model::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::support::{Mutex, Tasks};
use crate::wire::Dialler;

/// The most proxies that routes may name.
const MAX_LISTED: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) enum Standing {
    /// It has neither answered nor failed yet.
    Unknown,
    Up,
    /// A call has failed, and a heartbeat is finding out more.
    Suspect,
    Down(Error),
}

pub(crate) struct Proxy {
    pub address: Arc<str>,
    /// Asks its session for a heartbeat.
    pub suspected: Notify,
    /// Cancelled once no route names it.
    pub unlisted: CancellationToken,
    pub(super) channel: Channel,
    standing: Mutex<Standing>,
}

impl Proxy {
    pub fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    /// Steers calls to other proxies, until this one has answered a heartbeat.
    pub(super) fn suspect(&self) {
        let mut standing = self.standing.lock();
        if matches!(*standing, Standing::Up) {
            *standing = Standing::Suspect;
            self.suspected.notify_one();
        }
    }

    /// Has later calls use a new connection, which may reach another server behind the same address.
    pub fn reconnect(&self) {
        self.channel.retire();
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "proxy {}", self.address)
    }
}

type Preference = Arc<[Arc<Proxy>]>;

pub(crate) struct Proxies {
    pub(super) addresses: Vec<Address>,
    /// In an order of this service's own, so that a fleet spreads over them.
    given: Preference,
    /// By broker name, for brokers that have proxies of their own.
    listed: Mutex<BTreeMap<String, Preference>>,
    changed: Notify,
    dial: Arc<Dialler>,
    tasks: Tasks,
    connect_timeout: Duration,
}

impl Proxies {
    pub(super) fn new(settings: &Settings, dial: Arc<Dialler>, tasks: &Tasks) -> Self {
        let (given, listed, changed) = Default::default();
        let (addresses, connect_timeout) = (settings.proxies.clone(), settings.request_timeout);
        let proxies = Self { addresses, given, listed, changed, dial, tasks: tasks.clone(), connect_timeout };
        let mut given = Vec::from_iter(proxies.addresses.iter().map(|address| proxies.make(address)));
        given.sort_by_cached_key(|_| simulation::random::<u64>());
        Self { given: given.into(), ..proxies }
    }

    fn make(&self, address: &Address) -> Arc<Proxy> {
        Arc::new(Proxy {
            address: address.to_string().into(),
            suspected: Notify::new(),
            unlisted: CancellationToken::new(),
            channel: Channel::new(address, self.dial.clone(), self.tasks.clone(), self.connect_timeout),
            standing: Mutex::new(Standing::Unknown),
        })
    }

    /// By address.
    pub fn all(&self) -> BTreeMap<Arc<str>, Arc<Proxy>> {
        self.beside(&self.listed.lock())
    }

    fn beside(&self, listed: &BTreeMap<String, Preference>) -> BTreeMap<Arc<str>, Arc<Proxy>> {
        let proxies = listed.values().chain([&self.given]).flat_map(|list| list.iter());
        proxies.map(|proxy| (proxy.address.clone(), proxy.clone())).collect()
    }

    /// With no `broker`, the ones that the application gave.
    pub fn serving(&self, broker: Option<&str>) -> Preference {
        broker
            .and_then(|broker| self.listed.lock().get(broker).cloned())
            .unwrap_or_else(|| self.given.clone())
    }

    /// Takes the endpoints that a route gives for a broker, and returns the address to know it by.
    pub(super) fn learn(&self, broker: &str, endpoints: &[Address]) -> Result<String> {
        // In cluster mode a route repeats the hosts that were asked, with the proxy's own port. Behind a
        // mapped port, that leads nowhere.
        let has_host = |list: &[Address], other: &Address| list.iter().any(|one| one.host == other.host);
        let is_echo = endpoints.iter().all(|endpoint| has_host(&self.addresses, endpoint))
            && self.addresses.iter().all(|given| has_host(endpoints, given));
        let own = Some(endpoints).filter(|endpoints| !endpoints.is_empty() && !is_echo);
        let mut listed = self.listed.lock();
        let before = self.beside(&listed);
        if before.len() + endpoints.len() > MAX_LISTED || listed.len() > MAX_LISTED {
            return Err(Error::new(ErrorKind::Corrupt, format!("routes name over {MAX_LISTED} proxies")));
        }
        let proxy = |address: &Address| {
            before.get(&*address.to_string()).cloned().unwrap_or_else(|| self.make(address))
        };
        match own {
            Some(own) => listed.insert(broker.to_owned(), own.iter().map(proxy).collect()),
            None => listed.remove(broker),
        };
        let after = self.beside(&listed);
        let gone = before.values().filter(|proxy| !after.contains_key(&proxy.address));
        gone.for_each(|proxy| proxy.unlisted.cancel());
        Ok(own.unwrap_or(&self.addresses)[0].to_string())
    }

    /// Returns the standing that it had.
    pub fn set_standing(&self, proxy: &Proxy, standing: Standing) -> Standing {
        let before = std::mem::replace(&mut *proxy.standing.lock(), standing);
        self.changed.notify_waiters();
        before
    }

    /// The first of those [serving](Self::serving) `broker` that is up. Only at the start does this wait.
    pub async fn pick(&self, broker: Option<&str>, deadline: Instant) -> Result<Arc<Proxy>> {
        let rank = |(_, standing): &(&Arc<Proxy>, Standing)| match standing {
            Standing::Up => 0,
            Standing::Suspect => 1,
            Standing::Unknown => 2,
            Standing::Down(_) => 3,
        };
        loop {
            let (changed, serving) = (self.changed.notified(), self.serving(broker));
            let standings = serving.iter().map(|proxy| (proxy, proxy.standing()));
            match standings.min_by_key(rank).expect("there is at least one") {
                (proxy, Standing::Up | Standing::Suspect) => return Ok(proxy.clone()),
                (_, Standing::Down(error)) => return Err(error),
                (proxy, Standing::Unknown) => {
                    let late = |_| Error::new(ErrorKind::Timeout, format!("{proxy} has not answered yet"));
                    tokio::time::timeout_at(deadline, changed).await.map_err(late)?;
                }
            }
        }
    }
}
