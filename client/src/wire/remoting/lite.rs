//! Lite topics' requests.

use liftmq_remoting::protocol::command::{
    FindLiteBacklog, GetBrokerConfig, LiteChange, LiteChanges, PopLite, SyncLiteTopics, lite_action,
};
use liftmq_remoting::protocol::pop::{Checkpoint, lite_leases};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, RecordParts, version};

use super::Remoting;
use crate::model::{Broker, Error, ErrorKind, Queue, Refusal, Result, unless};
use crate::support::clock;
use crate::wire::{LiteAction, LiteSync, MOST_PER_POP, PopHandle, PopPage, PopRequest, PoppedRecord};

/// Without both, a broker takes lite messages and subscriptions, and delivers nothing.
const NEEDED_SETTINGS: [&str; 2] = ["enableLmq=true", "enableMultiDispatch=true"];

fn require_lite(broker: &Broker) -> Result<()> {
    if broker.has_lite_topics() != Some(false) { Ok(()) } else { Err(Error::no_lite_topics(broker)) }
}

impl Remoting {
    /// A broker that keeps its settings from us is taken to have them.
    pub async fn has_lite_topics(&self, broker: &Broker) -> Result<bool> {
        if broker.is_at_least(version::V5_5_0) == Some(false) {
            return Ok(false);
        }
        match self.call_master(broker, &GetBrokerConfig {}).await {
            Ok(config) => {
                let config = String::from_utf8_lossy(&config);
                Ok(NEEDED_SETTINGS.iter().all(|setting| config.lines().any(|line| line == *setting)))
            }
            Err(error) if error.refusal().is_some_and(|refusal| !refusal.is_transient()) => Ok(true),
            Err(error) => Err(error),
        }
    }
    pub(in crate::wire) async fn sync_lite(&self, broker: &Broker, sync: &LiteSync<'_>) -> Result<()> {
        require_lite(broker)?;
        let action = match sync.action {
            LiteAction::Add => lite_action::ADD,
            LiteAction::Remove => lite_action::REMOVE,
            LiteAction::Replace => lite_action::REPLACE,
            LiteAction::RemoveAll => lite_action::REMOVE_ALL,
        };
        let change = LiteChange {
            action: action.into(),
            client_id: sync.client_id.into(),
            group: sync.group.into(),
            topic: sync.topic.into(),
            lite_topic_set: sync.names.to_vec(),
            offset_option: None,
        };
        let changes = LiteChanges { subscription_set: vec![change] };
        self.call_master(broker, &SyncLiteTopics { broker_name: broker.name.to_string(), changes }).await
    }

    pub(in crate::wire) async fn pop_lite(
        &self,
        client_id: &str,
        group: &str,
        pop: &PopRequest,
    ) -> Result<PopPage> {
        let broker = pop.queue.host();
        require_lite(broker)?;
        if pop.searches_lite_topics {
            // If this is refused, the broker still searches by itself, some seconds later.
            let _ = self
                .call_master(broker, &FindLiteBacklog { group: group.into(), client_id: client_id.into() })
                .await;
        }
        let request = PopLite {
            client_id: client_id.into(),
            group: group.into(),
            topic: pop.queue.wire_topic().into(),
            max_messages: pop.most.min(MOST_PER_POP) as i32,
            invisible_time: clock::millis(pop.invisible_time),
            poll_time: clock::millis(pop.hold),
            broker_name: broker.name.to_string(),
            ..PopLite::default()
        };
        let visible_at = clock::deadline(pop.invisible_time);
        let reply =
            self.call_by(&broker.require_master()?, &request, self.request_deadline() + pop.hold).await;
        let Some(reply) = unless(Refusal::NotFound, reply)? else { return Ok(PopPage::default()) };
        let leases = lite_leases(&reply, &broker.name)
            .map_err(|error| Error::new(ErrorKind::Corrupt, format!("unreadable reply: {error}")))?;

        let popped = |(stored, checkpoint, earlier): (Record, Checkpoint, i32)| {
            // As over gRPC, its offset is the one in its lite topic. A damaged one keeps its wrong checksum.
            let renumbered =
                || RecordParts { queue_offset: checkpoint.offset, ..stored.parts() }.to_record().ok();
            let record = stored.crc_matches().then(renumbered).flatten().unwrap_or_else(|| stored.detached());
            let queue = Queue { id: record.queue_id().max(0) as u32, ..pop.queue.clone() };
            let mut handle = PopHandle::new(queue, visible_at, checkpoint);
            handle.lite_topic = record.property(key::LITE_TOPIC).map(str::to_owned);
            PoppedRecord { record, handle, earlier_deliveries: earlier.max(0) as u32, was_packed: false }
        };
        let has_backlog = !leases.is_empty();
        Ok(PopPage { records: leases.into_iter().map(popped).collect(), has_backlog, flaw: None })
    }
}
