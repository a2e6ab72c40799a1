//! Received messages: acknowledging, extending and dead-lettering them, and renewing them for a client.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{self as remoting, ChangeInvisibleTime, SendBack};
use liftmq_remoting::protocol::pop::Checkpoint;
use liftmq_remoting::transport::CallError;
use tokio::sync::Mutex;

use super::backend::failure;
use super::call::Context;
use super::check::{self, require};
use super::{Answer, Process, internal, ok, refusal};

/// The invisible time of a message that the proxy renews.
pub(super) const RENEWED_MILLIS: i64 = 60_000;
const RENEW_AHEAD_MILLIS: i64 = 10_000;
const RENEW_EVERY: Duration = Duration::from_secs(5);
const MAX_RENEWED_MILLIS: i64 = 3 * 3_600_000;
const GIVEN_BACK_MILLIS: i64 = 1000;

#[derive(Clone)]
pub(super) struct Lease {
    pub group: String,
    pub topic: String,
    pub lite_topic: String,
    pub checkpoint: Checkpoint,
    pub commit_log_offset: i64,
}

impl Lease {
    /// A receipt handle is the broker's checkpoint, and the offset that dead-lettering needs.
    pub fn handle(&self) -> String {
        format!("{} {}", self.checkpoint, self.commit_log_offset)
    }

    fn end(&self) -> i64 {
        self.checkpoint.pop_time.saturating_add(self.checkpoint.invisible_time)
    }

    fn real_topic(&self) -> String {
        self.checkpoint.source.topic(&self.group, &self.topic)
    }
}

/// The leases that the proxy renews for one client. The lock is held through a renewal, so that an
/// acknowledgement never uses a checkpoint that is being replaced.
#[derive(Default)]
pub(super) struct Renewals(Mutex<Renewed>);

#[derive(Default)]
struct Renewed {
    /// By the handle that the client has: the time of the pop, and the present lease.
    leases: BTreeMap<String, (i64, Lease)>,
    has_task: bool,
}

impl Renewals {
    pub async fn count(&self) -> usize {
        self.0.lock().await.leases.len()
    }

    pub async fn take_all(&self) -> Vec<Lease> {
        std::mem::take(&mut self.0.lock().await.leases).into_values().map(|(_, lease)| lease).collect()
    }
}

/// Whatever a broker's reason for refusing, the client learns only this.
fn abnormal(what: &str) -> impl Fn(CallError) -> Status {
    move |error| match error {
        CallError::Refused { .. } => internal(format!("{what} failed: status is abnormal")),
        other => failure(other),
    }
}

impl Process {
    async fn broker_of(self: &Arc<Self>, lease: &Lease) -> Answer<String> {
        let broker = &lease.checkpoint.broker_name;
        let missing = || refusal(status::INVALID_RECEIPT_HANDLE, format!("cannot find broker {broker}"));
        self.broker_address(broker).await.ok_or_else(missing)
    }

    /// Unlike a broker, a proxy refuses a lease that has run out.
    async fn broker_of_live(self: &Arc<Self>, lease: &Lease) -> Answer<String> {
        require(
            lease.end() > self.shared.clock.now(),
            status::INVALID_RECEIPT_HANDLE,
            "receipt handle is expired",
        )?;
        self.broker_of(lease).await
    }

    /// Queues the request, and returns a future of its result.
    async fn start_acknowledging(
        self: &Arc<Self>,
        lease: &Lease,
    ) -> Answer<impl Future<Output = Answer> + use<>> {
        let request = remoting::Ack {
            group: lease.group.clone(),
            topic: lease.real_topic(),
            queue_id: lease.checkpoint.queue_id,
            offset: lease.checkpoint.offset,
            checkpoint: lease.handle(),
            lite_topic: lease.lite_topic.clone(),
            ..Default::default()
        };
        let result = self.call(&self.broker_of_live(lease).await?, &request);
        Ok(async { result.await.map_err(abnormal("ack")) })
    }

    pub async fn acknowledge(self: &Arc<Self>, lease: &Lease) -> Answer {
        self.start_acknowledging(lease).await?.await
    }

    async fn hide(self: &Arc<Self>, lease: &mut Lease, invisible_time: i64, suspend: bool) -> Answer {
        let request = ChangeInvisibleTime {
            group: lease.group.clone(),
            topic: lease.real_topic(),
            queue_id: lease.checkpoint.queue_id,
            offset: lease.checkpoint.offset,
            checkpoint: lease.handle(),
            invisible_time,
            lite_topic: lease.lite_topic.clone(),
            suspend: Some(suspend),
            ..Default::default()
        };
        let reply = self.call(&self.broker_of_live(lease).await?, &request).await;
        let reply = reply.map_err(abnormal("changeInvisibleDuration"))?;
        let checkpoint = &mut lease.checkpoint;
        (checkpoint.start, checkpoint.revive_queue) = (checkpoint.offset, reply.revive_queue);
        (checkpoint.pop_time, checkpoint.invisible_time) = (reply.pop_time, reply.invisible_time);
        Ok(())
    }

    /// Has the messages come again soon, without counting that as a retry.
    pub async fn give_back(self: &Arc<Self>, leases: Vec<Lease>) {
        for mut lease in leases {
            let _it_runs_out_anyway = self.hide(&mut lease, GIVEN_BACK_MILLIS, true).await;
        }
    }

    /// Succeeds once the dead letter is stored, even if the acknowledgement then fails.
    pub async fn dead_letter(self: &Arc<Self>, lease: &Lease, message_id: String) -> Answer {
        require(lease.commit_log_offset >= 0, status::INVALID_RECEIPT_HANDLE, "commit log offset is empty")?;
        let request = SendBack {
            group: lease.group.clone(),
            commit_log_offset: lease.commit_log_offset,
            delay_level: -1,
            origin_message_id: message_id,
            origin_topic: lease.real_topic(),
            max_reconsume_times: Some(0),
            ..SendBack::default()
        };
        self.call(&self.broker_of(lease).await?, &request).await.map_err(failure)?;
        drop(self.acknowledge(lease).await);
        Ok(())
    }

    pub async fn keep_renewing(
        self: &Arc<Self>,
        client_id: &str,
        renewals: &Arc<Renewals>,
        leases: Vec<Lease>,
    ) {
        let mut renewed = renewals.0.lock().await;
        renewed
            .leases
            .extend(leases.into_iter().map(|lease| (lease.handle(), (lease.checkpoint.pop_time, lease))));
        if !std::mem::replace(&mut renewed.has_task, true) {
            self.spawn(self.clone().renew(client_id.to_owned(), renewals.clone()));
        }
    }

    /// Ends when nothing is left to renew.
    async fn renew(self: Arc<Self>, client_id: String, renewals: Arc<Renewals>) {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            if self.client(&client_id).is_none() {
                self.give_back(renewals.take_all().await).await;
            }
            let (mut renewed, now) = (renewals.0.lock().await, self.shared.clock.now());
            renewed
                .leases
                .retain(|_, (popped, lease)| lease.end() > now && now - *popped < MAX_RENEWED_MILLIS);
            for (_, lease) in
                renewed.leases.values_mut().filter(|(_, lease)| lease.end() - now <= RENEW_AHEAD_MILLIS)
            {
                let _tried_again_next_time = self.hide(lease, RENEWED_MILLIS, false).await;
            }
            renewed.has_task = !renewed.leases.is_empty();
            if !renewed.has_task {
                return;
            }
        }
    }
}

impl Context {
    /// The lease behind a handle. Whatever the client does with it ends the proxy's renewals.
    async fn lease(&self, topic: &str, group: &str, handle: &str, lite_topic: &str) -> Answer<Lease> {
        let mut handle = handle.to_owned();
        if let Some(client) = self.process.client(self.client_id())
            && let Some((_, renewed)) = client.renewals.0.lock().await.leases.remove(&handle)
        {
            handle = renewed.handle();
        }
        Ok(Lease {
            group: group.into(),
            topic: topic.into(),
            lite_topic: lite_topic.into(),
            checkpoint: handle.parse::<Checkpoint>().map_err(|error| internal(error.to_string()))?,
            commit_log_offset: handle.split(' ').nth(8).and_then(|offset| offset.parse().ok()).unwrap_or(-1),
        })
    }

    /// Each entry is a request of its own to a broker.
    pub async fn ack(&self, ack: Ack) -> Answer<AckReply> {
        let (topic, group) = (check::topic(&ack.topic)?, check::group(&ack.group)?);
        let mut started = Vec::new();
        for entry in &ack.entries {
            started.push(match self.lease(topic, group, &entry.receipt_handle, entry.lite_topic()).await {
                Ok(lease) => self.process.start_acknowledging(&lease).await,
                Err(status) => Err(status),
            });
        }
        let mut entries = Vec::new();
        for (AckEntry { message_id, receipt_handle, .. }, started) in ack.entries.into_iter().zip(started) {
            let status = async { started?.await }.await.err().or_else(ok);
            entries.push(AckResult { message_id, receipt_handle, status });
        }
        let mut codes = entries.iter().flat_map(|entry| &entry.status).map(|status| status.code);
        let first = codes.next().ok_or_else(|| internal("ack message result is empty"))?;
        let code = if codes.all(|code| code == first) { first } else { status::MULTIPLE_RESULTS };
        Ok(AckReply { status: Some(Status::new(code, "see the entries")), entries })
    }

    pub async fn change_invisible(&self, change: ChangeInvisible) -> Answer<ChangeInvisibleReply> {
        let (topic, group) = (check::topic(&change.topic)?, check::group(&change.group)?);
        let invisible_time =
            check::invisible_time(change.invisible_time.as_ref().map_or(0, Time::millis), 0)?;
        let mut lease = self.lease(topic, group, &change.receipt_handle, change.lite_topic()).await?;
        self.process.hide(&mut lease, invisible_time, change.suspend()).await?;
        Ok(ChangeInvisibleReply { status: ok(), receipt_handle: lease.handle() })
    }

    pub async fn dead_letter(&self, letter: DeadLetter) -> Answer<StatusReply> {
        let (topic, group) = (check::topic(&letter.topic)?, check::group(&letter.group)?);
        let lease = self.lease(topic, group, &letter.receipt_handle, letter.lite_topic()).await?;
        self.process.dead_letter(&lease, letter.message_id).await?;
        Ok(StatusReply { status: ok() })
    }
}
