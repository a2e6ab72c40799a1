//! Middleware, tower services, and dropping repeats.

use std::future::ready;
use std::sync::atomic::{AtomicBool, Ordering};

use liftmq::{BoxError, Dedup, DedupStore, MemoryStore, Next, RetryPolicy, Router};

use super::handlers::{Batches, key_of, send_keyed};
use super::*;

on_every_kind!(middleware_wraps_every_route_from_the_outside_in, a_tower_service_with_layers_is_a_handler);
on_push_and_pop!(a_copy_waits_for_the_first_and_runs_only_if_that_fails);
behaviour!(
    a_send_that_was_stored_twice_is_handled_once,
    copies_within_a_batch_end_as_the_first_does,
    a_store_that_fails_loses_nothing,
);

const AT_ONCE: Duration = Duration::from_millis(5);

fn by_letters() -> Dedup {
    Dedup::by(|message| Some(key_of(&text(message)).to_owned()).filter(|key| !key.is_empty()))
}

async fn middleware_wraps_every_route_from_the_outside_in(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, ["one1", "row1", "row2"]).await;
    let appending = |suffix: &'static str| {
        move |mut messages: Vec<Received>, next: Next| async move {
            messages.iter_mut().for_each(|message| message.set_body(text(message) + suffix));
            next.run(messages).await
        }
    };
    let router = Router::new().route(&stage.topic, "one", stage.seen.accepting()).batch(
        &stage.topic,
        "row",
        2,
        NEVER,
        Batches::default().then(stage.seen.accepting()),
    );
    let _consumer = start!(stage, kind, |builder| builder
        .middleware(appending("-outer"))
        .router(router)
        .middleware(appending("-inner")));
    assert_eq!(
        stage.seen.await_sorted(3).await,
        ["one1-outer-inner", "row1-outer-inner", "row2-outer-inner"]
    );
}

async fn a_tower_service_with_layers_is_a_handler(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, ["slow", "stolen"]).await;
    let seen = stage.seen.clone();
    // A rate limit cannot be cloned.
    let service = tower::ServiceBuilder::new().rate_limit(100, SHORT).timeout(SHORT).service_fn(
        move |message: Received| {
            seen.note(&message);
            async move {
                match (message.body(), message.reconsume_times()) {
                    (b"slow", 0) => std::future::pending().await,
                    (b"slow", _) => Ok(()),
                    _ => Err(Reject::dead_letter().because("the card is stolen").into_error()),
                }
            }
        },
    );
    let _consumer = start!(stage, kind, |builder| {
        builder.subscribe(&stage.topic, "*").retry_policy(RetryPolicy::fixed(AT_ONCE)).service(service)
    });
    assert_eq!(stage.dead_letters(1).await[0].text(), "stolen");
    stage.await_report("request timed out").await;
    assert_eq!(stage.seen.await_sorted(3).await, ["slow", "slow", "stolen"]);
}

async fn a_copy_waits_for_the_first_and_runs_only_if_that_fails(cluster: Cluster, kind: Kind) {
    let (stage, gate) = (Stage::with(&cluster, ["good1", "bad1"]).await, Gate::default());
    let held = gate.before(|message| message.body().ends_with(b"1"));
    let handler =
        stage.seen.then(move |message: Received| {
            let held = held(message.clone());
            async move {
                held.await.and(if message.body() == b"bad1" { Err(Reject::dead_letter()) } else { Ok(()) })
            }
        });
    let consumer = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .middleware(by_letters())
        .handler(handler));
    stage.seen.await_texts(2).await;
    stage.fill(["good2", "bad2", "7", "7"]).await;
    assert_eq!(stage.seen.await_sorted(4).await, ["7", "7", "bad1", "good1"]);
    gate.open();
    eventually_eq("the lag", 0, async || consumer.total_lag().await.messages()).await;
    assert_eq!(stage.seen.texts()[4..], ["bad2"]);
}

async fn a_send_that_was_stored_twice_is_handled_once(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let _consumer = stage.push().middleware(Dedup::by_id()).started().await;
    stage.net.on(SENDS).times(1).cut_reply();
    let producer = started(stage.net.producer()).await;
    for message in numbered(&stage.topic, 0..2) {
        producer.send(message).await.unwrap();
    }
    stage.await_committed(3).await;
    assert_eq!(stage.seen.await_sorted(2).await, texts(0..2));
}

async fn copies_within_a_batch_end_as_the_first_does(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["a1", "b1", "a2", "b2"]).await;
    let handler = Batches::default().then(stage.seen.failing("b1", 1));
    let builder = stage.push().retry_policy(RetryPolicy::fixed(AT_ONCE)).middleware(by_letters());
    let consumer = builder.batch_handler(4, handler).batch_wait(SHORT).started().await;
    stage.await_committed(4).await;
    assert_eq!(Vec::from_iter(stage.seen.texts().iter().map(|body| key_of(body))), ["a", "b", "b"]);
    assert_eq!(consumer.stats().failed_deliveries(), 2);
}

/// Its first look-up fails, and every insert.
#[derive(Default)]
struct BrokenStore(AtomicBool, MemoryStore);

impl DedupStore for BrokenStore {
    async fn contains(&self, key: &str) -> Result<bool, BoxError> {
        if self.0.swap(true, Ordering::Relaxed) {
            self.1.contains(key).await
        } else {
            Err("it is away".into())
        }
    }

    fn insert(&self, _: &str) -> impl Future<Output = Result<(), BoxError>> {
        ready(Err("it is full".into()))
    }
}

async fn a_store_that_fails_loses_nothing(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let builder = stage.push().orderly().middleware(Dedup::by_id().store(BrokenStore::default()));
    let _consumer = builder.started().await;
    stage.await_report("cannot look for a repeat: it is away").await;
    stage.await_committed(1).await;
    assert_eq!(stage.seen.texts(), ["A"]);
}
