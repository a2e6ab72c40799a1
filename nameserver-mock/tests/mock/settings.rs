use std::net::Ipv4Addr;

use liftmq_nameserver_mock::MockCluster;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{code as rc, names, signing};
use tokio::time::Instant;

use crate::client::*;

#[tokio::test]
async fn retention_drops_the_oldest_messages_of_any_topic() {
    let (cluster, client) = start(MockCluster::builder().retention(35_000)).await;
    let body = "x".repeat(10_000);
    cluster.create_topic("old", 1);
    client.call(SendMessage { topic: "old".into(), ..message(&body, &[]) }).await.unwrap();
    for _ in 0..5 {
        client.send(&body).await.unwrap();
    }
    assert!(cluster.messages("old").is_empty());
    assert_eq!(cluster.messages(TOPIC).iter().map(|message| message.offset()).collect::<Vec<_>>(), [2, 3, 4]);

    let reply = client.call(pull_from(0)).await.unwrap();
    assert_eq!((reply.code, reply.next_offset), (rc::PULL_OFFSET_MOVED, 2));
    let query = QueryOffset { group: GROUP.into(), topic: TOPIC.into(), ..QueryOffset::default() };
    assert_eq!(code(client.call(query).await), rc::QUERY_NOT_FOUND);

    client.send(&"y".repeat(50_000)).await.unwrap();
    assert_eq!(cluster.messages(TOPIC).len(), 1, "the latest send is kept whatever its size");
}

#[tokio::test]
async fn brokers_with_a_user_serve_only_signed_requests() {
    let (cluster, client) = start(MockCluster::builder().user("admin", "secret")).await;
    for (credentials, expected) in [
        (None, (rc::NO_PERMISSION, "username cannot be null.")),
        (Some(("nobody", "secret")), (rc::NO_PERMISSION, "User:nobody is not found.")),
        (Some(("admin", "wrong")), (rc::NO_PERMISSION, "check signature failed.")),
        (Some(("admin", "secret")), (rc::SUCCESS, "")),
    ] {
        let mut request = message("a", &[]).to_request();
        if let Some((user, secret)) = credentials {
            signing::sign(&mut request.header.fields, &[request.body.clone()], user, secret, Some("token"));
        }
        let header = client.0.exchange(request.into(), Instant::now() + PATIENCE).await.unwrap().header;
        assert_eq!((header.code, &*header.remark), expected);
    }
    assert_eq!(cluster.messages(TOPIC).len(), 1);
    assert!(Client::of(&cluster.name_servers()[0]).route().await.is_ok());
    assert!(!format!("{:?}", MockCluster::builder().user("admin", "hunter2")).contains("hunter2"));
}

#[tokio::test]
async fn a_replica_refuses_sends_and_is_read_when_its_master_is_down() {
    let (cluster, client) = start(MockCluster::builder().brokers(1).replicas(true)).await;
    let (replica, routes) =
        (Client::of(&cluster.replica("broker-a")), Client::of(&cluster.name_servers()[0]));
    let ids = async || {
        let Json(route) = routes.call(GetRoute { topic: TOPIC.into(), ..GetRoute::default() }).await.unwrap();
        route.broker_datas[0].broker_addrs.keys().copied().collect::<Vec<_>>()
    };
    client.send("a").await.unwrap();
    assert_eq!((ids().await, code(replica.send("b").await)), (vec![0, 1], rc::SYSTEM_BUSY));

    cluster.broker("broker-a").stop();
    assert_eq!(ids().await, [1]);
    assert_eq!(bodies(replica.call(pull_from(0)).await.unwrap().records), ["a"]);
}

#[tokio::test]
async fn a_zone_keeps_its_own_brokers_and_those_without_a_master() {
    let builder = MockCluster::builder().replicas(true).zone("broker-a", "East").zone("broker-b", "west");
    let (cluster, _) = start(builder).await;
    let east = async || {
        let request = GetRoute { topic: TOPIC.into(), zone_mode: Some(true), zone: "east".into() };
        let Json(route) = Client::of(&cluster.name_servers()[0]).call(request).await.unwrap();
        route.queue_datas.into_iter().map(|queues| queues.broker_name).collect::<Vec<_>>()
    };
    assert_eq!(east().await, ["broker-a"]);
    cluster.broker("broker-b").stop();
    assert_eq!(east().await, ["broker-a", "broker-b"]);
}

#[tokio::test]
async fn auto_creation_and_sql_can_be_turned_off() {
    let builder =
        MockCluster::builder().auto_create_topics(false).auto_create_groups(false).sql_filters(false);
    let (_cluster, client) = start(builder).await;
    let default_topic = names::AUTO_CREATE_TOPIC.into();
    let send =
        SendMessage { topic: "new".into(), default_topic, default_queue_count: 4, ..message("a", &[]) };
    assert_eq!(code(client.call(send).await), rc::TOPIC_NOT_EXIST);
    assert_eq!(code(client.call(pull_from(0)).await), rc::GROUP_NOT_EXIST);
    client.call(Pull { group: names::TOOLS_GROUP.into(), ..pull_from(0) }).await.unwrap();

    let config = GroupConfig { group_name: GROUP.into(), ..GroupConfig::default() };
    client.call(PutGroup { config }).await.unwrap();
    let sql =
        Pull { expression_type: expression_type::SQL92.into(), subscription: "a = 1".into(), ..pull_from(0) };
    assert!(client.call(sql).await.unwrap_err().to_string().contains("does not support"));
}

#[tokio::test]
async fn routes_and_ids_carry_the_advertised_address() {
    let advertised = Ipv4Addr::new(127, 0, 0, 2);
    let cluster = MockCluster::builder().advertise(advertised.into()).start().await.unwrap();
    cluster.create_topic(TOPIC, 1);
    assert!(cluster.name_server().starts_with("127.0.0.2:"));

    let bound = |server: &liftmq_nameserver_mock::MockServer| {
        Client::at((Ipv4Addr::LOCALHOST, server.address().port()).into())
    };
    let Json(info) = bound(&cluster.name_servers()[0]).call(GetClusterInfo {}).await.unwrap();
    assert!(info.broker_addr_table["broker-a"].broker_addrs[&MASTER_ID].starts_with("127.0.0.2:"));
    assert!(bound(&cluster.broker("broker-a")).send("a").await.unwrap().offset_ids.starts_with("7F000002"));
}
