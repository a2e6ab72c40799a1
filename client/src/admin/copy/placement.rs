//! Which queue gets the messages of which.

use liftmq_remoting::protocol::java;

use crate::model::Queue;

/// A queue's place among its topic's, when those are sorted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub index: usize,
    pub count: usize,
}

/// `targets` is sorted, and not empty. An order key picks a queue by its place in that order, so with equally
/// many queues, keeping the place keeps the keys, whatever the brokers are called.
pub(super) fn place<'a>(from: &Queue, position: Option<Position>, targets: &'a [Queue]) -> &'a Queue {
    let namesake = || {
        let found = targets.binary_search_by_key(&(from.broker(), from.id()), |to| (to.broker(), to.id()));
        found.ok().map(|at| &targets[at])
    };
    let wrapped = |index: usize| &targets[index % targets.len()];
    match position {
        Some(Position { index, count }) if count >= targets.len() => wrapped(index),
        Some(Position { index, .. }) => namesake().unwrap_or(wrapped(index)),
        None => {
            let start = java::string_hash(from.broker()).unsigned_abs() as usize;
            namesake().unwrap_or(wrapped(start.wrapping_add(from.id() as usize)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(from: &[(&str, u32)], to: &[(&str, u32)]) -> String {
        let queues = |layout: &[(&str, u32)]| {
            Vec::from_iter(
                layout
                    .iter()
                    .flat_map(|(broker, count)| (0..*count).map(move |id| Queue::new("t", broker, id))),
            )
        };
        let (from, to) = (queues(from), queues(to));
        let names = from.iter().enumerate().map(|(index, queue)| {
            let to = place(queue, Some(Position { index, count: from.len() }), &to);
            format!("{}{}", to.broker(), to.id())
        });
        Vec::from_iter(names).join(" ")
    }

    #[test]
    fn places_are_kept_where_the_counts_agree_and_evenly_filled_where_not() {
        let from = [("a", 2), ("b", 2)];
        assert_eq!(placed(&from, &from), "a0 a1 b0 b1");
        assert_eq!(placed(&from, &[("b", 4)]), "b0 b1 b2 b3");
        assert_eq!(placed(&from, &[("a", 1), ("b", 1)]), "a0 b0 a0 b0");
        assert_eq!(placed(&from, &[("a", 4), ("b", 4)]), "a0 a1 b0 b1");
    }
}
