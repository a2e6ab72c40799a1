use std::collections::BTreeSet;

use liftmq::{Compression, Filter, PopConsumer, Popped};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::*;

behaviour!([mock, apache5]
    a_handler_gets_every_part_of_a_message_in_any_codec,
    members_share_a_backlog_and_repeat_nothing,
    filters_select_and_a_bad_one_fails_the_start,
    retries_follow_the_groups_policy_to_a_dead_letter,
    a_fifo_group_keeps_each_keys_order_unasked,
    order_and_the_retry_limit_must_agree_with_the_group,
    a_slow_handler_keeps_its_message_invisible,
    only_what_is_not_acknowledged_comes_again,
    topics_come_and_go_and_a_pause_stops_receiving,
    a_hung_queue_stops_no_other_of_its_broker,
);

async fn a_handler_gets_every_part_of_a_message_in_any_codec(cluster: Cluster) {
    let stage = Stage::with(&cluster, [""; 0]).await;
    let _consumer = push(&stage).started().await;
    let (body, mut receipts) = ("paid".repeat(2000), Vec::new());
    for codec in [Compression::None, Compression::Zlib, Compression::Lz4, Compression::Zstd] {
        let message = Message::new(&stage.topic, body.clone()).tag("eu").key("a").key("b").order_key(7);
        let producer = started(cluster.producer().compression(codec)).await;
        receipts.push(producer.send(message.property("currency", "€")).await.unwrap());
    }
    assert_eq!(stage.seen.await_texts(4).await, [&*body; 4]);
    for receipt in receipts {
        let got = stage.seen.all().into_iter().find(|message| message.id() == receipt.id()).unwrap();
        assert_eq!(
            (got.tag(), got.order_key(), Vec::from_iter(got.keys())),
            (Some("eu"), Some("7"), vec!["a", "b"])
        );
        assert_eq!(Vec::from_iter(got.properties()), [("currency", "€")]);
        assert_eq!((got.queue(), got.offset()), (receipt.queue(), receipt.offset()));
        assert_eq!((Some(got.offset_id()), got.reconsume_times()), (receipt.offset_id(), 0));
    }
}

async fn members_share_a_backlog_and_repeat_nothing(cluster: Cluster) {
    let (stage, other) = (stage_of(&cluster, "NORMAL").await, Seen::default());
    let members = tokio::join!(push(&stage).started(), pop(&stage).handler(other.accepting()).started());
    send_all(&started(producer(&cluster)).await, numbered(&stage.topic, 0..2000)).await;
    eventually_eq("the deliveries", 2000, async || stage.seen.count() + other.count()).await;
    assert_eq!(BTreeSet::from_iter([stage.seen.texts(), other.texts()].concat()).len(), 2000);
    assert!(stage.seen.count() > 0 && other.count() > 0);
    assert!(members.0.health().is_ready() && members.0.assignment().is_empty());
    members.0.shutdown().await.unwrap();
    members.1.shutdown().await.unwrap();
    assert_eq!(stage.events.count(|event| matches!(event, Event::BackgroundError { .. })), 0);
}

async fn filters_select_and_a_bad_one_fails_the_start(cluster: Cluster) {
    let stage = Stage::with(&cluster, [""; 0]).await;
    let reading = |filter: Filter, seen: &Seen| {
        grpc_push(&cluster.group(), &cluster.grpc_address())
            .subscribe(&stage.topic, filter)
            .handler(seen.accepting())
    };
    let by_amount = Seen::default();
    let _consumers = tokio::join!(
        reading("Aa || us".into(), &stage.seen).started(),
        reading(Filter::sql("amount > 1"), &by_amount).started()
    );
    for (amount, tag) in ["BB", "Aa", "eu", "us"].into_iter().enumerate() {
        cluster.send_raw(&stage.first(), tag, &[("TAGS", tag), ("amount", &amount.to_string())]).await;
    }
    assert_eq!(stage.seen.await_sorted(2).await, ["Aa", "us"]);
    assert_eq!(by_amount.await_sorted(2).await, ["eu", "us"]);

    // The start waits only a second for the refusal. One that comes later is reported.
    match reading(Filter::sql("amount >"), &by_amount).on_event(stage.events.listener()).try_started().await {
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}"),
        Ok(_consumer) => stage.await_report("subscription failed").await,
    }
}

async fn retries_follow_the_groups_policy_to_a_dead_letter(cluster: Cluster) {
    let wait = Duration::from_millis(1500);
    let group = cluster.group_with_retries(false, 2, wait).await;
    let stage = Stage { group, ..Stage::with(&cluster, ["A", "B"]).await };
    let builder = liftmq::PushConsumer::builder(&stage.group).name_server(cluster.grpc_address());
    let builder =
        builder.request_timeout(PATIENCE).subscribe(&stage.topic, "*").on_event(stage.events.listener());
    let began = Instant::now();
    let _consumer = builder.handler(stage.seen.failing("A", u32::MAX)).started().await;

    assert_eq!(stage.dead_letters(1).await[0].text(), "A");
    assert!(began.elapsed() >= 2 * wait);
    let tries = stage.seen.all().into_iter().filter(|message| message.body() == b"A");
    assert_eq!(Vec::from_iter(tries.map(|message| message.reconsume_times())), [0, 1, 2]);
    stage.await_report("was dead-lettered").await;
}

async fn a_fifo_group_keeps_each_keys_order_unasked(cluster: Cluster) {
    let group = cluster.group_with_retries(true, 5, Duration::from_millis(20)).await;
    let stage = Stage { group, ..stage_of(&cluster, "FIFO").await };
    let member = || push(&stage).concurrency(16).handler(stage.seen.failing("50", 2)).started();
    let _members = tokio::join!(member(), member());
    let keyed =
        numbered(&stage.topic, 0..300).zip(0..).map(|(message, number)| message.order_key(number % 10));
    send_all(&started(producer(&cluster)).await, keyed).await;

    let mut got = Vec::from_iter(stage.seen.await_texts(302).await.iter().map(|text| text.parse().unwrap()));
    got.sort_by_key(|number: &usize| number % 10);
    got.dedup();
    assert_eq!(got, Vec::from_iter((0..10).flat_map(|key| (key..300).step_by(10))));
}

async fn order_and_the_retry_limit_must_agree_with_the_group(cluster: Cluster) {
    let group = cluster.group_with_retries(false, 3, A_WHILE).await;
    let stage = Stage { group, ..Stage::with(&cluster, ["A"]).await };
    for (builder, remedy) in [
        (push(&stage).orderly(), "consumeMessageOrderly"),
        (push(&stage).orderly_by_key(), "consumeMessageOrderly"),
        (push(&stage).max_retries(4), "retryMaxTimes"),
    ] {
        let error = builder.try_started().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert_mentions(&error, &[remedy, &stage.group, "remoting"]);
    }
    assert_eq!(stage.seen.count(), 0);
}

async fn receive(consumer: &PopConsumer, count: usize) -> Vec<Popped> {
    let mut messages = Vec::new();
    eventually_eq("the count of messages", count, async || {
        messages.extend(consumer.receive(count - messages.len(), A_WHILE).await.unwrap());
        messages.len()
    })
    .await;
    messages
}

/// Leaves a new message unacknowledged. Once that is back, so is whatever was due before it.
async fn assert_nothing_returns(stage: &Stage, consumer: &PopConsumer) {
    stage.fill(["marker"]).await;
    for times in 0..2 {
        let message = receive(consumer, 1).await.remove(0);
        assert_eq!((text(&message).as_str(), message.reconsume_times()), ("marker", times));
    }
}

async fn a_slow_handler_keeps_its_message_invisible(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A"]).await;
    let builder = pop(&stage).invisible_time(2 * INVISIBLE);
    let slow = stage.seen.then(async |_| {
        tokio::time::sleep(4 * INVISIBLE).await;
        Ok(())
    });
    let consumer = builder.clone().handler(slow).started().await;
    eventually_eq("handled messages", 1, async || consumer.stats().handled_messages()).await;
    assert_eq!((stage.seen.count(), stage.seen.all()[0].is_cancelled()), (1, false));
    consumer.shutdown().await.unwrap();
    assert_nothing_returns(&stage, &builder.started().await).await;
}

async fn only_what_is_not_acknowledged_comes_again(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..12)).await;
    let consumer = pop(&stage).invisible_time(2 * INVISIBLE).started().await;
    let mut messages = receive(&consumer, 12).await;
    messages.sort_by_key(|message| message.offset());
    messages.remove(11).reject(Reject::dead_letter()).await.unwrap();
    messages.remove(10).postpone(A_WHILE).await.unwrap();
    drop(messages.remove(9));
    messages[0].extend(INVISIBLE).await.unwrap();
    messages.remove(0).ack().await.unwrap();
    consumer.ack_all(messages).await.unwrap();

    for _ in 0..2 {
        let again = receive(&consumer, 1).await;
        stage.seen.note(&again[0]);
        consumer.ack_all(again).await.unwrap();
    }
    assert_eq!(stage.seen.await_sorted(2).await, ["9", "10"]);
    assert_eq!(stage.dead_letters(1).await[0].text(), "11");
    assert_nothing_returns(&stage, &consumer).await;
}

async fn topics_come_and_go_and_a_pause_stops_receiving(cluster: Cluster) {
    let (stage, other) = (Stage::with(&cluster, ["first"]).await, Stage::with(&cluster, [""; 0]).await);
    let consumer = push(&stage).started().await;
    stage.seen.await_body("first").await;
    consumer.unsubscribe(&stage.topic).await.unwrap();
    consumer.subscribe(&other.topic, "*").await.unwrap();
    other.fill(["second"]).await;
    stage.seen.await_body("second").await;

    consumer.pause().unwrap();
    other.fill(texts(0..200)).await;
    stays("nothing is handed over", A_WHILE, async || stage.seen.count() == 2).await;
    assert!(consumer.stats().fetched_messages() <= 2 + 32, "only a receive in flight brings more");
    consumer.resume().unwrap();
    stage.seen.await_distinct(202).await;
}

async fn a_hung_queue_stops_no_other_of_its_broker(cluster: Cluster) {
    let (stage, gate) = (Stage::new(&cluster, &[BROKER_A], 2).await, CancellationToken::new());
    stage.flood(BROKER_A, 0, 0..200).await;
    let opened = gate.clone();
    let handler = stage.seen.then(move |message: Received| {
        let held = (message.queue().id() == 0).then(|| opened.clone().cancelled_owned());
        async move {
            futures_util::future::OptionFuture::from(held).await;
            Ok(())
        }
    });
    let _consumer = push(&stage).concurrency(8).handler(handler).started().await;
    stage.seen.await_texts(4).await;
    stage.flood(BROKER_A, 1, 200..400).await;
    let of_second = async || stage.seen.all().iter().filter(|message| message.queue().id() == 1).count();
    eventually_eq("the second queue's deliveries", 200, of_second).await;
    gate.cancel();
    stage.seen.await_distinct(400).await;
}
