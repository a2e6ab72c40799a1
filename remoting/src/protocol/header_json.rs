//! The JSON header, whose fields go straight into [`Fields`], with no map between.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{DecodeError, Encoding, Fields, Header, header_scan};

const LANGUAGES: [&str; 14] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP", "OMS",
    "RUST", "NODE_JS",
];
const OTHER: usize = 7;

pub(super) fn language_name(language: u8) -> &'static str {
    LANGUAGES.get(usize::from(language)).unwrap_or(&LANGUAGES[OTHER])
}

pub(super) fn language_code(name: Option<&[u8]>) -> u8 {
    LANGUAGES.iter().position(|known| Some(known.as_bytes()) == name).unwrap_or(OTHER) as u8
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Written<'a> {
    code: i32,
    ext_fields: &'a Fields,
    flag: i32,
    language: &'a str,
    opaque: i32,
    #[serde(skip_serializing_if = "str::is_empty")]
    remark: &'a str,
    /// The frame says this too, but the crate `rocketmq-client-rust` ignores a reply without it.
    #[serde(rename = "serializeTypeCurrentRPC")]
    encoding: &'static str,
    version: i32,
}

pub(super) fn encode(header: &Header, out: &mut Vec<u8>) {
    let written = Written {
        code: header.code,
        ext_fields: &header.fields,
        flag: header.flag,
        language: header.language_name(),
        opaque: header.opaque,
        remark: &header.remark,
        encoding: "JSON",
        version: header.version,
    };
    serde_json::to_writer(out, &written).expect("numbers and strings always serialise into memory");
}

/// Borrows from the input unless the string has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Read<'a> {
    code: i32,
    ext_fields: Option<Fields>,
    #[serde(default)]
    flag: i32,
    #[serde(borrow)]
    language: Option<Text<'a>>,
    #[serde(default)]
    opaque: i32,
    remark: Option<String>,
    #[serde(default)]
    version: i32,
}

pub(super) fn decode(bytes: &[u8]) -> Result<Header, DecodeError> {
    header_scan::scan(bytes).map_or_else(|| parse(str::from_utf8(bytes).map_err(invalid)?), Ok)
}

fn invalid(error: impl fmt::Display) -> DecodeError {
    DecodeError::invalid("JSON header", error)
}

pub(super) fn parse(text: &str) -> Result<Header, DecodeError> {
    let read: Read<'_> = serde_json::from_str(text).map_err(invalid)?;
    Ok(Header {
        encoding: Encoding::Json,
        code: read.code,
        language: language_code(read.language.as_ref().map(|name| name.0.as_bytes())),
        version: read.version,
        opaque: read.opaque,
        flag: read.flag,
        remark: read.remark.unwrap_or_default(),
        fields: read.ext_fields.unwrap_or_default(),
    })
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Fields;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map of strings")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Fields, A::Error> {
                let mut fields = Fields::with_capacity(256);
                while let Some((key, value)) = map.next_entry::<Text<'de>, Option<Text<'de>>>()? {
                    fields.push(&key.0, value.as_ref().map_or("", |value| &value.0));
                }
                Ok(fields)
            }
        }
        deserializer.deserialize_map(Collect)
    }
}
