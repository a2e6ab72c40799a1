use super::error::{ErrorKind, Result};

/// Why a server refused a request. The wire works this out from the response code and the remark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    BadCredentials,
    /// The ACL does not allow it.
    NotPermitted,
    /// The broker's or the topic's own settings do not allow it.
    Forbidden,
    Busy,
    /// The broker is busy, or its replicas are slow to confirm what it has stored.
    Stalled,
    /// The server has only just started.
    NotReady,
    /// The server is shutting down, and did not run the request.
    GoingAway,
    /// The broker stores nothing for now, as when its disk is full.
    Unavailable,
    Unsupported,
    /// A filter, a name or a time is not valid.
    BadArgument,
    BadMessage,
    /// The topic is compacted, and the message has no key.
    NeedsKey,
    /// A proxy found that the message does not suit the topic's type.
    WrongMessageType,
    /// This broker does not serve the queue, or does not know a reply's requester.
    WrongPlace,
    NoTopic,
    NoGroup,
    NoMembers,
    /// The broker has no subscription of the group's, or an old one.
    NoSubscription,
    /// A look-up or a poll found nothing.
    NotFound,
    /// The message has passed the broker's retention.
    Expired,
    /// A timed message is due already.
    TooLate,
    /// The server failed, perhaps after doing what was asked.
    Failed,
    Other,
}

impl Refusal {
    /// Whether it is the server's state, rather than the request, that is at fault.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::Busy | Self::Stalled | Self::NotReady | Self::GoingAway | Self::Unavailable | Self::Failed
        )
    }

    pub fn kind(self) -> ErrorKind {
        match self {
            Self::BadCredentials => ErrorKind::Authentication,
            Self::NotPermitted => ErrorKind::PermissionDenied,
            Self::Busy | Self::Stalled => ErrorKind::Busy,
            Self::Unsupported => ErrorKind::Unsupported,
            Self::BadArgument => ErrorKind::InvalidInput,
            Self::BadMessage | Self::NeedsKey | Self::WrongMessageType => ErrorKind::InvalidMessage,
            Self::NoTopic => ErrorKind::NoRoute,
            _ => ErrorKind::Refused,
        }
    }
}

/// Turns one kind of refusal into `None`.
pub(crate) fn unless<T>(refusal: Refusal, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is(refusal) => Ok(None),
        result => result.map(Some),
    }
}
