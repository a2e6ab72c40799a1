//! Proxies that fail, restart, move or are far away, and brokers that fail behind them.

use std::collections::BTreeSet;

use liftmq::{Credentials, DefaultProducer, Tls};
use liftmq_nameserver_mock::{Fault, MockProxy, RequestKind};
use liftmq_remoting::grpc::status;

use super::*;

behaviour!([mock, apache5]
    work_resumes_after_a_mapped_port_has_refused_been_silent_and_been_cut,
    a_silent_or_dead_proxy_is_passed_over,
    a_distant_proxy_gets_batches_and_loses_nothing,
    nothing_is_left_running_after_a_shutdown,
);
behaviour!([mock]
    each_status_gives_its_true_outcome,
    a_lost_reply_is_unknown_and_its_retry_keeps_the_id,
    a_restarted_proxy_is_told_the_settings_again,
    a_request_to_reconnect_is_followed_and_fails_nothing,
    a_dead_broker_holds_up_only_its_own_keys,
    a_proxy_inside_a_broker_is_found_by_the_route,
    a_lost_ordered_receive_does_not_block_its_queue,
    lite_topics_outlive_a_restart_of_the_broker_and_of_the_proxy,
    tls_and_a_session_token_reach_the_proxy,
);

/// A time limit that is meant to pass.
const SHORT: Duration = Duration::from_millis(1500);

fn proxy(cluster: &Cluster) -> &MockProxy {
    &cluster.mock().proxies()[0]
}

fn calls(proxy: &MockProxy, kind: RequestKind) -> usize {
    proxy.calls().iter().filter(|call| call.kind() == kind).count()
}

/// A message that was popped as a fault struck comes again within seconds.
fn reader(stage: &Stage, address: &str) -> liftmq::PopConsumerBuilder {
    let builder = grpc_pop(&stage.group, address).subscribe(&stage.topic, "*").invisible_time(2 * INVISIBLE);
    builder.on_event(stage.events.listener()).handler(stage.seen.accepting())
}

async fn assert_passes(stage: &Stage, producer: &DefaultProducer, body: &'static str) {
    producer.send(Message::new(&stage.topic, body)).await.unwrap();
    stage.seen.await_body(body).await;
}

async fn work_resumes_after_a_mapped_port_has_refused_been_silent_and_been_cut(cluster: Cluster) {
    let (stage, relay) = (stage_of(&cluster, "NORMAL").await, cluster.grpc_relay());
    let consumer = reader(&stage, &relay.address()).request_timeout(2 * SHORT).started().await;
    let producer = started(patient(&cluster.group(), &relay.address()).request_timeout(2 * SHORT)).await;
    assert_passes(&stage, &producer, "before").await;

    relay.refuse().await;
    eventually("both are unwell", async || !producer.health().is_ok() && !consumer.health().is_ok()).await;
    let error = producer.send(Message::new(&stage.topic, "late").timeout(SHORT)).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Timeout, Outcome::NotStored), "{error}");
    assert_mentions(&error, &[relay.address().trim_start_matches("grpc://")]);
    let waiting = producer.send_async(Message::new(&stage.topic, "waited")).await.unwrap();
    relay.resume();
    waiting.await.unwrap();
    stage.seen.await_body("waited").await;

    relay.silence();
    let error = producer.send(Message::new(&stage.topic, "unheard").timeout(SHORT)).await.unwrap_err();
    assert_eq!(error.outcome(), Outcome::Unknown, "{error}");
    eventually("it is noticed", async || !consumer.health().unreachable_brokers().is_empty()).await;
    relay.resume();
    assert_passes(&stage, &producer, "after the silence").await;

    relay.cut();
    assert_passes(&stage, &producer, "after the cut").await;
    eventually("both are well", async || producer.health().is_ok() && consumer.health().is_ok()).await;
}

async fn a_silent_or_dead_proxy_is_passed_over(cluster: Cluster) {
    let (stage, relays) = (stage_of(&cluster, "NORMAL").await, [(); 3].map(|()| cluster.grpc_relay()));
    let addresses = relays.each_ref().map(Relay::address).join(";");
    relays[0].silence();
    let _consumer = reader(&stage, &addresses).request_timeout(2 * SHORT).started().await;
    let builder = patient(&cluster.group(), &addresses).request_timeout(2 * SHORT);
    let producer = started(builder.timeout(10 * SHORT)).await;
    assert_passes(&stage, &producer, "one is silent").await;
    relays[1].refuse().await;
    assert_passes(&stage, &producer, "one is left").await;
    assert!(producer.health().is_ok());

    let events = Events::default();
    let watched = started(patient(&cluster.group(), &relays[1].address()).on_event(events.listener())).await;
    relays[1].resume();
    events.await_one("it is back", |event| matches!(event, Event::ConnectionOpened { .. })).await;
    eventually("all have connected", async || relays[1].open_connections() == 3).await;
    relays[2].silence();
    assert_passes(&stage, &producer, "the one in use is silent").await;
    drop(watched);
}

async fn a_distant_proxy_gets_batches_and_loses_nothing(cluster: Cluster) {
    let (stage, relay) = (stage_of(&cluster, "NORMAL").await, cluster.grpc_relay());
    relay.add_round_trip(Duration::from_millis(100));
    let _consumer = reader(&stage, &relay.address()).invisible_time(PATIENCE).started().await;
    let producer = started(patient(&cluster.group(), &relay.address())).await;
    send_all(&producer, numbered(&stage.topic, 0..2000)).await;
    assert!(producer.stats().requests() < 200, "{:?}", producer.stats());
    assert_eq!(stage.seen.await_sorted(2000).await, texts(0..2000));
}

async fn nothing_is_left_running_after_a_shutdown(cluster: Cluster) {
    let (stage, relay) = (stage_of(&cluster, "NORMAL").await, cluster.grpc_relay());
    let consumer = reader(&stage, &relay.address()).started().await;
    let producer = started(patient(&cluster.group(), &relay.address())).await;
    assert_passes(&stage, &producer, "A").await;
    assert_eq!(relay.open_connections(), 2);
    consumer.shutdown().await.unwrap();
    relay.silence();
    within("a shutdown beside a silent proxy", producer.shutdown()).await.unwrap();
    relay.resume();
    eventually_eq("open connections", 0, async || relay.open_connections()).await;
}

async fn each_status_gives_its_true_outcome(cluster: Cluster) {
    let topic = cluster.topic_of("NORMAL", 1).await;
    let producer = started(producer(&cluster).topic(&topic).max_retries(0)).await;
    for (code, text, kind, outcome) in [
        (status::PROXY_TIMEOUT, "", ErrorKind::Refused, Outcome::Unknown),
        (status::INTERNAL_SERVER_ERROR, "\u{1b}[2Jodd", ErrorKind::Refused, Outcome::Unknown),
        (status::FLUSH_TIMEOUT, "", ErrorKind::Unconfirmed, Outcome::Unconfirmed),
        (status::REPLICATION_TIMEOUT, "", ErrorKind::Unconfirmed, Outcome::Unconfirmed),
        (status::REPLICA_NOT_AVAILABLE, "", ErrorKind::Unconfirmed, Outcome::Unconfirmed),
        (status::TOO_MANY_REQUESTS, "", ErrorKind::Busy, Outcome::NotStored),
        (status::UNAUTHORIZED, "check signature failed", ErrorKind::Authentication, Outcome::NotStored),
        (
            status::UNAUTHORIZED,
            "User:a has no permission to",
            ErrorKind::PermissionDenied,
            Outcome::NotStored,
        ),
        (status::BODY_TOO_LARGE, "", ErrorKind::InvalidMessage, Outcome::NotStored),
        (status::BAD_REQUEST, "", ErrorKind::Refused, Outcome::NotStored),
    ] {
        proxy(&cluster).inject(Fault::error(code, text).on(RequestKind::Send).times(1));
        let error = producer.send(Message::new(&topic, "x")).await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (kind, outcome), "{error}");
        assert!(error.to_string().contains(&code.to_string()) && !error.to_string().contains('\u{1b}'));
    }
}

async fn a_lost_reply_is_unknown_and_its_retry_keeps_the_id(cluster: Cluster) {
    let topic = cluster.topic_of("NORMAL", 1).await;
    let builder = || producer(&cluster).topic(&topic).attempt_timeout(SHORT);
    proxy(&cluster).inject(Fault::lose_reply().on(RequestKind::Send).times(2));
    let once = started(builder().retry_unknown(false)).await;
    assert_eq!(once.send(Message::new(&topic, "once")).await.unwrap_err().outcome(), Outcome::Unknown);
    let receipt = started(builder()).await.send(Message::new(&topic, "twice")).await.unwrap();
    let stored = cluster.await_stored(&topic, 3).await;
    assert_eq!(stored.iter().filter(|record| record.id() == receipt.id()).count(), 2);
}

async fn a_restarted_proxy_is_told_the_settings_again(cluster: Cluster) {
    let stage = stage_of(&cluster, "NORMAL").await;
    let _consumer = reader(&stage, &cluster.grpc_address()).started().await;
    let producer = started(producer(&cluster)).await;
    assert_passes(&stage, &producer, "before").await;
    proxy(&cluster).stop();
    stage.events.await_one("it is missed", |event| matches!(event, Event::ConnectionFailed { .. })).await;
    proxy(&cluster).restart().unwrap();
    assert_passes(&stage, &producer, "after").await;
}

async fn a_request_to_reconnect_is_followed_and_fails_nothing(cluster: Cluster) {
    let (stage, relay) = (stage_of(&cluster, "NORMAL").await, cluster.grpc_relay());
    let _consumer = reader(&stage, &relay.address()).invisible_time(PATIENCE).started().await;
    let producer =
        started(patient(&cluster.group(), &relay.address()).topic(&stage.topic).max_retries(0)).await;
    proxy(&cluster).inject(Fault::late_reply(A_WHILE).on(RequestKind::Send));
    let deliveries = accept_all(&producer, numbered(&stage.topic, 0..100)).await;
    stage.seen.await_texts(1).await;
    proxy(&cluster).ask_to_reconnect();
    receipts(deliveries).await;
    let connections = async || (relay.accepted_connections(), relay.open_connections());
    eventually_eq("the connections in all, and those open", (4, 2), connections).await;
    assert_eq!(stage.seen.await_sorted(100).await, texts(0..100));
}

async fn a_dead_broker_holds_up_only_its_own_keys(setup: Setup) {
    let mut cluster = setup.brokers(2).proxies(1).start().await;
    let topic = cluster.topic_of("FIFO", 2).await;
    let producer = started(patient(&cluster.group(), &cluster.grpc_address())).await;
    let keyed =
        |body: &'static str| (0..40).map(|key| Message::new(&topic, body).order_key(key)).collect::<Vec<_>>();
    send_all(&producer, keyed("before")).await;
    let on_a =
        cluster.stored(&topic).await.iter().filter(|record| record.queue.broker_name == BROKER_A).count();

    let silent = cluster.mock().broker(BROKER_B).clone();
    silent.silence();
    let deliveries = accept_all(&producer, keyed("during")).await;
    eventually_eq("stored sends", 40 + on_a as u64, async || producer.stats().sent_messages()).await;
    cluster.thaw(BROKER_B).await;
    receipts(deliveries).await;
}

async fn a_proxy_inside_a_broker_is_found_by_the_route(setup: Setup) {
    let cluster = setup.proxies(2).start().await;
    let (stage, [given, listed]) = (stage_of(&cluster, "NORMAL").await, cluster.mock().proxies()) else {
        panic!("there are two");
    };
    let advertised = "127.0.0.2:8081";
    given.advertise([advertised.parse().unwrap()]);
    let actual = listed.address().to_string();
    let _consumer = reader(&stage, &given.grpc_address()).map_address(advertised, &actual).started().await;
    let producer = patient(&cluster.group(), &given.grpc_address()).map_address(advertised, &actual);
    assert_passes(&stage, &started(producer).await, "A").await;
    assert_eq!([given, listed].map(|proxy| calls(proxy, RequestKind::Send)), [0, 1]);
    assert_eq!(calls(given, RequestKind::Pop), 0);
}

async fn a_lost_ordered_receive_does_not_block_its_queue(cluster: Cluster) {
    let group = cluster.group_with_retries(true, 5, A_WHILE).await;
    let stage = Stage { group, ..Stage::with(&cluster, texts(0..3)).await };
    proxy(&cluster).inject(Fault::cut_reply().on(RequestKind::Pop).times(1));
    let builder = reader(&stage, &cluster.grpc_address()).invisible_time(Duration::from_secs(3600));
    let _consumer = builder.started().await;
    assert_eq!(stage.seen.await_texts(3).await, texts(0..3));
}

async fn lite_topics_outlive_a_restart_of_the_broker_and_of_the_proxy(setup: Setup) {
    let mut cluster = setup.proxies(1).start().await;
    for address in [cluster.name_server().to_owned(), cluster.grpc_address()] {
        let stage = super::lite::lite_stage(&cluster, &[]).await;
        let builder =
            grpc_pop(&stage.group, &address).subscribe_lite(&stage.topic, ["a"]).invisible_time(INVISIBLE);
        let builder = builder.rebalance_interval(Duration::from_secs(3600));
        let consumer = builder.handler(stage.seen.accepting()).started().await;
        let producer = started(patient(&cluster.group(), &address)).await;
        for server in [BROKER_A, "proxy-0"] {
            cluster.kill(server).await;
            // Behind a proxy, a restart between two pops shows only at the next `rebalance_interval`.
            if server == BROKER_A && address != cluster.name_server() {
                eventually("a pop fails", async || !consumer.health().is_ok()).await;
            }
            cluster.restart(server).await;
            producer.send(Message::new(&stage.topic, server).lite_topic("a")).await.unwrap();
            stage.seen.await_body(server).await;
        }
    }
}

async fn tls_and_a_session_token_reach_the_proxy(cluster: Cluster) {
    let (topic, proxy) = (cluster.topic_of("NORMAL", 1).await, proxy(&cluster));
    let secure = |tls| patient(&cluster.group(), &proxy.grpc_address().replace("grpc:", "grpcs:")).tls(tls);
    let builder = secure(Tls::new().ca_certificate(proxy.certificate())).namespace_v2("eu");
    let producer =
        started(builder.credentials(Credentials::new("app", "secret").session_token("token"))).await;
    producer.send(Message::new(&topic, "A")).await.unwrap();
    let fields = |call: &liftmq_nameserver_mock::Request| {
        ["AccessKey", "SecurityToken", "x-mq-namespace"]
            .map(|name| call.field(name).unwrap_or_default().to_owned())
    };
    assert_eq!(
        BTreeSet::from_iter(proxy.calls().iter().map(fields)),
        [["app", "token", "eu"].map(String::from)].into()
    );

    let misnamed = secure(Tls::new().ca_certificate(proxy.certificate()).server_name("other.test"));
    let error = misnamed.topic(&topic).build().unwrap().start().await.unwrap_err();
    assert_mentions(&error, &["TLS handshake", "other.test"]);
}
