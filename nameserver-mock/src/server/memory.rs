//! Connections in memory, which tokio's paused clock cannot outrun as it does a socket.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use liftmq_remoting::simulation::{self, Connecting, Network};
use liftmq_remoting::transport::Socket;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Server;
use crate::MockClusterBuilder;

const LINK_BUFFER_BYTES: usize = 256 << 10;
/// Above RocketMQ's usual ports, and at first below those that the system hands out.
const SERVER_PORTS: RangeInclusive<u16> = 20_000..=u16::MAX;
const FIRST_CLIENT_PORT: u16 = 1 << 15;

/// The ports of one thread's clusters that open no socket.
struct Ports {
    unused: RangeInclusive<u16>,
    /// Those that settings have named, each with its cluster's `closing` token.
    named: BTreeMap<u16, CancellationToken>,
}

thread_local! {
    static PORTS: Arc<Mutex<Ports>> =
        Arc::new(Mutex::new(Ports { unused: SERVER_PORTS, named: BTreeMap::new() }));
}

/// One cluster's servers, as the clients of the thread that started it reach them.
pub(crate) struct MemoryNetwork {
    advertised: IpAddr,
    bound: IpAddr,
    /// Every port that a server has had, so that an old one refuses connections.
    servers: Mutex<BTreeMap<u16, Weak<Server>>>,
    /// Kept here, as a test can restart a server from any thread.
    ports: Arc<Mutex<Ports>>,
    connections: Arc<AtomicU16>,
    closing: CancellationToken,
}

impl MemoryNetwork {
    pub fn attach(settings: &MockClusterBuilder, closing: &CancellationToken) -> Arc<Self> {
        let network = Arc::new(Self {
            advertised: settings.advertised_ip(),
            bound: settings.bind,
            servers: Mutex::default(),
            ports: PORTS.with(Arc::clone),
            connections: Arc::default(),
            closing: closing.clone(),
        });
        simulation::attach(Arc::<Self>::downgrade(&network));
        network
    }

    /// Stands in for binding a socket. Port 0 is one that no server of this thread has had.
    ///
    /// Proxies take theirs from the top, so that the other servers' do not depend on a cargo feature.
    pub fn claim_port(&self, port: u16, is_proxy: bool) -> io::Result<u16> {
        let Ports { unused, named } = &mut *self.ports.lock();
        if port == 0 {
            let exhausted =
                || io::Error::new(io::ErrorKind::AddrNotAvailable, "this thread has used every port");
            let is_free = |port: &u16| !named.contains_key(port);
            return if is_proxy { unused.rfind(is_free) } else { unused.find(is_free) }.ok_or_else(exhausted);
        }
        let is_taken = match named.get(&port) {
            Some(owner) => !owner.is_cancelled(),
            None => SERVER_PORTS.contains(&port) && !unused.contains(&port),
        };
        if is_taken {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        named.insert(port, self.closing.clone());
        Ok(port)
    }

    /// Whether this cluster has shut down, and a later one has named the port.
    fn has_lost(&self, port: u16) -> bool {
        self.closing.is_cancelled()
            && self.ports.lock().named.get(&port).is_some_and(|owner| !owner.is_cancelled())
    }

    pub fn register(&self, port: u16, server: &Arc<Server>) {
        self.servers.lock().insert(port, Arc::downgrade(server));
    }
}

impl Network for MemoryNetwork {
    fn connect(&self, address: SocketAddr) -> Option<Connecting> {
        let ip = address.ip();
        let is_own =
            ip == self.advertised || ip == self.bound || self.bound.is_unspecified() && ip.is_loopback();
        let server = self.servers.lock().get(&address.port()).filter(|_| is_own)?.clone();
        if self.has_lost(address.port()) {
            return None;
        }
        let connections = self.connections.clone();
        Some(Box::pin(async move {
            let server = server.upgrade().ok_or(io::ErrorKind::ConnectionRefused)?;
            let client_port = FIRST_CLIENT_PORT | connections.fetch_add(1, Relaxed);
            let (clients_end, servers_end) = tokio::io::duplex(LINK_BUFFER_BYTES);
            server.accept_in_memory(
                address.port(),
                servers_end,
                (Ipv4Addr::LOCALHOST, client_port).into(),
            )?;
            Ok(Box::new(clients_end) as Box<dyn Socket>)
        }))
    }
}
