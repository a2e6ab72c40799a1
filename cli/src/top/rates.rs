//! Rates, from how offsets moved between samples.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use liftmq::Queue;
use liftmq::admin::QueueLag;

/// Java members commit every 5 s, so a shorter span would show their rate as bursts.
const SPAN: Duration = Duration::from_secs(10);

/// By group and queue.
pub type Sample = BTreeMap<(String, Queue), QueueLag>;

#[derive(Default)]
pub struct History(VecDeque<(Instant, Sample)>);

pub struct Flow<'a> {
    pub group: &'a str,
    pub lag: &'a QueueLag,
    /// Messages a second, in and out. Unknown in a queue's first sample.
    pub rates: Option<(f64, f64)>,
}

impl History {
    pub fn push(&mut self, at: Instant, sample: Sample) {
        while self.0.get(1).is_some_and(|(then, _)| at - *then >= SPAN) {
            self.0.pop_front();
        }
        self.0.push_back((at, sample));
    }

    pub fn flows(&self) -> Vec<Flow<'_>> {
        let Some((now, latest)) = self.0.back() else { return Vec::new() };
        let flows = latest.iter().map(|(key, lag)| {
            let oldest = self.0.iter().find_map(|(then, sample)| Some((*now - *then, sample.get(key)?)));
            let rates = oldest.filter(|(span, _)| !span.is_zero()).map(|(span, before)| {
                let rate = |to: u64, from: u64| to.saturating_sub(from) as f64 / span.as_secs_f64();
                (rate(lag.end, before.end), rate(lag.committed, before.committed))
            });
            Flow { group: &key.0, lag, rates }
        });
        flows.collect()
    }
}
