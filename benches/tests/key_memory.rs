//! Guards order by key against keeping memory for each key that it has seen.

use std::alloc::System;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use liftmq::{PushConsumer, StartFrom};
use liftmq_benches::shape::Shape;
use liftmq_benches::sink;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const KEYS: u64 = 200_000;

/// Alone in its binary, because the count is of the whole process.
#[tokio::test]
async fn ever_new_keys_keep_memory_flat() {
    static LAST_KEY: AtomicU64 = AtomicU64::new(0);
    let builder = PushConsumer::builder("count")
        .name_server(sink::start().unwrap())
        .request_timeout(Duration::from_secs(60))
        .subscribe(sink::topic("count", 1, 16, Shape::Bare), "*")
        .start_from(StartFrom::First)
        .broadcast()
        .orderly_by(|_| Some(LAST_KEY.fetch_add(1, Ordering::Relaxed)))
        .handler(|_| async { Ok(()) });
    let consumer = builder.build().unwrap();
    consumer.start().await.unwrap();
    let handle = async |total| {
        while consumer.stats().handled_messages() < total {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    handle(KEYS / 10).await;

    let region = Region::new(ALLOCATOR);
    handle(KEYS / 10 + KEYS).await;
    let counted = region.change();
    // What is fetched ahead comes and goes. A key's hash alone would take 8 bytes.
    let kept = (counted.bytes_allocated as i64 - counted.bytes_deallocated as i64) / KEYS as i64;
    assert!(kept < 4, "{kept} bytes are kept for each key");
}
