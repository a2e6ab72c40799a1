use std::time::{Duration, SystemTime, UNIX_EPOCH};

use liftmq::{ErrorKind, Message, Outcome};
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

behaviour!([mock, apache] a_delay_level_holds_a_message_back_even_among_batched_ones);
behaviour!([mock, apache5] timers_fire_and_never_early, a_timer_can_be_recalled_until_it_is_due);
behaviour!([apache5] java_receives_timed_messages_on_time);
behaviour!([apache4] no_timer_reaches_a_broker_without_timers);

fn epoch_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

async fn a_delay_level_holds_a_message_back_even_among_batched_ones(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let producer = started(cluster.producer()).await;
    warm_up(&producer, &topic).await;
    let sent = epoch_millis(SystemTime::now());
    let delayed = numbered(&topic, 10..13).map(|message| message.delay_level(2));
    for result in producer.send_batch(numbered(&topic, 0..3).chain(delayed)).await {
        result.unwrap();
    }
    let stored = cluster.await_stored(&topic, 8).await;
    let delayed: Vec<_> = stored.iter().filter(|record| record.body().len() == 2).collect();
    assert_eq!(delayed.len(), 3);
    assert!(delayed.iter().all(|record| record.store_timestamp() >= sent + 1000), "{delayed:?}");
}

async fn timers_fire_and_never_early(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let producer = started(cluster.producer()).await;
    let mut messages = vec![Message::new(&topic, "0").deliver_at(UNIX_EPOCH + Duration::from_secs(1))];
    for delay in [1, 349, 1050].map(Duration::from_millis) {
        let due = SystemTime::now() + delay;
        let message = Message::new(&topic, epoch_millis(due).to_string());
        messages.extend([message.clone().deliver_after(delay), message.deliver_at(due)]);
    }
    send_all(&producer, messages).await;
    for record in cluster.await_stored(&topic, 7).await {
        let due: i64 = record.text().parse().unwrap();
        assert!(record.store_timestamp() >= due, "{} ms early", due - record.store_timestamp());
    }

    for delay in [Duration::from_secs(400 * 24 * 3600), Duration::MAX] {
        let error = producer.send(Message::new(&topic, "too far").deliver_after(delay)).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.outcome()),
            (ErrorKind::InvalidMessage, Outcome::NotStored),
            "{error}"
        );
    }
}

async fn a_timer_can_be_recalled_until_it_is_due(cluster: Cluster) {
    let topic = cluster.topic_on(&[BROKER_B], 1).await;
    let (producer, other) =
        (started(cluster.producer()).await, started(cluster.producer().client_name("other")).await);
    assert_eq!(producer.send(Message::new(&topic, "plain")).await.unwrap().recall_handle(), None);
    other.queues(&topic).await.unwrap();
    let timed = async |body, seconds| {
        let receipt =
            producer.send(Message::new(&topic, body).deliver_after(Duration::from_secs(seconds))).await;
        receipt.unwrap().recall_handle().unwrap().to_owned()
    };
    other.recall(&timed("recalled", 5).await).await.unwrap();
    let kept = timed("kept", 6).await;

    cluster.await_stored(&topic, 2).await;
    assert_eq!(cluster.stored_texts(&topic).await, ["plain", "kept"]);
    let error = producer.recall(&kept).await.unwrap_err();
    assert!(error.to_string().contains("may be due already"), "{error}");
    for junk in ["", "not base64!", "djEgdA==", &"A".repeat(1 << 20)] {
        assert_eq!(producer.recall(junk).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

async fn java_receives_timed_messages_on_time(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let consumer = cluster.java().consumer(&cluster.group(), &topic, json!({})).await;
    let producer = started(cluster.producer()).await;
    producer.send(Message::new(&topic, "0")).await.unwrap();
    consumer.await_received(1).await;

    let second = Duration::from_secs(1);
    let due = SystemTime::now() + second;
    let message = Message::new(&topic, epoch_millis(due).to_string());
    send_all(
        &producer,
        [message.clone().deliver_at(due), message.clone().deliver_after(second), message.delay_level(1)],
    )
    .await;
    for message in consumer.await_received(4).await {
        assert!(message.received_at_ms >= message.text().parse().unwrap(), "{message:?}");
    }
}

async fn no_timer_reaches_a_broker_without_timers(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let producer = started(net.producer()).await;
    let (message, minute) = (Message::new(&topic, "x"), Duration::from_secs(60));
    for message in [message.clone().deliver_after(minute), message.deliver_at(SystemTime::now() + minute)] {
        assert_eq!(producer.send(message).await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert!(net.requests(SENDS).is_empty());

    use base64::Engine;
    let handle = base64::engine::general_purpose::URL_SAFE.encode(format!("v1 {topic} {BROKER_A} 1 ID"));
    assert_eq!(producer.recall(&handle).await.unwrap_err().kind(), ErrorKind::Unsupported);
}
