//! The same questions put to `liftmq` and to Apache's `mqadmin`, about a group with a Java member.

use liftmq_tests::*;
use serde_json::{Value, json};

use crate::common::*;

behaviour!([apache] within 300: answers_agree_with_mqadmin);

/// The chosen columns of the lines of a table whose first word passes `is_row`.
fn rows(table: &str, is_row: impl Fn(&str) -> bool, chosen: &[usize]) -> Vec<String> {
    let lines = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let lines = lines.filter(|words| words.first().is_some_and(|first| is_row(first)));
    let rows =
        sorted(lines.map(|words| chosen.iter().map(|at| words[*at]).collect::<Vec<_>>().join(" ")).collect());
    assert!(!rows.is_empty(), "{table}");
    rows
}

fn ours(objects: &[Value], names: &[&str]) -> Vec<String> {
    let words = |object: &Value| {
        names.iter().map(|name| object[name].to_string().replace('"', "")).collect::<Vec<_>>()
    };
    sorted(objects.iter().map(|object| words(object).join(" ")).collect())
}

async fn answers_agree_with_mqadmin(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.unique("t"), cluster.group());
    let ask = async |line: &str| liftmq.run(&format!("{line} --json")).await.ok().json();
    let apache = async |line: &str| mqadmin(&cluster, line).await;
    let (behind, java) = (cluster.group(), cluster.java());
    liftmq.run(&format!("topic create {topic} -q 2")).await.ok();
    liftmq.run(&format!("group create {behind}")).await.ok();
    // mqadmin finds a group's brokers through its retry topic, which only a member would create.
    cluster.put_topic(&format!("%RETRY%{behind}"), &[BROKER_A, BROKER_B], 1).await;
    // 5.2 shows a reset only in a group that has offsets.
    for broker in [BROKER_A, BROKER_B] {
        cluster.commit(&behind, &queue(&topic, broker, 0), 0).await;
    }
    let member = java.consumer(&group, &topic, json!({ "tags": "us || eu", "trace": true })).await;
    liftmq.feed(&format!("produce {topic} -q broker-a/1 -t eu -k order"), "a\nb\nc").await.ok();
    liftmq.feed(&format!("produce {topic} -q broker-b/0 -t eu -k other"), "d\ne").await.ok();
    member.await_received(5).await;
    liftmq.run(&format!("group reset {behind} -t {topic} -q broker-a/1 --offset 1 -y")).await.ok();
    liftmq.run(&format!("group reset {behind} -t {topic} -q broker-b/0 --to last -y")).await.ok();

    let listed_before = liftmq.run("topic list --all").await.ok().lines();
    let (brokers, topics) = tokio::join!(apache("clusterList"), apache("topicList"));
    let listed_after = liftmq.run("topic list --all").await.ok().lines();
    // Other tests create and delete topics meanwhile.
    let theirs = rows(&topics, |_| true, &[0]);
    let mut lasting = listed_before.iter().filter(|name| listed_after.contains(name));
    assert_eq!(lasting.find(|name| !theirs.contains(name)), None, "{topics}");
    assert!(theirs.contains(&topic) && listed_after.contains(&topic));
    let cluster_rows = ask("cluster").await;
    let theirs = rows(&brokers, |first| cluster_rows[0]["cluster"] == first, &[1, 2, 3, 4]);
    let theirs: Vec<_> = theirs.iter().map(|row| row.replace(" V", " ").replace('_', ".")).collect();
    assert_eq!(ours(&cluster_rows, &["broker", "id", "address", "version"]), theirs);

    let lines = [format!("topicStatus -t {topic}"), format!("consumerProgress -g {behind}")];
    let (status, progress) = tokio::join!(apache(&lines[0]), apache(&lines[1]));
    let queues = ask(&format!("topic describe {topic}")).await[0]["queues"].clone();
    let theirs = rows(&status, |first| first.starts_with("broker-"), &[0, 1, 2, 3]);
    assert_eq!(ours(queues.as_array().unwrap(), &["broker", "queue", "first", "end"]), theirs);
    // It cuts long topic names short.
    let lag_column = if progress.contains("#Client IP") { 6 } else { 5 };
    let theirs = rows(&progress, |first| topic.starts_with(first), &[1, 2, 3, 4, lag_column]);
    assert_eq!(
        ours(&ask(&format!("group lag {behind}")).await, &["broker", "queue", "end", "committed", "lag"]),
        theirs
    );
    assert!(theirs.contains(&"broker-a 1 3 1 2".to_owned()), "{theirs:?}");

    let lines = [format!("consumerConnection -g {group}"), format!("queryMsgByKey -t {topic} -k order")];
    let (connections, by_key) = tokio::join!(apache(&lines[0]), apache(&lines[1]));
    let members = ask(&format!("group describe {group}")).await[0]["members"].clone();
    // Older releases number the members in a column before their ids.
    let connections = connections.replace("001  ", "");
    let theirs = rows(&connections, |first| first.contains('@'), &[0, 2]);
    assert_eq!(ours(members.as_array().unwrap(), &["client_id", "language"]), theirs);
    assert_eq!(members[0]["subscriptions"], json!([format!("{topic} (eu || us)")]));
    let found = ask(&format!("message find {topic} --key order")).await;
    let is_id = |first: &str| first.len() >= 32 && first.bytes().all(|byte| byte.is_ascii_hexdigit());
    assert_eq!(ours(&found, &["id", "queue", "offset"]), rows(&by_key, is_id, &[0, 1, 2]));

    let line = format!("message trace {} --json", found[0]["id"].as_str().unwrap());
    let expected = json!([["delivered", group], ["handled", group]]);
    eventually_eq("Java's trace", expected, async || {
        columns(&liftmq.run(&line).await.json(), &["step", "group"])
    })
    .await;
    liftmq.run(&format!("doctor --group {group}")).await.ok().prints("has 1 member");
}
