//! Ways of waiting that the layers share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// How long the other brokers are waited for once one has answered.
pub(crate) const STRAGGLER_WAIT: Duration = Duration::from_millis(500);

/// Runs one request for each broker, and returns the results that are in by the time when one has
/// succeeded and the others have had `least_wait` more, or twice its time if that is longer.
pub(crate) async fn without_stragglers<T, E>(
    requests: impl IntoIterator<Item: Future<Output = Result<T, E>>>,
    least_wait: Duration,
) -> Vec<Result<T, E>> {
    let (began, mut pending, mut results) =
        (Instant::now(), FuturesUnordered::from_iter(requests), Vec::new());
    while !results.last().is_some_and(Result::is_ok) {
        let Some(result) = pending.next().await else { return results };
        results.push(result);
    }
    let deadline = Instant::now() + least_wait.max(2 * began.elapsed());
    while let Ok(Some(result)) = timeout_at(deadline, pending.next()).await {
        results.push(result);
    }
    results
}

/// A value whose changes can be awaited. Unlike tokio's `watch`, it wakes waiters in a fixed order, which
/// a simulation needs to replay.
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T: Default> Default for Watched<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Watched<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Notify::new() }
    }

    pub fn read(&self) -> MutexGuard<'_, T> {
        self.value.lock()
    }

    pub fn modify<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.lock());
        self.changed.notify_waiters();
        result
    }

    pub async fn wait_for(&self, condition: impl Fn(&T) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(&self.value.lock()) {
                return;
            }
            changed.await;
        }
    }
}

/// Work that runs one at a time, where each run serves all who had asked before it began.
pub(crate) struct Coalesced<T> {
    begun: AtomicU64,
    /// The number of the last run, and its result. The lock is held during a run.
    last: tokio::sync::Mutex<Option<(u64, T)>>,
}

impl<T> Default for Coalesced<T> {
    fn default() -> Self {
        Self { begun: AtomicU64::new(0), last: tokio::sync::Mutex::new(None) }
    }
}

impl<T: Clone> Coalesced<T> {
    pub async fn run(&self, work: impl Future<Output = T>) -> T {
        let asked_after = self.begun.load(Ordering::SeqCst);
        let mut last = self.last.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(number, _)| *number > asked_after) {
            return result.clone();
        }
        let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
        last.insert((number, work.await)).1.clone()
    }
}
