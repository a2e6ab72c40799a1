//! Guards the send and receive paths against a new allocation for every message.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering};

use liftmq::{DefaultProducer, Message, PullConsumer, PushConsumer, StartFrom};
use liftmq_benches::shape::Shape;
use liftmq_benches::sink;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tokio::sync::Notify;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MESSAGES: usize = 20_000;

/// The whole process's allocations, the sink's included, for each of [`MESSAGES`].
async fn allocations_each(work: impl Future<Output = ()>) -> f64 {
    let region = Region::new(ALLOCATOR);
    work.await;
    let counted = region.change();
    (counted.allocations + counted.reallocations) as f64 / MESSAGES as f64
}

/// One test, because the count is of the whole process.
#[tokio::test]
async fn messages_cost_no_allocation_but_for_a_handlers_future() {
    let (address, topic) = (sink::start().unwrap(), sink::topic("count", 8, 512, Shape::App));

    let producer = DefaultProducer::builder("count")
        .name_server(&address)
        .timeout(std::time::Duration::from_secs(60))
        .max_pending_messages(4096)
        .build()
        .unwrap();
    producer.start().await.unwrap();
    producer.send(Message::new(&topic, "first")).await.unwrap();
    let mut deliveries = Vec::with_capacity(MESSAGES);
    let sending = allocations_each(async {
        for index in 0..MESSAGES as i32 {
            let message = Message::new(&topic, &[b'x'; 128][..]);
            let message =
                if index % 2 == 0 { message.tag("eu").key("o-17") } else { message.order_key(index) };
            deliveries.push(producer.send_async(message).await.unwrap());
        }
        for delivery in deliveries {
            delivery.await.unwrap();
        }
    });
    let sending = sending.await;
    assert!(sending < 0.25, "{sending} allocations for each send");

    let mut deliveries = Vec::with_capacity(MESSAGES);
    let sending = allocations_each(async {
        for number in 0..MESSAGES as u64 {
            let message = Shape::App.dress(Message::new(&topic, &[b'x'; 512][..]), number);
            deliveries.push(producer.send_async(message).await.unwrap());
        }
        for delivery in deliveries {
            delivery.await.unwrap();
        }
    });
    let sending = sending.await;
    assert!(sending < 0.5, "{sending} allocations for each send with a key and properties");

    let builder = PullConsumer::builder("count")
        .name_server(&address)
        .subscribe(&topic, "*")
        .start_from(StartFrom::First);
    let mut stream = builder.build().unwrap();
    stream.start().await.unwrap();
    let pulling = allocations_each(async {
        for _ in 0..MESSAGES {
            stream.receive().await.unwrap().ack();
        }
    });
    let pulling = pulling.await;
    stream.shutdown().await.unwrap();
    assert!(pulling < 0.95, "{pulling} allocations for each pulled message");

    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    static ENOUGH: Notify = Notify::const_new();
    let builder = PushConsumer::builder("count")
        .name_server(&address)
        .subscribe(&topic, "*")
        .start_from(StartFrom::First);
    let consumer = builder.handler(|message: liftmq::Received| async move {
        assert!(message.tag().and(message.keys().next()).and(message.property("tenant")).is_some());
        if HANDLED.fetch_add(1, Ordering::Relaxed) == MESSAGES {
            ENOUGH.notify_one();
        }
        Ok(())
    });
    let consumer = consumer.build().unwrap();
    consumer.start().await.unwrap();
    let pushing = allocations_each(ENOUGH.notified()).await;
    assert!(pushing < 1.95, "{pushing} allocations for each handled message");
}
