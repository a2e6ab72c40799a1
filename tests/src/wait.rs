//! Waiting on conditions.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

/// How long any one wait may take. It is long because the machine may be heavily loaded.
pub const PATIENCE: Duration = Duration::from_secs(45);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Polls until `probe` is `Ok`, and otherwise returns its last error.
pub(crate) async fn poll<T, E>(
    limit: Duration,
    mut probe: impl AsyncFnMut() -> Result<T, E>,
) -> Result<T, E> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(2);
    loop {
        match probe().await {
            Err(_) if Instant::now() < deadline => sleep(pause).await,
            result => return result,
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Waits until `probe` finds something, and returns it.
pub async fn eventually_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let found = poll(PATIENCE, async || probe().await.ok_or(())).await;
    found.unwrap_or_else(|()| panic!("waited {PATIENCE:?} in vain: {what}"))
}

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || condition().await.then_some(())).await;
}

/// Waits until `probe` returns `expected`. A failure shows the last value.
pub async fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(
    what: &str,
    expected: U,
    mut probe: impl AsyncFnMut() -> T,
) {
    let compare = async || {
        let value = probe().await;
        if value == expected { Ok(()) } else { Err(value) }
    };
    if let Err(last) = poll(PATIENCE, compare).await {
        panic!("waited {PATIENCE:?} in vain: {what} is {last:?}, not {expected:?}");
    }
}

/// Checks that `condition` keeps holding, for what must not happen and has no event to wait for.
pub async fn stays(what: &str, period: Duration, mut condition: impl AsyncFnMut() -> bool) {
    let broken = poll(period, async || if condition().await { Err(()) } else { Ok(()) }).await;
    assert!(broken.is_err(), "it did not stay true that {what}");
}

/// Awaits `future` for at most [`PATIENCE`].
pub async fn within<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain: {what}"))
}
