//! What operators ask about queues and groups, and their resets of offsets.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{QueueMap, code, names};
use serde_json::json;

use super::dispatch::Serving;
use super::members::Member;
use super::{Answer, Role, State};
use crate::server::{Refusal, json_reply};

fn describe(member: &Member) -> MemberConnection {
    let call = &member.heartbeat;
    MemberConnection {
        client_id: member.client_id.clone(),
        client_addr: call.peer.address().to_string(),
        language: call.language.into(),
        version: call.version,
    }
}

impl State {
    /// When the message before `offset` was stored, or 0.
    fn time_before(&self, topic: &str, queue_id: i32, offset: i64) -> i64 {
        let entry = self.store.tail(topic, queue_id, offset.saturating_sub(1)).next();
        entry.map_or(0, |entry| entry.record().store_timestamp())
    }

    pub(super) fn get_topic_stats(
        &mut self,
        request: GetTopicStats,
        _: &Serving,
    ) -> Answer<Json<TopicStats>> {
        let (topic, config) = (&request.topic, self.topic(&request.topic)?);
        let stats = (0..config.read_queues.max(config.write_queues)).map(|queue_id| {
            let range = self.store.range(topic, queue_id);
            let last_update_timestamp = self.time_before(topic, queue_id, range.end);
            let stats = QueueRange { min_offset: range.start, max_offset: range.end, last_update_timestamp };
            (self.queue(topic, queue_id), stats)
        });
        Ok(Json(TopicStats { offset_table: stats.collect() }))
    }

    /// Written out here, because `mqadmin` also wants the offset that was last pulled.
    pub(super) fn get_consume_stats(&mut self, request: GetConsumeStats, serving: &Serving) -> Answer {
        let group = &request.group;
        let topics =
            if request.topic.is_empty() { self.offsets.topics_of(group) } else { vec![&*request.topic] };
        let mut table = QueueMap::default();
        for (topic, config) in topics.into_iter().filter_map(|topic| self.topics.get_key_value(topic)) {
            table.0.extend((0..config.read_queues).map(|queue_id| {
                let committed = match (group.as_str(), topic.as_str()) {
                    (names::TRANSACTION_CHECK_GROUP, names::HALF_TOPIC) => self.first_open_transaction(),
                    _ => self.offsets.get(group, topic, queue_id).unwrap_or(0),
                };
                let lag = json!({
                    "brokerOffset": self.store.range(topic, queue_id).end,
                    "consumerOffset": committed,
                    "pullOffset": self.offsets.pulled(group, topic, queue_id).unwrap_or(0).max(committed),
                    "lastTimestamp": self.time_before(topic, queue_id, committed),
                });
                (self.queue(topic, queue_id), lag)
            }));
        }
        serving.call.respond(json_reply(&json!({ "consumeTps": 0.0, "offsetTable": table })));
        Ok(())
    }

    pub(super) fn get_group_connections(
        &mut self,
        request: GetGroupConnections,
        serving: &Serving,
    ) -> Answer<Json<GroupConnections>> {
        let Some(group) = self.members.of(serving.role).consumers.get(&request.group) else {
            let remark = format!("the consumer group[{}] not online", request.group);
            return Err(Refusal::new(code::CONSUMER_NOT_ONLINE, remark));
        };
        Ok(Json(GroupConnections {
            connection_set: group.members.values().map(describe).collect(),
            subscription_table: group
                .subscriptions
                .iter()
                .map(|(t, s)| (t.clone(), s.data.clone()))
                .collect(),
            consume_type: group.consume_type.clone(),
            message_model: group.message_model.clone(),
            consume_from_where: group.consume_from_where.clone(),
        }))
    }

    pub(super) fn producer_connections(
        &self,
        request: GetProducerConnections,
    ) -> Answer<Json<ProducerConnections>> {
        let Some(members) = self.members.master().producers.get(&request.group) else {
            return Err(Refusal::system(format!("the producer group[{}] not exist", request.group)));
        };
        Ok(Json(ProducerConnections { connection_set: members.values().map(describe).collect() }))
    }

    pub(super) fn producers(&self) -> Json<ProducerTable> {
        let connection = |MemberConnection { client_id, client_addr, language, .. }| ProducerConnection {
            client_id,
            remote_address: format!("/{client_addr}"),
            language,
        };
        let groups = self.members.master().producers.iter();
        let data =
            groups.map(|(group, all)| (group.clone(), all.values().map(describe).map(connection).collect()));
        Json(ProducerTable { data: data.collect() })
    }

    pub(super) fn get_topic_groups(
        &mut self,
        request: GetTopicGroups,
        serving: &Serving,
    ) -> Answer<Json<GroupList>> {
        let online = self.members.of(serving.role).consumers.iter();
        let online = online.filter(|(_, group)| group.subscriptions.contains_key(&request.topic));
        let groups: BTreeSet<_> =
            online.map(|(name, _)| name).chain(self.offsets.groups_of(&request.topic)).collect();
        Ok(Json(GroupList { group_list: groups.into_iter().cloned().collect() }))
    }

    /// As on 5.x, members hear nothing: each queue's next pull or pop finds the new offset.
    pub(super) fn reset_offsets(
        &mut self,
        request: ResetOffsets,
        serving: &Serving,
    ) -> Answer<Json<OffsetTable>> {
        let ResetOffsets { topic, group, timestamp, .. } = &request;
        if serving.role == Role::Replica {
            return Err(Refusal::system("Can not reset offset in slave broker"));
        }
        let queue_count = self.topic(topic)?.read_queues;
        if !self.groups.contains_key(group) {
            return Err(Refusal::new(code::GROUP_NOT_EXIST, format!("Group {group} does not exist")));
        }
        let at_time =
            |id| (id, self.store.search(topic, id, if *timestamp < 0 { i64::MAX } else { *timestamp }));
        let targets: Vec<_> =
            match (request.queue_id.filter(|id| *id >= 0), request.offset.filter(|to| *to != -1)) {
                (None, _) => (0..queue_count).map(at_time).collect(),
                (Some(queue_id), None) => vec![at_time(queue_id)],
                (Some(queue_id), Some(offset)) => {
                    let std::ops::Range { start, end } = self.store.range(topic, queue_id);
                    if !(start..=end + 1).contains(&offset) {
                        return Err(Refusal::system(format!(
                            "Target offset {offset} not in consume queue range [{start}-{end}]"
                        )));
                    }
                    vec![(queue_id, offset)]
                }
            };
        targets.iter().for_each(|(queue_id, offset)| self.offsets.reset(group, topic, *queue_id, *offset));
        self.end_polls_soon(|pull| {
            pull.group == *group && pull.topic == *topic && targets.iter().any(|(id, _)| *id == pull.queue_id)
        });
        let offset_table =
            targets.into_iter().map(|(queue_id, offset)| (self.queue(topic, queue_id), offset)).collect();
        Ok(Json(OffsetTable { offset_table }))
    }
}
