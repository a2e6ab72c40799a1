//! Measures how long the machine keeps this process from running, as no result can be on time then.
//!
//! It is done from outside the runtime, so that a client which blocks that is not excused.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::output;

const TICK: Duration = Duration::from_millis(20);
/// Short waits add up over this many ticks, which is about as long as a result may be late.
const WINDOW: usize = 25;

/// Never returns, so it needs a thread of its own.
pub fn report() {
    let (mut longest, mut waits) = (Duration::ZERO, VecDeque::from([main_threads_wait(); WINDOW]));
    loop {
        let asleep = Instant::now();
        std::thread::sleep(TICK);
        let overslept = asleep.elapsed().saturating_sub(TICK);
        // The scheduler favours a thread that mostly sleeps, so the runtime's can starve while this runs.
        let waited = main_threads_wait();
        waits.push_back(waited);
        let stall = overslept.max(waited.saturating_sub(waits.pop_front().unwrap_or(waited)));
        if stall > longest {
            longest = stall;
            output::line(format!("stalled {}", stall.as_micros()));
        }
    }
}

/// How long in all it has been ready to run and had no CPU. Zero if the kernel does not say.
fn main_threads_wait() -> Duration {
    let figures = std::fs::read_to_string("/proc/self/schedstat").unwrap_or_default();
    Duration::from_nanos(figures.split(' ').nth(1).and_then(|nanos| nanos.parse().ok()).unwrap_or(0))
}
