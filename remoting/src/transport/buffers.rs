//! Reuses the buffers of large frames. The allocator would hand each back to the system, and
//! faulting its pages in again costs more than filling them.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

/// Smaller buffers are the allocator's business.
pub(super) const WORTH_KEEPING: usize = 16 * 1024;
const MOST_BYTES_KEPT: usize = 4 * 1024 * 1024;

#[derive(Default)]
pub struct Buffers(Arc<Mutex<Kept>>);

#[derive(Default)]
struct Kept {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

struct Lent {
    buffer: Vec<u8>,
    lender: Weak<Mutex<Kept>>,
}

impl Buffers {
    /// An empty buffer with room for `bytes`.
    pub fn take(&self, bytes: usize) -> Vec<u8> {
        if bytes < WORTH_KEEPING {
            return Vec::with_capacity(bytes);
        }
        let kept = self.pop().filter(|buffer| buffer.capacity() >= bytes);
        kept.unwrap_or_else(|| Vec::with_capacity(bytes.next_power_of_two()))
    }

    /// The same for contents that may be held for long, so at most an eighth is spare.
    pub(super) fn take_close(&self, bytes: usize) -> Vec<u8> {
        let kept = self.pop().filter(|buffer| (bytes..=bytes + bytes / 8).contains(&buffer.capacity()));
        kept.unwrap_or_else(|| Vec::with_capacity(bytes + bytes / 16))
    }

    /// The last one back is the likeliest to be in a cache still.
    fn pop(&self) -> Option<Vec<u8>> {
        let mut kept = self.0.lock();
        kept.buffers.pop().inspect(|buffer| kept.bytes -= buffer.capacity())
    }

    /// The buffer comes back when the last view of it is dropped.
    pub fn lend(&self, buffer: Vec<u8>) -> Bytes {
        if buffer.capacity() < WORTH_KEEPING {
            return buffer.into();
        }
        Bytes::from_owner(Lent { buffer, lender: Arc::downgrade(&self.0) })
    }
}

impl std::fmt::Debug for Buffers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Buffers({} bytes)", self.0.lock().bytes)
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(lender) = self.lender.upgrade() else { return };
        let mut kept = lender.lock();
        if kept.bytes + self.buffer.capacity() <= MOST_BYTES_KEPT {
            self.buffer.clear();
            kept.bytes += self.buffer.capacity();
            kept.buffers.push(std::mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_come_back_empty_after_their_last_view_and_up_to_a_limit() {
        let buffers = Buffers::default();
        let mut first = buffers.take(WORTH_KEEPING);
        first.push(1);
        let (address, view) = (first.as_ptr(), buffers.lend(first).slice(..1));
        assert!(buffers.0.lock().buffers.is_empty());
        drop(view);
        let again = buffers.take(WORTH_KEEPING);
        assert_eq!((again.as_ptr(), again.len()), (address, 0));

        drop([(); 5].map(|()| buffers.lend(buffers.take(MOST_BYTES_KEPT / 4))));
        assert_eq!(buffers.0.lock().buffers.len(), 4);
        assert!(buffers.take_close(WORTH_KEEPING).capacity() <= WORTH_KEEPING / 8 * 9);
    }
}
