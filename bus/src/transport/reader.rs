//! Reads a whole topic for one node.
//!
//! A reader joins no group and commits nothing, so it leaves nothing on the brokers, and its filter is
//! its own: members of a broadcasting group would overwrite each other's.
//!
//! The client fixes a start position on all of a topic's brokers or on none. So a reader starts at the
//! first message, which needs no broker, and then moves each queue to its place as its broker answers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use liftmq::{PullConsumer, Queue, Received, SeekTo, StartFrom};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::topics::LOOK_UP_INTERVAL;
use super::{STRAGGLER_WAIT, Transport, Watched};
use crate::model::{Error, ErrorKind, Result, clock};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

struct Reader {
    transport: Arc<Transport>,
    consumer: PullConsumer,
    topic: String,
    tag: String,
    from: StartFrom,
    began: SystemTime,
    placing: Watched<Placing>,
    /// The end of a queue is no longer the place to start, as messages for this node may be before it.
    has_started: CancellationToken,
}

#[derive(Default)]
struct Placing {
    /// What these give is from before their start position.
    unplaced: Vec<Queue>,
    failure: Option<liftmq::Error>,
}

/// Hands each message with `tag` to `take`, until the node halts. Returns once one broker is being read.
pub(crate) async fn start(
    transport: &Arc<Transport>,
    topic: &str,
    tag: &str,
    from: StartFrom,
    mut take: impl FnMut(&Received) + Send + 'static,
) -> Result<PullConsumer> {
    let settings = &transport.settings;
    let mut consumer = PullConsumer::builder(topic)
        .client(&transport.client)
        .on_event(transport.reporter.of_group(topic))
        .local_offsets()
        .start_from(StartFrom::First)
        .grace(Duration::ZERO)
        .shutdown_timeout(settings.client_shutdown_timeout(settings.time_to_leave()))
        .build()
        .map_err(Error::client)?;
    transport.start_in_group(topic, || consumer.start()).await?;
    let reader = Arc::new(Reader {
        transport: transport.clone(),
        consumer: consumer.clone(),
        topic: topic.to_owned(),
        tag: tag.to_owned(),
        from,
        began: clock::time(clock::now()),
        placing: Watched::default(),
        has_started: CancellationToken::new(),
    });
    let hints = *transport.topics.hints.read();
    let queues = transport.route(topic, 1).await?.readable;
    if queues.is_empty() {
        return Err(Error::new(ErrorKind::Transport, format!("topic {topic} has no queue that may be read")));
    }
    reader.assign(&queues, &queues).await?;

    let (reading, first) = (reader.clone(), queues.clone());
    transport.tasks.spawn_to_end(async move {
        let (transport, probed) = (&reading.transport, consumer.clone());
        let _probed = transport.probes.add(&reading.topic, move || probed.health());
        let read = async {
            while let Some(message) = consumer.receive().await {
                if !reading.placing.read().unplaced.contains(message.queue()) {
                    take(&message);
                }
                message.ack();
            }
        };
        // On one task, so that no message is read between a queue's move and its leaving `unplaced`.
        tokio::select! {
            biased;
            () = transport.tasks.halted.cancelled() => {}
            () = reading.follow(first, hints) => {}
            () = read => {}
        }
        consumer.shutdown().await
    });
    reader.await_places(queues.len()).await.map(|()| reader.consumer.clone())
}

impl Reader {
    async fn assign(&self, queues: &[Queue], new: &[Queue]) -> Result<()> {
        if self.from != StartFrom::First {
            self.placing.modify(|Placing { unplaced, .. }| {
                unplaced.retain(|queue| !new.contains(queue));
                unplaced.extend_from_slice(new);
            });
        }
        self.consumer.assign(queues.to_vec(), &self.tag).await.map_err(Error::client)
    }

    async fn await_places(&self, queues: usize) -> Result<()> {
        let (began, limit) = (Instant::now(), self.transport.settings.send_timeout);
        let is_denial = |error: &liftmq::Error| {
            matches!(error.kind(), liftmq::ErrorKind::Authentication | liftmq::ErrorKind::PermissionDenied)
        };
        let has_any = |placing: &Placing| placing.unplaced.len() < queues;
        let is_decided =
            |placing: &Placing| has_any(placing) || placing.failure.as_ref().is_some_and(is_denial);
        let _ = timeout(limit, self.placing.wait_for(is_decided)).await;
        if !has_any(&self.placing.read()) {
            let silence = || Error::new(ErrorKind::Transport, format!("none answered within {limit:?}"));
            let cause = self.placing.read().failure.clone().map_or_else(silence, Error::client);
            return Err(cause.context(format_args!("cannot read topic {} on any broker", self.topic)));
        }
        let all = self.placing.wait_for(|placing| placing.unplaced.is_empty());
        let _ = timeout(STRAGGLER_WAIT.max(2 * began.elapsed()), all).await;
        self.has_started.cancel();
        Ok(())
    }

    /// Places the queues, adds those that the topic gains, and makes the topic again if it is deleted.
    async fn follow(&self, mut assigned: Vec<Queue>, mut hints: u64) {
        let mut placing = FuturesUnordered::from_iter(assigned.iter().map(|queue| self.place(queue.clone())));
        let mut ever_read = BTreeSet::from_iter(assigned.clone());
        loop {
            let keep_placing = async {
                while placing.next().await.is_some() {}
                std::future::pending().await
            };
            let (queues, new) = tokio::select! {
                biased;
                never = keep_placing => never,
                gained = self.gained_queues(&assigned, &ever_read, &mut hints) => gained,
            };
            for queue in new {
                ever_read.insert(queue.clone());
                placing.push(self.place(queue));
            }
            assigned = queues;
        }
    }

    /// Returns the topic's queues once it has assigned some more, and those of them that were never read.
    async fn gained_queues(
        &self,
        assigned: &[Queue],
        ever_read: &BTreeSet<Queue>,
        hints: &mut u64,
    ) -> (Vec<Queue>, Vec<Queue>) {
        let (transport, given) = (&self.transport, &self.transport.topics.hints);
        loop {
            let (interval, seen) = ((transport.settings.lease / 2).min(LOOK_UP_INTERVAL), *hints);
            let _ = timeout(interval, given.wait_for(|given| *given != seen)).await;
            *hints = *given.read();
            let Ok(route) = transport.route(&self.topic, 1).await else { continue };
            let new =
                Vec::from_iter(route.readable.iter().filter(|queue| !ever_read.contains(queue)).cloned());
            if route.readable.iter().any(|queue| !assigned.contains(queue))
                && self.assign(&route.readable, &new).await.is_ok()
            {
                return (route.readable, new);
            }
        }
    }

    async fn place(&self, queue: Queue) {
        let mut failures = 0;
        loop {
            let moved = match self.from {
                StartFrom::Last if self.has_started.is_cancelled() => {
                    self.consumer.seek(&queue, SeekTo::Time(self.began)).await
                }
                StartFrom::Last => tokio::select! {
                    biased;
                    () = self.has_started.cancelled() => continue,
                    moved = self.consumer.seek(&queue, SeekTo::Last) => moved,
                },
                StartFrom::Time(time) => self.consumer.seek(&queue, SeekTo::Time(time)).await,
                _ => return,
            };
            match moved {
                Ok(_) => return self.placing.modify(|placing| placing.unplaced.retain(|it| *it != queue)),
                Err(error) => self.placing.modify(|placing| placing.failure = Some(error)),
            }
            sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
            failures += 1;
        }
    }
}
