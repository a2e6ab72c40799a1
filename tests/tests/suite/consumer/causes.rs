//! Failures that can be read, and retry policies.

use std::future::ready;

use liftmq::{Message, RetryPolicy};

use super::pop::receive_one;
use super::*;

on_push_and_pop!(
    a_cause_is_reported_and_stored_on_the_dead_letter,
    a_dead_letter_is_stored_without_its_cause_where_that_cannot_be_added,
);
on_every_kind!(short_waits_stay_here_and_the_count_survives_a_long_one);
behaviour!(a_policy_times_a_pull_consumer);
behaviour!([mock, apache5] a_policy_decides_for_popped_messages);

const CAUSE: &str = "DEAD_LETTER_CAUSE";

async fn a_cause_is_reported_and_stored_on_the_dead_letter(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let handler = stage.seen.then(|message| {
        ready(Err(match message.reconsume_times() {
            0 => Reject::after(Duration::ZERO),
            1 => Reject::after(Duration::ZERO).because("the ledger is closed"),
            _ => Reject::dead_letter().because(format!("stolen\u{1}TAGS\u{2}card {}", "é".repeat(40_000))),
        }))
    });
    let _consumer =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").orderly().handler(handler));
    let letter = stage.dead_letters(1).await.remove(0);
    let cause = letter.property(CAUSE).unwrap();
    assert!(cause.contains("stolen TAGS card éé") && cause.chars().count() == 512, "{cause}");
    assert_eq!((letter.text().as_str(), letter.id()), ("A", stage.seen.all()[0].id()));
    for phrase in [
        "failed: the application rejected it",
        "the ledger is closed",
        "was dead-lettered: the handler failed: stolen",
    ] {
        stage.await_report(phrase).await;
    }
    assert_eq!(stage.events.count(|event| matches!(event, Event::MessageFailed { .. })), 3);
}

async fn a_dead_letter_is_stored_without_its_cause_where_that_cannot_be_added(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let producer = started(cluster.producer()).await;
    let handler = |_| ready(Err(Reject::dead_letter().because("stolen")));
    let _consumer = start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").handler(handler));
    producer.send(Message::new(&stage.topic, "full").property("notes", "x".repeat(30_500))).await.unwrap();
    stage.dead_letters(1).await;
    stage.net.on(SENDS).times(1).answer(code::NO_PERMISSION);
    stage.fill(["refused"]).await;
    let letters = stage.dead_letters(2).await;
    let found = Vec::from_iter(letters.iter().map(|letter| (letter.text(), letter.property(CAUSE))));
    assert_eq!(found, [("full".to_owned(), None), ("refused".to_owned(), None)]);
}

async fn short_waits_stay_here_and_the_count_survives_a_long_one(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let policy = RetryPolicy::custom(|message, reject| {
        assert_mentions(reject.cause().unwrap(), &["out of stock"]);
        [10, 10, 10_000, 10].get(message.reconsume_times() as usize).copied().map(Duration::from_millis)
    });
    let handler = stage.seen.failing("A", u32::MAX);
    let _consumer = start!(stage, kind, |builder| builder
        .subscribe(&stage.topic, "*")
        .retry_policy(policy)
        .handler(handler));
    stage.dead_letters(1).await;
    let tries = stage.seen.all();
    assert_eq!(Vec::from_iter(tries.iter().map(Received::reconsume_times)), [0, 1, 2, 3, 4]);
    // A retry through the broker is another stored copy. A popped message stays here throughout.
    let is_first_copy = Vec::from_iter(tries.iter().map(|again| again.offset_id() == tries[0].offset_id()));
    assert_eq!(is_first_copy, [true, true, true, kind != Kind::Push, kind != Kind::Push]);
}

async fn a_policy_times_a_pull_consumer(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let policy = RetryPolicy::exponential(SHORT / 2, NEVER);
    let mut consumer = stage.pull().retry_delay(NEVER).retry_policy(policy).started().await;
    let mut message = next(&mut consumer).await;
    for least in [SHORT / 2, SHORT] {
        let began = Instant::now();
        message.reject("busy");
        message = next(&mut consumer).await;
        assert!(began.elapsed() >= least);
    }
}

async fn a_policy_decides_for_popped_messages(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let consumer = stage.pop().retry_policy(RetryPolicy::custom(|_, _| None)).started().await;
    receive_one(&consumer).await.reject("no such account").await.unwrap();
    assert_mentions(&stage.dead_letters(1).await[0].property(CAUSE).unwrap(), &["no such account"]);
}

#[test]
fn a_reject_can_be_read_also_after_passing_as_an_error() {
    let read = |reject: Reject| {
        let reject = Reject::from(reject.into_error());
        (reject.delay(), reject.is_dead_letter(), reject.cause().map(ToString::to_string))
    };
    let cause = || Some("the handler failed: closed".to_owned());
    assert_eq!(read(Reject::retry()), (None, false, None));
    assert_eq!(read("closed".into()), (None, false, cause()));
    assert_eq!(read(Reject::after(SHORT).because("closed")), (Some(SHORT), false, cause()));
    assert_eq!(read(Reject::dead_letter().because("closed")), (None, true, cause()));
}
