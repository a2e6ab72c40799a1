//! A pool whose far ends the test reads and writes by hand.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use liftmq_remoting::protocol::Frame;
use liftmq_remoting::protocol::command::{GetMaxOffset, OffsetReply};
use liftmq_remoting::transport::*;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::Instant;

pub const ADDRESS: &str = "broker:10911";
/// What a pipe holds before its writer blocks.
const PIPE_BYTES: usize = 1024;

pub fn after(seconds: u64) -> Instant {
    Instant::now() + Duration::from_secs(seconds)
}

/// Returns once every task is blocked, since only then does a paused clock move.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

pub fn request(code: i32, body: impl Into<Bytes>) -> Request {
    Frame { body: body.into(), ..Frame::new(code) }.into()
}

pub fn bulk(code: i32, len: usize) -> Request {
    Request { priority: Priority::Bulk, ..request(code, vec![0; len]) }
}

pub fn encode(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

/// A response with the request's own body.
pub fn echo(request: &Frame) -> Frame {
    let mut response = Frame { body: request.body.clone(), ..Frame::new(0) };
    response.header.mark_response(request.header.opaque);
    response
}

/// Notes connections opening and closing, and serves `GetMaxOffset` with the queue's id.
#[derive(Default)]
pub struct Recorder {
    pub events: Mutex<Vec<String>>,
}

impl Handler for Recorder {
    fn opened(&self, connection: &Connection) {
        self.events.lock().push(format!("opened {}", connection.address()));
    }

    fn closed(&self, _: &Connection, reason: &CloseReason) {
        self.events.lock().push(reason.to_string());
    }

    fn request(&self, connection: &Connection, frame: Frame) {
        dispatch(self, connection, frame);
    }

    fn get_max_offset(&self, command: GetMaxOffset, responder: Responder<GetMaxOffset>) {
        assert!(command.queue_id >= 0, "the handler was asked to panic");
        responder.reply(&OffsetReply { offset: command.queue_id.into() });
    }
}

pub struct Pipes {
    far_ends: mpsc::UnboundedSender<DuplexStream>,
    pub refuses: AtomicBool,
    pub hangs: AtomicBool,
}

impl Dial for Pipes {
    fn dial<'a>(&'a self, _: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async {
            if self.hangs.load(Ordering::Relaxed) {
                std::future::pending::<()>().await;
            }
            if self.refuses.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            self.far_ends.send(far).unwrap();
            Ok(Box::new(near) as Box<dyn Socket>)
        })
    }
}

pub struct Rig {
    pub pool: Pool,
    pub endpoint: Endpoint,
    pub pipes: Arc<Pipes>,
    pub recorder: Arc<Recorder>,
    far_ends: mpsc::UnboundedReceiver<DuplexStream>,
}

impl Rig {
    pub fn new() -> Self {
        let (sender, far_ends) = mpsc::unbounded_channel();
        let pipes = Arc::new(Pipes { far_ends: sender, refuses: false.into(), hangs: false.into() });
        let recorder = Arc::new(Recorder::default());
        let endpoint = Endpoint::new(recorder.clone());
        Self { pool: Pool::new(endpoint.clone(), pipes.clone()), endpoint, pipes, recorder, far_ends }
    }

    /// Opens a connection, which must be a new one.
    pub async fn connect(&mut self) -> (Connection, Peer) {
        let connection = self.pool.connection(ADDRESS);
        settle().await;
        (connection, Peer(self.far_ends.try_recv().expect("the pool dialled")))
    }

    pub async fn connected() -> (Self, Connection, Peer) {
        let mut rig = Self::new();
        let (connection, peer) = rig.connect().await;
        (rig, connection, peer)
    }
}

pub struct Peer(pub DuplexStream);

impl Peer {
    /// The next frame, or `None` if the connection has closed or has nothing more to say.
    pub async fn try_read(&mut self) -> Option<Frame> {
        let len = tokio::time::timeout(Duration::from_millis(1), self.0.read_u32()).await.ok()?.ok()?;
        let mut frame = vec![0; len as usize];
        self.0.read_exact(&mut frame).await.expect("the frame is whole");
        Some(Frame::decode(frame.into()).unwrap())
    }

    pub async fn read(&mut self) -> Frame {
        self.try_read().await.expect("a frame was written")
    }

    /// The codes of all the frames that are on their way.
    pub async fn drain(&mut self) -> Vec<i32> {
        let mut codes = Vec::new();
        while let Some(frame) = self.try_read().await {
            codes.push(frame.header.code);
        }
        codes
    }

    pub async fn write(&mut self, frame: &Frame) {
        self.0.write_all(&encode(frame)).await.unwrap();
    }

    pub async fn echo_one(&mut self) {
        let request = self.read().await;
        self.write(&echo(&request)).await;
    }
}
