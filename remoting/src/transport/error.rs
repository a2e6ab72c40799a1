use std::sync::Arc;
use std::{fmt, io};

use crate::protocol::{DecodeError, MAX_FRAME_SIZE};

/// Why a connection ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CloseReason {
    Connect(Arc<io::Error>),
    Local,
    Peer,
    Silent,
    Io(Arc<io::Error>),
    Protocol(DecodeError),
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(error) => write!(f, "cannot connect: {error}"),
            Self::Local => f.write_str("the connection was closed by this side"),
            Self::Peer => f.write_str("the connection was closed by the peer"),
            Self::Silent => f.write_str("the peer stopped answering"),
            Self::Io(error) => write!(f, "the connection failed: {error}"),
            Self::Protocol(error) => {
                write!(f, "the peer does not speak RocketMQ's remoting protocol: {error}")
            }
        }
    }
}

impl std::error::Error for CloseReason {}

impl From<io::Error> for CloseReason {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

/// Why a call has no usable reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CallError {
    Timeout { sent: bool },
    Closed { reason: CloseReason, sent: bool },
    QueueFull,
    TooLarge,
    Refused { code: i32, remark: String },
    BadReply(DecodeError),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout { sent: true } => f.write_str("no reply in time"),
            Self::Timeout { sent: false } => f.write_str("the request could not be written in time"),
            Self::Closed { reason, .. } => write!(f, "{reason}"),
            Self::QueueFull => f.write_str("too many requests are waiting on this connection"),
            Self::TooLarge => write!(f, "the request exceeds the frame limit of {MAX_FRAME_SIZE} bytes"),
            Self::Refused { code, remark } => write!(f, "{remark} (code {code})"),
            Self::BadReply(error) => write!(f, "unreadable reply: {error}"),
        }
    }
}

impl std::error::Error for CallError {}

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
