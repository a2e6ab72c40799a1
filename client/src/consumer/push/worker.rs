//! The tasks that call the handler. There are `concurrency` of them, so a call needs no task of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::JoinSet;

use crate::consumer::engine::{Claim, Engine};
use crate::consumer::handler::{Caller, Verdicts};

pub(super) fn spawn(engine: &Arc<Engine>) -> JoinSet<()> {
    (0..engine.group.options().concurrency).map(|_| work(engine.clone())).collect()
}

async fn work(engine: Arc<Engine>) {
    let options = engine.group.options();
    let Some(handler) = &options.handler else { return };
    let mut caller = Caller::new(handler, &engine.group);
    let wake = engine.inbox.lock().workers.clone();
    let mut messages = Vec::new();
    let mut finished: Option<(_, Verdicts)> = None;
    let mut was_woken = false;
    loop {
        let claim = {
            let mut inbox = engine.inbox.lock();
            if let Some((track, mut verdicts)) = finished.take() {
                if matches!(verdicts, Verdicts::Dropped) && inbox.is_closed() {
                    engine.dropped_calls.fetch_add(1, Ordering::Relaxed);
                }
                inbox.settle(track, &messages, |index| verdicts.take(index));
                messages.clear();
            }
            inbox.is_waking &= !std::mem::take(&mut was_woken);
            inbox.claim(handler.batch_size, &mut messages)
        };
        match claim {
            Claim::Taken(track) => {
                finished = Some((track, caller.call(&messages).await));
                // Handlers that never wait would otherwise starve the tasks that fetch and commit.
                tokio::task::coop::consume_budget().await;
            }
            Claim::NotBefore(due) => tokio::time::sleep_until(due).await,
            Claim::Empty => {
                wake.notified().await;
                was_woken = true;
            }
            Claim::Closed => return,
        }
    }
}
