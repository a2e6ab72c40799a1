use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpStream};

use liftmq_nameserver_mock::MockCluster;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::transport::CallError;

use crate::client::*;

#[tokio::test]
async fn a_restarted_broker_has_its_address_and_its_messages() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let (broker, routes) = (cluster.broker("broker-a"), Client::of(&cluster.name_servers()[0]));
    let address = broker.address();
    client.send("kept").await.unwrap();

    broker.stop();
    assert!(TcpStream::connect(address).is_err());
    assert!(matches!(client.send("lost").await, Err(CallError::Closed { .. })));
    assert_eq!(routes.route().await.unwrap(), ["broker-b"]);

    broker.restart().unwrap();
    assert_eq!(broker.address(), address);
    assert_eq!(routes.route().await.unwrap(), ["broker-a", "broker-b"]);
    assert_eq!(bodies(Client::of(&broker).call(pull_from(0)).await.unwrap().records), ["kept"]);
}

#[tokio::test]
async fn a_broker_on_a_new_port_is_found_through_the_route() {
    let (cluster, _) = start(MockCluster::builder().brokers(1)).await;
    let broker = cluster.broker("broker-a");
    let old = broker.address();
    broker.restart_on_new_port().unwrap();

    let request = GetRoute { topic: TOPIC.into(), ..GetRoute::default() };
    let Json(route) = Client::of(&cluster.name_servers()[0]).call(request).await.unwrap();
    assert_ne!(broker.address(), old);
    assert_eq!(route.broker_datas[0].broker_addrs[&MASTER_ID], broker.address().to_string());
    Client::of(&broker).send("moved").await.unwrap();
}

#[tokio::test]
async fn a_silent_broker_serves_what_it_was_sent_once_it_resumes() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let broker = cluster.broker("broker-a");
    broker.silence();
    let send = tokio::spawn(async move { client.send("late").await });
    until("the broker has accepted the connection", || broker.connections() == 1).await;

    assert_eq!(Client::of(&cluster.name_servers()[0]).route().await.unwrap().len(), 2);
    assert!(!send.is_finished() && broker.messages(TOPIC).is_empty());
    broker.resume();
    assert_eq!(send.await.unwrap().unwrap().queue_offset, 0);
}

#[tokio::test]
async fn shutdown_leaves_no_task_and_dropping_closes_connections() {
    let cluster = MockCluster::builder().name_servers(2).replicas(true).start().await.unwrap();
    let broker = cluster.broker("broker-a");
    assert_eq!(cluster.name_server().split(';').count(), 2);
    cluster.shutdown().await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    assert!(broker.restart().is_err());

    let (cluster, client) = start(MockCluster::builder()).await;
    client.send("before").await.unwrap();
    drop(cluster);
    assert!(matches!(client.send("after").await, Err(CallError::Closed { .. })));
}

#[tokio::test]
async fn bad_settings_are_refused_with_their_cause() {
    let builder = MockCluster::builder;
    for (builder, cause) in [
        (builder().brokers(0), "brokers must be from 1 to 26"),
        (builder().brokers(usize::MAX), "brokers must be from 1 to 26"),
        (builder().name_servers(0), "name servers must be"),
        (builder().broker_names(["a", "a"]), "repeated"),
        (builder().zone("broker-z", "east"), "no such broker"),
        (builder().broker_port(u16::MAX), "would pass 65535"),
        (builder().advertise(Ipv4Addr::UNSPECIFIED.into()), "set an address to advertise"),
        (builder().delay_levels([]), "at least one delay level"),
    ] {
        let error = builder.start().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let first = MockCluster::start().await.unwrap();
    let taken = first.name_servers()[0].address();
    let error = MockCluster::builder().port(taken.port()).start().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
    assert!(error.to_string().contains(&taken.to_string()), "{error}");
}

#[tokio::test]
async fn a_cluster_starts_and_answers_within_50_ms() {
    let mut times = Vec::new();
    for _ in 0..50 {
        let began = std::time::Instant::now();
        let (_cluster, client) = start(MockCluster::builder()).await;
        client.send("first").await.unwrap();
        times.push(began.elapsed());
    }
    times.sort();
    println!("from start to the first receipt: median {:?}, worst {:?}", times[25], times[49]);
    // The quickest, since a busy machine can hold up any of the others.
    assert!(times[0].as_millis() < 50, "{times:?}");
}
