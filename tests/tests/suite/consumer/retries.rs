//! What becomes of a message that a concurrent handler fails.

use std::future::{pending, ready};

use liftmq_remoting::protocol::names;

use super::*;

behaviour!(
    a_failing_message_is_retried_and_then_dead_lettered,
    a_panic_costs_neither_the_message_nor_the_worker,
    a_hung_call_is_cancelled_dropped_and_retried_each_time,
    a_handler_chooses_the_delay_or_the_dead_letter_topic,
    a_batch_handler_answers_for_each_message,
    a_json_handler_dead_letters_what_does_not_parse,
    a_refused_dead_letter_holds_the_commit_without_redelivery,
    an_expired_original_is_handed_back_as_a_copy,
    a_group_without_retry_queues_loses_nothing,
    a_pull_group_without_retry_queues_loses_no_dead_letter,
);

async fn a_failing_message_is_retried_and_then_dead_lettered(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A", "B"]).await;
    let _consumer = stage.push().max_retries(2).handler(stage.seen.failing("A", u32::MAX)).started().await;
    let letters = stage.dead_letters(1).await;
    stage.await_report("dead-lettered: the handler failed: out of stock").await;
    stage.await_committed(2).await;

    let tries: Vec<_> = stage.seen.all().into_iter().filter(|message| message.body() == b"A").collect();
    assert_eq!(tries.iter().map(Received::reconsume_times).collect::<Vec<_>>(), [0, 1, 2]);
    assert!(tries.iter().all(|message| message.topic() == stage.topic && message.id() == letters[0].id()));
    assert_eq!((letters[0].text().as_str(), stage.seen.count_of("B")), ("A", 1));
}

async fn a_panic_costs_neither_the_message_nor_the_worker(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..3)).await;
    let handler = stage.seen.then(|message| {
        let is_first = message.reconsume_times() == 0;
        assert!(!is_first || message.offset() != 0, "before the future");
        async move {
            assert!(!is_first || message.offset() != 1, "inside the future");
            Ok(())
        }
    });
    let _consumer = stage.push().concurrency(1).handler(handler).started().await;
    assert_eq!(stage.seen.await_sorted(5).await, ["0", "0", "1", "1", "2"]);
    stage.await_report("panicked: before the future").await;
    stage.await_report("panicked: inside the future").await;
}

async fn a_hung_call_is_cancelled_dropped_and_retried_each_time(cluster: Cluster) {
    let (stage, cancelled) = (Stage::with(&cluster, ["A"]).await, Seen::default());
    let noted = cancelled.clone();
    let handler = stage.seen.then(move |message| {
        let noted = noted.clone();
        async move {
            if message.reconsume_times() > 0 {
                return Ok(());
            }
            message.cancelled().await;
            noted.note(&message);
            pending().await
        }
    });
    let builder = stage.push().concurrency(1).handler_timeout(SHORT).grace(SHORT);
    let _consumer = builder.handler(handler).started().await;
    stage.seen.await_texts(2).await;
    stage.await_committed(1).await;
    stage.fill(["B"]).await;
    assert_eq!(stage.seen.await_texts(4).await, ["A", "A", "B", "B"]);
    stage.await_committed(2).await;
    assert_eq!(cancelled.texts(), ["A", "B"]);
}

async fn a_handler_chooses_the_delay_or_the_dead_letter_topic(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["usual", "later", "much later", "dead"]).await;
    let handler = stage.seen.then(|message| {
        ready(match (text(&message).as_str(), message.reconsume_times()) {
            ("usual", 0) => Err(Reject::retry()),
            ("later", 0) => Err(Reject::after(Duration::from_secs(45))),
            ("much later", 0) => Err(Reject::after(Duration::MAX)),
            ("dead", _) => Err(Reject::dead_letter()),
            _ => Ok(()),
        })
    });
    let _consumer = stage.push().handler(handler).started().await;
    assert_eq!(stage.dead_letters(1).await[0].text(), "dead");
    stage.seen.await_texts(7).await;
    let retries = cluster.visible(&names::retry_topic(&stage.group)).await;
    let level = |body| retries.iter().find(|record| record.text() == body).unwrap().property("DELAY");
    assert_eq!(["usual", "later", "much later"].map(level), ["3", "5", "18"].map(Some));
    assert_eq!(stage.seen.count_of("dead"), 1);
}

async fn a_batch_handler_answers_for_each_message(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..8)).await;
    let (seen, sizes) = (stage.seen.clone(), Arc::new(Mutex::new(Vec::new())));
    let noted = sizes.clone();
    let handler = move |batch: Vec<Received>| {
        noted.lock().push(batch.len());
        batch.iter().for_each(|message| seen.note(message));
        ready(match (batch[0].reconsume_times(), batch[0].offset()) {
            // The fourth gets no answer.
            (0, 0) => vec![Ok(()), Err(Reject::retry()), Ok(())],
            _ => batch.iter().map(|_| Ok(())).collect(),
        })
    };
    let _consumer = stage.push().concurrency(1).batch_handler(4, handler).started().await;
    assert_eq!(stage.seen.await_sorted(10).await, ["0", "1", "1", "2", "3", "3", "4", "5", "6", "7"]);
    assert_eq!(sizes.lock()[..2], [4, 4]);
    stage.await_committed(8).await;
}

async fn a_json_handler_dead_letters_what_does_not_parse(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["[1", "[1,2]"]).await;
    let seen = stage.seen.clone();
    let handler = move |numbers: Vec<u8>, message: Received| {
        assert_eq!(numbers, [1, 2]);
        seen.note(&message);
        ready(Ok(()))
    };
    let _consumer = stage.push().json_handler(handler).started().await;
    let letters = stage.dead_letters(1).await;
    assert_eq!((letters[0].text().as_str(), letters[0].reconsume_times()), ("[1", 1));
    stage.await_report("in JSON").await;
    stage.await_committed(2).await;
    assert_eq!(stage.seen.texts(), ["[1,2]"]);
}

async fn a_refused_dead_letter_holds_the_commit_without_redelivery(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["first", "A", "last"]).await;
    let refusal = stage.net.on(SENDS.into_iter().chain([SendBack::CODE])).answer(code::SYSTEM_ERROR);
    let consumer = stage.push().max_retries(0).handler(stage.seen.failing("A", u32::MAX)).started().await;
    refusal.await_hits(4).await;
    stage.await_committed(1).await;
    stage.await_report("is stuck at offset 1").await;
    assert_eq!(consumer.health().stuck_queues(), [stage.first_queue()]);

    refusal.lift();
    stage.await_committed(3).await;
    assert_eq!((stage.dead_letters(1).await[0].text().as_str(), stage.seen.count_of("A")), ("A", 1));
    assert!(consumer.health().is_ok());
}

async fn an_expired_original_is_handed_back_as_a_copy(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let gone = |_: &_| liftmq_remoting::protocol::Frame::failure(1, "look message by offset failed, 7");
    stage.net.on([SendBack::CODE]).answer_with(gone);
    let _consumer = stage.push().max_retries(1).handler(stage.seen.failing("A", u32::MAX)).started().await;
    let letters = stage.dead_letters(1).await;
    let tries = stage.seen.all();
    assert_eq!(tries.iter().map(Received::reconsume_times).collect::<Vec<_>>(), [0, 1]);
    assert!(tries.iter().all(|message| message.topic() == stage.topic && message.id() == letters[0].id()));
}

async fn without_retry_queues(cluster: &Cluster) -> Stage {
    let stage = Stage::with(cluster, ["A"]).await;
    let config =
        GroupConfig { group_name: stage.group.clone(), retry_queue_nums: Some(0), ..GroupConfig::default() };
    cluster.call(BROKER_A, &PutGroup { config }).await.unwrap();
    stage
}

/// The broker confirms such a group's hand-backs, and discards them.
async fn a_group_without_retry_queues_loses_nothing(cluster: Cluster) {
    for is_routed in [true, false] {
        let stage = without_retry_queues(&cluster).await;
        if !is_routed {
            let retry_topic = names::retry_topic(&stage.group);
            stage.net.on([GetRoute::CODE]).topic(&retry_topic).answer(code::TOPIC_NOT_EXIST);
        }
        let _consumer = stage.push().handler(stage.seen.failing("A", 2)).started().await;
        stage.await_committed(1).await;
        assert_eq!(stage.seen.texts(), ["A"; 3], "with a route: {is_routed}");
    }
}

async fn a_pull_group_without_retry_queues_loses_no_dead_letter(cluster: Cluster) {
    let stage = without_retry_queues(&cluster).await;
    let mut consumer = stage.pull().started().await;
    next(&mut consumer).await.reject(Reject::dead_letter());
    let is_settled = |event: &Event| matches!(event, Event::QueueStuck { .. } | Event::DeadLettered { .. });
    stage.events.await_one("the dead letter is taken or refused", is_settled).await;
    consumer.commit().await.unwrap();
    assert_eq!((consumer.health().stuck_queues().len(), stage.committed().await), (1, 0));
}
