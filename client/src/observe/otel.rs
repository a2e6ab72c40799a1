//! Spans in OpenTelemetry's messaging conventions, whose context travels in a message's properties.

use opentelemetry::propagation::{Extractor, Injector};
use opentelemetry::trace::{SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue, global};

use crate::model::{Kind, Message, Queue, Receipt, Received, SendError};

pub(super) struct Span(pub Context);

impl Span {
    /// A child of the current context.
    pub fn send(message: &Message) -> Self {
        let span = Self::start("send", SpanKind::Producer, message.topic(), &Context::current());
        span.describe(|| {
            let kind = match message.kind() {
                Kind::Half => "transaction",
                Kind::Delayed | Kind::Timed => "delay",
                _ if message.order_hash.is_some() => "fifo",
                _ => "normal",
            };
            details(message.id().unwrap_or_default(), message.body(), message.get_tag())
                .chain([KeyValue::new("messaging.rocketmq.message.type", kind)])
        });
        span
    }

    /// Has the message carry this span's context.
    pub fn inject(&self, message: &mut Message) {
        global::get_text_map_propagator(|propagator| {
            propagator.inject_context(&self.0, &mut Carrier(message))
        });
    }

    pub fn is_recording(&self) -> bool {
        self.0.span().is_recording()
    }

    /// A child of the context that the message carries.
    pub fn process(group: &str, message: &Received) -> Self {
        let parent = global::get_text_map_propagator(|propagator| {
            propagator.extract_with_context(&Context::new(), &Carried(message))
        });
        let span = Self::start("process", SpanKind::Consumer, message.topic(), &parent);
        span.describe(|| {
            let group = KeyValue::new("messaging.consumer.group.name", group.to_owned());
            details(message.id(), message.body(), message.tag()).chain([group, partition(message.queue())])
        });
        span
    }

    pub fn end_send(&self, result: Result<&Receipt, &SendError>) {
        match result {
            Ok(receipt) => self.describe(|| [partition(receipt.queue())]),
            Err(error) => self.fail(format!("{:?}", error.kind()), error.to_string()),
        }
        self.0.span().end();
    }

    pub fn end_process(&self, handled: bool) {
        if !handled {
            self.fail("Handler".to_owned(), "the message was not handled".to_owned());
        }
        self.0.span().end();
    }

    /// With the attributes that a sampler may go by.
    fn start(operation: &'static str, kind: SpanKind, topic: &str, parent: &Context) -> Self {
        let builder =
            SpanBuilder::from_name([operation, " ", topic].concat()).with_kind(kind).with_attributes([
                KeyValue::new("messaging.system", "rocketmq"),
                KeyValue::new("messaging.operation.name", operation),
                KeyValue::new("messaging.operation.type", operation),
                KeyValue::new("messaging.destination.name", topic.to_owned()),
            ]);
        Self(parent.with_span(builder.start_with_context(&global::tracer("liftmq"), parent)))
    }

    /// Most spans of a busy service are not sampled, and their attributes are never made.
    fn describe<A: IntoIterator<Item = KeyValue>>(&self, attributes: impl FnOnce() -> A) {
        if self.is_recording() {
            self.0.span().set_attributes(attributes());
        }
    }

    fn fail(&self, kind: String, text: String) {
        self.0.span().set_attribute(KeyValue::new("error.type", kind));
        self.0.span().set_status(Status::error(text));
    }
}

fn details(id: &str, body: &[u8], tag: Option<&str>) -> impl Iterator<Item = KeyValue> + use<> {
    let tag = tag.map(|tag| KeyValue::new("messaging.rocketmq.message.tag", tag.to_owned()));
    let size = KeyValue::new("messaging.message.body.size", body.len() as i64);
    [KeyValue::new("messaging.message.id", id.to_owned()), size].into_iter().chain(tag)
}

fn partition(queue: &Queue) -> KeyValue {
    KeyValue::new("messaging.destination.partition.id", format!("{}/{}", queue.broker(), queue.id()))
}

struct Carried<'a>(&'a Received);

impl Extractor for Carried<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.property(name)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.properties().map(|(name, _)| name).collect()
    }
}

struct Carrier<'a>(&'a mut Message);

impl Injector for Carrier<'_> {
    fn set(&mut self, name: &str, value: String) {
        use liftmq_remoting::protocol::properties;
        // Telemetry that cannot be carried is left out, rather than failing the send.
        if !properties::is_system(name)
            && !properties::has_separator(name)
            && !properties::has_separator(&value)
        {
            self.0.properties.set(name, &value);
        }
    }
}
