//! Sends an instance's trace records, one request at a time and past the producers' budgets.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::command::SendMessage;
use liftmq_remoting::protocol::names;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::simulation;
use tokio::time::Instant;

use super::member::Members;
use super::routes::Routes;
use crate::model::{Error, ErrorKind, Event, MessageId, Namespace, Result};
use crate::observe::{TraceBatch, Tracer};
use crate::support::clock;
use crate::wire::Wire;

const GROUP: &str = "_INNER_TRACE_PRODUCER";
/// How long records gather, so that light traffic does not double its requests.
const GATHERING: Duration = Duration::from_millis(200);
const LONGEST_FLUSH: Duration = Duration::from_secs(1);

pub(super) struct TraceSender {
    pub tracer: Arc<Tracer>,
    pub namespace: Namespace,
    pub wire: Wire,
    pub routes: Arc<Routes>,
    pub members: Arc<Members>,
    /// Held while records are on their way.
    pub turn: tokio::sync::Mutex<()>,
}

impl TraceSender {
    pub async fn run(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            self.tracer.wake.notified().await;
            tokio::time::sleep(GATHERING).await;
            let failure = self.send_backlog().await.err();
            if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                let error = error
                    .context(format_args!("trace records for topic {} were dropped", self.tracer.topic()));
                self.members.report(&Event::BackgroundError { error });
            }
            was_failing = failure.is_some();
        }
    }

    /// Gives what is left a moment to leave, as a service shuts down.
    pub async fn flush(&self, deadline: Instant) {
        let deadline = deadline.min(clock::deadline(LONGEST_FLUSH));
        let _ = tokio::time::timeout_at(deadline, self.send_backlog()).await;
    }

    /// Ends at the first loss, so that it can be reported.
    async fn send_backlog(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        loop {
            let Some(batch) = self.tracer.take_batch() else { return Ok(()) };
            let records = batch.records;
            let sent = self.send(batch).await;
            let overflow = self.tracer.take_overflow();
            if sent.is_err() || overflow > 0 {
                self.tracer.count_dropped(overflow + if sent.is_err() { records } else { 0 });
                self.tracer.wake.notify_one();
                return sent.and(Err(Error::new(ErrorKind::Full, "they come faster than brokers take them")));
            }
        }
    }

    async fn send(&self, batch: TraceBatch) -> Result<()> {
        let topic = self.namespace.topic(self.tracer.topic())?;
        let route = self.routes.get(&topic).await.map_err(|error| match error.kind() {
            ErrorKind::NoRoute => {
                error.context("brokers have the default one only with `traceTopicEnable=true`")
            }
            _ => error,
        })?;
        let mut request = SendMessage {
            group: GROUP.to_owned(),
            topic,
            default_topic: names::AUTO_CREATE_TOPIC.to_owned(),
            default_queue_count: 1,
            sys_flag: Some(0),
            born_timestamp: Some(clock::now_millis()),
            flag: Some(0),
            body: batch.body.into(),
            ..SendMessage::default()
        };
        properties::push(&mut request.properties, key::KEYS, &Vec::from_iter(batch.index).join(" "));
        properties::push(
            &mut request.properties,
            key::UNIQUE_ID,
            MessageId::generate(Instant::now()).as_str(),
        );

        let mut queues = route.writable.clone();
        let first = usize::from(simulation::random::<u16>()) % queues.len().max(1);
        queues.rotate_left(first);
        queues.sort_by_key(|queue| !queue.is_healthy());
        queues.dedup_by_key(|queue| queue.host().index);
        let mut failure = Error::new(ErrorKind::NoRoute, "it has no writable queue");
        for queue in queues.iter().take(2) {
            (request.queue_id, request.broker_name) =
                (Some(queue.id() as i32), queue.host().name.to_string());
            match self.wire.send_alone(queue.host(), &request).await {
                Ok(()) => return Ok(()),
                Err(error) => failure = error,
            }
        }
        self.routes.refresh_soon(&request.topic);
        Err(failure)
    }
}
