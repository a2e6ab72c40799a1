use std::time::Duration;

use liftmq::{DefaultProducer, Error, ErrorKind, Message, Received};
use liftmq_remoting::protocol::command::{Command, Heartbeat, PushReply};
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;
use tokio::task::JoinHandle;

behaviour!(
    each_request_gets_its_own_reply,
    a_reply_may_come_through_a_broker_that_lacks_the_topic,
    late_and_repeated_replies_are_dropped,
    replies_still_come_after_another_producer_of_the_process_leaves,
    shutdown_ends_a_request_and_its_reply_then_fails,
    a_plain_message_takes_no_reply,
);
behaviour!([apache] java_and_liftmq_answer_each_other);

fn ask(producer: &DefaultProducer, topic: &str, body: &str) -> JoinHandle<Result<Received, Error>> {
    let (producer, message) = (producer.clone(), Message::new(topic, body.to_owned()));
    tokio::spawn(async move { producer.request(message, PATIENCE).await })
}

/// Asks all at once, so that requests are batched and go to both brokers.
async fn assert_all_answered(producer: &DefaultProducer, topic: &str) {
    let bodies = (0..40).map(|number| number.to_string()).chain(["compressible ".repeat(1000)]);
    for (asking, body) in bodies.map(|body| (ask(producer, topic, &body), body)).collect::<Vec<_>>() {
        assert_eq!(text(&asking.await.unwrap().unwrap()), format!("re: {body}"));
    }
}

async fn each_request_gets_its_own_reply(cluster: Cluster) {
    let topic = cluster.unique("t");
    cluster.put_topic(&format!("shop%{topic}"), &[BROKER_A, BROKER_B], 2).await;
    let replier = started(cluster.producer().namespace("shop").client_name("replier")).await;
    let _inbox = Inbox::replying(cluster.reader(&topic).namespace("shop"), &replier).await;
    assert_all_answered(&started(cluster.producer().namespace("shop")).await, &topic).await;
}

async fn a_reply_may_come_through_a_broker_that_lacks_the_topic(cluster: Cluster) {
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    let (inbox, replier) = (Inbox::start(cluster.reader(&topic)).await, started(cluster.producer()).await);
    let asking = ask(&started(net.producer()).await, &topic, "price?");
    let request = inbox.await_received(1).await.remove(0);
    assert!(
        net.broker(BROKER_B).requests([Heartbeat::CODE])[0].replied_at.unwrap() <= net.requests(SENDS)[0].at
    );

    let reply = Message::reply_to(&request, "3.50").property("currency", "EUR");
    let elsewhere = liftmq::Queue::new(reply.topic(), BROKER_B, 0);
    replier.send(reply.queue(elsewhere)).await.unwrap();
    let reply = asking.await.unwrap().unwrap();
    assert_eq!(
        (&*text(&reply), reply.property("currency"), reply.queue().broker()),
        ("3.50", Some("EUR"), BROKER_B)
    );
}

async fn late_and_repeated_replies_are_dropped(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let (inbox, replier) = (Inbox::start(cluster.reader(&topic)).await, started(cluster.producer()).await);
    let producer = started(net.producer()).await;
    let first = ask(&producer, &topic, "first");
    let request = inbox.await_received(1).await.remove(0);
    for body in ["one", "two"] {
        replier.send(Message::reply_to(&request, body)).await.unwrap();
    }
    assert_eq!(text(&first.await.unwrap().unwrap()), "one");

    let error = producer.request(Message::new(&topic, "hasty"), Duration::from_secs(2)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains(&topic), "{error}");
    inbox.await_received(2).await;
    let patient = ask(&producer, &topic, "patient");
    for request in &inbox.await_received(3).await[1..] {
        replier.send(Message::reply_to(request, text(request))).await.unwrap();
    }
    assert_eq!(text(&patient.await.unwrap().unwrap()), "patient");
    assert_eq!(net.requests([PushReply::CODE]).len(), 4);
}

async fn replies_still_come_after_another_producer_of_the_process_leaves(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let (staying, leaving) =
        (started(cluster.producer()).await, started(cluster.producer().topic(&topic)).await);
    let _inbox = Inbox::replying(cluster.reader(&topic), &staying).await;
    ask(&staying, &topic, "before").await.unwrap().unwrap();
    leaving.shutdown().await.unwrap();
    assert_eq!(text(&ask(&staying, &topic, "after").await.unwrap().unwrap()), "re: after");
}

async fn shutdown_ends_a_request_and_its_reply_then_fails(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let (inbox, replier) = (Inbox::start(cluster.reader(&topic)).await, started(cluster.producer()).await);
    let producer = started(cluster.producer().client_name("requester")).await;
    let asking = ask(&producer, &topic, "anyone?");
    let request = inbox.await_received(1).await.remove(0);
    producer.shutdown().await.unwrap();
    assert_eq!(asking.await.unwrap().unwrap_err().kind(), ErrorKind::WrongState);

    let error = eventually_some("the broker forgets it", async || {
        replier.send(Message::reply_to(&request, "here")).await.err()
    })
    .await;
    assert!(error.to_string().contains("requester@"), "{error}");
    assert!(replier.queues(&topic).await.unwrap().iter().all(liftmq::Queue::is_healthy));
}

async fn a_plain_message_takes_no_reply(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let (inbox, producer) = (Inbox::start(cluster.reader(&topic)).await, started(cluster.producer()).await);
    producer.send(Message::new(&topic, "news")).await.unwrap();
    let message = inbox.await_received(1).await.remove(0);
    assert!(!message.expects_reply());
    let error = producer.send(Message::reply_to(&message, "thanks")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidMessage && error.to_string().contains("not sent as a request"));
}

async fn java_and_liftmq_answer_each_other(cluster: Cluster) {
    let (java, producer) = (cluster.java(), started(cluster.producer()).await);
    // On one broker each, while either side may reply through both.
    let (to_java, to_us) = (cluster.topic_on(&[BROKER_A], 2).await, cluster.topic_on(&[BROKER_B], 2).await);
    let _theirs = java.consumer(&cluster.group(), &to_java, json!({ "reply_prefix": "re: " })).await;
    assert_all_answered(&producer, &to_java).await;

    let _ours = Inbox::replying(cluster.reader(&to_us), &producer).await;
    let requester = java.producer(json!({})).await;
    for body in ["a", "b", "c", &"compressible ".repeat(1000)] {
        let request = json!({ "topic": to_us, "message": Outgoing::new(body), "timeout_ms": 40_000 });
        assert_eq!(requester.call::<PeerMessage>("request", request).await.text(), format!("re: {body}"));
    }
}
