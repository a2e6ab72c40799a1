//! This node's listeners. Each has a queue and a task of its own, so none holds up another.

use std::collections::{HashSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::pattern::{self, Pattern, Variables};
use crate::error::Result;
use crate::node::Node;
use crate::{Context, Envelope, Model, Stage};

const MAX_BACKLOG_BYTES: usize = 64 * 1024 * 1024;
/// What an envelope weighs beside its body, headers and path, roughly.
const ENVELOPE_BYTES: usize = 512;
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

pub(super) enum Interest {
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

fn weight(envelope: &Envelope) -> usize {
    envelope.json().len() + envelope.header_bytes() + envelope.target().len() + ENVELOPE_BYTES
}

/// `call` gets each message in turn, with the token that stops this listener.
pub(super) fn add<Fut: Future<Output = Result<()>> + Send>(
    node: &Arc<Node>,
    interest: Interest,
    call: impl Fn(Context, Variables, &CancellationToken) -> Fut + Send + Sync + 'static,
) -> Result<Listener> {
    let message_type = if let Interest::Broadcasts(name) = interest { name } else { super::EVENT };
    let (state, (queue, mut queued)) = (Arc::new(State::default()), mpsc::unbounded_channel());
    {
        let mut entries = node.listeners.entries.lock();
        node.check_open()?;
        entries.push(Arc::new(Entry { interest, state: state.clone(), queue }));
    }
    let (listener, listening) = (Listener { state: state.clone(), is_detached: false }, node.clone());
    node.spawn_work(async move {
        while let Some(Some((envelope, variables))) = state.stop.run_until_cancelled(queued.recv()).await
            && !state.stop.is_cancelled()
        {
            state.backlog.fetch_sub(weight(&envelope), Ordering::Relaxed);
            let run =
                Context::new(&listening, envelope, 1).run(|context| call(context, variables, &state.stop));
            let result = run.await.flatten();
            listening.stats.handled(message_type, result.is_ok());
            if let Err(error) = result {
                tracing::warn!(target: "liftmq_bus", "a listener failed: {error}");
            }
        }
        listening.listeners.entries.lock().retain(|entry| !Arc::ptr_eq(&entry.state, &state));
    });
    Ok(listener)
}

/// Queues a broadcast or an event for each listener that wants it.
pub(super) fn dispatch(node: &Node, mut envelope: Envelope) {
    let is_own = envelope.origin().run == node.me.run;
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
    let matched: Vec<_> = node.listeners.entries.lock().iter().filter_map(wanted).collect();
    if matched.is_empty() || !node.listeners.recent.lock().is_new(envelope.id()) {
        return;
    }
    if let Err(error) = node.settings.interceptors.run(Stage::Delivery, &mut envelope) {
        return tracing::warn!(target: "liftmq_bus", "{error}");
    }
    let (weight, envelope) = (weight(&envelope), Arc::new(envelope));
    for (entry, variables) in matched {
        let state = &entry.state;
        if state.backlog.load(Ordering::Relaxed) + weight <= MAX_BACKLOG_BYTES {
            state.backlog.fetch_add(weight, Ordering::Relaxed);
            let _ = entry.queue.send((envelope.clone(), variables));
        } else if (state.missed.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two() {
            tracing::error!(target: "liftmq_bus", "a listener is 64 MiB behind, and misses {envelope:?}");
        }
    }
}
