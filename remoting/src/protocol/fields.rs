use std::fmt;

use super::DecodeError;
use super::reader::Reader;

/// A header's `extFields`, held in the binary header's own layout.
///
/// Headers have a dozen short fields, so one buffer and a scan beat a map, and a constant prefix
/// can be encoded once and copied.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fields(Vec<u8>);

impl Fields {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub(super) fn from_wire(wire: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(wire, "a header field");
        while reader.remaining() > 0 {
            reader.short_bytes()?;
            reader.long_bytes()?;
        }
        Ok(Self(wire.to_vec()))
    }

    pub(super) fn wire(&self) -> &[u8] {
        &self.0
    }

    /// Adds a field that is not yet there. Empty values are left out: the broker reads them as
    /// null, which breaks signatures.
    #[inline]
    pub fn push(&mut self, key: &str, value: &str) {
        self.push_joined(key, &[value.as_bytes()]);
    }

    /// Like [`push`](Self::push), for a value in pieces that together are UTF-8.
    #[inline]
    pub fn push_joined(&mut self, key: &str, pieces: &[&[u8]]) {
        self.push_raw(key.as_bytes(), pieces);
    }

    #[inline(always)]
    pub(super) fn push_raw(&mut self, key: &[u8], pieces: &[&[u8]]) {
        let Ok(key_len) = i16::try_from(key.len()) else { return };
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        if len > 0 {
            self.0.extend_from_slice(&key_len.to_be_bytes());
            self.0.extend_from_slice(key);
            self.0.extend_from_slice(&(len as u32).to_be_bytes());
            pieces.iter().for_each(|piece| self.0.extend_from_slice(piece));
        }
    }

    pub fn append(&mut self, other: &Fields) {
        self.0.extend_from_slice(&other.0);
    }

    /// Replaces a field; an empty value removes it.
    pub fn set(&mut self, key: &str, value: &str) {
        if self.get(key).is_some() {
            *self = self.iter().filter(|(other, _)| *other != key).collect();
        }
        self.push(key, value);
    }

    #[inline]
    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.raw().find(|(other, _)| *other == key.as_bytes())?;
        str::from_utf8(value).ok()
    }

    /// Reads a typed field. Ask for an `Option` where it may be absent.
    pub fn parse<T: FieldValue>(&self, key: &'static str) -> Result<T, DecodeError> {
        match self.get(key) {
            None => T::absent().ok_or(DecodeError::MissingField(key)),
            Some(text) => {
                T::parse(text).ok_or_else(|| DecodeError::invalid("header field", format!("{key}={text:?}")))
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.raw().filter_map(|(key, value)| Some((str::from_utf8(key).ok()?, str::from_utf8(value).ok()?)))
    }

    #[inline]
    fn raw(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut reader = Reader::new(&self.0, "a header field");
        std::iter::from_fn(move || Some((reader.short_bytes().ok()?, reader.long_bytes().ok()?)))
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Fields {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut fields = Self::default();
        pairs.into_iter().for_each(|(key, value)| fields.push(key, value));
        fields
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hide = |(key, value)| (key, if super::signing::is_secret(key) { "<hidden>" } else { value });
        f.debug_map().entries(self.iter().map(hide)).finish()
    }
}

/// A value that travels as the text of a header field.
pub trait FieldValue: Sized {
    fn push_to(&self, key: &str, fields: &mut Fields);
    fn parse(text: &str) -> Option<Self>;
    /// What a missing field reads as; `None` makes it an error.
    fn absent() -> Option<Self> {
        None
    }
}

macro_rules! integer_field {
    ($($integer:ty),*) => {$(
        impl FieldValue for $integer {
            #[inline]
            fn push_to(&self, key: &str, fields: &mut Fields) {
                fields.push(key, itoa::Buffer::new().format(*self));
            }
            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}
integer_field!(i32, i64, u32, u64);

impl FieldValue for bool {
    fn push_to(&self, key: &str, fields: &mut Fields) {
        fields.push(key, if *self { "true" } else { "false" });
    }
    fn parse(text: &str) -> Option<Self> {
        Some(text.eq_ignore_ascii_case("true"))
    }
    fn absent() -> Option<Self> {
        Some(false)
    }
}

impl FieldValue for String {
    fn push_to(&self, key: &str, fields: &mut Fields) {
        fields.push(key, self);
    }
    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
    fn absent() -> Option<Self> {
        Some(String::new())
    }
}

impl<T: FieldValue> FieldValue for Option<T> {
    fn push_to(&self, key: &str, fields: &mut Fields) {
        if let Some(value) = self {
            value.push_to(key, fields);
        }
    }
    fn parse(text: &str) -> Option<Self> {
        T::parse(text).map(Some)
    }
    fn absent() -> Option<Self> {
        Some(None)
    }
}
