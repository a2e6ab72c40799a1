//! Messages that consumers have failed: retry topics and dead letters.

use liftmq_remoting::protocol::command::{SendBack, perm};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{code, names};

use super::dispatch::Serving;
use super::send::Draft;
use super::{Answer, State};
use crate::server::Refusal;

const FIRST_RETRY_LEVEL: i32 = 3;

impl State {
    pub(super) fn send_back(&mut self, request: SendBack, serving: &Serving) -> Answer {
        serving.require_master()?;
        let group = self.group(&request.group)?;
        self.check_permission(perm::WRITE, "sending")?;
        if group.retry_queues <= 0 {
            return Ok(());
        }
        let retry_topic = names::retry_topic(&request.group);
        self.ensure_topic(&retry_topic, group.retry_queues)?;
        if self.topic(&retry_topic)?.perm & perm::WRITE == 0 {
            let remark = format!("the topic[{retry_topic}] sending message is forbidden");
            return Err(Refusal::new(code::NO_PERMISSION, remark));
        }
        let offset = request.commit_log_offset;
        let Some(record) = self.store.at(offset).map(|entry| entry.record()) else {
            return Err(Refusal::system(format!("look message by offset failed, {offset}")));
        };

        let failures = record.reconsume_times();
        let mut draft = Draft { reconsume_times: failures.saturating_add(1), ..Draft::copy_of(&record) };
        draft.set(key::WAIT, false);
        if draft.get(key::RETRY_TOPIC).is_none() {
            draft.set(key::RETRY_TOPIC, record.topic());
        }
        if draft.get(key::ORIGIN_MESSAGE_ID).is_none() {
            draft.set(key::ORIGIN_MESSAGE_ID, record.offset_id());
        }
        if failures >= request.max_reconsume_times.unwrap_or(group.max_retries) || request.delay_level < 0 {
            if request.origin_topic.is_empty() {
                return Err(Refusal::system("a dead letter needs originTopic"));
            }
            // Apache reports success, lists the dead letter in the lite topic, and so loses the next message there.
            if draft.get(key::LITE_OFFSET) == Some("0") {
                let remark = "the mock refuses to dead-letter a lite topic's first message, which damages that topic on Apache";
                return Err(Refusal::new(code::MESSAGE_ILLEGAL, remark));
            }
            self.redirect_to_dead_letters(&mut draft, &request.group)?;
            draft.set(key::DELAY_LEVEL, 0);
        } else {
            (draft.topic, draft.queue_id) = (retry_topic, self.pick(group.retry_queues));
            let by_failures = FIRST_RETRY_LEVEL.saturating_add(failures);
            draft.set(
                key::DELAY_LEVEL,
                if request.delay_level == 0 { by_failures } else { request.delay_level },
            );
        }
        self.put(&mut draft).map(drop).map_err(|refusal| Refusal::system(refusal.remark))
    }

    /// For a message that a consumer sends to its retry topic itself.
    pub(super) fn dead_letter_if_spent(&mut self, draft: &mut Draft, max_retries: Option<i32>) -> Answer {
        let Some(name) = draft.topic.strip_prefix(names::RETRY_PREFIX).map(str::to_owned) else {
            return Ok(());
        };
        let group = self.group(&name)?;
        // A group that holds locks is orderly, and has already retried in place.
        if draft.reconsume_times > max_retries.unwrap_or(group.max_retries)
            || self.locks.any_held(&name, self.now)
        {
            self.redirect_to_dead_letters(draft, &name)?;
            draft.set(key::DELAY_LEVEL, -1);
        }
        Ok(())
    }

    fn redirect_to_dead_letters(&mut self, draft: &mut Draft, group: &str) -> Answer {
        (draft.topic, draft.queue_id) = (names::dead_letter_topic(group), 0);
        self.ensure_topic(&draft.topic, 1)
    }
}
