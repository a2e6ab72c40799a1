//! The task that owns one queue: it locks, finds the position, pulls, retries, commits and lets go.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use liftmq_remoting::protocol::command::{LockQueues, QueueLocks, UnlockQueues};
use liftmq_remoting::transport::BoxFuture;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::fetch::Fetcher;
use super::track::Track;
use super::{Engine, TrackId};
use crate::consumer::group::Group;
use crate::consumer::hand_back::Fate;
use crate::consumer::reject::Action;
use crate::consumer::{Received, Reject};
use crate::error::{Error, Result};
use crate::{Event, Queue, clock};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// The longest between asking for a lock that another member is about to give up.
const LONGEST_LOCK_WAIT: Duration = Duration::from_millis(400);
/// Hand-backs share the broker's queue for sends, and a flood of them would fill it.
const PARALLEL_HAND_BACKS: usize = 4;
/// Failures of one message in a row after which an orderly queue counts as stuck.
const FAILURES_TO_BE_STUCK: u32 = 2;
/// Beyond the grace, for a worker to report the call that it has dropped.
const DRAIN_MARGIN: Duration = Duration::from_millis(500);

/// The end of something that the owner was waiting for.
enum Done {
    Nothing,
    Lock { asked: Instant, granted: Result<bool> },
    LeaseCheck,
    Loaded { tenure: u32, offset: Result<u64> },
    CommitDue,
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
        let unsaved = point.filter(|_| point != self.committed);
        if self.commit == Commit::Due || !requests.is_empty() {
            self.commit = Commit::Idle;
            if let Some(offset) = unsaved {
                self.commit = Commit::InFlight;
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
            Done::Committed { offset, result, requests } => {
                requests.into_iter().for_each(|request| drop(request.send(result.clone())));
                self.committed = result.is_ok().then_some(offset);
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

    fn locks(&self) -> (String, QueueLocks) {
        let (consumer_group, client_id) =
            (self.group().name().to_owned(), self.group().instance.client_id.clone());
        (
            self.queue.host().name.to_string(),
            QueueLocks { consumer_group, client_id, mq_set: vec![self.queue.to_wire()] },
        )
    }

    fn lock_after(&self, wait: Duration) {
        let (engine, queue, (broker_name, locks)) = (self.engine.clone(), self.queue.clone(), self.locks());
        self.after(wait, async move {
            // The lease runs from before the request, as the broker's may start at any moment of it.
            let asked = Instant::now();
            let reply =
                engine.group.instance.call_master(queue.host(), &LockQueues { broker_name, locks }).await;
            let granted = reply.map(|reply| reply.0.granted.contains(&queue.to_wire()));
            Done::Lock {
                asked,
                granted: granted.map_err(|error| error.context(format_args!("cannot lock {queue}"))),
            }
        });
    }

    fn locked(&mut self, asked: Instant, granted: Result<bool>) {
        let lease = self.group().options().lock_lease;
        // A lease that ran out, if only for a moment, may have been another member's meanwhile.
        self.handle(Done::LeaseCheck);
        let wait = match granted {
            Ok(true) => {
                let until = clock::after(asked, lease);
                let is_new = self.with_track(|track| track.lease_until.replace(until).is_none());
                self.engine.inbox.lock().offer(self.id);
                self.after(until.saturating_duration_since(Instant::now()), async { Done::LeaseCheck });
                self.setbacks = 0;
                if is_new && !self.is_loading {
                    self.load_after(Duration::ZERO);
                }
                lease / 3
            }
            Ok(false) => {
                if self.with_track(|track| track.lease_until.is_some()) {
                    self.lose_lock("another member holds its lock");
                }
                self.setbacks = self.setbacks.saturating_add(1);
                clock::backoff(FIRST_RETRY, LONGEST_LOCK_WAIT, self.setbacks)
            }
            Err(error) => self.setback(error, LONGEST_RETRY.min(lease / 6)),
        };
        if !self.finishing.is_cancelled() {
            self.lock_after(wait);
        }
    }

    fn lose_lock(&mut self, why: &str) {
        (self.tenure, self.is_loading) = (self.tenure + 1, false);
        self.with_track(|track| track.lease_until = None);
        self.engine.inbox.lock().restart(self.id, None);
        self.group()
            .reporter
            .error(Error::new(crate::ErrorKind::Refused, format!("stopped consuming {}: {why}", self.queue)));
    }

    fn rejected(&mut self, message: Received, reject: Reject) {
        self.group().report_failure(&message, &reject);
        match self.group().fate(&message, &reject) {
            Fate::RetryTopic(level) => self.hand_back(message, reject, Some(level)),
            Fate::DeadLetter => {
                self.hand_back(message, Reject { action: Action::DeadLetter, ..reject }, None)
            }
            Fate::Redeliver(wait) => {
                if self.group().options().orderly
                    && (message.failures >= FAILURES_TO_BE_STUCK || reject.action == Action::Unreadable)
                {
                    self.stuck(&message, reject.reason());
                }
                self.retry_after(wait, message, None);
            }
        }
    }

    fn retry_after(&self, wait: Duration, message: Received, dead_letter: Option<Reject>) {
        let waited = message.page.run.ended.clone().run_until_cancelled_owned(tokio::time::sleep(wait));
        self.errands.push(Box::pin(
            waited.map(|waited| waited.map_or(Done::Nothing, |()| Done::RetryDue(message, dead_letter))),
        ));
    }

    fn hand_back(&mut self, message: Received, reject: Reject, level: Option<u32>) {
        self.hand_backs += 1;
        let (engine, slots, finishing) =
            (self.engine.clone(), self.hand_back_slots.clone(), self.finishing.clone());
        self.errands.push(Box::pin(async move {
            let Some(_slot) = finishing.run_until_cancelled(slots.acquire()).await else {
                return Done::Nothing;
            };
            let result = match level {
                Some(_) => engine.group.hand_back(&message, level).await,
                None => engine.group.dead_letter(&message, reject.reason()).await,
            };
            Done::HandedBack(message, reject, result)
        }));
    }

    /// A message that the broker did not take back stays here, and holds the commit.
    fn handed_back(&mut self, message: Received, reject: Reject, result: Result<()>) {
        self.hand_backs -= 1;
        let Err(error) = result else { return self.engine.inbox.lock().handed_back(self.id, &message) };
        self.stuck(&message, error);
        let wait = match reject.action {
            Action::Retry(Some(delay)) => delay,
            _ => self.group().backoff(&message).max(FIRST_RETRY),
        };
        self.retry_after(wait, message, Some(reject).filter(|reject| reject.action == Action::DeadLetter));
    }

    fn stuck(&self, message: &Received, error: Error) {
        let offset = message.offset();
        let is_news = self.with_track(|track| {
            let was_stuck = track.is_stuck();
            if track.owns(message) {
                track.stuck_at = track.stuck_at.max(Some(offset));
            }
            track.is_stuck() && !was_stuck
        });
        if is_news {
            self.group().reporter.report(Event::QueueStuck { queue: self.queue.clone(), offset, error });
        }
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
            let (broker_name, locks) = self.locks();
            if let Err(error) =
                group.instance.call_master(queue.host(), &UnlockQueues { broker_name, locks }).await
            {
                group.reporter.error(error.context(format_args!(
                    "cannot unlock {queue}, so its next owner must wait for the lock to expire"
                )));
            }
        }
        result
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.engine.inbox.lock().remove(self.id);
    }
}
