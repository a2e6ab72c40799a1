//! What must hold of gRPC's framing and of the mock's proxy on any bytes. `fuzz/` runs these too.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use liftmq_nameserver_mock::MockCluster;
use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::command::{GroupConfig, PutGroup};
use liftmq_remoting::transport::{Dial, Endpoint, Handler, TcpDial};
use tokio::time::{Instant, timeout};

const PATHS: [&str; 13] = [
    TelemetryCommand::PATH,
    QueryRoute::PATH,
    QueryAssignment::PATH,
    Heartbeat::PATH,
    Terminate::PATH,
    SendMessage::PATH,
    EndTransaction::PATH,
    Recall::PATH,
    Receive::PATH,
    Ack::PATH,
    ChangeInvisible::PATH,
    DeadLetter::PATH,
    SyncLite::PATH,
];
/// In a step's first byte: its bytes are sent without a frame's prefix.
const UNFRAMED: u8 = 0x80;
const MAX_STEPS: usize = 16;
const TYPES: [&str; 6] = ["NORMAL", "FIFO", "DELAY", "TRANSACTION", "PRIORITY", "LITE"];
/// The time of day at which a seeded run begins.
const NOW: i64 = 1_800_000_000_000;

/// However a stream's bytes are cut, it gives the same messages and the same end.
pub fn grpc_frames(bytes: &[u8]) {
    fn read<M: prost::Message + Default>(bytes: &[u8], piece: usize) -> (Vec<Bytes>, Result<bool, String>) {
        let (mut deframer, mut messages) = (Deframer::default(), Vec::new());
        for piece in bytes.chunks(piece) {
            deframer.push(piece);
            while let Some(next) = deframer.pop::<M>().transpose() {
                match next {
                    Ok(message) => messages.push(frame(&message)),
                    Err(error) => return (messages, Err(error.to_string())),
                }
            }
        }
        (messages, Ok(deframer.is_empty()))
    }
    let piece = 1 + bytes.len() % 7;
    assert_eq!(read::<ReceivePart>(bytes, piece), read::<ReceivePart>(bytes, usize::MAX));
    assert_eq!(read::<TelemetryCommand>(bytes, piece), read::<TelemetryCommand>(bytes, usize::MAX));
    assert_eq!(read::<QueryRouteReply>(bytes, piece), read::<QueryRouteReply>(bytes, usize::MAX));
}

/// The bytes are a client's calls, each a choice of path, a length and a message. Every one gets its answer,
/// and the proxy still serves afterwards. Returns how many succeeded.
pub fn grpc_calls(mut bytes: &[u8]) -> usize {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    liftmq_remoting::simulation::seed(0);
    runtime.block_on(async {
        let (cluster, http) = connect().await;
        let mut succeeded = 0;
        for _ in 0..MAX_STEPS {
            let Some((&[choice, len], rest)) = bytes.split_first_chunk() else { break };
            let message;
            (message, bytes) = rest.split_at(rest.len().min(len.into()));
            let prefix = [0, 0, 0, 0, message.len() as u8];
            let framed = [if choice & UNFRAMED == 0 { &prefix[..] } else { &[] }, message].concat();
            let status =
                call(&http, PATHS[usize::from(choice & !UNFRAMED) % PATHS.len()], framed.into()).await;
            succeeded += usize::from(status == Some(status::OK));
        }
        tokio::time::sleep(Duration::from_secs(61)).await;
        let query = QueryRoute { topic: named("NORMAL"), endpoints: None };
        assert_eq!(call(&http, QueryRoute::PATH, frame(&query)).await, Some(status::OK));
        cluster.shutdown().await;
        succeeded
    })
}

async fn connect() -> (MockCluster, SendRequest<Bytes>) {
    struct Deaf;
    impl Handler for Deaf {}
    let cluster =
        MockCluster::builder().in_memory(true).brokers(1).port(9876).broker_port(10911).proxy_port(8081);
    let cluster = cluster.start().await.unwrap();
    TYPES.iter().for_each(|kind| cluster.create_topic_of(kind, kind, 1));
    let others = [("attributes".into(), serde_json::json!({ "+lite.bind.topic": "LITE" }))].into();
    let put =
        PutGroup { config: GroupConfig { group_name: "lite".into(), others, ..GroupConfig::default() } };
    let broker = Endpoint::new(Arc::new(Deaf)).connect(Arc::new(TcpDial), "127.0.0.1:10911".into());
    broker.call(&put, Instant::now() + Duration::from_secs(1)).await.unwrap();
    let (http, connection) =
        h2::client::handshake(TcpDial.dial("127.0.0.1:8081").await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    (cluster, http)
}

/// The status in the reply, if the call has one.
async fn call(http: &SendRequest<Bytes>, path: &str, framed: Bytes) -> Option<i32> {
    let request = http::Request::post(format!("http://proxy{path}")).header("grpc-timeout", "30S");
    let request =
        request.header(header::CLIENT_ID, "fuzz").header(header::LANGUAGE, "RUST").body(()).unwrap();
    let (response, mut out) = http.clone().ready().await.unwrap().send_request(request, false).unwrap();
    out.send_data(framed, true).unwrap();
    let reply = async {
        let (mut body, mut deframer) = (response.await.unwrap().into_body(), Deframer::default());
        while let Some(piece) = body.data().await.transpose().unwrap() {
            body.flow_control().release_capacity(piece.len()).unwrap();
            deframer.push(&piece);
        }
        Some(deframer.pop::<StatusReply>().unwrap()?.status?.code)
    };
    timeout(Duration::from_secs(29), reply).await.expect("the call ends before its deadline")
}

fn named(name: &str) -> Option<Resource> {
    Some(Resource { name: name.into(), ..Resource::default() })
}

fn step<C: Call>(call: C) -> Vec<u8> {
    let choice = PATHS.iter().position(|path| *path == C::PATH).unwrap() as u8;
    [vec![choice, call.encoded_len().try_into().unwrap()], call.encode_to_vec()].concat()
}

fn message(topic: &str, amend: impl FnOnce(&mut SystemProperties)) -> Message {
    let mut system =
        SystemProperties { message_id: "id".into(), tag: Some("eu".into()), ..Default::default() };
    amend(&mut system);
    let user_properties = [("n".into(), "5".into())].into();
    Message { topic: named(topic), user_properties, system_properties: Some(system), body: "paid".into() }
}

pub fn frame_samples() -> Vec<Vec<u8>> {
    let part = ReceivePart { message: Some(message("NORMAL", |_| {})), ..Default::default() };
    let command = TelemetryCommand { settings: Some(Settings::default()), ..Default::default() };
    vec![[frame(&part), frame(&Status::new(status::OK, "OK"))].concat(), frame(&command).into()]
}

/// Conversations, each a list of steps that succeed.
pub fn call_samples() -> Vec<Vec<Vec<u8>>> {
    let send = |messages| step(SendMessage { messages });
    let announce = |settings| step(TelemetryCommand { settings: Some(settings), ..Default::default() });
    let producer = vec![
        announce(Settings {
            client_type: Some(ClientType::Producer as i32),
            publishing: Some(Publishing {
                topics: named("TRANSACTION").into_iter().collect(),
                ..Default::default()
            }),
            ..Settings::default()
        }),
        step(Heartbeat::default()),
        send(vec![message("NORMAL", |_| {}); 2]),
        send(vec![message("FIFO", |own| own.message_group = Some("k".into()))]),
        send(vec![message("PRIORITY", |own| own.priority = Some(1))]),
        send(vec![message("DELAY", |own| own.deliver_at = Some(Time::from_millis(NOW + 9000)))]),
        send(vec![message("TRANSACTION", |own| own.set_message_type(MessageType::Transaction))]),
        step(EndTransaction {
            topic: named("TRANSACTION"),
            transaction_id: "id".into(),
            resolution: 1,
            ..Default::default()
        }),
    ];
    let consumer = |kind: ClientType, group_name, topic_name, lite_topic: Option<String>, revive_queue| {
        let (group, topic) = (|| named(group_name), || named(topic_name));
        let subscriptions = vec![SubscriptionEntry { topic: topic(), expression: None }];
        let subscription = Some(Subscription { group: group(), subscriptions, ..Default::default() });
        let receipt_handle = format!("0 {NOW} 60000 {revive_queue} 0 broker-a 0 1 1");
        let mut steps = vec![
            announce(Settings { client_type: Some(kind as i32), subscription, ..Settings::default() }),
            step(QueryAssignment { topic: topic(), group: group(), endpoints: None }),
        ];
        let subscribe = |name| {
            step(SyncLite { topic: topic(), group: group(), lite_topics: vec![name], ..Default::default() })
        };
        steps.extend(lite_topic.clone().map(subscribe));
        steps.extend(
            [(); 2].map(|()| send(vec![message(topic_name, |own| own.lite_topic = lite_topic.clone())])),
        );
        let queue = Some(MessageQueue { topic: topic(), ..Default::default() });
        let filter = Some(FilterExpression { filter_type: 1, expression: "eu || us".into() });
        let entries = vec![AckEntry {
            receipt_handle: receipt_handle.clone(),
            lite_topic: lite_topic.clone(),
            ..Default::default()
        }];
        steps.extend([
            step(Receive {
                group: group(),
                queue,
                filter,
                batch_size: 32,
                auto_renew: true,
                ..Default::default()
            }),
            step(ChangeInvisible {
                group: group(),
                topic: topic(),
                receipt_handle,
                lite_topic,
                ..Default::default()
            }),
            step(Ack { group: group(), topic: topic(), entries }),
            step(Terminate { group: group() }),
        ]);
        steps
    };
    vec![
        producer,
        consumer(ClientType::PushConsumer, "plain", "NORMAL", None, 0),
        consumer(ClientType::LitePushConsumer, "lite", "LITE", Some("chat".into()), 999),
    ]
}
