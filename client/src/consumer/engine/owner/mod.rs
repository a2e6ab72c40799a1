//! The task that owns one queue: it locks, finds the position, pulls, retries, commits and lets go.

mod lock;
mod retry;

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use liftmq_remoting::transport::BoxFuture;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::fetch::Fetcher;
use super::track::Track;
use super::{Engine, TrackId};
use crate::consumer::group::Group;
use crate::consumer::{Received, Reject};
use crate::error::{Error, Result};
use crate::{Queue, clock};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// Hand-backs share the broker's queue for sends, and a flood of them would fill it.
const PARALLEL_HAND_BACKS: usize = 4;
/// An unchanged offset is committed again this often. The last owner's late commit may have
/// overwritten it, and a broker that crashed, or was away, may not have it.
const RESTATE_INTERVAL: Duration = Duration::from_secs(5);
/// With hundreds of queues it is less often, or an idle consumer would do little else.
const RESTATE_GAP: Duration = Duration::from_millis(20);
/// Beyond the grace, for a worker to report the call that it has dropped.
const DRAIN_MARGIN: Duration = Duration::from_millis(500);

/// The end of something that the owner was waiting for.
enum Done {
    Nothing,
    Lock { asked: Instant, granted: Result<bool> },
    LeaseCheck,
    Loaded { tenure: u32, offset: Result<u64> },
    CommitDue,
    RestateDue,
    Committed { offset: u64, result: Result<()>, requests: Vec<oneshot::Sender<Result<()>>> },
    RetryDue(Received, Option<Reject>),
    HandedBack(Received, Reject, Result<()>),
    DrainOver,
}

#[derive(Clone, Copy, PartialEq)]
enum Commit {
    Idle,
    Waiting,
    Due,
    /// The broker takes any offset from anyone in any order, so only one is ever on its way.
    InFlight,
}

pub(super) struct Owner {
    engine: Arc<Engine>,
    id: TrackId,
    queue: Queue,
    errands: FuturesUnordered<BoxFuture<'static, Done>>,
    /// Ends the errands' waits, but not their requests.
    finishing: CancellationToken,
    /// Counts the times that the lock was lost.
    tenure: u32,
    is_loading: bool,
    /// Failed attempts in a row at locking or at loading the offset.
    setbacks: u32,
    commit: Commit,
    /// What the store is known to hold.
    committed: Option<u64>,
    must_restate: bool,
    is_commit_failing: bool,
    hand_backs: usize,
    hand_back_slots: Arc<Semaphore>,
}

impl Owner {
    pub fn new(engine: Arc<Engine>, id: TrackId, queue: Queue) -> Self {
        Self {
            engine,
            id,
            queue,
            errands: FuturesUnordered::new(),
            finishing: CancellationToken::new(),
            tenure: 0,
            is_loading: false,
            setbacks: 0,
            commit: Commit::Idle,
            committed: None,
            must_restate: false,
            is_commit_failing: false,
            hand_backs: 0,
            hand_back_slots: Arc::new(Semaphore::new(PARALLEL_HAND_BACKS)),
        }
    }

    fn group(&self) -> &Group {
        &self.engine.group
    }

    fn with_track<T>(&self, act: impl FnOnce(&mut Track) -> T) -> T {
        act(self.engine.inbox.lock().tracks.get_mut(&self.id).expect("only its owner removes a track"))
    }

    /// Runs until the track is told to leave. `pause` is left for the last owner to commit.
    pub async fn run(mut self, pause: Duration) -> Result<()> {
        let (wake, run) = self.with_track(|track| (track.wake.clone(), track.run.clone()));
        let mut fetcher = Fetcher::new(self.engine.clone(), self.id, run);
        if self.group().options().takes_locks() {
            self.lock_after(Duration::ZERO);
        } else {
            self.load_after(pause);
        }
        if self.group().local_offsets.is_none() {
            self.after(RESTATE_INTERVAL, async { Done::RestateDue });
        }
        let mut is_draining = false;
        loop {
            let (is_leaving, running) = self.look(&mut fetcher);
            if is_leaving && running == 0 && self.hand_backs == 0 {
                break;
            }
            if is_leaving && !std::mem::replace(&mut is_draining, true) {
                self.after(self.group().options().grace.saturating_add(DRAIN_MARGIN), async {
                    Done::DrainOver
                });
            }
            tokio::select! {
                biased;
                Some(done) = self.errands.next() => {
                    if matches!(done, Done::DrainOver) {
                        break;
                    }
                    self.handle(done);
                }
                fetched = fetcher.next() => fetcher.receive(fetched),
                () = wake.notified() => {}
            }
        }
        drop(fetcher);
        self.let_go().await
    }

    /// Starts whatever the track now calls for. Returns whether it is leaving, and its running calls.
    fn look(&mut self, fetcher: &mut Fetcher) -> (bool, usize) {
        let engine = self.engine.clone();
        let mut guard = engine.inbox.lock();
        let inbox = &mut *guard;
        let track = inbox.tracks.get_mut(&self.id).expect("only its owner removes a track");
        if !Arc::ptr_eq(&track.run, fetcher.run()) {
            let reserved = track.share.reserved;
            inbox.budget.unreserve(&mut track.share, reserved);
            *fetcher = Fetcher::new(engine.clone(), self.id, track.run.clone());
            // After a seek or a reset, what the store holds is not known, and must not stay for long.
            self.committed = None;
            if self.commit != Commit::InFlight {
                self.commit = Commit::Due;
            }
        }
        let may_act = self.holds_queue(track);
        let point = track.commit_point().filter(|_| may_act);
        let requests = if self.commit == Commit::InFlight {
            Vec::new()
        } else {
            std::mem::take(&mut track.commit_requests)
        };
        let (state, rejected, has_unfinished) =
            ((track.is_leaving, track.running), std::mem::take(&mut track.rejected), track.share.held > 0);
        if may_act && !track.is_leaving {
            fetcher.top_up(inbox);
        }
        drop(guard);

        rejected.into_iter().for_each(|(message, reject)| self.rejected(message, reject));
        let unsaved = point.filter(|_| point != self.committed || self.must_restate);
        if self.commit == Commit::Due || !requests.is_empty() {
            self.commit = Commit::Idle;
            if let Some(offset) = unsaved {
                (self.commit, self.must_restate) = (Commit::InFlight, false);
                let queue = self.queue.clone();
                self.errands.push(Box::pin(async move {
                    Done::Committed { offset, result: engine.group.commit(&queue, offset).await, requests }
                }));
            }
        }
        // Finishing a message does not wake this task, so the timer runs while any is unfinished.
        if self.commit == Commit::Idle && (unsaved.is_some() || has_unfinished) {
            self.commit = Commit::Waiting;
            self.after(self.group().options().commit_interval, async { Done::CommitDue });
        }
        state
    }

    /// Without a fresh lease the queue may be another member's, and is neither read nor committed.
    fn holds_queue(&self, track: &Track) -> bool {
        !self.group().options().takes_locks() || track.lease_until > Some(Instant::now())
    }

    fn handle(&mut self, done: Done) {
        match done {
            Done::Nothing | Done::DrainOver => {}
            Done::Lock { asked, granted } => self.locked(asked, granted),
            Done::LeaseCheck => {
                if self.with_track(|track| track.lease_until.is_some() && !self.holds_queue(track)) {
                    self.lose_lock("its lock could not be renewed in time");
                }
            }
            Done::Loaded { tenure, offset } if tenure == self.tenure => self.loaded(offset),
            Done::Loaded { .. } => {}
            Done::CommitDue if self.commit == Commit::Waiting => self.commit = Commit::Due,
            Done::CommitDue => {}
            Done::RestateDue => {
                self.must_restate = true;
                let queues = self.engine.inbox.lock().tracks.len() as u32;
                self.after(RESTATE_INTERVAL.max(RESTATE_GAP * queues), async { Done::RestateDue });
            }
            Done::Committed { offset, result, requests } => {
                requests.into_iter().for_each(|request| drop(request.send(result.clone())));
                self.committed = Some(offset).filter(|_| result.is_ok() || self.committed == Some(offset));
                // The position may have been moved back meanwhile.
                let is_ahead = result.is_ok() && self.with_track(|track| track.commit_point()) < Some(offset);
                self.commit = if is_ahead { Commit::Due } else { Commit::Idle };
                if let (false, Err(error)) =
                    (std::mem::replace(&mut self.is_commit_failing, result.is_err()), result)
                {
                    self.group().reporter.error(error);
                }
            }
            Done::RetryDue(message, None) => self.engine.inbox.lock().redeliver(self.id, message),
            Done::RetryDue(message, Some(reject)) => self.hand_back(message, reject, None),
            Done::HandedBack(message, reject, result) => self.handed_back(message, reject, result),
        }
    }

    fn after(&self, wait: Duration, errand: impl Future<Output = Done> + Send + 'static) {
        let waited = self.finishing.clone().run_until_cancelled_owned(tokio::time::sleep(wait));
        self.errands.push(Box::pin(async move {
            if wait.is_zero() || waited.await.is_some() { errand.await } else { Done::Nothing }
        }));
    }

    fn load_after(&mut self, wait: Duration) {
        self.is_loading = true;
        let (engine, queue, tenure) = (self.engine.clone(), self.queue.clone(), self.tenure);
        let load = async move { engine.group.resume_offset(&queue).await };
        // Unlike a write, a read can be given up halfway.
        let load = self.finishing.clone().run_until_cancelled_owned(load);
        self.after(
            wait,
            load.map(move |offset| offset.map_or(Done::Nothing, |offset| Done::Loaded { tenure, offset })),
        );
    }

    fn loaded(&mut self, offset: Result<u64>) {
        match offset {
            Ok(offset) => {
                (self.is_loading, self.setbacks) = (false, 0);
                // A seek may have come first. An offset of 0 is committed all the same: it marks the
                // group as having been here, so that no start position applies to it later.
                let is_used = self.with_track(|track| *track.position.get_or_insert(offset) == offset);
                self.committed = (is_used && offset > 0).then_some(offset);
            }
            Err(error) => {
                let wait = self.setback(error, LONGEST_RETRY);
                self.load_after(wait);
            }
        }
    }

    fn setback(&mut self, error: Error, longest: Duration) -> Duration {
        self.setbacks = self.setbacks.saturating_add(1);
        if self.setbacks == 1 {
            self.group().reporter.error(error);
        }
        clock::backoff(FIRST_RETRY, longest, self.setbacks)
    }

    /// Waits out the requests in flight, commits, and only then unlocks.
    async fn let_go(mut self) -> Result<()> {
        self.finishing.cancel();
        while let Some(done) = self.errands.next().await {
            self.handle(done);
        }
        let (point, running, requests) = self.with_track(|track| {
            (
                track.commit_point().filter(|_| self.holds_queue(track)),
                track.running,
                std::mem::take(&mut track.commit_requests),
            )
        });
        let (group, queue) = (&self.engine.group, &self.queue);
        let result = match point.filter(|_| point != self.committed) {
            Some(offset) => group.persist(|| group.commit(queue, offset)).await,
            None => Ok(()),
        };
        requests.into_iter().for_each(|request| drop(request.send(result.clone())));
        // A handler that blocks its thread cannot be dropped. Its lock is left to expire.
        if group.options().takes_locks() && running == 0 {
            self.unlock().await;
        }
        result
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.engine.inbox.lock().remove(self.id);
    }
}
