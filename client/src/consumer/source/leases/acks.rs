//! Gathers acknowledgements behind the one request in flight, as the producer does with sends. A lone one
//! leaves at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::polls::{LaneId, SourceId};
use crate::wire::{MOST_PER_POP, PopHandle};

/// The acknowledgements of one request. The next one waits until this is dropped.
pub(super) struct AckBatch {
    pub lanes: Vec<LaneId>,
    pub handles: Vec<PopHandle>,
    _in_flight: Arc<()>,
}

#[derive(Default)]
struct Gathered {
    waiting: Vec<(LaneId, PopHandle)>,
    in_flight: Arc<()>,
}

#[derive(Default)]
pub(super) struct Acks(BTreeMap<SourceId, Gathered>);

impl Acks {
    pub fn add(&mut self, lane: LaneId, handle: PopHandle) {
        self.0.entry(lane.source().clone()).or_default().waiting.push((lane, handle));
    }

    /// What is to leave now. A message that becomes visible before `urgent_before` cannot wait.
    pub fn take_ready(&mut self, urgent_before: Instant) -> Vec<AckBatch> {
        let mut ready = Vec::new();
        self.0.retain(|_, Gathered { waiting, in_flight }| {
            while waiting.len() >= MOST_PER_POP
                || (!waiting.is_empty() && Arc::strong_count(in_flight) == 1)
                || waiting.iter().any(|(_, handle)| handle.visible_at < urgent_before)
            {
                let (lanes, handles) = waiting.drain(..waiting.len().min(MOST_PER_POP)).unzip();
                ready.push(AckBatch { lanes, handles, _in_flight: in_flight.clone() });
            }
            Arc::strong_count(in_flight) > 1
        });
        ready
    }
}
