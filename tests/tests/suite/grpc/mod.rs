//! The gRPC wire. The tests of handlers in `consumer/` also run over it.

mod faults;
pub mod lite;
mod priority;
mod receiving;
mod refusals;
mod sending;
mod transactions;

use std::time::Duration;

use liftmq::{ErrorKind, Event, Message, Outcome, ProducerBuilder, Received, Reject};
use liftmq_tests::consuming::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;

/// How long to watch for something that must not happen.
const A_WHILE: Duration = Duration::from_millis(500);
/// A little over the shortest that the tests' proxies allow.
const INVISIBLE: Duration = Duration::from_secs(2);

fn producer(cluster: &Cluster) -> ProducerBuilder {
    patient(&cluster.group(), &cluster.grpc_address())
}

/// A stage whose topic is of this type, with two queues on each broker.
async fn stage_of(cluster: &Cluster, message_type: &str) -> Stage {
    Stage { topic: cluster.topic_of(message_type, 2).await, ..Stage::new(cluster, &[BROKER_A], 1).await }
}

/// Its handler accepts everything into the stage's `seen`.
fn push(stage: &Stage) -> liftmq::PushConsumerBuilder {
    let builder = grpc_push(&stage.group, &stage.cluster.grpc_address()).subscribe(&stage.topic, "*");
    builder.on_event(stage.events.listener()).handler(stage.seen.accepting())
}

fn pop(stage: &Stage) -> liftmq::PopConsumerBuilder {
    let builder = grpc_pop(&stage.group, &stage.cluster.grpc_address()).subscribe(&stage.topic, "*");
    builder.on_event(stage.events.listener())
}
