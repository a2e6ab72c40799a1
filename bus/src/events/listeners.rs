//! This node's listeners. Each has a queue and a task of its own, so none holds up another.

use std::collections::{HashSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Events;
use crate::model::pattern::{self, Pattern, Variables};
use crate::model::{Envelope, Error, ErrorKind, Model, Result, run_handler};

const MAX_BACKLOG_BYTES: usize = 64 * 1024 * 1024;
const REMEMBERED_IDS: usize = 65_536;

/// Keeps a listener listening. Once it is dropped, no new call begins.
#[derive(Debug)]
#[must_use = "dropping it stops the listener; call `detach` to keep that until shutdown"]
pub struct Listener {
    state: Arc<State>,
    is_detached: bool,
}

impl Listener {
    /// Keeps listening until the node shuts down, or the handler stops it.
    pub fn detach(mut self) {
        self.is_detached = true;
    }

    /// How many messages it has missed by falling 64 MiB behind.
    pub fn missed(&self) -> u64 {
        self.state.missed.load(Ordering::Relaxed)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.is_detached {
            self.state.stop.cancel();
        }
    }
}

#[derive(Debug, Default)]
struct State {
    stop: CancellationToken,
    backlog: AtomicUsize,
    missed: AtomicU64,
}

pub(crate) enum Interest {
    Broadcasts(&'static str),
    Events(Pattern),
    LocalEvents(Pattern),
}

struct Entry {
    interest: Interest,
    state: Arc<State>,
    queue: mpsc::UnboundedSender<(Arc<Envelope>, Variables)>,
}

/// The latest messages' ids, hashed, as a send that is retried can be stored twice.
#[derive(Default)]
struct Recent {
    ids: HashSet<u64>,
    order: VecDeque<u64>,
}

impl Recent {
    fn is_new(&mut self, id: &str) -> bool {
        let id = self.ids.hasher().hash_one(id);
        if !self.ids.insert(id) {
            return false;
        }
        self.order.push_back(id);
        if self.order.len() > REMEMBERED_IDS
            && let Some(oldest) = self.order.pop_front()
        {
            self.ids.remove(&oldest);
        }
        true
    }
}

#[derive(Default)]
pub(crate) struct Listeners {
    entries: Mutex<Vec<Arc<Entry>>>,
    recent: Mutex<Recent>,
}

impl Listeners {
    /// Each listener ends once it has worked off its queue.
    pub fn close(&self) {
        self.entries.lock().clear();
    }
}

impl Events {
    /// `call` gets each message in turn, with the token that stops this listener.
    pub fn listen<Fut: Future<Output = Result<()>> + Send>(
        self: &Arc<Self>,
        interest: Interest,
        call: impl Fn(Arc<Envelope>, Variables, &CancellationToken) -> Fut + Send + Sync + 'static,
    ) -> Result<Listener> {
        let message_type = if let Interest::Broadcasts(name) = interest { name } else { super::EVENT };
        let (state, (queue, mut queued)) = (Arc::new(State::default()), mpsc::unbounded_channel());
        {
            let mut entries = self.listeners.entries.lock();
            self.transport.tasks.check_open()?;
            entries.push(Arc::new(Entry { interest, state: state.clone(), queue }));
        }
        let (listener, listening) = (Listener { state: state.clone(), is_detached: false }, self.clone());
        self.transport.tasks.spawn_handler(async move {
            while let Some(Some((envelope, variables))) = state.stop.run_until_cancelled(queued.recv()).await
                && !state.stop.is_cancelled()
            {
                state.backlog.fetch_sub(envelope.weight(), Ordering::Relaxed);
                let result =
                    run_handler(&envelope, || call(envelope.clone(), variables, &state.stop)).await.flatten();
                listening.transport.stats.handled(message_type, result.is_ok());
                if let Err(error) = result {
                    listening.transport.reporter.error(error.context("a listener failed"));
                }
            }
            listening.listeners.entries.lock().retain(|entry| !Arc::ptr_eq(&entry.state, &state));
        });
        Ok(listener)
    }

    /// Queues a broadcast or an event for each listener that wants it.
    pub(super) fn dispatch(&self, mut envelope: Envelope) {
        let is_own = envelope.origin().run == self.transport.me.run;
        let path = pattern::segments(envelope.target()).ok().filter(|_| envelope.model() == Model::Event);
        let wanted = |entry: &Arc<Entry>| {
            let variables = match &entry.interest {
                Interest::Broadcasts(name) => {
                    (envelope.model() == Model::Broadcast && *name == envelope.message_type()).then(Vec::new)
                }
                Interest::LocalEvents(_) if !is_own => None,
                Interest::Events(pattern) | Interest::LocalEvents(pattern) => pattern.capture(path.as_ref()?),
            };
            Some((entry.clone(), variables?))
        };
        let matched: Vec<_> = self.listeners.entries.lock().iter().filter_map(wanted).collect();
        if matched.is_empty() || !self.listeners.recent.lock().is_new(envelope.id()) {
            return;
        }
        if let Err(error) = self.transport.admit(&mut envelope) {
            return self.transport.reporter.error(error);
        }
        let (weight, envelope) = (envelope.weight(), Arc::new(envelope));
        for (entry, variables) in matched {
            let state = &entry.state;
            if state.backlog.load(Ordering::Relaxed) + weight <= MAX_BACKLOG_BYTES {
                state.backlog.fetch_add(weight, Ordering::Relaxed);
                let _ = entry.queue.send((envelope.clone(), variables));
            } else if (state.missed.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two() {
                let text = format!("a listener is 64 MiB behind, and misses {envelope:?}");
                self.transport.reporter.error(Error::new(ErrorKind::Full, text));
            }
        }
    }
}
