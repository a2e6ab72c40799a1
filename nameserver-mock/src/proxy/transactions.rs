//! Transactions. A client knows only an id, so the proxy remembers where each half message is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{self as remoting, HeartbeatData, MASTER_ID, ProducerData};
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, sys_flag};
use tokio::time::Instant;

use super::backend::failure;
use super::call::Context;
use super::{Answer, Process, check, internal, message, ok, refusal};

const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const MAX_COPIES: usize = 15;
const MAX_REMEMBERED: usize = 100_000;

/// By topic and transaction id. Each check-back adds a copy, and each end uses up the newest.
pub(super) type Transactions = BTreeMap<(String, String), Vec<HalfMessage>>;

pub(super) struct HalfMessage {
    broker: String,
    queue_offset: i64,
    commit_log_offset: i64,
    noted: Instant,
}

impl HalfMessage {
    fn is_remembered(&self) -> bool {
        self.noted.elapsed() <= REMEMBERED_FOR
    }
}

impl Process {
    fn remember(&self, topic: &str, id: &str, broker: &str, queue_offset: i64, commit_log_offset: i64) {
        let mut transactions = self.transactions.lock();
        if transactions.len() >= MAX_REMEMBERED {
            transactions.retain(|_, copies| copies.iter().any(HalfMessage::is_remembered));
            // The check-back decides those that are forgotten early.
            while transactions.len() > MAX_REMEMBERED / 2 {
                transactions.pop_first();
            }
        }
        let copies = transactions.entry((topic.into(), id.into())).or_default();
        copies.drain(..(copies.len() + 1).saturating_sub(MAX_COPIES));
        copies.push(HalfMessage {
            broker: broker.into(),
            queue_offset,
            commit_log_offset,
            noted: Instant::now(),
        });
    }

    fn recollect(&self, topic: &str, id: &str) -> Option<HalfMessage> {
        let (mut transactions, key) = (self.transactions.lock(), (topic.into(), id.into()));
        let mut copies = transactions.remove(&key)?;
        let newest = copies.pop().filter(HalfMessage::is_remembered)?;
        if !copies.is_empty() {
            transactions.insert(key, copies);
        }
        Some(newest)
    }

    pub fn note_half_message(&self, topic: &str, broker: &str, stored: &remoting::SendReply) {
        if let Ok(OffsetId { commit_log_offset, .. }) = stored.offset_ids.parse() {
            self.remember(topic, &stored.transaction_id, broker, stored.queue_offset, commit_log_offset);
        }
    }

    /// Has brokers send their check-backs here, for those of the topics whose type is `TRANSACTION`.
    pub async fn stand_in_for_producer(self: &Arc<Self>, topics: &[Resource]) {
        for Resource { name, .. } in topics {
            if self.message_type(name).await != "TRANSACTION" {
                continue;
            }
            let data = HeartbeatData {
                client_id: "rmq-proxy-producer-client".into(),
                producer_data_set: vec![ProducerData { group_name: name.clone() }],
                consumer_data_set: Vec::new(),
            };
            let heartbeat = remoting::Heartbeat { data, ..Default::default() };
            let route = self.route(name).await.unwrap_or_default();
            for address in route.broker_datas.iter().filter_map(|broker| broker.broker_addrs.get(&MASTER_ID))
            {
                let written = self.oneway(address, &heartbeat);
                self.spawn(async { drop(written.await) });
            }
        }
    }

    pub fn check_transaction(&self, mut check: remoting::CheckTransaction) {
        let Ok(record) = Record::split_from(&mut check.record) else { return };
        let topic = record.property(key::PRODUCER_GROUP).unwrap_or_default();
        let producers = self.clients_where(|client| client.publishes(topic) && !client.commands.is_closed());
        let Some(producer) = self.pick(&producers) else { return };
        self.remember(
            topic,
            &check.transaction_id,
            &check.broker_name,
            check.queue_offset,
            check.commit_log_offset,
        );
        let message = Some(message::from_record(&record, record.topic()));
        let check_transaction = Some(CheckTransaction { message, transaction_id: check.transaction_id });
        producer.tell(TelemetryCommand { check_transaction, ..Default::default() });
    }
}

impl Context {
    /// The broker is told oneway, so success does not show that the transaction has ended.
    pub async fn end_transaction(&self, end: EndTransaction) -> Answer<StatusReply> {
        let topic = check::topic(&end.topic)?;
        let has_id = !end.transaction_id.trim().is_empty();
        check::require(has_id, status::INVALID_TRANSACTION_ID, "transaction id cannot be empty")?;
        let half = self.process.recollect(topic, &end.transaction_id);
        let half = half.ok_or_else(|| internal("cannot found transaction data"))?;
        let address = self.process.broker_address(&half.broker).await;
        let address = address
            .ok_or_else(|| refusal(status::BAD_REQUEST, format!("cannot find broker {}", half.broker)))?;
        let request = remoting::EndTransaction {
            group: topic.into(),
            topic: topic.into(),
            queue_offset: half.queue_offset,
            commit_log_offset: half.commit_log_offset,
            decision: match end.resolution() {
                Resolution::Commit => sys_flag::TRANSACTION_COMMIT,
                Resolution::Rollback => sys_flag::TRANSACTION_ROLLBACK,
                Resolution::Unspecified => 0,
            },
            from_check: end.source() == Decider::Check,
            message_id: end.message_id,
            transaction_id: end.transaction_id,
            broker_name: half.broker,
        };
        self.process.oneway(&address, &request).await.map_err(failure)?;
        Ok(StatusReply { status: ok() })
    }
}
