//! Heartbeats: how a node says that it is alive and what it offers, and hears the same of the others.
//!
//! Each heartbeat goes to every broker, so that one silent broker kills nobody. A node learns of
//! itself the way it learns of others, so one that is cut off stops owning ids when they say it does.

mod ring;
mod roster;

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use liftmq::{Delivery, Pulled, Queue, StartFrom};
use parking_lot::Mutex;
pub use roster::NodeInfo;
pub(crate) use roster::View;
use roster::{Beat, Roster};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::error::{Error, ErrorKind, Result};
use crate::node::Node;
use crate::record::{self, Version};
use crate::{clock, reader};

pub(crate) const LEASES: RangeInclusive<Duration> = Duration::from_millis(200)..=Duration::from_secs(300);
const BEATS_PER_LEASE: u32 = 4;
/// Longer than the gap between any node's heartbeats.
const LOOK_BACK: Duration = Duration::from_secs(90);
/// The least time between heartbeats, however many callers ask for one.
const MIN_GAP: Duration = Duration::from_millis(10);
/// How long the other brokers are waited for once one has shown a heartbeat.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
/// The lease of a last heartbeat: time for replies that are still on their way to be read.
const GOODBYE_LEASE: Duration = Duration::from_millis(250);
const GOODBYE_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Presence {
    started_at: SystemTime,
    roster: Mutex<Roster>,
    view: watch::Sender<Arc<View>>,
    offered: Mutex<BTreeSet<String>>,
    /// That of the last heartbeat made. It changes only under the lock of `offered`.
    sequence: AtomicU64,
    /// For each queue that heartbeats go to, the last of this node's own that came back from it.
    echoes: watch::Sender<HashMap<Queue, u64>>,
    beat_now: Notify,
    expiry_moved: Notify,
}

impl Default for Presence {
    fn default() -> Self {
        Self {
            started_at: SystemTime::now(),
            roster: Mutex::default(),
            view: watch::Sender::default(),
            offered: Mutex::default(),
            sequence: AtomicU64::new(0),
            echoes: watch::Sender::default(),
            beat_now: Notify::new(),
            expiry_moved: Notify::new(),
        }
    }
}

impl Presence {
    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    pub fn set_offered(&self, service: &str, is_offered: bool) {
        let mut offered = self.offered.lock();
        _ = if is_offered { offered.insert(service.to_owned()) } else { offered.remove(service) };
        self.beat_now.notify_one();
    }
}

pub(crate) async fn start(node: &Arc<Node>) -> Result<()> {
    let from = StartFrom::Time(node.presence.started_at - LOOK_BACK);
    reader::start(node, &node.names.presence, "*", from, hear).await?;
    node.spawn(keep_beating(node.clone()));
    node.spawn(watch_leases(node.clone()));
    catch_up(node).await
}

/// Sends a heartbeat and waits for it to come back. This node has then heard whatever the others had
/// announced before, and what it offers is there for them to hear.
pub(crate) async fn catch_up(node: &Node) -> Result<()> {
    let presence = &node.presence;
    let last = presence.sequence.load(Ordering::SeqCst);
    let mut echoes = presence.echoes.subscribe();
    presence.beat_now.notify_one();
    let limit = node.settings.send_timeout;
    let any = async { drop(echoes.wait_for(|echoes| echoes.values().any(|echo| *echo > last)).await) };
    match node.halted.run_until_cancelled(timeout(limit, any)).await {
        None => return Err(Error::shut_down()),
        Some(Err(_)) => {
            return Err(cut_off(node).context(format_args!("no heartbeat came back in {limit:?}")));
        }
        Some(Ok(())) => {}
    }
    let _ = timeout(STRAGGLER_WAIT, echoes.wait_for(|echoes| echoes.values().all(|echo| *echo > last))).await;
    Ok(())
}

/// Whether this node has missed enough of its own heartbeats to doubt what it knows of the others.
pub(crate) fn is_cut_off(node: &Node) -> bool {
    node.presence.roster.lock().time_left(&node.me.run, Instant::now()) < node.settings.lease / 3
}

pub(crate) fn cut_off(node: &Node) -> Error {
    let topic = &node.names.presence;
    Error::new(ErrorKind::Transport, format!("this node cannot write and read topic {topic} on any broker"))
}

pub(crate) async fn withdraw_all(node: &Node) {
    let had_services = !std::mem::take(&mut *node.presence.offered.lock()).is_empty();
    if had_services {
        let _ = timeout(GOODBYE_WAIT, catch_up(node)).await;
    }
}

pub(crate) async fn say_goodbye(node: &Node) {
    if node.presence.sequence.load(Ordering::SeqCst) > 0 {
        let said = async { join_all(send_beat(node, GOODBYE_WAIT).await).await };
        let _ = timeout(GOODBYE_WAIT, said).await;
    }
}

async fn keep_beating(node: Arc<Node>) {
    let lease = node.settings.lease;
    loop {
        let next = Instant::now() + lease / BEATS_PER_LEASE;
        // One that fails is made up for by the next.
        drop(send_beat(&node, lease).await);
        sleep(MIN_GAP).await;
        let _ = tokio::time::timeout_at(next, node.presence.beat_now.notified()).await;
    }
}

/// Once the node has halted, any heartbeat is a last one.
async fn send_beat(node: &Node, limit: Duration) -> Vec<Delivery> {
    let (presence, topic) = (&node.presence, &node.names.presence);
    let mut queues = node.urgent.queues(topic).await.unwrap_or_default();
    queues.dedup_by(|queue, earlier| queue.broker() == earlier.broker());
    let any_is_healthy = queues.iter().any(Queue::is_healthy);
    presence.echoes.send_modify(|echoes| {
        let awaited = queues.iter().filter(|queue| queue.is_healthy() || !any_is_healthy);
        *echoes = awaited.map(|queue| (queue.clone(), echoes.get(queue).copied().unwrap_or(0))).collect();
    });
    let beat = {
        let offered = presence.offered.lock();
        record::encode(&Beat {
            v: Version,
            from: node.me.clone(),
            started_at: clock::millis(presence.started_at.duration_since(clock::time(0)).unwrap_or_default()),
            sequence: presence.sequence.fetch_add(1, Ordering::SeqCst) + 1,
            lease_ms: clock::millis(if node.halted.is_cancelled() {
                GOODBYE_LEASE
            } else {
                node.settings.lease
            }),
            services: if node.closing.is_cancelled() { BTreeSet::new() } else { offered.clone() },
        })
    };
    let message = |queue| liftmq::Message::new(topic, beat.clone()).queue(queue).timeout(limit);
    queues.into_iter().filter_map(|queue| node.urgent.try_send(message(queue)).ok()).collect()
}

fn hear(node: &Arc<Node>, message: Pulled) {
    let presence = &node.presence;
    match record::decode::<Beat>("a heartbeat", message.body()) {
        Ok(beat) => {
            let own_sequence = (beat.from.run == node.me.run).then_some(beat.sequence);
            // Wall clocks matter only for the heartbeats from before this node's first.
            let has_echoed =
                own_sequence.is_some() || presence.echoes.borrow().get(message.queue()) > Some(&0);
            let is_history = !has_echoed && message.stored_at() < presence.started_at;
            let age = message.stored_at().elapsed().ok().filter(|_| is_history).unwrap_or_default();
            let is_brief = beat.lease_ms <= clock::millis(GOODBYE_LEASE);
            if update(node, |roster| roster.hear(beat, age, Instant::now())) || is_brief {
                presence.expiry_moved.notify_one();
            }
            if let Some(sequence) = own_sequence {
                presence.echoes.send_modify(|echoes| {
                    let echo = echoes.entry(message.queue().clone()).or_default();
                    *echo = sequence.max(*echo);
                });
            }
        }
        Err(error) => tracing::warn!(target: "liftmq_bus", "{error}"),
    }
    message.ack();
}

async fn watch_leases(node: Arc<Node>) {
    loop {
        update(&node, |roster| roster.expire(Instant::now()));
        let next = node.presence.roster.lock().next_expiry();
        tokio::select! {
            () = sleep_until(next.unwrap_or_else(|| Instant::now() + node.settings.lease)) => {}
            () = node.presence.expiry_moved.notified() => {}
        }
    }
}

/// Applies `change`, which says whether it has altered the view, and returns that.
fn update(node: &Node, change: impl FnOnce(&mut Roster) -> bool) -> bool {
    let mut roster = node.presence.roster.lock();
    if !change(&mut roster) {
        return false;
    }
    let view = Arc::new(roster.view());
    let before = node.presence.view.send_replace(view.clone());
    drop(roster);
    if before.is_live(&node.me) && !view.is_live(&node.me) {
        let cause = match view.named(&node.me.node) {
            Some(_) => "a later node has taken its name",
            None => "its heartbeats do not come back from the brokers",
        };
        tracing::warn!(target: "liftmq_bus", "node {} is off the bus: {cause}", node.me.node);
    }
    crate::services::fail_calls_to_the_gone(node, &view);
    true
}
