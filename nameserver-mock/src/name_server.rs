//! A name server's routes, which brokers register as they change.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, Header, code, fastjson};
use liftmq_remoting::transport::{Connection, Handler, Responder, dispatch};
use parking_lot::Mutex;

use crate::server::{Call, Refusal, decoded};

/// Older clients get routes with bare integer keys.
const STANDARD_JSON_FROM: i32 = 401;

#[derive(Clone, Default)]
struct Routes {
    /// Only brokers with a master or a replica running.
    brokers: BTreeMap<String, BrokerData>,
    /// By topic, then broker.
    queues: BTreeMap<String, BTreeMap<String, QueueData>>,
}

#[derive(Default)]
struct State {
    live: Routes,
    /// Served in place of the live routes.
    stale: Option<Routes>,
    /// Counts the shuffled routes served, while shuffling.
    shuffles: Option<usize>,
    /// What operators have stored, by table and key.
    values: BTreeMap<(String, String), String>,
}

impl State {
    fn served(&self) -> &Routes {
        self.stale.as_ref().unwrap_or(&self.live)
    }
}

#[derive(Default)]
pub(crate) struct NameServer(Mutex<State>);

impl NameServer {
    pub fn register_broker(
        &self,
        name: &str,
        cluster: &str,
        zone: Option<&String>,
        id: i64,
        address: SocketAddr,
    ) {
        let brokers = &mut self.0.lock().live.brokers;
        let broker = brokers.entry(name.into()).or_insert_with(|| BrokerData {
            cluster: cluster.into(),
            broker_name: name.into(),
            broker_addrs: BTreeMap::new(),
            zone_name: zone.cloned(),
            enable_acting_master: None,
        });
        broker.broker_addrs.insert(id, address.to_string());
    }

    pub fn unregister_broker(&self, name: &str, id: i64) {
        let brokers = &mut self.0.lock().live.brokers;
        if let Some(broker) = brokers.get_mut(name) {
            broker.broker_addrs.remove(&id);
        }
        brokers.retain(|_, broker| !broker.broker_addrs.is_empty());
    }

    pub fn register_topic(&self, topic: &str, queues: QueueData) {
        self.0.lock().live.queues.entry(topic.into()).or_default().insert(queues.broker_name.clone(), queues);
    }

    pub fn delete_topic(&self, topic: &str) {
        self.0.lock().live.queues.remove(topic);
    }

    pub fn freeze(&self) {
        let mut state = self.0.lock();
        state.stale = Some(state.served().clone());
    }

    pub fn forget(&self) {
        self.0.lock().stale = Some(Routes::default());
    }

    pub fn shuffle(&self) {
        self.0.lock().shuffles.get_or_insert(0);
    }

    pub fn refresh(&self) {
        let mut state = self.0.lock();
        (state.stale, state.shuffles) = (None, None);
    }

    pub fn serve(self: &Arc<Self>, call: Call, frame: Frame) {
        let response = match frame.header.code {
            PutValue::CODE => decoded(&frame, |PutValue { table, key, value }| {
                self.0.lock().values.insert((table, key), value);
                Ok(())
            }),
            GetValue::CODE => decoded(&frame, |GetValue { table, key }| {
                let missing = format!("No config item, Namespace: {table} Key: {key}");
                let value = self.0.lock().values.get(&(table, key)).cloned();
                Ok(ValueReply { value: value.ok_or_else(|| Refusal::new(code::QUERY_NOT_FOUND, missing))? })
            }),
            DeleteValue::CODE => decoded(&frame, |DeleteValue { table, key }| {
                self.0.lock().values.remove(&(table, key));
                Ok(())
            }),
            ListClusterTopics::CODE => decoded(&frame, |ListClusterTopics { cluster }| {
                Ok(self.topics(|broker| broker.cluster == cluster))
            }),
            _ => {
                let serving = Serving { server: self.clone(), call };
                return dispatch(&serving, &serving.call.peer.connection, frame);
            }
        };
        call.conclude(response);
    }

    /// The names of the running brokers that have a topic.
    pub fn hosts(&self, topic: &str) -> Vec<String> {
        self.0.lock().live.hosts(topic).map(|(_, broker)| broker.broker_name.clone()).collect()
    }

    fn topics(&self, is_wanted: impl Fn(&BrokerData) -> bool) -> Json<TopicList> {
        let state = self.0.lock();
        let routes = state.served();
        let hosted =
            routes.queues.keys().filter(|topic| routes.hosts(topic).any(|(_, broker)| is_wanted(broker)));
        Json(TopicList { topic_list: hosted.cloned().collect() })
    }

    /// The broker of each of a topic's writable queues, in Java's order.
    pub fn writable_queue_hosts(&self, topic: &str) -> Vec<String> {
        let state = self.0.lock();
        let hosts = state.served().hosts(topic).filter(|(queues, broker)| {
            queues.perm & perm::WRITE != 0 && broker.broker_addrs.contains_key(&MASTER_ID)
        });
        hosts
            .flat_map(|(queues, _)| (0..queues.write_queue_nums).map(|_| queues.broker_name.clone()))
            .collect()
    }

    fn route(&self, topic: &str, zone: Option<&str>) -> Result<TopicRoute, Refusal> {
        let mut state = self.0.lock();
        let routes = state.served();
        let mut hosts: Vec<_> = routes.hosts(topic).collect();
        if hosts.is_empty() {
            let remark = format!("No topic route info in name server for the topic: {topic}");
            return Err(Refusal::new(code::TOPIC_NOT_EXIST, remark));
        }
        if let Some(zone) = zone {
            // A broker without a master stays, so that any zone can drain its replica.
            hosts.retain(|(_, broker)| {
                broker.zone_name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(zone))
                    || !broker.broker_addrs.contains_key(&MASTER_ID)
            });
        }
        let (queue_datas, broker_datas) =
            hosts.into_iter().map(|(queues, broker)| (queues.clone(), broker.clone())).unzip();
        let order_topic_conf = state.values.get(&(ORDER_LISTS.into(), topic.into())).cloned();
        let mut route = TopicRoute { queue_datas, broker_datas, order_topic_conf, ..TopicRoute::default() };
        if let Some(shuffles) = &mut state.shuffles {
            *shuffles += 1;
            let by = shuffles.checked_rem(route.queue_datas.len()).unwrap_or(0);
            route.queue_datas.rotate_left(by);
            route.broker_datas.rotate_left(by);
            route.broker_datas.reverse();
        }
        Ok(route)
    }
}

impl Routes {
    fn hosts(&self, topic: &str) -> impl Iterator<Item = (&QueueData, &BrokerData)> {
        let queues = self.queues.get(topic).into_iter().flatten();
        queues.filter_map(|(broker, queues)| Some((queues, self.brokers.get(broker)?)))
    }
}

struct Serving {
    server: Arc<NameServer>,
    call: Call,
}

fn with_body(body: Vec<u8>) -> Frame {
    Frame { body: body.into(), ..Frame::new(code::SUCCESS) }
}

impl Handler for Serving {
    fn refuse(&self, _: &Connection, _: &Header, response: Frame) {
        self.call.refuse(Refusal::new(response.header.code, response.header.remark));
    }

    fn get_route(&self, request: GetRoute, responder: Responder<GetRoute>) {
        let zone = Some(&*request.zone).filter(|zone| request.zone_mode == Some(true) && !zone.is_empty());
        let standard = self.call.version >= STANDARD_JSON_FROM
            || responder.request().fields.get("acceptStandardJsonOnly") == Some("true");
        let write =
            if standard && zone.is_none() { fastjson::to_vec } else { fastjson::to_vec_with_bare_keys };
        self.call.conclude(self.server.route(&request.topic, zone).map(|route| with_body(write(&route))));
    }

    fn get_cluster_info(&self, _: GetClusterInfo, _: Responder<GetClusterInfo>) {
        let broker_addr_table = self.server.0.lock().served().brokers.clone();
        let mut cluster_addr_table = BTreeMap::<_, Vec<_>>::new();
        for (name, broker) in &broker_addr_table {
            cluster_addr_table.entry(broker.cluster.clone()).or_default().push(name.clone());
        }
        let info = ClusterInfo { broker_addr_table, cluster_addr_table };
        self.call.respond(with_body(fastjson::to_vec_with_bare_keys(&info)));
    }

    fn list_topics(&self, _: ListTopics, _: Responder<ListTopics>) {
        self.call.answer(Ok(self.server.topics(|_| true)));
    }

    fn delete_route(&self, request: DeleteRoute, _: Responder<DeleteRoute>) {
        if request.cluster.is_empty() {
            self.server.delete_topic(&request.topic);
        } else {
            let Routes { brokers, queues } = &mut self.server.0.lock().live;
            let is_elsewhere =
                |name: &String| brokers.get(name).is_none_or(|own| own.cluster != request.cluster);
            queues.entry(request.topic).and_modify(|hosts| hosts.retain(|name, _| is_elsewhere(name)));
        }
        self.call.answer(Ok(()));
    }
}
