//! The JSON dialect of bodies, in which a map's key may be a bare number or an object.
//!
//! Reading quotes such keys and leaves the rest to `serde_json`, so a type sees them as strings.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::DecodeError;

/// How deep arrays and objects may nest.
pub const MAX_DEPTH: usize = 64;
/// How many there may be. An empty one takes three bytes to send, and can take a hundred to hold.
pub const MAX_CONTAINERS: usize = 250_000;
/// A key that starts with this and goes on as one object is written as that object.
pub(super) const RAW_KEY: char = '\0';

pub fn from_slice<T: DeserializeOwned>(input: &[u8]) -> Result<T, DecodeError> {
    serde_json::from_slice(&quote_keys(input)?).map_err(invalid)
}

/// Writes standard JSON, but for the keys of a [`QueueMap`](super::QueueMap).
pub fn to_vec<T: Serialize>(value: &T) -> Vec<u8> {
    write(value, false)
}

/// Also leaves integer keys bare, as servers do.
pub fn to_vec_with_bare_keys<T: Serialize>(value: &T) -> Vec<u8> {
    write(value, true)
}

fn invalid(detail: impl ToString) -> DecodeError {
    DecodeError::invalid("JSON body", detail)
}

fn write<T: Serialize>(value: &T, bare_integers: bool) -> Vec<u8> {
    let mut out = String::new();
    write_value(&serde_json::to_value(value).expect("bodies are plain data"), bare_integers, &mut out);
    out.into_bytes()
}

fn write_value(value: &Value, bare_integers: bool, out: &mut String) {
    match value {
        Value::Array(items) => {
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                out.push_str(if index > 0 { "," } else { "" });
                write_value(item, bare_integers, out);
            }
            out.push(']');
        }
        Value::Object(entries) => {
            out.push('{');
            for (index, (key, item)) in entries.iter().filter(|(_, item)| !item.is_null()).enumerate() {
                out.push_str(if index > 0 { "," } else { "" });
                match key.strip_prefix(RAW_KEY).filter(|raw| serde_json::from_str::<Map<_, _>>(raw).is_ok()) {
                    Some(raw) => out.push_str(raw),
                    None if bare_integers && key.parse::<i64>().is_ok() => out.push_str(key),
                    None => out.push_str(&Value::from(key.as_str()).to_string()),
                }
                out.push(':');
                write_value(item, bare_integers, out);
            }
            out.push('}');
        }
        scalar => out.push_str(&scalar.to_string()),
    }
}

fn quote_keys(input: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut out = Vec::with_capacity(input.len() + 16);
    let (mut open, mut containers) = (Vec::new(), 0);
    let mut expects_key = false;
    let mut rest = input;
    while let Some(&byte) = rest.first() {
        let len = if byte == b'"' {
            let len = string_len(rest)?;
            if expects_key && &rest[..len] == b"\"$ref\"" {
                return Err(invalid("it holds a `$ref` reference, which is not supported"));
            }
            out.extend_from_slice(&rest[..len]);
            len
        } else if expects_key && (byte == b'{' || byte == b'-' || byte.is_ascii_digit()) {
            let len = key_len(rest)?;
            let key = str::from_utf8(rest[..len].trim_ascii()).map_err(invalid)?;
            serde_json::to_writer(&mut out, key).map_err(invalid)?;
            len
        } else {
            match byte {
                b'{' | b'[' if open.len() == MAX_DEPTH => {
                    return Err(DecodeError::TooLarge { what: "the JSON body's nesting", limit: MAX_DEPTH });
                }
                b'{' | b'[' if containers == MAX_CONTAINERS => {
                    let what = "the number of arrays and objects in the JSON body";
                    return Err(DecodeError::TooLarge { what, limit: MAX_CONTAINERS });
                }
                b'{' | b'[' => {
                    containers += 1;
                    open.push(byte);
                }
                b'}' | b']' => drop(open.pop()),
                _ => {}
            }
            out.push(byte);
            1
        };
        if !byte.is_ascii_whitespace() {
            expects_key = len == 1 && matches!(byte, b'{' | b',') && open.last() == Some(&b'{');
        }
        rest = &rest[len..];
    }
    Ok(out)
}

/// The length of the string that starts `input`, quotes included.
fn string_len(input: &[u8]) -> Result<usize, DecodeError> {
    let mut at = 1;
    while let Some(found) = input.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if input[at + found] == b'"' {
            return Ok(at + found + 1);
        }
        at += found + 2;
    }
    Err(DecodeError::Truncated("a string in the JSON body"))
}

/// The length of the unquoted key that starts `input`, up to its colon.
fn key_len(input: &[u8]) -> Result<usize, DecodeError> {
    let (mut at, mut depth) = (0, 0_isize);
    while let Some(byte) = input.get(at) {
        match byte {
            b':' if depth <= 0 => return Ok(at),
            b'"' => at += string_len(&input[at..])? - 1,
            b'{' => depth += 1,
            b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    Err(DecodeError::Truncated("a key in the JSON body"))
}
