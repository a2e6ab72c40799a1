//! `PullConsumer`.

use std::time::SystemTime;

use liftmq::SeekTo;

use super::*;

behaviour!(
    acknowledgements_in_any_order_commit_up_to_the_first_gap,
    a_dropped_message_comes_again_until_its_limit,
    cancelled_receives_and_clones_lose_and_repeat_nothing,
    assigned_queues_are_read_outside_the_group,
    every_kind_of_seek_lands_exactly,
    a_seek_voids_what_came_before,
    a_clone_that_stops_waiting_leaves_its_task_free,
    assignment_changes_are_reported_and_shutdown_ends_the_stream,
);

async fn acknowledgements_in_any_order_commit_up_to_the_first_gap(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..6)).await;
    let (mut consumer, queue) = (stage.pull().commit_interval(NEVER).started().await, stage.first_queue());
    let mut out: Vec<_> = take(&mut consumer, 4).await.into_iter().map(Some).collect();
    for (index, committed) in [(2, 0), (0, 1), (3, 1), (1, 4)] {
        out[index].take().unwrap().ack();
        consumer.commit().await.unwrap();
        assert_eq!(stage.committed().await, committed as i64);
        assert_eq!(consumer.committed(&queue).await.unwrap(), Some(committed));
        assert_eq!(consumer.lag(&queue).await.unwrap(), 6 - committed);
        assert_eq!(consumer.position(&queue).await.unwrap(), 4);
    }
}

async fn a_dropped_message_comes_again_until_its_limit(cluster: Cluster) {
    let stage = Stage::with(&cluster, ["A", "B"]).await;
    let mut consumer = stage.pull().max_retries(2).started().await;
    let mut both = take(&mut consumer, 2).await;
    both.pop().unwrap().ack();
    drop(both);
    let again = next(&mut consumer).await;
    assert_eq!((text(&again).as_str(), again.reconsume_times()), ("A", 1));
    let rejected = Instant::now();
    again.reject(Reject::after(SHORT));
    let last = next(&mut consumer).await;
    assert!(rejected.elapsed() >= SHORT);
    assert_eq!(stage.committed().await, 0);
    drop(last);
    assert_eq!(stage.dead_letters(1).await[0].text(), "A");
    stage.await_committed(2).await;
}

async fn cancelled_receives_and_clones_lose_and_repeat_nothing(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let consumer = stage.pull().started().await;
    let read = async |mut consumer: PullConsumer| {
        while stage.seen.count() < 2000 {
            tokio::select! {
                Some(message) = consumer.receive() => {
                    stage.seen.note(&message);
                    message.ack();
                }
                () = tokio::task::yield_now() => sleep(Duration::from_millis(1)).await,
            }
        }
    };
    tokio::join!(read(consumer.clone()), read(consumer.clone()), stage.flood(BROKER_A, 0, 0..2000));
    stage.await_committed(2000).await;
    assert_eq!(stage.seen.await_sorted(2000).await, texts(0..2000));
}

async fn assigned_queues_are_read_outside_the_group(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    stage.fill_each("x").await;
    let mut consumer = stage.unsubscribed_pull().started().await;
    let queues = consumer.queues(&stage.topic).await.unwrap();
    for queue in [&queues[3], &queues[0]] {
        consumer.assign([queue.clone()], "*").await.unwrap();
        let message = next(&mut consumer).await;
        assert_eq!((message.queue(), consumer.assignment()), (queue, vec![queue.clone()]));
        message.ack();
    }
    stage.await_committed(2).await;
    assert_eq!(cluster.members(&stage.group, BROKER_A).await, NOTHING);

    let missing = Queue::new(&stage.topic, BROKER_A, 9);
    assert_eq!(consumer.assign([missing], "*").await.unwrap_err().kind(), ErrorKind::NoRoute);
    assert_mentions(&consumer.seek(&queues[1], SeekTo::Last).await.unwrap_err(), &["not assigned"]);
    assert_mentions(&consumer.subscribe(&stage.topic, "*").await.unwrap_err(), &["assigned"]);
}

async fn every_kind_of_seek_lands_exactly(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..3)).await;
    sleep(Duration::from_millis(10)).await;
    let just_after_the_third = SystemTime::now();
    sleep(Duration::from_millis(100)).await;
    // In batches, so that many share a millisecond.
    stage.flood(BROKER_A, 0, 3..40).await;
    let stored = cluster.stored(&stage.topic).await;
    let last_time = stored[39].store_timestamp();
    let first_of_last = stored.iter().position(|record| record.store_timestamp() == last_time).unwrap();
    let last_time = SystemTime::UNIX_EPOCH + Duration::from_millis(last_time as u64);

    let (mut consumer, queue) = (stage.pull().started().await, stage.first_queue());
    for (to, offset) in [
        (SeekTo::Offset(7), 7),
        (SeekTo::Last, 40),
        (SeekTo::First, 0),
        (SeekTo::Time(just_after_the_third), 3),
        (SeekTo::Time(last_time), first_of_last as u64),
        (SeekTo::Time(SystemTime::UNIX_EPOCH), 0),
        (SeekTo::Time(last_time + NEVER), 40),
    ] {
        assert_eq!(consumer.seek(&queue, to).await.unwrap(), offset, "{to:?}");
        assert_eq!(consumer.position(&queue).await.unwrap(), offset);
        stage.await_committed(offset as i64).await;
        if offset < 40 {
            assert_eq!(next(&mut consumer).await.offset(), offset);
        }
    }
    assert_mentions(&consumer.seek(&queue, SeekTo::Offset(41)).await.unwrap_err(), &["0 to 40"]);
    stage.fill(["new"]).await;
    assert_eq!(text(&*next(&mut consumer).await), "new");
}

async fn a_seek_voids_what_came_before(cluster: Cluster) {
    let stage = Stage::with(&cluster, texts(0..5)).await;
    let mut consumer = stage.pull().commit_interval(NEVER).started().await;
    let mut before = take(&mut consumer, 5).await;
    before.drain(..3).for_each(Pulled::ack);
    let slow = stage.net.on([CommitOffset::CODE]).times(1).hold_request();
    let (committed, ()) = tokio::join!(consumer.commit(), async {
        slow.await_hits(1).await;
        consumer.seek(&stage.first_queue(), SeekTo::Offset(1)).await.unwrap();
        slow.lift();
    });
    committed.unwrap();
    assert!(before.iter().all(|message| message.is_cancelled()));
    before.into_iter().for_each(Pulled::ack);
    let again = take(&mut consumer, 4).await;
    assert_eq!(again.iter().map(|message| text(message)).collect::<Vec<_>>(), texts(1..5));
    stage.await_committed(1).await;
}

async fn assignment_changes_are_reported_and_shutdown_ends_the_stream(cluster: Cluster) {
    let stage = Stage::two_brokers(&cluster, 2).await;
    let consumer = stage.pull().started().await;
    let _other = cluster.stand_in("z@1", &stage.group, &stage.topic, "*").await;
    for share in [4, 2] {
        let is_share =
            |event: &Event| matches!(event, Event::AssignmentChanged { queues, .. } if queues.len() == share);
        stage.events.await_one("the share is reported", is_share).await;
    }
    let mut reader = consumer.clone();
    let (end, stopped) = tokio::join!(reader.receive(), consumer.shutdown());
    assert!(end.is_none() && stopped.is_ok());
}

async fn a_clone_that_stops_waiting_leaves_its_task_free(cluster: Cluster) {
    struct Task;
    impl std::task::Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let stage = Stage::with(&cluster, NOTHING).await;
    let (consumer, task) = (stage.pull().started().await, Arc::new(Task));
    {
        let (mut clone, waker) = (consumer.clone(), task.clone().into());
        let receiving = std::pin::pin!(clone.receive());
        assert!(receiving.poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    }
    assert_eq!(Arc::strong_count(&task), 1);
}
