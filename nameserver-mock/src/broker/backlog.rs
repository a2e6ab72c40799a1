//! What a consumer group has still to do on one broker.

use std::collections::BTreeSet;
use std::iter::once_with;

use liftmq_remoting::protocol::names;
use liftmq_remoting::protocol::pop::Source;
use liftmq_remoting::protocol::properties::key;

use super::State;

impl State {
    /// The topics that the group's members here subscribe to, but for its retry topic.
    pub fn subscribed_topics<'a>(&'a self, group: &str) -> impl Iterator<Item = &'a str> {
        let retry_topic = names::retry_topic(group);
        let topics = self.members.master().consumers.get(group).map(|group| group.subscriptions.keys());
        let lite_parent = self.groups.get(group).and_then(|group| group.lite_parent());
        topics
            .into_iter()
            .flatten()
            .map(String::as_str)
            .filter(move |topic| *topic != retry_topic)
            .chain(lite_parent)
    }

    pub fn has_members(&self, group: &str) -> bool {
        self.members.master().consumers.contains_key(group) || self.lite.queues_of(group).is_some()
    }

    pub fn is_broadcast(&self, group: &str) -> bool {
        self.members.master().consumers.get(group).is_some_and(|group| group.is_broadcast())
    }

    pub fn has_topic(&self, topic: &str) -> bool {
        self.topics.contains_key(topic)
    }

    /// How many messages were ever stored in the topic's queues.
    pub fn stored_count(&self, topic: &str) -> u64 {
        let queues = 0..self.topics.get(topic).map_or(0, |config| config.read_queues);
        queues.map(|queue_id| self.store.range(topic, queue_id).end.unsigned_abs()).sum()
    }

    /// Describes each kind of unfinished work on `topics`. It is lazy, with the cheapest checks first.
    pub fn backlog<'a>(
        &'a self,
        group: &'a str,
        topics: &'a BTreeSet<String>,
    ) -> impl Iterator<Item = String> {
        let lags = topics.iter().flat_map(move |topic| {
            let behind = self.queue_lags(group, topic).filter(|(_, lag)| *lag > 0);
            behind.map(move |(queue_id, lag)| (lag, format!("uncommitted in queue {queue_id} of {topic}")))
        });
        let parked_for = |log_offset: &i64| {
            let record = self.store.at(*log_offset)?.record();
            topics.get(record.property(key::REAL_TOPIC)?)
        };
        let popped = once_with(|| (self.leases.count(group), "popped and not acknowledged"));
        let scheduled = once_with(move || {
            let (mut retries, mut delayed) = (0, 0);
            for topic in self.schedule.iter().filter_map(|(_, log_offset)| parked_for(log_offset)) {
                *if topic.starts_with(names::RETRY_PREFIX) { &mut retries } else { &mut delayed } += 1;
            }
            [(retries, "waiting for a retry"), (delayed, "delayed")]
        });
        let open = once_with(move || {
            (self.open_transactions.keys().filter_map(parked_for).count(), "in open transactions")
        });
        let others = popped.chain(scheduled.flatten()).chain(open).filter(|(count, _)| *count > 0);
        lags.chain(others.map(|(count, what)| (count as u64, what.to_owned()))).map(|(count, what)| {
            let plural = if count == 1 { "" } else { "s" };
            let stopped = if self.master_is_up { "" } else { ", which is stopped" };
            format!("{count} message{plural} {what} on {}{stopped}", self.name)
        })
    }
}

/// Where the group's failed messages of `topics` are stored again, by push and by POP.
pub(crate) fn retry_topics(group: &str, topics: &BTreeSet<String>) -> Vec<String> {
    topics
        .iter()
        .map(|topic| Source::RetryV1.topic(group, topic))
        .chain([names::retry_topic(group)])
        .collect()
}
