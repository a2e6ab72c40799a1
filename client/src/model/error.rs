use std::fmt;
use std::sync::Arc;

use super::refusal::Refusal;
use crate::model::{Broker, Outcome};

/// Any error of the application's own.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, name or argument is not valid.
    InvalidInput,
    /// The message breaks a limit, ours or the broker's. Sending it again will not help.
    InvalidMessage,
    /// The call does not fit the service's [`State`](crate::State).
    WrongState,
    /// No name server is set, or none answered.
    NoNameServer,
    /// The topic does not exist, or has no queue that can serve the call.
    NoRoute,
    /// A selector chose no valid queue, or panicked.
    Selector,
    /// There is no room for the message, and the call does not wait.
    Full,
    /// The deadline passed.
    Timeout,
    /// The server could not be reached, or the connection was lost.
    Connection,
    /// The broker is overloaded.
    Busy,
    /// The broker does not accept the credentials.
    Authentication,
    /// The credentials are good, but do not allow this.
    PermissionDenied,
    /// The broker or the wire lacks the feature, or has it turned off.
    Unsupported,
    /// The broker stored the message, but has not yet flushed or replicated it.
    Unconfirmed,
    /// An earlier message with the same order key failed, so this one was held back.
    EarlierSendFailed,
    /// Sends failed whose results nobody was waiting for.
    UnwatchedFailures,
    /// The group's live members subscribe to something else.
    SubscriptionMismatch,
    /// The server refused for another reason; see [`Error::code`].
    Refused,
    /// Bytes from a server or a file could not be decoded.
    Corrupt,
    /// The application's handler or callback failed, panicked or timed out.
    Handler,
    /// A [`Hook`](crate::Hook) vetoed it, or panicked.
    Vetoed,
    /// A local file could not be read or written.
    Io,
}

/// An error whose text names the server, the topic and, where there is one, the likely remedy.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    refusal: Option<(i32, Refusal)>,
    text: String,
    /// By [`Outcome`].
    failed_sends: [u64; 3],
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, refusal: None, text: text.into(), failed_sends: [0; 3] }))
    }

    pub(crate) fn unwatched(text: String, failed_sends: [u64; 3]) -> Self {
        Self(Arc::new(Details { kind: ErrorKind::UnwatchedFailures, refusal: None, text, failed_sends }))
    }

    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    /// `what` was asked of a service whose address is a gRPC proxy's.
    pub(crate) fn needs_remoting(what: impl fmt::Display) -> Self {
        let remedy = "give a name server's address, or a proxy's remoting port, in place of grpc://";
        Self::new(ErrorKind::Unsupported, format!("{what} works only over remoting, not over gRPC; {remedy}"))
    }

    pub(crate) fn no_lite_topics(broker: &Broker) -> Self {
        let needs = "they need RocketMQ 5.5, with `enableLmq=true` and `enableMultiDispatch=true`";
        Self::new(ErrorKind::Unsupported, format!("broker {} has no lite topics; {needs}", broker.name))
    }

    /// A server's answer with this response code.
    pub(crate) fn refused(code: i32, refusal: Refusal, text: String) -> Self {
        Self(Arc::new(Details {
            kind: refusal.kind(),
            refusal: Some((code, refusal)),
            text,
            failed_sends: [0; 3],
        }))
    }

    /// None unless a server answered.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.0.refusal.map(|(_, refusal)| refusal)
    }

    pub(crate) fn is(&self, refusal: Refusal) -> bool {
        self.refusal() == Some(refusal)
    }

    /// Puts what was being done in front of the cause.
    pub(crate) fn context(&self, doing: impl fmt::Display) -> Self {
        self.recast(self.kind(), doing)
    }

    /// Like [`context`](Self::context), under another kind.
    pub(crate) fn recast(&self, kind: ErrorKind, doing: impl fmt::Display) -> Self {
        Self(Arc::new(Details { kind, text: format!("{doing}: {self}"), ..*self.0 }))
    }

    pub(crate) fn reworded(&self, text: String) -> Self {
        Self(Arc::new(Details { text, ..*self.0 }))
    }

    /// Whether only a change of credentials or of the broker's ACL can help.
    pub(crate) fn is_denial(&self) -> bool {
        matches!(self.kind(), ErrorKind::Authentication | ErrorKind::PermissionDenied)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// RocketMQ's response code or, over gRPC, its status code, if a server's answer is the cause.
    pub fn code(&self) -> Option<i32> {
        self.0.refusal.map(|(code, _)| code)
    }

    /// For [`ErrorKind::UnwatchedFailures`], how many sends failed with `outcome`; otherwise 0.
    pub fn failed_sends(&self, outcome: Outcome) -> u64 {
        self.0.failed_sends[outcome as usize]
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}
