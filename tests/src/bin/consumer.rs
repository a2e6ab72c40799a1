//! A push consumer in a process of its own, for tests to kill or to weigh.
//!
//! `test-consumer NAME_SERVER GROUP TOPIC MODE` prints `started`, and each body that it handles. MODE
//! is `concurrent`, `fail-a` (fails the body `A`) or `block` (no call ends; a 16 MiB budget).

use std::time::Duration;

use liftmq::{Received, Reject};
use liftmq_tests::consuming::{Launch, patient_push};

async fn handle(mode: &str, message: Received) -> Result<(), Reject> {
    if mode == "block" {
        return std::future::pending().await;
    }
    // Uneven, so that messages finish out of order.
    tokio::time::sleep(Duration::from_millis(message.offset() % 7 * 5)).await;
    println!("{}", str::from_utf8(message.body())?);
    if mode == "fail-a" && message.body() == b"A" { Err(Reject::retry()) } else { Ok(()) }
}

fn main() {
    let arguments = std::env::args().skip(1).collect::<Vec<_>>().leak();
    let [name_server, group, topic, mode] = &*arguments else { panic!("expected four arguments") };
    let builder = patient_push(group, name_server).subscribe(topic, "*").max_buffered_bytes(16 << 20);
    let builder = builder.max_retries(u32::MAX).handler(|message| handle(mode, message));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.expect("there is a runtime").block_on(async {
        let _consumer = builder.started().await;
        println!("started");
        std::future::pending().await
    })
}
