//! The body of a batch send: several messages for one queue.

use bytes::Bytes;

use super::DecodeError;
use super::reader::Reader;

/// 5.x adds the count to the queue offset as an `i16`, so one more corrupts the queue.
pub const MAX_MESSAGES: usize = i16::MAX as usize;
/// Bytes that each message takes beyond its body and properties.
pub const OVERHEAD: usize = 22;
/// From this size on, a body is written from its own buffer instead of being copied.
pub const COPY_LIMIT: usize = 4096;

/// Builds a batch body as a list of segments for a vectored write.
#[derive(Debug)]
pub struct BatchWriter {
    copied: Vec<u8>,
    /// Each large body, and where in `copied` it belongs.
    referenced: Vec<(usize, Bytes)>,
}

impl BatchWriter {
    /// Copies into `buffer`, which is empty.
    pub fn new(buffer: Vec<u8>) -> Self {
        Self { copied: buffer, referenced: Vec::new() }
    }

    /// Appends a message whose encoded properties are the given pieces, joined. Always inlined, so
    /// that a piece of a fixed length is copied without a call.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, flag: i32, body: &Bytes, properties: [&[u8]; N]) {
        let properties_len: usize = properties.iter().map(|piece| piece.len()).sum();
        // The magic code and the checksum, between size and flag, are not read.
        let mut head = [0; 20];
        head[..4].copy_from_slice(&((OVERHEAD + body.len() + properties_len) as u32).to_be_bytes());
        head[12..16].copy_from_slice(&flag.to_be_bytes());
        head[16..].copy_from_slice(&(body.len() as u32).to_be_bytes());
        self.copied.extend_from_slice(&head);
        if body.len() < COPY_LIMIT {
            self.copied.extend_from_slice(body);
        } else {
            self.referenced.push((self.copied.len(), body.clone()));
        }
        self.copied.extend_from_slice(&(properties_len as u16).to_be_bytes());
        for piece in &properties {
            if !piece.is_empty() {
                self.copied.extend_from_slice(piece);
            }
        }
    }

    /// `freeze` is `Bytes::from`, unless the caller wants its buffer back afterwards.
    pub fn finish(self, freeze: impl FnOnce(Vec<u8>) -> Bytes) -> Vec<Bytes> {
        let (mut copied, mut taken) = (freeze(self.copied), 0);
        let mut segments = Vec::with_capacity(2 * self.referenced.len() + 1);
        for (at, body) in self.referenced {
            segments.extend([copied.split_to(at - std::mem::replace(&mut taken, at)), body]);
        }
        segments.push(copied);
        segments
    }
}

/// One message of a batch, as views of the batch's buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchItem {
    pub flag: i32,
    pub body: Bytes,
    pub properties: Bytes,
}

pub fn decode(batch: &Bytes) -> Result<Vec<BatchItem>, DecodeError> {
    let mut reader = Reader::new(batch, "a message in a batch");
    let mut items = Vec::new();
    while reader.remaining() > 0 {
        reader.take(12)?;
        items.push(BatchItem {
            flag: reader.i32()?,
            body: batch.slice_ref(reader.long_bytes()?),
            properties: batch.slice_ref(reader.short_bytes()?),
        });
    }
    Ok(items)
}
