//! Heartbeats: how a node says that it is alive and what it offers, and hears the same of the others.
//!
//! Each heartbeat goes to every broker, so that one silent broker kills nobody. A node learns of
//! itself the way it learns of others, so one that is cut off stops owning ids when they say it does.

mod membership;
mod ring;
mod skew;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use liftmq::{Queue, Received, StartFrom};
pub use membership::NodeInfo;
pub(crate) use membership::View;
use membership::{Beat, Membership};
use parking_lot::Mutex;
use skew::Skew;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::model::record::{self, Version};
use crate::model::{Error, ErrorKind, NodeEvent, Problem, Result, clock};
use crate::transport::{STRAGGLER_WAIT, Transport, Watched, reader};

const BEATS_PER_LEASE: u32 = 4;
/// Longer than the gap between any node's heartbeats.
const LOOK_BACK: Duration = Duration::from_secs(90);
/// The least time between heartbeats, however many callers ask for one.
const MIN_GAP: Duration = Duration::from_millis(10);
/// The lease of a last heartbeat: time for replies that are still on their way to be read.
const GOODBYE_LEASE: Duration = Duration::from_millis(250);
/// How long a shutdown waits to know that its services have been withdrawn.
const WITHDRAWAL_WAIT: Duration = Duration::from_secs(2);
const REMEMBERED_SENDS: usize = 64;

pub(crate) struct Presence {
    transport: Arc<Transport>,
    pub topic: String,
    started_at: u64,
    membership: Mutex<Membership>,
    view: Watched<Arc<View>>,
    own: Mutex<Own>,
    /// For each queue that heartbeats go to, the last of this node's own that came back from it.
    echoes: Watched<BTreeMap<Queue, u64>>,
    beat_now: Notify,
    expiry_moved: Notify,
}

/// What this node says of itself.
#[derive(Default)]
struct Own {
    offered: BTreeSet<String>,
    /// That of the last heartbeat made.
    sequence: u64,
    /// When the latest heartbeats were made, the last one first.
    sent_at: VecDeque<u64>,
}

impl Presence {
    pub fn new(transport: &Arc<Transport>) -> Arc<Self> {
        let (membership, view, own, echoes, beat_now, expiry_moved) = Default::default();
        let (topic, started_at, transport) =
            (transport.settings.name_of("presence"), clock::now(), transport.clone());
        Arc::new(Self { transport, topic, started_at, membership, view, own, echoes, beat_now, expiry_moved })
    }

    /// Starts hearing the others. They hear of this node only after [`announce`](Self::announce).
    pub async fn listen(self: &Arc<Self>) -> Result<()> {
        let (presence, mut skews) = (self.clone(), BTreeMap::new());
        let from = StartFrom::Time(clock::time(self.started_at) - LOOK_BACK);
        let hear = move |message: &Received| {
            presence.hear(message, skews.entry(message.queue().clone()).or_default())
        };
        reader::start(&self.transport, &self.topic, "*", from, hear).await?;
        self.transport.tasks.spawn(self.clone().watch_leases());
        Ok(())
    }

    pub async fn announce(self: &Arc<Self>) -> Result<()> {
        self.transport.tasks.spawn(self.clone().keep_beating());
        self.catch_up().await
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().clone()
    }

    /// Waits until the view is another than `seen`, and returns it.
    pub async fn view_after(&self, seen: &Arc<View>) -> Arc<View> {
        self.view.wait_for(|view| !Arc::ptr_eq(view, seen)).await;
        self.view()
    }

    pub fn set_offered(&self, service: &str, is_offered: bool) {
        let offered = &mut self.own.lock().offered;
        _ = if is_offered { offered.insert(service.to_owned()) } else { offered.remove(service) };
        self.beat_now.notify_one();
    }

    /// Sends a heartbeat and waits for it to come back. This node has then heard whatever the others had
    /// announced before, and what it offers is there for them to hear.
    pub async fn catch_up(&self) -> Result<()> {
        let (last, limit) = (self.own.lock().sequence, self.transport.settings.send_timeout);
        self.beat_now.notify_one();
        let any = self.echoes.wait_for(|echoes| echoes.values().any(|echo| *echo > last));
        let echoed = self.transport.tasks.halted.run_until_cancelled(timeout(limit, any)).await;
        if echoed.ok_or_else(Error::shut_down)?.is_err() {
            return Err(self.cut_off().context(format_args!("no heartbeat came back in {limit:?}")));
        }
        let all = self.echoes.wait_for(|echoes| echoes.values().all(|echo| *echo > last));
        let _ = timeout(STRAGGLER_WAIT, all).await;
        Ok(())
    }

    /// Whether this node has missed enough of its own heartbeats to doubt what it knows of the others.
    pub fn is_cut_off(&self) -> bool {
        let Transport { me, settings, .. } = &*self.transport;
        self.membership.lock().time_left(&me.run, Instant::now()) < settings.lease / 3
    }

    pub fn cut_off(&self) -> Error {
        let text = format!("this node cannot write and read topic {} on any broker", self.topic);
        Error::new(ErrorKind::Transport, text)
    }

    /// Why this node does not count as live in `view`, if it does not.
    pub fn problem(&self, view: &View) -> Option<Problem> {
        let me = &self.transport.me;
        let cause = if view.named(&me.node).is_some() { Problem::Replaced } else { Problem::CutOff };
        (!view.is_live(me)).then_some(cause)
    }

    pub async fn withdraw_all(&self) {
        let had_services = !std::mem::take(&mut self.own.lock().offered).is_empty();
        if had_services {
            let _ = timeout(WITHDRAWAL_WAIT, self.catch_up()).await;
        }
    }

    /// Hands the last heartbeat to the producer, whose shutdown then waits for it.
    pub async fn say_goodbye(&self) {
        if self.own.lock().sequence > 0 {
            self.send_beat(self.transport.settings.time_to_leave()).await;
        }
    }

    async fn keep_beating(self: Arc<Self>) {
        let lease = self.transport.settings.lease;
        loop {
            let next = Instant::now() + lease / BEATS_PER_LEASE;
            // One that fails is made up for by the next.
            self.send_beat(lease).await;
            sleep(MIN_GAP).await;
            let _ = timeout_at(next, self.beat_now.notified()).await;
        }
    }

    /// Once the node has halted, any heartbeat is a last one.
    async fn send_beat(&self, limit: Duration) {
        let Transport { urgent, tasks, settings, me, .. } = &*self.transport;
        let mut queues = urgent.queues(&self.topic).await.unwrap_or_default();
        queues.dedup_by(|queue, earlier| queue.broker() == earlier.broker());
        let any_is_healthy = queues.iter().any(Queue::is_healthy);
        self.echoes.modify(|echoes| {
            let awaited = queues.iter().filter(|queue| queue.is_healthy() || !any_is_healthy);
            *echoes = awaited.map(|queue| (queue.clone(), echoes.get(queue).copied().unwrap_or(0))).collect();
        });
        let beat = {
            let mut own = self.own.lock();
            own.sequence += 1;
            own.sent_at.push_front(clock::now());
            own.sent_at.truncate(REMEMBERED_SENDS);
            record::encode(&Beat {
                v: Version,
                from: me.clone(),
                started_at: self.started_at,
                sequence: own.sequence,
                lease_ms: clock::millis(if tasks.halted.is_cancelled() {
                    GOODBYE_LEASE
                } else {
                    settings.lease
                }),
                services: if tasks.closing.is_cancelled() { BTreeSet::new() } else { own.offered.clone() },
            })
        };
        for queue in queues {
            let _ =
                urgent.try_send(liftmq::Message::new(&self.topic, beat.clone()).queue(queue).timeout(limit));
        }
    }

    fn hear(&self, message: &Received, skew: &mut Skew) {
        let beat = match record::decode::<Beat>("a heartbeat", message.body()) {
            Ok(beat) => beat,
            Err(error) => return self.transport.reporter.error(error),
        };
        let own_sequence = (beat.from.run == self.transport.me.run).then_some(beat.sequence);
        let sent_at = own_sequence.and_then(|sequence| {
            let own = self.own.lock();
            own.sent_at.get(own.sequence.checked_sub(sequence)? as usize).copied()
        });
        let age = skew.age(sent_at, clock::epoch_millis(message.stored_at()), clock::now());
        // A goodbye's lease is meant for replies, which are read as late as it is.
        let is_goodbye = beat.lease_ms <= clock::millis(GOODBYE_LEASE);
        let age = if is_goodbye { age.saturating_sub(STRAGGLER_WAIT) } else { age };
        self.update(|membership| membership.hear(beat, age, Instant::now()));
        self.expiry_moved.notify_one();
        if let Some(sequence) = own_sequence {
            self.echoes.modify(|echoes| {
                let echo = echoes.entry(message.queue().clone()).or_default();
                *echo = sequence.max(*echo);
            });
        }
    }

    async fn watch_leases(self: Arc<Self>) {
        loop {
            self.update(|membership| membership.expire(Instant::now()));
            let next = self.membership.lock().next_expiry();
            tokio::select! {
                biased;
                () = self.expiry_moved.notified() => {}
                () = sleep_until(next.unwrap_or_else(|| Instant::now() + self.transport.settings.lease)) => {}
            }
        }
    }

    /// Applies `change`, which says whether it has altered the view.
    fn update(&self, change: impl FnOnce(&mut Membership) -> bool) {
        let mut membership = self.membership.lock();
        if !change(&mut membership) {
            return;
        }
        let view = Arc::new(membership.view());
        let before = self.view.modify(|current| std::mem::replace(current, view.clone()));
        drop(membership);

        let Transport { reporter, me, .. } = &*self.transport;
        for node in before.origins().filter(|node| !view.is_live(node)) {
            reporter.report(match self.problem(&view).filter(|_| node == me) {
                Some(cause) => NodeEvent::OffTheBus { cause },
                None => NodeEvent::NodeLeft { node: node.clone() },
            });
        }
        for node in view.origins().filter(|node| !before.is_live(node)) {
            // It may have put the bus's topics on a broker that this node does not read yet.
            self.transport.routes_may_have_changed();
            reporter.report(NodeEvent::NodeJoined { node: node.clone() });
        }
    }
}
