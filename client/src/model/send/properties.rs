//! A message's properties in wire form, with no allocation while they are short.

use std::ops::Range;

use liftmq_remoting::protocol::properties::{self, KEY_END, VALUE_END, key};

use crate::support::spare_buffers;

/// Enough for a tag and a short key, or for an order key of up to 15 bytes.
const INLINE: usize = 30;

#[derive(Clone)]
pub(crate) enum Properties {
    Inline {
        len: u8,
        bytes: [u8; INLINE],
    },
    Heap {
        text: Vec<u8>,
        /// Has the [`bit_of`] each name, so that most new names need no search for an older value.
        names: u32,
        /// If set, there is a key that is not blank. That spares a search in each message of a batch.
        surely_has_key: bool,
    },
}

#[inline(always)]
fn bit_of(name: &[u8]) -> u32 {
    1 << ((name.len() + name.last().map_or(0, |last| usize::from(*last))) % 32)
}

#[inline(always)]
fn is_plain_key(name: &[u8], value: &[u8]) -> bool {
    name == key::KEYS.as_bytes() && value.first().is_some_and(u8::is_ascii_graphic)
}

impl Properties {
    pub const EMPTY: Self = Self::Inline { len: 0, bytes: [0; INLINE] };

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Inline { len, bytes } => &bytes[..usize::from(*len)],
            Self::Heap { text, .. } => text,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.as_bytes().len()
    }

    #[inline(always)]
    pub fn get(&self, name: &str) -> Option<&str> {
        let may_have = match self {
            Self::Inline { len, bytes } => {
                usize::from(*len) > name.len()
                    && name
                        .bytes()
                        .next()
                        .is_none_or(|first| bytes.iter().fold(false, |seen, byte| seen | (*byte == first)))
            }
            Self::Heap { names, .. } => names & bit_of(name.as_bytes()) != 0,
        };
        if may_have { properties::get(self.as_bytes(), name) } else { None }
    }

    #[inline]
    pub fn surely_has_key(&self) -> bool {
        matches!(self, Self::Heap { surely_has_key: true, .. })
    }

    /// Leaves it empty, and gives its allocation for another message to use.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Vec<u8>> {
        let Self::Heap { text, surely_has_key, .. } = self else { return None };
        *surely_has_key = false;
        Some(std::mem::take(text))
    }

    /// Replaces one property; an empty value removes it. Neither part may hold a separator.
    #[inline(always)]
    pub fn set(&mut self, name: &str, value: &str) {
        if let Some(old) = self.get(name) {
            let value_at = old.as_ptr().addr() - self.as_bytes().as_ptr().addr();
            self.remove(value_at - name.len() - 1..value_at + old.len() + 1);
        }
        if !value.is_empty() {
            self.push(name.as_bytes(), value.as_bytes());
        }
    }

    #[inline(always)]
    fn push(&mut self, name: &[u8], value: &[u8]) {
        let added = name.len() + value.len() + 2;
        if let Self::Inline { len, bytes } = self {
            let (old, free) = bytes.split_at_mut(usize::from(*len));
            if added <= free.len() {
                free[..name.len()].copy_from_slice(name);
                free[name.len()] = KEY_END;
                free[name.len() + 1..added - 1].copy_from_slice(value);
                free[added - 1] = VALUE_END;
                *len += added as u8;
                return;
            }
            *self = Self::on_heap(old);
        }
        if let Self::Heap { text, names, surely_has_key } = self {
            *names |= bit_of(name);
            *surely_has_key |= is_plain_key(name, value);
            text.reserve(added);
            text.extend_from_slice(name);
            text.push(KEY_END);
            text.extend_from_slice(value);
            text.push(VALUE_END);
        }
    }

    #[inline(never)]
    fn remove(&mut self, property: Range<usize>) {
        match self {
            Self::Inline { len, bytes } => {
                bytes.copy_within(property.end.., property.start);
                *len -= property.len() as u8;
            }
            Self::Heap { text, surely_has_key, .. } => {
                *surely_has_key &= !text[property.start..].starts_with(key::KEYS.as_bytes());
                text.drain(property);
            }
        }
    }

    #[inline(never)]
    fn on_heap(old: &[u8]) -> Self {
        let (mut text, mut names, mut surely_has_key, mut start) = (spare_buffers::take(), 0, false, 0);
        text.extend_from_slice(old);
        for (at, byte) in old.iter().enumerate() {
            if *byte == KEY_END {
                names |= bit_of(&old[start..at]);
                surely_has_key |= is_plain_key(&old[start..at], &old[at + 1..]);
            } else if *byte == VALUE_END {
                start = at + 1;
            }
        }
        Self::Heap { text, names, surely_has_key }
    }

    #[inline(never)]
    pub fn retain(&mut self, keep: &dyn Fn(&str) -> bool) {
        if properties::iter(self.as_bytes()).any(|(name, _)| !keep(name)) {
            let old = std::mem::replace(self, Self::EMPTY);
            for (name, value) in properties::iter(old.as_bytes()).filter(|(name, _)| keep(name)) {
                self.push(name.as_bytes(), value.as_bytes());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_inline_form_is_the_wire_form(edits in prop::collection::vec(("[abé]{1,2}|KEYS", "[xé ]{0,14}"), 0..12)) {
            let (mut ours, mut plain) = (Properties::EMPTY, String::new());
            for (name, value) in edits {
                ours.set(&name, &value);
                properties::set(&mut plain, &name, &value);
                prop_assert_eq!((ours.as_bytes(), ours.len()), (plain.as_bytes(), plain.len()));
                prop_assert_eq!(ours.get("ab"), properties::get(plain.as_bytes(), "ab"));
                prop_assert!(!ours.surely_has_key() || ours.get("KEYS").is_some_and(|keys| keys.starts_with('x')));
            }
        }
    }
}
