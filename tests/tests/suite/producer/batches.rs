//! Batching and compression, and the limits that keep a batch from damaging a broker.

use liftmq::{Compression, Message};
use liftmq_remoting::protocol::command::SendMessage;
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::{batch, names};
use tokio::task::JoinSet;

use super::*;

behaviour!(
    tasks_that_each_await_a_send_share_requests,
    with_batching_off_only_an_explicit_batch_shares_a_request,
    batches_keep_within_their_count_and_size,
    bodies_are_compressed_from_the_threshold_with_the_chosen_codec,
    small_bodies_stay_plain_in_a_batch_that_passes_the_threshold,
    compressed_and_plain_bodies_never_share_a_batch,
    delayed_messages_and_retry_topics_go_singly,
    no_batch_passes_32767_messages,
    the_largest_properties_are_safe_in_a_batch,
    queues_that_wait_in_line_leave_without_a_reply_and_keep_their_order,
    a_brokers_pause_does_not_narrow_the_window_for_good,
);
behaviour!([mock, apache5] a_timer_never_reaches_a_batch);

/// The message count of each request that the broker took.
fn request_sizes(scene: &Scene) -> Vec<usize> {
    let sends = scene.net.requests(SENDS);
    sends.iter().filter(|send| send.reply_code() == Some(0)).map(|send| send.message_ids().len()).collect()
}

async fn send_batch(scene: &Scene, messages: impl IntoIterator<Item = Message>) -> Vec<Receipt> {
    let receipts = scene.producer.send_batch(messages).await.into_iter().map(Result::unwrap).collect();
    for send in scene.net.requests([SendMessage::CODE_BATCH]) {
        let send = send.command::<SendMessage>();
        assert_eq!(
            (send.batch, send.properties.as_str()),
            (Some(true), ""),
            "brokers misread header properties"
        );
    }
    receipts
}

async fn tasks_that_each_await_a_send_share_requests(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    scene.net.on(SENDS).delay_reply(Duration::from_millis(100));
    let mut tasks = JoinSet::new();
    for message in numbered(&scene.topic, 0..200) {
        let producer = scene.producer.clone();
        tasks.spawn(async move { producer.send(message).await.unwrap() });
    }
    assert_receipts_match(&tasks.join_all().await, &scene.stored().await);
    assert!(request_sizes(&scene).len() <= 50, "{:?}", request_sizes(&scene));
}

async fn with_batching_off_only_an_explicit_batch_shares_a_request(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.batching(false)).await;
    send_all(&scene.producer, numbered(&scene.topic, 0..20)).await;
    assert_eq!(request_sizes(&scene), [1; 20]);
    scene.net.clear_log();
    send_batch(&scene, numbered(&scene.topic, 0..20)).await;
    assert_eq!(request_sizes(&scene), [20]);
}

async fn batches_keep_within_their_count_and_size(cluster: Cluster) {
    let limits = |builder: ProducerBuilder| builder.max_batch_messages(8).max_batch_bytes(10_000);
    let scene = Scene::new(cluster, &[BROKER_A], 1, limits).await;
    send_batch(&scene, numbered(&scene.topic, 0..24)).await;
    assert_eq!(request_sizes(&scene), [8; 3]);

    let sized = [3000, 3000, 3000, 3000, 20_000, 3000].map(|len| Message::new(&scene.topic, noise(len)));
    assert_receipts_match(&send_batch(&scene, sized).await, &scene.stored().await);
    assert!(
        scene.net.requests([SendMessage::CODE_BATCH]).iter().all(|send| send.request.body.len() <= 10_000)
    );
}

async fn bodies_are_compressed_from_the_threshold_with_the_chosen_codec(cluster: Cluster) {
    for (setting, codec) in [
        (None, Some(Codec::Zlib)),
        (Some(Compression::Lz4), Some(Codec::Lz4)),
        (Some(Compression::Zstd), Some(Codec::Zstd)),
        (Some(Compression::None), None),
    ] {
        let choose = |builder| setting.into_iter().fold(builder, ProducerBuilder::compression);
        let scene = Scene::new(cluster.clone(), &[BROKER_A], 1, choose).await;
        let bodies = [vec![b'a'; 4095], vec![b'b'; 4096], noise(5000)];
        for body in &bodies {
            scene.producer.send(Message::new(&scene.topic, body.clone())).await.unwrap();
        }
        let stored = scene.stored().await;
        assert_eq!(stored.iter().map(Stored::codec).collect::<Vec<_>>(), [None, codec, None]);
        assert!(stored.iter().map(Stored::payload).eq(bodies));
    }
}

async fn small_bodies_stay_plain_in_a_batch_that_passes_the_threshold(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let bodies: Vec<_> = (0..10).map(|n| vec![n; 1024]).collect();
    send_batch(&scene, bodies.iter().map(|body| Message::new(&scene.topic, body.clone()))).await;
    assert_eq!(request_sizes(&scene), [10]);
    assert!(scene.stored().await.iter().map(|record| record.body()).eq(&bodies));
}

async fn compressed_and_plain_bodies_never_share_a_batch(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let bodies: Vec<_> = (0..30)
        .map(|n| [vec![n; 10], vec![n; 5000], noise(5000 + n as usize)][n as usize % 3].clone())
        .collect();
    let receipts =
        send_batch(&scene, bodies.iter().map(|body| Message::new(&scene.topic, body.clone()))).await;
    assert!(request_sizes(&scene).iter().all(|size| *size > 1));

    let stored = scene.stored().await;
    for (receipt, body) in receipts.iter().zip(&bodies) {
        assert!(stored.iter().find(|record| record.id() == receipt.id()).unwrap().payload() == *body);
    }
}

/// Sends every other message with a delay, and checks that each of those is alone and late.
async fn assert_delays_go_singly(scene: &Scene, delay: impl Fn(Message) -> Message) {
    let messages =
        (0..10).map(|n| if n % 2 == 0 { scene.message("now") } else { delay(scene.message("later")) });
    send_batch(scene, messages).await;
    for send in scene.net.requests([SendMessage::CODE_BATCH]) {
        assert!(batch::decode(&send.request.body).unwrap().iter().all(|item| item.body == "now"));
    }
    let stored = scene.cluster.await_stored(&scene.topic, 11).await;
    let delayed = stored.iter().filter(|record| record.body() == b"later");
    assert_eq!(delayed.filter(|record| record.store_timestamp() - record.born_timestamp() >= 800).count(), 5);
}

async fn delayed_messages_and_retry_topics_go_singly(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    assert_delays_go_singly(&scene, |message| message.delay_level(1)).await;

    let group = scene.cluster.group();
    let retry_topic = names::retry_topic(&group);
    scene.cluster.put_group(&group).await;
    scene.cluster.put_topic(&retry_topic, &[BROKER_A], 1).await;
    scene.net.clear_log();
    send_batch(&scene, numbered(&retry_topic, 0..5)).await;
    assert_eq!(request_sizes(&scene), [1; 5]);
}

async fn a_timer_never_reaches_a_batch(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    assert_delays_go_singly(&scene, |message| message.deliver_after(Duration::from_secs(1))).await;
}

async fn no_batch_passes_32767_messages(cluster: Cluster) {
    let widest = |builder: ProducerBuilder| {
        builder.max_batch_messages(batch::MAX_MESSAGES).max_batch_bytes(4 << 20).max_pending_messages(100_000)
    };
    let scene = Scene::new(cluster, &[BROKER_A], 1, widest).await;
    send_batch(&scene, vec![scene.message("x"); 40_000]).await;
    let largest = request_sizes(&scene).into_iter().max().unwrap();
    assert!((10_000..=batch::MAX_MESSAGES).contains(&largest), "{largest}");

    assert_eq!(scene.producer.send(scene.message("next")).await.unwrap().offset(), 40_001);
    let target = queue(&scene.topic, BROKER_A, 0);
    eventually_eq("the queue's end", 40_002, async || scene.cluster.max_offset(&target).await).await;
}

async fn the_largest_properties_are_safe_in_a_batch(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let padded = |len: usize| scene.message("x").property("pad", "p".repeat(len));
    let results = scene.producer.send_batch((30_000..33_000).step_by(13).map(padded)).await;
    let (accepted, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert!(accepted.len() > 1 && !refused.is_empty());
    for result in refused {
        assert_failed(result, ErrorKind::InvalidMessage, Outcome::NotStored);
    }

    // Reading waits for a later marker, which a damaged broker would never show.
    let stored = scene.stored().await;
    assert_eq!(stored.len(), accepted.len());
    assert!(stored.iter().all(|record| record.properties().len() < 32_767 - 1024), "retries need room too");
    assert!(request_sizes(&scene).iter().any(|size| *size > 1));
}

async fn a_brokers_pause_does_not_narrow_the_window_for_good(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.batching(false)).await;
    let busy = scene.net.on(SENDS).times(3).answer(liftmq_remoting::protocol::code::SYSTEM_BUSY);
    scene.producer.send(scene.message("refused at first")).await.unwrap();
    assert_eq!(busy.hits(), 3);
    for message in numbered(&scene.topic, 0..30) {
        scene.producer.send(message).await.unwrap();
    }
    let _slow = scene.net.on(SENDS).times(1).delay_reply(A_WHILE);
    scene.producer.send(scene.message("slow")).await.unwrap();

    let held = scene.net.on(SENDS).hold_reply();
    let unanswered = accept_all(&scene.producer, numbered(&scene.topic, 0..8)).await;
    held.await_hits(8).await;
    held.lift();
    receipts(unanswered).await;
}

async fn queues_that_wait_in_line_leave_without_a_reply_and_keep_their_order(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 200, |builder| builder).await;
    let keyed = |numbers: std::ops::Range<usize>| {
        numbers.map(|number| scene.message(&number.to_string()).order_key(number as i32 % 200))
    };
    // No reply passes, as a slow one would narrow the window down to the requests that are held.
    let held = scene.net.on(SENDS).hold_reply();
    let mut unanswered = accept_all(&scene.producer, keyed(0..4)).await;
    held.await_hits(4).await;
    unanswered.extend(accept_all(&scene.producer, keyed(4..200)).await);
    held.await_hits(5).await;
    held.lift();
    receipts(unanswered).await;

    let receipts = send_all(&scene.producer, keyed(200..3000)).await;
    for (number, receipt) in (200..).zip(receipts) {
        // Each queue's first message is the warm-up's.
        assert_eq!((u64::from(receipt.queue().id()), receipt.offset()), (number % 200, number / 200 + 1));
    }
}
