//! gRPC's framing: a byte that says whether the message is compressed, its length, and the message.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::encoding::{DecodeContext, decode_key, skip_field};

use crate::protocol::{DecodeError, MAX_FRAME_SIZE};

pub const MAX_MESSAGE_SIZE: usize = MAX_FRAME_SIZE;
/// An empty entry of a list takes two bytes on the wire and hundreds in memory, so they are counted first.
const MAX_FIELDS: usize = 131_072;
const PREFIX: usize = 5;

pub fn frame(message: &impl prost::Message) -> Bytes {
    let mut framed = Vec::with_capacity(PREFIX + message.encoded_len());
    framed.put_bytes(0, PREFIX);
    message.encode_raw(&mut framed);
    let len = (framed.len() - PREFIX) as u32;
    framed[1..PREFIX].copy_from_slice(&len.to_be_bytes());
    framed.into()
}

/// Cuts a stream's bytes into messages. It allocates only for bytes that have arrived.
#[derive(Debug, Default)]
pub struct Deframer(BytesMut);

impl Deframer {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Whether the stream may end here.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// None until the next message is whole.
    pub fn pop<M: prost::Message + Default>(&mut self) -> Result<Option<M>, DecodeError> {
        let Some(&[flag, ref len @ ..]) = self.0.first_chunk::<PREFIX>() else { return Ok(None) };
        let len = u32::from_be_bytes(*len) as usize;
        if flag != 0 {
            return Err(DecodeError::invalid("gRPC frame", "it is compressed, which was not agreed"));
        } else if len > MAX_MESSAGE_SIZE {
            return Err(DecodeError::TooLarge {
                what: "a gRPC message's size in bytes",
                limit: MAX_MESSAGE_SIZE,
            });
        } else if self.0.len() < PREFIX + len {
            return Ok(None);
        }
        self.0.advance(PREFIX);
        let message = self.0.split_to(len).freeze();
        let invalid = |error| DecodeError::invalid("gRPC message", format!("{error}"));
        if has_too_many_fields(&message).map_err(invalid)? {
            return Err(DecodeError::TooLarge {
                what: "a gRPC message's count of fields",
                limit: MAX_FIELDS,
            });
        }
        M::decode(message).map(Some).map_err(invalid)
    }
}

fn has_too_many_fields(mut message: &[u8]) -> Result<bool, prost::DecodeError> {
    for _ in 0..MAX_FIELDS {
        if message.is_empty() {
            break;
        }
        let (tag, wire_type) = decode_key(&mut message)?;
        skip_field(wire_type, tag, &mut message, DecodeContext::default())?;
    }
    Ok(!message.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grpc::{QueryRouteReply, Status};

    fn pop(bytes: &[u8]) -> Result<Option<QueryRouteReply>, DecodeError> {
        let mut deframer = Deframer::default();
        deframer.push(bytes);
        deframer.pop()
    }

    #[test]
    fn messages_come_whole_however_their_bytes_are_cut() {
        let sent = [Status::new(20_000, "fine"), Status::default(), Status::new(1, "x".repeat(300))];
        let bytes = sent.each_ref().map(frame).concat();
        for size in 1..20 {
            let (mut deframer, mut got) = (Deframer::default(), Vec::new());
            for chunk in bytes.chunks(size) {
                deframer.push(chunk);
                got.extend(std::iter::from_fn(|| deframer.pop::<Status>().unwrap()));
            }
            assert!(got == sent && deframer.is_empty());
        }
    }

    #[test]
    fn sizes_and_counts_are_refused_before_anything_is_allocated_for_them() {
        let refusal = |bytes: &[u8]| pop(bytes).unwrap_err().to_string();
        assert!(refusal(&[0, 1, 0, 0, 1]).contains("size in bytes"));
        assert!(refusal(&[1, 0, 0, 0, 0]).contains("compressed"));
        let empty_queues = [0x12, 0].repeat(MAX_FIELDS + 1);
        let framed = [&[0][..], &(empty_queues.len() as u32).to_be_bytes(), &empty_queues].concat();
        assert!(refusal(&framed).contains("count of fields"));
    }
}
