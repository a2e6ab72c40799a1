use liftmq_tests::*;
use serde_json::json;

use crate::common::*;

behaviour!(a_topic_is_created_changed_and_deleted, a_broker_that_is_down_is_named_and_the_rest_is_shown);
behaviour!([mock] a_person_at_a_terminal_is_asked_first, lists_keep_to_their_namespace);

async fn a_topic_is_created_changed_and_deleted(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.unique("t"));
    let describe = async |part: &str, names: &[&str]| {
        let described = liftmq.run(&format!("topic describe {topic} --json")).await.ok().json();
        columns(described[0][part].as_array().unwrap(), names)
    };
    for _ in 0..2 {
        liftmq.run(&format!("topic create {topic} --queues 2")).await.ok();
    }
    liftmq.run(&format!("topic create {topic} --queues 1")).await.exits(1).complains("topic update");
    assert_eq!(cluster.queues(&topic).await.len(), 4);
    let listed = liftmq.run("topic list").await.ok().lines();
    assert!(listed.contains(&topic) && !listed.iter().any(|name| ["TBW102", BROKER_A].contains(&&**name)));
    assert!(liftmq.run("topic list --all --json").await.ok().json().contains(&json!({ "topic": "TBW102" })));

    cluster.fill(&queue(&topic, BROKER_A, 1), numbered(0..3)).await;
    cluster.await_stored(&topic, 3).await;
    assert_eq!(describe("queues", &["queue", "messages"]).await, json!([[0, 0], [1, 3], [0, 0], [1, 0]]));
    liftmq.run(&format!("topic update {topic} --permission r --broker broker-b")).await.ok();
    liftmq
        .run(&format!("topic update {topic} --queues 1"))
        .await
        .exits(2)
        .complains("3 messages in 2 queues");
    liftmq.run(&format!("topic update {topic} --write-queues 3")).await.exits(2).complains("strands");
    liftmq.run(&format!("topic update {topic} --queues 3")).await.ok();
    assert_eq!(describe("brokers", &["read_queues", "writable"]).await, json!([[3, true], [3, false]]));
    let typed = liftmq.run(&format!("topic update {topic} --type fifo")).await;
    if cluster.target().is_v4() {
        typed.exits(1).complains("needs RocketMQ 5");
    } else {
        typed.ok();
        assert_eq!(describe("brokers", &["type"]).await, json!([["FIFO"], ["FIFO"]]));
    }

    liftmq
        .run(&format!("topic delete {topic}"))
        .await
        .exits(2)
        .complains("3 messages in 6 queues")
        .complains("--yes");
    assert!(cluster.route(&topic).await.is_some());
    liftmq.run(&format!("topic delete {topic} --yes")).await.ok();
    assert_eq!(cluster.route(&topic).await, None);
    liftmq.run(&format!("topic describe {topic}")).await.exits(1).complains("does not exist");
}

async fn a_broker_that_is_down_is_named_and_the_rest_is_shown(cluster: Cluster) {
    let (topic, group, net) = (cluster.topic(1).await, cluster.group(), cluster.interpose().await);
    let liftmq = Liftmq::at(net.address());
    liftmq.feed(&format!("produce {topic} -q broker-a/0 --key k"), "kept").await.ok();
    liftmq.run(&format!("consume {topic} -g {group} -c 1")).await.ok();
    net.broker(BROKER_B).refuse().await;

    for (line, shown) in [
        (format!("topic describe {topic}"), "1 message in 1 queue"),
        ("group list".into(), &group),
        (format!("group lag {group}"), BROKER_A),
        (format!("group describe {group}"), BROKER_A),
        (format!("message find {topic} --key k"), "kept"),
        (format!("group reset {group} -t {topic} --to first --yes"), BROKER_A),
    ] {
        let ended = liftmq.run(&line).await.exits(1).prints(shown).complains("incomplete without broker-b");
        assert!(!ended.text().contains(BROKER_B), "{line}");
    }
    let advertised = format!("broker-b advertises {}", net.broker(BROKER_B).address());
    liftmq.run(&format!("doctor --json -t {topic}")).await.finds("unreachable-broker", &advertised);
    let brokers = liftmq.run("cluster --json").await.exits(1).complains("broker broker-b").json();
    assert_eq!(columns(&brokers, &["broker", "up"]), json!([[BROKER_A, true], [BROKER_B, false]]));
    liftmq.run(&format!("topic delete {topic} -y")).await.exits(1).complains("broker broker-b");
    net.broker(BROKER_B).resume();
    liftmq.run(&format!("topic delete {topic} -y")).await.ok();
}

async fn a_person_at_a_terminal_is_asked_first(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    liftmq.on_terminal(&format!("topic delete {topic}"), "\n").await.exits(1).prints("[y/N]");
    assert!(cluster.route(&topic).await.is_some());
    liftmq.on_terminal(&format!("topic delete {topic}"), "y\n").await.ok();
    assert_eq!(cluster.route(&topic).await, None);
}

async fn lists_keep_to_their_namespace(cluster: Cluster) {
    let liftmq = Liftmq::at(cluster.name_server());
    for kind in ["topic", "group"] {
        liftmq.run(&format!("{kind} create inside --namespace eu")).await.ok();
        liftmq.run(&format!("{kind} create outside")).await.ok();
        assert_eq!(liftmq.run(&format!("{kind} list --namespace eu")).await.ok().lines(), ["inside"]);
        assert_eq!(liftmq.run(&format!("{kind} list")).await.ok().lines(), ["eu%inside", "outside"]);
    }
}
