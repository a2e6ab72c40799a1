//! How queues lose messages: with their topic, by expiry, and in an election.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::names;
use liftmq_remoting::protocol::pop::Source;

use super::{State, topics};

impl State {
    /// Forgets a topic and what groups had of it. Its route is left to the caller.
    pub(super) fn remove_topic(&mut self, topic: &str) {
        let pop_retry_topics = self.groups.keys().map(|group| Source::RetryV1.topic(group, topic));
        // The POP retry topic of group `a` and topic `b` has the name of the retry topic of group `a_b`.
        let is_a_groups = |name: &str| {
            name.strip_prefix(names::RETRY_PREFIX).is_some_and(|rest| self.groups.contains_key(rest))
        };
        let own = self.store.lite_queues(topic).cloned().chain([topic.into()]);
        let doomed: BTreeSet<_> = pop_retry_topics.filter(|name| !is_a_groups(name)).chain(own).collect();
        for topic in &doomed {
            self.topics.remove(topic);
            self.store.delete_topic(topic);
            self.compacted.delete_topic(topic);
            self.offsets.delete_topic(topic);
        }
        self.leases.retain(|queue, _| !doomed.contains(&queue.topic));
        self.ordered_pops.retain(|queue, _| !doomed.contains(&queue.topic));
        self.tick();
        self.end_polls_soon(|pull| pull.topic == topic);
    }

    pub fn expire_messages(&mut self) {
        let cluster = self.shared.settings.cluster_of(&self.name);
        self.store.expire(|topic| topics::is_ordinary(topic, cluster));
        self.compacted.compact();
    }

    /// Leaves what a replica would have that was `lost` messages behind in each queue.
    pub fn lose_latest(&mut self, lost: usize) {
        let is_ordinary =
            |topic: &str| topics::is_ordinary(topic, self.shared.settings.cluster_of(&self.name));
        self.store.truncate(is_ordinary, lost);
        let end = |topic: &str, queue_id| {
            if is_ordinary(topic) { self.store.range(topic, queue_id).end } else { i64::MAX }
        };
        self.offsets.clamp(end);
        self.compacted.truncate(end);
        // Other messages will take the lost offsets, and must not inherit their leases.
        self.leases.retain(|queue, offset| offset < end(&queue.topic, queue.queue_id));
        self.ordered_pops.retain(|queue, pop| pop.keep_below(end(&queue.topic, queue.queue_id)));
        self.tick();
        self.end_polls_soon(|_| true);
    }

    /// Gives later records a later store timestamp than earlier ones, even on a paused clock.
    fn tick(&mut self) {
        self.now += 1;
    }
}
