use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use liftmq::{Message, Received, Reject, StartFrom};
use liftmq_remoting::protocol::names;
use liftmq_tests::producing::started;
use liftmq_tests::*;
use serde_json::json;

use crate::common::*;

behaviour!(
    messages_are_found_by_id_key_offset_and_time,
    dead_letters_are_listed_and_replayed_once,
    dead_letters_are_chosen_by_key_topic_and_time,
    a_trace_is_read
);
behaviour!([apache5] a_replay_that_the_broker_turns_back_is_an_error);

async fn messages_are_found_by_id_key_offset_and_time(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    let producer = started(cluster.producer()).await;
    let send = async |body: &'static str, key: &str, broker: &str| {
        let message = Message::new(&topic, body).key(key).queue(liftmq::Queue::new(&topic, broker, 0));
        (next_millisecond().await, producer.send(message).await.unwrap())
    };
    // Java gives "Aa" and "BB" one hash, so the broker's index returns both.
    let (_, first) = send("one", "Aa", BROKER_A).await;
    let (before_second, _) = send("two", "BB", BROKER_A).await;
    let (_, third) = send("three", "Aa", BROKER_B).await;
    cluster.await_stored(&topic, 3).await;

    let find = async |flags: &str| liftmq.run(&format!("message find {topic} -f {{body}} {flags}")).await;
    eventually_eq("the index", ["one", "three"], async || find("--key Aa").await.lines()).await;
    assert_eq!(find(&format!("--id {}", first.id())).await.ok().lines(), ["one"]);
    assert_eq!(find(&format!("--id {}", third.offset_id().unwrap())).await.ok().lines(), ["three"]);
    assert_eq!(find("-q broker-a/0 --offset 1 --count 9").await.ok().lines(), ["two"]);
    assert_eq!(find(&format!("--time {before_second} --count 9")).await.ok().lines(), ["two", "three"]);
    find("-q broker-a/0 --offset 2").await.exits(1).complains("from 0 to below 2");
    for flags in ["--key none", "--id 00", "--time now"] {
        find(flags).await.exits(1).complains("no such message");
    }
    liftmq.run(&format!("message find {topic} --key BB")).await.ok().prints("STORED_AT").prints("two");
}

/// A group that dead-letters everything until `is_mended`, and then passes it on.
async fn picky_group(cluster: &Cluster, topic: &str, orderly: bool) -> Picky {
    let (group, is_mended) = (cluster.group(), Arc::new(AtomicBool::new(false)));
    let ((sender, handled), mended) = (tokio::sync::mpsc::unbounded_channel(), is_mended.clone());
    let builder = inbox::reader(&group, cluster.name_server(), topic).start_from(StartFrom::First);
    let builder = builder.handler(move |message: Received| {
        let accepted = mended.load(Ordering::Relaxed).then(|| drop(sender.send(message)));
        async move { accepted.ok_or_else(Reject::dead_letter) }
    });
    let consumer = if orderly { builder.orderly() } else { builder }.build().unwrap();
    consumer.start().await.unwrap();
    Picky { group, is_mended, handled, _consumer: consumer }
}

struct Picky {
    group: String,
    is_mended: Arc<AtomicBool>,
    handled: tokio::sync::mpsc::UnboundedReceiver<Received>,
    _consumer: liftmq::PushConsumer,
}

async fn dead_letters_are_listed_and_replayed_once(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 1).await);
    let Picky { group, is_mended, mut handled, _consumer } = picky_group(&cluster, &topic, false).await;
    liftmq.run(&format!("dlq list {group}")).await.ok().complains("0 dead letters");
    let bodies = ["a".repeat(99), "b".repeat(99)];
    liftmq.feed(&format!("produce {topic} -t eu -p n=1 -z lz4"), bodies.join("\n")).await.ok();
    let dead = names::dead_letter_topic(&group);
    eventually("the route", async || cluster.route(&dead).await.is_some()).await;
    let id = cluster.await_stored(&dead, 2).await[0].id().to_owned();
    liftmq.run(&format!("dlq list {group}")).await.ok().prints(&topic).prints(&id);
    assert_eq!(liftmq.run(&format!("dlq list {group} -f {{body}}")).await.ok().sorted_lines(), bodies);

    is_mended.store(true, Ordering::Relaxed);
    liftmq.run(&format!("dlq replay {group}")).await.exits(2).complains("2 dead letters");
    liftmq.run(&format!("dlq replay {group} --yes")).await.ok().complains("replayed 2");
    for _ in 0..2 {
        let message = within("a replayed message", handled.recv()).await.unwrap();
        assert!(bodies.contains(&inbox::text(&message)));
        assert_eq!((message.topic(), message.tag(), message.property("n")), (&*topic, Some("eu"), Some("1")));
        assert_eq!(message.reconsume_times(), 0);
    }
    liftmq.run(&format!("dlq replay {group} --yes")).await.ok().complains("replayed 0");
    assert!(liftmq.run(&format!("dlq list {group} --json")).await.ok().json().is_empty());
    assert_eq!(liftmq.run(&format!("dlq list {group} --all --json")).await.ok().json().len(), 2);
    assert_eq!(cluster.stored(&topic).await.len(), 2);

    liftmq.run(&format!("dlq replay {group} --id {id} --to-topic --yes")).await.ok().complains("replayed 1");
    assert_eq!(cluster.await_stored(&topic, 3).await[2].id(), id);
}

async fn a_replay_that_the_broker_turns_back_is_an_error(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 1).await);
    let picky = picky_group(&cluster, &topic, true).await;
    cluster.fill(&queue(&topic, BROKER_A, 0), ["a"]).await;
    let list = format!("dlq list {} --json", picky.group);
    eventually_eq("the dead letter", 1, async || liftmq.run(&list).await.json().len()).await;
    liftmq.run(&format!("dlq replay {} --yes", picky.group)).await.exits(1).complains("hold locks");
    eventually_eq("one dead letter, not two", 1, async || liftmq.run(&list).await.json().len()).await;
}

async fn a_trace_is_read(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let _inbox = inbox::Inbox::start(inbox::reader(&group, cluster.name_server(), &topic).trace(true)).await;
    let producer = started(cluster.producer().trace(true)).await;
    let sent = producer.send_batch(["a", "b"].map(|body| Message::new(&topic, body))).await;

    let line = format!("message trace {} --json", sent[1].as_ref().unwrap().id());
    let events = eventually_some("three records", async || {
        Some(liftmq.run(&line).await.json()).filter(|all| all.len() >= 3)
    });
    let events = events.await;
    assert_eq!(
        columns(&events, &["step", "ok"]),
        json!([["sent", true], ["delivered", null], ["handled", true]])
    );
    assert_eq!(events[2]["group"], group);
    liftmq.run("message trace 00").await.exits(1).complains("no trace of 00");
}

async fn dead_letters_are_chosen_by_key_topic_and_time(cluster: Cluster) {
    let (liftmq, group) = (Liftmq::at(cluster.name_server()), cluster.group());
    let (dead, retries) = (names::dead_letter_topic(&group), names::retry_topic(&group));
    cluster.put_group(&group).await;
    cluster.put_topic(&dead, &[BROKER_A], 1).await;
    cluster.put_topic(&retries, &[BROKER_A], 1).await;
    // Version 0.1.0's `PopConsumer` named its retry topic as a letter's first.
    let (popped, mut times) = (format!("{retries}_orders"), Vec::new());
    for (body, key, topic) in
        [("a", "k1 x", "orders"), ("b", "k2", "users"), ("c", "k1", &popped), ("d", "k3", "users")]
    {
        times.push(next_millisecond().await);
        cluster.send_raw(&queue(&dead, BROKER_A, 0), body, &[("KEYS", key), ("RETRY_TOPIC", topic)]).await;
    }
    cluster.await_stored(&dead, 4).await;
    assert!(!liftmq.run(&format!("dlq list {group}")).await.ok().text().contains("%RETRY%"));
    let bodies = async |line: &str| {
        let letters = liftmq.run(&format!("dlq {line} {group} --json")).await.ok().json();
        letters.iter().map(|letter| letter["body"].as_str().unwrap()).collect::<String>()
    };
    let range = format!("--from {} --until {}", times[1], times[3]);
    for (flags, expected) in
        [("-k k1", "ac"), ("-t orders", "ac"), (&range, "bc"), ("-k k3 -t orders", ""), ("", "abcd")]
    {
        assert_eq!(bodies(&format!("list {flags}")).await, expected, "{flags}");
        assert_eq!(bodies(&format!("replay --dry-run {flags}")).await, expected, "{flags}");
    }
    assert!(cluster.stored(&retries).await.is_empty());

    liftmq.run(&format!("dlq replay {group} -k k1")).await.exits(2).complains("sends 2 dead letters");
    assert_eq!(bodies("replay -y -k k1").await, "ac");
    assert_eq!(cluster.stored_texts(&retries).await, ["a", "c"]);
    assert_eq!(bodies("list").await, "bcd");
    let mut counts = liftmq.run("dlq list --json").await.ok().json();
    counts.retain(|row| row["group"] == group);
    assert_eq!(columns(&counts, &["dead_letters", "replayed"]), json!([[3, 1]]));

    // Going over the marked ones again does not move the mark back.
    assert_eq!(bodies("replay -y").await, "bcd");
    assert_eq!(bodies("replay -y --all -k x").await, "a");
    assert_eq!(bodies("list").await, "");
}
