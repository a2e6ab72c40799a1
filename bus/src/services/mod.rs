//! Request and response.
//!
//! The caller picks the node, and so knows whose death ends its call. A request is tagged with that
//! node's run. The broker pushes the reply straight to the caller; where it cannot (after a forward,
//! for a send, or if the push fails), the reply goes through a topic.

mod address;
mod call;
mod serve;
mod service;
mod waiting;

use std::sync::Arc;

pub use address::Address;
use liftmq::{Pulled, StartFrom};
pub(crate) use service::Registry;
pub use service::{Responder, Service};
pub use waiting::WaitingCall;
pub(crate) use waiting::{WaitingCalls, fail_calls_to_the_gone};

use crate::error::Result;
use crate::node::Node;
use crate::{Envelope, Origin, reader, record};

pub(crate) async fn start(node: &Arc<Node>) -> Result<()> {
    let requests = reader::start(node, &node.names.requests, &node.me.run, StartFrom::Last, serve::take);
    let replies = reader::start(node, &node.names.replies, &node.me.run, StartFrom::Last, take_reply);
    tokio::try_join!(requests, replies).map(drop)
}

fn take_reply(node: &Arc<Node>, message: Pulled) {
    match Envelope::parse(message.body()) {
        Ok(reply) => waiting::settle(node, reply),
        Err(error) => tracing::warn!(target: "liftmq_bus", "dropped a reply: {error}"),
    }
    message.ack();
}

fn addressed(topic: &str, to: &Origin, envelope: &Envelope) -> liftmq::Message {
    liftmq::Message::new(topic, record::encode(envelope)).tag(&to.run)
}
