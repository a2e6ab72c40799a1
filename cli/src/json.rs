//! Messages as lines of JSON, in both directions.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use liftmq::{Message, Received};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{text, time};

#[derive(Serialize)]
struct Written<'a> {
    topic: &'a str,
    broker: &'a str,
    queue: u32,
    offset: u64,
    id: &'a str,
    tag: Option<&'a str>,
    keys: Vec<&'a str>,
    order_key: Option<&'a str>,
    properties: BTreeMap<&'a str, &'a str>,
    system: BTreeMap<&'a str, &'a str>,
    reconsume_times: u32,
    born_at: String,
    stored_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

pub fn append_message(out: &mut Vec<u8>, message: &Received) {
    let body = str::from_utf8(message.body()).ok();
    let written = Written {
        topic: message.topic(),
        broker: message.queue().broker(),
        queue: message.queue().id(),
        offset: message.offset(),
        id: message.id(),
        tag: message.tag(),
        keys: message.keys().collect(),
        order_key: message.order_key(),
        properties: message.properties().collect(),
        system: message.system_properties().collect(),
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

/// What describes a stored copy, and so means nothing to a new message.
const IGNORED_FIELDS: [&str; 9] =
    ["topic", "broker", "queue", "offset", "id", "system", "reconsume_times", "born_at", "stored_at"];

#[derive(Deserialize)]
struct Read {
    body: Option<Value>,
    body_base64: Option<String>,
    tag: Option<String>,
    keys: Option<Vec<String>>,
    order_key: Option<Value>,
    properties: Option<BTreeMap<String, Value>>,
    #[serde(flatten)]
    rest: BTreeMap<String, serde::de::IgnoredAny>,
}

/// The message that a line describes, or what is wrong with the line.
pub fn read_message(topic: &str, line: &[u8]) -> Result<Message, String> {
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err("it is not a JSON object; --json takes one object a line, as from `jq -c`".into());
    }
    let read: Read = serde_json::from_slice(line).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        let hint = if error.is_eof() { "; --json takes one object a line, as from `jq -c`" } else { "" };
        format!("it is not a message in JSON: {cause:.200}{hint}")
    })?;
    let body = match (read.body, read.body_base64) {
        (Some(Value::String(body)), None) => body.into_bytes(),
        (Some(_), None) => {
            return Err("`body` is not a string; to send JSON lines as they are, leave out --json".into());
        }
        (None, Some(encoded)) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|error| format!("`body_base64` is not base64: {error}"))?,
        (Some(_), Some(_)) => return Err("it has both `body` and `body_base64`".into()),
        (None, None) => {
            return Err("it has no `body`; to send JSON lines as they are, leave out --json".into());
        }
    };
    if let Some(name) = read.rest.keys().find(|name| !IGNORED_FIELDS.contains(&name.as_str())) {
        return Err(format!(
            "the field `{name:.60}` is none of body, body_base64, tag, keys, order_key and properties"
        ));
    }
    let mut message = read.tag.iter().fold(Message::new(topic, body), Message::tag);
    message = read.keys.iter().flatten().fold(message, Message::key);
    message = match read.order_key {
        None => message,
        Some(Value::String(key)) => message.order_key(key),
        Some(key) => message.order_key(key.as_i64().ok_or("`order_key` is neither a string nor an integer")?),
    };
    for (name, value) in read.properties.into_iter().flatten() {
        message = match value {
            Value::Null => message,
            Value::String(value) => message.property(name, value),
            Value::Bool(_) => message.property(name, value.to_string()),
            // A fraction would not keep its spelling, nor a huge integer its digits.
            Value::Number(number) if !number.is_f64() => message.property(name, number.to_string()),
            _ => return Err(format!("the property `{name:.60}` is not a string, an integer or a boolean")),
        };
    }
    Ok(message)
}
