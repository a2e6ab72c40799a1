//! Answers brokers' questions about undecided transactions with the application's checker.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::Record;
use liftmq_remoting::protocol::command::{CheckTransaction, EndTransaction};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::transport::{Handler, Responder};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Half;
use super::undecided::Deciding;
use crate::instance::Instance;
use crate::model::{Checker, Error, ErrorKind, Result};
use crate::observe::{Reporter, Subject};
use crate::support::panic;

const CONCURRENT_CHECKS: usize = 8;
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// For checks that are running or waiting. Further ones are dropped, and the broker asks again.
const BACKLOG_BYTES: usize = 32 * 1024 * 1024;
/// What a check takes beside its record.
const CHECK_OVERHEAD: usize = 512;

/// Takes checks from the connections' tasks.
pub(crate) struct Checks {
    queue: mpsc::UnboundedSender<Check>,
    backlog: Arc<Semaphore>,
}

struct Check {
    record: Record,
    half: Half,
    deciding: Deciding,
    _room: OwnedSemaphorePermit,
}

/// The other end of [`Checks`].
pub(crate) struct CheckRunner {
    queue: mpsc::UnboundedReceiver<Check>,
    checker: Checker,
}

impl Checks {
    pub fn open(checker: Checker) -> (Self, CheckRunner) {
        let (sender, queue) = mpsc::unbounded_channel();
        (
            Self { queue: sender, backlog: Arc::new(Semaphore::new(BACKLOG_BYTES)) },
            CheckRunner { queue, checker },
        )
    }

    #[cfg(feature = "grpc")]
    pub fn take_from_proxy(&self, record: Record, proxy: &Arc<str>, transaction_id: String, group: &str) {
        let end = EndTransaction {
            group: group.to_owned(),
            topic: record.topic().to_owned(),
            from_check: true,
            message_id: record.property(key::UNIQUE_ID).unwrap_or_default().to_owned(),
            transaction_id,
            ..EndTransaction::default()
        };
        let subject = Subject::new(record.properties());
        self.take(record, Half { address: proxy.clone(), end, subject, is_behind_proxy: true });
    }

    fn take(&self, record: Record, half: Half) {
        let Some(deciding) = Deciding::for_check(&half) else { return };
        match self.backlog.clone().try_acquire_many_owned((record.size() + CHECK_OVERHEAD) as u32) {
            Ok(room) => drop(self.queue.send(Check { record, half, deciding, _room: room })),
            Err(_) => {
                tracing::warn!(target: "liftmq", "a transaction check was dropped: too many are waiting")
            }
        }
    }
}

impl Handler for Checks {
    fn check_transaction(&self, mut request: CheckTransaction, responder: Responder<CheckTransaction>) {
        // A copy, so that the check keeps no more of the connection's buffer alive than is counted.
        request.record = bytes::Bytes::copy_from_slice(&request.record);
        let Ok(record) = Record::split_from(&mut request.record) else { return };
        let property = |name| record.property(name).map(str::to_owned);
        let end = EndTransaction {
            group: property(key::PRODUCER_GROUP).unwrap_or_default(),
            topic: record.topic().to_owned(),
            queue_offset: request.queue_offset,
            commit_log_offset: request.commit_log_offset,
            decision: 0,
            from_check: true,
            message_id: property(key::UNIQUE_ID).unwrap_or(request.offset_id),
            transaction_id: request.transaction_id,
            broker_name: request.broker_name,
        };
        let subject = Subject::new(record.properties());
        let address = responder.connection().address().clone();
        self.take(record, Half { address, end, subject, is_behind_proxy: false });
    }
}

impl CheckRunner {
    /// Checks that are unanswered at `stop` are dropped, and the broker asks another producer.
    pub async fn run(mut self, instance: Arc<Instance>, reporter: Reporter, stop: CancellationToken) {
        let mut running = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => return running.shutdown().await,
                Some(_) = running.join_next() => {}
                Some(check) = self.queue.recv(), if running.len() < CONCURRENT_CHECKS => {
                    let (instance, reporter, checker) = (instance.clone(), reporter.clone(), self.checker.clone());
                    running.spawn(async move {
                        if let Err(error) = check.answer(&instance, &checker).await {
                            let id = check.half.end.message_id.escape_debug();
                            reporter.error(error.context(format_args!("transaction {id} stays undecided")));
                        }
                    });
                }
            }
        }
    }
}

impl Check {
    async fn answer(&self, instance: &Instance, checker: &Checker) -> Result<()> {
        let Half { address, end, .. } = &self.half;
        let message = instance.pushed_message(self.record.clone(), address, &end.broker_name)?;
        let asking = panic::contain_async(|| checker(message));
        let failure = match tokio::time::timeout(CHECK_TIMEOUT, asking).await {
            Ok(Ok(Ok(verdict))) => {
                return self.half.clone().end(instance, &self.deciding, verdict).await;
            }
            Ok(Ok(Err(error))) => format!("failed: {error}"),
            Ok(Err(panic)) => format!("panicked: {panic}"),
            Err(_) => format!("took more than {CHECK_TIMEOUT:?}"),
        };
        Err(Error::new(ErrorKind::Handler, format!("the checker {failure}")))
    }
}
