//! `top` and `bench`.

use liftmq_remoting::protocol::code;
use liftmq_tests::*;

use crate::common::*;

behaviour!(top_shows_rates_and_lag, bench_stores_what_it_reports);
behaviour!([mock] top_gives_the_terminal_back, bench_fails_when_sends_do);

async fn top_shows_rates_and_lag(cluster: Cluster) {
    let (topic, group) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.group());
    let target = queue(&topic, BROKER_A, 0);
    cluster.put_group(&group).await;
    cluster.commit(&group, &target, 0).await;
    let mut top = Liftmq::at(cluster.name_server()).spawn(&format!("top --json -i 100ms --topic {topic}"));
    let mut next = async || serde_json::from_str::<serde_json::Value>(&top.line().await).unwrap();
    assert_eq!(columns(&[next().await], &["group", "in_per_s", "lag"]), serde_json::json!([[group, 0.0, 0]]));

    cluster.fill(&target, numbered(0..6)).await;
    cluster.commit(&group, &target, 2).await;
    let is_final = |row: &serde_json::Value| row["lag"] == 4 && row["out_per_s"] != 0.0;
    let row = eventually_some("the new offsets", async || Some(next().await).filter(is_final)).await;
    assert!(row["in_per_s"].as_f64() > row["out_per_s"].as_f64(), "{row}");
    top.interrupt().await.ok();
}

async fn top_gives_the_terminal_back(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let _member = cluster.stand_in("member", &group, &topic, "*").await;
    let shown = Liftmq::at(cluster.name_server()).on_terminal("top", "q\n").await;
    shown.ok().prints(&group).prints("broker-b/0").prints("\x1b[?1049l");
}

async fn bench_stores_what_it_reports(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(2).await);
    for flags in ["--mode sync --in-flight 4", "--mode oneway", "--rate 1000"] {
        let report =
            liftmq.run(&format!("bench {topic} --count 50 --size 30 --json {flags}")).await.ok().json();
        assert_eq!(columns(&report, &["sent", "failed"]), serde_json::json!([[50, 0]]));
        assert!(report[0]["p50_us"].as_u64() <= report[0]["max_us"].as_u64());
    }
    let stored = cluster.await_stored(&topic, 150).await;
    assert!(stored.len() == 150 && stored.iter().all(|message| message.payload().len() == 30));
    liftmq.run(&format!("bench {topic} --duration 500ms --rate 20")).await.ok().prints("p99").prints("█");
}

async fn bench_fails_when_sends_do(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    net.on(SENDS).answer(code::MESSAGE_ILLEGAL);
    Liftmq::at(net.address())
        .run(&format!("bench {topic} --mode sync"))
        .await
        .exits(1)
        .complains("1 send failed");
}
