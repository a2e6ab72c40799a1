//! What the wire cannot do is an error that names the other wire.

use liftmq::{Admin, Client, Compression, DefaultProducer, Error, PullConsumer, Queue, StartFrom, selector};

use super::*;

behaviour!([mock, apache5] a_call_that_needs_remoting_says_so_and_sends_nothing);

const PROXY: &str = "grpc://127.0.0.1:1";

#[track_caller]
fn assert_needs_remoting<T>(result: Result<T, impl Into<Error>>, what: &str) {
    let error: Error = result.err().unwrap_or_else(|| panic!("{what} is accepted")).into();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert_mentions(&error, &[what, "only over remoting"]);
}

#[test]
fn a_setting_that_needs_remoting_fails_the_build() {
    let producer = || DefaultProducer::builder("checkout").name_server(PROXY);
    assert_needs_remoting(producer().selector(selector::RoundRobin::default()).build(), "selector");
    assert_needs_remoting(producer().compression(Compression::Zstd).build(), "compression");
    assert_needs_remoting(producer().zone("eu").build(), "zone");
    assert_needs_remoting(producer().trace(true).build(), "trace_topic");
    let push = || grpc_push("billing", PROXY).handler(Seen::default().accepting());
    assert_needs_remoting(push().broadcast().build(), "broadcast");
    assert_needs_remoting(push().allocator(liftmq::allocator::Average).build(), "allocator");
    assert_needs_remoting(push().strict_subscriptions().build(), "strict_subscriptions");
    assert_needs_remoting(grpc_pop("billing", PROXY).start_from(StartFrom::Last).build(), "start_from");
    let client = Client::builder().name_server(PROXY).build().unwrap();
    assert_needs_remoting(PullConsumer::builder("billing").client(&client).build(), "PullConsumer");
    assert_needs_remoting(Admin::builder().client(&client).build(), "Admin");
}

#[test]
fn addresses_are_read_as_people_write_them() {
    let build = |addresses: &str| Client::builder().name_server(addresses).build();
    for good in ["GRPC://proxy:8081/", "grpc://[::1]:8081", " grpc://a:1 ; grpc://b:2;"] {
        build(good).unwrap();
    }
    assert_mentions(&build("grpc://a:8081;b:8081").unwrap_err(), &["start each with grpc://"]);
    assert_mentions(&build("grpc://proxy").unwrap_err(), &["no port"]);
    assert!(!build("grpc://me:secret@proxy:8081").unwrap_err().to_string().contains("secret"));
}

async fn a_call_that_needs_remoting_says_so_and_sends_nothing(cluster: Cluster) {
    let stage = stage_of(&cluster, "NORMAL").await;
    let (producer, message) = (started(producer(&cluster)).await, || Message::new(&stage.topic, "x"));
    for (message, what) in [
        (message().queue(Queue::new(&stage.topic, BROKER_A, 0)), "queue"),
        (message().selector(selector::RoundRobin::default()), "selector"),
        (message().flag(1), "flag"),
        (message().delay_level(1), "delay_level"),
        (message().order_key(""), "empty order key"),
    ] {
        assert_needs_remoting(producer.send(message).await, what);
    }
    assert_needs_remoting(producer.request(message(), PATIENCE).await, "request-reply");
    let consumer = push(&stage).started().await;
    assert_needs_remoting(consumer.commit().await, "commit");
    assert_needs_remoting(consumer.total_lag().await, "total_lag");
    assert!(cluster.stored(&stage.topic).await.is_empty());
}
