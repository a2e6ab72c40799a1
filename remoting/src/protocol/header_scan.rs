//! A short cut through the JSON header as brokers write it: flat ASCII with sorted keys, and
//! no spaces or escapes.
//!
//! Every reply of a 5.x broker has one, and a general parser takes three times as long over it.
//! Whatever else comes is left to that parser.

use super::header_json::language_code;
use super::{Encoding, Fields, Header};

pub(super) fn scan(text: &[u8]) -> Option<Header> {
    // One pass, which vectorises, rules out everything that a string could not hold as it stands.
    let is_odd = |byte: u8| u8::from(byte == b'\\') | u8::from(byte.cast_signed() < b' '.cast_signed());
    if text.iter().fold(0, |found, byte| found | is_odd(*byte)) != 0 {
        return None;
    }
    let mut rest = Rest(text);
    let mut header =
        Header { encoding: Encoding::Json, ..Header::new(rest.after(br#"{"code":"#)?.integer()?) };
    if rest.after(br#","extFields":{"#).is_some() {
        header.fields = rest.fields()?;
    }
    header.flag = rest.after(br#","flag":"#)?.integer()?;
    header.language = language_code(Some(rest.after(br#","language":"#)?.string()?));
    header.opaque = rest.after(br#","opaque":"#)?.integer()?;
    if rest.after(br#","remark":"#).is_some() {
        header.remark = str::from_utf8(rest.string()?).ok()?.to_owned();
    }
    header.version = rest.after(br#","serializeTypeCurrentRPC":"JSON","version":"#)?.integer()?;
    (rest.0 == b"}").then_some(header)
}

/// Most strings are short, and a search of their first two words needs no call.
#[inline(always)]
fn find_quote(text: &[u8]) -> Option<usize> {
    const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
    for (index, word) in text.as_chunks().0.iter().take(2).enumerate() {
        let zero_at_quotes = u64::from_le_bytes(*word) ^ (EACH_BYTE * u64::from(b'"'));
        let found = zero_at_quotes.wrapping_sub(EACH_BYTE) & !zero_at_quotes & (EACH_BYTE << 7);
        if found != 0 {
            return Some(index * 8 + found.trailing_zeros() as usize / 8);
        }
    }
    memchr::memchr(b'"', text)
}

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    #[inline(always)]
    fn after<const N: usize>(&mut self, literal: &[u8; N]) -> Option<&mut Self> {
        (_, self.0) = self.0.split_first_chunk().filter(|(first, _)| *first == literal)?;
        Some(self)
    }

    /// The members of an object that has been opened, and its end.
    #[inline]
    fn fields(&mut self) -> Option<Fields> {
        let mut fields = Fields::with_capacity(self.0.len());
        if self.after(b"}").is_some() {
            return Some(fields);
        }
        loop {
            let key = self.string()?;
            fields.push_raw(key, &[self.after(b":")?.string()?]);
            if self.after(b",").is_none() {
                return self.after(b"}").map(|_| fields);
            }
        }
    }

    #[inline(always)]
    fn string(&mut self) -> Option<&'a [u8]> {
        self.after(b"\"")?;
        let (string, rest) = self.0.split_at(find_quote(self.0)?);
        self.0 = &rest[1..];
        Some(string)
    }

    #[inline]
    fn integer(&mut self) -> Option<i32> {
        let (mut value, mut digits) = (0_u64, 0);
        while let Some(digit @ b'0'..=b'9') = self.0.get(digits).filter(|_| digits < 11) {
            (value, digits) = (value * 10 + u64::from(digit - b'0'), digits + 1);
        }
        let is_json = digits == 1 || (digits > 1 && self.0[0] != b'0');
        self.0 = &self.0[digits..];
        value.try_into().ok().filter(|_| is_json)
    }
}

#[cfg(test)]
mod tests {
    use super::super::header_json::parse;
    use super::*;

    const REPLY: &str = r#"{"code":10,"extFields":{"queueId":"0","msgId":"7F,8F","":"e"},"flag":1,"language":"GO","opaque":4711,"remark":"late","serializeTypeCurrentRPC":"JSON","version":513}"#;

    #[test]
    fn whatever_it_reads_the_general_parser_reads_alike() {
        assert_eq!(scan(REPLY.as_bytes()), Some(parse(REPLY).unwrap()));
        for (at, original) in REPLY.char_indices() {
            for replacement in ["", "\"", "\\", "0", "-", ",", ":", "{", "}", " ", "\n", "é", "99999999999"]
            {
                let changed = [&REPLY[..at], replacement, &REPLY[at + original.len_utf8()..]].concat();
                if let Some(header) = scan(changed.as_bytes()) {
                    assert_eq!(Ok(header), parse(&changed), "{changed}");
                }
            }
        }
    }
}
