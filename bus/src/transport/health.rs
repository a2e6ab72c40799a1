//! Gathers the problems of a node's producers and consumers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::model::Problem;

type Probe = (String, Arc<dyn Fn() -> liftmq::Health + Send + Sync>);

#[derive(Default)]
pub(crate) struct Probes {
    next: AtomicU64,
    probes: Arc<Mutex<BTreeMap<u64, Probe>>>,
}

/// Keeps a consumer among those that are asked.
pub(crate) struct Probed(Arc<Mutex<BTreeMap<u64, Probe>>>, u64);

impl Drop for Probed {
    fn drop(&mut self) {
        let probe = self.0.lock().remove(&self.1);
        drop(probe);
    }
}

impl Probes {
    pub fn add(&self, group: &str, health: impl Fn() -> liftmq::Health + Send + Sync + 'static) -> Probed {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.probes.lock().insert(number, (group.to_owned(), Arc::new(health)));
        Probed(self.probes.clone(), number)
    }

    /// `own_prefix` starts the names of the bus's topics.
    pub(super) fn problems(
        &self,
        producers: [(String, liftmq::Health); 2],
        own_prefix: &str,
    ) -> Vec<Problem> {
        let probes = Vec::from_iter(self.probes.lock().values().cloned());
        let consumers = probes.into_iter().map(|(group, health)| (group, health()));
        let (mut brokers, mut problems) = (BTreeSet::new(), Vec::new());
        for (group, health) in producers.into_iter().chain(consumers) {
            for problem in health.problems() {
                let group = group.clone();
                match problem {
                    liftmq::Problem::NotRunning { .. } => {}
                    // A reply that cannot be pushed, as to a caller that has gone, goes by the bus's topic.
                    liftmq::Problem::FailingTopic { ref topic, .. } if !topic.contains(own_prefix) => {}
                    liftmq::Problem::UnreachableBroker { broker, .. } => _ = brokers.insert(broker),
                    liftmq::Problem::StuckQueue { queue, .. } => {
                        problems.push(Problem::StuckQueue { group, queue })
                    }
                    problem => problems.push(Problem::Client { group, problem }),
                }
            }
        }
        brokers.into_iter().map(|broker| Problem::UnreachableBroker { broker }).chain(problems).collect()
    }
}
