use liftmq::StartFrom;
use liftmq_tests::inbox::Inbox;
use liftmq_tests::*;
use serde_json::json;

use crate::common::*;

behaviour!(
    a_group_is_created_changed_and_deleted,
    an_offline_group_moves_to_any_place,
    a_live_group_is_rewound
);
behaviour!(all_topics_are_reset_and_offsets_are_copied, a_groups_mode_is_shown_and_set, producers_are_listed);

async fn a_group_is_created_changed_and_deleted(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    liftmq.run(&format!("group lag {group} -t {topic}")).await.exits(1).complains("does not exist");
    liftmq.run(&format!("group create {group} --max-retries 3")).await.ok();
    liftmq.run(&format!("group update {group} --may-broadcast false")).await.ok();
    assert!(liftmq.run("group list").await.ok().lines().contains(&group));

    let inbox = Inbox::start(inbox::reader(&group, cluster.name_server(), &topic)).await;
    let described = liftmq.run(&format!("group describe {group} --json")).await.ok().json().remove(0);
    let settings =
        columns(described["brokers"].as_array().unwrap(), &["max_retries", "may_broadcast", "enabled"]);
    assert_eq!(settings, json!([[3, false, true], [3, false, true]]));
    let members = described["members"].as_array().unwrap();
    let expected =
        json!([[inbox.consumer.client_id(), cluster.target().our_language(), [format!("{topic} (*)")]]]);
    assert_eq!(columns(members, &["client_id", "language", "subscriptions"]), expected);
    assert!(members[0]["queues"].as_array().unwrap().contains(&json!(format!("{topic}/broker-b/0"))));

    liftmq.run(&format!("group delete {group}")).await.exits(2).complains("1 live member").complains(&topic);
    inbox.consumer.shutdown().await.unwrap();
    liftmq.run(&format!("group delete {group} --yes")).await.ok();
    assert!(!liftmq.run("group list").await.ok().lines().contains(&group));
    // An older broker keeps the group's offsets, by which it still exists.
    if !cluster.target().is_before([4, 9, 0]) {
        liftmq.run(&format!("group describe {group}")).await.exits(1).complains("does not exist");
    }
}

async fn an_offline_group_moves_to_any_place(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let (on_a, on_b) = (queue(&topic, BROKER_A, 0), queue(&topic, BROKER_B, 0));
    cluster.fill(&on_a, numbered(0..4)).await;
    cluster.fill(&on_b, numbered(4..6)).await;
    let between = next_millisecond().await;
    cluster.fill(&on_a, numbered(6..9)).await;
    cluster.await_stored(&topic, 9).await;
    liftmq.run(&format!("consume {topic} -g {group} -e")).await.ok();

    let reset = async |flags: &str| liftmq.run(&format!("group reset {group} --topic {topic} {flags}")).await;
    let committed = async || (cluster.committed(&group, &on_a).await, cluster.committed(&group, &on_b).await);
    reset("--to first").await.exits(2).complains("read 9 messages").complains("--yes");
    let planned = reset("--to first --dry-run --json").await.ok().json();
    assert_eq!(columns(&planned, &["from", "to", "repeats"]), json!([[7, 0, 7], [2, 0, 2]]));
    reset("--offset 8 -q broker-a/0 -y").await.exits(2).complains("from 0 to 7");
    assert_eq!(committed().await, (7, 2));

    for (flags, expected) in [
        ("--to first", (0, 0)),
        ("--offset 1 -q broker-b/0", (0, 1)),
        ("--to last", (7, 2)),
        (&format!("--to {between}"), (4, 2)),
    ] {
        reset(&format!("{flags} --yes")).await.ok();
        assert_eq!(committed().await, expected, "{flags}");
    }
    let lags = liftmq.run(&format!("group lag {group} -t {topic} --json")).await.ok().json();
    assert_eq!(columns(&lags, &["committed", "end", "lag"]), json!([[4, 7, 3], [2, 2, 0]]));
    assert_eq!(liftmq.run(&format!("consume {topic} -g {group} -e")).await.ok().lines(), numbered(6..9));
}

async fn a_live_group_is_rewound(cluster: Cluster) {
    let (liftmq, topic, group) =
        (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 1).await, cluster.group());
    let target = queue(&topic, BROKER_A, 0);
    cluster.fill(&target, ["a", "b"]).await;
    let inbox =
        Inbox::start(inbox::reader(&group, cluster.name_server(), &topic).start_from(StartFrom::First)).await;
    eventually_eq("the commit", 2, async || cluster.committed(&group, &target).await).await;

    let exact = liftmq.run(&format!("group reset {group} -t {topic} -q 0 --offset 1 --dry-run")).await;
    if cluster.target().is_before([5, 2, 0]) {
        exact.exits(1).complains("stop them first");
    } else {
        exact.ok();
    }
    liftmq.run(&format!("group reset {group} -t {topic} --to first --yes")).await.ok();
    // A 5.x broker tells a member of a reset on its next pull, which this brings forward.
    cluster.fill(&target, ["c"]).await;
    let times = |text: &str| inbox.received().iter().filter(|message| inbox::text(message) == text).count();
    eventually("the repeats", async || times("a") >= 2 && times("b") >= 2 && times("c") >= 1).await;
}

async fn all_topics_are_reset_and_offsets_are_copied(cluster: Cluster) {
    let (liftmq, old, new) = (Liftmq::at(cluster.name_server()), cluster.group(), cluster.group());
    let (one, two) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.topic_on(&[BROKER_B], 1).await);
    let retries = format!("%RETRY%{old}");
    cluster.put_group(&old).await;
    cluster.put_topic(&retries, &[BROKER_A], 1).await;
    let queues = [queue(&one, BROKER_A, 0), queue(&two, BROKER_B, 0), queue(&retries, BROKER_A, 0)];
    for (queue, offset) in queues.iter().zip(1..) {
        cluster.fill(queue, numbered(0..4)).await;
        cluster.commit(&old, queue, offset).await;
    }
    let offsets = async |group: &str| {
        futures_util::future::join_all(queues.iter().map(|queue| cluster.committed(group, queue))).await
    };
    liftmq.run(&format!("group copy-offsets {old} {new} --dry-run")).await.ok().prints(&two);
    liftmq.run(&format!("group describe {new}")).await.exits(1).complains("does not exist");
    liftmq.run(&format!("group copy-offsets {old} {new} -t {two} -y")).await.ok();
    assert_eq!(offsets(&new).await, [0, 2, 0]);
    liftmq
        .run(&format!("group copy-offsets {new} {old} -t {one} -y"))
        .await
        .exits(1)
        .complains("has no offsets");
    liftmq.run(&format!("group copy-offsets {old} {new} -y")).await.ok();
    assert_eq!(offsets(&new).await, [1, 2, 0]);

    liftmq.run(&format!("group reset {old} --to last -y")).await.exits(2).complains("--topic");
    liftmq
        .run(&format!("group reset {old} --all-topics --to last"))
        .await
        .exits(2)
        .complains("skip 5 messages");
    liftmq.run(&format!("group reset {old} --all-topics --to last -y")).await.ok();
    assert_eq!(offsets(&old).await, [4, 4, 3]);
}

async fn a_groups_mode_is_shown_and_set(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    cluster.put_group(&group).await;
    let mode = async |flags: &str| liftmq.run(&format!("group mode {group} --json {flags}")).await;
    if cluster.target().is_v4() {
        mode(&format!("-t {topic} --set pop -y")).await.exits(1).complains("needs RocketMQ 5");
        return;
    }
    let shown = async |flags: &str| columns(&mode(flags).await.ok().json(), &["mode", "shared", "default"]);
    assert_eq!(shown(&format!("-t {topic}")).await, json!([["pull", null, true], ["pull", null, true]]));
    mode(&format!("-t {topic} --set pop --shared 2 -y")).await.ok();
    assert_eq!(shown("").await, json!([["pop", 2, false], ["pop", 2, false]]));
    assert_eq!(shown(&format!("-t {topic} --set pull -y")).await[1], json!(["pull", null, false]));
}

async fn producers_are_listed(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let listed = async |flags: &str| {
        let mut rows = liftmq.run(&format!("producers --json {flags}")).await.ok().json();
        rows.retain(|row| {
            row["group"] == group && row["address"].as_str().unwrap().starts_with("127.0.0.1:")
        });
        columns(&rows, &["broker", "language"])
    };
    assert_eq!(listed(&group).await, json!([]));
    let builder = liftmq::DefaultProducer::builder(&group).name_server(cluster.name_server()).topic(&topic);
    let _producer = producing::started(builder.request_timeout(PATIENCE)).await;
    let language = cluster.target().our_language();
    let expected = json!([[BROKER_A, language], [BROKER_B, language]]);
    eventually_eq("its heartbeats", expected.clone(), async || listed(&group).await).await;
    if cluster.target().is_before([4, 9, 4]) {
        liftmq.run("producers").await.exits(1).complains("only by group");
    } else {
        assert_eq!(listed("").await, expected);
    }
}
