//! Finding stored messages by key or id.

use bytes::Bytes;
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{QueryByKey, QueryReply, ViewMessage};
use liftmq_remoting::protocol::properties::key;

use super::dispatch::Serving;
use super::store::{self, Entry};
use super::{Answer, State};
use crate::server::Refusal;

const MAX_FOUND: i32 = 64;
/// Keeps the reply within one frame.
const MAX_FOUND_BYTES: usize = 12 << 20;

impl State {
    /// Scans the topic instead of keeping an index, which would slow every send.
    pub(super) fn query_by_key(&mut self, request: QueryByKey, _: &Serving) -> Answer<QueryReply> {
        let is_wanted = |entry: &&Entry| {
            let record = entry.record();
            let keys = record.property(key::KEYS).into_iter().flat_map(|keys| keys.split(' '));
            (request.begin_timestamp..=request.end_timestamp).contains(&record.store_timestamp())
                && keys.chain(record.property(key::UNIQUE_ID)).any(|key| key == request.key)
        };
        let mut found: Vec<_> = self.store.entries(&request.topic).filter(is_wanted).collect();
        found.sort_unstable_by_key(|entry| entry.log_offset);
        let mut bytes = 0;
        let newest =
            found.iter().rev().take(request.max_messages.clamp(0, MAX_FOUND) as usize).take_while(|entry| {
                bytes += entry.raw.len();
                bytes <= MAX_FOUND_BYTES
            });
        let newest = &found[found.len() - newest.count()..];
        if newest.is_empty() {
            return Err(Refusal::new(
                code::QUERY_NOT_FOUND,
                "can not find message, maybe time range not correct",
            ));
        }
        let records = store::join(newest.iter().copied());
        Ok(QueryReply { index_timestamp: self.now, index_offset: self.store.log_range().end, records })
    }

    pub(super) fn view_message(&mut self, request: ViewMessage, _: &Serving) -> Answer<Bytes> {
        self.record_at(request.commit_log_offset)
    }

    pub(super) fn record_at(&self, log_offset: i64) -> Answer<Bytes> {
        let entry = self.store.at(log_offset).map(|entry| entry.raw.clone());
        entry.ok_or_else(|| Refusal::system(format!("can not find message by the offset, {log_offset}")))
    }
}
