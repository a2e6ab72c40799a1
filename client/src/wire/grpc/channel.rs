//! The HTTP/2 connection to one proxy, and the streams on it.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Method, Request, StatusCode, Uri};
use liftmq_remoting::grpc::{Decodable, Deframer};
use liftmq_remoting::transport::{Address, Dial};
use tokio::time::Instant;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

use super::{Proxy, status};
use crate::model::{Error, ErrorKind, Result};
use crate::support::{Mutex, Tasks};
use crate::wire::Dialler;

/// What the proxy may send ahead, on one stream and on all. Each stream's bytes are read as they come.
const WINDOWS: (u32, u32) = (2 * 1024 * 1024, 8 * 1024 * 1024);
const MAX_METADATA_SIZE: u32 = 64 * 1024;

pub(super) struct Failure {
    pub error: Error,
    pub may_have_run: bool,
}

impl Failure {
    pub fn unsent(error: Error) -> Self {
        Self { error, may_have_run: false }
    }

    pub fn unanswered(error: Error) -> Self {
        Self { error, may_have_run: true }
    }

    /// Names the proxy.
    pub fn at(self, proxy: &Proxy) -> Self {
        Self { error: self.error.context(proxy), ..self }
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        // A server that is shutting down says this of the streams that it has not begun.
        let is_turned_away = error.is_remote()
            && (error.reason() == Some(Reason::REFUSED_STREAM)
                || (error.is_go_away() && error.reason() == Some(Reason::NO_ERROR)));
        Self { error: connection_error(error), may_have_run: !is_turned_away }
    }
}

fn connection_error(cause: impl std::fmt::Display) -> Error {
    let remedy = "check that the proxy is up, that this is its gRPC port, and that it agrees about TLS";
    Error::new(ErrorKind::Connection, format!("{}; {remedy}", status::shown(&cause.to_string())))
}

#[derive(Clone)]
struct Connection {
    sender: SendRequest<Bytes>,
    closed: CancellationToken,
}

pub(super) struct Channel {
    address: Arc<str>,
    /// The scheme and the authority of its requests.
    origin: String,
    dial: Arc<Dialler>,
    tasks: Tasks,
    connect_timeout: Duration,
    current: Mutex<Option<Connection>>,
    /// Held while connecting. It has the last failure and its time, for those who waited for the lock.
    connecting: tokio::sync::Mutex<Option<(Instant, Error)>>,
    bytes_read: Arc<AtomicU64>,
}

impl Channel {
    pub fn new(address: &Address, dial: Arc<Dialler>, tasks: Tasks, connect_timeout: Duration) -> Self {
        let origin = format!("{}://{address}", if dial.uses_tls() { "https" } else { "http" });
        let (current, connecting, bytes_read) = Default::default();
        let address = address.to_string().into();
        Self { address, origin, dial, tasks, connect_timeout, current, connecting, bytes_read }
    }

    /// Rises with whatever the proxy sends. That tells a congested connection from a dead one.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Has later calls use a new connection. The present one closes once its calls have ended.
    pub fn retire(&self) {
        self.current.lock().take();
    }

    /// Fails the calls in flight.
    pub fn close(&self) {
        self.current.lock().take().inspect(|connection| connection.closed.cancel());
    }

    /// Begins a call. It cannot run before its request is [sent](Stream::send).
    pub async fn open(&self, path: &str, metadata: HeaderMap) -> Result<Stream, Failure> {
        let uri = Uri::try_from(format!("{}{path}", self.origin));
        let mut request = Request::new(());
        *request.uri_mut() = uri.map_err(|error| Failure::unsent(connection_error(error)))?;
        (*request.method_mut(), *request.headers_mut()) = (Method::POST, metadata);
        let mut may_redial = true;
        loop {
            let Connection { mut sender, closed } = self.connection().await.map_err(Failure::unsent)?;
            match poll_fn(|cx| sender.poll_ready(cx)).await {
                Ok(()) => {
                    let opened = sender.send_request(request, false);
                    let (response, sending) =
                        opened.map_err(|error| Failure::unsent(connection_error(error)))?;
                    let (reading, deframer) = (Reading::Head(response), Deframer::default());
                    return Ok(Stream { sending, reading, deframer, received: 0 });
                }
                // The proxy has sent GOAWAY, or the connection has just been lost.
                Err(_) if std::mem::take(&mut may_redial) => {
                    self.current.lock().take_if(|current| current.closed == closed);
                }
                Err(error) => return Err(Failure::unsent(connection_error(error))),
            }
        }
    }

    async fn connection(&self) -> Result<Connection> {
        let open = || self.current.lock().clone().filter(|connection| !connection.closed.is_cancelled());
        if let Some(connection) = open() {
            return Ok(connection);
        }
        let asked = Instant::now();
        let mut last_failure = self.connecting.lock().await;
        if let Some(connection) = open() {
            return Ok(connection);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(error.clone());
        }
        let connected = tokio::time::timeout(self.connect_timeout, Box::pin(self.connect())).await;
        let connected = connected.unwrap_or_else(|_| Err(connection_error("connecting timed out")));
        *last_failure = connected.as_ref().err().map(|error| (Instant::now(), error.clone()));
        *self.current.lock() = connected.as_ref().ok().cloned();
        connected
    }

    async fn connect(&self) -> Result<Connection> {
        let socket = self.dial.dial(&self.address).await.map_err(connection_error)?;
        let bytes_read = self.bytes_read.clone();
        let count = move |bytes: &[u8]| _ = bytes_read.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(WINDOWS.0).initial_connection_window_size(WINDOWS.1);
        builder.max_header_list_size(MAX_METADATA_SIZE).enable_push(false);
        // Frames may still come for a cancelled call. `h2` would forget it by a clock of its own, which no
        // test can pause; it keeps only a few in any case.
        builder.reset_stream_duration(Duration::from_secs(24 * 3600));
        let handshake = builder.handshake(InspectReader::new(socket, count));
        let (sender, driver) = handshake.await.map_err(connection_error)?;
        let closed = CancellationToken::new();
        let (ending, on_end) = (closed.clone(), closed.clone().drop_guard());
        // The streams learn why it has ended.
        self.tasks.spawn(async move { drop((ending.run_until_cancelled(driver).await, on_end)) });
        Ok(Connection { sender, closed })
    }
}

/// One call. Dropping it cancels the call, unless that has ended.
pub(super) struct Stream {
    sending: SendStream<Bytes>,
    reading: Reading,
    deframer: Deframer,
    /// The bytes of the reply so far.
    pub received: usize,
}

enum Reading {
    Head(ResponseFuture),
    Body(RecvStream),
    Ended,
}

impl Stream {
    /// If the stream has broken, [`next`](Self::next) says why.
    pub fn send(&mut self, framed: Bytes, is_last: bool) {
        let _ = self.sending.send_data(framed, is_last);
    }

    /// The next message of the reply, or none after the last. Cancel safe.
    pub async fn next<M: Decodable>(&mut self) -> Result<Option<M>, Failure> {
        let corrupt = |why: String| Failure::unanswered(Error::new(ErrorKind::Corrupt, why));
        loop {
            let popped =
                self.deframer.pop().map_err(|error| corrupt(format!("unreadable reply: {error}")))?;
            if popped.is_some() {
                return Ok(popped);
            }
            match &mut self.reading {
                Reading::Head(response) => {
                    let (head, body) = response.await?.into_parts();
                    self.reading = Reading::Ended;
                    if head.status != StatusCode::OK {
                        return Err(Failure::unanswered(connection_error(format!("HTTP {}", head.status))));
                    }
                    // A call that fails at once has its status here, and no trailers.
                    match status::of_call(&head.headers) {
                        Some(ended) => ended.map_err(Failure::unanswered)?,
                        None => self.reading = Reading::Body(body),
                    }
                }
                Reading::Body(body) => match body.data().await.transpose()? {
                    Some(data) => {
                        body.flow_control().release_capacity(data.len())?;
                        self.received = self.received.saturating_add(data.len());
                        self.deframer.push(&data);
                    }
                    None => {
                        let ended = body.trailers().await?.as_ref().and_then(status::of_call);
                        self.reading = Reading::Ended;
                        let ended = ended.ok_or_else(|| corrupt("the reply ends with no status".into()))?;
                        ended.map_err(Failure::unanswered)?;
                    }
                },
                Reading::Ended if self.deframer.is_empty() => return Ok(None),
                Reading::Ended => return Err(corrupt("the reply is cut short".into())),
            }
        }
    }
}
