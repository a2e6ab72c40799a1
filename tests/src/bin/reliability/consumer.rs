//! The node that reads both topics, until its input ends.

use std::future::{Ready, ready};
use std::time::Duration;

use liftmq::{PopConsumer, PullConsumer, PushConsumer, Received, Reject, StartFrom};
use liftmq_tests::history::now;
use liftmq_tests::history::workload::{self, Style, Workload};

use crate::node::{self, HURRY, connected, note, started};

/// Printed before the consumer hears the answer, so that nothing is committed and not in the history.
fn handle(workload: &Workload, message: &Received) -> Ready<Result<(), Reject>> {
    let (number, queue) = (workload::number_of(message.body()), message.queue());
    let accepts = workload.accepts(number, message.reconsume_times());
    println!(
        "got {number} {}/{} {} {}",
        queue.broker(),
        queue.id(),
        if accepts { "handled" } else { "failed" },
        now()
    );
    ready(if accepts { Ok(()) } else { Err(Reject::retry()) })
}

macro_rules! reading {
    ($consumer:ident, $topic:expr, $workload:expr) => {{
        let builder = connected!($consumer::builder($topic), $workload)
            .on_event(|event| match event {
                liftmq::Event::MessageFailed { .. } => {}
                event => note(event),
            })
            .subscribe($topic, "*")
            .retry_delay(Duration::from_millis(10));
        match ($workload.is_grpc(), $topic == $workload.plain_topic.as_str()) {
            (true, true) => builder.subscribe(&$workload.transaction_topic, "*"),
            (true, false) => builder,
            (false, _) => builder.start_from(StartFrom::First),
        }
    }};
}

/// The same for a consumer that commits: at its default interval, unless the workload is hurried.
macro_rules! committing {
    ($consumer:ident, $topic:expr, $workload:expr) => {{
        let builder = reading!($consumer, $topic, $workload);
        if $workload.is_hurried { builder.commit_interval(HURRY / 5) } else { builder }
    }};
}

pub async fn run() -> bool {
    let (workload, mut input) = node::input().await;
    let workload: &Workload = Box::leak(Box::new(workload));
    let handler = move |message: Received| handle(workload, &message);
    let push = |topic: &str| committing!(PushConsumer, topic, workload).handler(handler);
    let orderly =
        || push(&workload.ordered_topic).orderly().lock_lease(Duration::from_millis(workload.lock_lease_ms));
    // Over gRPC a receive can be held for half a second, which counts towards the invisible time.
    let invisible_time = HURRY
        * if !workload.is_hurried {
            12
        } else if workload.is_grpc() {
            4
        } else {
            2
        };
    let pop =
        |topic: &str| reading!(PopConsumer, topic, workload).invisible_time(invisible_time).handler(handler);
    let serve = async {
        println!("ready");
        while input.recv().await.is_some() {}
    };

    let ends = match workload.style {
        Style::Push => {
            let (plain, ordered) = (started!(push(&workload.plain_topic)), started!(orderly()));
            serve.await;
            tokio::join!(plain.shutdown(), ordered.shutdown())
        }
        Style::Pull => {
            let plain = started!(committing!(PullConsumer, &workload.plain_topic, workload));
            let (mut stream, ordered) = (plain.clone(), started!(orderly()));
            tokio::spawn(async move {
                while let Some(message) = stream.receive().await {
                    // One that is dropped comes again.
                    if handle(workload, &message).await.is_ok() {
                        message.ack();
                    }
                }
            });
            serve.await;
            tokio::join!(plain.shutdown(), ordered.shutdown())
        }
        Style::Pop => {
            let plain = started!(pop(&workload.plain_topic));
            let ordered = started!(pop(&workload.ordered_topic).orderly());
            serve.await;
            tokio::join!(plain.shutdown(), ordered.shutdown())
        }
    };
    // A shutdown in the midst of faults may fail to commit, and says so.
    ends.0.and(ends.1).unwrap_or_else(note);
    true
}
