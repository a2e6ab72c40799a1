//! The simulation itself. `reliability simulate` runs its seeds in bulk.

use liftmq_tests::simulation::{Options, run};

#[test]
fn a_seed_replays_exactly_over_grpc_too() {
    let [first, again] = [1_000_003; 2].map(|seed| run(seed, Options::default()));
    assert!(first.sends > 0 && first.problems.is_empty(), "{first:?}");
    assert_eq!(first, again);
}

#[test]
fn a_seed_replays_exactly_and_another_does_not() {
    let [first, other, again] = [3, 4, 3].map(|seed| run(seed, Options::default()));
    assert!(first.sends > 0 && first.problems.is_empty(), "{first:?}");
    assert_eq!(first, again);
    assert_ne!(first.digest, other.digest);
}

/// Each shows a fault that the client has had. A change to the plan gives a seed another meaning.
#[test]
fn seeds_that_have_failed_stay_mended() {
    for seed in [29, 64, 677, 685, 1020, 1101, 1276, 1596, 2057, 4640, 5241, 9377, 11045] {
        assert_eq!(run(seed, Options::default()).problems, [""; 0], "seed {seed}");
    }
}
