//! The services that this node offers, and the room that each has for requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::{Address, Services};
use crate::model::{Envelope, Error, Result, names, within};

const MAX_SERVICES: usize = 1024;
const BUSY_REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// What a handler has decided.
pub(crate) enum Outcome {
    Answer(Result<Box<RawValue>>),
    Forward(Address),
}

pub(crate) type Handler =
    Box<dyn Fn(Arc<Envelope>, oneshot::Sender<Outcome>) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub concurrency: usize,
    pub max_backlog_bytes: usize,
}

pub(super) struct Registered {
    pub handlers: BTreeMap<&'static str, Handler>,
    pub limits: Limits,
    slots: Arc<Semaphore>,
    /// The weight of the requests that wait for a slot.
    backlog: AtomicUsize,
    reported_busy_at: Mutex<Option<Instant>>,
}

/// A request's place in its service: a slot, or else a part of the backlog.
pub(super) struct Admission {
    pub service: Arc<Registered>,
    slot: Option<OwnedSemaphorePermit>,
    waiting_weight: usize,
}

impl Registered {
    /// None if the service is busy. The last request to be taken may pass the limit, so that a large one
    /// has the same chance as a small one.
    pub fn admit(self: &Arc<Self>, request: &Envelope) -> Option<Admission> {
        let slot = self.slots.clone().try_acquire_owned().ok();
        let waiting_weight = if slot.is_some() { 0 } else { request.weight() };
        if slot.is_none() {
            let add = |backlog| (backlog < self.limits.max_backlog_bytes).then(|| backlog + waiting_weight);
            self.backlog.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        }
        Some(Admission { service: self.clone(), slot, waiting_weight })
    }

    fn is_busy(&self) -> bool {
        self.slots.available_permits() == 0
            && self.backlog.load(Ordering::Relaxed) >= self.limits.max_backlog_bytes
    }

    /// Whether it is time to report that the service is busy, which the caller then does.
    pub fn is_due_for_report(&self) -> bool {
        let mut last = self.reported_busy_at.lock();
        last.take_if(|last| last.elapsed() >= BUSY_REPORT_INTERVAL);
        let is_due = last.is_none();
        last.get_or_insert_with(Instant::now);
        is_due
    }
}

impl Admission {
    /// Waits for the request's turn.
    pub async fn slot(mut self) -> OwnedSemaphorePermit {
        match self.slot.take() {
            Some(slot) => slot,
            None => self.service.slots.clone().acquire_owned().await.expect("it is never closed"),
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.service.backlog.fetch_sub(self.waiting_weight, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Registry(RwLock<BTreeMap<String, Arc<Registered>>>);

impl Registry {
    pub fn get(&self, name: &str) -> Option<Arc<Registered>> {
        self.0.read().get(name).cloned()
    }

    pub fn busy(&self) -> Vec<String> {
        self.0.read().iter().filter(|(_, service)| service.is_busy()).map(|(name, _)| name.clone()).collect()
    }

    /// Handlers hold handles of the bus, which would otherwise never be freed.
    pub fn clear(&self) {
        let services = std::mem::take(&mut *self.0.write());
        drop(services);
    }
}

impl Services {
    pub async fn register(
        &self,
        name: String,
        limits: Limits,
        listed: Vec<(&'static str, Handler)>,
    ) -> Result<()> {
        names::check("service name", &name)?;
        within("concurrency", limits.concurrency, 1..=65_536)?;
        let mut handlers = BTreeMap::new();
        for (message_type, handler) in listed {
            names::check("message type", message_type)?;
            if handlers.insert(message_type, handler).is_some() {
                return Err(Error::invalid(format!("service {name} has two handlers for {message_type}")));
            }
        }
        {
            let mut services = self.registry.0.write();
            self.transport.tasks.check_open()?;
            if services.contains_key(&name) {
                return Err(Error::invalid(format!("this node already offers service {name}")));
            }
            if services.len() >= MAX_SERVICES {
                return Err(Error::invalid(format!("a node offers at most {MAX_SERVICES} services")));
            }
            let (slots, (backlog, reported_busy_at)) =
                (Arc::new(Semaphore::new(limits.concurrency)), Default::default());
            services.insert(
                name.clone(),
                Arc::new(Registered { handlers, limits, slots, backlog, reported_busy_at }),
            );
            self.presence.set_offered(&name, true);
        }
        self.presence.catch_up().await.inspect_err(|_| drop(self.withdraw(&name)))
    }

    pub async fn unregister(&self, name: &str) -> Result<bool> {
        match self.withdraw(name) {
            Some(_) => self.presence.catch_up().await.map(|()| true),
            None => Ok(false),
        }
    }

    fn withdraw(&self, name: &str) -> Option<Arc<Registered>> {
        let mut services = self.registry.0.write();
        self.presence.set_offered(name, false);
        services.remove(name)
    }
}
