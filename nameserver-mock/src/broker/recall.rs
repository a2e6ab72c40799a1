//! Taking back a timer message before it is due.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{RecallMessage, RecallReply};
use liftmq_remoting::protocol::properties::key;

use super::dispatch::Serving;
use super::schedule::{MAX_TIMER_MILLIS, TIMER_OUT};
use super::send::Draft;
use super::topics::TIMER_TOPIC;
use super::{Answer, State};
use crate::server::Refusal;

impl State {
    /// The handle of a message that a timer has just parked.
    pub(super) fn recall_handle(&self, draft: &Draft) -> Option<String> {
        let topic = draft.get(key::REAL_TOPIC).filter(|_| draft.topic == TIMER_TOPIC)?;
        let due = draft.get(TIMER_OUT)?.parse::<i64>().ok()? + 1;
        Some(URL_SAFE.encode(format!("v1 {topic} {} {due} {}", self.name, draft.get(key::UNIQUE_ID)?)))
    }

    /// Succeeds for any well-formed handle that is not yet due, whether or not it finds a message.
    pub(super) fn recall_message(
        &mut self,
        request: RecallMessage,
        serving: &Serving,
    ) -> Answer<RecallReply> {
        serving.require_master()?;
        self.topic(&request.topic)?;
        let refuse = |remark| Err(Refusal::new(code::ILLEGAL_OPERATION, remark));
        let handle =
            String::from_utf8(URL_SAFE.decode(&request.handle).unwrap_or_default()).unwrap_or_default();
        let ["v1", topic, broker, due, id] = handle.splitn(5, ' ').collect::<Vec<_>>()[..] else {
            return refuse("recall handle is invalid");
        };
        if topic != request.topic {
            return refuse("recall failed, topic not match");
        }
        if broker != &*self.name {
            return refuse("recall failed, broker service not available");
        }
        let Some(due) =
            due.parse().ok().filter(|due| (self.now + 1..=self.now + MAX_TIMER_MILLIS).contains(due))
        else {
            return refuse("recall failed, timestamp invalid");
        };
        let is_recalled = |(_, log_offset): &(i64, i64)| {
            self.store.at(*log_offset).map(|entry| entry.record()).is_some_and(|record| {
                record.property(key::UNIQUE_ID) == Some(id) && record.property(key::REAL_TOPIC) == Some(topic)
            })
        };
        let recalled: Vec<_> =
            self.schedule.range((due, 0)..(due + 1, 0)).copied().filter(is_recalled).collect();
        for entry in recalled {
            self.schedule.remove(&entry);
        }
        Ok(RecallReply { message_id: id.into() })
    }
}
