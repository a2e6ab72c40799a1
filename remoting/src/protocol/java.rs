//! Java's hashing and ordering, which every member of a mixed group has to share.

use std::cmp::Ordering;

/// `String.hashCode`.
#[inline]
pub fn string_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

/// `Long.hashCode`.
pub fn long_hash(value: i64) -> i32 {
    (value ^ (value >> 32)) as i32
}

/// Guava's jump hash of `text`'s hash code, by which proxies place message groups and brokers claim lite topics.
pub fn consistent_hash(text: &str, buckets: usize) -> usize {
    let (mut state, mut bucket) = (i64::from(string_hash(text)) as u64, 0);
    loop {
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let fraction = f64::from(((state >> 33) as i32).wrapping_add(1)) / 2_f64.powi(31);
        match usize::try_from(((bucket + 1) as f64 / fraction) as i32) {
            Ok(next) if next < buckets => bucket = next,
            _ => return bucket,
        }
    }
}

/// `String.compareTo`, which orders by UTF-16 unit and so differs from Rust above U+FFFF.
pub fn compare(a: &str, b: &str) -> Ordering {
    a.encode_utf16().cmp(b.encode_utf16())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_match_known_java_values() {
        assert_eq!(string_hash("hello"), 99_162_322);
        assert_eq!(string_hash("Aa"), string_hash("BB"));
        assert_eq!(string_hash("polygenelubricants"), i32::MIN);
        assert_eq!(string_hash("😀"), 1_772_899);
        assert_eq!([long_hash(-1), long_hash(1 << 32), long_hash(i64::MIN)], [0, 1, i32::MIN]);
    }

    #[test]
    fn surrogates_sort_before_the_end_of_the_basic_plane() {
        assert_eq!(compare("😀", "\u{FFFD}"), Ordering::Less);
    }
}
