//! Carries a copy out, a page at a time. Each queue has one request in flight, which is what keeps its order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use liftmq_remoting::protocol::names::TOOLS_GROUP;
use tokio::time::{Instant, sleep, sleep_until};

use super::checkpoint::{Checkpoint, Landmark, Planned, Rows, key};
use super::plan::Job;
use super::send::{Outgoing, is_lasting};
use super::{Copier, CopyProgress, QueueCopy};
use crate::admin::messages::{PAGE, split_page};
use crate::model::{Error, ErrorKind, Queue, Result};
use crate::support::clock;
use crate::wire::remoting::{OffsetMove, PullOptions};

/// Pages in flight from one broker to one other. The limit is for each pair, so that a silent broker holds up
/// only its own queues.
const PAGES_IN_FLIGHT: usize = 8;
/// A queue may fail for this many request time-outs before a copy with an end gives up.
const PATIENCE: u32 = 12;
const BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
const IDLE_POLL: Duration = Duration::from_millis(500);
const ROUTE_POLL: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// A queue's copy, and how it has fared.
struct Lane {
    copy: QueueCopy,
    landmark: Option<Landmark>,
    /// Unknown until its first page.
    may_batch: Option<bool>,
    due: Instant,
    /// When its present run of failures began, and how many it has.
    failing: Option<(Instant, u32)>,
}

impl Lane {
    fn new(copy: QueueCopy, landmark: Option<Landmark>) -> Self {
        Self { copy, landmark, may_batch: None, due: Instant::now(), failing: None }
    }

    fn brokers(&self) -> (usize, usize) {
        (self.copy.from.host().index, self.copy.to.host().index)
    }
}

/// What one page has achieved, also if it then failed.
#[derive(Default)]
struct Step {
    copied: u64,
    to_end: u64,
    /// Each with how many messages it stands for.
    losses: Vec<(u64, Error)>,
}

struct Run {
    waiting: VecDeque<Lane>,
    in_flight: BTreeMap<(usize, usize), usize>,
    known: BTreeSet<Queue>,
    checkpoint: Checkpoint,
    is_unsaved: bool,
    progress: CopyProgress,
    failure: Option<Error>,
}

impl Copier {
    /// Copies until all is done or `stop` completes, and calls `report` ten times a second and at the end.
    ///
    /// It rides out faults: for ever if it follows, and otherwise for 12 request time-outs. A send that gets no
    /// answer is repeated, and may then be stored twice, under one id. After `stop`, or an error, it finishes the
    /// pages in hand and saves its checkpoint, so a later run repeats nothing. If the future is dropped, that
    /// run repeats up to a second's worth.
    pub async fn run(
        self,
        stop: impl Future<Output = ()>,
        mut report: impl FnMut(&CopyProgress),
    ) -> Result<CopyProgress> {
        let Self { job, queues, landmarks, warnings, new_topic, checkpoint, .. } = self;
        if let Some(topic) = new_topic {
            topic.create(&job).await?;
        }
        let (waiting, in_flight, known) = Default::default();
        let progress = CopyProgress { warnings, ..CopyProgress::default() };
        let mut run =
            Run { waiting, in_flight, known, checkpoint, is_unsaved: true, progress, failure: None };
        run.add(queues.into_iter().zip(landmarks), job.copy.follows);
        // Before anything is sent, so that a file that cannot be written costs no duplicates.
        run.save().await?;

        let (mut stop, mut is_stopping, mut pages) = (pin!(stop), false, FuturesUnordered::new());
        let mut looking = Box::pin(job.new_queues(run.known.clone(), run.checkpoint.rows.clone()));
        let mut cannot_look = false;
        let (mut report_at, mut save_at) = (Instant::now(), Instant::now() + SAVE_INTERVAL);
        loop {
            is_stopping |= run.failure.is_some();
            if !is_stopping {
                pages.extend(run.take_due().into_iter().map(|lane| job.step(lane)));
            }
            if pages.is_empty() && (is_stopping || run.waiting.is_empty()) {
                break;
            }
            tokio::select! {
                () = &mut stop, if !is_stopping => is_stopping = true,
                Some((lane, step, result)) = pages.next() => run.settle(&job, lane, step, result),
                found = &mut looking, if job.copy.follows => {
                    let was_failing = std::mem::replace(&mut cannot_look, found.is_err());
                    let failure = found.as_ref().err().filter(|_| !was_failing);
                    run.progress.warnings.extend(failure.map(|error| error.context("cannot look for new queues")));
                    run.add(found.unwrap_or_default(), true);
                    looking = Box::pin(job.new_queues(run.known.clone(), run.checkpoint.rows.clone()));
                }
                () = sleep_until(report_at) => {
                    report_at = Instant::now() + REPORT_INTERVAL;
                    run.report(&mut report);
                }
            }
            if save_at <= Instant::now() {
                save_at = Instant::now() + SAVE_INTERVAL;
                let saved = run.save().await;
                run.failure = run.failure.or(saved.err());
            }
        }
        let saved = run.save().await;
        run.report(&mut report);
        let unlisted = run.unlisted().filter(|_| !is_stopping);
        run.failure.or(saved.err()).or(unlisted).map_or(Ok(run.progress), Err)
    }
}

impl Run {
    fn add(&mut self, queues: impl IntoIterator<Item = Planned>, follows: bool) {
        for (copy, landmark) in queues {
            self.known.insert(copy.from.clone());
            self.checkpoint.note(&copy, landmark, 0);
            self.is_unsaved = true;
            self.waiting.extend((follows || !copy.offsets.is_empty()).then(|| Lane::new(copy, landmark)));
        }
    }

    fn take_due(&mut self) -> Vec<Lane> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for lane in std::mem::take(&mut self.waiting) {
            let in_flight = self.in_flight.entry(lane.brokers()).or_default();
            if lane.due <= now && *in_flight < PAGES_IN_FLIGHT {
                *in_flight += 1;
                due.push(lane);
            } else {
                self.waiting.push_back(lane);
            }
        }
        due
    }

    fn settle(&mut self, job: &Job, mut lane: Lane, step: Step, result: Result<()>) {
        self.in_flight.entry(lane.brokers()).and_modify(|in_flight| *in_flight -= 1);
        self.is_unsaved |= self.checkpoint.rows[&key(&lane.copy.from)].next != lane.copy.offsets.start;
        self.checkpoint.note(&lane.copy, lane.landmark, step.to_end);
        self.progress.copied += step.copied;
        for (count, loss) in step.losses {
            self.progress.lost += count;
            self.progress.warnings.push(loss.context(&lane.copy.from));
        }
        let (now, QueueCopy { from, to, offsets }) = (Instant::now(), &lane.copy);
        match result {
            Ok(()) if offsets.is_empty() && !job.copy.follows => return,
            Ok(()) => {
                (lane.failing, lane.due) = (None, if offsets.is_empty() { now + IDLE_POLL } else { now })
            }
            Err(error) => {
                let error =
                    error.context(format_args!("cannot copy offset {} of {from} to {to}", offsets.start));
                let (since, failures) = lane.failing.filter(|_| step.copied == 0).unwrap_or((now, 0));
                let patience = job.source.0.settings.request_timeout.saturating_mul(PATIENCE);
                if is_lasting(&error) || (!job.copy.follows && now - since >= patience) {
                    self.failure.get_or_insert(error);
                } else if failures == 0 {
                    self.progress.warnings.push(error);
                }
                lane.failing = Some((since, failures + 1));
                lane.due = now + clock::backoff(BACKOFF.0, BACKOFF.1, failures + 1);
            }
        }
        self.waiting.push_back(lane);
    }

    async fn save(&mut self) -> Result<()> {
        if self.is_unsaved {
            self.checkpoint.save(self.progress.copied).await?;
            self.is_unsaved = false;
        }
        Ok(())
    }

    fn report(&mut self, report: &mut impl FnMut(&CopyProgress)) {
        self.progress.left = self.checkpoint.rows.values().map(|row| row.end.saturating_sub(row.next)).sum();
        report(&self.progress);
        self.progress.warnings.clear();
    }

    /// A queue that an earlier run left unfinished, and that the route no longer has.
    fn unlisted(&self) -> Option<Error> {
        let row = self.checkpoint.rows.values().find(|row| row.next < row.end)?;
        let (broker, id, left) = (row.broker.escape_debug(), row.queue, row.end - row.next);
        let text =
            format!("queue {broker}/{id} has {left} left to copy, and is not listed; is its broker down?");
        Some(Error::new(ErrorKind::NoRoute, text))
    }
}

impl Job {
    async fn new_queues(&self, known: BTreeSet<Queue>, saved: Rows) -> Result<Vec<Planned>> {
        sleep(ROUTE_POLL).await;
        let (source, target) = self.sessions()?;
        let route = source.instance.routes.fresh(self.subscription.topic()).await?;
        match target.writable_queues(&self.to).await? {
            Some(targets) => self.queue_copies(&route, &targets, &saved, &known).await,
            None => Ok(Vec::new()),
        }
    }

    async fn step(&self, mut lane: Lane) -> (Lane, Step, Result<()>) {
        let mut step = Step::default();
        let result = self.copy_page(&mut lane, &mut step).await;
        if let (Err(_), Ok((source, target))) = (&result, self.sessions()) {
            // A broker may have a new master.
            let (from, to) = (&source.instance.routes, &target.instance.routes);
            let _ = tokio::join!(from.fresh(self.subscription.topic()), to.fresh(&self.to));
        }
        (lane, step, result)
    }

    async fn copy_page(&self, lane: &mut Lane, step: &mut Step) -> Result<()> {
        let ((source, target), QueueCopy { from, to, offsets }) = (self.sessions()?, &mut lane.copy);
        if lane.failing.is_some() {
            source.require_same_queue(from, lane.landmark).await?;
        }
        let options =
            PullOptions { subscription: &self.subscription, most: PAGE as usize, hold: None, server: None };
        let page = source.remote(TOOLS_GROUP, from).pull(offsets.start, options).await.0?;
        if self.copy.follows {
            offsets.end = offsets.end.max(page.offsets.end);
        }
        match page.moved {
            Some(OffsetMove::Expired(first)) => {
                let first = first.min(offsets.end);
                let text = format!(
                    "the offsets from {} to below {first} expired before they were copied",
                    offsets.start
                );
                step.losses.push((first.saturating_sub(offsets.start), Error::new(ErrorKind::Refused, text)));
                offsets.start = first;
                return Ok(());
            }
            Some(OffsetMove::PastEnd) => {
                return Err(Error::new(ErrorKind::Refused, "the queue now ends before it"));
            }
            // Someone has reset the tools' group, whose offsets are not used here.
            Some(OffsetMove::Reset(_)) => return Ok(()),
            None => {}
        }
        let (records, next) = split_page(page, offsets.start, u32::MAX);
        if next <= offsets.start && !offsets.is_empty() {
            return Err(Error::new(ErrorKind::Refused, "the broker lists it, but does not give it"));
        }

        let (mut messages, mut places, mut damage) = (Vec::new(), Vec::new(), None);
        if records.is_empty() && lane.landmark.is_none() && next > offsets.start {
            // The filter has passed over them all.
            lane.landmark = source.landmark_before(from, next).await?;
        }
        for (offset, record) in records.into_iter().take_while(|(offset, _)| *offset < offsets.end) {
            let record = record.ok().filter(|record| record.crc_matches());
            let landmark =
                record.as_ref().map(|record| Landmark { offset, stored_at: record.store_timestamp() });
            lane.landmark = landmark.or(lane.landmark);
            match record {
                Some(record) if self.subscription.takes(&record) => {
                    messages.push(Outgoing::copy_of(&record));
                    places.push(offset);
                }
                Some(_) => {}
                None => {
                    damage = Some(offset);
                    break;
                }
            }
        }
        let mut sent = 0;
        while let Some(offset) = places.get(sent) {
            offsets.start = *offset;
            if lane.may_batch.is_none() {
                lane.may_batch = Some(target.takes_batches(to).await?);
            }
            let stored = target.store_some(to, &messages[sent..], lane.may_batch == Some(true)).await?;
            sent += stored.count;
            (step.copied, step.to_end) = (sent as u64, stored.end);
        }
        offsets.start = match damage {
            // It may have been damaged only on its way here, so it is given up after a pull that began with it.
            Some(offset) if offset > offsets.start || lane.failing.is_none() => {
                offsets.start = offset;
                return Err(Error::new(ErrorKind::Corrupt, "it is damaged"));
            }
            Some(offset) => {
                let text = format!("the message at offset {offset} is damaged, and was left out");
                step.losses.push((1, Error::new(ErrorKind::Corrupt, text)));
                offset + 1
            }
            None => next.min(offsets.end),
        };
        Ok(())
    }
}
