//! Where each group is in each queue.

use std::collections::BTreeMap;

use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::*;

use super::dispatch::Serving;
use super::{Answer, Role, State};
use crate::server::Refusal;

/// By group, topic and queue.
type Table<T> = BTreeMap<String, BTreeMap<String, BTreeMap<i32, T>>>;

#[derive(Default)]
pub(crate) struct Offsets {
    committed: Table<i64>,
    /// Set by an operator, and not yet told to a consumer.
    resets: Table<i64>,
    /// Where the latest pull ended.
    pulled: Table<i64>,
}

fn lookup(table: &Table<i64>, group: &str, topic: &str, queue_id: i32) -> Option<i64> {
    table.get(group)?.get(topic)?.get(&queue_id).copied()
}

fn insert(table: &mut Table<i64>, group: &str, topic: &str, queue_id: i32, offset: i64) {
    table.entry(group.into()).or_default().entry(topic.into()).or_default().insert(queue_id, offset);
}

impl Offsets {
    pub fn get(&self, group: &str, topic: &str, queue_id: i32) -> Option<i64> {
        let found =
            [&self.resets, &self.committed].into_iter().find_map(|t| lookup(t, group, topic, queue_id));
        found.filter(|offset| *offset >= 0)
    }

    pub(super) fn commit(&mut self, group: &str, topic: &str, queue_id: i32, offset: i64) {
        insert(&mut self.committed, group, topic, queue_id, offset);
    }

    pub(super) fn pulled(&self, group: &str, topic: &str, queue_id: i32) -> Option<i64> {
        lookup(&self.pulled, group, topic, queue_id)
    }

    pub(super) fn note_pull(&mut self, group: &str, topic: &str, queue_id: i32, next_offset: i64) {
        insert(&mut self.pulled, group, topic, queue_id, next_offset);
    }

    pub(super) fn topics_of(&self, group: &str) -> Vec<&str> {
        self.committed.get(group).into_iter().flat_map(BTreeMap::keys).map(String::as_str).collect()
    }

    pub(super) fn groups_of(&self, topic: &str) -> impl Iterator<Item = &String> {
        self.committed.iter().filter(move |(_, topics)| topics.contains_key(topic)).map(|(group, _)| group)
    }

    pub(super) fn reset(&mut self, group: &str, topic: &str, queue_id: i32, offset: i64) {
        for table in self.tables() {
            insert(table, group, topic, queue_id, offset);
        }
    }

    fn tables(&mut self) -> [&mut Table<i64>; 3] {
        [&mut self.committed, &mut self.resets, &mut self.pulled]
    }

    pub(super) fn take_reset(&mut self, group: &str, topic: &str, queue_id: i32) -> Option<i64> {
        self.resets.get_mut(group)?.get_mut(topic)?.remove(&queue_id)
    }

    pub(super) fn forget_resets(&mut self) {
        self.resets.clear();
    }

    pub(super) fn delete_topic(&mut self, topic: &str) {
        for topics in self.tables().into_iter().flat_map(BTreeMap::values_mut) {
            topics.remove(topic);
        }
    }

    /// Moves back each offset that lies beyond the `end` of its topic's queue.
    pub(super) fn clamp(&mut self, end: impl Fn(&str, i32) -> i64) {
        for (topic, queues) in self.tables().into_iter().flat_map(BTreeMap::values_mut).flatten() {
            queues.iter_mut().for_each(|(queue_id, offset)| *offset = end(topic, *queue_id).min(*offset));
        }
    }

    pub(super) fn delete_group(&mut self, group: &str) {
        for table in self.tables() {
            table.remove(group);
        }
    }
}

impl State {
    pub fn lag(&self, group: &str, topic: &str) -> u64 {
        self.queue_lags(group, topic).map(|(_, lag)| lag).sum()
    }

    /// Each readable queue's id, and how many of its messages lie beyond the committed offset. The lite topics
    /// that a group subscribes to count as one queue.
    pub(super) fn queue_lags(&self, group: &str, topic: &str) -> impl Iterator<Item = (i32, u64)> {
        let mut queues = 0..self.topics.get(topic).map_or(0, |config| config.read_queues);
        let mut of_lite_topics = None;
        if self.groups.get(group).is_some_and(|group| group.lite_parent() == Some(topic)) {
            let subscribed = self.lite.queues_of(group).unwrap_or_default().into_iter();
            (queues, of_lite_topics) =
                (0..0, Some((0, subscribed.map(|queue| self.queue_lag(group, queue, 0)).sum())));
        }
        queues.map(move |queue_id| (queue_id, self.queue_lag(group, topic, queue_id))).chain(of_lite_topics)
    }

    pub(super) fn queue_lag(&self, group: &str, topic: &str, queue_id: i32) -> u64 {
        let range = self.store.range(topic, queue_id);
        let position = self.offsets.get(group, topic, queue_id).unwrap_or(0);
        (range.end - position.clamp(range.start, range.end)).unsigned_abs()
    }

    pub(super) fn query_offset(&mut self, request: QueryOffset, _: &Serving) -> Answer<OffsetReply> {
        let QueryOffset { group, topic, queue_id, zero_if_not_found, .. } = &request;
        // A group with no offset is told 0 for as long as the queue's first message is kept.
        let starts_at_zero =
            *zero_if_not_found != Some(false) && self.store.range(topic, *queue_id).contains(&0);
        match self.offsets.get(group, topic, *queue_id).or(starts_at_zero.then_some(0)) {
            Some(offset) => Ok(OffsetReply { offset }),
            None => {
                Err(Refusal::new(code::QUERY_NOT_FOUND, "Not found, maybe this group consumer boot first"))
            }
        }
    }

    pub(super) fn commit_offset(&mut self, request: CommitOffset, serving: &Serving) -> Answer {
        let CommitOffset { group, topic, queue_id, offset, .. } = &request;
        if !self.groups.contains_key(group) {
            return Err(Refusal::new(code::GROUP_NOT_EXIST, format!("Group {group} not exist!")));
        }
        if !self.topics.contains_key(topic) {
            return Err(Refusal::new(code::TOPIC_NOT_EXIST, format!("Topic {topic} not exist!")));
        }
        if lookup(&self.offsets.resets, group, topic, *queue_id).is_none() && self.keeps_commits(serving.role)
        {
            self.offsets.commit(group, topic, *queue_id, *offset);
        }
        Ok(())
    }

    /// A replica overwrites its offsets with those of its master, for as long as it has one.
    pub(super) fn keeps_commits(&self, role: Role) -> bool {
        role == Role::Master || !self.master_is_up
    }

    /// The first offset stored at or after a time or, with `last`, the last at or before it.
    pub(super) fn search_offset(&self, request: &SearchOffset, last: bool) -> OffsetReply {
        let search = |time| self.store.search(&request.topic, request.queue_id, time);
        let time = request.timestamp;
        OffsetReply { offset: if last { (search(time.saturating_add(1)) - 1).max(0) } else { search(time) } }
    }

    pub(super) fn get_max_offset(&mut self, request: GetMaxOffset, _: &Serving) -> Answer<OffsetReply> {
        Ok(OffsetReply { offset: self.store.range(&request.topic, request.queue_id).end })
    }

    pub(super) fn get_min_offset(&mut self, request: GetMinOffset, _: &Serving) -> Answer<OffsetReply> {
        Ok(OffsetReply { offset: self.store.range(&request.topic, request.queue_id).start })
    }
}
