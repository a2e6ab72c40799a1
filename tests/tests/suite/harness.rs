//! The harness's own tests: other suites are only as good as its faults are real.

use std::sync::Arc;
use std::time::Duration;

use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::transport::{CallError, CloseReason, Connection, Endpoint, Handler, TcpDial};
use liftmq_tests::*;
use serde_json::json;
use tokio::time::Instant;

behaviour!(
    observer_sees_records_offsets_and_members,
    interposer_rewrites_routes_and_hides_brokers,
    interposer_applies_rules_and_logs,
    interposer_silences_refuses_and_injects,
);
behaviour!([apache] peers_and_mqadmin_are_driven);

fn connect(address: &str) -> Connection {
    struct Refuse;
    impl Handler for Refuse {}
    Endpoint::new(Arc::new(Refuse)).connect(Arc::new(TcpDial), address.into())
}

fn patiently() -> Instant {
    Instant::now() + PATIENCE
}

fn briefly() -> Instant {
    Instant::now() + Duration::from_millis(200)
}

async fn observer_sees_records_offsets_and_members(cluster: Cluster) {
    let (topic, group) = (cluster.topic(2).await, cluster.group());
    let queues = cluster.queues(&topic).await;
    assert_eq!(queues[2], queue(&topic, BROKER_B, 0));
    assert!(cluster.stored(&topic).await.is_empty());

    let bodies: Vec<_> = (0..40).map(|n| n.to_string()).collect();
    cluster.fill(&queues[3], bodies.clone()).await;
    assert_eq!(cluster.stored_texts(&topic).await, bodies);

    cluster.commit(&group, &queues[3], 7).await;
    assert_eq!(cluster.committed_total(&group, &topic).await, 7);

    let first = cluster.stand_in("10.0.0.1@1", &group, &topic, "*").await;
    let second = cluster.stand_in("10.0.0.2@2", &group, &topic, "*").await;
    assert_eq!(cluster.members(&group, BROKER_B).await, ["10.0.0.1@1", "10.0.0.2@2"]);
    assert!(first.lock(&queues[0]).await && !second.lock(&queues[0]).await);
    drop(first);
    eventually_eq("the group", ["10.0.0.2@2"], async || cluster.members(&group, BROKER_A).await).await;
}

async fn interposer_rewrites_routes_and_hides_brokers(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let net = cluster.interpose().await;
    let name_server = connect(&net.address());
    let get_route = GetRoute { topic, ..GetRoute::default() };
    net.hide(BROKER_A);

    let Json(route) = name_server.call(&get_route, patiently()).await.unwrap();
    let Json(info) = name_server.call(&GetClusterInfo {}, patiently()).await.unwrap();
    assert_eq!((route.queue_datas.len(), route.broker_datas.len()), (1, 1));
    assert_eq!(route.broker_datas[0].broker_addrs[&MASTER_ID], net.broker(BROKER_B).address());
    assert_eq!(info.broker_addr_table.into_values().collect::<Vec<_>>(), route.broker_datas);

    net.hide(BROKER_B);
    let refusal = name_server.call(&get_route, patiently()).await.unwrap_err();
    assert_eq!(refusal.code(), Some(code::TOPIC_NOT_EXIST));
}

async fn interposer_applies_rules_and_logs(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let target = queue(&topic, BROKER_A, 0);
    cluster.put_group(&group).await;
    let net = cluster.interpose().await;
    let broker = net.broker(BROKER_A);
    let connection = connect(&broker.address());
    let commit =
        |offset| CommitOffset { group: group.clone(), topic: topic.clone(), offset, ..Default::default() };
    let next_commit = || broker.on([CommitOffset::CODE]).times(1);

    next_commit().answer(code::SYSTEM_BUSY);
    assert_eq!(connection.call(&commit(1), patiently()).await.unwrap_err().code(), Some(code::SYSTEM_BUSY));
    next_commit().swallow();
    assert!(matches!(connection.call(&commit(2), briefly()).await, Err(CallError::Timeout { .. })));
    assert_eq!(cluster.committed(&group, &target).await, 0);

    next_commit().lose_reply();
    assert!(matches!(connection.call(&commit(3), briefly()).await, Err(CallError::Timeout { .. })));
    eventually_eq("the offset", 3, async || cluster.committed(&group, &target).await).await;

    let held = next_commit().hold_reply();
    let fourth = commit(4);
    let (reply, ()) = tokio::join!(connection.call(&fourth, patiently()), async {
        eventually_eq("the offset", 4, async || cluster.committed(&group, &target).await).await;
        assert_eq!(connection.unanswered_calls(), 1);
        held.lift();
    });
    reply.unwrap();

    next_commit().cut_reply();
    assert!(matches!(connection.call(&commit(5), patiently()).await, Err(CallError::Closed { .. })));
    let log = broker.requests([CommitOffset::CODE]);
    let summary: Vec<_> =
        log.iter().map(|sent| (sent.command::<CommitOffset>().offset, sent.forwarded)).collect();
    assert_eq!(summary, [(1, false), (2, false), (3, true), (4, true), (5, true)]);
}

async fn interposer_silences_refuses_and_injects(cluster: Cluster) {
    let net = cluster.interpose().await;
    let server = net.name_server();
    let connection = connect(&server.address());
    let refusal = server.ask(GetClusterInfo {}.to_request()).await;
    assert_eq!(refusal.header.code, code::NOT_SUPPORTED);

    server.silence();
    assert!(matches!(connection.call(&GetClusterInfo {}, briefly()).await, Err(CallError::Timeout { .. })));
    server.resume();
    connection.call(&GetClusterInfo {}, patiently()).await.unwrap();

    server.refuse().await;
    eventually("the connection closes", async || !connection.is_usable()).await;
    let refused = connect(&server.address()).call(&GetClusterInfo {}, patiently()).await;
    assert!(matches!(refused, Err(CallError::Closed { reason: CloseReason::Connect(_), .. })));
    server.resume();
    connect(&server.address()).call(&GetClusterInfo {}, patiently()).await.unwrap();
}

async fn peers_and_mqadmin_are_driven(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let (java, go) = (cluster.java(), cluster.go());
    let message = Outgoing::new("héllo").tag("eu").property("a", "b").to(BROKER_B, 0);
    let receipts = java.producer(json!({})).await.send(&topic, &[message]).await;

    let received = go.consumer(&cluster.group(), &topic, json!({})).await.await_received(1).await;
    assert_eq!((received[0].text(), &received[0].msg_id), ("héllo", &receipts[0].msg_id));
    assert!(cluster.mqadmin(&["topicStatus", "-t", &topic]).await.contains(BROKER_B));
}
