//! Runs several nodes against `MockCluster` on one thread, with tokio's clock paused and the client
//! simulation's network. A seed fixes everything, so that a run replays exactly.
//!
//! `LIFTMQ_BUS_SEEDS=100..2000` chooses other seeds, and `LIFTMQ_BUS_TRACE=1` prints what happens.

mod checks;
mod load;
mod plan;
mod world;

use std::time::Duration;

use plan::Plan;
use tokio::time::{sleep, timeout};
use world::World;

/// No run takes this long, unless something in it waits for ever.
const LONGEST_RUN: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq)]
struct Report {
    problems: Vec<String>,
    /// Of every call's end and every job's run, with its time.
    digest: u64,
}

async fn simulate(seed: u64) -> Report {
    let world = World::start(Plan::new(seed)).await;
    let faults = async {
        for round in &world.plan.rounds {
            sleep(round.rest).await;
            world.play(round).await;
        }
        checks::ring(&world).await;
    };
    tokio::select! {
        biased;
        () = faults => {}
        () = load::offer(&world, seed) => {}
    }
    checks::calls_work(&world).await;
    checks::jobs(&world).await;
    checks::shutdown(&world).await;
    checks::calls_ended(&world).await
}

/// On a new thread, as the client keeps some state for each.
fn run(seed: u64) -> Report {
    let thread = std::thread::spawn(move || {
        liftmq_remoting::simulation::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async { timeout(LONGEST_RUN, simulate(seed)).await.expect("the run ends") })
    });
    thread.join().unwrap_or_else(|_| Report { problems: vec!["it panicked".into()], digest: 0 })
}

#[test]
fn the_bus_keeps_its_promises() {
    let seeds = std::env::var("LIFTMQ_BUS_SEEDS").unwrap_or("0..8".into());
    let (first, end) = seeds.split_once("..").expect("the seeds are FIRST..END");
    let problems = (first.parse().unwrap()..end.parse().unwrap()).flat_map(|seed| {
        run(seed).problems.into_iter().map(move |problem| format!("seed {seed}: {problem}"))
    });
    let problems = Vec::from_iter(problems);
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn a_seed_replays_exactly_and_another_does_not() {
    let [first, other, again] = [3, 4, 3].map(run);
    assert_eq!(first, again);
    assert_ne!(first.digest, other.digest);
}
