use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use serde::Serialize;

use super::ErrorKind;

/// What one node has done with one message type since it started.
///
/// Latencies are those of calls that got a reply or a handler's failure, to within 1 %.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TypeStats {
    /// Messages that it has sent, in any model, and calls that it has begun.
    pub sent: u64,
    /// Runs of its handlers and listeners that ended well.
    pub handled: u64,
    /// Runs that failed or panicked.
    pub handler_failures: u64,
    /// Requests that had expired when their turn came.
    pub expired: u64,
    /// Its calls that have ended, in any way.
    pub calls: u64,
    /// Those that ended in an error, time-outs included.
    pub failed_calls: u64,
    /// Those that timed out.
    pub timeouts: u64,
    /// The mean latency.
    pub mean_latency: Duration,
    /// The median latency.
    pub median_latency: Duration,
    /// The 99th percentile.
    pub p99_latency: Duration,
    /// The longest.
    pub max_latency: Duration,
}

#[derive(Default)]
struct Entry {
    counts: TypeStats,
    micros: Option<Histogram<u64>>,
}

/// Only types that this node sends or has a handler for get an entry, so others cannot grow it.
#[derive(Default)]
pub(crate) struct Stats(Mutex<BTreeMap<&'static str, Entry>>);

impl Stats {
    pub fn count(&self, message_type: &'static str, change: impl FnOnce(&mut TypeStats)) {
        change(&mut self.0.lock().entry(message_type).or_default().counts);
    }

    pub fn handled(&self, message_type: &'static str, is_ok: bool) {
        self.count(message_type, |stats| match is_ok {
            true => stats.handled += 1,
            false => stats.handler_failures += 1,
        });
    }

    pub fn call_ended(&self, message_type: &'static str, took: Duration, error: Option<ErrorKind>) {
        let mut entries = self.0.lock();
        let Entry { counts, micros } = entries.entry(message_type).or_default();
        counts.calls += 1;
        counts.failed_calls += u64::from(error.is_some());
        counts.timeouts += u64::from(error == Some(ErrorKind::Timeout));
        if error.is_none_or(|kind| kind == ErrorKind::Remote) {
            let micros = micros.get_or_insert_with(|| Histogram::new(2).expect("2 digits are allowed"));
            // It grows to fit, and a call lasts a day at most.
            let _ = micros.record(took.as_micros() as u64);
        }
    }

    pub fn snapshot(&self) -> BTreeMap<String, TypeStats> {
        let describe = |Entry { counts, micros }: &Entry| match micros {
            None => counts.clone(),
            Some(micros) => TypeStats {
                mean_latency: Duration::from_micros(micros.mean() as u64),
                median_latency: Duration::from_micros(micros.value_at_quantile(0.5)),
                p99_latency: Duration::from_micros(micros.value_at_quantile(0.99)),
                max_latency: Duration::from_micros(micros.max()),
                ..counts.clone()
            },
        };
        self.0.lock().iter().map(|(name, entry)| (name.to_string(), describe(entry))).collect()
    }
}
