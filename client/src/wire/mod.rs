//! The protocols. Only here are there response codes, header fields and remarks.
//!
//! [`Wire`] has what both can do. Pulls, offsets, locks and admin requests are remoting's alone.

mod dial;
#[cfg(feature = "grpc")]
pub(crate) mod grpc;
mod lease;
mod lite;
pub(crate) mod remoting;
mod send;

use std::sync::Arc;

pub(crate) use dial::Dialler;
pub(crate) use lease::{MOST_PER_POP, PopHandle, PopPage, PopRequest, PoppedRecord};
use liftmq_remoting::protocol::command::{EndTransaction, RecallMessage, SendMessage};
pub(crate) use lite::{LiteAction, LiteSync};
use remoting::Remoting;
pub(crate) use send::{RawReply, SendRequest, Sender, Submitted};

use crate::model::{Broker, Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) enum Wire {
    Remoting(Arc<Remoting>),
    #[cfg(feature = "grpc")]
    Grpc(Arc<grpc::Grpc>),
}

impl Wire {
    /// `address` is the server that took the half message, or that asked about it.
    pub async fn end_transaction(&self, address: &str, end: &EndTransaction) -> Result<()> {
        match self {
            Self::Remoting(remoting) => remoting.call(address, end).await,
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => grpc.end_transaction(address, end).await,
        }
    }

    pub async fn recall(&self, broker: &Broker, request: &RecallMessage) -> Result<()> {
        match self {
            Self::Remoting(remoting) if !remoting.is_v5(broker).await? => {
                Err(Error::new(ErrorKind::Unsupported, "recall needs 5.3.2 or later"))
            }
            Self::Remoting(remoting) => remoting.call_master(broker, request).await.map(drop),
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => grpc.recall(broker, request).await,
        }
    }

    /// Sends one plain message, past any outbox.
    pub async fn send_alone(&self, broker: &Broker, request: &SendMessage) -> Result<()> {
        match self {
            Self::Remoting(remoting) => remoting.call_master(broker, request).await.map(drop),
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => grpc.send_alone(broker, request).await,
        }
    }
}
