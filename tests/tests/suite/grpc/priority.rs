//! Priority topics, on both wires.

use super::*;

behaviour!([mock, apache5] the_highest_priority_comes_first_on_either_wire);
behaviour!([apache4] an_old_broker_gets_no_message_with_a_priority_or_a_lite_topic);

async fn the_highest_priority_comes_first_on_either_wire(cluster: Cluster) {
    for address in [cluster.name_server().to_owned(), cluster.grpc_address()] {
        let stage = Stage { topic: cluster.unique("t"), ..Stage::new(&cluster, &[BROKER_A], 1).await };
        let attributes = "+message.type=PRIORITY";
        cluster.put_topic_with(&stage.topic, &[BROKER_A], 4, |put| put.attributes = attributes.into()).await;
        let builder = grpc_pop(&stage.group, &address).subscribe(&stage.topic, "*").concurrency(1);
        for queue in cluster.queues(&stage.topic).await {
            cluster.commit(&stage.group, &queue, 0).await;
        }

        let producer = started(patient(&cluster.group(), &address)).await;
        let messages =
            numbered(&stage.topic, 0..100).zip(0..).map(|(message, number)| message.priority(number % 5));
        let receipts = send_all(&producer, messages).await;
        for record in cluster.await_stored(&stage.topic, 100).await {
            let number: usize = record.text().parse().unwrap();
            assert_eq!(record.queue_id() as usize, (number % 5).min(3));
            let queue = receipts[number].queue();
            assert!(queue.broker().is_empty() || queue.id() == record.queue_id() as u32);
        }

        let _consumer = builder.handler(stage.seen.accepting()).started().await;
        stage.seen.await_texts(100).await;
        let levels =
            Vec::from_iter(stage.seen.all().iter().map(|message| message.priority().unwrap().min(3)));
        assert!(levels.is_sorted_by(|one, next| one >= next), "{address}: {levels:?}");
    }
}

async fn an_old_broker_gets_no_message_with_a_priority_or_a_lite_topic(cluster: Cluster) {
    let (topic, producer) = (cluster.topic(2).await, started(cluster.producer()).await);
    for message in [Message::new(&topic, "x").priority(1), Message::new(&topic, "x").lite_topic("a")] {
        let error = producer.send(message).await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Unsupported, Outcome::NotStored), "{error}");
    }
    assert!(cluster.stored(&topic).await.is_empty());
}

#[test]
fn a_message_is_of_one_kind_only() {
    let message = || Message::new("orders", "x");
    for (flawed, phrase) in [
        (message().priority(1).deliver_after(A_WHILE), "only one of these"),
        (message().delay_level(1).lite_topic("a"), "only one of these"),
        (message().lite_topic("a").priority(1), "only one of these"),
        (message().order_key("k").priority(1), "order key"),
        (message().lite_topic("a").order_key("k"), "order key"),
        (message().lite_topic("a").queue(liftmq::Queue::new("orders", BROKER_A, 0)), "own queue"),
        (message().lite_topic("a,b"), "ASCII letters"),
        (message().lite_topic("x".repeat(65)), "1 to 64"),
    ] {
        assert_mentions(&Received::new(flawed).unwrap_err(), &[phrase]);
    }
}
