//! What surrounds every message on the wire.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use smol_str::SmolStr;

use super::record::{self, Version};
use super::{Error, ErrorKind, Result, Trace, clock, names};

/// These two leave room within a broker's 4 MiB for the rest of an envelope.
const MAX_BODY_BYTES: usize = 3 * 1024 * 1024;
const MAX_HEADER_BYTES: usize = 16 * 1024;
/// What an envelope weighs beside its body, headers and target, roughly.
const FIXED_WEIGHT: usize = 512;

/// How a message is delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Model {
    /// To one worker.
    Job,
    /// To one node's service, from a call or a send.
    Request,
    /// Back to a caller.
    Reply,
    /// To one node of each subscribing application.
    Publication,
    /// To every node.
    Broadcast,
    /// To every listener whose pattern matches.
    Event,
}

/// The node that a message comes from, by its own account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub(crate) app: SmolStr,
    pub(crate) node: SmolStr,
    /// New with each start, so that a restarted node gets nothing meant for its predecessor.
    pub(crate) run: SmolStr,
}

impl Origin {
    /// Its application's name.
    pub fn app(&self) -> &str {
        &self.app
    }

    /// Its own name.
    pub fn node(&self) -> &str {
        &self.node
    }
}

/// A message with its type, origin and headers, as an [`Interceptor`](crate::Interceptor) sees it.
///
/// Through `serde_json` it has the form in which it is stored, and is checked as by [`parse`](Self::parse).
/// Other serde formats are not supported, as the message within it stays JSON text.
///
/// ```
/// let stored = br#"{"v":1,"id":"7f","model":"job","type":"Backup","sent_at":0,
///     "from":{"app":"api","node":"api-1","run":"c4"},"trace":{"id":"9b"},"body":{"vm":42}}"#;
/// let envelope = liftmq_bus::Envelope::parse(stored)?;
/// assert_eq!((envelope.message_type(), envelope.origin().app()), ("Backup", "api"));
/// assert_eq!(envelope.json(), r#"{"vm":42}"#);
/// # Ok::<(), liftmq_bus::Error>(())
/// ```
#[derive(Clone, Serialize, Deserialize)]
pub struct Envelope {
    v: Version,
    pub(crate) id: SmolStr,
    pub(crate) model: Model,
    #[serde(rename = "type")]
    pub(crate) message_type: SmolStr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) to: Option<SmolStr>,
    pub(crate) from: Origin,
    pub(crate) sent_at: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) expires_at: Option<u64>,
    /// When a delayed job is due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) not_before: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) one_way: bool,
    /// How often the request has been forwarded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) hops: u8,
    pub(crate) trace: Trace,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<Box<Error>>,
    /// In place of an answer, the node that will give it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) forwarded_to: Option<Box<Origin>>,
    pub(crate) body: Box<RawValue>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) fn to_json(value: &(impl Serialize + ?Sized)) -> Result<Box<RawValue>> {
    let json = serde_json::value::to_raw_value(value)
        .map_err(|error| Error::invalid(format!("the message cannot be written as JSON: {error}")))?;
    match json.get().len() {
        size if size > MAX_BODY_BYTES => Err(Error::invalid(format!(
            "the message has {size} bytes as JSON, and the limit is {MAX_BODY_BYTES}"
        ))),
        _ => Ok(json),
    }
}

impl Envelope {
    pub(crate) fn new(
        model: Model,
        message_type: &str,
        from: &Origin,
        body: &(impl Serialize + ?Sized),
    ) -> Result<Self> {
        names::check("message type", message_type)?;
        Ok(Self {
            v: Version,
            id: names::random_id(),
            model,
            message_type: message_type.into(),
            to: None,
            from: from.clone(),
            sent_at: clock::now(),
            expires_at: None,
            not_before: None,
            one_way: false,
            hops: 0,
            trace: Trace::outgoing(),
            headers: BTreeMap::new(),
            error: None,
            forwarded_to: None,
            body: to_json(body)?,
        })
    }

    /// A reply to this request.
    pub(crate) fn reply(&self, from: &Origin, answer: Result<Box<RawValue>>) -> Self {
        let (body, error) = match answer {
            Ok(body) => (body, None),
            Err(error) => (RawValue::NULL.to_owned(), Some(Box::new(error))),
        };
        Self {
            id: self.id.clone(),
            model: Model::Reply,
            message_type: self.message_type.clone(),
            to: self.to.clone(),
            from: from.clone(),
            sent_at: clock::now(),
            expires_at: None,
            trace: self.trace.bare(),
            headers: BTreeMap::new(),
            error,
            forwarded_to: None,
            body,
            ..*self
        }
    }

    /// Of the headers and the trace.
    fn header_bytes(&self) -> usize {
        let pairs = self.headers.iter().chain(self.trace.pairs());
        self.trace.id().len() + pairs.map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }

    /// The memory that it takes while it waits.
    pub(crate) fn weight(&self) -> usize {
        self.json().len() + self.header_bytes() + self.target().len() + FIXED_WEIGHT
    }

    pub(crate) fn check_headers(&self) -> Result<()> {
        let size = self.header_bytes();
        if size > MAX_HEADER_BYTES {
            let text =
                format!("the headers and the trace have {size} bytes, and the limit is {MAX_HEADER_BYTES}");
            return Err(Error::invalid(text));
        }
        Ok(())
    }

    /// Reads the body of a stored message, such as a dead letter.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        record::decode("the envelope", bytes)
    }

    /// The same in every delivery of a message, and in the reply to a request.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How it is delivered.
    pub fn model(&self) -> Model {
        self.model
    }

    /// The message's [`NAME`](crate::Message::NAME). A reply has its request's, and an event `event`.
    pub fn message_type(&self) -> &str {
        &self.message_type
    }

    /// The service of a request or a reply, the path of an event, and otherwise the message's type.
    pub fn target(&self) -> &str {
        self.to.as_deref().unwrap_or(&self.message_type)
    }

    /// The sender. A forwarded request keeps its caller.
    pub fn origin(&self) -> &Origin {
        &self.from
    }

    /// When it was sent, by the sender's clock.
    pub fn sent_at(&self) -> SystemTime {
        clock::time(self.sent_at)
    }

    /// When a request's caller stops waiting, by its clock.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at.map(clock::time)
    }

    /// The sender's tracing context.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The error that a reply carries in place of a body.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }

    /// A header that an interceptor has set.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// Sets a header. Headers and the trace may have 16 KiB together.
    pub fn set_header(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.headers.insert(name.into(), value.into());
    }

    /// The message as JSON text.
    pub fn json(&self) -> &str {
        self.body.get()
    }

    /// Parses the message.
    pub fn body<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(self.json()).map_err(|error| {
            let (given, wanted) = (&self.message_type, std::any::type_name::<T>());
            Error::new(ErrorKind::Decode, format!("the JSON of a {given} is not a {wanted}: {error}"))
        })
    }

    /// Replaces the message. Its type's name stays.
    pub fn set_body(&mut self, body: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        self.body = to_json(body)?;
        Ok(())
    }
}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("id", &self.id)
            .field("model", &self.model)
            .field("type", &self.message_type)
            .field("target", &self.target())
            .field("origin", &self.from)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every field of format version 1, which later releases must go on reading and writing.
    const STORED: &str = concat!(
        r#"{"v":1,"id":"7f","model":"reply","type":"StartVm","to":"vm","#,
        r#""from":{"app":"api","node":"api-1","run":"c4"},"sent_at":1,"expires_at":2,"one_way":true,"hops":3,"#,
        r#""trace":{"id":"9b","fields":{"user":"ada"},"otel":{"traceparent":"00"}},"headers":{"tenant":"acme"},"#,
        r#""error":{"kind":"no_such_service","code":"full","message":"no room"},"#,
        r#""forwarded_to":{"app":"vms","node":"host-1","run":"d5"},"body":{"id":42}}"#,
    );

    #[test]
    fn version_1_is_written_as_it_was_read() {
        assert_eq!(record::encode(&Envelope::parse(STORED.as_bytes()).unwrap()), STORED);
    }

    #[test]
    fn another_version_is_refused_however_it_is_read() {
        let newer = STORED.replace(r#""v":1"#, r#""v":2"#);
        let parsed = Envelope::parse(newer.as_bytes()).unwrap_err().to_string();
        let nested = serde_json::from_str::<Vec<Envelope>>(&format!("[{newer}]")).unwrap_err().to_string();
        assert!(
            parsed.contains("format version 2") && nested.contains("format version 2"),
            "{parsed}; {nested}"
        );
    }
}
