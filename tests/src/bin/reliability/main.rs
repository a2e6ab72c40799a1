//! The long runs of `docs/reliability.md`, and the nodes that they and the history tests start.

mod consumer;
mod node;
mod producer;
mod soak;

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};

use liftmq_tests::history::{Figures, Program, Trial};
use liftmq_tests::{Setup, Target};
use parking_lot::Mutex;

const USAGE: &str = "\
usage: reliability mock FIRST-SEED COUNT AT-ONCE      fault schedules on the embedded cluster
       reliability apache liftmq|java short|long SEED  under `tests/apache/rocketmq isolate`
       reliability soak SECONDS";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Some(true) => ExitCode::SUCCESS,
        Some(false) => ExitCode::FAILURE,
        None => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}

/// Whether all was well, or `None` for bad usage.
fn run(arguments: &[&str]) -> Option<bool> {
    let number = |text: &str| text.parse::<u64>().ok();
    match *arguments {
        ["mock", first, count, at_once] => {
            Some(mock(number(first)?, number(count)?, number(at_once)?.max(1)))
        }
        ["apache", client @ ("liftmq" | "java"), size @ ("short" | "long"), seed] => {
            Some(apache(client, if size == "long" { Trial::long } else { Trial::short }, number(seed)?))
        }
        ["soak", seconds] => {
            Some(node::block_on(soak::run(number(seconds).filter(|seconds| *seconds >= 10)?)))
        }
        ["soak-cluster"] => Some(node::block_on(soak::serve())),
        ["producer"] => Some(node::block_on(producer::run())),
        ["consumer"] => Some(node::block_on(consumer::run())),
        _ => None,
    }
}

fn this_program() -> Program {
    Program::Liftmq(std::env::current_exe().expect("this program has a path"))
}

fn mock(first: u64, count: u64, at_once: u64) -> bool {
    let (next, total, failed) = (AtomicU64::new(0), Mutex::new(Figures::default()), Mutex::new(Vec::new()));
    let one = |seed| {
        liftmq_tests::run(Target::Mock, "seed", 300, async |setup: Setup| {
            let history = Trial::on_mock(this_program(), seed).run(setup).await;
            history.assert_sound();
            let figures = history.figures();
            println!("seed {seed}: {figures}");
            total.lock().add(figures);
        });
    };
    std::thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                while let Some(index) =
                    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < count)
                {
                    // On a thread that is named after it, so that a panic says which seed it was.
                    let seed = first + index;
                    let thread = std::thread::Builder::new().name(format!("seed {seed}"));
                    if thread.spawn_scoped(scope, move || one(seed)).unwrap().join().is_err() {
                        failed.lock().push(seed);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner();
    println!("{count} seeds, of which {} failed {failed:?}\nthe others: {}", failed.len(), total.lock());
    failed.is_empty()
}

fn apache(client: &str, trial: fn(Program, u64) -> Trial, seed: u64) -> bool {
    let target = Target::apache("apache");
    let Target::Apache { version } = target.clone() else { unreachable!("it is Apache") };
    let program = if client == "java" { Program::Java { version } } else { this_program() };
    let mut is_sound = false;
    liftmq_tests::run(target, "history", 1800, async |setup: Setup| {
        let history = trial(program, seed).run(setup).await;
        let (figures, violations) = (history.figures(), history.violations());
        for (outage, recovery) in history.outages.iter().zip(&figures.recoveries) {
            let lasted = (outage.healed - outage.began) as f64 / 1e6;
            println!(
                "{:<28} lasted {lasted:5.1} s, recovery {:5.2} s",
                outage.faults,
                recovery.as_secs_f64()
            );
        }
        println!("{client}: {figures}\nthe producer's longest stall: {:.2?}", history.longest_stall);
        println!("{} violations {:?}", violations.len(), &violations[..violations.len().min(20)]);
        is_sound = violations.is_empty();
        history.notes.iter().filter(|_| !is_sound).for_each(|note| println!("{note}"));
    });
    is_sound
}
