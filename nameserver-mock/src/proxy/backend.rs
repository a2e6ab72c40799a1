//! The proxy's requests to name servers and brokers, and what it remembers of their answers.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use liftmq_remoting::grpc::{Status, status};
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, code, signing};
use liftmq_remoting::transport::*;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Answer, Process, Proxy, internal, refusal};
use crate::server::Server;

/// How long a broker has for anything but a pop.
pub(super) const BROKER_TIMEOUT: Duration = Duration::from_secs(2);
const GET_GROUP_CONFIG: i32 = 352;
/// Apache's is 20 s, which would make a test wait for each change of a topic or a group.
const REFRESH_AFTER: Duration = Duration::from_secs(1);
const MAX_CACHED: usize = 20_000;
const LINK_BUFFER_BYTES: usize = 256 << 10;

/// The status for a broker's response code. A code that is a status already stays.
pub(super) fn status_of(code: i32, remark: &str) -> Status {
    let status = match code {
        code::SUCCESS => status::OK,
        code::SYSTEM_BUSY => status::TOO_MANY_REQUESTS,
        code::NOT_SUPPORTED => status::NOT_IMPLEMENTED,
        code::FLUSH_DISK_TIMEOUT => status::FLUSH_TIMEOUT,
        code::REPLICA_NOT_AVAILABLE => status::REPLICA_NOT_AVAILABLE,
        code::FLUSH_REPLICA_TIMEOUT => status::REPLICATION_TIMEOUT,
        code::TOPIC_NOT_EXIST => status::TOPIC_NOT_FOUND,
        code::GROUP_NOT_EXIST => status::GROUP_NOT_FOUND,
        code::LITE_TOPIC_QUOTA => status::LITE_TOPIC_QUOTA,
        code::LITE_SUBSCRIPTION_QUOTA => status::LITE_SUBSCRIPTION_QUOTA,
        status::OK.. => code,
        _ => status::INTERNAL_SERVER_ERROR,
    };
    refusal(status, remark)
}

pub(super) fn failure(error: CallError) -> Status {
    match error {
        CallError::Refused { code, remark } => status_of(code, &remark),
        CallError::Timeout { .. } => refusal(status::PROXY_TIMEOUT, error.to_string()),
        _ => internal(error.to_string()),
    }
}

/// Reaches the cluster's servers in memory, as the address that they advertise may be unreachable from here.
struct Direct(Arc<[Arc<Server>]>, AtomicU16);

impl Dial for Direct {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let server = self.0.iter().find(|server| server.address().to_string() == address);
            let server = server.ok_or(io::ErrorKind::ConnectionRefused)?;
            let (ours, theirs) = tokio::io::duplex(LINK_BUFFER_BYTES);
            let from = (Ipv4Addr::LOCALHOST, self.1.fetch_add(1, Relaxed)).into();
            server.accept_in_memory(server.address().port(), theirs, from)?;
            Ok(Box::new(ours) as Box<dyn Socket>)
        })
    }
}

struct FromBrokers(Weak<Process>);

impl Handler for FromBrokers {
    fn check_transaction(&self, check: CheckTransaction, _: Responder<CheckTransaction>) {
        self.0.upgrade().inspect(|process| process.check_transaction(check));
    }

    fn lite_topic_taken(&self, notice: LiteTopicTaken, _: Responder<LiteTopicTaken>) {
        self.0.upgrade().inspect(|process| process.lite_topic_taken(notice));
    }
}

/// Each value with the time when it was last asked for afresh.
type Cache<T> = Arc<Mutex<BTreeMap<String, (Instant, Arc<T>)>>>;

pub(super) struct Backend {
    pool: Pool,
    name_servers: Vec<Arc<Server>>,
    routes: Cache<TopicRoute>,
    topics: Cache<TopicConfig>,
    groups: Cache<GroupConfig>,
}

impl Backend {
    pub fn new(Proxy { shared, servers, .. }: &Proxy, process: Weak<Process>) -> Self {
        let endpoint = Endpoint {
            tasks: shared.tasks.clone(),
            runtime: Some(shared.runtime.clone()),
            ..Endpoint::new(Arc::new(FromBrokers(process)))
        };
        let pool = Pool::new(endpoint, Arc::new(Direct(servers.clone(), AtomicU16::new(1024))));
        let (routes, topics, groups) = Default::default();
        Self { pool, name_servers: servers[..shared.settings.name_servers].into(), routes, topics, groups }
    }

    pub fn close(&self) {
        self.pool.close();
    }
}

/// The address of a broker's master.
pub(super) fn master<'a>(route: &'a TopicRoute, broker: &str) -> Option<&'a str> {
    let broker = route.broker_datas.iter().find(|data| data.broker_name == broker)?;
    broker.broker_addrs.get(&MASTER_ID).map(String::as_str)
}

impl Process {
    /// Queues the request at once, signed as the cluster's first user.
    pub fn exchange<C: Command>(
        &self,
        address: &str,
        request: Frame,
        timeout: Duration,
    ) -> impl Future<Output = Result<C::Reply, CallError>> + use<C> {
        let mut request = Request::from(request);
        if let Some((user, secret)) = self.shared.settings.users.first_key_value() {
            signing::sign(&mut request.header.fields, &request.body, user, &secret.0, None);
        }
        let response = self.backend.pool.connection(address).exchange(request, Instant::now() + timeout);
        async move { parse_reply::<C>(&response.await?) }
    }

    pub fn call<C: Command>(
        &self,
        address: &str,
        command: &C,
    ) -> impl Future<Output = Result<C::Reply, CallError>> + use<C> {
        self.exchange::<C>(address, command.to_request(), BROKER_TIMEOUT)
    }

    /// Succeeds once the request is written, whatever the broker makes of it.
    pub fn oneway<C: Command<Reply = ()>>(
        &self,
        address: &str,
        command: &C,
    ) -> impl Future<Output = Result<(), CallError>> + use<C> {
        let mut request = command.to_request();
        request.header.mark_oneway();
        self.exchange::<C>(address, request, BROKER_TIMEOUT)
    }

    /// As with Apache, a stale value is served once more while it is loaded again, and outlives a failure.
    async fn cached<T: Send + Sync + 'static>(
        &self,
        cache: &Cache<T>,
        key: &str,
        load: impl Future<Output = Answer<T>> + Send + 'static,
    ) -> Answer<Arc<T>> {
        let known = cache.lock().get_mut(key).map(|(asked, value)| {
            let is_stale = asked.elapsed() >= REFRESH_AFTER;
            *asked = if is_stale { Instant::now() } else { *asked };
            (is_stale, value.clone())
        });
        let (cache, key) = (cache.clone(), key.to_owned());
        let load = async move {
            let loaded = load.await.map(Arc::new);
            let mut cache = cache.lock();
            match &loaded {
                Ok(value) => drop(cache.insert(key, (Instant::now(), value.clone()))),
                Err(Status { code: status::TOPIC_NOT_FOUND, .. }) => drop(cache.remove(&key)),
                Err(_) => {}
            }
            if cache.len() > MAX_CACHED {
                cache.pop_first();
            }
            loaded
        };
        let Some((is_stale, value)) = known else { return load.await };
        if is_stale {
            self.spawn(async { drop(load.await) });
        }
        Ok(value)
    }

    pub async fn route(self: &Arc<Self>, topic: &str) -> Answer<Arc<TopicRoute>> {
        let (this, query) = (self.clone(), GetRoute { topic: topic.into(), ..GetRoute::default() });
        let load = async move {
            let mut problem = internal("there is no name server");
            for server in &this.backend.name_servers {
                match this.call(&server.address().to_string(), &query).await {
                    Ok(Json(route)) => return Ok(route),
                    Err(error @ CallError::Refused { .. }) => return Err(failure(error)),
                    Err(error) => problem = failure(error),
                }
            }
            Err(problem)
        };
        self.cached(&self.backend.routes, topic, load).await
    }

    /// Every broker is in the route of the topic that has the cluster's name.
    pub async fn broker_address(self: &Arc<Self>, broker: &str) -> Option<String> {
        master(&*self.route(self.shared.settings.cluster_of(broker)).await.ok()?, broker).map(str::to_owned)
    }

    async fn any_broker(self: &Arc<Self>, topic: &str) -> Answer<String> {
        let route = self.route(topic).await?;
        let address = self.pick(&route.broker_datas).and_then(|broker| broker.broker_addrs.values().next());
        address.cloned().ok_or_else(|| internal("the route has no broker"))
    }

    /// `UNSPECIFIED` if the topic is missing, or its broker does not answer.
    pub async fn message_type(self: &Arc<Self>, topic: &str) -> String {
        let (this, query) = (self.clone(), GetTopicConfig { topic: topic.into() });
        let load = async move {
            Ok(this.call(&this.any_broker(&query.topic).await?, &query).await.map_err(failure)?.0)
        };
        match self.cached(&self.backend.topics, topic, load).await {
            Ok(config) => config.attributes.get("message.type").map_or("NORMAL", String::as_str).into(),
            Err(_) => "UNSPECIFIED".into(),
        }
    }

    /// Asking creates the group on one broker, where that is allowed.
    pub async fn group(self: &Arc<Self>, group: &str) -> Option<Arc<GroupConfig>> {
        let (this, mut query) = (self.clone(), Frame::new(GET_GROUP_CONFIG));
        query.header.fields.set("group", group);
        let load = async move {
            // A proxy serves one cluster, which here is the first broker's.
            let settings = &this.shared.settings;
            let broker = this.any_broker(settings.cluster_of(&settings.broker_names[0])).await?;
            // Any command whose reply is a bare body would do.
            let body =
                this.exchange::<GetBrokerConfig>(&broker, query, BROKER_TIMEOUT).await.map_err(failure)?;
            serde_json::from_slice(&body).map_err(|error| internal(error.to_string()))
        };
        self.cached(&self.backend.groups, group, load).await.ok()
    }
}
