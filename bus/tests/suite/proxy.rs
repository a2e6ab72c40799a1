//! A 5.x proxy's remoting port between the nodes and the cluster. `bus/tests/through-proxy` puts a real one there.

use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{Command, GetClusterInfo};
use liftmq_tests::*;
use tokio::runtime::Handle;

use crate::rig::*;

behaviour!([mock] a_proxy_is_recognised_also_if_its_first_answer_is_an_error);

/// A proxy creates nothing, so these are made as an operator would, with the types that it enforces.
const TOPICS: [(&str, &[&str]); 3] = [
    (
        "NORMAL",
        &[
            "presence",
            "replies",
            "broadcasts",
            "events",
            "webhooks",
            "webhook-dead-letters",
            "job--Step",
            "job--test|Other",
            "pub--Started",
            "pub--test|Ask",
            "pub--test|Other",
        ],
    ),
    ("DELAY", &["webhook-retries", "standard-webhook-retries"]),
    ("MIXED", &["requests", "job--test|Ask"]),
];

async fn a_proxy_is_recognised_also_if_its_first_answer_is_an_error(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let host = rig.node("vms", "host").await;
    host.register(who("vm")).await.unwrap();
    let failing = net.on([GetClusterInfo::CODE]).answer(code::SYSTEM_ERROR);
    let api = patient(&net.address(), &rig.name, "api", "api").start().await.unwrap();
    failing.await_hits(1).await;
    let asks_for_a_pushed_reply = async || {
        api.call("vm", &ask("")).await.unwrap();
        cluster.stored(&rig.topic("requests")).await.last().unwrap().property("REPLY_TO_CLIENT").is_some()
    };
    assert!(asks_for_a_pushed_reply().await);

    net.on([GetClusterInfo::CODE]).answer(code::NOT_SUPPORTED);
    failing.lift();
    eventually("replies come through a topic", async || !asks_for_a_pushed_reply().await).await;
}

pub fn interpose_if_asked(rig: Rig) -> Rig {
    let Ok(address) = std::env::var("LIFTMQ_BUS_PROXY") else { return rig };
    if rig.cluster.target().is_mock() {
        return rig;
    }
    let create = async {
        for (message_type, kinds) in TOPICS {
            for kind in kinds {
                let (topic, queues) = (rig.topic(kind), if kind.contains("--") { 2 } else { 1 });
                let attributes = format!("+message.type={message_type}");
                rig.cluster
                    .put_topic_with(&topic, &[BROKER_A, BROKER_B], queues, |put| put.attributes = attributes)
                    .await;
            }
        }
    };
    tokio::task::block_in_place(|| Handle::current().block_on(create));
    Rig { address, ..rig }
}
