//! The commands over gRPC, and with priority and lite topics.

use liftmq_tests::*;
use serde_json::json;

use crate::common::*;

behaviour!([mock, apache5]
    produce_and_consume_need_only_the_address,
    a_priority_topic_is_made_and_keeps_each_priority,
    lite_topics_are_set_up_and_read_on_both_wires,
);
behaviour!([apache4] an_old_broker_refuses_the_new_types);

async fn produce_and_consume_need_only_the_address(cluster: Cluster) {
    let (liftmq, group) = (Liftmq::at(cluster.grpc_address()), cluster.group());
    let topic = cluster.topic_of("NORMAL", 2).await;
    // A new group starts at the end, so its first member comes before the messages.
    liftmq.run(&format!("consume {topic} --group {group} --idle-exit 1s")).await.ok();
    liftmq.feed(&format!("produce {topic} --tag eu"), numbered(0..50).join("\n")).await.ok();
    let read = liftmq.run(&format!("consume {topic} --group {group} --count 50")).await.ok();
    assert_eq!(read.sorted_lines(), sorted(numbered(0..50)));

    for flags in [String::new(), format!("-g {group} --from first"), format!("-g {group} --exit-at-end")] {
        liftmq.run(&format!("consume {topic} {flags}")).await.exits(2).complains("remoting");
    }
    liftmq.run(&format!("consume {topic}-x -g {group}")).await.exits(1).complains("does not exist");
    liftmq.run("topic list").await.exits(1).complains("remoting");
}

async fn a_priority_topic_is_made_and_keeps_each_priority(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.group());
    liftmq.run(&format!("topic create {topic} --type priority --queues 4")).await.ok();
    liftmq.feed(&format!("produce {topic} --priority 3"), "urgent").await.ok();
    let read = liftmq.run(&format!("consume {topic} -e --format {{priority}}/{{queue}}/{{body}}")).await.ok();
    assert_eq!(read.lines(), ["3/3/urgent"]);
}

async fn lite_topics_are_set_up_and_read_on_both_wires(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.group());
    liftmq.run(&format!("topic create {topic} --type lite --queues 1")).await.ok();
    for (name, address) in [("a", cluster.name_server().to_owned()), ("b", cluster.grpc_address())] {
        let (user, group) = (Liftmq::at(address), cluster.group());
        liftmq.run(&format!("group create {group} --lite-bind-topic {topic}")).await.ok();
        liftmq.run(&format!("group update {group} --max-retries 3")).await.ok();
        let described = liftmq.run(&format!("group describe {group} --json")).await.ok().json().remove(0);
        let bound = columns(described["brokers"].as_array().unwrap(), &["lite_bind_topic"]);
        assert_eq!(bound, json!([[topic], [topic]]));
        assert!(cluster.route(&format!("%DLQ%{group}")).await.is_some());

        user.feed(&format!("produce {topic} --lite-topic other"), "not ours").await.ok();
        user.feed(&format!("produce {topic} --lite-topic {name}"), "1\n2\n3").await.ok();
        let line = format!("consume {topic} -g {group} --lite-topic {name} -c 3 -f {{lite_topic}}{{body}}");
        assert_eq!(user.run(&line).await.ok().lines(), [1, 2, 3].map(|body| format!("{name}{body}")));
    }
}

async fn an_old_broker_refuses_the_new_types(cluster: Cluster) {
    let (liftmq, name) = (Liftmq::at(cluster.name_server()), cluster.group());
    liftmq.run(&format!("topic create {name} --type priority")).await.exits(1).complains("RocketMQ 5");
    liftmq.run(&format!("group create {name} --orderly true")).await.exits(1).complains("RocketMQ 5");
    liftmq.run(&format!("group create {name} --lite-bind-topic t")).await.exits(1).complains("5.5");
}
