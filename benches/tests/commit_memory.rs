//! Guards `commit` against keeping memory for each call.

use std::alloc::System;
use std::time::Duration;

use liftmq::{PullConsumer, StartFrom};
use liftmq_benches::shape::Shape;
use liftmq_benches::sink;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const COMMITS: isize = 4000;

async fn commit_each(consumer: &mut PullConsumer, messages: isize) {
    for _ in 0..messages {
        consumer.receive().await.unwrap().ack();
        consumer.commit().await.unwrap();
    }
}

/// Alone in its binary, because the count is of the whole process.
#[tokio::test]
async fn a_commit_after_each_message_keeps_memory_flat() {
    let builder = PullConsumer::builder("count")
        .name_server(sink::start().unwrap())
        .request_timeout(Duration::from_secs(60))
        .subscribe(sink::topic("count", 1, 16, Shape::Bare), "*")
        .start_from(StartFrom::First)
        .commit_interval(Duration::from_secs(3600));
    let mut consumer = builder.build().unwrap();
    consumer.start().await.unwrap();
    commit_each(&mut consumer, COMMITS / 4).await;

    let region = Region::new(ALLOCATOR);
    commit_each(&mut consumer, COMMITS).await;
    let counted = region.change();
    // What is fetched ahead comes and goes.
    let kept = (counted.bytes_allocated as isize - counted.bytes_deallocated as isize) / COMMITS;
    assert!(kept < 128, "{kept} bytes are kept for each commit");
}
