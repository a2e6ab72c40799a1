//! Starting and stopping.

use liftmq::{Message, State};
use liftmq_remoting::protocol::command::{Command, GetRoute, Unregister};

use super::*;

behaviour!(
    a_call_in_the_wrong_state_names_the_state,
    a_failed_start_can_be_tried_again,
    a_dropped_start_leaves_nothing_behind,
    shutdown_stores_what_a_fresh_producer_had_accepted,
    shutdown_refuses_new_sends_while_it_drains,
    shutdown_ends_at_its_deadline_and_tells_each_send_the_truth,
    dropping_the_last_handle_still_drains,
    calls_fail_at_once_after_the_runtime_has_ended,
    two_hundred_lives_of_each_kind_leak_no_task_or_socket,
);

async fn a_call_in_the_wrong_state_names_the_state(cluster: Cluster) {
    let producer = cluster.producer().build().unwrap();
    let message = Message::new(cluster.unique("t"), "x");
    let assert_refuses_work = async |state: &str| {
        let mut results = producer.send_batch([message.clone()]).await;
        results.push(producer.send(message.clone()).await);
        results.push(Err(producer.try_send(message.clone()).unwrap_err()));
        results.push(Err(producer.send_oneway(message.clone()).await.unwrap_err()));
        results.push(Err(producer
            .send_with_callback(message.clone(), |_| panic!("not called"))
            .await
            .unwrap_err()));
        for result in results {
            assert_mentions(&assert_failed(result, ErrorKind::WrongState, Outcome::NotStored), &[state]);
        }
        assert_mentions(&producer.flush().await.unwrap_err(), &[state]);
        assert!(!producer.health().is_ok());
    };

    assert_refuses_work("`created`").await;
    producer.start().await.unwrap();
    assert_mentions(&producer.clone().start().await.unwrap_err(), &["`running`"]);
    assert!(producer.health().is_ok());
    producer.shutdown().await.unwrap();
    assert_refuses_work("`shut down`").await;
    assert_mentions(&producer.start().await.unwrap_err(), &["`shut down`"]);
    producer.shutdown().await.unwrap();
}

async fn a_failed_start_can_be_tried_again(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let producer = net.producer().topic(&topic).build().unwrap();
    net.name_server().refuse().await;
    let error = producer.start().await.unwrap_err();
    assert_eq!((error.kind(), producer.state()), (ErrorKind::NoNameServer, State::StartFailed));
    assert_mentions(&error, &[&net.address(), &topic]);

    net.name_server().resume();
    producer.start().await.unwrap();
    producer.send(Message::new(&topic, "x")).await.unwrap();
}

async fn a_dropped_start_leaves_nothing_behind(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    on_own_runtime(async move || {
        let producer = net.producer().topic(&topic).build().unwrap();
        let held = net.on([GetRoute::CODE]).hold_reply();
        tokio::select! {
            result = producer.start() => panic!("{result:?}"),
            () = async {
                held.await_hits(1).await;
                assert_mentions(&producer.start().await.unwrap_err(), &["`starting`"]);
            } => {}
        }
        assert_eq!(producer.state(), State::Created);
        eventually_eq("tasks", 0, async || alive_tasks()).await;
        await_no_connection(&net).await;

        held.lift();
        producer.start().await.unwrap();
        producer.send(Message::new(&topic, "x")).await.unwrap();
    })
    .await;
}

async fn shutdown_stores_what_a_fresh_producer_had_accepted(cluster: Cluster) {
    let (topic, net) = (cluster.topic(4).await, cluster.interpose().await);
    let producer = started(net.producer()).await;
    let deliveries = accept_all(&producer, numbered(&topic, 0..100)).await;
    producer.shutdown().await.unwrap();

    net.on(SENDS).swallow();
    let stored = cluster.stored(&topic).await;
    assert_eq!(stored.len(), 100);
    assert_receipts_match(&receipts(deliveries).await, &stored);
    assert!(!net.requests([Unregister::CODE]).is_empty());
    await_no_connection(&net).await;
}

async fn shutdown_refuses_new_sends_while_it_drains(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.max_pending_messages(1)).await;
    let (producer, held) = (&scene.producer, scene.net.on(SENDS).hold_reply());
    let accepted = producer.send_async(scene.message("accepted")).await.unwrap();
    let mut waiting = std::pin::pin!(producer.send(scene.message("waiting for room")));
    assert!(tokio::time::timeout(A_WHILE, &mut waiting).await.is_err());

    let (ended, ()) = tokio::join!(producer.shutdown(), async {
        for result in [waiting.await, producer.send(scene.message("late")).await] {
            assert_mentions(
                &assert_failed(result, ErrorKind::WrongState, Outcome::NotStored),
                &["`shutting down`"],
            );
        }
        held.lift();
    });
    ended.unwrap();
    accepted.await.unwrap();
    assert_eq!(scene.stored_texts().await, ["accepted"]);
}

async fn shutdown_ends_at_its_deadline_and_tells_each_send_the_truth(cluster: Cluster) {
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.shutdown_timeout(SHORT)).await;
    let send =
        |body| scene.producer.try_send(scene.message(body).order_key(1).timeout(10 * PATIENCE)).unwrap();
    let swallowed = scene.net.on([]).swallow();
    let in_flight = send("in flight");
    swallowed.await_hits(1).await;
    let queued = send("queued");
    drop(send("unwatched"));

    assert_mentions(&within("shutdown", scene.producer.shutdown()).await.unwrap_err(), &["1 not stored"]);
    assert_failed(in_flight.await, ErrorKind::WrongState, Outcome::Unknown);
    assert_failed(queued.await, ErrorKind::WrongState, Outcome::NotStored);
    await_no_connection(&scene.net).await;
}

async fn dropping_the_last_handle_still_drains(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let deliveries = accept_all(&started(net.producer()).await, numbered(&topic, 0..10)).await;
    assert_receipts_match(&receipts(deliveries).await, &cluster.stored(&topic).await);
    await_no_connection(&net).await;
}

async fn calls_fail_at_once_after_the_runtime_has_ended(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let message = Message::new(&topic, "x").timeout(10 * PATIENCE);
    let (builder, first, swallowed) = (net.producer(), message.clone(), net.on(SENDS).swallow());
    let rule = swallowed.clone();
    let (orphan, in_flight) = on_own_runtime(async move || {
        let producer = started(builder).await;
        let delivery = producer.try_send(first).unwrap();
        rule.await_hits(1).await;
        (producer, delivery)
    })
    .await;

    assert_eq!(orphan.state(), State::ShutDown);
    assert_failed(within("the send", in_flight).await, ErrorKind::WrongState, Outcome::Unknown);
    assert_failed(
        within("a new send", orphan.send(message.clone())).await,
        ErrorKind::WrongState,
        Outcome::NotStored,
    );
    assert_mentions(&within("shutdown", orphan.shutdown()).await.unwrap_err(), &["runtime"]);

    swallowed.lift();
    started(net.producer()).await.send(message).await.expect("equal settings do not find the dead instance");
}

async fn two_hundred_lives_of_each_kind_leak_no_task_or_socket(cluster: Cluster) {
    let (topic, missing, net) = (cluster.topic(1).await, cluster.unique("t"), cluster.interpose().await);
    on_own_runtime(async move || {
        let builder = net.producer().auto_create_queues(0).on_event(drop);
        for _ in 0..200 {
            started(builder.clone().topic(&topic)).await.shutdown().await.unwrap();
            assert_eq!(alive_tasks(), 0, "shutdown joins every task");
        }
        for _ in 0..200 {
            let error = builder.clone().topic(&missing).build().unwrap().start().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NoRoute);
        }
        for _ in 0..200 {
            drop(started(builder.clone().topic(&topic)).await);
        }
        eventually_eq("tasks", 0, async || alive_tasks()).await;
        await_no_connection(&net).await;
    })
    .await;
}
