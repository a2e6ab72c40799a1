//! The serving side: from a request's arrival to its reply or its forward.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use liftmq::Pulled;
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use super::service::Outcome;
use super::{Address, addressed, waiting};
use crate::error::{Error, ErrorKind, Result};
use crate::node::Node;
use crate::{Context, Envelope, Origin, Stage, clock, record};

const MAX_HOPS: u8 = 8;

pub(super) fn take(node: &Arc<Node>, message: Pulled) {
    let push = message.expects_reply().then(|| liftmq::Message::reply_to(&message, ""));
    match Envelope::parse(message.body()) {
        Ok(request) => accept(node, request, push, Some(message)),
        Err(error) => {
            tracing::warn!(target: "liftmq_bus", "dropped a request: {error}");
            message.ack();
        }
    }
}

/// Gets a request to a node, without the broker's way back for the reply.
pub(super) async fn pass_to(node: &Arc<Node>, holder: &Origin, request: &Envelope) -> Result<()> {
    if holder.run == node.me.run {
        accept(node, request.clone(), None, None);
        return Ok(());
    }
    node.urgent.send(addressed(&node.names.requests, holder, request)).await.map(drop).map_err(Error::client)
}

fn accept(node: &Arc<Node>, mut request: Envelope, push: Option<liftmq::Message>, pulled: Option<Pulled>) {
    let (serving, unread) = (node.clone(), Unread(pulled));
    node.spawn_work(async move {
        let passed = serving.settings.interceptors.run(Stage::Delivery, &mut request);
        let mut call = Call { node: serving, request: Arc::new(request), push };
        if let Err(error) = async {
            passed?;
            call.handle(unread).await
        }
        .await
        {
            call.answer(Err(error)).await;
        }
    });
}

/// Counts against the reader's byte budget until it is dropped, which bounds the requests that wait
/// for a handler: the rest stay on the broker.
struct Unread(Option<Pulled>);

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(message) = self.0.take() {
            message.ack();
        }
    }
}

struct Call {
    node: Arc<Node>,
    request: Arc<Envelope>,
    /// The broker's way back to the caller, which can be used once.
    push: Option<liftmq::Message>,
}

impl Call {
    /// An error means that the handler was not run, and that the caller has yet to be told.
    async fn handle(&mut self, unread: Unread) -> Result<()> {
        let (node, request) = (self.node.clone(), self.request.clone());
        let (me, name) = (&node.me.node, request.target());
        let service = node.services.get(name).ok_or_else(|| {
            Error::new(ErrorKind::NoSuchService, format!("node {me} does not offer service {name}"))
        })?;
        let (message_type, handler) =
            service.handlers.get_key_value(request.message_type()).ok_or_else(|| {
                let text =
                    format!("service {name} on node {me} has no handler for {}", request.message_type());
                Error::new(ErrorKind::UnknownType, text)
            })?;
        let slot = tokio::select! {
            biased;
            slot = service.slots.acquire() => slot.ok(),
            () = expiry(&request) => None,
        };
        drop(unread);
        if slot.is_none() || time_left(&request).is_some_and(|left| left.is_zero()) {
            node.stats.count(message_type, |stats| stats.expired += 1);
            // A caller that is still there to read this has a clock behind ours.
            return Err(Error::new(
                ErrorKind::Timeout,
                format!("the request had expired by node {me}'s clock"),
            ));
        }

        let (decide, decided) = oneshot::channel();
        let run = Context::new(&node, request.clone(), 1).run(|context| handler(context, decide));
        let mut run = pin!(run.inspect(|_| drop(slot)).fuse());
        let outcome = outcome(run.as_mut(), decided, &request).await;
        node.stats.handled(message_type, !matches!(outcome, Outcome::Answer(Err(_))));
        let concluded = async {
            match outcome {
                Outcome::Answer(answer) => self.answer(answer).await,
                Outcome::Forward(to) => {
                    if let Err(error) = self.forward(to).await {
                        let error = error.context(format_args!("node {me} cannot forward the request"));
                        self.answer(Err(error)).await;
                    }
                }
            }
        };
        let rest = async {
            if !run.is_terminated()
                && let Err(error) = run.await
            {
                tracing::warn!(target: "liftmq_bus", "after its reply, {error}");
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
        self.node.clear(Stage::Send, &mut request)?;
        let holder = to.resolve(&self.node).await?;
        pass_to(&self.node, &holder, &request).await?;
        let mut notice = request.reply(&self.node.me);
        notice.forwarded_to = Some(holder);
        self.send_back(notice).await;
        Ok(())
    }

    async fn answer(&mut self, answer: Result<Box<RawValue>>) {
        let (node, request) = (&self.node, &self.request);
        let mut reply = request.reply(&node.me);
        match answer {
            // A sender is told only that its message was handled.
            Ok(_) if request.one_way => {}
            Ok(body) => reply.body = body,
            Err(error) => reply.error = Some(error),
        }
        if !request.one_way
            && let Err(error) = node.clear(Stage::Reply, &mut reply)
        {
            reply = request.reply(&node.me);
            reply.error = Some(error);
        }
        self.send_back(reply).await;
    }

    async fn send_back(&mut self, reply: Envelope) {
        let (node, caller) = (&self.node, self.request.origin());
        if caller.run == node.me.run {
            return waiting::settle(node, reply);
        }
        if let Some(mut push) = self.push.take().filter(|_| !node.presence.view().is_gone(caller)) {
            push.set_body(record::encode(&reply));
            if node.urgent.send(push).await.is_ok() {
                return;
            }
        }
        if let Err(error) = node.urgent.send(addressed(&node.names.replies, caller, &reply)).await {
            tracing::warn!(target: "liftmq_bus", caller = caller.node(), "cannot reply: {error}");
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

fn time_left(request: &Envelope) -> Option<Duration> {
    request.expires_at.map(|at| Duration::from_millis(at.saturating_sub(clock::now())))
}

async fn expiry(request: &Envelope) {
    match time_left(request) {
        Some(left) => tokio::time::sleep(left).await,
        None => std::future::pending().await,
    }
}
