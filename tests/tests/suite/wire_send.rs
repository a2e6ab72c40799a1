//! Routes, sends and batches.

use bytes::Bytes;
use liftmq_remoting::protocol::batch::BatchWriter;
use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Encoding, names, sys_flag, version};
use liftmq_tests::*;

use crate::wire::*;

behaviour!([mock, apache5]
    replies_have_json_headers_and_unknown_requests_are_refused,
    routes_have_bare_keys_only_for_old_clients,
    a_send_creates_its_topic_on_the_broker_that_gets_it,
    a_single_message_is_stored_with_the_brokers_additions,
    sends_are_checked_against_the_brokers_limits,
    a_batch_is_stored_as_it_is_with_consecutive_offsets,
    batches_are_checked_against_the_brokers_limits,
);

const MAX_BODY: usize = 4 << 20;

async fn replies_have_json_headers_and_unknown_requests_are_refused(cluster: Cluster) {
    let broker = Line::open(&cluster).await;
    for line in [broker.to(cluster.name_server()), broker] {
        let header = line.exchange(untyped(9999, &[])).await.header;
        assert_eq!((header.code, &*header.remark), (NOT_SUPPORTED, " request type 9999 not supported"));
        assert_eq!((header.encoding, header.version), (Encoding::Json, version::V5_5_0));
        assert_eq!(header.language_name(), "JAVA");
    }
}

async fn routes_have_bare_keys_only_for_old_clients(cluster: Cluster) {
    let line = Line::open(&cluster).await.to(cluster.name_server());
    let route = |topic: &str| GetRoute { topic: topic.into(), ..GetRoute::default() };
    let mut from_go = route(&line.topic).to_request();
    from_go.header.version = 317;
    let ours = route(&line.topic).to_request();
    for (request, key) in [(ours, r#"{"0":"#), (from_go, "{0:"), (GetClusterInfo {}.to_request(), "{0:")] {
        let body = line.exchange(request).await.body;
        assert!(String::from_utf8_lossy(&body).contains(&format!(r#""brokerAddrs":{key}"#)), "{body:?}");
    }
    assert_eq!(line.code(route("absent")).await, TOPIC_NOT_EXIST);
    assert!(line.ok(ListTopics {}).await.0.topic_list.contains(&line.topic));

    let template = line.ok(route(names::AUTO_CREATE_TOPIC)).await.0.queue_datas;
    assert_eq!(template.iter().map(|q| (q.write_queue_nums, q.perm)).collect::<Vec<_>>(), [(8, 7); 2]);
}

async fn a_send_creates_its_topic_on_the_broker_that_gets_it(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let topic = cluster.unique("t");
    line.ok(SendMessage { topic: topic.clone(), default_queue_count: 99, ..line.message("a", &[]) }).await;

    let route = eventually_some("the topic has a route", async || cluster.route(&topic).await).await;
    let queues: Vec<_> =
        route.queue_datas.iter().map(|q| (&*q.broker_name, q.read_queue_nums, q.perm)).collect();
    assert_eq!(queues, [(BROKER_A, 8, 6)]);
}

async fn a_single_message_is_stored_with_the_brokers_additions(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let properties = [("TAGS", "eu"), ("WAIT", "true"), ("POP_CK", "stale"), ("own", "é")];
    let send = SendMessage { flag: Some(7), born_timestamp: Some(1234), ..line.message("a", &properties) };
    let reply = line.ok(send).await;
    let record = line.read(&line.topic, 0).await;

    assert_eq!(property_names(&record), "CLUSTER MSG_REGION TAGS TRACE_ON UNIQ_KEY WAIT own");
    assert_eq!((record.flag(), record.born_timestamp(), record.crc_matches()), (7, 1234, true));
    assert_eq!(
        (reply.queue_id, reply.queue_offset, &*reply.region, reply.trace_on),
        (0, 0, "DefaultRegion", Some(true))
    );
    assert_eq!(reply.offset_ids, record.offset_id().to_string());
    assert_eq!(Some(&*reply.transaction_id), record.property(key::UNIQUE_ID));
    assert_eq!(record.store_host().to_string(), **line.connection.address());
}

async fn sends_are_checked_against_the_brokers_limits(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let read_only = cluster.unique("t");
    cluster.put_topic_with(&read_only, &[BROKER_A], 1, |put| put.perm = perm::READ).await;
    let plain = || line.message("a", &[]);
    let to = |topic: &str| SendMessage { topic: topic.into(), ..plain() };
    let with = |name, value: &str| line.message("a", &[(name, value)]);
    let cases = [
        ("the largest body", line.message(vec![0; MAX_BODY], &[]), SUCCESS),
        ("a larger body", line.message(vec![0; MAX_BODY + 1], &[]), MESSAGE_ILLEGAL),
        ("no body", line.message("", &[]), SYSTEM_ERROR),
        ("large properties", with("p", &"x".repeat(32_600)), SUCCESS),
        ("no room for the broker's", with("p", &"x".repeat(32_760)), MESSAGE_ILLEGAL),
        ("any queue", SendMessage { queue_id: Some(-1), ..plain() }, SUCCESS),
        ("a missing queue", SendMessage { queue_id: Some(1), ..plain() }, INVALID_PARAMETER),
        ("no queue id", SendMessage { queue_id: None, ..plain() }, SYSTEM_ERROR),
        ("a read-only topic", to(&read_only), SUCCESS),
        ("an illegal name", to("a b"), INVALID_PARAMETER),
        ("a long name", to(&"t".repeat(128)), INVALID_PARAMETER),
        ("the broker's topic", to("SCHEDULE_TOPIC_XXXX"), NO_PERMISSION),
        ("no template", SendMessage { default_topic: line.topic.clone(), ..to("absent") }, TOPIC_NOT_EXIST),
        ("a wordy level", with(key::DELAY_LEVEL, "soon"), SYSTEM_ERROR),
        ("a wordy timer", with(key::TIMER_DELAY_MS, "soon"), MESSAGE_ILLEGAL),
        ("a timer over 3 days", with(key::TIMER_DELAY_SEC, "259300"), MESSAGE_ILLEGAL),
    ];
    assert_codes(&line, cases).await;
}

fn batch(line: &Line, header: &[(&str, &str)], messages: &[(Bytes, String)]) -> SendMessage {
    let mut writer = BatchWriter::new(Vec::new());
    for ((body, properties), flag) in messages.iter().zip(0..) {
        writer.push(flag, body, [properties.as_bytes()]);
    }
    SendMessage { batch: Some(true), ..line.message(writer.finish(Into::into).concat(), header) }
}

async fn a_batch_is_stored_as_it_is_with_consecutive_offsets(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    line.store("before", &[]).await;
    let messages = [("a".into(), encode(&[("TAGS", "eu")])), ("b".into(), encode(&[("DELAY", "18")]))];
    let send = batch(&line, &[("WAIT", "true")], &messages);
    let reply = line.ok(send.clone()).await;

    let stored = [line.read(&line.topic, 1).await, line.read(&line.topic, 2).await];
    assert_eq!(stored.each_ref().map(property_names), ["TAGS", "DELAY"]);
    assert_eq!(stored.each_ref().map(|record| record.flag()), [0, 1]);
    assert_eq!(reply.queue_offset, 1);
    assert_eq!(reply.offset_ids, stored.map(|record| record.offset_id().to_string()).join(","));

    let mut unmarked = SendMessage { batch: None, ..send.clone() }.to_request();
    unmarked.header.code = SendMessage::CODE_BATCH;
    line.exchange(unmarked).await;
    assert_eq!(line.read(&line.topic, 3).await.body(), send.body);
}

async fn batches_are_checked_against_the_brokers_limits(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let one = [("a".into(), String::new())];
    let plain = || batch(&line, &[], &one);
    let cases = [
        ("too large", batch(&line, &[], &[(vec![0; MAX_BODY].into(), String::new())]), SYSTEM_ERROR),
        ("large properties", batch(&line, &[], &[("a".into(), "x".repeat(40_000))]), SYSTEM_ERROR),
        ("cut short", SendMessage { body: plain().body.slice(..21), ..plain() }, SYSTEM_ERROR),
        ("delayed", batch(&line, &[("DELAY", "1")], &one), MESSAGE_ILLEGAL),
        (
            "prepared",
            SendMessage { sys_flag: Some(sys_flag::TRANSACTION_PREPARED), ..plain() },
            MESSAGE_ILLEGAL,
        ),
        ("retried", SendMessage { topic: names::retry_topic(&line.group), ..plain() }, MESSAGE_ILLEGAL),
    ];
    assert_codes(&line, cases).await;
    assert_eq!(line.store("first", &[]).await.queue_offset(), 0);
}
