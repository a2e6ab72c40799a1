use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use liftmq::BoxError;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Interceptor, Stage};
use crate::model::record::Version;
use crate::model::{Envelope, Error, Model, clock};

/// An [`Interceptor`] that writes a line of JSON for each message at each [`Stage`], and one for each
/// message that is stopped.
///
/// Add it last, to record messages as the others have left them. Clones share the writer.
///
/// ```
/// use liftmq_bus::{AuditLog, Bus};
///
/// let builder = Bus::builder("api").interceptor(AuditLog::new(std::io::stderr()).with_bodies());
/// ```
#[derive(Clone)]
#[must_use]
pub struct AuditLog {
    writer: Option<Arc<Mutex<dyn Write + Send>>>,
    has_bodies: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    v: Version,
    at: u64,
    stage: Stage,
    model: Model,
    id: &'a str,
    #[serde(rename = "type")]
    message_type: &'a str,
    target: &'a str,
    app: &'a str,
    node: &'a str,
    trace: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a Error>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stopped: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a RawValue>,
}

impl AuditLog {
    /// Writes and flushes each line to `writer`. A message whose line cannot be written is stopped.
    pub fn new(writer: impl Write + Send + 'static) -> Self {
        Self { writer: Some(Arc::new(Mutex::new(writer))), has_bodies: false }
    }

    /// Gives each line to `tracing`, at level `info` under the target `liftmq_bus::audit`.
    pub fn to_tracing() -> Self {
        Self { writer: None, has_bodies: false }
    }

    /// Also records the messages themselves, with whatever secrets they hold.
    pub fn with_bodies(self) -> Self {
        Self { has_bodies: true, ..self }
    }

    fn record(&self, stage: Stage, envelope: &Envelope, stopped: Option<&Error>) -> io::Result<()> {
        let line = serde_json::to_string(&Line {
            v: Version,
            at: clock::now(),
            stage,
            model: envelope.model(),
            id: envelope.id(),
            message_type: envelope.message_type(),
            target: envelope.target(),
            app: envelope.origin().app(),
            node: envelope.origin().node(),
            trace: envelope.trace().id(),
            error: envelope.error(),
            stopped: stopped.map(Error::to_string),
            body: self.has_bodies.then_some(&envelope.body),
        })?;
        // A body is kept as its sender wrote it, and JSON allows line breaks between tokens.
        let line = line.replace(['\n', '\r'], " ");
        let Some(writer) = &self.writer else {
            tracing::info!(target: "liftmq_bus::audit", "{line}");
            return Ok(());
        };
        let mut writer = writer.lock();
        writer.write_all((line + "\n").as_bytes()).and_then(|()| writer.flush())
    }
}

impl Interceptor for AuditLog {
    fn intercept(&self, stage: Stage, envelope: &mut Envelope) -> Result<(), BoxError> {
        self.record(stage, envelope, None)
            .map_err(|error| format!("the audit log cannot be written: {error}").into())
    }

    fn stopped(&self, stage: Stage, envelope: &Envelope, error: &Error) {
        let _ = self.record(stage, envelope, Some(error));
    }
}

impl fmt::Debug for AuditLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuditLog").field("has_bodies", &self.has_bodies).finish_non_exhaustive()
    }
}
