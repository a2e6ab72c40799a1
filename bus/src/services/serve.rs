//! The serving side: from a request's arrival to its reply or its forward.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use liftmq::{Delivery, Received};
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::call::SEND_WATCH;
use super::registry::{Admission, Outcome, Registered};
use super::{Address, BUSY_WHEN_STORED, Services, addressed};
use crate::model::{Envelope, Error, ErrorKind, NodeEvent, Origin, Result, clock, record, run_handler};
use crate::transport::{Stage, delay};

const MAX_HOPS: u8 = 8;
/// The longest that a send to a busy service waits on the broker before its next try.
const LONGEST_PUT_OFF: Duration = Duration::from_secs(30);

impl Services {
    pub(super) fn take_request(self: &Arc<Self>, message: &Received) {
        let can_push = message.expects_reply() && self.transport.can_push_replies();
        match Envelope::parse(message.body()) {
            Ok(request) => self.accept(request, can_push.then(|| liftmq::Message::reply_to(message, ""))),
            Err(error) => self.transport.reporter.error(error.context("dropped a request")),
        }
    }

    /// Gets a request to a node, without the broker's way back for the reply.
    pub(super) async fn pass_to(self: &Arc<Self>, holder: &Origin, request: &Envelope) -> Result<()> {
        if holder.run == self.transport.me.run {
            self.accept(request.clone(), None);
            return Ok(());
        }
        let message = addressed(&self.requests, holder, request);
        self.transport.urgent.send(message).await.map(drop).map_err(Error::client)
    }

    fn accept(self: &Arc<Self>, mut request: Envelope, push: Option<liftmq::Message>) {
        let admission = match self.registry.get(request.target()).map(|it| it.admit(&request).ok_or(it)) {
            Some(Err(busy)) => return self.turn_away(&busy, request, push),
            admitted => admitted.and_then(Result::ok),
        };
        let services = self.clone();
        self.transport.tasks.spawn_handler(async move {
            let passed = services.transport.admit(&mut request);
            let mut call = Call { services, request: Arc::new(request), push };
            let handled = match passed {
                Ok(()) => call.handle(admission).await,
                stopped => stopped,
            };
            if let Err(error) = handled {
                Arc::make_mut(&mut call.request).body = RawValue::NULL.to_owned();
                Box::pin(call.answer(Err(error))).await;
            }
        });
    }

    fn turn_away(
        self: &Arc<Self>,
        service: &Registered,
        mut request: Envelope,
        push: Option<liftmq::Message>,
    ) {
        let (transport, name) = (&self.transport, request.target());
        if service.is_due_for_report() {
            transport.reporter.report(NodeEvent::ServiceBusy { service: name.to_owned() });
        }
        let text = format!(
            "service {name} on node {} is busy: its {} handlers are running, and its backlog of {} bytes is full",
            transport.me.node, service.limits.concurrency, service.limits.max_backlog_bytes
        );
        let put_off = self.put_off(&request);
        // The refusal may have to wait for a broker, and must not keep the body meanwhile.
        request.body = RawValue::NULL.to_owned();
        let mut call = Call { services: self.clone(), request: Arc::new(request), push };
        transport.tasks.spawn_handler(async move {
            if let Some(stored) = put_off
                && stored.await.is_ok()
            {
                return;
            }
            let (refusal, Call { services, request, .. }) = (Error::new(ErrorKind::Busy, text), &call);
            // A sender that is still there repeats its send, or reports it.
            if request.one_way && services.presence.view().is_gone(request.origin()) {
                let dropped = refusal.clone().context(format_args!("dropped send {}", request.id()));
                services.transport.reporter.error(dropped);
            }
            call.answer(Err(refusal)).await;
        });
    }

    /// Has a send come again after a while. Its sender has been told that it is stored, and may be gone.
    fn put_off(&self, request: &Envelope) -> Option<Delivery> {
        let (transport, now) = (&self.transport, clock::now());
        let expires_at =
            request.expires_at.unwrap_or(request.sent_at.saturating_add(clock::millis(SEND_WATCH)));
        if !request.one_way || request.origin().run == transport.me.run || now >= expires_at {
            return None;
        }
        let wait = (Duration::from_millis(now.saturating_sub(request.sent_at)) / 10).min(LONGEST_PUT_OFF);
        let again = addressed(&self.requests, &transport.me, request).delay_level(delay::level_for(wait));
        transport.bulk.try_send(again).ok()
    }
}

struct Call {
    services: Arc<Services>,
    request: Arc<Envelope>,
    /// The broker's way back to the caller, which can be used once.
    push: Option<liftmq::Message>,
}

impl Call {
    /// An error means that the handler was not run, and that the caller has yet to be told.
    async fn handle(&mut self, admission: Option<Admission>) -> Result<()> {
        let (transport, request) = (self.services.transport.clone(), self.request.clone());
        let (me, name) = (&transport.me.node, request.target());
        let admission = admission.ok_or_else(|| {
            Error::new(ErrorKind::NoSuchService, format!("node {me} does not offer service {name}"))
        })?;
        let service = admission.service.clone();
        let (message_type, handler) =
            service.handlers.get_key_value(request.message_type()).ok_or_else(|| {
                let text =
                    format!("service {name} on node {me} has no handler for {}", request.message_type());
                Error::new(ErrorKind::UnknownType, text)
            })?;
        let slot = tokio::select! {
            biased;
            slot = admission.slot() => Some(slot),
            () = expiry(&request) => None,
        };
        if slot.is_none() || request.expires_at.is_some_and(|at| at <= clock::now()) {
            transport.stats.count(message_type, |stats| stats.expired += 1);
            // A caller that is still there to read this has a clock behind ours.
            return Err(Error::new(
                ErrorKind::Timeout,
                format!("the request had expired by node {me}'s clock"),
            ));
        }

        let (decide, decided) = oneshot::channel();
        let run = run_handler(&request, || handler(request.clone(), decide));
        let mut run = pin!(run.inspect(|_| drop(slot)).fuse());
        let outcome = outcome(run.as_mut(), decided, &request).await;
        transport.stats.handled(message_type, !matches!(outcome, Outcome::Answer(Err(_))));
        let concluded = async {
            let answer = match outcome {
                Outcome::Answer(answer) => answer,
                Outcome::Forward(to) => match Box::pin(self.forward(to)).await {
                    Ok(()) => return,
                    Err(error) => Err(error.context(format_args!("node {me} cannot forward the request"))),
                },
            };
            self.answer(answer).await;
        };
        let rest = async {
            if !run.is_terminated()
                && let Err(error) = run.await
            {
                transport.reporter.error(error.context("after its reply"));
            }
        };
        tokio::join!(concluded, rest);
        Ok(())
    }

    async fn forward(&mut self, to: Address) -> Result<()> {
        to.check()?;
        if self.request.hops >= MAX_HOPS {
            return Err(Error::invalid(format!(
                "it has been forwarded {MAX_HOPS} times, which is the limit"
            )));
        }
        let mut request = Envelope::clone(&self.request);
        (request.to, request.hops) = (Some(to.service.clone()), request.hops + 1);
        self.request = Arc::new(request.clone());
        self.services.transport.clear(Stage::Send, &mut request)?;
        let holder = self.services.resolve(&to).await?;
        self.services.pass_to(&holder, &request).await?;
        let mut notice = request.reply(&self.services.transport.me, Ok(RawValue::NULL.to_owned()));
        notice.forwarded_to = Some(Box::new(holder));
        self.send_back(notice).await;
        Ok(())
    }

    fn answer(&mut self, answer: Result<Box<RawValue>>) -> impl Future<Output = ()> {
        let (transport, request) = (&self.services.transport, &self.request);
        // A sender is told only that its message was handled.
        let answer = answer.map(|body| if request.one_way { RawValue::NULL.to_owned() } else { body });
        let mut reply = request.reply(&transport.me, answer);
        if !request.one_way
            && let Err(error) = transport.clear(Stage::Reply, &mut reply)
        {
            reply = request.reply(&transport.me, Err(error));
        }
        self.send_back(reply)
    }

    fn send_back(&mut self, mut reply: Envelope) -> impl Future<Output = ()> {
        let (services, caller) = (&*self.services, self.request.origin());
        let stored = if caller.run == services.transport.me.run {
            services.waiting.settle(reply);
            None
        } else {
            reply.error.iter_mut().for_each(|error| error.recast(ErrorKind::Busy, BUSY_WHEN_STORED));
            Some(record::encode(&reply))
        };
        let push = &mut self.push;
        async move {
            let (Some(stored), urgent) = (stored, &services.transport.urgent) else { return };
            if let Some(mut push) = push.take().filter(|_| !services.presence.view().is_gone(caller)) {
                push.set_body(stored.clone());
                if urgent.send(push).await.is_ok() {
                    return;
                }
            }
            if let Err(error) =
                urgent.send(liftmq::Message::new(&services.replies, stored).tag(&caller.run)).await
            {
                let error =
                    Error::client(error).context(format_args!("cannot reply to node {}", caller.node));
                services.transport.reporter.error(error);
            }
        }
    }
}

/// The handler's decision, which may come before or after it returns.
async fn outcome(
    run: impl Future<Output = Result<()>> + Unpin,
    mut decided: oneshot::Receiver<Outcome>,
    request: &Envelope,
) -> Outcome {
    let failed =
        |kind, what| Outcome::Answer(Err(Error::new(kind, format!("service {} {what}", request.target()))));
    // A panic also drops the responder, and is the better explanation.
    let decision = tokio::select! {
        biased;
        ran = run => match ran {
            Err(panic) => return decided.try_recv().unwrap_or(Outcome::Answer(Err(panic))),
            Ok(()) => tokio::select! {
                biased;
                decision = decided => decision,
                () = expiry(request) => return failed(ErrorKind::Timeout, "did not reply in time"),
            },
        },
        decision = &mut decided => decision,
    };
    decision.unwrap_or_else(|_| failed(ErrorKind::NoReply, "dropped the request without a reply"))
}

async fn expiry(request: &Envelope) {
    match request.expires_at {
        Some(at) => tokio::time::sleep(clock::until(at)).await,
        None => std::future::pending().await,
    }
}
