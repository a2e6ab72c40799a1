//! Prints from a thread of its own, so that a slow reader cannot block the runtime and make a send late.

use std::sync::LazyLock;
use std::sync::mpsc::{Sender, channel};

enum Job {
    Print(String),
    Confirm(Sender<()>),
}

static PRINTER: LazyLock<Sender<Job>> = LazyLock::new(|| {
    let (printer, jobs) = channel();
    std::thread::spawn(move || {
        for job in jobs {
            match job {
                Job::Print(line) => println!("{line}"),
                Job::Confirm(waiter) => _ = waiter.send(()),
            }
        }
    });
    printer
});

pub fn line(text: String) {
    PRINTER.send(Job::Print(text)).expect("the output is open");
}

/// Waits until every line so far is printed.
pub fn flush() {
    let (waiter, confirmation) = channel();
    PRINTER.send(Job::Confirm(waiter)).expect("the output is open");
    confirmation.recv().expect("the output is open");
}
