//! Order by key.

use std::future::ready;
use std::sync::atomic::{AtomicBool, Ordering};

use liftmq::{Message, PopConsumer};

use super::handlers::{key_of, of_key, send_keyed};
use super::*;

on_every_kind!(
    keys_run_at_once_and_each_keeps_its_order,
    a_closure_gives_the_key_and_messages_without_one_keep_their_order,
    a_failing_key_is_retried_in_place_and_holds_only_itself,
    a_shutdown_finishes_the_gaps_and_repeats_nothing,
    a_gap_that_cannot_be_finished_comes_again_after_the_grace,
    a_dead_letter_frees_its_key,
);
behaviour!(
    a_stuck_key_holds_up_the_queue_at_the_span_and_that_is_reported,
    a_hot_key_does_not_starve_those_behind_it,
    hand_overs_under_load_never_overlap_a_key_and_repeat_nothing,
);

async fn keys_run_at_once_and_each_keeps_its_order(cluster: Cluster, kind: Kind) {
    let (stage, gate) = (Stage::with(&cluster, NOTHING).await, Gate::default());
    send_keyed(&stage, ["a1", "a2", "b1", "a3", "c1", "b2"]).await;
    let handler = stage.seen.then(gate.before(|_| true));
    let _consumer =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").orderly_by_key().handler(handler));
    assert_eq!(stage.seen.await_sorted(3).await, ["a1", "b1", "c1"]);
    stays("each key has one call", A_WHILE, async || stage.seen.count() == 3).await;
    gate.open();
    stage.await_committed(6).await;
    assert_eq!(["a", "b", "c"].map(|key| of_key(&stage.seen, key).join(" ")), ["a1 a2 a3", "b1 b2", "c1"]);
}

async fn a_closure_gives_the_key_and_messages_without_one_keep_their_order(cluster: Cluster, kind: Kind) {
    let (stage, gate) =
        (Stage::with(&cluster, ["1", "a1", "2", "a2", "panic3", "b1"]).await, Gate::default());
    let key = |message: &Received| {
        assert_ne!(text(message), "panic3");
        Some(key_of(&text(message)).to_owned()).filter(|key| !key.is_empty())
    };
    let handler = stage.seen.then(gate.before(|message| message.body() == b"1"));
    let _consumer =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").orderly_by(key).handler(handler));
    assert_eq!(stage.seen.await_sorted(4).await, ["1", "a1", "a2", "b1"]);
    stage.await_report("`orderly_by` panicked on offset 4").await;
    gate.open();
    assert_eq!(stage.seen.await_texts(6).await[4..], ["2", "panic3"]);
}

/// A handler that fails `body` for as long as the flag is set.
fn failing_while(
    seen: &Seen,
    body: &'static str,
) -> (Arc<AtomicBool>, impl Fn(Received) -> std::future::Ready<Result<(), Reject>> + Send + Sync + use<>) {
    let is_broken = Arc::new(AtomicBool::new(true));
    let fails = is_broken.clone();
    let handler = seen.then(move |message| {
        let fails = message.body() == body.as_bytes() && fails.load(Ordering::Relaxed);
        ready(if fails { Err("out of stock".into()) } else { Ok(()) })
    });
    (is_broken, handler)
}

async fn a_failing_key_is_retried_in_place_and_holds_only_itself(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, ["b1", "a1", "a2", "b2", "b3"]).await;
    let (is_broken, handler) = failing_while(&stage.seen, "a1");
    let consumer =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").orderly_by_key().handler(handler));
    stage.await_report("is stuck at offset 1").await;
    stage.seen.await_body("b3").await;
    stage.await_committed(1).await;
    assert_eq!(
        (stage.seen.count_of("a2"), consumer.health().stuck_queues()),
        (0, &[stage.first_queue()][..])
    );

    is_broken.store(false, Ordering::Relaxed);
    stage.await_committed(5).await;
    assert_eq!(of_key(&stage.seen, "b"), ["b1", "b2", "b3"]);
    assert_eq!((of_key(&stage.seen, "a").last().unwrap().as_str(), stage.seen.count_of("a2")), ("a2", 1));
}

async fn a_shutdown_finishes_the_gaps_and_repeats_nothing(cluster: Cluster, kind: Kind) {
    let (stage, gate) = (Stage::with(&cluster, NOTHING).await, Gate::default());
    send_keyed(&stage, ["a1", "a2", "a3", "b1", "a4", "a5"]).await;
    // It would give up if it were cancelled, as a long handler should.
    let held = gate.before(|message| message.body() == b"a1");
    let handler = stage.seen.then(move |message: Received| {
        let held = held(message.clone());
        async move { held.await.and(if message.is_cancelled() { Err(Reject::retry()) } else { Ok(()) }) }
    });
    let first = start!(stage, kind, |builder| {
        builder
            .subscribe(&stage.topic, "*")
            .orderly_by_key()
            .grace(NEVER)
            .shutdown_timeout(NEVER)
            .handler(handler)
    });
    stage.seen.await_texts(2).await;
    tokio::time::timeout(A_WHILE, first.shutdown()).await.expect_err("it waits for the gap");
    gate.open();
    within("shutdown", first.shutdown()).await.unwrap();
    assert_eq!(stage.seen.texts()[2..], ["a2", "a3"]);
    stage.await_committed(4).await;

    let handler = stage.seen.accepting();
    let _second =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").orderly_by_key().handler(handler));
    stage.await_committed(6).await;
    assert_eq!(stage.seen.texts()[2..], ["a2", "a3", "a4", "a5"]);
}

async fn a_gap_that_cannot_be_finished_comes_again_after_the_grace(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, ["a1", "a2", "b1"]).await;
    let handler = stage.seen.failing("a1", u32::MAX);
    let first = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .orderly_by_key()
        .grace(A_WHILE)
        .handler(handler));
    stage.seen.await_body("b1").await;
    within("shutdown", first.shutdown()).await.unwrap();
    assert_eq!(stage.seen.count_of("a2"), 0);

    let seen = Seen::default();
    let _second = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .orderly_by_key()
        .handler(seen.accepting()));
    stage.await_committed(3).await;
    assert_eq!(of_key(&seen, "a"), ["a1", "a2"]);
}

async fn a_dead_letter_frees_its_key(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, ["a1", "a2"]).await;
    let handler = stage.seen.failing("a1", u32::MAX);
    let _consumer = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .orderly_by_key()
        .max_retries(2)
        .handler(handler));
    stage.await_committed(2).await;
    assert_eq!(stage.seen.texts(), ["a1", "a1", "a1", "a2"]);
    assert_eq!(stage.dead_letters(1).await[0].text(), "a1");
}

async fn a_stuck_key_holds_up_the_queue_at_the_span_and_that_is_reported(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, std::iter::once("a1".to_owned()).chain((0..999).map(|number| format!("b{number}"))))
        .await;
    let (is_broken, handler) = failing_while(&stage.seen, "a1");
    let _consumer = stage.push().orderly_by_key().max_span(100).handler(handler).started().await;
    stage.await_report("reach `max_span`").await;
    let handled = async || of_key(&stage.seen, "b").len();
    eventually("the span is handled", async || handled().await >= 99).await;
    stays("the queue waits", A_WHILE, async || handled().await < 100 + 256).await;
    assert_eq!(stage.committed().await, 0);

    is_broken.store(false, Ordering::Relaxed);
    stage.await_committed(1000).await;
    assert_eq!(handled().await, 999);
}

async fn a_hot_key_does_not_starve_those_behind_it(cluster: Cluster) {
    let (stage, gate) = (Stage::with(&cluster, NOTHING).await, Gate::default());
    // Far more than a queue is otherwise fetched ahead.
    send_keyed(&stage, (0..3000).map(|number| format!("hot{number}")).chain(["cold1".to_owned()])).await;
    let handler = stage.seen.then(gate.before(|message| message.order_key() == Some("hot")));
    let _consumer = stage.push().orderly_by_key().handler(handler).started().await;
    assert_eq!(stage.seen.await_texts(2).await, ["hot0", "cold1"]);
    gate.open();
    stage.await_committed(3001).await;
}

async fn hand_overs_under_load_never_overlap_a_key_and_repeat_nothing(cluster: Cluster) {
    const KEYS: usize = 40;
    let stage = Stage::two_brokers(&cluster, 2).await;
    // For each key, the count of its handled messages, and whether a call is running.
    let (keys, faults) = (Arc::new(Mutex::new([(0, false); KEYS])), Arc::new(Mutex::new(Vec::new())));
    let member = |name: &str| {
        let (keys, faults) = (keys.clone(), faults.clone());
        let handler = move |message: Received| {
            let (keys, faults, number) =
                (keys.clone(), faults.clone(), text(&message).parse::<usize>().unwrap());
            async move {
                let (key, turn) = (number % KEYS, number / KEYS);
                let before = std::mem::replace(&mut keys.lock()[key], (turn, true));
                faults.lock().extend((before != (turn, false)).then_some((number, before)));
                // Slow keys fall behind the others, which leaves gaps.
                sleep(Duration::from_millis(key as u64 % 8 * 2)).await;
                keys.lock()[key] = (turn + 1, false);
                Ok(())
            }
        };
        stage
            .push()
            .client_name(name)
            .orderly_by_key()
            .concurrency(64)
            .grace(PATIENCE)
            .shutdown_timeout(2 * PATIENCE)
            .handler(handler)
    };
    let (producer, mut sent) = (started(cluster.producer()).await, 0);
    let mut send = async |turns: usize| {
        let message =
            |number: usize| Message::new(&stage.topic, number.to_string()).order_key((number % KEYS) as i32);
        send_all(&producer, (sent..sent + turns * KEYS).map(message)).await;
        sent += turns * KEYS;
    };
    let first = member("a").started().await;
    for _ in 0..2 {
        send(60).await;
        let second = member("b").started().await;
        await_shares([&first, &second], [2, 2]).await;
        send(60).await;
        second.shutdown().await.unwrap();
    }
    stage.await_committed(240 * KEYS as i64).await;
    assert_eq!((&*faults.lock(), *keys.lock()), (&Vec::new(), [(240, false); KEYS]));
}

#[test]
fn order_by_key_needs_a_handler() {
    let error =
        PopConsumer::builder("billing").name_server("127.0.0.1:1").orderly_by_key().build().unwrap_err();
    assert_mentions(&error, &["order by key needs a handler"]);
}
