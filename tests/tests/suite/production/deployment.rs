use std::sync::Arc;

use liftmq::{ClientConfig, ErrorKind, Lookup, Message, NameServerSource, ProducerTuning};
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{Command, GetRoute, Pull};
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use parking_lot::Mutex;
use serde_json::json;

behaviour!(
    a_namespace_keeps_bare_names_through_retries_and_hides_other_tenants,
    the_second_kind_of_namespace_marks_requests_and_leaves_names_alone,
    name_servers_can_come_from_a_source_that_changes,
    go_away_moves_the_request_to_a_new_connection,
    settings_from_a_file_and_a_typed_body_reach_the_broker,
);
behaviour!([apache] java_shares_a_namespace);

async fn a_namespace_keeps_bare_names_through_retries_and_hides_other_tenants(cluster: Cluster) {
    let (topic, group) = (cluster.unique("t"), cluster.group());
    let mut inboxes = Vec::new();
    for namespace in ["east", "west"] {
        cluster.put_topic(&format!("{namespace}%{topic}"), &[BROKER_A], 1).await;
        inboxes.push(Inbox::start(reader(&group, cluster.name_server(), &topic).namespace(namespace)).await);
    }
    let producer = started(cluster.producer().namespace("east")).await;
    let receipt = producer.send(Message::new(&topic, "paid").tag("flaky")).await.unwrap();
    assert_eq!(receipt.queue().topic(), topic);

    let received = inboxes[0].await_received(2).await;
    let seen: Vec<_> = received.iter().map(|message| (message.topic(), message.reconsume_times())).collect();
    assert_eq!(seen, [(&*topic, 0), (&*topic, 1)]);
    assert_eq!(cluster.stored_texts(&format!("%RETRY%east%{group}")).await, ["paid"]);
    assert!(inboxes[1].received().is_empty() && cluster.route(&topic).await.is_none());
}

async fn java_shares_a_namespace(cluster: Cluster) {
    let (topic, java, tenant) = (cluster.unique("t"), cluster.java(), json!({ "namespace": "east" }));
    cluster.put_topic(&format!("east%{topic}"), &[BROKER_A, BROKER_B], 1).await;
    let theirs = java.consumer(&cluster.group(), &topic, tenant.clone()).await;
    let ours = Inbox::start(cluster.reader(&topic).namespace("east")).await;
    java.producer(tenant).await.send(&topic, &[Outgoing::new("from Java")]).await;
    started(cluster.producer().namespace("east"))
        .await
        .send(Message::new(&topic, "from Rust"))
        .await
        .unwrap();

    assert_eq!(ours.await_sorted(2).await, ["from Java", "from Rust"]);
    assert!(theirs.await_received(2).await.iter().all(|message| message.topic == topic));
}

async fn the_second_kind_of_namespace_marks_requests_and_leaves_names_alone(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let inbox = Inbox::start(reader(&cluster.group(), &net.address(), &topic).namespace_v2("east")).await;
    let producer = started(net.producer().namespace_v2("east")).await;
    producer.send(Message::new(&topic, "paid").tag("flaky")).await.unwrap();
    assert_eq!(inbox.await_sorted(2).await, ["paid", "paid"]);

    // The others are the brokers' notices.
    for exchange in net
        .requests([])
        .iter()
        .filter(|exchange| exchange.request.header.language_name() == "RUST" && exchange.code() != 40)
    {
        let field = |name| exchange.request.header.fields.get(name);
        assert_eq!((field("nsd"), field("ns")), (Some("true"), Some("east")), "{exchange:?}");
    }
    assert!(!net.requests([Pull::CODE]).is_empty());
    assert_eq!(cluster.stored_texts(&topic).await, ["paid"]);
}

struct Registry(Mutex<Vec<String>>);

impl NameServerSource for Registry {
    fn name_servers(&self) -> Lookup<'_, String> {
        let listed = self.0.lock().clone();
        Box::pin(async { Ok(listed) })
    }
}

async fn name_servers_can_come_from_a_source_that_changes(cluster: Cluster) {
    let (net, registry) = (cluster.interpose().await, Arc::new(Registry(Mutex::default())));
    let builder = liftmq::DefaultProducer::builder(cluster.group()).name_server_source(registry.clone());
    let producer = started(builder.timeout(PATIENCE).request_timeout(PATIENCE)).await;
    let error = producer.send(Message::new("any", "x")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::NoNameServer && error.to_string().contains("empty list"), "{error}");

    for _ in 0..2 {
        let (server, topic) = (net.extra_name_server(), cluster.topic(1).await);
        *registry.0.lock() = vec![format!("localhost:{}", server.socket_address().port())];
        producer.send(Message::new(&topic, "x")).await.unwrap();
        assert!(!server.requests([GetRoute::CODE]).is_empty());
        server.refuse().await;
    }
}

async fn go_away_moves_the_request_to_a_new_connection(cluster: Cluster) {
    let (topic, net) = (cluster.topic_on(&[BROKER_A], 1).await, cluster.interpose().await);
    for codes in [&[GetRoute::CODE][..], &SENDS] {
        net.on(codes.to_vec()).times(1).answer(code::GO_AWAY);
    }
    let producer = started(net.producer().max_retries(0)).await;
    producer.send(Message::new(&topic, "once").order_key(1)).await.unwrap();
    for requests in [net.requests([GetRoute::CODE]), net.requests(SENDS)] {
        assert_ne!(requests[0].connection, requests[1].connection);
    }
    assert_eq!(cluster.stored_texts(&topic).await, ["once"]);

    let pulls = net.on([Pull::CODE]).times(3).answer(code::GO_AWAY);
    let inbox = Inbox::start(reader(&cluster.group(), &net.address(), &topic)).await;
    assert_eq!(inbox.await_sorted(1).await, ["once"]);
    pulls.await_hits(3).await;
}

async fn settings_from_a_file_and_a_typed_body_reach_the_broker(cluster: Cluster) {
    let topic = cluster.unique("t");
    cluster.put_topic(&format!("east%{topic}"), &[BROKER_A], 1).await;
    let config =
        json!({ "name_servers": cluster.name_server(), "namespace": "east", "request_timeout": "45s" });
    let config: ClientConfig = serde_json::from_value(config).unwrap();
    let tuning = json!({ "timeout": "45s", "compression": "zstd", "compression_threshold": 100 });
    let tuning: ProducerTuning = serde_json::from_value(tuning).unwrap();
    let producer =
        started(liftmq::DefaultProducer::builder("checkout").config(&config).unwrap().tuning(&tuning)).await;

    let order = json!({ "lines": vec!["tea"; 100] });
    producer.send(Message::json(&topic, &order)).await.unwrap();
    let record = cluster.stored(&format!("east%{topic}")).await.remove(0);
    assert_eq!(record.codec(), Some(liftmq_remoting::protocol::compression::Codec::Zstd));
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&record.payload()).unwrap(), order);

    let pair_keys = std::collections::BTreeMap::from([((1, 2), 3)]);
    let error = producer.send(Message::json(&topic, &pair_keys)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidMessage && error.to_string().contains("JSON"), "{error}");
}
