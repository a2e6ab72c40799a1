//! What the producer and consumer nodes share.

use std::time::Duration;

use liftmq_tests::history::now;
use liftmq_tests::history::workload::Workload;
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::output;

/// Runs `work` on the calling thread alone.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.expect("there is a runtime").block_on(work);
    output::flush();
    result
}

/// The workload on the first line of input, and the lines after it.
pub async fn input() -> (Workload, mpsc::UnboundedReceiver<String>) {
    #[derive(Deserialize)]
    struct First {
        workload: Workload,
    }
    let (sender, mut lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let first: First =
        serde_json::from_str(&lines.recv().await.expect("there is input")).expect("it is a workload");
    (first.workload, lines)
}

pub fn note(what: impl std::fmt::Display) {
    output::line(format!("note {} {} {}", now(), std::process::id(), what.to_string().replace('\n', " ")));
}

pub const HURRY: Duration = Duration::from_millis(500);

/// Gives any builder the workload's connection settings.
macro_rules! connected {
    ($builder:expr, $workload:expr) => {{
        use crate::node::HURRY;
        let builder = $builder.name_server(&$workload.name_server).on_event(crate::node::note);
        if $workload.is_hurried {
            let builder = builder.request_timeout(HURRY).shutdown_timeout(4 * HURRY);
            builder.route_refresh_interval(4 * HURRY).rebalance_interval(4 * HURRY)
        } else {
            builder
        }
    }};
}
pub(crate) use connected;

/// Builds and starts a client until that works, as an application's supervisor would.
macro_rules! started {
    ($builder:expr) => {
        loop {
            let client = $builder.build().expect("the settings are valid");
            match client.start().await {
                Ok(()) => break client,
                Err(error) => crate::node::note(error),
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
}
pub(crate) use started;
