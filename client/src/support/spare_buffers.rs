//! Small buffers that one thread fills and another is done with. Freeing each would have the two threads
//! contend for the allocator's lock, so they go back in bulk.

use std::cell::RefCell;

use super::Mutex;

/// Room for a tag, a key, a trace context and a few more properties.
const CAPACITY: usize = 192;
/// Under 1 MB for the whole process.
const MOST_KEPT: usize = 4096;
const TAKEN_AT_ONCE: usize = 64;

static SHARED: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

thread_local!(static AT_HAND: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) });

/// An empty buffer.
#[inline]
pub(crate) fn take() -> Vec<u8> {
    let spare = AT_HAND.try_with(|at_hand| {
        let mut at_hand = at_hand.borrow_mut();
        if at_hand.is_empty() {
            let mut shared = SHARED.lock();
            let rest = shared.len().saturating_sub(TAKEN_AT_ONCE);
            at_hand.extend(shared.drain(rest..));
        }
        at_hand.pop()
    });
    spare.ok().flatten().unwrap_or_else(|| Vec::with_capacity(CAPACITY))
}

/// Keeps those that have not grown, as far as there is room.
#[inline]
pub(crate) fn give(buffers: impl Iterator<Item = Vec<u8>>) {
    let mut buffers = buffers.filter(|buffer| buffer.capacity() == CAPACITY).peekable();
    if buffers.peek().is_some() {
        let mut shared = SHARED.lock();
        let room = MOST_KEPT - shared.len();
        shared.extend(buffers.take(room).map(|mut buffer| {
            buffer.clear();
            buffer
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_come_back_empty_and_only_so_many_are_kept() {
        give((0..2 * MOST_KEPT).map(|number| vec![1; CAPACITY + number % 2]));
        give((0..MOST_KEPT).map(|_| vec![1; CAPACITY]));
        assert!(SHARED.lock().len() <= MOST_KEPT);
        let taken = Vec::from_iter((0..2 * MOST_KEPT).map(|_| take()));
        assert!(taken.iter().all(|buffer| buffer.is_empty() && buffer.capacity() == CAPACITY));
    }
}
