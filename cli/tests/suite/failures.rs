//! Seeing a group that fails or falls behind.

use std::time::Duration;

use liftmq::{PushConsumer, Received, Reject, StartFrom};
use liftmq_remoting::protocol::names;
use liftmq_tests::*;
use serde_json::{Value, json};

use crate::common::*;

behaviour!(a_failing_group_is_found_and_measured, new_dead_letters_are_warned_of, a_growing_lag_is_warned_of);

async fn member(
    cluster: &Cluster,
    group: &str,
    topic: &str,
    verdict: fn(&[u8]) -> Result<(), Reject>,
) -> PushConsumer {
    let builder =
        inbox::reader(group, cluster.name_server(), topic).start_from(StartFrom::First).max_retries(1000);
    let consumer = builder.handler(move |message: Received| async move {
        tokio::time::sleep(Duration::from_millis(2)).await;
        verdict(message.body())
    });
    let consumer = consumer.build().unwrap();
    consumer.start().await.unwrap();
    consumer
}

fn finding<'a>(findings: &'a [Value], check: &str) -> Option<&'a Value> {
    findings.iter().find(|finding| finding["check"] == check)
}

async fn a_failing_group_is_found_and_measured(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 1).await);
    let (failing, behind, target) = (cluster.group(), cluster.group(), queue(&topic, BROKER_A, 0));
    cluster.fill(&target, numbered(0..20)).await;
    cluster.put_group(&behind).await;
    cluster.commit(&behind, &target, 1).await;
    let consumer = member(&cluster, &failing, &topic, |_| Err(Reject::retry())).await;
    eventually_eq("the commit", 20, async || cluster.committed(&failing, &target).await).await;

    let examined = liftmq.run(&format!("doctor --json --wait 300ms -g {failing} -t {topic}")).await;
    examined.finds("failing-group", "100% of deliveries fail");

    // A retry is counted twice, or not at all, at the moment when it moves on.
    let ask = async |line: &str| liftmq.run(&format!("{line} --json")).await.ok().json();
    let names = ["group", "members", "lag", "fail_percent", "retries", "dead_letters"];
    let expected = json!([[failing, 1, 0, 100.0, 20, 0], [behind, 0, 19, null, 0, 0]]);
    eventually_eq("the worst first", expected, async || {
        columns(&ask(&format!("group lag -t {topic}")).await, &names)
    })
    .await;

    let owner = consumer.client_id().unwrap();
    let queues = ask(&format!("group lag {failing} -t {topic}")).await;
    assert_eq!(columns(&queues, &["owner", "oldest_age_s", "fail_percent"]), json!([[owner, null, 100.0]]));
    assert!(queues[0]["handler_ms"].as_f64() >= Some(2.0), "{queues:?}");
    assert!(ask(&format!("group lag {behind}")).await[0]["oldest_age_s"].is_u64());
    let described = ask(&format!("group describe {failing}")).await.remove(0);
    assert_eq!(
        (&described["fail_percent"], &described["members"][0]["fail_percent"]),
        (&json!(100.0), &json!(100.0))
    );
    liftmq
        .run(&format!("group describe {failing}"))
        .await
        .ok()
        .prints("100% of deliveries fail")
        .prints("OWNER");

    let rows = ask(&format!("top -c 1 -i 100ms -t {topic} -g {failing}")).await;
    assert_eq!(columns(&rows, &["owner", "fail_percent", "dead_letters"]), json!([[owner, 100.0, 0]]));
    let table = liftmq.run(&format!("top -c 1 -i 100ms -t {topic}")).await.ok().text();
    assert!(table.find(&failing).unwrap() < table.find(&behind).unwrap(), "{table}");
}

async fn new_dead_letters_are_warned_of(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let target = queue(&topic, BROKER_A, 0);
    cluster.fill(&target, ["fine", "bad", "fine"]).await;
    let _member =
        member(
            &cluster,
            &group,
            &topic,
            |body| if body == b"bad" { Err(Reject::dead_letter()) } else { Ok(()) },
        )
        .await;
    eventually_eq("the commit", 3, async || cluster.committed(&group, &target).await).await;
    cluster.await_stored(&names::dead_letter_topic(&group), 1).await;

    let findings = liftmq.run(&format!("doctor --json --wait 300ms -g {group}")).await.ok().json();
    let text = |check| finding(&findings, check).expect(check)["text"].to_string();
    assert!(
        text("new-dead-letters").contains("has 1 dead letter") && text("failures").contains("33.3%"),
        "{findings:?}"
    );
}

async fn a_growing_lag_is_warned_of(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let target = queue(&topic, BROKER_A, 0);
    let _member = cluster.stand_in("slow", &group, &topic, "*").await;
    cluster.fill(&target, ["first"]).await;
    let falling_behind = async {
        for offset in 1.. {
            cluster.fill(&target, ["two", "come"]).await;
            cluster.commit(&group, &target, offset).await;
        }
    };
    let warned = eventually("the warning", async || {
        finding(&liftmq.run(&format!("doctor --json --wait 100ms -g {group}")).await.json(), "growing-lag")
            .is_some()
    });
    tokio::select! {
        () = falling_behind => {}
        () = warned => {}
    }
}
