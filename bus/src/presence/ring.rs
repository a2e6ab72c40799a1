//! A consistent-hash ring. Every node must build the same one, so its hash is part of the wire format.

use crate::model::names::stable_hash as hash;

const POINTS_PER_NODE: u32 = 256;

/// Points in order, each with the index of its node.
pub(super) struct Ring(Vec<(u64, usize)>);

impl Ring {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let points_of = |(index, name): (usize, &'a str)| {
            (0..POINTS_PER_NODE).map(move |point| (hash(&format!("{name}#{point}")), index))
        };
        let mut points: Vec<_> = names.enumerate().flat_map(points_of).collect();
        points.sort_unstable();
        Self(points)
    }

    pub fn owner(&self, id: &str) -> Option<usize> {
        let place = hash(id);
        let next = self.0.partition_point(|(point, _)| *point < place);
        self.0.get(next).or(self.0.first()).map(|(_, index)| *index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: usize = 20_000;

    fn owners(nodes: usize) -> Vec<usize> {
        let names: Vec<_> = (0..nodes).map(|node| format!("node-{node}")).collect();
        let ring = Ring::new(names.iter().map(String::as_str));
        (0..IDS).map(|id| ring.owner(&format!("vm-{id}")).unwrap()).collect()
    }

    #[test]
    fn a_join_or_a_leave_moves_one_nodes_share_and_nothing_else() {
        for nodes in [2, 3, 5, 10] {
            let (fewer, more) = (owners(nodes - 1), owners(nodes));
            let moved: Vec<_> = fewer.iter().zip(&more).filter(|(old, new)| old != new).collect();
            assert!(moved.iter().all(|(_, new)| **new == nodes - 1));
            let share = (moved.len() * nodes) as f64 / IDS as f64;
            assert!((0.8..1.2).contains(&share), "{share} of a fair share moved among {nodes}");
        }
    }

    #[test]
    fn the_hash_is_the_start_of_md5() {
        assert_eq!(hash("abc"), 0x9001_5098_3cd2_4fb0);
        assert_eq!(Ring::new([].into_iter()).owner("vm-1"), None);
    }
}
