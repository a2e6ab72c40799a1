//! RocketMQ's remoting protocol, as operations. Each is written once, for consumers and `Admin` alike.

mod bans;
mod lite;
mod pop;
mod queue;
mod records;
mod refusal;
mod send;
mod send_back;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use bans::Bans;
use liftmq_remoting::protocol::command::{Command, GetMaxOffset, MASTER_ID};
use liftmq_remoting::protocol::{Frame, names, version};
use liftmq_remoting::transport::{CallError, Endpoint, Handler, Pool, Request, parse_reply};
pub(crate) use pop::require_pop;
pub(crate) use queue::{OffsetMove, PullOptions, PullPage, RemoteQueue, offset_of};
pub(crate) use records::{Cut, Decoded, Decoder, Split, split_records, unpacked};
#[cfg(feature = "grpc")]
pub(super) use refusal::classify;
pub(crate) use refusal::{call_error, refuse};
pub(crate) use send::{RawReply, Sender, Submitted};
pub(crate) use send_back::{RecordCopy, origin_topic};
use tokio::time::Instant;

use super::Dialler;
use crate::model::{Broker, Error, ErrorKind, Refusal, Result};
use crate::observe::CallWatch;
use crate::settings::Settings;
use crate::support::{Tasks, clock};

/// A connection on which calls keep timing out is replaced after one `request_timeout`, within these
/// bounds. A half-open one never recovers, but replacing a slow one repeats the sends in flight.
const SILENCE_LIMIT: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
const MOST_ATTEMPTS: u32 = 5;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// The connections, and what every request on them gets: its common fields, the hooks and a signature.
pub(crate) struct Remoting {
    pub pool: Pool,
    settings: Settings,
}

impl Remoting {
    /// `incoming` serves brokers' requests. The connections' tasks run on `tasks`.
    pub fn new(settings: &Settings, dial: Arc<Dialler>, incoming: Arc<dyn Handler>, tasks: &Tasks) -> Self {
        let mut endpoint = Endpoint::new(incoming);
        (endpoint.runtime, endpoint.tasks) = (Some(tasks.runtime.clone()), tasks.tracker.clone());
        endpoint.connect_timeout = settings.request_timeout;
        endpoint.silence_limit = settings.request_timeout.clamp(SILENCE_LIMIT.0, SILENCE_LIMIT.1);
        Self { pool: Pool::new(endpoint, dial), settings: settings.clone() }
    }

    pub fn request_deadline(&self) -> Instant {
        clock::deadline(self.settings.request_timeout)
    }

    /// The last step before a request leaves: the signature covers it as it is now. What this
    /// returns goes to [`finished`](Self::finished), with the result.
    fn finish(&self, address: &str, request: &mut Request) -> Result<Option<Box<CallWatch>>> {
        let settings = &self.settings;
        if settings.is_grpc() {
            return Err(Error::needs_remoting(format_args!("request {}", request.header.code)));
        }
        request.header.encoding = settings.encoding;
        if !settings.namespace_v2.is_empty() {
            request.header.fields.push("nsd", "true");
            request.header.fields.push("ns", &settings.namespace_v2);
        }
        let watch = settings.observation.hooks.before_call(
            address,
            request.header.code,
            &mut request.header.fields,
        )?;
        settings.identity.as_ref().map_or(Ok(()), |identity| identity.sign(request))?;
        Ok(watch)
    }

    #[inline]
    fn finished(&self, watch: Option<Box<CallWatch>>, result: &Result<Frame, CallError>) {
        if let Some(watch) = watch {
            let response = result.as_ref().map(|frame| frame.header.code);
            let response = response.map_err(|error| call_error(watch.address(), error));
            self.settings.observation.hooks.after_call(&watch, response);
        }
    }

    pub async fn call<C: Command>(&self, address: &str, command: &C) -> Result<C::Reply> {
        self.call_by(address, command, self.request_deadline()).await
    }

    pub async fn call_master<C: Command>(&self, broker: &Broker, command: &C) -> Result<C::Reply> {
        self.call(&broker.require_master()?, command).await
    }

    /// Ask this before a request that only 5.x has: an early 4.x broker never answers one that it lacks.
    pub async fn is_v5(&self, broker: &Broker) -> Result<bool> {
        if let Some(known) = broker.is_v5() {
            return Ok(known);
        }
        let address = broker.require_master()?;
        let (topic, broker_name) = (names::AUTO_CREATE_TOPIC.into(), broker.name.to_string());
        let connection = self.pool.connection(&address);
        match self.call(&address, &GetMaxOffset { topic, queue_id: 0, broker_name }).await {
            Err(error) if error.code().is_none() => Err(error),
            // Even a refusal carries the version.
            _ => Ok(connection.peer_version().is_none_or(|version| version >= version::V5_0_0)),
        }
    }

    /// Asks the master and, if that gives no answer, each replica in turn. An error is the master's.
    pub async fn call_any<C: Command>(&self, broker: &Broker, command: &C) -> Result<C::Reply> {
        let error = match self.call_master(broker, command).await {
            Err(error) if matches!(error.kind(), ErrorKind::Connection | ErrorKind::Timeout) => error,
            answer => return answer,
        };
        for (_, address) in broker.addresses().into_iter().filter(|(id, _)| *id != MASTER_ID) {
            match self.call(&address, command).await {
                Err(error) if error.refusal().is_none() => {}
                answer => return answer,
            }
        }
        Err(error)
    }

    pub async fn call_by<C: Command>(
        &self,
        address: &str,
        command: &C,
        deadline: Instant,
    ) -> Result<C::Reply> {
        let mut may_resend = true;
        loop {
            let mut request = command.to_request().into();
            let watch = self.finish(address, &mut request)?;
            let connection = self.pool.connection(address);
            let result = connection.exchange(request, deadline).await;
            self.finished(watch, &result);
            let response = result.as_ref().map(|frame| frame.header.code);
            tracing::trace!(target: "liftmq", address, code = C::CODE, ?response, "call");
            match result
                .and_then(|frame| parse_reply::<C>(&frame))
                .map_err(|error| call_error(address, &error))
            {
                // A new connection may reach another server behind the same address.
                Err(error) if error.is(Refusal::GoingAway) && std::mem::take(&mut may_resend) => {
                    connection.retire()
                }
                result => return result,
            }
        }
    }

    /// Repeats a failing `step` a few times, starting no attempt later than one `request_timeout` from now.
    pub async fn with_retries<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> Result<T> {
        let (give_up_at, mut failures) = (self.request_deadline(), 0);
        loop {
            failures += 1;
            match step().await {
                Err(error)
                    if failures < MOST_ATTEMPTS && !error.is_denial() && Instant::now() < give_up_at =>
                {
                    tokio::time::sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
                }
                result => return result,
            }
        }
    }
}
