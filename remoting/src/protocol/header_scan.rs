//! A short cut through the JSON header as brokers write it: flat, with no spaces and no escapes.
//!
//! Every reply of a 5.x broker has one, and a general parser takes three times as long over it.
//! Whatever else comes is left to that parser.

use super::header_json::language_code;
use super::{Encoding, Fields, Header};

pub(super) fn scan(text: &str) -> Option<Header> {
    // One pass, which vectorises, rules out everything that a string could not hold as it stands.
    if text.bytes().fold(false, |found, byte| found | (byte == b'\\') | (byte < b' ')) {
        return None;
    }
    let mut rest = Rest(text.as_bytes());
    let mut header =
        Header { encoding: Encoding::Json, language: language_code(None), version: 0, ..Header::new(0) };
    let mut has_code = false;
    rest.object(|rest, key| {
        match key {
            b"code" => (header.code, has_code) = (rest.integer()?, true),
            b"flag" => header.flag = rest.integer()?,
            b"opaque" => header.opaque = rest.integer()?,
            b"version" => header.version = rest.integer()?,
            b"language" => header.language = language_code(Some(rest.string()?)),
            b"remark" => header.remark = str::from_utf8(rest.string()?).ok()?.to_owned(),
            b"serializeTypeCurrentRPC" => _ = rest.string()?,
            b"extFields" => {
                header.fields = Fields::with_capacity(rest.0.len());
                rest.object(|rest, key| rest.string().map(|value| header.fields.push_raw(key, &[value])))?;
            }
            _ => return None,
        }
        Some(())
    })?;
    (has_code && rest.0.is_empty()).then_some(header)
}

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    #[inline]
    fn skip(&mut self, byte: u8) -> Option<()> {
        self.0.strip_prefix(&[byte]).map(|rest| self.0 = rest)
    }

    #[inline]
    fn object(&mut self, mut member: impl FnMut(&mut Self, &'a [u8]) -> Option<()>) -> Option<()> {
        self.skip(b'{')?;
        if self.skip(b'}').is_some() {
            return Some(());
        }
        loop {
            let key = self.string()?;
            self.skip(b':')?;
            member(self, key)?;
            if self.skip(b',').is_none() {
                return self.skip(b'}');
            }
        }
    }

    #[inline]
    fn string(&mut self) -> Option<&'a [u8]> {
        self.skip(b'"')?;
        let (string, rest) = self.0.split_at(memchr::memchr(b'"', self.0)?);
        self.0 = &rest[1..];
        Some(string)
    }

    #[inline]
    fn integer(&mut self) -> Option<i32> {
        let (digits, rest) = self.0.split_at(self.0.iter().position(|byte| !byte.is_ascii_digit())?);
        self.0 = rest;
        match digits {
            [] | [b'0', _, ..] => None,
            _ => digits
                .iter()
                .try_fold(0_i32, |value, digit| value.checked_mul(10)?.checked_add((digit - b'0').into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::header_json::parse;
    use super::*;

    const REPLY: &str = r#"{"code":10,"extFields":{"queueId":"0","msgId":"7F,8F","":"é"},"flag":1,"language":"GO","opaque":4711,"remark":"late","serializeTypeCurrentRPC":"JSON","version":513}"#;

    #[test]
    fn whatever_it_reads_the_general_parser_reads_alike() {
        assert_eq!(scan(REPLY), Some(parse(REPLY).unwrap()));
        for (at, original) in REPLY.char_indices() {
            for replacement in ["", "\"", "\\", "0", "-", ",", ":", "{", "}", " ", "\n", "x", "99999999999"] {
                let changed = [&REPLY[..at], replacement, &REPLY[at + original.len_utf8()..]].concat();
                if let Some(header) = scan(&changed) {
                    assert_eq!(Ok(header), parse(&changed), "{changed}");
                }
            }
        }
    }
}
