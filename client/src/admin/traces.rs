//! Reading the trace records that clients have written about a message.

use std::time::{Duration, SystemTime};

use liftmq_remoting::protocol::names;

use super::fan_out::Partial;
use super::messages::has_key;
use super::{Admin, time_of};
use crate::model::{ErrorKind, Received, Result};

/// What happened to a traced message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum TraceStep {
    /// A producer sent it.
    Sent,
    /// Its transaction was committed, rolled back or left open.
    TransactionEnded,
    /// Its producer recalled it.
    Recalled,
    /// A consumer gave it to a handler.
    Delivered,
    /// The handler returned.
    Handled,
}

/// One trace record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceEvent {
    /// What happened.
    pub step: TraceStep,
    /// When, by the client's clock.
    pub at: SystemTime,
    /// The producer's or consumer's group.
    pub group: String,
    /// The host that wrote the record, as the broker saw it.
    pub client: String,
    /// Whether the step succeeded, if it is one that can fail.
    pub succeeded: Option<bool>,
    /// How long the send or the handler took.
    pub took: Option<Duration>,
    /// More, for people: the broker, the number of the retry, the failure or the transaction's state.
    pub detail: String,
}

impl Admin {
    /// What clients with tracing on have recorded about the message with this id, oldest first.
    /// `trace_topic` is for those that do not write to `RMQ_SYS_TRACE_TOPIC`.
    pub async fn trace(&self, id: &str, trace_topic: Option<&str>) -> Result<Partial<Vec<TraceEvent>>> {
        let (session, topic) = self.for_topic("read a trace", trace_topic.unwrap_or(names::TRACE_TOPIC))?;
        let carriers = session.find(&topic, id, has_key).await.map_err(|error| match error.kind() {
            ErrorKind::NoRoute => error.context("the brokers keep no traces; set traceTopicEnable=true"),
            _ => error,
        })?;
        let events = |carrier: &Received| {
            let text = String::from_utf8_lossy(carrier.body());
            let found = text.split('\u{2}').filter_map(|record| read_event(record, id, carrier));
            found.map(|event| TraceEvent { group: session.unwrap(&event.group), ..event }).collect()
        };
        let lists = carriers.map(|carriers| carriers.iter().map(events).collect());
        Ok(lists.merged(|event: &TraceEvent| (event.at, event.step)))
    }
}

/// One trace message holds records about many messages, and older clients leave the last fields out.
fn read_event(record: &str, id: &str, carrier: &Received) -> Option<TraceEvent> {
    let fields: Vec<_> = record.split('\u{1}').collect();
    let field = |index: usize| fields.get(index).copied().unwrap_or_default();
    let (step, about, took, succeeded, detail) = match field(0) {
        "Pub" => {
            (TraceStep::Sent, field(5), field(10), field(13), format!("to {} on {}", field(4), field(8)))
        }
        "EndTransaction" => (TraceStep::TransactionEnded, field(5), "", "", field(11).to_owned()),
        "Recall" => (TraceStep::Recalled, field(5), "", field(6), String::new()),
        "SubBefore" if field(6) == "0" => (TraceStep::Delivered, field(5), "", "", String::new()),
        "SubBefore" => (TraceStep::Delivered, field(5), "", "", format!("retry {}", field(6))),
        "SubAfter" => {
            (TraceStep::Handled, field(2), field(3), field(4), handler_failure(field(6)).to_owned())
        }
        _ => return None,
    };
    let (at, group) = if step == TraceStep::Handled { (field(7), field(8)) } else { (field(1), field(3)) };
    // Java records a batch under its messages' ids, joined by commas.
    about.split(',').any(|about| about == id).then(|| TraceEvent {
        step,
        at: at.parse().ok().and_then(time_of).unwrap_or(carrier.born_at()),
        group: group.to_owned(),
        client: carrier.record().born_host().ip().to_string(),
        succeeded: succeeded.parse().ok(),
        took: took.parse().ok().map(Duration::from_millis),
        detail,
    })
}

fn handler_failure(result_code: &str) -> &'static str {
    match result_code {
        "1" => "timed out",
        "2" => "threw an exception",
        "3" => "returned null",
        "4" => "asked for a retry",
        _ => "",
    }
}
