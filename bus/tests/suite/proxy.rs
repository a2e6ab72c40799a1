//! Puts a 5.x proxy's remoting port between the nodes and the cluster. `bus/tests/through-proxy` uses it.

use liftmq_tests::*;
use tokio::runtime::Handle;

use crate::rig::Rig;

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
