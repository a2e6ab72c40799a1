//! A TCP relay in front of one port, for a protocol that the interposer cannot read.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::interposer::bound;

const PIECE_BYTES: usize = 64 << 10;
const PIECES_IN_FLIGHT: usize = 1024;

/// A mapped port: the proxy behind it goes on listing its own. Dropping it closes every connection.
pub struct Relay {
    scheme: String,
    path: Arc<Path>,
    /// Bound but never listening, so that nobody else gets the port while connections are refused.
    reservation: TcpSocket,
    listener: Mutex<Option<AbortOnDropHandle<()>>>,
}

struct Path {
    upstream: String,
    one_way: Mutex<Duration>,
    silent: watch::Sender<bool>,
    /// Ends the present connections.
    cut: Mutex<CancellationToken>,
    accepted: AtomicUsize,
    closed: AtomicUsize,
}

impl Relay {
    /// Takes an address such as `grpc://127.0.0.1:8081`.
    pub fn to(address: &str) -> Self {
        let (scheme, upstream) = address.split_once("://").expect("the address has a scheme");
        let (one_way, silent, cut, accepted, closed) = Default::default();
        let relay = Self {
            scheme: scheme.into(),
            path: Arc::new(Path { upstream: upstream.into(), one_way, silent, cut, accepted, closed }),
            reservation: bound(([127, 0, 0, 1], 0).into()),
            listener: Mutex::default(),
        };
        relay.resume();
        relay
    }

    fn socket_address(&self) -> SocketAddr {
        self.reservation.local_addr().expect("it is bound")
    }

    /// What to give a client, with the same scheme.
    pub fn address(&self) -> String {
        format!("{}://{}", self.scheme, self.socket_address())
    }

    /// Delays every byte from now on, by half of this in each direction.
    pub fn add_round_trip(&self, round_trip: Duration) {
        *self.path.one_way.lock() = round_trip / 2;
    }

    /// Like a frozen process: connections open, but nothing passes until [`resume`](Self::resume).
    pub fn silence(&self) {
        self.path.silent.send_replace(true);
    }

    /// Like a dead process: connections close, and new ones are refused until [`resume`](Self::resume).
    pub async fn refuse(&self) {
        let Some(accepting) = self.listener.lock().take() else { return };
        accepting.abort();
        let _aborted = accepting.await;
        self.cut();
    }

    /// Closes the connections that are open now.
    pub fn cut(&self) {
        std::mem::take(&mut *self.path.cut.lock()).cancel();
    }

    pub fn resume(&self) {
        self.path.silent.send_replace(false);
        self.listener.lock().get_or_insert_with(|| {
            let (listener, path) = (bound(self.socket_address()).listen(1024).unwrap(), self.path.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    path.accepted.fetch_add(1, Ordering::SeqCst);
                    let (path, cut) = (path.clone(), path.cut.lock().clone());
                    tokio::spawn(async move {
                        cut.run_until_cancelled(path.connect(client)).await;
                        path.closed.fetch_add(1, Ordering::SeqCst);
                    });
                }
            }))
        });
    }

    pub fn open_connections(&self) -> usize {
        let closed = self.path.closed.load(Ordering::SeqCst);
        self.accepted_connections() - closed
    }

    /// How many connections it has accepted in all.
    pub fn accepted_connections(&self) -> usize {
        self.path.accepted.load(Ordering::SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
    }
}

impl Path {
    async fn connect(&self, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(&self.upstream).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            closed = self.carry(from_client, to_server) => closed,
            closed = self.carry(from_server, to_client) => closed,
        }
    }

    /// Ends once `from` has closed, and all that it wrote has arrived.
    async fn carry(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let (departures, mut arrivals) = mpsc::channel::<(Instant, Vec<u8>)>(PIECES_IN_FLIGHT);
        let read = async move {
            let mut buffer = vec![0; PIECE_BYTES];
            while let Ok(len @ 1..) = from.read(&mut buffer).await {
                let due = Instant::now() + *self.one_way.lock();
                drop(departures.send((due, buffer[..len].to_vec())).await);
            }
            Ok(())
        };
        let write = async {
            let mut silent = self.silent.subscribe();
            loop {
                let piece = arrivals.recv().await;
                if let Some((due, _)) = piece.as_ref().filter(|(due, _)| *due > Instant::now()) {
                    sleep_until(*due).await;
                }
                drop(silent.wait_for(|silent| !silent).await);
                let Some((_, bytes)) = piece else { return Ok(()) };
                to.write_all(&bytes).await?;
            }
        };
        tokio::try_join!(read, write).map(drop)
    }
}
