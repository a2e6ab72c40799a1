//! A cluster that one test starts for itself, and may configure, kill and freeze.

mod jvm;
mod replicas;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq_nameserver_mock::{MockCluster, MockClusterBuilder, MockServer};
use liftmq_remoting::transport::Dial;
use tempfile::TempDir;

use self::jvm::Jvm;
pub use self::replicas::Replication;
use crate::cluster::Access;
use crate::runner::from_script;
use crate::{BROKER_A, BROKER_B, BROKER_C, Cluster, Fixture, Relay, Target, eventually};

/// A mock with the timers that `tests/apache/rocketmq` gives its brokers.
pub(crate) fn mock_like_apache() -> MockClusterBuilder {
    MockCluster::builder()
        .delay_levels([Duration::from_secs(1); 18])
        .transaction_check_interval(Duration::from_millis(500))
        .proxy_minimums(Duration::from_millis(500), Duration::from_secs(1))
}

/// The argument of a test that starts its own cluster: by default, a name server and [`BROKER_A`].
///
/// The `apache_` methods do nothing on the mock, and [`mock`](Self::mock) nothing on Apache.
pub struct Setup {
    target: Target,
    test: &'static str,
    name_servers: usize,
    brokers: usize,
    proxies: usize,
    is_ipv6: bool,
    access: Access,
    mock: MockClusterBuilder,
    name_server_settings: Vec<String>,
    proxy_settings: Vec<String>,
    broker_settings: Vec<String>,
    broker_files: Vec<(String, String)>,
}

impl Fixture for Setup {
    async fn prepare(target: Target, test: &'static str) -> Self {
        Self::new(target, test)
    }
}

impl Setup {
    fn new(target: Target, test: &'static str) -> Self {
        Self {
            target,
            test,
            name_servers: 1,
            brokers: 1,
            proxies: 0,
            is_ipv6: false,
            access: Access::default(),
            mock: mock_like_apache(),
            name_server_settings: Vec::new(),
            proxy_settings: Vec::new(),
            broker_settings: Vec::new(),
            broker_files: Vec::new(),
        }
    }

    /// A fresh set-up of the same kind, for a test that needs two clusters.
    pub fn another(&self) -> Self {
        Self::new(self.target.clone(), self.test)
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Their labels are `namesrv-0`, `namesrv-1` and so on.
    pub fn name_servers(self, count: usize) -> Self {
        Self { name_servers: count, ..self }
    }

    /// Up to three. Their labels are their names.
    pub fn brokers(self, count: usize) -> Self {
        Self { brokers: count, ..self }
    }

    /// None by default. Their labels are `proxy-0`, `proxy-1` and so on.
    pub fn proxies(self, count: usize) -> Self {
        Self { proxies: count, ..self }
    }

    /// Runs the servers on `::1`.
    pub fn ipv6(self) -> Self {
        Self { is_ipv6: true, ..self }
            .mock(|mock| mock.bind(std::net::Ipv6Addr::LOCALHOST.into()))
            .apache_name_server(["bindAddress=::1"])
            .apache_broker(["bindAddress=::1", "brokerIP1=::1", "brokerIP2=::1"])
    }

    pub fn mock(mut self, amend: impl FnOnce(MockClusterBuilder) -> MockClusterBuilder) -> Self {
        self.mock = amend(self.mock);
        self
    }

    /// Adds `key=value` settings or `-D` flags to every broker.
    pub fn apache_broker(mut self, settings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.broker_settings.extend(settings.into_iter().map(Into::into));
        self
    }

    pub fn apache_name_server(mut self, settings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.name_server_settings.extend(settings.into_iter().map(Into::into));
        self
    }

    pub fn apache_proxy(mut self, settings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.proxy_settings.extend(settings.into_iter().map(Into::into));
        self
    }

    /// Puts a file, such as `plain_acl.yml`, in every broker's `conf/`.
    pub fn apache_broker_file(mut self, name: &str, contents: &str) -> Self {
        self.broker_files.push((name.into(), contents.into()));
        self
    }

    /// What the harness and `mqadmin` sign with. It does not turn ACL on.
    pub fn credentials(mut self, key: &str, secret: &str) -> Self {
        self.access.credentials = Some((key.into(), secret.into()));
        self
    }

    /// How the harness connects, for servers that insist on TLS.
    pub fn dial(mut self, dial: Arc<dyn Dial>) -> Self {
        self.access.dial = dial;
        self
    }

    /// Returns once every broker is registered.
    pub async fn start(self) -> OwnCluster {
        let Self { target, test, access, broker_settings, broker_files, .. } = self;
        let mut jvms = BTreeMap::new();
        if target.is_mock() {
            let mock = self.mock.name_servers(self.name_servers).brokers(self.brokers).proxies(self.proxies);
            let mock = mock.start().await.expect("the mock starts");
            let cluster = Cluster::new(target, test, mock.name_server(), access, Some(mock));
            return OwnCluster {
                cluster,
                jvms,
                broker_settings,
                broker_files,
                controller: None,
                scratch: None,
            };
        }

        let scratch =
            TempDir::new_in(from_script("LIFTMQ_APACHE_SCRATCH")).expect("there is a scratch folder");
        for label in (0..self.name_servers).map(|index| format!("namesrv-{index}")) {
            let jvm =
                Jvm::name_server(target.version(), scratch.path().join(&label), &self.name_server_settings);
            jvms.insert(label, jvm);
        }
        for jvm in jvms.values_mut() {
            jvm.await_boot().await;
        }
        let address = |jvm: &Jvm| if self.is_ipv6 { format!("[::1]:{}", jvm.port) } else { jvm.address() };
        let name_server = jvms.values().map(address).collect::<Vec<_>>().join(";");
        let cluster = Cluster::new(target, test, name_server, access, None);
        let mut own = OwnCluster {
            cluster,
            jvms,
            broker_settings,
            broker_files,
            controller: None,
            scratch: Some(scratch),
        };
        let brokers = &[BROKER_A, BROKER_B, BROKER_C][..self.brokers];
        brokers.iter().for_each(|name| own.spawn_broker(name, name, &[]));
        for name in brokers {
            own.await_ready(name).await;
        }
        let proxies = Vec::from_iter((0..self.proxies).map(|index| format!("proxy-{index}")));
        let settings = Vec::from_iter(self.proxy_settings.iter().map(String::as_str));
        proxies.iter().for_each(|label| own.spawn_proxy(label, &settings));
        for label in &proxies {
            own.await_ready(label).await;
        }
        own
    }
}

/// A test's own cluster. It dereferences to [`Cluster`], and its servers are killed when it drops.
pub struct OwnCluster {
    cluster: Cluster,
    jvms: BTreeMap<String, Jvm>,
    broker_settings: Vec<String>,
    broker_files: Vec<(String, String)>,
    controller: Option<String>,
    /// After `jvms`, so that it is deleted after they are killed.
    scratch: Option<TempDir>,
}

impl std::ops::Deref for OwnCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl OwnCluster {
    /// SIGKILL. The server's data stays.
    pub async fn kill(&mut self, label: &str) {
        if self.target().is_mock() {
            let server = self.mock_server(label);
            server.stop();
            // A mock can be back before the observer has noticed that its connection is dead.
            self.hang_up(&server.address().to_string());
        } else {
            self.jvm(label).process.kill().await;
        }
    }

    /// Starts a killed server again on its port and data, and waits until it serves.
    ///
    /// An Apache name server is empty until its brokers next register, within 30 s.
    pub async fn restart(&mut self, label: &str) {
        if self.target().is_mock() {
            self.mock_server(label).restart().expect("the server restarts");
        } else {
            self.jvm(label).respawn();
            self.await_ready(label).await;
        }
    }

    /// SIGSTOP: its connections stay open, and nothing is answered.
    pub async fn freeze(&mut self, label: &str) {
        if self.target().is_mock() {
            self.mock_server(label).silence();
        } else {
            self.jvm(label).process.signal("STOP").await;
        }
    }

    /// SIGCONT.
    pub async fn thaw(&mut self, label: &str) {
        if self.target().is_mock() {
            self.mock_server(label).resume();
        } else {
            self.jvm(label).process.signal("CONT").await;
        }
    }

    /// Starts one more Apache broker and returns its address. A replica has its master's `name`, a
    /// label of its own, and settings such as `brokerId=1`.
    pub async fn add_broker(&mut self, label: &str, name: &str, settings: &[&str]) -> String {
        self.spawn_broker(label, name, settings);
        self.await_ready(label).await;
        self.jvm(label).address()
    }

    /// Starts a 5.x proxy, labelled `proxy`, and returns what to give clients as their name server.
    pub async fn add_proxy(&mut self, settings: &[&str]) -> String {
        self.spawn_proxy("proxy", settings);
        self.await_ready("proxy").await;
        self.jvm("proxy").address()
    }

    /// The gRPC address of one of [`Setup::proxies`], such as `grpc://127.0.0.1:8081`.
    pub fn proxy_address(&self, label: &str) -> String {
        if self.target().is_mock() {
            format!("grpc://{}", self.mock_server(label).address())
        } else {
            format!("grpc://127.0.0.1:{}", self.jvms[label].port + 1)
        }
    }

    /// That of `proxy-0`.
    pub fn grpc_address(&self) -> String {
        self.proxy_address("proxy-0")
    }

    /// A new port in front of `proxy-0`.
    pub fn grpc_relay(&self) -> Relay {
        Relay::to(&self.grpc_address())
    }

    /// The Apache server with this label.
    pub fn process(&mut self, label: &str) -> &mut crate::Process {
        &mut self.jvm(label).process
    }

    /// The folder with an Apache server's `conf/`, `logs/` and `store/`.
    pub fn home(&self, label: &str) -> std::path::PathBuf {
        self.scratch.as_ref().expect("this test runs on Apache").path().join(label)
    }

    pub(crate) fn mock_server(&self, label: &str) -> MockServer {
        if let Some(proxy) = self.mock().proxies().iter().find(|proxy| proxy.name() == label) {
            return MockServer::clone(proxy);
        }
        match label.strip_prefix("namesrv-").and_then(|index| index.parse::<usize>().ok()) {
            Some(index) => MockServer::clone(&self.mock().name_servers()[index]),
            None => MockServer::clone(&self.mock().broker(label)),
        }
    }

    fn jvm(&mut self, label: &str) -> &mut Jvm {
        self.jvms.get_mut(label).unwrap_or_else(|| panic!("no Apache server is labelled {label}"))
    }

    fn spawn_broker(&mut self, label: &str, name: &str, settings: &[&str]) {
        let home = self.home(label);
        std::fs::create_dir_all(home.join("conf")).unwrap();
        for (file, contents) in &self.broker_files {
            std::fs::write(home.join("conf").join(file), contents).unwrap();
        }
        let settings: Vec<_> =
            self.broker_settings.iter().map(String::as_str).chain(settings.to_vec()).collect();
        let jvm = Jvm::broker(self.target().version(), home, name, self.name_server(), &settings);
        self.jvms.insert(label.into(), jvm);
    }

    fn spawn_proxy(&mut self, label: &str, settings: &[&str]) {
        let jvm = Jvm::proxy(self.target().version(), self.home(label), self.name_server(), settings);
        self.jvms.insert(label.into(), jvm);
    }

    async fn await_ready(&mut self, label: &str) {
        self.jvm(label).await_boot().await;
        if label.starts_with("namesrv-") || label.starts_with("proxy") {
            return;
        }
        let port = format!(":{}", self.jvm(label).port);
        eventually(&format!("{label} registers"), async || {
            let brokers = self.broker_table().await.into_values();
            brokers
                .flat_map(|broker| broker.broker_addrs.into_values())
                .any(|address| address.ends_with(&port))
        })
        .await;
    }
}
