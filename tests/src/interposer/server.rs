//! The port that stands for one server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering};

use liftmq_remoting::protocol::Frame;
use parking_lot::Mutex;
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::relay::{self, Link};
use super::{Exchange, RuleBuilder, Shared};
use crate::{eventually, eventually_some};

const NAME_SERVER_PREFIX: &str = "namesrv@";

/// The front of one name server or broker.
#[derive(Clone)]
pub struct Server(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub shared: Arc<Shared>,
    pub name: String,
    pub upstream: Mutex<String>,
    pub silent: watch::Sender<bool>,
    pub links: Mutex<Vec<Arc<Link>>>,
    /// Bound but never listening, so that nobody else gets the port while connections are refused.
    reservation: TcpSocket,
    listener: Mutex<Option<JoinHandle<Option<()>>>>,
    accepted: AtomicU64,
}

pub(crate) fn bound(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().expect("there is a socket");
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).expect("the port is free");
    socket
}

impl Server {
    pub(super) fn open(shared: &Arc<Shared>, name: String, upstream: &str) -> Self {
        Self::open_as(shared, |_| name, upstream)
    }

    pub(super) fn open_name_server(shared: &Arc<Shared>, upstream: &str) -> Self {
        Self::open_as(shared, |address| format!("{NAME_SERVER_PREFIX}{address}"), upstream)
    }

    fn open_as(shared: &Arc<Shared>, name: impl FnOnce(SocketAddr) -> String, upstream: &str) -> Self {
        let reservation = bound(([127, 0, 0, 1], 0).into());
        let server = Self(Arc::new(Inner {
            shared: shared.clone(),
            name: name(reservation.local_addr().expect("it is bound")),
            upstream: Mutex::new(upstream.into()),
            silent: watch::Sender::new(false),
            links: Mutex::default(),
            reservation,
            listener: Mutex::default(),
            accepted: AtomicU64::new(0),
        }));
        server.resume();
        server
    }

    pub(super) fn is_name_server(&self) -> bool {
        self.0.name.starts_with(NAME_SERVER_PREFIX)
    }

    pub(super) fn point_at(&self, upstream: &str) {
        upstream.clone_into(&mut self.0.upstream.lock());
    }

    pub fn socket_address(&self) -> SocketAddr {
        self.0.reservation.local_addr().expect("it is bound")
    }

    pub fn address(&self) -> String {
        self.socket_address().to_string()
    }

    /// Starts a rule for these request codes on this server. No codes means all.
    pub fn on(&self, codes: impl IntoIterator<Item = i32>) -> RuleBuilder {
        RuleBuilder::new(self.0.shared.clone(), Some(self.0.name.clone()), codes)
    }

    /// The requests with these codes, in order of arrival. No codes means all.
    pub fn requests(&self, codes: impl IntoIterator<Item = i32>) -> Vec<Exchange> {
        self.0.shared.log.lock().select(Some(&self.0.name), codes)
    }

    /// Like a frozen process: it accepts connections but reads and writes nothing until resumed.
    ///
    /// To log the requests and never deliver them, use `on([]).swallow()`.
    pub fn silence(&self) {
        self.0.silent.send_replace(true);
    }

    /// Like a dead process: it closes its connections and refuses new ones until resumed.
    pub async fn refuse(&self) {
        let listener = self.0.listener.lock().take();
        if let Some(listener) = listener {
            listener.abort();
            let _cancelled = listener.await;
        }
        self.cut();
    }

    /// Closes the connections that are open now.
    pub fn cut(&self) {
        self.0.links.lock().drain(..).for_each(|link| link.cut.cancel());
    }

    /// Ends [`silence`](Self::silence) and [`refuse`](Self::refuse).
    pub fn resume(&self) {
        self.0.silent.send_replace(false);
        self.0.listener.lock().get_or_insert_with(|| {
            let listener = bound(self.socket_address()).listen(1024).expect("the port is ours");
            let server = self.clone();
            tokio::spawn(self.0.shared.closed.clone().run_until_cancelled_owned(async move {
                loop {
                    let (client, _) = listener.accept().await.expect("the connection is accepted");
                    relay::start(&server, server.0.accepted.fetch_add(1, Ordering::Relaxed) + 1, client);
                }
            }))
        });
    }

    pub fn open_connections(&self) -> usize {
        self.0.links.lock().len()
    }

    /// How many connections it has accepted in all.
    pub fn accepted_connections(&self) -> u64 {
        self.0.accepted.load(Ordering::Relaxed)
    }

    /// Sends a oneway request to every connected client, as if from the server. Waits for one.
    pub async fn inject(&self, mut request: Frame) {
        request.header.mark_oneway();
        self.await_client().await;
        self.0.links.lock().iter().for_each(|link| link.to_client.send(&request));
    }

    /// Sends bytes as they are to every connected client. Waits for one.
    pub async fn inject_bytes(&self, bytes: &[u8]) {
        self.await_client().await;
        self.0.links.lock().iter().for_each(|link| link.to_client.send_bytes(bytes.to_vec()));
    }

    /// Sends a request to the newest client, as if from the server, and returns the reply.
    pub async fn ask(&self, mut request: Frame) -> Frame {
        // Servers count upwards, so these never meet theirs.
        static NEXT_OPAQUE: AtomicI32 = AtomicI32::new(-1);
        request.header.opaque = NEXT_OPAQUE.fetch_sub(1, Ordering::Relaxed);
        let link = eventually_some("a client connects", async || self.0.links.lock().last().cloned()).await;
        crate::within("the client replies", link.ask(&request)).await.expect("the client stays connected")
    }

    async fn await_client(&self) {
        eventually("a client connects", async || self.open_connections() > 0).await;
    }
}
