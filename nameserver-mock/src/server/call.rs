//! Everything that a server writes leaves through here, to get Apache's header and meet its fault.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use liftmq_remoting::protocol::command::{Command, Wire};
use liftmq_remoting::protocol::{
    DecodeError, Encoding, Frame, Header, MAX_FRAME_SIZE, code, fastjson, version,
};
use liftmq_remoting::transport::{CallError, Connection};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Conditions;
use crate::Request;
use crate::fault::{Effect, REORDER_WAIT, ReplyFault, SPLIT_BYTES};

const LANGUAGE_JAVA: u8 = 0;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// As many as a broker's send queue holds.
const MAX_DELAYED: usize = 10_000;
/// A remark can quote a request, and has to fit in a frame.
const MAX_REMARK_CHARS: usize = 2048;

/// A reply that is only a failure code and its remark.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub code: i32,
    pub remark: String,
}

impl Refusal {
    pub fn new(code: i32, remark: impl AsRef<str>) -> Self {
        Self { code, remark: remark.as_ref().chars().take(MAX_REMARK_CHARS).collect() }
    }

    pub fn system(remark: impl AsRef<str>) -> Self {
        Self::new(code::SYSTEM_ERROR, remark)
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::system(error.to_string())
    }
}

/// A successful reply with a body that the protocol crate has no type for.
pub(crate) fn json_reply(body: &serde_json::Value) -> Frame {
    Frame { body: fastjson::to_vec(body).into(), ..Frame::new(code::SUCCESS) }
}

/// The response to a request that has no method in `Handler`.
pub(crate) fn decoded<C: Command>(
    request: &Frame,
    serve: impl FnOnce(C) -> Result<C::Reply, Refusal>,
) -> Result<Frame, Refusal> {
    Ok(serve(C::read(request)?)?.to_response())
}

/// What faults have in store for one connection.
pub(crate) struct Link {
    pub conditions: Arc<Conditions>,
    /// The next write loses its last byte, so no frame may queue behind the reply that is to be cut.
    pub cut: AtomicBool,
    pub bytes_to_split: AtomicUsize,
    pub client: SocketAddr,
    /// A reply that waits to be overtaken, with its `opaque`.
    held_reply: Mutex<Option<(i32, Frame)>>,
}

impl Link {
    pub fn new(conditions: Arc<Conditions>, client: SocketAddr) -> Self {
        Self { conditions, client, cut: false.into(), bytes_to_split: 0.into(), held_reply: Mutex::default() }
    }
}

/// A client's connection.
#[derive(Clone)]
pub(crate) struct Peer {
    pub connection: Connection,
    pub(super) link: Arc<Link>,
}

impl Peer {
    pub fn address(&self) -> SocketAddr {
        self.link.client
    }

    /// Logs a request on this connection, and finds the fault that it meets.
    pub(super) fn observe(&self, frame: &Frame) -> Option<Effect> {
        let Conditions { server, shared, .. } = &*self.link.conditions;
        let request = Request::new(server.clone(), self.address(), frame);
        let hook = shared.hook.read().clone();
        let effect = hook.and_then(|hook| hook(&request)).map(|fault| fault.effect);
        let effect = effect.or_else(|| self.link.conditions.strike(&request));
        shared.log.lock().push(request);
        effect
    }

    /// Runs `action` after `delay`, or at once if too many are waiting already.
    pub(super) fn after(&self, delay: Duration, action: impl FnOnce() + Send + 'static) {
        let conditions = self.link.conditions.clone();
        if conditions.delayed.load(Relaxed) >= MAX_DELAYED {
            return action();
        }
        conditions.delayed.fetch_add(1, Relaxed);
        self.link.conditions.shared.after(delay, move || {
            conditions.delayed.fetch_sub(1, Relaxed);
            action();
        });
    }

    /// Sends the client a oneway request.
    pub fn notify(&self, mut request: Frame) {
        stamp(&mut request.header);
        request.header.mark_oneway();
        let effect = self.observe(&request);
        let peer = self.clone();
        let send = move || {
            if !peer.link.cut.load(Relaxed) {
                peer.connection.oneway(request, Instant::now() + CLIENT_TIMEOUT);
            }
        };
        match effect {
            Some(Effect::Lose) => {}
            Some(Effect::Disconnect) => self.connection.close(),
            Some(Effect::Delay(delay)) => self.after(delay, send),
            Some(Effect::Answer(_) | Effect::Reply(_)) | None => send(),
        }
    }

    /// Sends the client a request. `then` may run at once, so it must not lock the broker.
    pub fn ask(&self, mut request: Frame, then: impl FnOnce(Result<Frame, CallError>) + Send + 'static) {
        stamp(&mut request.header);
        self.connection.submit(request.into(), Instant::now() + CLIENT_TIMEOUT, Box::new(then));
    }

    fn write(&self, opaque: i32, response: Frame) {
        if !self.link.cut.load(Relaxed) {
            self.connection.respond(opaque, response);
            self.release_held_reply(|_| true);
        }
    }

    fn release_held_reply(&self, wanted: impl FnOnce(i32) -> bool) {
        let held = self.link.held_reply.lock().take_if(|(opaque, _)| wanted(*opaque));
        if let Some((opaque, response)) = held {
            self.write(opaque, response);
        }
    }
}

/// One request, which can be answered now or kept for later.
#[derive(Clone)]
pub(crate) struct Call {
    pub peer: Peer,
    pub code: i32,
    pub version: i32,
    pub language: &'static str,
    opaque: i32,
    oneway: bool,
    pub(super) fault: Option<ReplyFault>,
}

impl Call {
    pub(super) fn new(peer: Peer, request: &Header) -> Self {
        Self {
            peer,
            code: request.code,
            version: request.version,
            language: request.language_name(),
            opaque: request.opaque,
            oneway: request.is_oneway(),
            fault: None,
        }
    }

    pub fn answer(&self, result: Result<impl Wire, Refusal>) {
        self.conclude(result.map(|reply| reply.to_response()));
    }

    pub fn conclude(&self, result: Result<Frame, Refusal>) {
        match result {
            Ok(response) => self.respond(response),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub fn refuse(&self, refusal: Refusal) {
        self.respond(Frame::failure(refusal.code, refusal.remark));
    }

    pub fn respond(&self, mut response: Frame) {
        if self.oneway {
            return;
        }
        stamp(&mut response.header);
        if response.header.size_bound() + response.body.len() > MAX_FRAME_SIZE {
            return self.refuse(Refusal::system(format!(
                "the reply exceeds the frame limit of {MAX_FRAME_SIZE} bytes"
            )));
        }
        let Self { peer, opaque, .. } = self;
        let (link, opaque) = (&peer.link, *opaque);
        match self.fault {
            None => {}
            Some(ReplyFault::Code(code)) if response.header.code == code::SUCCESS => {
                response.header.code = code
            }
            Some(ReplyFault::Code(_)) => {}
            Some(ReplyFault::Lose) => return,
            Some(ReplyFault::Cut) if link.cut.swap(true, Relaxed) => return,
            Some(ReplyFault::Cut) => return peer.connection.respond(opaque, response),
            Some(ReplyFault::Split) => link.bytes_to_split.store(SPLIT_BYTES, Relaxed),
            Some(ReplyFault::Delay(delay)) => {
                let late = peer.clone();
                return peer.after(delay, move || late.write(opaque, response));
            }
            Some(ReplyFault::Reorder) => {
                let mut held = link.held_reply.lock();
                if held.is_none() {
                    *held = Some((opaque, response));
                    drop(held);
                    let late = peer.clone();
                    return peer.after(REORDER_WAIT, move || late.release_held_reply(|held| held == opaque));
                }
            }
        }
        peer.write(opaque, response);
    }
}

/// 5.x writes JSON headers, whatever it was sent.
fn stamp(header: &mut Header) {
    (header.encoding, header.language, header.version) = (Encoding::Json, LANGUAGE_JAVA, version::V5_5_0);
}
