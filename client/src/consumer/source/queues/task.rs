//! The task of one owned queue. It makes the requests that its [`ProcessQueue`] asks for.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use liftmq_remoting::transport::BoxFuture;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::QueueSource;
use super::check::Check;
use super::commit::{CommitRequest, Committed};
use super::continuity::Finding;
use super::fetch::{FIRST_BACKOFF, PullRequest, PullResult};
use super::process_queue::{Action, ProcessQueue, Reply};
use super::queue_lock::{LONGEST_LOCK_WAIT, LONGEST_RETRY};
use crate::consumer::deliver::{Failure, QueueId, RetryDecision};
use crate::model::{Error, ErrorKind, Queue, Result, Subscription};
use crate::support::{Mutex, Timer, clock};
use crate::wire::remoting::{Decoder, PullOptions, PullPage};

/// A broker's default, after which an unlock has nothing left to do.
const LOCK_EXPIRY: Duration = Duration::from_secs(60);

/// What a queue's task shares with the consumer's handle.
pub(super) struct OwnedQueue {
    pub queue: Queue,
    pub id: QueueId,
    /// Taken before the deliverer's lock.
    pub state: Mutex<ProcessQueue>,
    pub wake: Arc<Notify>,
}

pub(super) struct QueueTask {
    pub source: Arc<QueueSource>,
    pub owned: Arc<OwnedQueue>,
}

/// A pull's reply, before it is decoded.
struct Arrival {
    request: PullRequest,
    subscription: Arc<Subscription>,
    page: Result<PullPage>,
    is_from_master: bool,
    is_suspect: bool,
}

impl QueueTask {
    /// Runs until the queue has been given up, and returns the result of its last commit.
    pub async fn run(self) -> Result<()> {
        let (group, queue) = (&*self.source.group, &self.owned.queue);
        let mut requests = FuturesUnordered::<BoxFuture<'_, Reply>>::new();
        let mut pulls = FuturesOrdered::<BoxFuture<'_, Arrival>>::new();
        let mut check = FuturesUnordered::<BoxFuture<'_, Reply>>::new();
        let (mut reply, mut actions, mut timer) = (None, Vec::new(), Timer::default());
        loop {
            let due = {
                let (mut state, now) = (self.owned.state.lock(), Instant::now());
                let due = self.source.deliverer.with(|deliverer| {
                    reply.take().into_iter().for_each(|reply| state.receive(reply, deliverer, now));
                    state.poll(deliverer, now)
                });
                std::mem::swap(&mut actions, &mut state.actions);
                due
            };
            for action in actions.drain(..) {
                match action {
                    Action::Lock => requests
                        .push(group.remote(queue).lock(&group.instance.client_id).map(Reply::Lock).boxed()),
                    Action::LoadOffset { generation } => {
                        let loading = group.offsets.resume_offset(queue);
                        requests.push(
                            loading.map(move |offset| Reply::LoadOffset { generation, offset }).boxed(),
                        );
                    }
                    Action::Pull(request) => pulls.push_back(self.pull(request).boxed()),
                    Action::DropPulls => pulls = FuturesOrdered::new(),
                    Action::Check { number, check: wanted } => {
                        let checking = async move {
                            Reply::Check { number, check: wanted, finding: wanted.run(group, queue).await }
                        };
                        check = FuturesUnordered::from_iter([checking.boxed()]);
                    }
                    Action::Commit(request) => requests.push(self.commit(request).map(Reply::Commit).boxed()),
                    Action::SendBack(failure) => requests.push(self.send_back(failure).boxed()),
                    Action::Unlock => requests.push(self.unlock().map(|()| Reply::Unlock).boxed()),
                    Action::Report(event) => group.reporter.report(event),
                    Action::SuspectBroker => group.instance.heartbeats.suspect(queue.host()),
                    Action::RefreshRoute => group.instance.routes.refresh_soon(queue.wire_topic()),
                    Action::Answer(waiters, result) => {
                        waiters.into_iter().for_each(|waiter| drop(waiter.send(result.clone())))
                    }
                    Action::End(result) => return result,
                }
            }
            reply = tokio::select! {
                biased;
                Some(reply) = requests.next() => Some(reply),
                Some(arrival) = pulls.next() => Some(Reply::Pull(self.decode(arrival))),
                Some(reply) = check.next() => Some(reply),
                () = self.owned.wake.notified() => None,
                () = timer.until(due) => None,
            };
        }
    }

    async fn pull(&self, mut request: PullRequest) -> Arrival {
        let (group, queue) = (&self.source.group, &self.owned.queue);
        // Once the topic is unsubscribed, the rebalancer ends this task, unless the topic is back first.
        let subscription = loop {
            match self.source.subscription(queue.wire_topic()) {
                Some(subscription) => break subscription,
                None => tokio::time::sleep(FIRST_BACKOFF).await,
            }
        };
        let options = PullOptions {
            subscription: &subscription,
            most: request.most,
            hold: request.hold,
            server: request.replica,
        };
        let (mut page, is_from_master) = group.remote(queue).pull(request.offset, options).await;
        let has_moved = page.as_ref().is_ok_and(|page| page.next > request.offset);
        let mut is_suspect = has_moved && !is_from_master && request.replica.is_none();
        if let Some(check) = request.check.take().filter(|_| is_suspect) {
            match Box::pin(check.run(group, queue)).await {
                Ok(finding) => is_suspect = !matches!(finding, Finding::Intact(_)),
                Err(error) => page = Err(error),
            }
        }
        Arrival { request, subscription, page, is_from_master, is_suspect }
    }

    /// Replies are decompressed only when their turn has come, and under no lock.
    fn decode(
        &self,
        Arrival { request, subscription, page, is_from_master, is_suspect }: Arrival,
    ) -> PullResult {
        let (group, options) = (&self.source.group, self.source.group.options());
        let decoder = Decoder {
            subscription: &subscription,
            restore_topics: group
                .is_retry_topic(subscription.topic())
                .then_some(&group.config.settings.namespace),
            max_body_size: options.max_body_size,
            max_inflated: options.max_buffered_bytes / 8,
            stop_at_flaw: options.orderly,
            damaged_before: request.damaged_before,
        };
        let reply = page.map(|mut page| {
            let mut decoded =
                decoder.decode(std::mem::take(&mut page.records), request.offset, page.offset_delta);
            decoded.items = group.classify(decoded.items, &self.owned.queue);
            (page, decoded)
        });
        let current = self.source.subscription(subscription.topic());
        let has_old_filter = current.is_none_or(|current| !Arc::ptr_eq(&current, &subscription));
        PullResult { request, reply, is_from_master, is_suspect, has_old_filter }
    }

    async fn commit(&self, request: CommitRequest) -> Result<Committed> {
        let commit = || self.commit_once(request.offset, request.check).boxed();
        if request.is_retried {
            self.source.group.instance.remoting.with_retries(commit).await
        } else {
            commit().await
        }
    }

    async fn commit_once(&self, offset: u64, check: Option<Check>) -> Result<Committed> {
        let (group, queue) = (&self.source.group, &self.owned.queue);
        let failed =
            |error: Error| Err(error.context(format_args!("cannot commit offset {offset} of {queue}")));
        // Local offsets are this consumer's alone, and must be kept also while the broker is away.
        let finding = match check.filter(|_| !group.options().has_local_offsets()) {
            None => None,
            Some(check) => match Box::pin(check.run(group, queue)).await {
                Ok(finding) => Some(finding),
                // A broker that will not let the queue be read may still take the commit.
                Err(error) if error.is_denial() || error.kind() == ErrorKind::Unsupported => None,
                Err(error) => return failed(error),
            },
        };
        let offset = match finding {
            Some(Finding::Replaced(start)) => offset.min(start),
            Some(Finding::Reset(to)) => to,
            // If the replica is elected, its next messages get the offsets in between.
            Some(Finding::ReplicaEndsAt(end)) => {
                return failed(Error::new(
                    ErrorKind::Connection,
                    format!("its master is away, and its replica ends at {end}"),
                ));
            }
            Some(Finding::Intact(_)) | None => offset,
        };
        group.offsets.commit(queue, offset).await.map(|()| Committed { offset, finding })
    }

    async fn send_back(&self, failure: Failure) -> Reply {
        let result = match failure.decision {
            RetryDecision::RetryTopic(level) => {
                self.source.group.send_back(&failure.message, Some(level)).await
            }
            _ => self.source.group.dead_letter(&failure.message, &failure.reject).await,
        };
        Reply::SendBack(failure, result)
    }

    /// After a few failures it goes on trying in the background.
    async fn unlock(&self) {
        let (source, queue) = (self.source.clone(), self.owned.queue.clone());
        let (group, instance) = (&self.source.group, &self.source.group.instance);
        let unlocked =
            instance.remoting.with_retries(|| group.remote(&queue).unlock(&instance.client_id)).await;
        let Err(error) = unlocked else { return };
        group
            .reporter
            .error(error.context(format_args!("cannot unlock {queue}, so its next owner has to wait")));
        let retrying = async move {
            for failures in 1.. {
                tokio::time::sleep(clock::backoff(LONGEST_LOCK_WAIT, LONGEST_RETRY, failures)).await;
                // The lock may be this client id's again, for this consumer or for its successor.
                let is_needless =
                    source.deliverer.with(|deliverer| deliverer.is_closed()) || source.find(&queue).is_some();
                if is_needless
                    || source.group.remote(&queue).unlock(&source.group.instance.client_id).await.is_ok()
                {
                    return;
                }
            }
        };
        instance.tasks.spawn(tokio::time::timeout(LOCK_EXPIRY, retrying).map(drop));
    }
}

impl Drop for QueueTask {
    fn drop(&mut self) {
        let Self { source, owned } = self;
        let mut state = owned.state.lock();
        let remembered = source.deliverer.with(|deliverer| state.close(deliverer));
        drop(state);
        source.remembered.lock().extend(remembered.map(|remembered| (owned.queue.clone(), remembered)));
    }
}
