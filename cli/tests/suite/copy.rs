//! `topic copy`, and a backup through `produce --json --restore`.

use std::collections::BTreeMap;

use liftmq::Message;
use liftmq_remoting::protocol::command::{Command, Pull, PutTopic, SendMessage};
use liftmq_remoting::protocol::{Frame, code, sys_flag};
use liftmq_tests::producing::started;
use liftmq_tests::*;
use serde_json::json;

use crate::common::*;

behaviour!(a_copy_and_a_backup_keep_queues_order_and_ids, nothing_is_delayed_or_held_again);
behaviour!(a_time_range_and_a_filter_narrow_a_copy, an_interrupted_copy_goes_on_and_repeats_nothing);
behaviour!(a_copy_follows_new_messages_and_queues, fewer_queues_keep_each_ones_order);
behaviour!([mock] a_copy_goes_to_another_cluster_and_namespace, a_copy_outlasts_an_outage_or_says_why_not);
behaviour!([mock] what_a_copy_cannot_bring_is_named, a_restore_names_bad_lines_and_stops_at_a_failure);
behaviour!([mock] a_compacted_topic_is_sent_no_batch);
behaviour!(a_checkpoint_fits_no_other_queue_or_start, queues_that_cannot_be_read_are_named);

/// What a copy has to keep of each message, by queue.
async fn contents(cluster: &Cluster, topic: &str) -> BTreeMap<String, Vec<String>> {
    let mut queues = BTreeMap::<_, Vec<_>>::new();
    for stored in cluster.stored(topic).await {
        let kept = ["UNIQ_KEY", "TAGS", "KEYS", "__SHARDINGKEY", "region"].map(|name| stored.property(name));
        let name = format!("{}/{}", stored.queue.broker_name, stored.queue.queue_id);
        queues.entry(name).or_default().push(format!("{kept:?} {} {:?}", stored.flag(), stored.payload()));
    }
    queues
}

/// Restores a backup of `from` to `to`.
async fn through_a_file(liftmq: &Liftmq, from: &str, to: &str) -> Ended {
    let backup = liftmq.run(&format!("consume {from} --json -e")).await.ok().stdout;
    liftmq.feed(&format!("produce {to} --json --restore"), backup).await.ok()
}

async fn a_copy_and_a_backup_keep_queues_order_and_ids(cluster: Cluster) {
    let (liftmq, from) = (Liftmq::at(cluster.name_server()), cluster.topic(2).await);
    let producer = started(cluster.producer()).await;
    // As text, these keys would hash to other queues.
    let message = |number: i32| {
        let body = if number % 100 == 7 { vec![0xff; 5000] } else { number.to_string().into_bytes() };
        let message = Message::new(&from, body).order_key(i64::from(number % 5 + 1)).flag(number);
        message.tag("eu").key(format!("k{number}")).key("all").property("region", "订单")
    };
    producer.send_batch((0..600).map(message)).await.into_iter().for_each(|sent| drop(sent.unwrap()));
    let born_in_2001 = |send: &mut SendMessage| send.born_timestamp = Some(1_000_000_000_000);
    let long_id = [("UNIQ_KEY", &*"A".repeat(56))];
    cluster.send_raw_with(&queue(&from, BROKER_B, 1), "old", &long_id, born_in_2001).await;
    let expected = contents(&cluster, &from).await;

    let (copy, restored) = (cluster.unique("t"), cluster.topic(2).await);
    let planned = liftmq
        .run(&format!("topic copy {from} {copy} --dry-run --json"))
        .await
        .ok()
        .complains("the new topic");
    assert!(
        planned.json().iter().all(|queue| queue["from"] == queue["to"])
            && cluster.route(&copy).await.is_none()
    );
    liftmq.run(&format!("topic copy {from} {copy}")).await.ok().complains("copied 601 messages");
    through_a_file(&liftmq, &from, &restored).await.complains("restored 601 messages");
    for topic in [&copy, &restored] {
        assert_eq!(contents(&cluster, topic).await, expected, "{topic}");
        assert_eq!(cluster.stored(topic).await.last().unwrap().born_timestamp(), 1_000_000_000_000);
    }

    liftmq.run(&format!("topic copy {from} {copy}")).await.ok().complains("copied 0 messages");
    liftmq.run(&format!("topic copy {from} {from}")).await.exits(2).complains("onto itself");
    let line = liftmq.run(&format!("consume {from} --json -c 1")).await.ok().stdout;
    liftmq.feed(&format!("produce {copy} --json"), line).await.ok().complains("--restore keeps all");
}

async fn nothing_is_delayed_or_held_again(cluster: Cluster) {
    let (liftmq, from) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 1).await);
    let producer =
        started(cluster.producer().transaction_checker(async |_| Ok(liftmq::Verdict::Commit))).await;
    producer.begin(Message::new(&from, "held")).await.unwrap().commit().await.unwrap();
    producer.send(Message::new(&from, "delayed").delay_level(1)).await.unwrap();
    if !cluster.target().is_v4() {
        producer
            .send(Message::new(&from, "timed").deliver_after(std::time::Duration::from_millis(500)))
            .await
            .unwrap();
    }
    let count = cluster.await_stored(&from, if cluster.target().is_v4() { 2 } else { 3 }).await.len();

    let (copy, restored) = (cluster.unique("t"), cluster.topic_on(&[BROKER_A], 1).await);
    liftmq.run(&format!("topic copy {from} {copy}")).await.ok();
    through_a_file(&liftmq, &from, &restored).await;
    for topic in [copy, restored] {
        let stored = cluster.stored(&topic).await;
        assert_eq!(stored.len(), count);
        for message in stored {
            let is_spent = |name: &&str| {
                ["DELAY", "TIMER", "TRAN", "REAL", "PGROUP"].iter().any(|s| name.starts_with(s))
            };
            assert_eq!(message.property_map().into_keys().find(is_spent), None);
            assert_eq!(message.sys_flag() & sys_flag::TRANSACTION_MASK, 0);
        }
    }
}

async fn a_time_range_and_a_filter_narrow_a_copy(cluster: Cluster) {
    let (liftmq, from) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    let mut times = Vec::new();
    // "Aa" and "BB" have one hash, by which a broker filters.
    for (body, tag) in [("a", "Aa"), ("b", "BB"), ("c", "Aa"), ("d", "Aa")] {
        times.push(next_millisecond().await);
        cluster.send_raw(&queue(&from, BROKER_B, 0), body, &[("TAGS", tag), ("letter", body)]).await;
    }
    cluster.await_stored(&from, 4).await;
    let range = format!("--from {} --until {}", times[1], times[3]);
    for (flags, expected) in [(&*range, "bc"), ("--filter Aa", "acd"), ("--sql letter='d'", "d")] {
        let to = cluster.unique("t");
        liftmq.run(&format!("topic copy {from} {to} {flags}")).await.ok();
        assert_eq!(cluster.stored_texts(&to).await.concat(), expected, "{flags}");
    }
    liftmq.run(&format!("topic copy {from} other --sql letter=")).await.exits(2).complains("SQL92");
    assert_eq!(liftmq.run(&format!("consume {from} {range}")).await.ok().lines(), ["b", "c"]);
}

async fn an_interrupted_copy_goes_on_and_repeats_nothing(cluster: Cluster) {
    let (from, to) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.topic_on(&[BROKER_A], 1).await);
    let (net, liftmq) = (cluster.interpose().await, Liftmq::at(cluster.name_server()));
    liftmq.feed(&format!("produce {from} --order-key k"), numbered(0..2000).join("\n")).await.ok();
    cluster.await_stored(&from, 2000).await;
    let slow = net.on(SENDS).delay_reply(std::time::Duration::from_millis(200));
    let (line, through) = (format!("topic copy {from} {to} --json"), Liftmq::at(net.address()));
    let copying = through.spawn(&line);
    slow.await_hits(2).await;
    through.run(&line).await.exits(1).complains("another copy is using it");
    let first = copying.interrupt().await.exits(1).complains("run the same command").json().remove(0);
    assert_eq!(first["copied"], cluster.stored(&to).await.len());
    slow.lift();
    assert_eq!(through.run(&line).await.ok().json()[0]["copied"], first["left"]);
    assert_eq!(cluster.stored_texts(&to).await, numbered(0..2000));

    liftmq.run(&format!("topic delete {to} -y")).await.ok();
    through.run(&line).await.exits(1).complains("no longer exists; restart it");
    assert_eq!(through.run(&format!("{line} --restart")).await.ok().json()[0]["copied"], 2000);
}

async fn a_checkpoint_fits_no_other_queue_or_start(cluster: Cluster) {
    let (from, to) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.topic_on(&[BROKER_A], 1).await);
    let folder = tempfile::tempdir().unwrap();
    let (liftmq, file) = (Liftmq::at(cluster.name_server()), folder.path().join("place.json"));
    let line = format!("topic copy {from} {to} --checkpoint {}", file.display());
    cluster.fill(&queue(&from, BROKER_A, 0), numbered(0..3)).await;
    liftmq.run(&format!("{line} --from 2100-01-01 --follow")).await.exits(2).complains("in the future");
    liftmq.run(&format!("{line} --from 2100-01-01")).await.ok().complains("copied 0 messages");
    liftmq.run(&line).await.exits(1).complains("it began at offset 3");
    liftmq.run(&format!("{line} --restart")).await.ok().complains("copied 3 messages");

    liftmq.run(&format!("topic delete {from} -y")).await.ok();
    cluster.put_topic(&from, &[BROKER_A], 1).await;
    cluster.fill(&queue(&from, BROKER_A, 0), numbered(3..8)).await;
    liftmq.run(&line).await.exits(1).complains("it was made again");
    liftmq.run(&format!("{line} --restart")).await.ok();
    assert_eq!(cluster.stored_texts(&to).await, numbered(0..8));
}

async fn queues_that_cannot_be_read_are_named(cluster: Cluster) {
    let (liftmq, from) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 2).await);
    cluster.fill(&queue(&from, BROKER_A, 0), ["read"]).await;
    cluster.fill(&queue(&from, BROKER_A, 1), ["hidden", "too"]).await;
    cluster.put_topic_with(&from, &[BROKER_A], 2, |put| put.read_queues = 1).await;
    let copied = liftmq.run(&format!("topic copy {from} {}", cluster.unique("t"))).await.ok();
    copied.complains("only 1 of").complains("copied 1 message");
    let backup = liftmq.run(&format!("consume {from} -e")).await.ok();
    assert_eq!(backup.complains("its 2 messages are left out").lines(), ["read"]);
}

async fn a_copy_follows_new_messages_and_queues(cluster: Cluster) {
    let (from, to) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.topic(1).await);
    cluster.fill(&queue(&from, BROKER_A, 0), ["before"]).await;
    let copying = Liftmq::at(cluster.name_server()).spawn(&format!("topic copy {from} {to} --follow"));
    cluster.await_stored(&to, 1).await;
    cluster.fill(&queue(&from, BROKER_A, 0), ["after"]).await;
    cluster.put_topic(&from, &[BROKER_B], 1).await;
    cluster.fill(&queue(&from, BROKER_B, 0), ["added"]).await;
    cluster.await_stored(&to, 3).await;
    copying.interrupt().await.ok().complains("copied 3 messages");
    assert_eq!(contents(&cluster, &to).await, contents(&cluster, &from).await);
}

async fn fewer_queues_keep_each_ones_order(cluster: Cluster) {
    let (liftmq, from) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    let (copy, restored) = (cluster.topic_on(&[BROKER_B], 1).await, cluster.topic_on(&[BROKER_B], 1).await);
    cluster.fill(&queue(&from, BROKER_A, 0), numbered(0..70)).await;
    cluster.fill(&queue(&from, BROKER_B, 0), numbered(100..170)).await;
    liftmq.run(&format!("topic copy {from} {copy}")).await.ok().complains("different numbers of queues");
    through_a_file(&liftmq, &from, &restored).await.complains("the backup is of 2 queues");
    for topic in [copy, restored] {
        let split: (Vec<_>, Vec<_>) =
            cluster.stored_texts(&topic).await.into_iter().partition(|body| &**body < "m000100");
        assert_eq!(split, (numbered(0..70), numbered(100..170)));
    }
}

async fn a_copy_goes_to_another_cluster_and_namespace(cluster: Cluster) {
    let other = liftmq_nameserver_mock::MockCluster::builder().broker_names(["x"]).start().await.unwrap();
    let (here, there) = (Liftmq::at(cluster.name_server()), Liftmq::at(other.name_server()));
    let topic = cluster.topic(2).await;
    for (index, queue) in cluster.queues(&topic).await.iter().enumerate() {
        cluster.fill(queue, [index.to_string()]).await;
    }
    let flags = format!("--to-name-server {} --to-namespace eu", there.0);
    let place = format!("{topic} on name server {}, cluster DefaultCluster, namespace eu", there.0);
    here.run(&format!("topic copy {topic} {topic} {flags}")).await.ok().complains(&place);
    other.create_topic("restored", 4);
    let backup = here.run(&format!("consume {topic} --json -e")).await.ok().stdout;
    there.feed("produce restored --json --restore", backup).await.ok();
    for flags in [format!("{topic} --namespace eu"), "restored".into()] {
        let placed =
            there.run(&format!("consume {flags} -e -f {{queue}}={{body}}")).await.ok().sorted_lines();
        assert_eq!(placed, ["0=0", "1=1", "2=2", "3=3"]);
    }
    here.on_terminal(&format!("topic copy {topic} never"), "n\n")
        .await
        .exits(1)
        .prints("nothing was changed");
}

async fn a_copy_outlasts_an_outage_or_says_why_not(cluster: Cluster) {
    let (from, to, net) = (cluster.topic(1).await, cluster.topic(1).await, cluster.interpose().await);
    cluster.fill(&queue(&from, BROKER_A, 0), numbered(0..40)).await;
    cluster.fill(&queue(&from, BROKER_B, 0), numbered(40..80)).await;
    let (liftmq, line) = (Liftmq::at(net.address()), format!("topic copy {from} {to}"));
    let outage = net.broker(BROKER_A).on(SENDS).answer(code::SERVICE_NOT_AVAILABLE);
    let gave_up = liftmq.run(&format!("{line} --request-timeout 500ms")).await.exits(1);
    gave_up.complains(&format!("cannot copy offset 0 of {from}/broker-a/0")).complains("copied 40 messages");

    let (hits, copying) = (outage.hits(), liftmq.spawn(&line));
    outage.await_hits(hits + 2).await;
    outage.lift();
    copying.end().await.ok().complains("warning: cannot copy");
    assert_eq!(cluster.stored_texts(&to).await, numbered(0..80));
}

async fn what_a_copy_cannot_bring_is_named(cluster: Cluster) {
    let (from, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    let (liftmq, source, to) = (Liftmq::at(net.address()), queue(&from, BROKER_A, 0), cluster.unique("t"));
    cluster.fill(&source, ["first", "rotten", "last"]).await;
    net.on([Pull::CODE]).edit_reply(|_, frame: &mut Frame| {
        let mut bytes = frame.body.to_vec();
        if let Some(at) = bytes.windows(6).position(|window| window == b"rotten") {
            bytes[at] = b'R';
        }
        frame.body = bytes.into();
    });
    let line = format!("topic copy {from} {to} --json");
    let ended = liftmq.run(&line).await.exits(1).complains("offset 1 is damaged");
    assert_eq!(columns(&ended.json(), &["copied", "lost"]), json!([[2, 1]]));
    assert_eq!(cluster.stored_texts(&to).await, ["first", "last"]);

    cluster.fill(&source, ["expires"]).await;
    cluster.mock().broker(BROKER_A).expire_messages();
    cluster.fill(&source, ["kept"]).await;
    liftmq.run(&line).await.exits(1).complains("from 3 to below 4 expired");
    assert_eq!(cluster.stored_texts(&to).await, ["kept"]);
}

async fn a_restore_names_bad_lines_and_stops_at_a_failure(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let line =
        |body: &str| json!({ "body": body, "id": body, "broker": BROKER_A, "queue": 0 }).to_string() + "\n";
    let (liftmq, restore) =
        (Liftmq::at(net.address()), format!("produce {topic} --json --restore --timeout 1s"));
    let input = line("a") + "{\"body\":\"x\"}\n" + &line("\u{2}") + &line("b");
    let ended =
        liftmq.feed(&restore, input).await.exits(1).complains("line 2: not stored: --restore needs `id`");
    ended.complains("line 3: not stored: the id holds the byte").complains("2 lines failed; restored 2");
    assert_eq!(cluster.stored_texts(&topic).await, ["a", "b"]);

    net.on(SENDS).swallow();
    let ended = liftmq.feed(&restore, line("c")).await.exits(1);
    ended.complains("line 1: may or may not be stored").complains("stopped after line 1");
    liftmq.feed("produce missing --json --restore", line("a")).await.exits(1).complains("create it first");
}

async fn a_compacted_topic_is_sent_no_batch(cluster: Cluster) {
    let (from, to) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.unique("t"));
    let compact = |put: &mut PutTopic| put.attributes = "+cleanup.policy=COMPACTION".into();
    cluster.put_topic_with(&to, &[BROKER_A], 1, compact).await;
    cluster.fill(&queue(&from, BROKER_A, 0), ["no", "keys"]).await;
    let ended = Liftmq::at(cluster.name_server()).run(&format!("topic copy {from} {to}")).await;
    ended.exits(1).complains("key is missing");
}
