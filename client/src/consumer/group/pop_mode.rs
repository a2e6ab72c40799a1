//! Notices that the brokers tell the group to pop a topic which this member pulls.

use std::collections::BTreeMap;
use std::sync::Arc;

use liftmq_remoting::protocol::command::{AssignmentQuery, QueryAssignment, message_model, request_mode};
use tokio::time::Instant;

use super::Group;
use super::members::first_answer;
use crate::model::{Broker, Error, ErrorKind};
use crate::support::{Mutex, clock};

/// By wire topic.
#[derive(Default)]
pub(super) struct PopModes(Mutex<BTreeMap<String, Mode>>);

struct Mode {
    next_look: Instant,
    is_pop: bool,
}

impl Group {
    /// Whether to call [`look_for_pop_mode`](Self::look_for_pop_mode) now.
    pub fn is_mode_due(&self, topic: &str, brokers: &[Arc<Broker>]) -> bool {
        if self.is_retry_topic(topic) || brokers.iter().all(|broker| broker.is_v5() == Some(false)) {
            return false;
        }
        let (mut modes, now) = (self.pop_modes.0.lock(), Instant::now());
        let mode = modes.entry(topic.to_owned()).or_insert(Mode { next_look: now, is_pop: false });
        let is_due = mode.next_look <= now;
        if is_due {
            mode.next_look = clock::after(now, self.config.settings.rebalance_interval / 2);
        }
        is_due
    }

    /// Reports the mode each time that it has become POP. A server that does not say is taken to have none.
    pub async fn look_for_pop_mode(&self, topic: &str, brokers: &[Arc<Broker>]) {
        let query = AssignmentQuery {
            topic: topic.into(),
            consumer_group: self.name().into(),
            client_id: self.instance.client_id.clone(),
            strategy_name: "AVG".into(),
            message_model: message_model::CLUSTERING.into(),
        };
        let request = &QueryAssignment { query };
        let ask = |_, address: Arc<str>| async move {
            match self.instance.remoting.call(&address, request).await {
                Err(error) if error.code().is_some() => Ok(Vec::new()),
                reply => Ok(reply?.0.message_queue_assignments.unwrap_or_default()),
            }
        };
        let Ok(assigned) = first_answer(brokers, ask).await else { return };
        let is_pop = assigned.iter().any(|queue| queue.mode == request_mode::POP);
        let was_pop =
            self.pop_modes.0.lock().get_mut(topic).map(|mode| std::mem::replace(&mut mode.is_pop, is_pop));
        if is_pop && was_pop == Some(false) {
            let text = format!(
                "the brokers have group {} in POP mode for topic {topic}, and this member pulls, so it repeats \
                 what the members that pop have handled; use a `PopConsumer`, or set the mode to PULL",
                self.name()
            );
            self.reporter.error(Error::new(ErrorKind::SubscriptionMismatch, text));
        }
    }
}
