//! Servers on IPv6, and brokers that advertise an address that clients cannot use.

use std::net::SocketAddr;
use std::sync::Arc;

use liftmq::{Admin, Client, Lookup, Message, Resolver, Verdict};
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

behaviour!([mock, apache] within 300: everything_works_over_ipv6, a_container_address_is_mapped);

/// Everything that names a broker or a stored message by address.
async fn send_retry_commit_and_request(cluster: &Cluster, client: &Client, topic: &str) -> Inbox {
    let producer = cluster.producer().client(client).transaction_checker(|_| async { Ok(Verdict::Commit) });
    let producer = started(producer).await;
    let inbox = Inbox::replying(cluster.reader(topic).client(client), &producer).await;
    producer.send(Message::new(topic, "retried").tag("flaky")).await.unwrap();
    producer.begin(Message::new(topic, "committed")).await.unwrap().commit().await.unwrap();
    drop(producer.begin(Message::new(topic, "checked")).await.unwrap());
    assert_eq!(text(&producer.request(Message::new(topic, "ping"), PATIENCE).await.unwrap()), "re: ping");
    eventually_eq("what has arrived", ["checked", "committed", "ping", "retried", "retried"], async || {
        let mut texts = inbox.await_sorted(1).await;
        // A check that crosses the commit delivers a second copy.
        texts.dedup_by(|one, other| one == other && one != "retried");
        texts
    })
    .await;
    inbox
}

async fn everything_works_over_ipv6(setup: Setup) {
    let cluster = setup.ipv6().start().await;
    let topic = cluster.topic(1).await;
    let client =
        Client::builder().name_server(cluster.name_server()).request_timeout(PATIENCE).build().unwrap();
    send_retry_commit_and_request(&cluster, &client, &topic).await;
    let stored = cluster.stored(&topic).await;
    assert!(stored.iter().all(|record| record.born_host().is_ipv6() && record.store_host().is_ipv6()));

    if !cluster.target().is_mock() {
        let consumer = cluster.java().consumer(&cluster.group(), &topic, json!({})).await;
        let received = consumer.await_received(stored.len()).await;
        assert!(received.iter().any(|message| message.msg_id == stored[0].id()));
    }
}

/// 4.9 listens on every address, so this is what makes the advertised one unreachable.
struct OnlyLocalhost;

impl Resolver for OnlyLocalhost {
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> Lookup<'a, SocketAddr> {
        Box::pin(
            async move { Ok(Vec::from_iter((host == "127.0.0.1").then(|| ([127, 0, 0, 1], port).into()))) },
        )
    }
}

async fn a_container_address_is_mapped(setup: Setup) {
    let setup =
        setup.mock(|mock| mock.advertise([127, 0, 0, 77].into())).apache_broker(["brokerIP1=127.0.0.77"]);
    let cluster = setup.start().await;
    let topic = cluster.unique("t");
    let advertised = match cluster.target() {
        Target::Mock => format!("127.0.0.77:{}", cluster.mock().broker(BROKER_A).address().port()),
        Target::Apache { .. } => cluster.broker_address(BROKER_A).await,
    };
    let published = |address: &str| address.replace("127.0.0.77", "127.0.0.1");
    let client =
        Client::builder().name_server(published(cluster.name_server())).resolver(Arc::new(OnlyLocalhost));
    let create_topic = async |client: &Client| {
        let admin = Admin::builder().client(client).build().unwrap();
        admin.start().await.unwrap();
        admin.create_topic(&topic, 1).await
    };
    let error = create_topic(&client.clone().request_timeout(PATIENCE).build().unwrap()).await.unwrap_err();
    assert!(error.to_string().contains(&advertised), "{error}");

    let client =
        client.map_address(&advertised, published(&advertised)).request_timeout(PATIENCE).build().unwrap();
    create_topic(&client).await.unwrap();
    send_retry_commit_and_request(&cluster, &client, &topic).await;
}
