//! Apache's unmodified clients and `mqadmin`, pointed at the mock.
//!
//! These are declared for Apache because they need its programs. Its cluster is left alone.

use std::collections::BTreeSet;

use liftmq_remoting::protocol::names;
use liftmq_tests::*;
use serde_json::{Value, json};

behaviour!([apache] within 240: java_works_against_the_mock, go_works_against_the_mock);
behaviour!([apache5] within 300: mqadmin_works_against_the_mock);

/// A starved JVM can miss its 1 s for a lock. The client would then close the connection, be out of its
/// group until the next heartbeat, and rebalance only every 20 s: together, more than a wait may take.
const FOR_A_BUSY_MACHINE: [&str; 2] = [
    "-Dcom.rocketmq.remoting.client.closeSocketIfTimeout=false",
    "-Drocketmq.client.rebalance.waitInterval=2000",
];

async fn mock() -> Cluster {
    Cluster::prepare(Target::Mock, "peers").await
}

fn sorted_texts(messages: &[PeerMessage]) -> Vec<&str> {
    let mut texts: Vec<_> = messages.iter().map(PeerMessage::text).collect();
    texts.sort_unstable();
    texts
}

async fn java_works_against_the_mock(apache: Cluster) {
    let cluster = mock().await;
    let java = apache.java_with(cluster.name_server(), &FOR_A_BUSY_MACHINE);
    let producer = java.producer(json!({ "check": "unknown", "trace": true })).await;
    sends_and_consumes(&cluster, &java, &producer).await;
    tokio::join!(
        transactions(&cluster, &producer),
        request_reply(&cluster, &java, &producer),
        look_ups_and_traces(&cluster, &producer),
    );
    lite_pull(&cluster, &java).await;
}

async fn go_works_against_the_mock(_: Cluster) {
    let cluster = mock().await;
    let go = cluster.go();
    sends_and_consumes(&cluster, &go, &go.producer(json!({})).await).await;
}

/// What both clients can do.
async fn sends_and_consumes(cluster: &Cluster, peer: &Peer, producer: &PeerProducer) {
    let topic = cluster.topic(2).await;
    let large = "z".repeat(10_000);
    let singles = [
        Outgoing::new("eu").tag("eu").keys(&["k"]).property("n", "5"),
        Outgoing::new("late").with("delay_level", 1),
        Outgoing::new(&large),
    ];
    producer.send(&topic, &singles).await;
    let batch = ["1", "2", "3"].map(Outgoing::new);
    producer.send_with(&topic, &batch, json!({ "batch": true })).await;
    let all = ["1", "2", "3", "eu", "late", &large];

    let start = async |options| {
        let group = cluster.group();
        (peer.consumer(&group, &topic, options).await, group)
    };
    for (options, expected) in [
        (json!({}), &all[..]),
        (json!({ "orderly": true }), &all),
        (json!({ "broadcast": true }), &all),
        (json!({ "tags": "eu || us" }), &["eu"]),
        (json!({ "sql": "n > 4" }), &["eu"]),
    ] {
        let (consumer, group) = start(options.clone()).await;
        assert_eq!(sorted_texts(&consumer.await_received(expected.len()).await), expected, "{options}");
        if options == json!({}) {
            eventually_eq("the group's lag", 0, async || cluster.mock().lag(&group, &topic)).await;
        }
        consumer.stop().await;
    }

    let (failing, group) = start(json!({ "tags": "eu", "fail_first": 9, "max_reconsume_times": 1 })).await;
    let dead = cluster.await_stored(&names::dead_letter_topic(&group), 1).await;
    let attempts: Vec<_> = failing.await_received(2).await.iter().map(|m| m.reconsume_times).collect();
    assert_eq!((dead[0].text(), attempts), ("eu".into(), vec![0, 1]));

    let second = peer.consumer(&group, &topic, json!({ "tags": "eu" })).await;
    eventually("two members share the queues", async || {
        let shares = [failing.assigned().await, second.assigned().await];
        shares[0].len() == 2 && shares.concat().iter().collect::<BTreeSet<_>>().len() == 4
    })
    .await;

    let created = cluster.unique("t");
    producer.send(&created, &[Outgoing::new("first")]).await;
    assert_eq!(cluster.stored_texts(&created).await, ["first"]);

    let topic = cluster.topic_on(&[BROKER_A], 1).await;
    let send = async |mode| producer.send_with(&topic, &[Outgoing::new(mode)], json!({ "mode": mode })).await;
    let receipt = send("async").await.remove(0);
    assert!(send("oneway").await.is_empty());
    let stored = cluster.await_stored(&topic, 2).await;
    assert_eq!((receipt.status.as_str(), receipt.msg_id.as_str()), ("SEND_OK", stored[0].id()));
    assert_eq!([stored[0].text(), stored[1].text()], ["async", "oneway"]);
}

async fn lite_pull(cluster: &Cluster, java: &Peer) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    cluster.fill(&queue(&topic, BROKER_A, 0), ["a1", "a2"]).await;
    cluster.fill(&queue(&topic, BROKER_B, 0), ["b1"]).await;
    let poll = async |arguments| java.call::<Vec<PeerMessage>>("lite_pull", arguments).await;

    let subscribed = poll(json!({ "group": group, "topic": topic, "count": 3 })).await;
    assert_eq!(sorted_texts(&subscribed), ["a1", "a2", "b1"]);
    eventually_eq("the group's lag", 0, async || cluster.mock().lag(&group, &topic)).await;
    let assign = json!({ "broker": BROKER_A, "queue": 0 });
    let sought =
        poll(json!({ "group": group, "topic": topic, "count": 1, "assign": assign, "seek": 1 })).await;
    assert_eq!(sorted_texts(&sought), ["a2"]);
}

async fn transactions(cluster: &Cluster, producer: &PeerProducer) {
    let topic = cluster.topic(1).await;
    for local in ["rollback", "commit", "unknown"] {
        let check = if local == "unknown" { "commit" } else { local };
        let arguments =
            json!({ "topic": topic, "message": Outgoing::new(local), "local": local, "check": check });
        producer.call::<Value>("send_transaction", arguments).await;
    }
    let delivered = async || cluster.stored_texts(&topic).await.into_iter().collect::<BTreeSet<_>>();
    eventually_eq(
        "the delivered messages",
        BTreeSet::from(["commit", "unknown"].map(String::from)),
        delivered,
    )
    .await;
    // The peer's report comes through a pipe, which its answer to the broker can overtake.
    eventually("the peer reports the check", async || {
        producer.checked().iter().any(|half| half.text() == "unknown" && half.topic == topic)
    })
    .await;
}

async fn request_reply(cluster: &Cluster, java: &Peer, producer: &PeerProducer) {
    let topic = cluster.topic(1).await;
    let replier = java.consumer(&cluster.group(), &topic, json!({ "reply_prefix": "re: " })).await;
    eventually_eq("the replier's queues", 2, async || replier.assigned().await.len()).await;
    let request = json!({ "topic": topic, "message": Outgoing::new("ping"), "timeout_ms": 40_000 });
    assert_eq!(producer.call::<PeerMessage>("request", request).await.text(), "re: ping");
}

async fn look_ups_and_traces(cluster: &Cluster, producer: &PeerProducer) {
    let topic = cluster.topic(1).await;
    let id = producer.send(&topic, &[Outgoing::new("found").keys(&["k1", "k2"])]).await.remove(0).msg_id;
    assert_eq!(sorted_texts(&producer.query_by_key(&topic, "k2").await), ["found"]);
    assert_eq!(sorted_texts(&producer.query_by_id(&topic, &id).await), ["found"]);
    let trace = eventually_some("the send is traced", async || producer.trace(&id).await.pop()).await;
    assert_eq!((&trace["type"], &trace["topic"]), (&json!("Pub"), &json!(topic)));
}

async fn mqadmin_works_against_the_mock(apache: Cluster) {
    let cluster = mock().await;
    // Returns the output with single spaces between its words.
    let mqadmin = async |arguments: String| {
        let arguments: Vec<_> = arguments.split(' ').chain(["-n", cluster.name_server()]).collect();
        let output = apache.mqadmin(&arguments).await;
        assert!(!output.contains("Exception"), "{arguments:?}: {output}");
        output.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let expect = async |arguments: String, part: &str| {
        let output = mqadmin(arguments).await;
        assert!(output.contains(part), "{part:?} is not in {output}");
    };

    expect("updateTopic -c DefaultCluster -t orders -r 1 -w 1".into(), "success").await;
    let target = queue("orders", BROKER_B, 0);
    assert_eq!(cluster.queues("orders").await, [queue("orders", BROKER_A, 0), target.clone()]);
    let _member = cluster.stand_in("member", "billing", "orders", "*").await;
    cluster.fill(&target, ["a", "b"]).await;
    let offset_id = cluster.send_raw(&target, "c", &[("KEYS", "o-17"), ("TAGS", "eu")]).await.offset_ids;
    let id = cluster.stored("orders").await[2].id().to_owned();
    cluster.commit("billing", &target, 1).await;

    expect("topicList -c".into(), "DefaultCluster orders billing").await;
    expect("topicStatus -t orders".into(), "broker-b 0 0 3").await;
    expect("consumerProgress -g billing".into(), "orders broker-b 0 3 1 2 0").await;
    expect("queryMsgByKey -t orders -k o-17".into(), &format!("{id} 0 2")).await;
    expect(format!("queryMsgById -t orders -i {offset_id}"), "Tags: [eu]").await;
    expect(format!("queryMsgByUniqueKey -t orders -i {id}"), "NOT_CONSUME_YET").await;
    expect("consumeMessage -t orders -b broker-b -i 0 -o 2".into(), "BODY: c").await;
    expect("clusterList".into(), "DefaultCluster broker-b 0").await;
    expect("resetOffsetByTime -g billing -t orders -s 0".into(), "broker-b 0 0").await;
    assert_eq!(cluster.mock().broker(BROKER_B).committed_offset("billing", "orders", 0), Some(0));
}
