//! Every send ends by its own deadline, and nothing of it leaves afterwards.

use liftmq::Message;
use liftmq_remoting::protocol::code;
use tokio::time::Instant;

use super::*;

behaviour!(
    a_send_that_no_broker_answers_times_out_as_unknown,
    the_cap_on_an_attempt_leaves_time_for_another_broker,
    each_message_of_a_batch_in_flight_has_its_own_deadline,
    an_expired_message_leaves_its_batch_before_the_next_attempt,
    deadlines_hold_while_the_broker_reads_nothing,
    the_deadline_covers_finding_the_route,
    a_wait_behind_slow_callbacks_shortens_only_that_send,
    extreme_timeouts_are_taken_at_their_word,
);

async fn a_send_that_no_broker_answers_times_out_as_unknown(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    scene.net.on(SENDS).swallow();
    let (began, timeout) = (Instant::now(), Duration::from_millis(1500));
    let result = scene.producer.send(scene.message("x").timeout(timeout)).await;
    assert_mentions(&assert_failed(result, ErrorKind::Timeout, Outcome::Unknown), &[&scene.topic, "broker-"]);
    assert!((timeout..PATIENCE / 3).contains(&began.elapsed()), "{:?}", began.elapsed());

    scene.producer.shutdown().await.unwrap();
    let attempts = scene.net.requests(SENDS);
    assert!((1..=3).contains(&attempts.len()));
    assert!(attempts.iter().all(|attempt| attempt.at < began + timeout + A_WHILE));
}

async fn the_cap_on_an_attempt_leaves_time_for_another_broker(cluster: Cluster) {
    let capped = |builder: ProducerBuilder| builder.attempt_timeout(Duration::from_secs(3));
    let scene = Scene::new(cluster, &[BROKER_A, BROKER_B], 1, capped).await;
    scene.net.on(SENDS).times(1).swallow();
    let receipt =
        within("the send", scene.producer.send(scene.message("x").timeout(10 * PATIENCE))).await.unwrap();
    assert_ne!(scene.net.requests(SENDS)[0].server, receipt.queue().broker());
    assert_eq!(scene.stored().await.len(), 1);
}

/// Three messages, of which the middle one has a short deadline.
fn sandwich(scene: &Scene) -> [Message; 3] {
    [scene.message("first"), scene.message("hasty").timeout(SHORT), scene.message("last")]
}

/// Has the three leave together, by queueing them under different keys behind a held request.
async fn send_as_one_batch(
    scene: &Scene,
    tamper: impl FnOnce(RuleBuilder) -> Rule,
) -> (Vec<liftmq::Delivery>, Rule) {
    let gate = scene.net.on(SENDS).times(1).hold_reply();
    let rule = tamper(scene.net.on(SENDS));
    scene.producer.send_oneway(scene.message("warm-up").order_key(0)).await.unwrap();
    eventually("the gate is reached", async || {
        scene.net.requests(SENDS).iter().any(|send| send.reply.is_some())
    })
    .await;
    let keyed = sandwich(scene).into_iter().zip(1..).map(|(message, key): (_, i32)| message.order_key(key));
    let deliveries = accept_all(&scene.producer, keyed).await;
    gate.lift();
    (deliveries, rule)
}

async fn each_message_of_a_batch_in_flight_has_its_own_deadline(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let (mut deliveries, held) = send_as_one_batch(&scene, RuleBuilder::hold_reply).await;
    assert_failed(deliveries.remove(1).await, ErrorKind::Timeout, Outcome::Unknown);
    held.lift();
    assert_receipts_match(&receipts(deliveries).await, &scene.stored().await);
}

async fn an_expired_message_leaves_its_batch_before_the_next_attempt(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let (mut deliveries, busy) = send_as_one_batch(&scene, |rule| rule.answer(code::SYSTEM_BUSY)).await;
    assert_eq!(deliveries.remove(1).await.unwrap_err().kind(), ErrorKind::Timeout);
    busy.await_hits(busy.hits() + 1).await;
    busy.lift();
    assert_receipts_match(&receipts(deliveries).await, &scene.stored().await);
    assert_eq!(scene.stored_texts().await, ["first", "last"]);
}

async fn deadlines_hold_while_the_broker_reads_nothing(cluster: Cluster) {
    let plain =
        |builder: ProducerBuilder| builder.compression(liftmq::Compression::None).max_pending_bytes(1 << 30);
    let scene = Scene::new(cluster, &[BROKER_A], 1, plain).await;
    scene.net.broker(BROKER_A).silence();
    let large = Message::new(&scene.topic, vec![7; 2 << 20]).timeout(SHORT);
    let mut not_stored = Vec::new();
    for delivery in accept_all(&scene.producer, vec![large; 12]).await {
        let error = within("the send", delivery).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        not_stored
            .extend(error.message().id().filter(|_| error.outcome() == Outcome::NotStored).map(String::from));
    }
    assert!(!not_stored.is_empty());

    scene.net.broker(BROKER_A).resume();
    scene.producer.send(scene.message("afterwards")).await.unwrap();
    assert!(not_stored.iter().all(|id| scene.attempts(id) == 0));
}

async fn the_deadline_covers_finding_the_route(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    net.name_server().silence();
    let producer = started(net.producer()).await;
    let patient = producer.try_send(Message::new(&topic, "patient")).unwrap();
    let hasty = producer.send(Message::new(&topic, "hasty").timeout(SHORT)).await;
    assert_mentions(&assert_failed(hasty, ErrorKind::Timeout, Outcome::NotStored), &["name server"]);

    net.name_server().resume();
    patient.await.unwrap();
    assert_eq!(cluster.stored_texts(&topic).await, ["patient"]);
}

async fn extreme_timeouts_are_taken_at_their_word(cluster: Cluster) {
    let scene = Scene::two_brokers(cluster).await;
    let never = scene.producer.send(scene.message("no time").timeout(Duration::ZERO)).await;
    assert_failed(never, ErrorKind::Timeout, Outcome::NotStored);
    scene.producer.send(scene.message("all the time").timeout(Duration::MAX)).await.unwrap();
    assert_eq!(scene.stored_texts().await, ["all the time"]);
}

async fn a_wait_behind_slow_callbacks_shortens_only_that_send(cluster: Cluster) {
    let scene = Scene::one_queue(cluster).await;
    let release = scene.block_callbacks().await;
    while scene.producer.send_with_callback(scene.message("x").timeout(SHORT), drop).await.is_ok() {}

    scene.net.on(SENDS).swallow();
    let timeout = Duration::from_secs(4);
    let (called, result) = tokio::sync::oneshot::channel();
    let waiting = scene
        .producer
        .send_with_callback(scene.message("x").timeout(timeout), |result| drop(called.send(result)));
    let mut waiting = std::pin::pin!(waiting);
    assert!(tokio::time::timeout(A_WHILE, &mut waiting).await.is_err());
    drop(release);
    waiting.await.unwrap();

    let message = result.await.unwrap().unwrap_err().into_message();
    let began = Instant::now();
    scene.producer.send(message).await.unwrap_err();
    assert!(began.elapsed() >= timeout, "sent again, it had only {:?}", began.elapsed());
}
