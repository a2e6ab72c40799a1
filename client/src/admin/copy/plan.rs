//! Works out what a copy reads and where it goes, and changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq_remoting::protocol::command::{CheckSubscription, QueueData, SubscriptionCheck, perm};
use liftmq_remoting::protocol::names::TOOLS_GROUP;

use super::checkpoint::{Checkpoint, Landmark, Planned, Row, Rows, key};
use super::placement::{Position, place};
use super::{Copier, QueueCopy, TopicCopy};
use crate::admin::offsets::PARALLEL_QUEUES;
use crate::admin::topics::MAX_QUEUES_PER_BROKER;
use crate::admin::{Admin, Session, TopicSettings};
use crate::model::{Broker, Error, ErrorKind, Queue, Result, Route, Subscription, describe_subscription};

/// How far ahead of this clock a start time may be, as it may have been read from another.
const CLOCK_MARGIN: Duration = Duration::from_secs(5);

/// What stays the same while a copy runs.
pub(super) struct Job {
    pub copy: TopicCopy,
    pub source: Admin,
    pub target: Admin,
    /// Has the source topic's name on the wire.
    pub subscription: Subscription,
    /// On the wire.
    pub to: String,
}

/// The brokers of a topic that is to be created, each with its number of queues.
pub(super) struct NewTopic(Vec<(Arc<Broker>, u32)>);

fn stale(flaw: String) -> Error {
    Error::new(
        ErrorKind::WrongState,
        format!("the copy cannot go on from where it was, as {flaw}; restart it"),
    )
}

fn unreadable(topic: &str, queues: &QueueData) -> Option<Error> {
    let readable = if queues.perm & perm::READ == 0 { 0 } else { queues.read_queue_nums };
    let (count, broker) =
        (queues.read_queue_nums.max(queues.write_queue_nums), queues.broker_name.escape_debug());
    (readable < count).then(|| {
        let text =
            format!("only {readable} of topic {topic}'s {count} queues on {broker} can be read and copied");
        Error::new(ErrorKind::NoRoute, text)
    })
}

impl Admin {
    /// Plans a copy from this admin's cluster and namespace to those of `target`, which may be this admin.
    /// It changes nothing yet.
    ///
    /// A copy has its original's id, body, tag, keys, order key, flag and properties, and its time of birth to
    /// within a second. It is not delayed again, nor part of a transaction.
    pub async fn copier(&self, copy: &TopicCopy, target: &Admin) -> Result<Copier> {
        if copy.follows && copy.until.is_some() {
            return Err(Error::invalid("a copy that follows has no end, and so takes no time to end at"));
        }
        if copy.since.zip(copy.until).is_some_and(|(since, until)| since >= until) {
            return Err(Error::invalid("the time to copy from is not before the time to copy until"));
        }
        if copy.follows && copy.since.is_some_and(|since| since > SystemTime::now() + CLOCK_MARGIN) {
            return Err(Error::invalid("a copy that follows cannot start from a time in the future"));
        }
        let job = Job {
            subscription: Subscription::new(&copy.from, &copy.filter, &self.0.settings.namespace)?,
            to: target.0.settings.namespace.topic(&copy.to)?,
            copy: copy.clone(),
            source: self.clone(),
            target: target.clone(),
        };
        let (source, target) = job.sessions()?;
        let route = source.instance.routes.fresh(job.subscription.topic()).await?;
        if route.readable.is_empty() {
            return Err(Error::new(ErrorKind::NoRoute, format!("topic {} has no readable queue", copy.from)));
        }
        job.check_filter(&route).await?;
        let (targets, new_topic) = match target.writable_queues(&job.to).await? {
            Some(queues) => (queues, None),
            None => job.lay_out(&route).await.map(|topic| (topic.queues(&job), Some(topic)))?,
        };
        let masters = BTreeSet::from_iter(route.brokers.iter().filter_map(|broker| broker.master()));
        let is_source = |queue: &Queue| queue.host().master().is_some_and(|master| masters.contains(&master));
        if job.to == job.subscription.topic() && targets.iter().any(is_source) {
            return Err(Error::invalid(format!("topic {} cannot be copied onto itself", copy.from)));
        }

        let name = format!("{} to {}", describe_subscription(&job.subscription.0), job.to);
        let checkpoint = Checkpoint::open(copy.checkpoint.as_deref(), name, copy.restarts)?;
        if new_topic.is_some() && checkpoint.rows.values().any(|row| row.to_end > 0) {
            return Err(stale(format!("topic {} no longer exists", copy.to)));
        }
        let planned = job.queue_copies(&route, &targets, &checkpoint.rows, &BTreeSet::new()).await?;
        let (queues, landmarks) = planned.into_iter().unzip();
        let warnings = route.raw.queue_datas.iter().filter_map(|it| unreadable(&copy.from, it)).collect();
        let keeps_queues = targets.len() == route.readable.len();
        Ok(Copier { job, queues, landmarks, warnings, new_topic, keeps_queues, checkpoint })
    }
}

impl Session {
    /// The record just before `next`, unless it has expired or cannot be read.
    pub(super) async fn landmark_before(&self, queue: &Queue, next: u64) -> Result<Option<Landmark>> {
        let Some(offset) = next.checked_sub(1) else { return Ok(None) };
        let (mut records, _) = self.pull(queue, offset, 1).await?;
        let record = records.pop().filter(|(at, _)| *at == offset).and_then(|(_, record)| record.ok());
        Ok(record.map(|record| Landmark { offset, stored_at: record.store_timestamp() }))
    }

    /// Going on at the same offset of another queue would skip all that it has before that.
    pub(super) async fn require_same_queue(&self, queue: &Queue, known: Option<Landmark>) -> Result<()> {
        let Some(known) = known else { return Ok(()) };
        match self.landmark_before(queue, known.offset + 1).await? {
            Some(found) if found != known => Err(stale(format!(
                "{queue} has another message at offset {}: it was made again, or is on another cluster",
                known.offset
            ))),
            _ => Ok(()),
        }
    }

    /// Sorted, and at least one. Nothing if the topic does not exist.
    pub(super) async fn writable_queues(&self, topic: &str) -> Result<Option<Vec<Queue>>> {
        let mut queues = match self.instance.routes.fresh(topic).await {
            Err(error) if error.kind() == ErrorKind::NoRoute => return Ok(None),
            route => route?.writable.clone(),
        };
        queues.sort();
        let none = || Error::new(ErrorKind::NoRoute, format!("topic {topic} has no writable queue"));
        Some(queues).filter(|queues| !queues.is_empty()).ok_or_else(none).map(Some)
    }
}

impl NewTopic {
    fn queues(&self, job: &Job) -> Vec<Queue> {
        let on = |(broker, count): &(Arc<Broker>, u32)| {
            Vec::from_iter((0..*count).map(|id| Queue::on(broker, &job.copy.to, &job.to, id)))
        };
        self.0.iter().flat_map(on).collect()
    }

    /// It gets the source's message type, if that may be read and its broker has types.
    pub async fn create(&self, job: &Job) -> Result<()> {
        let (_, target) = job.sessions()?;
        let described = job.source.describe_topic(&job.copy.from).await.map(|topics| topics.value);
        let message_type = described.unwrap_or_default().into_iter().find_map(|topic| topic.message_type);
        for (broker, count) in &self.0 {
            let mut settings = TopicSettings::new().queues(*count);
            if target.instance.remoting.is_v5(broker).await? {
                settings.message_type.clone_from(&message_type);
            }
            let created = target.put_topic(&job.to, &settings, vec![broker.clone()]).await;
            created.map_err(|error| error.context(format_args!("cannot create topic {}", job.to)))?;
        }
        Ok(())
    }
}

impl Job {
    pub fn sessions(&self) -> Result<(&Session, &Session)> {
        Ok((
            self.source.0.lifecycle.running("copy a topic")?,
            self.target.0.lifecycle.running("copy a topic")?,
        ))
    }

    /// A pull with a condition that the broker cannot read is given every message.
    async fn check_filter(&self, route: &Route) -> Result<()> {
        let instance = &self.sessions()?.0.instance;
        let check = |broker: Arc<Broker>| async move {
            let (client_id, subscription_data) = (instance.client_id.clone(), self.subscription.0.clone());
            let check = SubscriptionCheck { client_id, group: TOOLS_GROUP.into(), subscription_data };
            instance
                .remoting
                .call_any(&broker, &CheckSubscription { broker_name: broker.name.to_string(), check })
                .await
        };
        let checked =
            try_join_all(route.brokers.iter().filter(|_| self.subscription.is_sql()).cloned().map(check));
        checked.await.map(drop).map_err(|error| error.context("the SQL92 filter was not accepted"))
    }

    /// The source's queues: on the same brokers if the target has those, and otherwise spread over all that
    /// take messages.
    async fn lay_out(&self, source: &Route) -> Result<NewTopic> {
        let (_, target) = self.sessions()?;
        let brokers = target.brokers().await?;
        let are_closed = join_all(brokers.iter().map(|broker| target.is_closed(broker))).await;
        let open =
            brokers.into_iter().zip(are_closed).filter(|(_, is_closed)| !matches!(is_closed, Ok(true)));
        let open = Vec::from_iter(open.map(|(broker, _)| broker).filter(|broker| broker.master().is_some()));
        if open.is_empty() {
            return Err(Error::new(
                ErrorKind::NoRoute,
                format!("no broker is open to take topic {}", self.to),
            ));
        }
        let alike = source.readable.chunk_by(|one, next| one.broker() == next.broker()).map(|queues| {
            Some((open.iter().find(|broker| broker.name == queues[0].broker())?.clone(), queues.len()))
        });
        let layout = alike.collect::<Option<Vec<_>>>().unwrap_or_else(|| {
            let (each, spare) = (source.readable.len() / open.len(), source.readable.len() % open.len());
            let counts = (0..open.len()).map(|index| each + usize::from(index < spare));
            open.iter().cloned().zip(counts).filter(|(_, count)| *count > 0).collect()
        });
        let limited = |(broker, count): (_, usize)| (broker, (count as u32).min(MAX_QUEUES_PER_BROKER));
        Ok(NewTopic(layout.into_iter().map(limited).collect()))
    }

    /// For the source's queues that are not among `known`.
    pub async fn queue_copies(
        &self,
        source: &Route,
        targets: &[Queue],
        saved: &Rows,
        known: &BTreeSet<Queue>,
    ) -> Result<Vec<Planned>> {
        let mut planning = Vec::new();
        for (index, from) in source.readable.iter().enumerate().filter(|(_, from)| !known.contains(*from)) {
            let position = Position { index, count: source.readable.len() };
            planning.push(self.queue_copy(from, position, targets, saved.get(&key(from))));
        }
        stream::iter(planning).buffered(PARALLEL_QUEUES).try_collect().await
    }

    async fn queue_copy(
        &self,
        from: &Queue,
        at: Position,
        targets: &[Queue],
        saved: Option<&Row>,
    ) -> Result<Planned> {
        let (source, target) = self.sessions()?;
        let remote = source.remote(TOOLS_GROUP, from);
        let last = remote.end_offset().await?;
        let end = match self.copy.until {
            Some(time) => remote.offset_at(time).await?.min(last),
            None => last,
        };
        let start = match self.copy.since {
            Some(time) => remote.offset_at(time).await?,
            None => remote.first_offset().await?,
        };
        let Some(row) = saved else {
            let to = place(from, Some(at), targets).clone();
            let copy = QueueCopy { from: from.clone(), to, offsets: start..end.max(start) };
            return Ok((copy, source.landmark_before(from, start).await?));
        };
        if row.next > last {
            return Err(stale(format!("{from} now ends at offset {last}, before {}", row.next)));
        }
        source.require_same_queue(from, row.landmark).await?;
        if start < row.first {
            return Err(stale(format!("it began at offset {} of {from}, and not at {start}", row.first)));
        }
        let to = targets.iter().find(|to| (to.broker(), to.id()) == (&*row.to_broker, row.to_queue));
        let to = to.ok_or_else(|| {
            let (broker, id) = (row.to_broker.escape_debug(), row.to_queue);
            let text =
                format!("the copy of {from} went to {}/{broker}/{id}, which takes no messages now", self.to);
            Error::new(ErrorKind::NoRoute, text)
        })?;
        // A broker counts a message a moment after it has confirmed it, hence the retries.
        let still_has_copies = || async {
            match target.remote(TOOLS_GROUP, to).end_offset().await {
                Ok(end) if end < row.to_end => Err(stale(format!("{to} has lost what was copied to it"))),
                // Sending needs no right to ask this.
                Err(error) if !error.is_denial() => Err(error),
                _ => Ok(()),
            }
        };
        if row.to_end > 0 {
            target.instance.remoting.with_retries(still_has_copies).await?;
        }
        let offsets = row.next..end.max(row.next);
        Ok((QueueCopy { from: from.clone(), to: to.clone(), offsets }, row.landmark))
    }
}
