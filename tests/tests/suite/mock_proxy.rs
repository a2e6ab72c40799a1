//! What only the mock's gRPC proxy has: faults, a paused clock, and its certificate.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use liftmq_nameserver_mock::{Fault, MockCluster, MockClusterBuilder, RequestKind};
use liftmq_remoting::grpc::status::*;
use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::command::{GroupConfig, PutGroup};
use liftmq_remoting::transport::tls::TlsClient;
use liftmq_remoting::transport::{BoxFuture, Dial, Endpoint, Handler, Socket, TcpDial};
use liftmq_tests::grpc::*;
use liftmq_tests::{BROKER_A, Relay, eventually_eq};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

async fn start(builder: MockClusterBuilder) -> (MockCluster, BareClient) {
    let cluster = builder.brokers(1).start().await.unwrap();
    cluster.create_topic("orders", 1);
    let client = BareClient::connect(&cluster.grpc_address()).await;
    (cluster, client)
}

fn order() -> SendMessage {
    SendMessage { messages: vec![message("orders", "paid", |_| {})] }
}

async fn outcome(client: &BareClient) -> Option<i32> {
    Some(client.try_call(&order()).await.ok()?.remove(0).status?.code)
}

#[tokio::test(start_paused = true)]
async fn faults_meet_calls_at_the_proxy_and_requests_behind_it() {
    let (cluster, _) = start(MockCluster::builder()).await;
    let (proxy, broker) = (&cluster.proxies()[0], cluster.broker(BROKER_A));
    // Each fault, the status at the proxy and behind it, and whether the message is stored.
    let cases = [
        (Fault::busy(), Some(TOO_MANY_REQUESTS), Some(TOO_MANY_REQUESTS), false),
        (
            Fault::error(code::SERVICE_NOT_AVAILABLE, "full"),
            Some(INTERNAL_SERVER_ERROR),
            Some(INTERNAL_SERVER_ERROR),
            false,
        ),
        (Fault::error(FORBIDDEN, "no"), Some(FORBIDDEN), Some(FORBIDDEN), false),
        (Fault::flush_timeout(), Some(FLUSH_TIMEOUT), Some(FLUSH_TIMEOUT), true),
        (Fault::lose_request(), None, Some(PROXY_TIMEOUT), false),
        (Fault::lose_reply(), None, Some(PROXY_TIMEOUT), true),
        (Fault::latency(5 * SECOND), Some(OK), Some(PROXY_TIMEOUT), true),
        (Fault::late_reply(50 * SECOND), None, Some(PROXY_TIMEOUT), true),
        (Fault::disconnect(), None, Some(INTERNAL_SERVER_ERROR), false),
        (Fault::cut_reply(), None, Some(INTERNAL_SERVER_ERROR), true),
        (Fault::split_reply(), Some(OK), Some(OK), true),
        (Fault::reorder_reply(), Some(OK), Some(OK), true),
    ];
    for (fault, at_proxy, behind, is_stored) in cases {
        for (server, expected) in [(&**proxy, at_proxy), (&*broker, behind)] {
            let (client, before) =
                (BareClient::connect(&proxy.grpc_address()).await, cluster.messages("orders").len());
            server.inject(fault.clone().on(RequestKind::Send).topic("orders").times(1));
            assert_eq!(outcome(&client).await, expected, "{fault:?} on {server:?}");
            sleep(60 * SECOND).await;
            assert_eq!(
                cluster.messages("orders").len() - before,
                usize::from(is_stored),
                "{fault:?} on {server:?}"
            );
        }
    }
    let call = &proxy.calls()[0];
    assert_eq!(
        (call.server(), call.field("method"), call.topic()),
        ("proxy-0", Some("SendMessage"), Some("orders"))
    );
    assert!(cluster.requests().iter().all(|request| request.server() != "proxy-0"));
}

#[tokio::test(start_paused = true)]
async fn a_proxy_forgets_clients_that_are_silent_and_all_when_it_restarts() {
    let (cluster, client) = start(MockCluster::builder().in_memory(true)).await;
    let (proxy, beat) = (&cluster.proxies()[0], Heartbeat::default());
    let (mut telemetry, _) = client.announce(producer_settings("orders")).await;
    for (pause, expected) in [(100, OK), (100, OK), (121, UNKNOWN_CLIENT)] {
        proxy.ask_to_reconnect();
        assert!(telemetry.command().await.reconnect.is_some());
        sleep(pause * SECOND).await;
        assert_eq!(client.status(&beat).await, expected);
    }

    let named = client.with(header::CLIENT_ID, "same");
    let (mut telemetry, _) = named.announce(producer_settings("orders")).await;
    assert_eq!(proxy.connections(), 1);
    proxy.restart().unwrap();
    assert_eq!((proxy.connections(), telemetry.next::<TelemetryCommand>().await), (0, Err(None)));
    let named = BareClient::connect(&proxy.grpc_address()).await.with(header::CLIENT_ID, "same");
    assert_eq!(named.status(&beat).await, UNKNOWN_CLIENT);

    proxy.silence();
    let (started, thawing) = (Instant::now(), async {
        sleep(30 * SECOND).await;
        proxy.resume();
    });
    assert_eq!(tokio::join!(outcome(&named), thawing).0, Some(OK));
    assert!(started.elapsed() >= 30 * SECOND);
    cluster.shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn the_proxy_renews_a_lease_on_request_and_settled_sees_its_consumers() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let _telemetry = client.announce(consumer_settings(ClientType::PushConsumer, "billing", "orders")).await;
    let beat = Heartbeat { group: resource("billing"), client_type: 0 };
    client.ok(&order()).await;
    let renewed = Receive { auto_renew: true, ..poll("billing", "orders", BROKER_A, SECOND) };
    let held = client.receive(&renewed).await;
    for _ in 0..100 {
        client.ok(&beat).await;
        assert_eq!(client.receive(&renewed).await, []);
    }
    assert!(cluster.settled("billing", SECOND).await.unwrap_err().to_string().contains("1 message popped"));
    client.ok(&ack("billing", "orders", &held)).await;
    assert_eq!(cluster.settled("billing", SECOND).await.unwrap().retries(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_half_message_is_forgotten_after_thirty_seconds() {
    let (cluster, client) = start(MockCluster::builder()).await;
    cluster.create_topic_of("TRANSACTION", "payments", 1);
    let half = client
        .send([message("payments", "paid", |own| own.set_message_type(MessageType::Transaction))])
        .await;
    sleep(31 * SECOND).await;
    let end = EndTransaction {
        topic: resource("payments"),
        transaction_id: half.transaction_id,
        ..Default::default()
    };
    assert_eq!(client.status(&end).await, INTERNAL_SERVER_ERROR);
}

#[tokio::test(start_paused = true)]
async fn what_is_beyond_the_proxy_is_refused_with_the_cause() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let moving = SyncLite {
        topic: resource("orders"),
        group: resource("g"),
        offset_option: Some(vec![8, 1]),
        ..Default::default()
    };
    assert_eq!(client.status(&moving).await, NOT_IMPLEMENTED);
    let mut huge = producer_settings("orders");
    huge.user_agent = Some(UserAgent { hostname: "x".repeat(256 << 10), ..UserAgent::default() });
    assert_eq!(client.try_announce(huge).await.err(), Some(Some(3)));

    // An eighteenth of these would take the calls in progress beyond 256 MiB.
    cluster.proxies()[0].inject(Fault::lose_request().on(RequestKind::Send));
    let (large, mut held) = (
        frame(&SendMessage { messages: vec![message("orders", &"x".repeat(15 << 20), |_| {})] }),
        Vec::new(),
    );
    for _ in 0..17 {
        held.push(client.open(SendMessage::PATH, large.clone(), true).await);
        sleep(SECOND / 10).await;
    }
    let resource_exhausted = Err(Some(8));
    assert_eq!(
        client.open(SendMessage::PATH, large, true).await.next::<SendReply>().await,
        resource_exhausted
    );
    drop(held);
    cluster.heal().unwrap();
    sleep(SECOND).await;
    assert_eq!(outcome(&client).await, Some(OK));
}

#[tokio::test(start_paused = true)]
async fn a_lite_subscription_lasts_three_minutes_and_ends_with_its_stream() {
    let (cluster, client) = start(MockCluster::builder()).await;
    cluster.create_topic_of("LITE", "rooms", 1);
    let others = [("attributes".into(), serde_json::json!({ "+lite.bind.topic": "rooms" }))].into();
    let put =
        PutGroup { config: GroupConfig { group_name: "chat".into(), others, ..GroupConfig::default() } };
    struct Deaf;
    impl Handler for Deaf {}
    let broker = Endpoint::new(Arc::new(Deaf))
        .connect(Arc::new(TcpDial), cluster.brokers()[0].address().to_string().into());
    broker.call(&put, Instant::now() + SECOND).await.unwrap();

    let settings = || consumer_settings(ClientType::LitePushConsumer, "chat", "rooms");
    let next = poll("chat", "rooms", BROKER_A, 60 * SECOND);
    for (pause, breaks_stream, is_delivered) in [(170, false, true), (200, false, false), (1, true, false)] {
        let (telemetry, room) = (client.announce(settings()).await, pause.to_string());
        let lite_topics = vec![room.clone()];
        client
            .ok(&SyncLite {
                topic: resource("rooms"),
                group: resource("chat"),
                lite_topics,
                ..Default::default()
            })
            .await;
        let _kept = (!breaks_stream).then_some(telemetry);
        sleep(pause * SECOND).await;
        let _renewed = client.announce(settings()).await;
        client.send([message("rooms", "hello", |own| own.lite_topic = Some(room))]).await;
        let got = client.receive(&next).await;
        assert_eq!(!got.is_empty(), is_delivered, "after {pause} s");
        if is_delivered {
            assert!(cluster.settled("chat", SECOND).await.is_err());
            client.ok(&ack("chat", "rooms", &got)).await;
            assert!(cluster.settled("chat", SECOND).await.is_ok());
        }
    }
}

#[tokio::test]
async fn one_port_takes_tls_and_checks_signatures() {
    struct Secure(TlsClient);
    impl Dial for Secure {
        fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
            Box::pin(async move { self.0.handshake("localhost", TcpStream::connect(address).await?).await })
        }
    }
    let (cluster, plain) = start(MockCluster::builder().user("till", "secret")).await;
    let proxy = &cluster.proxies()[0];
    let tls = Secure(TlsClient::new(&[proxy.certificate().into()], None).unwrap());
    let secure = BareClient::connect_by(&tls, &proxy.grpc_address()).await;
    for client in [plain, secure] {
        for refused in [client.clone(), client.signed("nobody", "secret"), client.signed("till", "guess")] {
            assert_eq!(outcome(&refused).await, Some(UNAUTHORIZED));
        }
        assert_eq!(outcome(&client.signed("till", "secret")).await, Some(OK));
    }
    assert_eq!(proxy.calls().last().unwrap().field("AccessKey"), Some("till"));
}

#[tokio::test]
async fn routes_list_what_the_proxy_is_told_to_advertise() {
    let (cluster, client) = start(MockCluster::builder()).await;
    cluster.proxies()[0].advertise(["127.0.0.9:7".parse().unwrap()]);
    let mut route = client.ok(&QueryRoute { topic: resource("orders"), endpoints: None }).await;
    let endpoints = route.queues.remove(0).broker.unwrap().endpoints.unwrap();
    assert_eq!(endpoints.addresses, [Address { host: "127.0.0.9".into(), port: 7 }]);
}

#[tokio::test]
async fn a_relay_delays_silences_cuts_and_refuses() {
    let (cluster, _) = start(MockCluster::builder()).await;
    let relay = Relay::to(&cluster.grpc_address());
    let (client, started) = (BareClient::connect(&relay.address()).await, Instant::now());
    relay.add_round_trip(SECOND / 5);
    assert_eq!(outcome(&client).await, Some(OK));
    assert!(started.elapsed() >= SECOND / 5);

    relay.silence();
    let mut held = client.open(SendMessage::PATH, frame(&order()), true).await;
    assert!(tokio::time::timeout(SECOND / 2, held.next::<SendReply>()).await.is_err());
    assert_eq!(cluster.messages("orders").len(), 1);
    relay.resume();
    held.next::<SendReply>().await.unwrap();

    relay.refuse().await;
    eventually_eq("the open connections", 0, async || relay.open_connections()).await;
    assert!(TcpStream::connect(relay.address().trim_start_matches("grpc://")).await.is_err());
    relay.resume();
    assert_eq!(outcome(&BareClient::connect(&relay.address()).await).await, Some(OK));
    assert_eq!(relay.accepted_connections(), 2);
}
