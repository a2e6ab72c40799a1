use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::names;

tokio::task_local! {
    static CURRENT: Trace;
}

/// An id and fields that follow a piece of work from node to node.
///
/// Whatever is sent within a trace carries it, and handlers run within their message's. A message
/// sent outside any trace starts one.
///
/// ```
/// use liftmq_bus::Trace;
///
/// # #[tokio::main] async fn main() {
/// let work = async {
///     assert_eq!(Trace::current().unwrap().field("user"), Some("ada"));
/// };
/// Trace::with_id("request-17").with("user", "ada").scope(work).await;
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    id: SmolStr,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fields: BTreeMap<String, String>,
    /// What OpenTelemetry's propagator wrote. A node without the feature passes it on as it came.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    otel: BTreeMap<String, String>,
}

impl Default for Trace {
    fn default() -> Self {
        Self::new()
    }
}

impl Trace {
    /// A trace with a random id.
    pub fn new() -> Self {
        Self::bare_with(names::random_id())
    }

    /// A trace with an id from elsewhere, such as an HTTP request's.
    pub fn with_id(id: impl Into<String>) -> Self {
        Self::bare_with(id.into().into())
    }

    fn bare_with(id: SmolStr) -> Self {
        Self { id, fields: BTreeMap::new(), otel: BTreeMap::new() }
    }

    /// The trace that this task is running within. A spawned task has none until it is given a scope.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// Adds a field.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.fields.insert(name.into(), value.into());
        self
    }

    /// Runs `work` within this trace.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        #[cfg(feature = "otel")]
        let work = match self.otel_context() {
            Some(context) => futures_util::FutureExt::left_future(
                opentelemetry::trace::FutureExt::with_context(work, context),
            ),
            None => futures_util::FutureExt::right_future(work),
        };
        CURRENT.scope(self, work)
    }

    /// The id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// One field.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }

    /// What a message sent from this task carries.
    pub(crate) fn outgoing() -> Self {
        let trace = Self::current().unwrap_or_default();
        #[cfg(feature = "otel")]
        let trace = trace.with_current_otel_context();
        trace
    }

    pub(crate) fn bare(&self) -> Self {
        Self::bare_with(self.id.clone())
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&String, &String)> {
        self.fields.iter().chain(&self.otel)
    }
}

#[cfg(feature = "otel")]
impl Trace {
    fn with_current_otel_context(mut self) -> Self {
        let mut carrier = std::collections::HashMap::new();
        opentelemetry::global::get_text_map_propagator(|propagator| propagator.inject(&mut carrier));
        self.otel.extend(carrier);
        self
    }

    fn otel_context(&self) -> Option<opentelemetry::Context> {
        (!self.otel.is_empty()).then(|| {
            let carrier: std::collections::HashMap<_, _> = self.otel.clone().into_iter().collect();
            opentelemetry::global::get_text_map_propagator(|propagator| propagator.extract(&carrier))
        })
    }
}
