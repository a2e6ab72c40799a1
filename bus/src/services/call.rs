//! The caller's side.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Address, Services, addressed};
use crate::model::{
    Envelope, Error, ErrorKind, Model, Origin, Request, Result, TIMEOUTS, Trace, clock, within,
};
use crate::transport::Stage;

/// How often a call goes elsewhere because its node had just withdrawn the service, or is busy.
const MAX_DETOURS: u32 = 3;
/// How long a send without a time-out is watched, to be sent again if its node dies.
pub(super) const SEND_WATCH: Duration = Duration::from_secs(15 * 60);
const FIRST_RESEND: Duration = Duration::from_millis(500);
const LONGEST_RESEND: Duration = Duration::from_secs(4);

/// The sender of a one-way request, until it has been told that the request is on its way.
type Stored = Option<oneshot::Sender<Result<()>>>;

/// A request that the interceptors have passed.
pub(crate) struct Outgoing {
    services: Arc<Services>,
    message_type: &'static str,
    to: Address,
    request: Envelope,
    began: Instant,
    limit: Duration,
}

impl Services {
    pub fn prepare_call<R: Request>(self: &Arc<Self>, to: Address, body: &R) -> Result<Outgoing> {
        Outgoing::new(self, to, body, false)
    }

    /// Returns once the request is stored. A task then sees it through.
    pub async fn send<R: Request>(self: &Arc<Self>, to: Address, body: &R) -> Result<()> {
        let (stored, result) = oneshot::channel();
        self.transport.tasks.spawn(Outgoing::new(self, to, body, true)?.send(stored));
        result.await.unwrap_or_else(|_| Err(Error::shut_down()))
    }
}

impl Outgoing {
    fn new<R: Request>(services: &Arc<Services>, to: Address, body: &R, one_way: bool) -> Result<Self> {
        let transport = &services.transport;
        let limit = to.timeout.unwrap_or(if one_way { SEND_WATCH } else { transport.settings.call_timeout });
        to.check()?;
        within("timeout", limit, TIMEOUTS)?;
        let (began, mut request) =
            (Instant::now(), Envelope::new(Model::Request, R::NAME, &transport.me, body)?);
        (request.to, request.one_way) = (Some(to.service.clone()), one_way);
        request.expires_at =
            (!one_way || to.timeout.is_some()).then(|| request.sent_at + clock::millis(limit));
        transport.clear(Stage::Send, &mut request)?;
        transport.stats.count(R::NAME, |stats| stats.sent += 1);
        Ok(Self { services: services.clone(), message_type: R::NAME, to, request, began, limit })
    }

    pub fn trace(&self) -> &Trace {
        self.request.trace()
    }

    pub async fn call<R: Request>(&self) -> Result<R::Reply> {
        let reply = timeout_at(self.began + self.limit, self.deliver(&mut None)).await;
        let reply = self.in_time(reply.ok()).and_then(|reply| reply.body());
        let error = reply.as_ref().err().map(Error::kind);
        self.services.transport.stats.call_ended(R::NAME, self.began.elapsed(), error);
        reply
    }

    /// Says on `stored` how the first attempt went, and then sees the message through.
    async fn send(self, stored: oneshot::Sender<Result<()>>) {
        use ErrorKind::{Busy, Full, NoSuchNode, NoSuchService, NodeDied, Transport};
        let mut stored = Some(stored);
        let watched = async {
            let mut failures = 0;
            loop {
                match self.deliver(&mut stored).await {
                    Err(error)
                        if stored.is_none()
                            && matches!(
                                error.kind(),
                                NodeDied | NoSuchService | NoSuchNode | Transport | Full | Busy
                            ) => {}
                    result => return result,
                }
                sleep(clock::backoff(FIRST_RESEND, LONGEST_RESEND, failures)).await;
                failures += 1;
            }
        };
        match (self.in_time(timeout_at(self.began + self.limit, watched).await.ok()), stored) {
            (result, Some(stored)) => drop(stored.send(result.map(drop))),
            (Err(error), None) => self
                .services
                .transport
                .reporter
                .error(error.context(format_args!("a sent {} failed", self.message_type))),
            (Ok(_), None) => {}
        }
    }

    /// Takes the result that had come by the deadline, if any.
    fn in_time(&self, result: Option<Result<Envelope>>) -> Result<Envelope> {
        let Self { message_type, to, began, limit, .. } = self;
        match result {
            Some(Err(error)) if error.kind() == ErrorKind::Transport && began.elapsed() >= *limit => {}
            Some(result) => return result,
            None => {}
        }
        let text = format!("service {} did not answer a {message_type} within {limit:?}", to.service);
        Err(Error::new(ErrorKind::Timeout, text))
    }

    async fn deliver(&self, stored: &mut Stored) -> Result<Envelope> {
        let (Self { services, to, request, .. }, mut detours) = (self, 0);
        loop {
            let holder = services.resolve(to).await?;
            let is_remote_call = !request.one_way && holder.run != services.transport.me.run;
            if is_remote_call {
                services.busy.pass(&holder, &to.service).await?;
            }
            let mut reply = self.exchange(&holder, is_remote_call, stored).await?;
            // The handler's word can overtake the broker's.
            confirm(stored);
            let error = reply.error.take().map(|error| *error);
            // What comes after a forward is another service's answer.
            let refusal = error.as_ref().filter(|_| reply.hops == 0);
            services.busy.note(&holder, &to.service, refusal.filter(|error| error.kind() == ErrorKind::Busy));
            match refusal.map(Error::kind).filter(|_| detours < MAX_DETOURS) {
                Some(ErrorKind::NoSuchService) => Box::pin(services.presence.catch_up()).await?,
                Some(ErrorKind::Busy) if services.has_choice_with_room(to) => {}
                _ => return error.map_or(Ok(reply), Err),
            }
            detours += 1;
        }
    }

    async fn exchange(&self, holder: &Origin, is_remote_call: bool, stored: &mut Stored) -> Result<Envelope> {
        let (Self { services, request, .. }, transport) = (self, &self.services.transport);
        let mut place = services.waiting.enter(self.message_type, request, holder)?;
        let post = async {
            if !is_remote_call || !transport.can_push_replies() {
                services.pass_to(holder, request).await?;
                confirm(stored);
                return Ok(());
            }
            let message =
                addressed(&services.requests, holder, request).timeout(transport.settings.send_timeout);
            let left = self.limit.saturating_sub(self.began.elapsed());
            services.take_reply(&transport.urgent.request(message, left).await.map_err(Error::client)?)
        };
        tokio::select! {
            biased;
            Err(error) = post => place.answer_so_far().unwrap_or(Err(error)),
            answer = place.answer() => answer,
        }
    }
}

fn confirm(stored: &mut Stored) {
    if let Some(stored) = stored.take() {
        let _ = stored.send(Ok(()));
    }
}
