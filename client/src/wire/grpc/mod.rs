//! The gRPC protocol of a 5.x proxy, as operations.

mod channel;
mod convert;
mod proxies;
mod receive;
mod route;
mod send;
mod status;
mod telemetry;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use channel::{Failure, Stream};
use http::{HeaderMap, HeaderName, HeaderValue};
use liftmq_remoting::grpc::{self, Call, MessageType, Resource, header};
use liftmq_remoting::protocol::command::{self, Command};
use liftmq_remoting::protocol::{Fields, MAX_FRAME_SIZE};
use liftmq_remoting::simulation;
pub(crate) use proxies::{Proxies, Proxy, Standing};
pub(super) use receive::ReceiptHandle;
pub(super) use send::Submitted;
use smol_str::SmolStr;
pub(crate) use telemetry::{Announcement, Notice, Telemetry};
use tokio::time::Instant;

use super::Dialler;
use crate::model::{Error, ErrorKind, Result};
use crate::observe::CallWatch;
use crate::settings::Settings;
use crate::support::{Mutex, Tasks, clock};

/// The most that is read in reply to one call. A proxy gets no more than one frame from a broker.
const MAX_REPLY_SIZE: usize = 2 * MAX_FRAME_SIZE;
/// The most messages in one reply's stream.
const MAX_REPLY_PARTS: usize = 256;
/// `grpc-timeout` has eight digits.
const LONGEST_TIMEOUT_MILLIS: i64 = 99_999_999;

/// A call, with the code of the remoting request that does the same, by which hooks know it.
trait Operation: Call {
    const CODE: i32;
}

macro_rules! operations {
    ($($call:ident as $command:ident,)*) => {$(
        impl Operation for grpc::$call {
            const CODE: i32 = command::$command::CODE;
        }
    )*};
}

operations! {
    QueryRoute as GetRoute,
    Heartbeat as Heartbeat,
    TelemetryCommand as Heartbeat,
    Terminate as Unregister,
    SendMessage as SendMessage,
    EndTransaction as EndTransaction,
    Recall as RecallMessage,
    Receive as Pop,
    Ack as Ack,
    ChangeInvisible as ChangeInvisibleTime,
    DeadLetter as SendBack,
    SyncLite as SyncLiteTopics,
}

/// One producer's or consumer's proxies, and what every call to them gets: its metadata, the hooks and a
/// signature. A proxy keeps one set of settings for each client id, so services do not share this.
pub(crate) struct Grpc {
    pub proxies: Proxies,
    settings: Settings,
    client_id: String,
    tasks: Tasks,
    /// The topics whose routes have the type `Priority` or `Lite`, by wire name.
    topic_types: Mutex<BTreeMap<String, MessageType>>,
    /// By wire topic and broker index: the id of an ordered receive that has had no answer.
    attempts: Mutex<BTreeMap<(SmolStr, usize), String>>,
}

impl Grpc {
    pub fn new(settings: &Settings, client_id: &str, dial: Arc<Dialler>, tasks: &Tasks) -> Self {
        Self {
            proxies: Proxies::new(settings, dial, tasks),
            settings: settings.clone(),
            client_id: client_id.to_owned(),
            tasks: tasks.clone(),
            topic_types: Mutex::default(),
            attempts: Mutex::default(),
        }
    }

    fn request_deadline(&self) -> Instant {
        clock::deadline(self.settings.request_timeout)
    }

    fn resource(&self, name: &str) -> Option<Resource> {
        Some(Resource { namespace: self.settings.namespace_v2.clone(), name: name.to_owned() })
    }

    /// `deadline` is absent from a stream that stays open.
    fn metadata<C: Operation>(
        &self,
        proxy: &Proxy,
        deadline: Option<Instant>,
    ) -> Result<(HeaderMap, Option<Box<CallWatch>>)> {
        let (mut metadata, mut fields) = (HeaderMap::with_capacity(16), Fields::default());
        let watch = self.settings.observation.hooks.before_call(&proxy.address, C::CODE, &mut fields)?;
        // The value is not quoted, as it may be a secret.
        let mut set = |name: &str, value: &str| {
            let (Ok(key), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
                return Err(Error::invalid(format!(
                    "the name or the value of {name:?} cannot be gRPC metadata"
                )));
            };
            value.set_sensitive([header::AUTHORIZATION, header::SESSION_TOKEN].contains(&name));
            metadata.insert(key, value);
            Ok(())
        };
        fields.iter().try_for_each(|(name, value)| set(name, value))?;
        let now = humantime_serde::re::humantime::format_rfc3339_seconds(simulation::time_of_day());
        let date_time = now.to_string().replace(['-', ':'], "");
        set("content-type", "application/grpc")?;
        set("te", "trailers")?;
        set(header::CLIENT_ID, &self.client_id)?;
        set(header::LANGUAGE, "RUST")?;
        set(header::PROTOCOL, "v2")?;
        set(header::CLIENT_VERSION, env!("CARGO_PKG_VERSION"))?;
        set(header::NAMESPACE, &self.settings.namespace_v2)?;
        set(header::REQUEST_ID, &random_id())?;
        set(header::DATE_TIME, &date_time)?;
        if let Some(deadline) = deadline {
            let left = clock::millis(deadline.saturating_duration_since(Instant::now()));
            set("grpc-timeout", &format!("{}m", left.min(LONGEST_TIMEOUT_MILLIS)))?;
        }
        if let Some(identity) = &self.settings.identity {
            let (authorization, token) = identity.authorize(&date_time)?;
            set(header::AUTHORIZATION, &authorization)?;
            token.map_or(Ok(()), |token| set(header::SESSION_TOKEN, &token))?;
        }
        Ok((metadata, watch))
    }

    /// Makes a call whose request is already framed, and returns all that it is answered with. It leaves by
    /// `leave_by` or not at all, and `leaving` is called as it does.
    async fn exchange<C: Operation>(
        &self,
        proxy: &Proxy,
        request: Bytes,
        (leave_by, deadline): (Instant, Instant),
        leaving: impl FnOnce(),
    ) -> Result<Vec<C::Reply>, Failure> {
        let (metadata, watch) = self.metadata::<C>(proxy, Some(deadline)).map_err(Failure::unsent)?;
        let late = |text| Error::new(ErrorKind::Timeout, text);
        let replies = async {
            let opening =
                tokio::time::timeout_at(leave_by.min(deadline), proxy.channel.open(C::PATH, metadata));
            let mut stream = opening.await.map_err(|_| Failure::unsent(late("no connection in time")))??;
            stream.send(request, true);
            leaving();
            let reading = tokio::time::timeout_at(deadline, read_all::<C>(&mut stream));
            reading.await.map_err(|_| Failure::unanswered(late("no reply in time")))?
        };
        let replies = replies.await.map_err(|failure| failure.at(proxy));
        if let Err(Failure { error, .. }) = &replies
            && error.refusal().is_none()
        {
            proxy.suspect();
        }
        let response = match &replies {
            Ok(replies) => Ok(status::response_code(replies.iter().find_map(C::status))),
            Err(failure) => Err(failure.error.clone()),
        };
        tracing::trace!(target: "liftmq", address = &*proxy.address, code = C::CODE, ?response, "call");
        if let Some(watch) = watch {
            self.settings.observation.hooks.after_call(&watch, response);
        }
        replies
    }

    /// The reply to a call that has only one, whatever its status.
    async fn ask<C: Operation>(&self, proxy: &Proxy, request: &C, deadline: Instant) -> Result<C::Reply> {
        let replies = self.exchange::<C>(proxy, grpc::frame(request), (deadline, deadline), || ()).await;
        Ok(replies.map_err(|failure| failure.error)?.pop().unwrap_or_default())
    }

    async fn call_by<C: Operation>(&self, proxy: &Proxy, request: &C, deadline: Instant) -> Result<C::Reply> {
        let reply = self.ask(proxy, request, deadline).await?;
        status::check(proxy, C::status(&reply)).map(|()| reply)
    }

    /// Calls the best of the proxies that serve `broker`.
    async fn call<C: Operation>(&self, broker: &str, request: &C) -> Result<C::Reply> {
        let deadline = self.request_deadline();
        self.call_by(&*self.proxies.pick(Some(broker), deadline).await?, request, deadline).await
    }
}

async fn read_all<C: Call>(stream: &mut Stream) -> Result<Vec<C::Reply>, Failure> {
    let mut replies = Vec::new();
    while let Some(reply) = stream.next().await? {
        replies.push(reply);
        if replies.len() > MAX_REPLY_PARTS || stream.received > MAX_REPLY_SIZE {
            let text = format!("the reply has more than {MAX_REPLY_PARTS} parts or {MAX_REPLY_SIZE} bytes");
            return Err(Failure::unanswered(Error::new(ErrorKind::Corrupt, text)));
        }
    }
    Ok(replies)
}

fn random_id() -> String {
    format!("{:032x}", simulation::random::<u128>())
}

fn time(duration: Duration) -> Option<grpc::Time> {
    Some(grpc::Time::from_millis(clock::millis(duration)))
}
