//! The two directions of one call's HTTP/2 stream.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Response};
use liftmq_remoting::grpc::Deframer;
use liftmq_remoting::protocol::DecodeError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// What a call costs besides its messages, which bounds the number of calls.
const CALL_BYTES: usize = 16 << 10;

/// gRPC's own codes, which end a stream. RocketMQ's statuses travel in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    Ok = 0,
    Cancelled = 1,
    InvalidArgument = 3,
    ResourceExhausted = 8,
    Unimplemented = 12,
    Internal = 13,
}

#[derive(Debug)]
pub(super) struct Ending(pub Code, pub String);

pub(super) struct Input {
    body: RecvStream,
    deframer: Deframer,
    budget: Arc<Semaphore>,
    held: Option<OwnedSemaphorePermit>,
}

impl Input {
    pub fn new(body: RecvStream, budget: Arc<Semaphore>) -> Self {
        Self { body, deframer: Deframer::default(), budget, held: None }
    }

    /// Counts bytes against the proxy's budget, until the call ends or reads its next message.
    pub fn charge(&mut self, bytes: usize) -> Result<(), Ending> {
        let bytes = bytes + if self.held.is_none() { CALL_BYTES } else { 0 };
        let permit = self.budget.clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        let permit = permit.map_err(|_| {
            Ending(Code::ResourceExhausted, "the calls in progress hold 256 MiB already".into())
        })?;
        match &mut self.held {
            Some(held) => held.merge(permit),
            None => self.held = Some(permit),
        }
        Ok(())
    }

    /// `None` once the client has ended its side. It is cancel safe.
    pub async fn next<M: prost::Message + Default>(&mut self) -> Result<Option<M>, Ending> {
        if self.deframer.is_empty() {
            self.held = None;
            self.charge(0)?;
        }
        loop {
            match self.deframer.pop() {
                Ok(None) => {}
                Ok(message) => return Ok(message),
                Err(error @ DecodeError::TooLarge { .. }) => {
                    return Err(Ending(Code::ResourceExhausted, error.to_string()));
                }
                Err(error) => return Err(Ending(Code::Internal, error.to_string())),
            }
            let cancelled = |error: h2::Error| Ending(Code::Cancelled, error.to_string());
            match self.body.data().await.transpose().map_err(cancelled)? {
                Some(chunk) => {
                    self.body.flow_control().release_capacity(chunk.len()).map_err(cancelled)?;
                    self.charge(chunk.len())?;
                    self.deframer.push(&chunk);
                }
                None if self.deframer.is_empty() => return Ok(None),
                None => return Err(Ending(Code::Internal, "the stream ended within a message".into())),
            }
        }
    }
}

/// As in grpc-java, the response's headers leave only with its first message.
pub(super) struct Output {
    respond: SendResponse<Bytes>,
    body: Option<SendStream<Bytes>>,
}

fn response(mut headers: HeaderMap) -> Response<()> {
    headers.insert(http::header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut response = Response::new(());
    *response.headers_mut() = headers;
    response
}

impl Output {
    pub fn new(respond: SendResponse<Bytes>) -> Self {
        Self { respond, body: None }
    }

    /// Writes framed messages as fast as the client takes them.
    pub async fn write(&mut self, mut bytes: Bytes) -> Result<(), h2::Error> {
        let body = match &mut self.body {
            Some(body) => body,
            None => self.body.insert(self.respond.send_response(response(HeaderMap::new()), false)?),
        };
        while !bytes.is_empty() {
            body.reserve_capacity(bytes.len());
            if body.capacity() == 0 {
                poll_fn(|cx| body.poll_capacity(cx)).await.ok_or(Reason::CANCEL)??;
            }
            let piece = bytes.split_to(body.capacity().min(bytes.len()));
            body.send_data(piece, false)?;
        }
        Ok(())
    }

    pub fn end(&mut self, Ending(code, text): Ending) {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", (code as u16).into());
        // The value is percent-encoded, so only visible ASCII other than `%` stands for itself.
        let text = text.replace(|c| !matches!(c, ' '..='~') || c == '%', "?");
        if let Some(text) = HeaderValue::try_from(text.trim()).ok().filter(|text| !text.is_empty()) {
            trailers.insert("grpc-message", text);
        }
        let _client_may_be_gone = match &mut self.body {
            Some(body) => body.send_trailers(trailers),
            None => self.respond.send_response(response(trailers), true).map(drop),
        };
    }

    pub fn cancel(&mut self) {
        self.respond.send_reset(Reason::CANCEL);
    }

    /// Waits until the client has given up the call, or has gone.
    pub async fn abandoned(&mut self) {
        let _either_way = poll_fn(|cx| self.respond.poll_reset(cx)).await;
    }
}
