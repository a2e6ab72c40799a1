//! The names that applications choose, and the topics and groups that are made of them.

use liftmq_remoting::simulation;
use md5::{Digest, Md5};
use smol_str::{SmolStr, format_smolstr};

use super::{Error, Result};

const MAX_NAME_LEN: usize = 64;
const SEPARATOR: &str = "--";

/// No name holds the separator or can complete one, so different names never join into the same topic.
pub(crate) fn check(what: &str, name: &str) -> Result<()> {
    let flaw = if name.is_empty() || name.len() > MAX_NAME_LEN {
        "it must have 1 to 64 characters"
    } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)) {
        "use only ASCII letters, digits and _ . -"
    } else if name.contains(SEPARATOR) || name.starts_with('-') || name.ends_with('-') {
        "a hyphen must stand between two other characters"
    } else {
        return Ok(());
    };
    let shown: String = name.chars().take(MAX_NAME_LEN).collect();
    Err(Error::invalid(format!("the {what} {shown:?} is not valid: {flaw}")))
}

/// A topic's or a group's name. RocketMQ allows no dot in one.
pub(crate) fn join<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    parts.into_iter().collect::<Vec<_>>().join(SEPARATOR).replace('.', "|")
}

pub(crate) fn random_id() -> SmolStr {
    format_smolstr!("{:032x}", simulation::random::<u128>())
}

/// The same on every node, whatever it was built with.
pub(crate) fn stable_hash(text: &str) -> u64 {
    u64::from_be_bytes(Md5::digest(text)[..8].try_into().expect("a digest has 16 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_two() {
        for bad in ["", "a--b", "a-", "-a", "a|b", "a b", "a%b", "*", &"a".repeat(65)] {
            assert!(check("name", bad).is_err(), "{bad:?}");
        }
        assert!(check("name", "vm.Start_2-x").is_ok());
        assert_eq!(join(["bus", "job", "vm.start"]), "bus--job--vm|start");
    }
}
