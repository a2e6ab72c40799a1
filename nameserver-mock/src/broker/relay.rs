//! Requests that the broker passes on to a client: replies to request messages, and operators' questions.

use std::collections::BTreeMap;
use std::sync::Arc;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Frame, code, signing};
use liftmq_remoting::transport::{CallError, parse_reply};
use parking_lot::Mutex;

use super::dispatch::Serving;
use super::send::Draft;
use super::{Answer, State};
use crate::server::{Call, Refusal};

const CONSUMER_TIMED_OUT: i32 = 207;

impl State {
    /// The reply is already stored. `stored` says where, and goes to its sender even on a failure.
    pub(super) fn push_reply_message(
        &self,
        send: SendMessage,
        mut draft: Draft,
        stored: SendReply,
        call: Call,
    ) {
        let conclude = move |failure: Option<String>| {
            let mut response = stored.to_response();
            if let Some(remark) = failure {
                (response.header.code, response.header.remark) = (code::SYSTEM_ERROR, remark);
            }
            call.respond(response);
        };
        let Some(requester) = draft.get(key::REPLY_TO).map(str::to_owned) else {
            return conclude(Some(format!("reply message properties[{}] is null", key::REPLY_TO)));
        };
        let producers = self.members.master().producers.values().flatten();
        let Some((_, member)) =
            producers.filter(|(_, m)| m.client_id == requester).max_by_key(|(id, _)| **id)
        else {
            return conclude(Some(format!("push reply message fail, channel of <{requester}> not found.")));
        };
        draft.set("PUSH_REPLY_TIME", self.now);
        let push = PushReply {
            group: send.group,
            topic: draft.topic,
            default_topic: send.default_topic,
            default_queue_count: send.default_queue_count,
            queue_id: draft.queue_id,
            sys_flag: draft.sys_flag,
            born_timestamp: draft.born_timestamp,
            flag: draft.flag,
            properties: draft.properties,
            reconsume_times: Some(draft.reconsume_times),
            born_host: draft.born_host.to_string(),
            store_host: self.address.to_string(),
            store_timestamp: self.now,
            body: draft.body,
        };
        member.heartbeat.peer.ask(push.to_request(), move |result| {
            let is_taken = result.is_ok_and(|response| response.header.code == code::SUCCESS);
            conclude((!is_taken).then(|| format!("push reply message to {requester}fail.")));
        });
    }

    /// Passes on a request for running info, or to consume one message, and passes the answer back.
    pub(super) fn relay_to_member(&mut self, operators: &Frame, serving: &Serving) -> Answer {
        let GetRunningInfo { group, client_id, .. } = Wire::read(operators)?;
        let mut request = Frame::new(operators.header.code);
        // The operator's credentials are not the member's business.
        let is_credential =
            |name| [signing::ACCESS_KEY, signing::SIGNATURE, signing::SECURITY_TOKEN].contains(&name);
        request.header.fields =
            operators.header.fields.iter().filter(|(name, _)| !is_credential(*name)).collect();
        if request.header.code == ConsumeDirectly::CODE {
            let id: OffsetId = ConsumeDirectly::read(operators)?.message_id.parse()?;
            request.body = self.record_at(id.commit_log_offset)?;
            request.header.fields.set("brokerName", &self.name);
        }
        let members =
            self.members.of(serving.role).consumers.get(&group).into_iter().flat_map(|g| g.members.values());
        let Some(member) = { members }.find(|member| member.client_id == client_id) else {
            return Err(Refusal::system(format!("The Consumer <{group}> <{client_id}> not online")));
        };
        let call = serving.call.clone();
        member.heartbeat.peer.ask(request, move |result| {
            call.conclude(result.map_err(|error| {
                let code = if matches!(error, CallError::Timeout { .. }) {
                    CONSUMER_TIMED_OUT
                } else {
                    code::SYSTEM_ERROR
                };
                Refusal::new(code, format!("invoke consumer <{group}> <{client_id}> Exception: {error}"))
            }));
        });
        Ok(())
    }

    /// Asks a group's members for their offsets, and answers once all have replied or timed out.
    pub(super) fn collect_consumer_status(&mut self, operators: &Frame, serving: &Serving) -> Answer {
        /// Answers the operator when the last member's call lets go of it.
        struct Collector(Call, Mutex<BTreeMap<String, liftmq_remoting::protocol::QueueMap<i64>>>);
        impl Drop for Collector {
            fn drop(&mut self) {
                let consumer_table = std::mem::take(self.1.get_mut());
                self.0.answer(Ok(Json(ConsumerStatus { consumer_table, ..ConsumerStatus::default() })));
            }
        }

        let question = GetConsumerStatus::read(operators)?;
        let only = operators.header.fields.get("clientAddr");
        let Some(group) = self.members.of(serving.role).consumers.get(&question.group) else {
            return Err(Refusal::system(format!(
                "No Any Consumer online in the consumer group: [{}]",
                question.group
            )));
        };
        let collector = Arc::new(Collector(serving.call.clone(), Mutex::default()));
        for member in group.members.values().filter(|member| only.is_none_or(|id| id == member.client_id)) {
            let (collector, client_id) = (collector.clone(), member.client_id.clone());
            member.heartbeat.peer.ask(question.to_request(), move |result| {
                if let Ok(Json(status)) =
                    result.and_then(|response| parse_reply::<GetConsumerStatus>(&response))
                {
                    collector.1.lock().insert(client_id, status.message_queue_table);
                }
            });
        }
        Ok(())
    }
}
