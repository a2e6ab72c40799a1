use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use liftmq::{ErrorKind, Event, Message, Outcome, ProducerBuilder, Received, Verdict};
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{CheckTransaction, Command, EndTransaction};
use liftmq_tests::inbox::text;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::SEVERAL_CHECKS;

behaviour!(
    only_a_committed_message_is_seen,
    begin_needs_a_checker_and_a_confirmed_half_message,
    a_restarted_producer_that_sends_nothing_is_asked,
    a_checker_that_fails_or_panics_is_asked_again,
    an_open_transaction_is_kept_from_the_checker_and_delivered_once,
    a_failed_commit_is_not_resent_and_the_checker_decides,
    checks_run_side_by_side_up_to_a_limit,
);
behaviour!([apache] java_and_liftmq_settle_each_others_transactions);

/// What a checker was asked about.
type Asked = Arc<Mutex<Vec<Received>>>;

/// Rolls back a message whose body starts with `undo`, and commits any other.
fn deciding(builder: ProducerBuilder) -> (ProducerBuilder, Asked) {
    let asked = Asked::default();
    let log = asked.clone();
    let checker = move |message: Received| {
        let verdict = if message.body().starts_with(b"undo") { Verdict::Rollback } else { Verdict::Commit };
        log.lock().push(message);
        async move { Ok(verdict) }
    };
    (builder.transaction_checker(checker), asked)
}

fn undecided(builder: ProducerBuilder) -> ProducerBuilder {
    builder.transaction_checker(|_| async { Ok(Verdict::NotYet) })
}

async fn only_a_committed_message_is_seen(cluster: Cluster) {
    let topic = cluster.topic(2).await;
    let producer = started(undecided(cluster.producer())).await;
    let kept = producer.begin(Message::new(&topic, "kept").tag("eu").key("o-17")).await.unwrap();
    let undone = producer.begin(Message::new(&topic, "undone")).await.unwrap();
    assert!(cluster.stored(&topic).await.is_empty());

    let id = kept.id().to_owned();
    undone.rollback().await.unwrap();
    tokio::spawn(kept.commit()).await.unwrap().unwrap();
    let stored = cluster.await_stored(&topic, 1).await;
    assert_eq!((stored[0].id(), &*stored[0].text(), stored[0].property("TAGS")), (&*id, "kept", Some("eu")));
    stays("no other shows", SEVERAL_CHECKS, async || cluster.visible(&topic).await.len() == 1).await;
}

async fn begin_needs_a_checker_and_a_confirmed_half_message(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let error = started(net.producer()).await.begin(Message::new(&topic, "x")).await.unwrap_err();
    assert!(error.to_string().contains("transaction_checker"), "{error}");
    let producer = started(undecided(net.producer())).await;
    let error = producer.begin(Message::new(&topic, "x").delay_level(1)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidMessage);
    assert!(net.requests(SENDS).is_empty());

    net.on(SENDS).times(1).edit_reply(|_, reply| reply.header.code = code::FLUSH_DISK_TIMEOUT);
    let error = producer.begin(Message::new(&topic, "plain after all")).await.unwrap_err();
    assert_eq!(error.outcome(), Outcome::Unconfirmed);
    producer.send(error.into_message()).await.unwrap();
    assert_eq!(cluster.stored_texts(&topic).await, ["plain after all"]);
}

async fn a_restarted_producer_that_sends_nothing_is_asked(cluster: Cluster) {
    let (topic, group) = (cluster.unique("t"), cluster.group());
    let wire_topic = format!("shop%{topic}");
    cluster.put_topic(&wire_topic, &[BROKER_A, BROKER_B], 1).await;
    let (net, large) = (cluster.interpose().await, "compressible ".repeat(1000));
    let first = started(undecided(patient(&group, &net.address()).namespace("shop"))).await;
    for body in [large.clone(), "undo".to_owned()] {
        drop(first.begin(Message::new(&topic, body).key("o-17").property("step", "2")).await.unwrap());
    }
    for broker in [BROKER_A, BROKER_B] {
        net.broker(broker).refuse().await;
    }

    let (second, asked) = deciding(patient(&group, cluster.name_server()).namespace("shop").topic(&topic));
    let _second = started(second).await;
    assert_eq!(cluster.await_stored(&wire_topic, 1).await[0].text(), large);
    eventually("both are checked", async || asked.lock().iter().any(|message| text(message) == "undo")).await;
    let message = asked.lock().iter().find(|message| text(message) == large).cloned().unwrap();
    assert_eq!((message.topic(), message.property("step")), (&*topic, Some("2")));
    assert!([BROKER_A, BROKER_B].contains(&message.queue().broker()), "{message:?}");
    assert!(cluster.stored_texts(&wire_topic).await.iter().all(|body| *body == large));
}

async fn a_checker_that_fails_or_panics_is_asked_again(cluster: Cluster) {
    let (topic, events, checks) = (cluster.topic(1).await, Events::default(), AtomicUsize::new(0));
    let checker = move |_| {
        let turn = checks.fetch_add(1, SeqCst);
        assert!(turn != 0, "before the future");
        async move {
            match turn {
                1 => Err("the database is away".into()),
                2 => panic!("within the future"),
                3 => Ok(Verdict::NotYet),
                _ => Ok(Verdict::Commit),
            }
        }
    };
    let producer = started(cluster.producer().transaction_checker(checker).on_event(events.listener())).await;
    drop(producer.begin(Message::new(&topic, "late")).await.unwrap());
    assert_eq!(cluster.await_stored(&topic, 1).await[0].text(), "late");
    for cause in ["before the future", "the database is away", "within the future"] {
        let is_it = |event: &Event| {
            matches!(event, Event::BackgroundError { .. }) && event.to_string().contains(cause)
        };
        events.await_one(cause, is_it).await;
    }
}

async fn an_open_transaction_is_kept_from_the_checker_and_delivered_once(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let (builder, asked) = deciding(net.producer());
    let transaction = started(builder).await.begin(Message::new(&topic, "slow work")).await.unwrap();
    eventually("the broker asks twice", async || net.requests([CheckTransaction::CODE]).len() >= 2).await;
    assert!(asked.lock().is_empty() && net.requests([EndTransaction::CODE]).is_empty());

    transaction.commit().await.unwrap();
    assert_eq!(cluster.stored_texts(&topic).await, ["slow work"]);
    // Each check made a new copy. Ending the first would leave the latest to be committed too.
    let end: EndTransaction = net.requests([EndTransaction::CODE])[0].command();
    let is_named =
        |check: &Exchange| check.command::<CheckTransaction>().commit_log_offset == end.commit_log_offset;
    assert!(net.requests([CheckTransaction::CODE]).iter().any(is_named));
}

async fn a_failed_commit_is_not_resent_and_the_checker_decides(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let (builder, asked) = deciding(net.producer());
    let producer = started(builder).await;
    let transaction = producer.begin(Message::new(&topic, "paid")).await.unwrap();
    let id = transaction.id().to_owned();
    net.on([EndTransaction::CODE]).times(1).cut();

    let error = transaction.commit().await.unwrap_err();
    assert!(error.to_string().contains("the checker will decide"), "{error}");
    assert_eq!(cluster.await_stored(&topic, 1).await[0].id(), id);
    assert_eq!(asked.lock()[0].id(), id);
    assert!(
        net.requests([EndTransaction::CODE])[1..]
            .iter()
            .all(|end| end.command::<EndTransaction>().from_check)
    );
}

async fn checks_run_side_by_side_up_to_a_limit(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let (running, gate) = (Arc::new(AtomicUsize::new(0)), tokio_util::sync::CancellationToken::new());
    let (count, opened) = (running.clone(), gate.clone());
    let checker = move |_| {
        count.fetch_add(1, SeqCst);
        let opened = opened.clone();
        async move {
            opened.cancelled().await;
            Ok(Verdict::Commit)
        }
    };
    let producer = started(cluster.producer().transaction_checker(checker)).await;
    for message in numbered(&topic, 0..12) {
        drop(producer.begin(message).await.unwrap());
    }
    eventually_eq("the checks under way", 8, async || running.load(SeqCst)).await;
    producer.send(Message::new(&topic, "12")).await.unwrap();
    stays("no ninth starts", SEVERAL_CHECKS, async || running.load(SeqCst) == 8).await;

    gate.cancel();
    eventually_eq("the messages delivered", 13, async || {
        std::collections::BTreeSet::from_iter(numbers(&cluster.visible(&topic).await)).len()
    })
    .await;
}

async fn java_and_liftmq_settle_each_others_transactions(cluster: Cluster) {
    let (topic, java) = (cluster.topic(1).await, cluster.java());
    let consumer = java.consumer(&cluster.group(), &topic, json!({})).await;

    let group = cluster.group();
    let theirs = java.producer(json!({ "group": group })).await;
    for body in ["undo java's", "java's"] {
        let open = json!({ "topic": topic, "message": Outgoing::new(body), "local": "unknown" });
        theirs.call::<Value>("send_transaction", open).await;
    }
    theirs.stop().await;
    let _ours = started(deciding(patient(&group, cluster.name_server()).topic(&topic)).0).await;
    assert_eq!(consumer.await_received(1).await[0].text(), "java's");

    let group = cluster.group();
    let theirs = java.producer(json!({ "group": group, "check": "commit" })).await;
    // Java heartbeats only the brokers that it has sent to.
    for broker in [BROKER_A, BROKER_B] {
        let undone = json!({ "topic": topic, "message": Outgoing::new("undo").to(broker, 0), "local": "rollback", "check": "rollback" });
        theirs.call::<Value>("send_transaction", undone).await;
    }
    let ours = started(undecided(patient(&group, cluster.name_server()))).await;
    drop(ours.begin(Message::new(&topic, "ours")).await.unwrap());
    ours.shutdown().await.unwrap();
    eventually("Java commits it", async || {
        consumer.received().iter().any(|message| message.text() == "ours")
    })
    .await;
    assert!(consumer.received().iter().all(|message| !message.text().starts_with("undo")));
}
