//! Nothing that a client sends may bring a server down.

use std::time::Duration;

use liftmq_nameserver_mock::MockCluster;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, code as rc};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::Instant;

use crate::client::*;

const NUMBERS: &[&str] =
    &["0", "1", "-1", "33", "2147483647", "-2147483648", "9223372036854775807", "-9223372036854775808"];
const TEXTS: &[&str] = &["", "true", "é", "%RETRY%billing", "RMQ_SYS_TRANS_HALF_TOPIC", "SQL92", "+é=", "{}"];
const PROPERTIES: &[&str] = &[
    "DELAY",
    "TIMER_DELAY_SEC",
    "TIMER_DELIVER_MS",
    "CHECK_IMMUNITY_TIME_IN_SECONDS",
    "TRANSACTION_CHECK_TIMES",
    "REAL_QID",
    "_SYS_MSG_PRIORITY_",
];

/// One of each request, valid enough to get past the first checks.
fn requests(property: &str, number: &str) -> Vec<Frame> {
    macro_rules! of_group {
        ($command:ident { $($member:ident: $value:expr),* }) => {
            $command { group: GROUP.into(), topic: TOPIC.into(), $($member: $value,)* ..Default::default() }.to_request()
        };
    }
    let checkpoint = |revive_queue| format!("0 {number} {number} {revive_queue} 0 broker-a 0 0");
    let (group, topic) = (|| GROUP.to_owned(), || TOPIC.to_owned());
    let range = AckRange {
        group: group(),
        topic: topic(),
        source: "0".into(),
        bits: "/w==".into(),
        ..Default::default()
    };
    let acks = vec![AckRange { start: number.parse().unwrap(), ..range }];
    vec![
        message("a", &[(property, number)]).to_request(),
        message("a", &[("TRAN_MSG", "true"), ("PGROUP", GROUP), (property, number)]).to_request(),
        SendMessage { batch: Some(true), ..message(&"\0".repeat(22), &[(property, number)]) }.to_request(),
        of_group!(EndTransaction { decision: 8 }),
        of_group!(RecallMessage { handle: "djEgb3JkZXJzIGJyb2tlci1hIDEgeA==".into() }),
        of_group!(Pull { sys_flag: 7, subscription: "a".into(), expression_type: "TAG".into() }),
        of_group!(Pop { max_messages: 1 }),
        of_group!(Pop { max_messages: 1, ordered: true }),
        of_group!(Ack { checkpoint: checkpoint(0) }),
        of_group!(Ack { checkpoint: checkpoint(999) }),
        of_group!(ChangeInvisibleTime { checkpoint: checkpoint(0) }),
        of_group!(ChangeInvisibleTime { checkpoint: checkpoint(999) }),
        of_group!(CommitOffset {}),
        of_group!(ResetOffsets { queue_id: Some(0), offset: Some(0) }),
        GetConsumeStats { group: group(), topic: topic() }.to_request(),
        BatchAck { batch: AckBatch { acks, ..AckBatch::default() }, ..BatchAck::default() }.to_request(),
        SendBack {
            group: group(),
            origin_topic: topic(),
            max_reconsume_times: Some(1),
            ..Default::default()
        }
        .to_request(),
        SearchOffset { topic: topic(), ..Default::default() }.to_request(),
        QueryByKey { topic: topic(), key: "k".into(), ..Default::default() }.to_request(),
        PutTopic {
            topic: topic(),
            read_queues: 1,
            write_queues: 1,
            perm: 6,
            attributes: "+a=b".into(),
            ..Default::default()
        }
        .to_request(),
        GetTopicStats { topic: topic() }.to_request(),
        ViewMessage::default().to_request(),
        heartbeat("member").to_request(),
    ]
}

/// A request with some of its fields replaced by extreme values, or its body cut short.
fn damaged_request() -> impl Strategy<Value = Frame> {
    let value = prop_oneof![3 => select(NUMBERS), 1 => select(TEXTS)];
    let edits = prop::collection::vec((any::<prop::sample::Index>(), value), 0..3);
    let request =
        (select(PROPERTIES), select(NUMBERS)).prop_flat_map(|(p, number)| select(requests(p, number)));
    (request, edits, prop::option::weighted(0.1, 0..40_usize)).prop_map(|(mut request, edits, cut)| {
        let names: Vec<_> = request.header.fields.iter().map(|(name, _)| name.to_owned()).collect();
        for (index, value) in edits.into_iter().filter(|_| !names.is_empty()) {
            request.header.fields.set(&names[index.index(names.len())], value);
        }
        request.body.truncate(cut.unwrap_or(usize::MAX));
        request.header.mark_oneway();
        request
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(9876),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::with_cases(60)
    })]

    #[test]
    fn a_broker_outlives_any_requests(requests in prop::collection::vec(damaged_request(), 150)) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let (cluster, client) = start(MockCluster::builder().brokers(1).retention(5000)).await;
            for round in requests.chunks(30) {
                round.iter().for_each(|request| client.0.oneway(request.clone(), Instant::now() + PATIENCE));
                // A panic would have closed the connection.
                assert_eq!(code(client.call(GetMinOffset::default()).await), rc::SUCCESS);
                cluster.advance_clock(Duration::from_secs(3600));
                assert!(cluster.lag(GROUP, TOPIC) <= cluster.messages(TOPIC).len() as u64);
            }
        });
    }
}

#[tokio::test]
async fn bytes_that_are_no_frame_close_only_their_connection() {
    let (cluster, client) = start(MockCluster::builder()).await;
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\0\0\0\x05\0\0\0\x01{", b"\0\0\0\x04\x01\xFF\xFF\xFF"] {
        let mut socket = TcpStream::connect(cluster.broker("broker-a").address()).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        assert_eq!(socket.read(&mut [0]).await.unwrap_or(0), 0);
    }
    client.send("unharmed").await.unwrap();
}

#[tokio::test]
async fn too_many_queues_are_refused_with_the_limit() {
    let (_cluster, client) = start(MockCluster::builder()).await;
    let put = PutTopic { topic: TOPIC.into(), read_queues: 4097, ..PutTopic::default() };
    assert!(client.call(put).await.unwrap_err().to_string().contains("from 0 to 4096 queues"));
}
