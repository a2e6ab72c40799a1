//! Rewrites what name servers say, so that clients find only the interposer's ports.

use std::sync::Arc;

use liftmq_remoting::protocol::command::{Command, GetClusterInfo, GetRoute};
use liftmq_remoting::protocol::{Frame, code, fastjson};
use serde_json::Value;

use super::Shared;

/// Works on untyped JSON, so that members unknown to our own types pass through.
pub(super) fn rewrite(shared: &Arc<Shared>, request_code: i32, reply: &mut Frame) {
    if reply.header.code != code::SUCCESS || ![GetRoute::CODE, GetClusterInfo::CODE].contains(&request_code) {
        return;
    }
    let mut body: Value = fastjson::from_slice(&reply.body).expect("the name server's reply decodes");
    let hidden = shared.hidden.lock().clone();
    let is_shown = |name: &Value| !hidden.contains(name.as_str().unwrap_or_default());
    let keep_and_redirect = |broker: &mut Value| {
        let name = broker["brokerName"].as_str().unwrap_or_default().to_owned();
        for (id, address) in broker["brokerAddrs"].as_object_mut().expect("a broker has addresses") {
            let id = id.parse().expect("a broker's id is a number");
            *address = shared.front(&name, id, address.as_str().expect("it is text")).address().into();
        }
        is_shown(&broker["brokerName"])
    };

    if request_code == GetRoute::CODE {
        body["brokerDatas"].as_array_mut().expect("a route has brokers").retain_mut(keep_and_redirect);
        let queues = body["queueDatas"].as_array_mut().expect("a route has queues");
        queues.retain(|data| is_shown(&data["brokerName"]));
        if queues.is_empty() {
            reply.header.code = code::TOPIC_NOT_EXIST;
            reply.header.remark = "No topic route info in name server".into();
            reply.body.clear();
        } else {
            reply.body = fastjson::to_vec(&body).into();
        }
    } else {
        let brokers = body["brokerAddrTable"].as_object_mut().expect("a cluster has brokers");
        brokers.retain(|_, broker| keep_and_redirect(broker));
        let clusters = body["clusterAddrTable"].as_object_mut().expect("brokers are in clusters");
        clusters.values_mut().filter_map(Value::as_array_mut).for_each(|names| names.retain(is_shown));
        reply.body = fastjson::to_vec_with_bare_keys(&body).into();
    }
}
