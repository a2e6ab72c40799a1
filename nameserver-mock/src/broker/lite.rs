//! Subscriptions to lite topics, and the events that tell each client which of them to read.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{code, java, names};
use tokio::time::Instant;

use super::{Answer, State};
use crate::server::{Peer, Refusal};

const MAX_SUBSCRIPTIONS: usize = 100_000;
const MAX_NAME_BYTES: usize = 255;
const MAX_CLIENTS: usize = 10_000;
const UNSUPPORTED: [&str; 3] =
    ["lite.sub.wildcard", "lite.sub.reset.offset.exclusive", "lite.sub.reset.offset.unsubscribe"];
const DEFAULT_MAX_EVENTS: usize = 100;
/// On tokio's clock, like a member's heartbeat.
const SUBSCRIPTION_EXPIRY: Duration = Duration::from_secs(180);
/// How long events wait for a client that does not pop, and dropped ones for a search. Apache takes up to twice this.
const PATIENCE_MILLIS: i64 = 10_000;

#[derive(Default)]
pub(super) struct LiteSubscriptions {
    clients: BTreeMap<String, LiteClient>,
    /// Each lite queue with the id of each of its subscribers.
    subscribers: BTreeSet<(String, String)>,
}

/// A client id has one group, whichever it named first.
struct LiteClient {
    group: String,
    peer: Peer,
    queues: BTreeSet<String>,
    updated: Instant,
    /// The lite queues that may have messages for it, oldest first, and the same as a set.
    events: (VecDeque<String>, BTreeSet<String>),
    last_pop: i64,
    /// Set once an event has found no room.
    search_at: Option<i64>,
}

impl LiteSubscriptions {
    /// The lite queues that the group's clients subscribe to, if it has any client.
    pub fn queues_of(&self, group: &str) -> Option<BTreeSet<&String>> {
        let mut clients = self.clients.values().filter(|client| client.group == group).peekable();
        clients.peek().is_some().then(|| clients.flat_map(|client| &client.queues).collect())
    }

    pub fn next_event(&mut self, client_id: &str, now: i64) -> Option<String> {
        let client = self.clients.get_mut(client_id)?;
        client.last_pop = now;
        client.events.0.pop_front().inspect(|queue| drop(client.events.1.take(queue)))
    }

    /// Each subscriber's group and id.
    fn subscribers(&self, queue: &str) -> Vec<(String, String)> {
        let pairs =
            self.subscribers.range((queue.to_owned(), String::new())..).take_while(|pair| pair.0 == queue);
        pairs.map(|(_, id)| (self.clients[id].group.clone(), id.clone())).collect()
    }

    fn unsubscribe(&mut self, client_id: &str, queue: &str) {
        self.subscribers.remove(&(queue.into(), client_id.into()));
        if let Some(client) = self.clients.get_mut(client_id) {
            client.queues.remove(queue);
        }
    }
}

impl State {
    pub(super) fn sync_lite_topics(&mut self, request: SyncLiteTopics, peer: &Peer) -> Answer {
        if request.changes.subscription_set.is_empty() {
            return Err(Refusal::new(code::ILLEGAL_OPERATION, "LiteSubscriptionCtlRequestBody is empty."));
        }
        let is_named = |change: &LiteChange| {
            [&change.client_id, &change.group, &change.topic].iter().all(|name| !name.trim().is_empty())
        };
        let mut changes = request.changes.subscription_set.into_iter().filter(is_named);
        let changed = changes.try_for_each(|change| self.change_lite_topics(change, peer));
        self.wake_lite_pops();
        changed
    }

    fn change_lite_topics(&mut self, change: LiteChange, peer: &Peer) -> Answer {
        let LiteChange { action, client_id, group, topic, lite_topic_set, .. } = &change;
        let queue = |lite_topic: &String| names::lite_queue(topic, lite_topic);
        match action.as_str() {
            lite_action::ADD | lite_action::REPLACE => self.add_lite_topics(&change, peer)?,
            lite_action::REMOVE => {
                lite_topic_set.iter().for_each(|name| self.lite.unsubscribe(client_id, &queue(name)));
            }
            lite_action::REMOVE_ALL => self.remove_lite_client(client_id),
            _ => return Err(Refusal::system(format!("{group} names the unknown action {action}"))),
        }
        // Only a change that names a lite topic of this broker counts as a sign of life.
        if let Some(client) = self.lite.clients.get_mut(client_id)
            && lite_topic_set
                .iter()
                .any(|name| action == lite_action::REMOVE || client.queues.contains(&queue(name)))
        {
            client.updated = Instant::now();
        }
        Ok(())
    }

    fn add_lite_topics(&mut self, change: &LiteChange, peer: &Peer) -> Answer {
        let LiteChange { action, client_id, group, topic, lite_topic_set, offset_option } = change;
        let config = self.group(group).ok().filter(|config| config.may_consume);
        let config = config.ok_or_else(|| {
            Refusal::new(code::ILLEGAL_OPERATION, "Consumer group is not allowed to consume.")
        })?;
        let is_set = |name: &&str| config.attribute(name).is_some_and(|value| value != "false");
        if let Some(name) =
            UNSUPPORTED.into_iter().find(is_set).or(offset_option.as_ref().and(Some("offsetOption")))
        {
            return Err(Refusal::new(code::NOT_SUPPORTED, format!("the mock does not support {name}")));
        }
        if lite_topic_set.iter().chain([client_id, topic]).any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(Refusal::new(
                code::INVALID_PARAMETER,
                format!("the mock takes names of up to {MAX_NAME_BYTES} bytes"),
            ));
        }
        let is_partial = action == lite_action::ADD;
        // Apache lets a replacement pass its limit. The mock's memory needs one all the same.
        let is_full = self.lite.subscribers.len() >= MAX_SUBSCRIPTIONS * if is_partial { 1 } else { 10 };
        if is_full || self.lite.clients.len() >= MAX_CLIENTS && !self.lite.clients.contains_key(client_id) {
            let remark = format!("lite subscription quota exceeded {MAX_SUBSCRIPTIONS}");
            return Err(Refusal::new(code::LITE_SUBSCRIPTION_QUOTA, remark));
        }
        let owners = self.name_servers[0].writable_queue_hosts(topic);
        let is_here = |name: &String, queue: &String| {
            owners.get(java::consistent_hash(name, owners.len())).is_none_or(|owner| **owner == *self.name)
                || self.store.range(queue, 0).end > 0
        };
        let named = lite_topic_set.iter().map(|name| (names::lite_queue(topic, name), name));
        let wanted: BTreeMap<_, _> = named.filter(|(queue, name)| is_here(name, queue)).collect();

        let client = self.lite.clients.entry(client_id.clone()).or_insert_with(|| LiteClient {
            group: group.clone(),
            peer: peer.clone(),
            queues: BTreeSet::new(),
            updated: Instant::now(),
            events: Default::default(),
            last_pop: self.now,
            search_at: None,
        });
        client.peer = peer.clone();
        let left = client.queues.iter().filter(|queue| !is_partial && !wanted.contains_key(*queue));
        Vec::from_iter(left.cloned()).iter().for_each(|queue| self.lite.unsubscribe(client_id, queue));
        let takes_over = is_partial && config.attribute("lite.sub.model") == Some("Exclusive");
        for (queue, name) in wanted {
            // That includes the client itself, if it had the lite topic already.
            for (group, id) in
                self.lite.subscribers(&queue).into_iter().filter(|(own, _)| takes_over && own == group)
            {
                self.lite.unsubscribe(&id, &queue);
                let peer = &self.lite.clients[&id].peer;
                peer.notify(
                    LiteTopicTaken { lite_topic: name.clone(), group, client_id: id.clone() }.to_request(),
                );
            }
            self.lite.clients.get_mut(client_id).expect("it was just added").queues.insert(queue.clone());
            if self.lite.subscribers.insert((queue.clone(), client_id.clone()))
                && self.store.range(&queue, 0).end > 0
            {
                self.raise_lite_event(&queue, Some(group), "");
            }
        }
        Ok(())
    }

    fn remove_lite_client(&mut self, client_id: &str) {
        let Some(LiteClient { group, queues, events, .. }) = self.lite.clients.remove(client_id) else {
            return;
        };
        queues.iter().for_each(|queue| self.lite.unsubscribe(client_id, queue));
        events.0.iter().for_each(|queue| self.raise_lite_event(queue, Some(&group), ""));
    }

    /// Tells one subscriber in the group, or in each group, to read the queue. `last_resort` is told only if no other can be.
    pub(super) fn raise_lite_event(&mut self, queue: &str, only_group: Option<&str>, last_resort: &str) {
        let mut by_group = BTreeMap::<_, Vec<_>>::new();
        for (group, id) in self.lite.subscribers(queue) {
            by_group.entry(group).or_default().push(id);
        }
        for (_, mut ids) in
            by_group.into_iter().filter(|(group, _)| only_group.is_none_or(|only| only == group))
        {
            let first = self.pick(ids.len() as i32) as usize;
            ids.rotate_left(first);
            ids.sort_by_key(|id| id == last_resort);
            ids.iter().any(|id| self.offer_lite_event(id, queue));
        }
    }

    fn max_lite_events(&self, group: &str) -> usize {
        let limit = self.groups.get(group).and_then(|group| group.attribute("lite.sub.client.max.event.cnt"));
        limit.and_then(|limit| limit.parse().ok()).unwrap_or(DEFAULT_MAX_EVENTS)
    }

    /// An event that finds no room is dropped, and made again by a later search.
    fn offer_lite_event(&mut self, client_id: &str, queue: &str) -> bool {
        let limit = self.max_lite_events(&self.lite.clients[client_id].group);
        let client = self.lite.clients.get_mut(client_id).expect("it is a subscriber");
        if client.events.0.len() >= limit {
            let due = *client.search_at.get_or_insert(self.now + PATIENCE_MILLIS);
            self.wake_at(due);
            return false;
        } else if client.events.1.insert(queue.into()) {
            client.events.0.push_back(queue.into());
        }
        true
    }

    /// Raises an event for each of the client's lite topics that has a backlog, unless it is still busy with others.
    fn search_lite_backlog(&mut self, client_id: &str) {
        let Some(client) = self.lite.clients.get(client_id) else { return };
        let is_busy = client.events.0.len().saturating_mul(5) >= self.max_lite_events(&client.group);
        let behind = client.queues.iter().filter(|queue| self.queue_lag(&client.group, queue, 0) > 0);
        let has_all = !is_busy
            && Vec::from_iter(behind.cloned()).iter().all(|queue| self.offer_lite_event(client_id, queue));
        let due = (!has_all).then_some(self.now + PATIENCE_MILLIS);
        self.lite.clients.get_mut(client_id).expect("it was just found").search_at = due;
        self.wake_at(due.unwrap_or(i64::MAX));
    }

    pub(super) fn find_lite_backlog(
        &mut self,
        FindLiteBacklog { group, client_id }: FindLiteBacklog,
    ) -> Answer {
        if self.group(&group)?.lite_parent().is_none() {
            return Err(Refusal::new(
                code::INVALID_PARAMETER,
                format!("Group [{group}] is not a LITE group."),
            ));
        }
        let is_meant = |id: &String, own: &LiteClient| {
            if client_id.is_empty() { own.group == group } else { *id == client_id }
        };
        let meant = self.lite.clients.iter().filter(|(id, client)| is_meant(id, client));
        Vec::from_iter(meant.map(|(id, _)| id.clone())).iter().for_each(|id| self.search_lite_backlog(id));
        self.wake_lite_pops();
        Ok(())
    }

    /// Drops expired clients, passes on the events of idle ones, and makes the searches that are due.
    pub(super) fn tend_lite_clients(&mut self) {
        for id in Vec::from_iter(self.lite.clients.keys().cloned()) {
            let client = self.lite.clients.get_mut(&id).expect("only its own turn removes it");
            if client.updated.elapsed() > SUBSCRIPTION_EXPIRY {
                self.remove_lite_client(&id);
                continue;
            }
            let search_at = client.search_at;
            if self.now - client.last_pop > PATIENCE_MILLIS {
                client.last_pop = self.now;
                let (group, (events, _)) = (client.group.clone(), std::mem::take(&mut client.events));
                events.iter().for_each(|queue| self.raise_lite_event(queue, Some(&group), &id));
            }
            match search_at {
                Some(due) if due <= self.now => self.search_lite_backlog(&id),
                later => self.wake_at(later.unwrap_or(i64::MAX)),
            }
        }
    }
}
