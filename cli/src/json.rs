//! Messages, and other values, written as JSON.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use liftmq::{Queue, Received};
use serde::Serialize;

use crate::{text, time};

/// What a command knows of a message beyond the message itself.
#[derive(Clone, Copy, Default)]
pub struct Context<'a> {
    /// Its topic's queues, sorted.
    pub queues: &'a [Queue],
    /// Where a dead letter was first sent to.
    pub origin_topic: Option<&'a str>,
}

#[derive(Serialize)]
struct Written<'a> {
    topic: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    origin_topic: Option<&'a str>,
    broker: &'a str,
    queue: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue_count: Option<usize>,
    offset: u64,
    id: &'a str,
    tag: Option<&'a str>,
    keys: Vec<&'a str>,
    order_key: Option<&'a str>,
    properties: BTreeMap<&'a str, &'a str>,
    system: BTreeMap<&'a str, &'a str>,
    flag: i32,
    reconsume_times: u32,
    born_at: String,
    stored_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

pub fn append_message(out: &mut Vec<u8>, message: &Received, context: Context<'_>) {
    let queue_index = context.queues.binary_search(message.queue()).ok();
    let body = str::from_utf8(message.body()).ok();
    let written = Written {
        topic: message.topic(),
        origin_topic: context.origin_topic,
        broker: message.queue().broker(),
        queue: message.queue().id(),
        queue_index,
        queue_count: queue_index.map(|_| context.queues.len()),
        offset: message.offset(),
        id: message.id(),
        tag: message.tag(),
        keys: message.keys().collect(),
        order_key: message.order_key(),
        properties: message.properties().collect(),
        system: message.system_properties().collect(),
        flag: message.flag(),
        reconsume_times: message.reconsume_times(),
        born_at: time::show(message.born_at()),
        stored_at: time::show(message.stored_at()),
        body,
        body_base64: body.is_none().then(|| BASE64_STANDARD.encode(message.body())),
    };
    append(out, &written);
}

pub fn append(out: &mut Vec<u8>, value: &impl Serialize) {
    let mut serializer = serde_json::Serializer::with_formatter(out, TerminalSafe);
    value.serialize(&mut serializer).expect("maps have text for keys, and memory takes every write");
}

/// Also escapes the characters that JSON allows and a terminal would obey.
struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    fn write_string_fragment<W>(&mut self, writer: &mut W, fragment: &str) -> std::io::Result<()>
    where
        W: ?Sized + std::io::Write,
    {
        let mut written = 0;
        if fragment.bytes().any(|byte| byte >= 0x7f) {
            for (index, character) in fragment.char_indices().filter(|(_, found)| text::is_unsafe(*found)) {
                write!(writer, "{}\\u{:04x}", &fragment[written..index], character as u32)?;
                written = index + character.len_utf8();
            }
        }
        writer.write_all(&fragment.as_bytes()[written..])
    }
}
