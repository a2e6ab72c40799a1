//! The public face of the proxies: their settings, and a test's handle on each.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Proxy;
use super::connection::Tls;
use crate::builder::MAX_SERVERS;
use crate::server::{Server, Service};
use crate::{MockCluster, MockClusterBuilder, MockServer, Request};

#[derive(Clone, Debug)]
pub(crate) struct ProxySettings {
    count: usize,
    port: u16,
    pub min_poll_time: Duration,
    pub min_invisible_time: Duration,
}

impl Default for ProxySettings {
    fn default() -> Self {
        let (min_poll_time, min_invisible_time) = (Duration::from_secs(5), Duration::from_secs(10));
        Self { count: 1, port: 0, min_poll_time, min_invisible_time }
    }
}

impl ProxySettings {
    pub fn check(&self) -> Result<(), String> {
        if self.count > MAX_SERVERS {
            return Err(format!("the number of proxies must be from 0 to {MAX_SERVERS}"));
        }
        Ok(())
    }
}

impl MockClusterBuilder {
    /// How many gRPC proxies to run, from 0 to 26, named `proxy-0`, `proxy-1` and so on. Default: 1.
    pub fn proxies(mut self, count: usize) -> Self {
        self.proxies.count = count;
        self
    }

    /// The first proxy's port. Default: any free one.
    pub fn proxy_port(mut self, port: u16) -> Self {
        self.proxies.port = port;
        self
    }

    /// The shortest poll and the shortest invisible time that proxies allow in a receive.
    /// Default: Apache's 5 s and 10 s.
    pub fn proxy_minimums(mut self, poll_time: Duration, invisible_time: Duration) -> Self {
        (self.proxies.min_poll_time, self.proxies.min_invisible_time) = (poll_time, invisible_time);
        self
    }
}

impl MockCluster {
    pub(crate) fn start_proxies(&mut self) -> io::Result<()> {
        let servers: Arc<[_]> = self.servers().map(|server| server.0.clone()).collect();
        let tls = Arc::new(Tls::new(self.shared.settings.advertised_ip()));
        let ProxySettings { count, port, .. } = self.shared.settings.proxies;
        for index in 0..count {
            let proxy = Arc::new(Proxy {
                shared: self.shared.clone(),
                servers: servers.clone(),
                tls: tls.clone(),
                advertised: Default::default(),
                calls: Default::default(),
                process: Default::default(),
                connections: Default::default(),
                accepted: Default::default(),
            });
            let (name, port) = (format!("proxy-{index}"), if index == 0 { port } else { 0 });
            let server = Server::start(&self.shared, name, Service::Proxy(proxy.clone()), port)?;
            self.proxies.push(MockProxy { server: MockServer(server), proxy });
        }
        Ok(())
    }

    /// The proxies' addresses joined by `;`, such as `grpc://127.0.0.1:8081`, as liftmq's clients take them.
    pub fn grpc_address(&self) -> String {
        Vec::from_iter(self.proxies.iter().map(MockProxy::grpc_address)).join(";")
    }

    /// The proxies, in the order of [`grpc_address`](Self::grpc_address).
    pub fn proxies(&self) -> &[MockProxy] {
        &self.proxies
    }

    /// The topics that the group's members behind any proxy subscribe to.
    pub(crate) fn proxied_topics(&self, group: &str) -> Vec<String> {
        let processes = self.proxies.iter().filter_map(|handle| handle.proxy.process.lock().clone());
        processes.flat_map(|process| process.subscribed_topics(group)).collect()
    }
}

/// One gRPC proxy. It also has the methods of [`MockServer`]; a stopped proxy forgets its clients'
/// settings and their open transactions.
///
/// A [`Fault`](crate::Fault) injected here meets gRPC calls. Faults on the brokers and name servers meet
/// the requests that the proxy makes for those calls.
///
/// ```
/// use liftmq_nameserver_mock::{Fault, MockCluster, RequestKind};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cluster = MockCluster::builder().proxies(2).start().await?;
/// cluster.proxies()[0].stop();
/// cluster.proxies()[1].inject(Fault::lose_reply().on(RequestKind::Send).times(1));
/// assert!(cluster.grpc_address().starts_with("grpc://127.0.0.1:"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MockProxy {
    pub(crate) server: MockServer,
    proxy: Arc<Proxy>,
}

impl MockProxy {
    /// Such as `grpc://127.0.0.1:8081`. The same port takes TLS.
    pub fn grpc_address(&self) -> String {
        format!("grpc://{}", self.address())
    }

    /// The self-signed certificate that all of the cluster's proxies present, in PEM. It is valid for
    /// `localhost` and for the address that the cluster advertises.
    pub fn certificate(&self) -> &str {
        self.proxy.tls.certificate()
    }

    /// Asks every client to connect again, as a proxy does before it leaves a load balancer.
    pub fn ask_to_reconnect(&self) {
        let process = self.proxy.process.lock().clone();
        process.inspect(|process| process.ask_to_reconnect());
    }

    /// Lists these endpoints in routes. With none it does as Apache's, which gives each host that the
    /// client names, with the proxy's own port.
    pub fn advertise(&self, endpoints: impl IntoIterator<Item = SocketAddr>) {
        *self.proxy.advertised.lock() = endpoints.into_iter().collect();
    }

    /// The latest 10,000 calls, oldest first and without their bodies. Their [fields](Request::field) are
    /// `method`, `topic`, `group`, `batch`, `grpc-timeout` and the `x-mq-` metadata, but the credentials
    /// are in `AccessKey` and `SecurityToken`.
    pub fn calls(&self) -> Vec<Request> {
        self.proxy.calls.lock().snapshot()
    }

    /// Empties the log of [`calls`](Self::calls).
    pub fn clear_calls(&self) {
        *self.proxy.calls.lock() = Default::default();
    }
}
