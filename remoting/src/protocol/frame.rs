use bytes::{BufMut, Bytes};

use super::reader::Reader;
use super::{DecodeError, Fields, header_json};

/// The largest frame that a RocketMQ server reads or writes, length prefix included.
pub const MAX_FRAME_SIZE: usize = 16 * 1024 * 1024;

/// Ordinals of RocketMQ releases, as carried in [`Header::version`].
pub mod version {
    pub const V4_9_4: i32 = 401;
    pub const V4_9_5: i32 = 403;
    pub const V5_0_0: i32 = 413;
    pub const V5_1_0: i32 = 433;
    pub const V5_2_0: i32 = 453;
    pub const V5_3_3: i32 = 479;
    pub const V5_4_0: i32 = 493;
    pub const V5_5_0: i32 = 513;
    /// What our requests claim: new enough for standard route JSON and for GO_AWAY.
    pub const OURS: i32 = V5_3_3;
}

const RESPONSE: i32 = 1;
const ONEWAY: i32 = 2;
const LANGUAGE_OTHER: u8 = 7;
const LANGUAGE_RUST: u8 = 12;

/// How a header is written. Each frame says which it uses, so they mix on one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    Json,
    #[default]
    Binary,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub encoding: Encoding,
    pub code: i32,
    pub language: u8,
    pub version: i32,
    pub opaque: i32,
    pub flag: i32,
    pub remark: String,
    pub fields: Fields,
}

impl Header {
    pub fn new(code: i32) -> Self {
        Self {
            encoding: Encoding::Binary,
            code,
            language: LANGUAGE_RUST,
            version: version::OURS,
            opaque: 0,
            flag: 0,
            remark: String::new(),
            fields: Fields::default(),
        }
    }

    pub fn is_response(&self) -> bool {
        self.flag & RESPONSE != 0
    }

    pub fn is_oneway(&self) -> bool {
        self.flag & ONEWAY != 0
    }

    pub fn mark_response(&mut self, opaque: i32) {
        self.flag |= RESPONSE;
        self.opaque = opaque;
    }

    pub fn mark_oneway(&mut self) {
        self.flag |= ONEWAY;
    }

    /// For a server before 4.9.4. It reads Rust's language code as null, and then throws when it
    /// resets a group's offsets or passes a member's answer on.
    pub(crate) fn use_old_language(&mut self) {
        if self.language == LANGUAGE_RUST {
            self.language = LANGUAGE_OTHER;
        }
    }

    /// The sender's language, as Java's `LanguageCode` names it.
    pub fn language_name(&self) -> &'static str {
        header_json::language_name(self.language)
    }

    /// An upper bound on what [`encode`](Self::encode) writes.
    pub fn size_bound(&self) -> usize {
        let text = self.remark.len() + self.fields.wire().len();
        // A control character takes six bytes in JSON.
        if self.is_binary() { 29 + text } else { 200 + 6 * text }
    }

    /// POP's codes do not fit the binary header, so they go as JSON whatever was asked for.
    fn is_binary(&self) -> bool {
        self.encoding == Encoding::Binary && i16::try_from(self.code).is_ok()
    }

    /// Writes everything of a frame that precedes its body.
    pub fn encode(&self, body_len: usize, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64(0);
        let binary = self.is_binary();
        if binary {
            out.put_i16(self.code as i16);
            out.put_u8(self.language);
            out.put_i16(self.version as i16);
            out.put_i32(self.opaque);
            out.put_i32(self.flag);
            for part in [self.remark.as_bytes(), self.fields.wire()] {
                out.put_u32(part.len() as u32);
                out.extend_from_slice(part);
            }
        } else {
            header_json::encode(self, out);
        }
        let header_len = out.len() - start - 8;
        let mut prefix = &mut out[start..];
        prefix.put_u32((4 + header_len + body_len) as u32);
        prefix.put_u32(u32::from(binary) << 24 | header_len as u32);
    }

    /// Decodes the header of a frame whose length prefix is already off, and says where the body starts.
    pub fn decode(frame: &[u8]) -> Result<(Self, usize), DecodeError> {
        let mut reader = Reader::new(frame, "the frame header");
        let mark = reader.i32()? as u32;
        let bytes = reader.take(mark as usize & 0xFF_FFFF)?;
        let header = match mark >> 24 {
            0 => header_json::decode(bytes)?,
            1 => Self::decode_binary(bytes)?,
            other => return Err(DecodeError::invalid("header encoding", other)),
        };
        Ok((header, 4 + bytes.len()))
    }

    fn decode_binary(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(bytes, "the binary header");
        Ok(Self {
            encoding: Encoding::Binary,
            code: reader.i16()?.into(),
            language: reader.u8()?,
            version: reader.i16()?.into(),
            opaque: reader.i32()?,
            flag: reader.i32()?,
            remark: String::from_utf8_lossy(reader.long_bytes()?).into_owned(),
            fields: Fields::from_wire(reader.long_bytes()?)?,
        })
    }
}

/// One request or response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub header: Header,
    pub body: Bytes,
}

impl Frame {
    pub fn new(code: i32) -> Self {
        Self { header: Header::new(code), body: Bytes::new() }
    }

    /// A response that carries only a code and a remark.
    pub fn failure(code: i32, remark: impl Into<String>) -> Self {
        let mut frame = Self::new(code);
        frame.header.remark = remark.into();
        frame
    }

    /// How many bytes follow this length prefix.
    pub fn length(prefix: [u8; 4]) -> Result<usize, DecodeError> {
        match u32::from_be_bytes(prefix) as usize {
            len if len > MAX_FRAME_SIZE - 4 => {
                Err(DecodeError::TooLarge { what: "the frame's size in bytes", limit: MAX_FRAME_SIZE })
            }
            len => Ok(len),
        }
    }

    /// Decodes what follows a length prefix. The body is a view of `frame`.
    pub fn decode(frame: Bytes) -> Result<Self, DecodeError> {
        let (header, body_at) = Header::decode(&frame)?;
        Ok(Self { header, body: frame.slice(body_at..) })
    }

    /// Writes the whole frame, length prefix included.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.header.encode(self.body.len(), out);
        out.extend_from_slice(&self.body);
    }
}
