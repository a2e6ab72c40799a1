//! What producers with equal settings share, and the heartbeats that it sends.

use std::collections::BTreeSet;

use liftmq::{Client, Message};
use liftmq_remoting::protocol::command::{Command, GetRoute, GetRunningInfo, Heartbeat, Unregister};

use super::*;

behaviour!(
    equal_settings_share_connections_and_routes_until_the_last_user_leaves,
    different_settings_and_explicit_clients_share_nothing,
    heartbeats_recur_and_follow_a_new_connection_at_once,
    a_silent_broker_delays_no_heartbeat_to_the_other,
    a_panicking_listener_and_a_stray_request_harm_nothing,
);

fn client_ids(net: &Interposer) -> BTreeSet<String> {
    net.requests([Heartbeat::CODE]).iter().map(|beat| beat.command::<Heartbeat>().data.client_id).collect()
}

async fn equal_settings_share_connections_and_routes_until_the_last_user_leaves(cluster: Cluster) {
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    let (broker, groups) = (net.broker(BROKER_A), [cluster.group(), cluster.group()]);
    let start = async |group| started(patient(group, &net.address()).topic(&topic)).await;
    let (first, second, twin) = (start(&groups[0]).await, start(&groups[1]).await, start(&groups[1]).await);
    assert_eq!((broker.accepted_connections(), net.name_server().accepted_connections()), (1, 1));
    assert_eq!((net.requests([GetRoute::CODE]).len(), client_ids(&net).len()), (1, 1));
    let announced =
        net.requests([Heartbeat::CODE]).pop().unwrap().command::<Heartbeat>().data.producer_data_set;
    assert!(groups.iter().all(|group| announced.iter().any(|data| data.group_name == *group)));

    first.shutdown().await.unwrap();
    twin.shutdown().await.unwrap();
    let left = async || {
        let requests = net.requests([Unregister::CODE]);
        requests.iter().map(|request| request.command::<Unregister>().producer_group).collect::<Vec<_>>()
    };
    eventually_eq("the groups that left", [groups[0].as_str()], left).await;
    second.send(Message::new(&topic, "x")).await.unwrap();
    assert_eq!(broker.accepted_connections(), 1);

    second.shutdown().await.unwrap();
    eventually_eq("open connections", 0, async || broker.open_connections()).await;
}

async fn different_settings_and_explicit_clients_share_nothing(cluster: Cluster) {
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    let client = || Client::builder().name_server(net.address()).request_timeout(PATIENCE).build().unwrap();
    let (shared, other) = (client(), client());
    let builder = || net.producer().topic(&topic);
    let mut running = Vec::new();
    for (builder, instances) in [
        (builder(), 1),
        (builder().json_headers(true), 2),
        (builder().client(&shared), 3),
        (builder().client(&shared), 3),
        (builder().client(&other), 4),
    ] {
        running.push(started(builder).await);
        assert_eq!((client_ids(&net).len(), net.broker(BROKER_A).open_connections()), (instances, instances));
    }
}

async fn heartbeats_recur_and_follow_a_new_connection_at_once(cluster: Cluster) {
    let often =
        Scene::new(cluster.clone(), &[BROKER_A], 1, |builder| builder.heartbeat_interval(A_WHILE / 5)).await;
    eventually("heartbeats recur", async || often.net.requests([Heartbeat::CODE]).len() >= 3).await;

    let seldom =
        Scene::new(cluster, &[BROKER_A], 1, |builder| builder.heartbeat_interval(10 * PATIENCE)).await;
    seldom.net.broker(BROKER_A).cut();
    let is_on_new_connection = |beat: &Exchange| beat.connection == 2;
    eventually("a heartbeat follows", async || {
        seldom.net.requests([Heartbeat::CODE]).iter().any(is_on_new_connection)
    })
    .await;
}

async fn a_silent_broker_delays_no_heartbeat_to_the_other(cluster: Cluster) {
    let often =
        |builder: ProducerBuilder| builder.heartbeat_interval(A_WHILE / 5).request_timeout(10 * PATIENCE);
    let scene = Scene::new(cluster, &[BROKER_A, BROKER_B], 1, often).await;
    scene.net.broker(BROKER_A).on([]).swallow().await_hits(1).await;
    scene.net.clear_log();
    eventually("heartbeats go on", async || {
        scene.net.broker(BROKER_B).requests([Heartbeat::CODE]).len() >= 3
    })
    .await;
    within("shutdown", scene.producer.shutdown()).await.unwrap();
}

async fn a_panicking_listener_and_a_stray_request_harm_nothing(cluster: Cluster) {
    let events = Events::default();
    let record = events.listener();
    let listener = move |event| {
        record(event);
        panic!("on purpose");
    };
    let scene = Scene::new(cluster, &[BROKER_A], 1, |builder| builder.on_event(listener)).await;
    eventually("both connections are reported", async || events.count(|_| true) >= 2).await;

    let stray = GetRunningInfo { group: scene.cluster.group(), ..GetRunningInfo::default() };
    assert_ne!(scene.net.broker(BROKER_A).ask(stray.to_request()).await.header.code, 0);
    scene.producer.send(scene.message("x")).await.unwrap();
    scene.producer.shutdown().await.unwrap();
}
