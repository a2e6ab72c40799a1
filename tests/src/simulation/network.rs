//! The network between the clients and the mock: distance, bandwidth, partitions and half-open connections.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use liftmq::{Lookup, Resolver};
use liftmq_remoting::simulation::{self, Connecting};
use liftmq_remoting::transport::Socket;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

/// The bytes that may be on their way in one direction, beyond which the sender has to wait.
const WINDOW: usize = 256 * 1024;
const SOCKET_BUFFER: usize = 64 * 1024;
const CLOCK_GRAIN: Duration = Duration::from_millis(1);

/// One client process. It dials every server at an IP address of its own, which tells the network who it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(pub u8);

impl Resolver for Host {
    fn resolve<'a>(&'a self, _: &'a str, port: u16) -> Lookup<'a, SocketAddr> {
        Box::pin(std::future::ready(Ok(vec![(Ipv4Addr::new(127, 1, 0, self.0), port).into()])))
    }
}

/// The connections between a host and a server's port. `None` stands for any.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub host: Option<Host>,
    pub port: Option<u16>,
}

impl Path {
    fn has(&self, link: &Link) -> bool {
        self.host.is_none_or(|host| host == link.host) && self.port.is_none_or(|port| port == link.port)
    }
}

struct Link {
    host: Host,
    port: u16,
    /// From then on it carries nothing, not even the news that one end has closed it.
    severed: CancellationToken,
    reset: CancellationToken,
}

pub struct Network {
    this: Weak<Self>,
    round_trip: Duration,
    bytes_per_second: u64,
    links: Mutex<Vec<Weak<Link>>>,
    partitions: Mutex<Vec<Path>>,
    killed: Mutex<Vec<Host>>,
    healed: Notify,
}

impl Network {
    pub fn attach(round_trip: Duration, bytes_per_second: u64) -> Arc<Self> {
        let (links, partitions, killed, healed) = Default::default();
        let network = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            round_trip,
            bytes_per_second,
            links,
            partitions,
            killed,
            healed,
        });
        simulation::attach(network.this.clone());
        network
    }

    fn links(&self, path: Path) -> Vec<Arc<Link>> {
        self.links.lock().iter().filter_map(Weak::upgrade).filter(|link| path.has(link)).collect()
    }

    /// Holds all bytes and new connections until [`heal`](Self::heal), as TCP would retry them.
    pub fn partition(&self, path: Path) {
        self.partitions.lock().push(path);
    }

    /// Leaves the present connections half-open for good, as a firewall that forgets them does.
    pub fn sever(&self, path: Path) {
        self.links(path).iter().for_each(|link| link.severed.cancel());
    }

    /// The host's connections close, and it opens no more.
    pub fn kill(&self, host: Host) {
        self.killed.lock().push(host);
        self.links(Path { host: Some(host), port: None }).iter().for_each(|link| link.reset.cancel());
    }

    pub fn is_killed(&self, host: Host) -> bool {
        self.killed.lock().contains(&host)
    }

    pub fn heal(&self) {
        self.partitions.lock().clear();
        self.healed.notify_waiters();
    }

    /// Ends even the half-open connections.
    pub fn close(&self) {
        self.heal();
        self.links(Path { host: None, port: None }).iter().for_each(|link| link.reset.cancel());
    }

    async fn passage(&self, link: &Link) {
        while self.partitions.lock().iter().any(|path| path.has(link)) {
            self.healed.notified().await;
        }
    }

    async fn open(self: Arc<Self>, link: Link) -> io::Result<Box<dyn Socket>> {
        self.passage(&link).await;
        sleep(self.round_trip).await;
        let connecting = simulation::connect((Ipv4Addr::LOCALHOST, link.port).into());
        let server =
            connecting.filter(|_| !self.is_killed(link.host)).ok_or(io::ErrorKind::ConnectionRefused)?;
        let (server, link) = (server.await?, Arc::new(link));
        let mut links = self.links.lock();
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&link));
        let (client, near) = tokio::io::duplex(SOCKET_BUFFER);
        tokio::spawn(self.clone().relay(link, near, server));
        Ok(Box::new(client))
    }

    async fn relay(self: Arc<Self>, link: Arc<Link>, client: impl Socket, server: impl Socket) {
        let (mut from_client, mut to_client) = tokio::io::split(client);
        let (mut from_server, mut to_server) = tokio::io::split(server);
        tokio::select! {
            biased;
            () = link.severed.cancelled() => {}
            () = link.reset.cancelled() => return self.passage(&link).await,
            _ = self.carry(&link, &mut from_client, &mut to_server) => return,
            _ = self.carry(&link, &mut from_server, &mut to_client) => return,
        }
        // Each end stays open until it gives up by itself.
        tokio::join!(discard(&mut from_client), discard(&mut from_server));
    }

    /// Ends once the closing of `from` has crossed the network too.
    async fn carry(
        &self,
        link: &Link,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut flight = VecDeque::<(Instant, Vec<u8>)>::new();
        let (mut buffer, mut bytes, mut free_at, mut is_open) = (vec![0; 8192], 0, Instant::now(), true);
        loop {
            let due = flight.front().map(|(due, _)| *due);
            let arrival = async {
                match due {
                    Some(due) if due < Instant::now() + CLOCK_GRAIN => {}
                    Some(due) => sleep_until(due).await,
                    None => std::future::pending().await,
                }
                self.passage(link).await;
            };
            tokio::select! {
                biased;
                () = arrival => {
                    let (_, piece) = flight.pop_front().expect("it was due");
                    if piece.is_empty() {
                        return Ok(());
                    }
                    bytes -= piece.len();
                    to.write_all(&piece).await?;
                }
                len = from.read(&mut buffer), if is_open && bytes < WINDOW => {
                    let len = len?;
                    let sending = Duration::from_nanos(len as u64 * 1_000_000_000 / self.bytes_per_second);
                    free_at = free_at.max(Instant::now()) + sending;
                    flight.push_back((free_at + self.round_trip / 2, buffer[..len].to_vec()));
                    (bytes, is_open) = (bytes + len, len > 0);
                }
            }
        }
    }
}

async fn discard(from: &mut (impl AsyncRead + Unpin)) {
    let _closed = tokio::io::copy(from, &mut tokio::io::sink()).await;
}

impl simulation::Network for Network {
    fn connect(&self, address: SocketAddr) -> Option<Connecting> {
        let IpAddr::V4(ip) = address.ip() else { return None };
        let [127, 1, 0, host] = ip.octets() else { return None };
        let (severed, reset) = Default::default();
        Some(Box::pin(self.this.upgrade()?.open(Link {
            host: Host(host),
            port: address.port(),
            severed,
            reset,
        })))
    }
}
