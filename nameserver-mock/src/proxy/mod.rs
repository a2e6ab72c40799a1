//! A gRPC proxy. Like Apache's in cluster mode, it is a remoting client of the name servers and brokers.

mod backend;
mod call;
mod check;
mod clients;
mod connection;
mod handle;
mod leases;
mod lite;
mod message;
mod receive;
mod routes;
mod send;
mod settings;
mod stream;
mod transactions;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use handle::MockProxy;
pub(crate) use handle::ProxySettings;
use liftmq_remoting::grpc::{Status, status};
use liftmq_remoting::transport::Socket;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::request::RequestLog;
use crate::server::{Link, Server};
use crate::shared::Shared;

/// The bytes that the calls in progress may hold together.
const CALL_BUDGET: usize = 256 << 20;
/// A status can quote a request.
const MAX_STATUS_CHARS: usize = 2048;

type Answer<T = ()> = Result<T, Status>;

fn refusal(code: i32, text: impl AsRef<str>) -> Status {
    Status::new(code, text.as_ref().chars().take(MAX_STATUS_CHARS).collect::<String>())
}

/// Apache's status for any failure that it has no code for.
fn internal(text: impl AsRef<str>) -> Status {
    refusal(status::INTERNAL_SERVER_ERROR, text)
}

fn ok() -> Option<Status> {
    Some(Status::new(status::OK, "OK"))
}

/// What outlasts a restart.
pub(crate) struct Proxy {
    shared: Arc<Shared>,
    /// The name servers and brokers.
    servers: Arc<[Arc<Server>]>,
    tls: Arc<connection::Tls>,
    advertised: Mutex<Vec<SocketAddr>>,
    calls: Mutex<RequestLog>,
    /// Made for the first connection after a start, so that an unused proxy costs nothing.
    process: Mutex<Option<Arc<Process>>>,
    /// What closes each connection, by its number.
    connections: Mutex<BTreeMap<usize, CancellationToken>>,
    accepted: AtomicUsize,
}

/// What a killed proxy forgets.
struct Process {
    shared: Arc<Shared>,
    stopped: CancellationToken,
    budget: Arc<Semaphore>,
    backend: backend::Backend,
    clients: Mutex<clients::Clients>,
    transactions: Mutex<transactions::Transactions>,
    /// Stands in for the real proxy's random choices.
    turn: AtomicUsize,
}

impl Proxy {
    pub fn accept(self: &Arc<Self>, socket: Box<dyn Socket>, link: Arc<Link>, port: u16) {
        let process = self.process.lock().get_or_insert_with(|| Process::start(self)).clone();
        let (number, hang_up) = (self.accepted.fetch_add(1, Relaxed), CancellationToken::new());
        self.connections.lock().insert(number, hang_up.clone());
        let (proxy, replied) = (self.clone(), Default::default());
        let connection = Arc::new(connection::Connection { proxy, process, link, port, hang_up, replied });
        connection.process.clone().spawn(async move {
            tokio::select! {
                biased;
                () = connection.hang_up.cancelled() => {}
                _closed = connection.serve(socket) => {}
            }
            connection.proxy.connections.lock().remove(&number);
        });
    }

    pub fn connection_count(&self) -> usize {
        self.connections.lock().len()
    }

    pub fn disconnect_clients(&self) {
        std::mem::take(&mut *self.connections.lock()).values().for_each(CancellationToken::cancel);
    }

    pub fn stop(&self) {
        let process = self.process.lock().take();
        if let Some(process) = process {
            process.stopped.cancel();
            process.backend.close();
        }
    }
}

impl Process {
    fn start(proxy: &Proxy) -> Arc<Self> {
        Arc::new_cyclic(|process| Self {
            shared: proxy.shared.clone(),
            stopped: CancellationToken::new(),
            budget: Arc::new(Semaphore::new(CALL_BUDGET)),
            backend: backend::Backend::new(proxy, process.clone()),
            clients: Mutex::default(),
            transactions: Mutex::default(),
            turn: AtomicUsize::new(0),
        })
    }

    /// Runs a task that takes no further step once the proxy is stopped.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let (stopped, task) = (self.stopped.clone(), Box::pin(task));
        self.shared.spawn(async move {
            tokio::select! {
                biased;
                () = stopped.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// One of `choices`, and another the next time.
    fn pick<'a, T>(&self, choices: &'a [T]) -> Option<&'a T> {
        choices.get(self.turn.fetch_add(1, Relaxed).checked_rem(choices.len())?)
    }
}
