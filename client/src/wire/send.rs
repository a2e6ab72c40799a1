//! A producer's requests, on either wire.

use std::sync::Arc;

use tokio::time::Instant;

#[cfg(feature = "grpc")]
use super::grpc;
use super::{Wire, remoting};
use crate::model::{AttemptResult, Broker, Entry, KeyInHeader, Queue, Result};
use crate::settings::ProducerConfig;

/// Messages for one queue, and all else that their request is made from.
pub(crate) struct SendRequest<'a> {
    pub entries: &'a [Entry],
    pub queue: &'a Queue,
    pub added: Option<&'a str>,
    pub born_millis: i64,
    pub key_in_header: KeyInHeader,
    /// Sends only a stand-in with no key, to see why the broker refuses it.
    pub is_probe: bool,
    /// The request is dropped unsent after this.
    pub leave_by: Instant,
    pub deadline: Instant,
}

/// Makes one producer's requests.
#[allow(clippy::large_enum_variant, reason = "a producer has one")]
pub(crate) enum Sender {
    Remoting(remoting::Sender),
    #[cfg(feature = "grpc")]
    Grpc(Arc<grpc::Grpc>),
}

/// A request that is on its way.
pub(crate) enum Submitted {
    Remoting(remoting::Submitted),
    #[cfg(feature = "grpc")]
    Grpc(grpc::Submitted),
}

/// How a request has ended, for [`Sender::read`].
pub(crate) enum RawReply {
    Remoting(remoting::RawReply),
    #[cfg(feature = "grpc")]
    Grpc(AttemptResult),
}

impl Sender {
    pub fn new(wire: &Wire, config: Arc<ProducerConfig>) -> Self {
        match wire {
            Wire::Remoting(wire) => Self::Remoting(remoting::Sender::new(wire.clone(), config)),
            #[cfg(feature = "grpc")]
            Wire::Grpc(grpc) => Self::Grpc(grpc.clone()),
        }
    }

    /// `reply` is called exactly once, unless this fails. `follows` says that the last request was made
    /// a moment ago.
    #[inline]
    pub fn submit(
        &mut self,
        request: &SendRequest<'_>,
        follows: bool,
        reply: impl FnOnce(RawReply) + Send + 'static,
    ) -> Result<Submitted> {
        match self {
            Self::Remoting(sender) => {
                sender.submit(request, follows, |raw| reply(RawReply::Remoting(raw))).map(Submitted::Remoting)
            }
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => {
                grpc.submit(request, |result| reply(RawReply::Grpc(result))).map(Submitted::Grpc)
            }
        }
    }

    /// Works out the broker's added properties only if they are `wanted`, as that costs an allocation.
    #[inline]
    pub fn read(
        &self,
        request: &mut Submitted,
        broker: &Broker,
        reply: RawReply,
        wanted: bool,
    ) -> AttemptResult {
        match (self, request, reply) {
            (Self::Remoting(sender), Submitted::Remoting(request), RawReply::Remoting(reply)) => {
                request.read(&sender.wire, broker, reply, wanted)
            }
            #[cfg(feature = "grpc")]
            (_, _, RawReply::Grpc(result)) => result,
            #[cfg(feature = "grpc")]
            _ => unreachable!("a producer keeps to one wire"),
        }
    }
}

impl Submitted {
    /// Whether it has been written, and has no reply yet.
    pub fn awaits_reply(&self) -> bool {
        match self {
            Self::Remoting(request) => request.awaits_reply(),
            #[cfg(feature = "grpc")]
            Self::Grpc(request) => request.proxy().is_some(),
        }
    }

    /// The server that it went to.
    pub fn describe(&self, broker: &Broker) -> String {
        match self {
            Self::Remoting(request) => request.describe(broker),
            #[cfg(feature = "grpc")]
            Self::Grpc(request) => request.proxy().map_or("any proxy".into(), |proxy| proxy.to_string()),
        }
    }
}

impl Default for Submitted {
    fn default() -> Self {
        Self::Remoting(remoting::Submitted::default())
    }
}
