//! Request and response.
//!
//! The caller picks the node, and so knows whose death ends its call. A request is tagged with that
//! node's run. The broker pushes the reply straight to the caller; where it cannot (after a forward,
//! for a send, behind a proxy, or if the push fails), the reply goes through a topic.
//!
//! All of a node's services share one reader, which therefore never waits for any of them. A request that
//! its service has no room for is turned away.

mod address;
mod busy;
mod call;
mod registry;
mod serve;
mod waiting;

use std::sync::Arc;

pub use address::Address;
use busy::BusyServices;
use liftmq::{Received, StartFrom};
use registry::Registry;
pub(crate) use registry::{Handler, Limits, Outcome};
pub use waiting::WaitingCall;
use waiting::WaitingCalls;

use crate::model::{Envelope, ErrorKind, Origin, Problem, Result, record};
use crate::presence::Presence;
use crate::transport::{Transport, reader};

pub(crate) struct Services {
    transport: Arc<Transport>,
    presence: Arc<Presence>,
    pub requests: String,
    pub replies: String,
    registry: Registry,
    pub waiting: WaitingCalls,
    busy: BusyServices,
}

impl Services {
    pub fn new(transport: &Arc<Transport>, presence: &Arc<Presence>) -> Arc<Self> {
        Arc::new(Self {
            requests: transport.settings.name_of("requests"),
            replies: transport.settings.name_of("replies"),
            registry: Registry::default(),
            waiting: WaitingCalls::new(transport, presence),
            busy: BusyServices::default(),
            transport: transport.clone(),
            presence: presence.clone(),
        })
    }

    pub async fn start(self: &Arc<Self>) -> Result<()> {
        let (transport, [serving, calling, watching]) = (&self.transport, [(); 3].map(|()| self.clone()));
        transport.tasks.spawn(async move { watching.waiting.fail_calls_to_the_gone().await });
        let take_request = move |message: &Received| serving.take_request(message);
        let take_reply = move |message: &Received| {
            calling
                .take_reply(message)
                .unwrap_or_else(|error| calling.transport.reporter.error(error.context("dropped a reply")))
        };
        let requests =
            reader::start(transport, &self.requests, &transport.me.run, StartFrom::Last, take_request);
        let replies = reader::start(transport, &self.replies, &transport.me.run, StartFrom::Last, take_reply);
        tokio::try_join!(requests, replies).map(drop)
    }

    fn take_reply(&self, message: &Received) -> Result<()> {
        let mut reply = Envelope::parse(message.body())?;
        reply.error.iter_mut().for_each(|error| error.recast(BUSY_WHEN_STORED, ErrorKind::Busy));
        self.waiting.settle(reply);
        Ok(())
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.registry.busy().into_iter().map(|service| Problem::BusyService { service }).collect()
    }

    /// Fails the waiting calls, and lets go of the handlers.
    pub fn close(&self) {
        self.waiting.close();
        self.registry.clear();
    }
}

/// Version 0.1.0 would take `busy` for a handler's failure. It knows that after `full`, nothing has run.
const BUSY_WHEN_STORED: ErrorKind = ErrorKind::Full;

fn addressed(topic: &str, to: &Origin, envelope: &Envelope) -> liftmq::Message {
    liftmq::Message::new(topic, record::encode(envelope)).tag(&to.run)
}
