//! What all that the bus stores has in common: it is a JSON object whose `v` gives its format.

use bytes::Bytes;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Error, ErrorKind, Result};

const CURRENT: u32 = 1;
/// Room for an envelope with a small message, which is then written without growing.
const USUAL_BYTES: usize = 512;

/// A record's `v`. It refuses any other format, so no way of reading a record can skip that check.
#[derive(Clone, Copy)]
pub(crate) struct Version;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(CURRENT)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            CURRENT => Ok(Self),
            v => Err(de::Error::custom(other_format("a record", v))),
        }
    }
}

fn other_format(what: &str, v: u32) -> String {
    format!("{what} has format version {v}, and this node reads only {CURRENT}")
}

/// For the bus's own records, which hold only strings, numbers and JSON.
pub(crate) fn encode(record: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(USUAL_BYTES);
    serde_json::to_writer(&mut bytes, record).expect("a record's maps have string keys");
    bytes.into()
}

/// Reads a record that has a [`Version`], and tells another format from damage.
pub(crate) fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u32,
    }
    // Checking the text once is quicker than checking each of its strings.
    str::from_utf8(bytes).map_err(de::Error::custom).and_then(serde_json::from_str).map_err(|error| {
        let flaw = match serde_json::from_slice(bytes) {
            Ok(Versioned { v }) if v != CURRENT => other_format(what, v),
            _ => format!("{what} cannot be read: {error}"),
        };
        Error::new(ErrorKind::Decode, flaw)
    })
}
