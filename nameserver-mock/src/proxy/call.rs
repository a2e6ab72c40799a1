//! Takes a call past faults and signature checks to the method that serves it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::HeaderMap;
use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{self as remoting, Command};
use liftmq_remoting::protocol::{Frame, signing};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::backend::status_of;
use super::check::name;
use super::connection::Connection;
use super::leases::Lease;
use super::stream::{Code, Ending, Input, Output};
use super::{Answer, Process, refusal};
use crate::Request;
use crate::fault::{Effect, REORDER_WAIT, ReplyFault, SPLIT_BYTES};
use crate::request::TELEMETRY;

/// How many commands may wait for a client that does not read. Later ones are lost.
const MAX_QUEUED_COMMANDS: usize = 1024;

/// One call, as the methods that serve it see it.
pub(super) struct Context {
    pub connection: Arc<Connection>,
    pub process: Arc<Process>,
    pub deadline: Option<Instant>,
    path: String,
    metadata: HeaderMap,
}

#[derive(Default)]
pub(super) struct Reply {
    pub framed: Bytes,
    /// Given back if the reply cannot be written.
    pub leases: Vec<Lease>,
}

impl<M: prost::Message> From<M> for Reply {
    fn from(message: M) -> Self {
        Self { framed: frame(&message), leases: Vec::new() }
    }
}

/// What faults and the log know of a request besides its metadata.
#[derive(Default)]
struct Subject<'a> {
    topic: &'a str,
    group: &'a str,
    is_batch: bool,
}

fn about<'a>(topic: &'a Option<Resource>, group: &'a Option<Resource>) -> Subject<'a> {
    Subject { topic: name(topic), group: name(group), is_batch: false }
}

/// `grpc-timeout` is up to eight digits and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1).filter(|digits| *digits <= 8)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count.parse().ok()?)
}

impl Connection {
    pub async fn serve_call(
        self: Arc<Self>,
        request: http::Request<RecvStream>,
        respond: SendResponse<Bytes>,
    ) {
        let (head, body) = request.into_parts();
        let (process, path) = (self.process.clone(), head.uri.path().to_owned());
        let (mut input, mut output) = (Input::new(body, process.budget.clone()), Output::new(respond));
        let mut context = Context { connection: self, process, deadline: None, path, metadata: head.headers };
        context.deadline = parse_timeout(context.metadata("grpc-timeout")).map(|time| Instant::now() + time);
        let served = context.dispatch(&mut input, &mut output).await;
        output.end(served.err().unwrap_or(Ending(Code::Ok, String::new())));
    }
}

impl Context {
    pub fn metadata(&self, name: &str) -> &str {
        self.metadata.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn client_id(&self) -> &str {
        self.metadata(header::CLIENT_ID)
    }

    async fn dispatch(&self, input: &mut Input, output: &mut Output) -> Result<(), Ending> {
        /// Each call, its method, the remoting request that does its job, and its subject.
        macro_rules! unary {
            ($($call:ident => $method:ident like $command:ident, |$request:ident| $subject:expr;)*) => {
                match &*self.path {
                    $($call::PATH => {
                        let missing = || Ending(Code::Internal, "Half-closed without a request".into());
                        let $request: $call = input.next().await?.ok_or_else(missing)?;
                        let effect = self.observe(remoting::$command::CODE, $subject, &$request);
                        let work = Box::pin(async { self.$method($request).await.map(Reply::from) });
                        self.answer(effect, work, input, output).await
                    })*
                    TelemetryCommand::PATH => self.telemetry(input, output).await,
                    other => Err(Ending(Code::Unimplemented, format!("Method not found: {other}"))),
                }
            };
        }
        unary! {
            QueryRoute => query_route like GetRoute, |query| about(&query.topic, &None);
            QueryAssignment => query_assignment like QueryAssignment, |query| about(&query.topic, &query.group);
            Heartbeat => heartbeat like Heartbeat, |beat| about(&None, &beat.group);
            Terminate => terminate like Unregister, |notice| about(&None, &notice.group);
            SendMessage => send like SendMessage, |send| Subject {
                topic: send.messages.first().map_or("", |first| name(&first.topic)),
                is_batch: send.messages.len() > 1,
                ..Subject::default()
            };
            EndTransaction => end_transaction like EndTransaction, |end| about(&end.topic, &None);
            Recall => recall like RecallMessage, |recall| about(&recall.topic, &None);
            Receive => receive like Pop, |poll| {
                about(poll.queue.as_ref().map_or(&None, |queue| &queue.topic), &poll.group)
            };
            Ack => ack like Ack, |ack| Subject { is_batch: ack.entries.len() > 1, ..about(&ack.topic, &ack.group) };
            ChangeInvisible => change_invisible like ChangeInvisibleTime, |change| about(&change.topic, &change.group);
            DeadLetter => dead_letter like SendBack, |letter| about(&letter.topic, &letter.group);
            SyncLite => sync_lite like SyncLiteTopics, |sync| about(&sync.topic, &sync.group);
        }
    }

    /// At the call's deadline its stream is reset, but its work goes on.
    async fn answer(
        &self,
        effect: Option<Effect>,
        work: impl Future<Output = Answer<Reply>>,
        input: &mut Input,
        output: &mut Output,
    ) -> Result<(), Ending> {
        let expired = async || match self.deadline {
            Some(deadline) => tokio::time::sleep_until(deadline).await,
            None => std::future::pending().await,
        };
        let mut work = pin!(self.meet(effect, work));
        let reply = tokio::select! {
            biased;
            reply = &mut work => reply,
            () = expired() => {
                output.cancel();
                work.await
            }
        };
        let Some(reply) = reply else {
            tokio::select! {
                biased;
                () = output.abandoned() => {}
                () = expired() => output.cancel(),
            }
            return Ok(());
        };
        input.charge(reply.framed.len())?;
        if output.write(reply.framed).await.is_err() {
            self.process.give_back(reply.leases).await;
        }
        self.connection.replied.notify_waiters();
        Ok(())
    }

    /// Serves the client's settings, and carries the proxy's commands to it.
    async fn telemetry(&self, input: &mut Input, output: &mut Output) -> Result<(), Ending> {
        let (commands, mut queued) = mpsc::channel(MAX_QUEUED_COMMANDS);
        let ended = loop {
            let reply = tokio::select! {
                biased;
                Some(command) = queued.recv() => Some(Reply::from(command)),
                command = input.next::<TelemetryCommand>() => match command {
                    Ok(Some(command)) => self.command(command, &commands).await?,
                    ended => break ended.map(drop),
                },
            };
            if let Some(reply) = reply
                && let Err(error) = output.write(reply.framed).await
            {
                break Err(Ending(Code::Cancelled, error.to_string()));
            }
        };
        if matches!(ended, Err(Ending(Code::Cancelled, _))) {
            self.leave_lite_topics().await;
        }
        ended
    }

    /// Settings that the proxy cannot take end the stream.
    async fn command(
        &self,
        command: TelemetryCommand,
        commands: &mpsc::Sender<TelemetryCommand>,
    ) -> Result<Option<Reply>, Ending> {
        let Some(settings) = command.settings else { return Ok(None) };
        let group = settings.subscription.as_ref().map_or(&None, |subscription| &subscription.group);
        let effect = self.observe(TELEMETRY, about(&None, group), &settings);
        let mut refused = None;
        let work = async {
            let announced = self.announce(settings, commands.clone()).await;
            announced.map(Reply::from).inspect_err(|status| refused = Some(status.clone()))
        };
        let reply = self.meet(effect, work).await;
        let Some(Status { code, message }) = refused else { return Ok(reply) };
        let code = if code < 50_000 { Code::InvalidArgument } else { Code::Internal };
        Err(Ending(code, format!("process client telemetryCommand failed. {message}")))
    }

    /// Logs a request, and finds the fault that it meets.
    fn observe(&self, code: i32, subject: Subject<'_>, message: &impl prost::Message) -> Option<Effect> {
        let mut frame = Frame::new(code);
        let fields = &mut frame.header.fields;
        for name in self.metadata.keys().map(|name| name.as_str()) {
            if name == "grpc-timeout" || name.starts_with("x-mq-") && name != header::SESSION_TOKEN {
                fields.set(name, self.metadata(name));
            }
        }
        fields.set(signing::SECURITY_TOKEN, self.metadata(header::SESSION_TOKEN));
        fields.set(signing::ACCESS_KEY, self.authorization("Credential").unwrap_or_default());
        fields.set("method", self.path.rsplit('/').next().unwrap_or_default());
        fields.set("topic", subject.topic);
        fields.set("group", subject.group);
        fields.set("batch", if subject.is_batch { "true" } else { "" });
        let Connection { proxy, link, .. } = &*self.connection;
        let request = Request::new(link.conditions.server.clone(), link.client, &frame);
        let request = request.with_body_size(message.encoded_len());
        let effect = link.conditions.strike(&request);
        proxy.calls.lock().push(request);
        effect
    }

    /// The reply, unless a fault has lost it.
    async fn meet(&self, effect: Option<Effect>, work: impl Future<Output = Answer<Reply>>) -> Option<Reply> {
        let Connection { link, hang_up, replied, .. } = &*self.connection;
        let mut reply_fault = None;
        match effect {
            None => {}
            Some(Effect::Lose) => return None,
            Some(Effect::Disconnect) => {
                hang_up.cancel();
                return None;
            }
            Some(Effect::Answer(Frame { header, .. })) => {
                return Some(self.only(status_of(header.code, &header.remark)));
            }
            Some(Effect::Delay(delay)) => tokio::time::sleep(delay).await,
            Some(Effect::Reply(fault)) => reply_fault = Some(fault),
        }
        let mut result = async { self.authenticate().map(|()| work)?.await }.await;
        match reply_fault {
            None => {}
            Some(ReplyFault::Code(code)) => result = result.and(Err(status_of(code, ""))),
            Some(ReplyFault::Lose) => return None,
            Some(ReplyFault::Delay(delay)) => tokio::time::sleep(delay).await,
            Some(ReplyFault::Reorder) => drop(tokio::time::timeout(REORDER_WAIT, replied.notified()).await),
            Some(ReplyFault::Split) => link.bytes_to_split.store(SPLIT_BYTES, Relaxed),
            Some(ReplyFault::Cut) => link.cut.store(true, Relaxed),
        }
        Some(result.unwrap_or_else(|status| self.only(status)))
    }

    /// Every call's reply has its status in the same field.
    fn only(&self, status: Status) -> Reply {
        match &*self.path {
            Receive::PATH => self.receive_reply(Some(status), Vec::new()),
            _ => StatusReply { status: Some(status) }.into(),
        }
    }

    /// One item of the `authorization` metadata.
    fn authorization(&self, item: &str) -> Option<&str> {
        let (_algorithm, items) = self.metadata(header::AUTHORIZATION).split_once(' ')?;
        items.split(',').find_map(|pair| pair.trim().strip_prefix(item)?.strip_prefix('='))
    }

    fn authenticate(&self) -> Answer {
        let users = &self.process.shared.settings.users;
        if !users.is_empty() {
            let deny = |text: &str| refusal(status::UNAUTHORIZED, text);
            let user = self.authorization("Credential").and_then(|credential| credential.split('/').next());
            let user = user.ok_or_else(|| deny("username cannot be null."))?;
            let secret = users.get(user).ok_or_else(|| deny(&format!("User:{user} is not found.")))?;
            let expected = signing::authorization(user, &secret.0, self.metadata(header::DATE_TIME));
            let signature = self.authorization("Signature").unwrap_or_default().to_ascii_uppercase();
            if expected.rsplit('=').next() != Some(&signature) {
                return Err(deny("check signature failed."));
            }
        }
        if self.client_id().trim().is_empty() {
            return Err(refusal(status::CLIENT_ID_REQUIRED, "client id cannot be empty"));
        }
        Ok(())
    }
}
