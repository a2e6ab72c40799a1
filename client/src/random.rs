//! Random numbers for ids and for spreading load. `rand` would add six crates to every application.

use std::hash::{BuildHasher, RandomState};

/// Each `RandomState` is a hash function under a new 128-bit key, and the keys start from the
/// operating system's entropy. So processes differ even where their clocks, addresses and pids do not.
pub(crate) fn bits() -> u64 {
    RandomState::new().hash_one(0_u8)
}

/// A place to start in a list, to be taken modulo its length. Adding to it cannot overflow.
pub(crate) fn start() -> usize {
    (bits() >> 33) as usize
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::thread;

    #[test]
    fn threads_never_repeat_each_other_and_every_bit_varies() {
        let draw = || Vec::from_iter((0..1000).map(|_| super::bits()));
        let drawn: HashSet<u64> = (0..4).flat_map(|_| thread::spawn(draw).join().unwrap()).collect();
        assert_eq!(drawn.len(), 4000);
        for bit in 0..64 {
            let ones = drawn.iter().filter(|bits| *bits >> bit & 1 == 1).count();
            assert!((1700..2300).contains(&ones), "bit {bit} is set in {ones} of 4000");
        }
    }
}
