//! One listening port and its connections, for a name server, a broker or a proxy.

mod call;
mod memory;
mod session;
mod socket;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use liftmq_remoting::transport::{Connection, Endpoint, Socket};
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::net::{TcpListener, TcpSocket};

pub(crate) use call::{Call, Link, Peer, Refusal, decoded, json_reply};
pub(crate) use memory::MemoryNetwork;
use session::Session;
use socket::{FaultySocket, Gate};

use crate::broker::{Broker, Role};
use crate::fault::Effect;
use crate::name_server::NameServer;
use crate::shared::Shared;
use crate::{Fault, Request};

const BACKLOG: u32 = 1024;
/// Accepting fails while the process is out of file descriptors, and would then spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) enum Service {
    NameServer(Arc<NameServer>),
    Broker(Arc<Broker>, Role),
    #[cfg(feature = "grpc")]
    Proxy(Arc<crate::proxy::Proxy>),
}

/// What a test has done to one server.
pub(crate) struct Conditions {
    pub server: Arc<str>,
    pub shared: Arc<Shared>,
    pub gate: Gate,
    pub faults: Mutex<Vec<Fault>>,
    /// Requests and replies that faults are holding back.
    delayed: AtomicUsize,
}

impl Conditions {
    /// The effect of the first injected fault that meets the request.
    pub fn strike(&self, request: &Request) -> Option<Effect> {
        let mut faults = self.faults.lock();
        faults.retain(|fault| !fault.is_used_up());
        faults.iter_mut().find_map(|fault| fault.strike(request))
    }
}

pub(crate) struct Server {
    pub conditions: Arc<Conditions>,
    service: Service,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    port: u16,
    /// Counts its starts.
    life: u64,
    is_running: bool,
    /// Held here rather than by the accepting task, so that `stop` closes it before returning.
    listener: Option<TcpListener>,
    /// Keeps a stopped server's port from being handed to another test.
    reservation: Option<TcpSocket>,
    /// Its earlier ports, if a [`MemoryNetwork`] refuses connections to them and would hide a new owner.
    old_reservations: Vec<TcpSocket>,
    acceptor: Option<Waker>,
    connections: BTreeMap<u64, Connection>,
}

impl Server {
    pub fn start(shared: &Arc<Shared>, name: String, service: Service, port: u16) -> io::Result<Arc<Self>> {
        let conditions = Conditions {
            server: name.into(),
            shared: shared.clone(),
            gate: Gate::default(),
            faults: Mutex::default(),
            delayed: AtomicUsize::new(0),
        };
        let server = Arc::new(Self { conditions: Arc::new(conditions), service, state: Mutex::default() });
        server.restart(port)?;
        if !shared.settings.in_memory {
            shared.spawn(server.clone().accept_forever());
        }
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.conditions.shared.settings.advertised_ip(), self.state.lock().port)
    }

    pub fn is_running(&self) -> bool {
        self.life().is_some()
    }

    /// Different after each restart, and `None` while it is stopped.
    fn life(&self) -> Option<u64> {
        let state = self.state.lock();
        state.is_running.then_some(state.life)
    }

    pub fn connection_count(&self) -> usize {
        #[cfg(feature = "grpc")]
        if let Service::Proxy(proxy) = &self.service {
            return proxy.connection_count();
        }
        self.state.lock().connections.len()
    }

    pub fn is_replica(&self) -> bool {
        matches!(self.service, Service::Broker(_, Role::Replica))
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        (state.listener, state.reservation) = (None, None);
        let was_running = std::mem::take(&mut state.is_running);
        state.reservation = self.reserve(state.port);
        drop(state);
        #[cfg(feature = "grpc")]
        if let Service::Proxy(proxy) = &self.service {
            proxy.stop();
        }
        self.disconnect_clients();
        if was_running && let Service::Broker(broker, role) = &self.service {
            broker.lock().stopped(*role);
        }
    }

    pub fn restart(self: &Arc<Self>, port: u16) -> io::Result<()> {
        self.stop();
        self.listen(port)
    }

    /// Starts it, or moves it with its connections if it runs.
    ///
    /// Port 0 is any but the present one, which stays bound until the new one is.
    pub fn listen(self: &Arc<Self>, port: u16) -> io::Result<()> {
        let Conditions { shared, server: name, gate, .. } = &*self.conditions;
        let mut state = self.state.lock();
        if shared.closing.is_cancelled() {
            return Err(io::Error::other(format!("cannot restart {name}: the cluster has shut down")));
        }
        let old_port = state.port;
        (state.port, state.listener) = self.open(port, old_port).map_err(|error| {
            let address = SocketAddr::new(shared.settings.bind, port);
            io::Error::new(error.kind(), format!("{name} cannot listen on {address}: {error}"))
        })?;
        state.reservation = None;
        if let Some(network) = &shared.network {
            network.register(state.port, self);
            if state.port != old_port {
                state.old_reservations.extend(self.reserve(old_port));
            }
        }
        if !std::mem::replace(&mut state.is_running, true) {
            state.life += 1;
            gate.open();
        }
        if let Service::Broker(broker, role) = &self.service {
            broker.lock().started(*role, SocketAddr::new(shared.settings.advertised_ip(), state.port));
        }
        if let Some(acceptor) = state.acceptor.take() {
            acceptor.wake();
        }
        Ok(())
    }

    /// The port that it gets, and a listener unless the cluster opens no socket.
    fn open(&self, port: u16, old_port: u16) -> io::Result<(u16, Option<TcpListener>)> {
        let shared = &self.conditions.shared;
        let is_proxy = !matches!(self.service, Service::NameServer(_) | Service::Broker(..));
        match shared.network.as_ref().filter(|_| shared.settings.in_memory) {
            Some(_) if port != 0 && port == old_port => Ok((port, None)),
            Some(network) => Ok((network.claim_port(port, is_proxy)?, None)),
            None => {
                let _runtime = shared.runtime.enter();
                let listener = self.bind(port)?.listen(BACKLOG)?;
                Ok((listener.local_addr()?.port(), Some(listener)))
            }
        }
    }

    fn reserve(&self, port: u16) -> Option<TcpSocket> {
        let shared = &self.conditions.shared;
        let is_needed = port != 0 && !shared.settings.in_memory && !shared.closing.is_cancelled();
        // Only Linux refuses connections to a port that is bound but not listening.
        if cfg!(target_os = "linux") && is_needed { self.bind(port).ok() } else { None }
    }

    pub fn disconnect_clients(&self) {
        #[cfg(feature = "grpc")]
        if let Service::Proxy(proxy) = &self.service {
            proxy.disconnect_clients();
        }
        let connections = std::mem::take(&mut self.state.lock().connections);
        connections.values().for_each(Connection::close);
        connections.values().for_each(|connection| self.forget(connection));
    }

    fn forget(&self, connection: &Connection) {
        self.state.lock().connections.remove(&connection.id());
        if let Service::Broker(broker, role) = &self.service {
            broker.lock().disconnected(*role, connection.id());
        }
    }

    fn bind(&self, port: u16) -> io::Result<TcpSocket> {
        let ip = self.conditions.shared.settings.bind;
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this option would let two servers share a port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(SocketAddr::new(ip, port))?;
        Ok(socket)
    }

    async fn accept_forever(self: Arc<Self>) {
        loop {
            if poll_fn(|cx| self.poll_accept(cx)).await.is_err() {
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }

    fn poll_accept(self: &Arc<Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        state.acceptor = Some(cx.waker().clone());
        let Some(listener) = &state.listener else { return Poll::Pending };
        listener.poll_accept(cx).map_ok(|(stream, client)| {
            // It fails only on a socket that is already closed, which the first read reports.
            drop(stream.set_nodelay(true));
            self.serve(&mut state, stream, client);
        })
    }

    pub fn accept_in_memory(
        self: &Arc<Self>,
        port: u16,
        stream: DuplexStream,
        client: SocketAddr,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        if !state.is_running || state.port != port {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let _runtime = self.conditions.shared.runtime.enter();
        self.serve(&mut state, stream, client);
        Ok(())
    }

    fn serve(self: &Arc<Self>, state: &mut State, stream: impl Socket, client: SocketAddr) {
        let client = SocketAddr::new(client.ip().to_canonical(), client.port());
        let link = Arc::new(Link::new(self.conditions.clone(), client));
        let socket = FaultySocket::new(stream, link.clone());
        #[cfg(feature = "grpc")]
        if let Service::Proxy(proxy) = &self.service {
            return proxy.accept(Box::new(socket), link, state.port);
        }
        let session = Session { server: self.clone(), link };
        let endpoint =
            Endpoint { tasks: self.conditions.shared.tasks.clone(), ..Endpoint::new(Arc::new(session)) };
        let connection = endpoint.accept(socket, client.to_string().into());
        state.connections.insert(connection.id(), connection);
    }
}
