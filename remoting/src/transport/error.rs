use std::io;
use std::sync::Arc;

use crate::protocol::{DecodeError, MAX_FRAME_SIZE};

/// Why a connection ended.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CloseReason {
    #[error("cannot connect: {0}")]
    Connect(Arc<io::Error>),
    #[error("the connection was closed by this side")]
    Local,
    #[error("the connection was closed by the peer")]
    Peer,
    #[error("the peer stopped answering")]
    Silent,
    #[error("the connection failed: {0}")]
    Io(Arc<io::Error>),
    #[error("the peer does not speak RocketMQ's remoting protocol: {0}")]
    Protocol(DecodeError),
}

impl From<io::Error> for CloseReason {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

/// Why a call has no usable reply.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    #[error("{}", if *.sent { "no reply in time" } else { "the request could not be written in time" })]
    Timeout { sent: bool },
    #[error("{reason}")]
    Closed { reason: CloseReason, sent: bool },
    #[error("too many requests are waiting on this connection")]
    QueueFull,
    #[error("the request exceeds the frame limit of {MAX_FRAME_SIZE} bytes")]
    TooLarge,
    #[error("{remark} (code {code})")]
    Refused { code: i32, remark: String },
    #[error("unreadable reply: {0}")]
    BadReply(DecodeError),
}

impl CallError {
    /// Whether the peer may have carried out the request, for all that the caller can tell.
    pub fn may_have_run(&self) -> bool {
        match self {
            Self::Timeout { sent } | Self::Closed { sent, .. } => *sent,
            Self::QueueFull | Self::TooLarge | Self::Refused { .. } => false,
            Self::BadReply(_) => true,
        }
    }

    /// The response code, if the peer answered with a failure.
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}
