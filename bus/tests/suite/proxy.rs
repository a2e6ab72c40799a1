//! Puts a 5.x proxy's remoting port between the nodes and the cluster. `bus/tests/through-proxy` uses it.

use liftmq_tests::*;
use tokio::runtime::Handle;

use crate::rig::Rig;

/// A proxy creates nothing, so these are made as an operator would.
const PLAIN: [&str; 13] = [
    "presence",
    "requests",
    "replies",
    "broadcasts",
    "events",
    "webhooks",
    "webhook-dead-letters",
    "job--Step",
    "job--test|Ask",
    "job--test|Other",
    "pub--Started",
    "pub--test|Ask",
    "pub--test|Other",
];
const DELAYED: [&str; 2] = ["webhook-retries", "standard-webhook-retries"];

pub fn interpose_if_asked(rig: Rig) -> Rig {
    let Ok(address) = std::env::var("LIFTMQ_BUS_PROXY") else { return rig };
    if rig.cluster.target().is_mock() {
        return rig;
    }
    let create = async {
        for kind in PLAIN.iter().chain(&DELAYED) {
            let queues = if kind.contains("--") { 2 } else { 1 };
            let attributes =
                format!("+message.type={}", if DELAYED.contains(kind) { "DELAY" } else { "NORMAL" });
            let (topic, brokers) = (rig.topic(kind), [BROKER_A, BROKER_B]);
            rig.cluster.put_topic_with(&topic, &brokers, queues, |put| put.attributes = attributes).await;
        }
    };
    tokio::task::block_in_place(|| Handle::current().block_on(create));
    Rig { address, ..rig }
}
