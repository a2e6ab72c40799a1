use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use super::buffers::{Buffers, WORTH_KEEPING};
use super::{CloseReason, Socket};
use crate::protocol::{Frame, Header};

const BUFFER_SIZE: usize = 64 * 1024;
/// A larger frame that is still arriving is read straight into its own allocation.
const OWN_BUFFER_FROM: usize = BUFFER_SIZE / 2;

/// Cuts a socket's bytes into frames.
///
/// Each body has an allocation of about its own size. Messages are views of it, so one that is kept
/// pins its own reply and nothing else, which is what the consumer's budget counts.
pub(super) struct FrameReader {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    /// A large frame so far, and its full length.
    large: Option<(Vec<u8>, usize)>,
    /// Kept only until a small frame comes. On a quiet connection, that is a heartbeat's reply.
    spare: Option<Buffers>,
    /// Set whenever bytes arrive, for the driver to clear.
    pub heard: bool,
}

impl FrameReader {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_SIZE].into(), start: 0, end: 0, large: None, spare: None, heard: false }
    }

    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        socket: &mut Box<dyn Socket>,
    ) -> Poll<Result<Frame, CloseReason>> {
        loop {
            if let Some(frame) = self.take_frame().map_err(CloseReason::Protocol)? {
                return Poll::Ready(Ok(frame));
            }
            let read = if let Some((frame, len)) = &mut self.large {
                let mut limited = (&mut *socket).take((*len - frame.len()) as u64);
                ready!(std::pin::pin!(limited.read_buf(frame)).poll(cx))?
            } else {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
                let mut space = ReadBuf::new(&mut self.buffer[self.end..]);
                ready!(Pin::new(&mut *socket).poll_read(cx, &mut space))?;
                self.end += space.filled().len();
                space.filled().len()
            };
            if read == 0 {
                return Poll::Ready(Err(CloseReason::Peer));
            }
            self.heard = true;
        }
    }

    fn take_frame(&mut self) -> Result<Option<Frame>, crate::protocol::DecodeError> {
        if let Some((frame, _)) = self.large.take_if(|(frame, len)| frame.len() == *len) {
            return Frame::decode(self.spare.get_or_insert_default().lend(frame)).map(Some);
        }
        let Some((prefix, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        let len = Frame::length(*prefix)?;
        if let Some(frame) = rest.get(..len) {
            self.start += 4 + len;
            let (header, body_at) = Header::decode(frame)?;
            let body = &frame[body_at..];
            if body.len() < WORTH_KEEPING {
                self.spare = None;
                return Ok(Some(Frame { header, body: Bytes::copy_from_slice(body) }));
            }
            let spare = self.spare.get_or_insert_default();
            let mut copy = spare.take_close(body.len());
            copy.extend_from_slice(body);
            return Ok(Some(Frame { header, body: spare.lend(copy) }));
        }
        if len >= OWN_BUFFER_FROM {
            let mut frame = self.spare.get_or_insert_default().take_close(len);
            frame.extend_from_slice(rest);
            self.large = Some((frame, len));
            self.start = self.end;
        }
        Ok(None)
    }
}
