//! Who is alive, worked out from heartbeats. It does no I/O, and is handed the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::time::Instant;

use super::ring::Ring;
use crate::model::record::Version;
use crate::model::{LEASES, Origin, clock};

/// How long the dead are remembered, so that a late copy of a heartbeat does not revive them.
const MEMORY: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Beat {
    pub v: Version,
    pub from: Origin,
    pub started_at: u64,
    pub sequence: u64,
    pub lease_ms: u64,
    pub services: BTreeSet<String>,
}

/// A live node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its name.
    pub name: String,
    /// Its application's name.
    pub app: String,
    /// The services that it offers, sorted.
    pub services: Vec<String>,
}

struct Entry {
    beat: Beat,
    expires: Instant,
    is_live: bool,
}

/// By run.
#[derive(Default)]
pub(super) struct Membership(BTreeMap<SmolStr, Entry>);

impl Membership {
    /// Takes a heartbeat that is `age` old, and returns whether the view has changed.
    pub fn hear(&mut self, beat: Beat, age: Duration, now: Instant) -> bool {
        let known = self.0.get(&beat.from.run);
        if known.is_some_and(|known| known.beat.sequence >= beat.sequence) {
            return false;
        }
        let left = Duration::from_millis(beat.lease_ms).min(*LEASES.end()).saturating_sub(age);
        let is_live = !left.is_zero();
        let is_news =
            known.is_none_or(|known| known.is_live != is_live || known.beat.services != beat.services);
        self.0.insert(beat.from.run.clone(), Entry { beat, expires: now + left, is_live });
        is_news
    }

    /// Returns whether the view has changed.
    pub fn expire(&mut self, now: Instant) -> bool {
        let mut any_died = false;
        self.0.retain(|_, entry| {
            any_died |= entry.expires <= now && std::mem::take(&mut entry.is_live);
            now < entry.expires + MEMORY
        });
        any_died
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.0.values().filter(|entry| entry.is_live).map(|entry| entry.expires).min()
    }

    pub fn time_left(&self, run: &str, now: Instant) -> Duration {
        self.0.get(run).map_or(Duration::ZERO, |entry| entry.expires.saturating_duration_since(now))
    }

    pub fn view(&self) -> View {
        let mut live: Vec<_> =
            self.0.values().filter(|entry| entry.is_live).map(|entry| &entry.beat).collect();
        // Of two runs under one name, the later takes it.
        live.sort_by_key(|beat| (beat.started_at, &beat.from.run));
        let peer =
            |beat: &Beat| Arc::new(Peer { origin: beat.from.clone(), services: beat.services.clone() });
        let nodes: BTreeMap<_, _> =
            live.into_iter().map(|beat| (beat.from.node.clone(), peer(beat))).collect();
        let mut view = View { nodes, ..View::default() };
        for peer in view.nodes.values() {
            for service in &peer.services {
                view.services.entry(service.clone()).or_default().peers.push(peer.clone());
            }
        }
        let is_gone = |entry: &&Entry| !view.is_live(&entry.beat.from);
        view.gone = self.0.values().filter(is_gone).map(|entry| entry.beat.from.run.clone()).collect();
        view
    }
}

pub(crate) struct Peer {
    pub origin: Origin,
    pub services: BTreeSet<String>,
}

#[derive(Default)]
struct Offer {
    peers: Vec<Arc<Peer>>,
    ring: OnceLock<Ring>,
}

/// The membership at one moment, arranged for addressing.
#[derive(Default)]
pub(crate) struct View {
    nodes: BTreeMap<SmolStr, Arc<Peer>>,
    services: BTreeMap<String, Offer>,
    gone: BTreeSet<SmolStr>,
}

impl View {
    pub fn nodes(&self) -> Vec<NodeInfo> {
        let describe = |peer: &Arc<Peer>| NodeInfo {
            name: peer.origin.node.to_string(),
            app: peer.origin.app.to_string(),
            services: peer.services.iter().cloned().collect(),
        };
        self.nodes.values().map(describe).collect()
    }

    pub fn named(&self, name: &str) -> Option<&Peer> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.nodes.values().map(|peer| &peer.origin)
    }

    /// The nodes that offer the service, beginning with a random one.
    pub fn offering(&self, service: &str) -> impl Iterator<Item = &Peer> + Clone {
        let peers = self.services.get(service).map_or(&[][..], |offer| &offer.peers);
        let (before, from) = peers.split_at((clock::random_fraction() * peers.len() as f64) as usize);
        from.iter().chain(before).map(Arc::as_ref)
    }

    pub fn owner(&self, service: &str, id: &str) -> Option<&Peer> {
        let Offer { peers, ring } = self.services.get(service)?;
        let ring = ring.get_or_init(|| Ring::new(peers.iter().map(|peer| peer.origin.node())));
        Some(&peers[ring.owner(id)?])
    }

    pub fn is_live(&self, node: &Origin) -> bool {
        self.named(&node.node).is_some_and(|peer| peer.origin.run == node.run)
    }

    /// A node that has not been heard of yet is neither live nor gone.
    pub fn is_gone(&self, node: &Origin) -> bool {
        self.gone.contains(&node.run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn beat(run: &str, started_at: u64, sequence: u64) -> Beat {
        let from = Origin { app: "app".into(), node: "a".into(), run: run.into() };
        Beat { v: Version, from, started_at, sequence, lease_ms: 10_000, services: ["vm".to_owned()].into() }
    }

    #[test]
    fn a_heartbeat_keeps_format_version_1() {
        let stored = concat!(
            r#"{"v":1,"from":{"app":"app","node":"a","run":"x"},"#,
            r#""started_at":5,"sequence":7,"lease_ms":10000,"services":["vm"]}"#,
        );
        assert_eq!(crate::model::record::encode(&beat("x", 5, 7)), stored);
    }

    #[test]
    fn a_node_lives_for_its_lease_and_a_late_copy_does_not_revive_it() {
        let (mut membership, start, first) = (Membership::default(), Instant::now(), beat("x", 0, 7));
        assert!(membership.hear(first.clone(), 2 * SECOND, start));
        assert_eq!(membership.next_expiry(), Some(start + 8 * SECOND));
        assert!(!membership.expire(start + 7 * SECOND) && membership.view().offering("vm").count() == 1);
        assert!(membership.expire(start + 8 * SECOND) && membership.view().is_gone(&first.from));

        assert!(!membership.hear(first.clone(), Duration::ZERO, start + 9 * SECOND));
        assert!(membership.hear(beat("x", 0, 8), Duration::ZERO, start + 9 * SECOND));
        assert!(membership.view().is_live(&first.from));
    }

    #[test]
    fn a_restarted_node_replaces_its_predecessor_at_once() {
        let (mut membership, now, old, new) =
            (Membership::default(), Instant::now(), beat("z", 1, 50), beat("y", 2, 1));
        membership.hear(new.clone(), Duration::ZERO, now);
        membership.hear(old.clone(), Duration::ZERO, now);
        let view = membership.view();
        assert!(view.is_gone(&old.from) && view.is_live(&new.from));
        assert_eq!(view.nodes().len(), 1);
    }
}
