//! Reads a line of `produce --json`, in time and memory that grow no faster than the line.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use liftmq::admin::BackedUp;
use liftmq::{Message, Queue};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::time;

/// For each field but the body, as it is written. JSON can spell one byte with six.
pub const MAX_FIELD_BYTES: usize = 256 * 1024;
/// What a broker stores of tag, keys and properties together.
const MAX_PROPERTIES_BYTES: usize = i16::MAX as usize;
const ONE_A_LINE: &str = "--json takes one object a line, as from `jq -c`";

const MESSAGE_FIELDS: [&str; 7] = ["body", "body_base64", "tag", "keys", "order_key", "properties", "flag"];
/// What describes a stored copy, and so means nothing to a new message.
const STORED_FIELDS: [&str; 12] = [
    "topic",
    "origin_topic",
    "broker",
    "queue",
    "queue_index",
    "queue_count",
    "offset",
    "id",
    "system",
    "reconsume_times",
    "born_at",
    "stored_at",
];

/// The known fields as text that is not yet parsed, so that one of any size costs no memory.
#[derive(Default)]
pub struct Object<'a> {
    fields: BTreeMap<&'static str, &'a RawValue>,
    /// What is wrong with the first name that is unknown or repeated.
    flaw: Option<String>,
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            let known = MESSAGE_FIELDS.iter().chain(&STORED_FIELDS).find(|known| **known == name);
            if known.is_none_or(|known| self.fields.insert(known, value).is_some()) && self.flaw.is_none() {
                self.flaw = Some(match known {
                    Some(_) => format!("the field `{name}` is there twice"),
                    None => format!("the field `{name:.60}` is none of {}", MESSAGE_FIELDS.join(", ")),
                });
            }
        }
        Ok(self)
    }
}

impl<'a> Object<'a> {
    pub fn read(line: &'a [u8]) -> Result<Self, String> {
        if !line.trim_ascii_start().starts_with(b"{") {
            return Err(format!("it is not a JSON object; {ONE_A_LINE}"));
        }
        let mut object: Self = serde_json::from_slice(line).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            let hint = if error.is_eof() { format!("; {ONE_A_LINE}") } else { String::new() };
            format!("it is not a message in JSON: {cause:.200}{hint}")
        })?;
        object.fields.retain(|_, value| value.get() != "null");
        let mut sizes = object.fields.iter().map(|(name, value)| (name, value.get().len()));
        match sizes.find(|(name, size)| !name.starts_with("body") && *size > MAX_FIELD_BYTES) {
            Some((name, size)) => {
                Err(format!("`{name}` has {size} bytes, and the limit is {MAX_FIELD_BYTES}"))
            }
            None => Ok(object),
        }
    }

    /// Whether it looks like a line from `consume --json`.
    pub fn was_stored(&self) -> bool {
        ["id", "broker", "queue"].iter().all(|name| self.fields.contains_key(name))
    }

    fn get<T: Deserialize<'a>>(&self, name: &str, expected: &str) -> Result<Option<T>, String> {
        let parsed = self.fields.get(name).map(|value| serde_json::from_str(value.get())).transpose();
        parsed.map_err(|_| format!("`{name}` is not {expected}"))
    }

    fn body(&self) -> Result<Vec<u8>, String> {
        const HINT: &str = "to send JSON lines as they are, leave out --json";
        let text = self.get::<String>("body", "a string").map_err(|flaw| format!("{flaw}; {HINT}"))?;
        match (text, self.get::<String>("body_base64", "a string")?) {
            (Some(body), None) => Ok(body.into_bytes()),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .map_err(|error| format!("`body_base64` is not base64: {error}")),
            (Some(_), Some(_)) => Err("it has both `body` and `body_base64`".into()),
            (None, None) => Err(format!("it has no `body`; {HINT}")),
        }
    }

    fn properties(&self) -> Result<Vec<(String, String)>, String> {
        let given = self.get::<BTreeMap<String, Value>>("properties", "an object")?.unwrap_or_default();
        let as_text = |(name, value): (String, Value)| match value {
            Value::String(value) => Ok((name, value)),
            Value::Bool(_) => Ok((name, value.to_string())),
            // A fraction would not keep its spelling, nor a huge integer its digits.
            Value::Number(number) if !number.is_f64() => Ok((name, number.to_string())),
            _ => Err(format!("the property `{name:.60}` is not a string, an integer or a boolean")),
        };
        given.into_iter().filter(|(_, value)| !value.is_null()).map(as_text).collect()
    }

    /// The new message that it describes.
    pub fn message(&self, topic: &str) -> Result<Message, String> {
        let body = self.body()?;
        if let Some(flaw) = &self.flaw {
            return Err(flaw.clone());
        }
        let keys = self.get::<Vec<String>>("keys", "an array of strings")?.unwrap_or_default();
        let properties = self.properties()?;
        // Each setter looks through what is set already, so this comes before them.
        let sizes = properties.iter().map(|(name, value)| name.len() + value.len() + 2);
        let size: usize = sizes.chain(keys.iter().map(|key| key.len() + 1)).sum();
        if size > MAX_PROPERTIES_BYTES {
            return Err(format!(
                "keys and properties take {size} bytes, and the limit is {MAX_PROPERTIES_BYTES}"
            ));
        }
        let mut message =
            self.get::<String>("tag", "a string")?.iter().fold(Message::new(topic, body), Message::tag);
        message = self.get("flag", "a 32-bit integer")?.into_iter().fold(message, Message::flag);
        message = keys.iter().fold(message, Message::key);
        message = match self.get::<Value>("order_key", "a string or an integer")? {
            None => message,
            Some(Value::String(key)) => message.order_key(key),
            Some(key) => {
                message.order_key(key.as_i64().ok_or("`order_key` is neither a string nor an integer")?)
            }
        };
        Ok(properties.iter().fold(message, |message, (name, value)| message.property(name, value)))
    }

    /// Adds to `message` where and what it was. Also returns how many queues its topic had, if it says.
    pub fn backed_up(&self, message: Message) -> Result<(BackedUp, Option<usize>), String> {
        let (id, broker) = (self.get::<String>("id", "a string")?, self.get::<String>("broker", "a string")?);
        let ((id, broker), queue) = (id.zip(broker).zip(self.get("queue", "a queue's number")?))
            .ok_or("--restore needs `id`, `broker` and `queue`, as `consume --json` writes them")?;
        let from = Queue::new(message.topic(), broker, queue);
        let mut backed_up = BackedUp::new(message, &id, from);
        let count = self.get("queue_count", "a count")?;
        if let Some((index, count)) = self.get("queue_index", "a count")?.zip(count) {
            backed_up = backed_up.position(index, count);
        }
        if let Some(text) = self.get::<String>("born_at", "a string")? {
            backed_up =
                backed_up.born_at(time::time(&text).map_err(|flaw| format!("`born_at` is no time: {flaw}"))?);
        }
        let system =
            self.get::<BTreeMap<String, String>>("system", "an object of strings")?.unwrap_or_default();
        Ok((
            system.iter().fold(backed_up, |backed_up, (name, value)| backed_up.system_property(name, value)),
            count,
        ))
    }
}
