use std::fmt;

use liftmq::BoxError;
use serde::{Deserialize, Deserializer, Serialize};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

const MAX_TEXT_CHARS: usize = 4096;

/// What went wrong, in terms that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, path, URL or setting is not valid, or a limit is passed.
    InvalidInput,
    /// A topic does not exist and could not be created. The text names it.
    MissingTopic,
    /// No live node offers the service, or the addressed node does not. Nothing ran.
    NoSuchService,
    /// No live node has the addressed name. Nothing ran.
    NoSuchNode,
    /// The service has no handler for the message's type. Nothing ran.
    UnknownType,
    /// A message is not the JSON that its reader expects.
    Decode,
    /// The handler panicked.
    Panicked,
    /// The handler dropped its [`Responder`](crate::Responder) unused.
    NoReply,
    /// The node that had the request died or left. The handler may have run.
    NodeDied,
    /// The deadline passed. The handler may have run, but does not start after it.
    Timeout,
    /// An [`Interceptor`](crate::Interceptor) stopped the message or its reply.
    Stopped,
    /// Too many calls are waiting, or a table is at its limit.
    Full,
    /// The brokers cannot be reached, or refused. The message may be stored all the same.
    Transport,
    /// A local file could not be read or written.
    Io,
    /// This node has shut down.
    ShutDown,
    /// The service has as many requests waiting as it takes, and did not take this one.
    Busy,
    /// The handler returned a [`Failure`]; see [`Error::code`].
    #[serde(other)]
    Remote,
}

/// An error whose text names the cause. If the client's error is behind it, that is its `source`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "read_code")]
    code: Option<String>,
    #[serde(deserialize_with = "read_message")]
    message: String,
    #[serde(skip)]
    source: Option<liftmq::Error>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self { kind, code: None, message: printable(text), source: None }
    }

    pub(crate) fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    pub(crate) fn shut_down() -> Self {
        Self::new(ErrorKind::ShutDown, "this node of the bus has shut down")
    }

    pub(crate) fn client(error: impl Into<liftmq::Error>) -> Self {
        let error = error.into();
        let kind = match error.kind() {
            liftmq::ErrorKind::InvalidInput | liftmq::ErrorKind::InvalidMessage => ErrorKind::InvalidInput,
            liftmq::ErrorKind::WrongState => ErrorKind::ShutDown,
            _ => ErrorKind::Transport,
        };
        Self { source: Some(error.clone()), ..Self::new(kind, error) }
    }

    /// The kind of the client's error that is behind it.
    pub(crate) fn client_kind(&self) -> Option<liftmq::ErrorKind> {
        self.source.as_ref().map(liftmq::Error::kind)
    }

    pub(crate) fn remote(failure: Failure) -> Self {
        Self { code: failure.code.map(printable), ..Self::new(ErrorKind::Remote, failure.message) }
    }

    /// Changes the kind to `to`, if it is `from`.
    pub(crate) fn recast(&mut self, from: ErrorKind, to: ErrorKind) {
        if self.kind == from {
            self.kind = to;
        }
    }

    /// Puts what was being done in front of the cause.
    pub(crate) fn context(self, doing: impl fmt::Display) -> Self {
        Self { message: printable(format_args!("{doing}: {}", self.message)), ..self }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The code of the handler's [`Failure`], if it gave one.
    pub fn code(&self) -> Option<&str> {
        self.code.as_deref()
    }
}

/// Errors quote other nodes' text, which must stay one line of a log and fit in a reply.
fn printable(text: impl fmt::Display) -> String {
    let blank = |character: char| if character.is_control() { ' ' } else { character };
    text.to_string().chars().take(MAX_TEXT_CHARS).map(blank).collect()
}

fn read_code<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.map(printable))
}

fn read_message<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    String::deserialize(deserializer).map(printable)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| source as _)
    }
}

/// Why a handler failed. Any error converts into one, so `?` works in a handler.
///
/// A caller gets it as [`ErrorKind::Remote`]. A job or a publication is retried.
///
/// ```
/// let failure = liftmq_bus::Failure::new("no_capacity", "every host is full").permanent();
/// assert_eq!(failure.to_string(), "every host is full");
/// ```
#[derive(Clone, Debug)]
pub struct Failure {
    code: Option<String>,
    message: String,
    pub(crate) is_permanent: bool,
}

impl Failure {
    /// A failure that callers can tell from others by its [`code`](Error::code).
    pub fn new(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { code: Some(code.into()), message: message.into(), is_permanent: false }
    }

    /// Has a job or a publication dead-lettered at once, as no retry can help.
    #[must_use]
    pub fn permanent(self) -> Self {
        Self { is_permanent: true, ..self }
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let code = error.downcast_ref::<Error>().and_then(|error| error.code.clone());
        Self { code, message: error.to_string(), is_permanent: false }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_from_another_node_stays_one_short_line() {
        let message = format!("a\n\u{1b}[2J{}", "x".repeat(MAX_TEXT_CHARS));
        let stored = serde_json::json!({ "kind": "remote", "code": "b\rc", "message": message });
        let error: Error = serde_json::from_value(stored).unwrap();
        assert!(error.to_string().starts_with("a  [2Jx"));
        assert_eq!((error.to_string().len(), error.code()), (MAX_TEXT_CHARS, Some("b c")));
    }
}
