//! What must hold of each decoder on any bytes. The property tests and `fuzz/` both run these.

use bytes::Bytes;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::pop::{Checkpoint, PopInfo, lite_leases};
use liftmq_remoting::protocol::{Frame, Header, Record, RecordParts, batch, fastjson, properties};
use liftmq_remoting::transport::Address;
use serde_json::Value;

use crate::samples::*;

const BODY_LIMIT: usize = 10_000;

/// Its name, its check, and valid inputs to start from.
pub type Decoder = (&'static str, fn(&[u8]), Vec<Vec<u8>>);

pub fn all() -> [Decoder; 8] {
    let texts = |texts: &[&str]| texts.iter().map(|text| text.as_bytes().to_vec()).collect::<Vec<_>>();
    let requests = [Pull::default().to_request(), SendMessage::default().to_request()];
    let mut binary = requests.iter().map(encoded).collect::<Vec<_>>();
    binary.push(hex(JAVA_BINARY));
    let mut bodies = texts(&[BARE_KEYS, OBJECT_KEYS]);
    let with_bodies = [
        Heartbeat::default().to_request(),
        LockQueues::default().to_request(),
        PutGroup::default().to_request(),
    ];
    bodies.extend(with_bodies.map(|frame| frame.body.to_vec()));
    let packed = stored(0xC0, &hex(JAVA_BATCH));
    let mut records = vec![hex(JAVA_V4), [hex(JAVA_V6), hex(JAVA_V4)].concat(), packed];
    records
        .extend(CODECS.iter().zip(JAVA_COMPRESSED).map(|(codec, body)| stored(codec.sys_flag(), &hex(body))));
    let receipts = [
        "4 1700000000000 60000 3 0 broker-a 1 5",
        "0 1 7;1 qo2%9 3",
        "7F00000100002A9F0000000000001F40",
        "[fe80::1%eth0]:10911",
    ];
    [
        ("frames", frames, vec![binary.concat(), json_frame(JAVA_JSON, "hi")]),
        ("binary_header", binary_header, binary.iter().map(|frame| frame[8..].to_vec()).collect()),
        ("json_header", json_header, texts(&[JAVA_JSON])),
        ("json_body", json_body, bodies),
        ("records", self::records, records),
        ("batches", batches, vec![hex(JAVA_BATCH)]),
        ("properties", self::properties, texts(&["TAGS\x01eu\x02KEYS\x01é\x02TAGS\x01us"])),
        ("checkpoints", checkpoints, texts(&receipts)),
    ]
}

fn encoded(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

fn stored(sys_flag: i32, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    RecordParts { sys_flag, body, ..RecordParts::default() }.encode(&mut bytes);
    bytes
}

macro_rules! read_as_each {
    ($frame:expr, $($command:ty)*) => {$(
        let _ = <$command>::read($frame);
        let _ = <$command as Command>::Reply::read($frame);
    )*};
}

fn read_as_every_command(frame: &Frame) {
    read_as_each! { frame,
        GetRoute GetClusterInfo ListTopics DeleteRoute SendMessage EndTransaction RecallMessage Pull SendBack
        QueryOffset CommitOffset SearchOffset GetMaxOffset GetMinOffset Heartbeat Unregister GetMembers
        CheckSubscription LockQueues UnlockQueues Pop Ack BatchAck ChangeInvisibleTime PutTopic DeleteTopic
        PutGroup DeleteGroup GetTopicConfig GetTopicConfigs GetGroupConfigs GetBrokerConfig GetRuntimeInfo
        GetTopicStats GetGroupConnections GetConsumeStats GetTopicGroups ResetOffsets QueryByKey ViewMessage
        SyncLiteTopics PopLite FindLiteBacklog LiteTopicTaken
        CheckTransaction MembersChanged AdoptOffsets GetConsumerStatus GetRunningInfo ConsumeDirectly PushReply
        CreateUser ListUsers PutAcl ListAcls PutAccount ListAccounts GetHaStatus GetControllerLeader GetSyncState
        GetProducerConnections GetProducers GetDelayOffsets GetRequestModes
    }
}

/// A stream of frames, each of which survives being written again.
pub fn frames(bytes: &[u8]) {
    let mut rest = bytes;
    while let Some((prefix, after)) = rest.split_first_chunk()
        && let Ok(len) = Frame::length(*prefix)
        && let Some((one, after)) = after.split_at_checked(len)
        && let Ok(frame) = Frame::decode(Bytes::copy_from_slice(one))
    {
        let again = encoded(&frame);
        assert!(again.len() <= frame.header.size_bound() + frame.body.len());
        assert_eq!(Frame::decode(Bytes::from(again).slice(4..)), Ok(frame));
        rest = after;
    }
}

fn header(encoding: u32, bytes: &[u8]) -> Option<Header> {
    let mark = (encoding << 24 | bytes.len() as u32).to_be_bytes();
    Header::decode(&[&mark, bytes].concat()).ok().map(|(header, _)| header)
}

pub fn binary_header(bytes: &[u8]) {
    if let Some(header) = header(1, bytes) {
        header.fields.iter().for_each(|(key, _)| _ = header.fields.get(key));
        read_as_every_command(&Frame { header, body: Bytes::new() });
    }
}

/// The short cut agrees with the general parser, which a leading space calls for.
pub fn json_header(bytes: &[u8]) {
    let (quick, general) = (header(0, bytes), header(0, &[b" ", bytes].concat()));
    assert!(general.is_none() || quick == general, "{quick:?} is not {general:?}");
    if let Some(header) = quick {
        read_as_every_command(&Frame { header, body: Bytes::new() });
    }
}

/// Standard JSON is read as `serde_json` reads it, but for references and deep nesting.
pub fn json_body(bytes: &[u8]) {
    match (serde_json::from_slice::<Value>(bytes), fastjson::from_slice::<Value>(bytes)) {
        (Ok(standard), Ok(ours)) => assert_eq!(ours, standard),
        (Ok(_), Err(error)) => {
            let error = error.to_string();
            assert!(error.contains("`$ref`") || error.contains("nesting"), "{error}");
        }
        (Err(_), _) => {}
    }
    let body = Bytes::copy_from_slice(bytes);
    read_as_every_command(&Frame { body, ..AdoptOffsets::default().to_request() });
}

/// A pull's reply: records, their packed batches, and their compressed bodies.
pub fn records(bytes: &[u8]) {
    let mut rest = Bytes::copy_from_slice(bytes);
    let _ = lite_leases(&PopLiteReply { records: rest.clone(), ..PopLiteReply::default() }, "broker-a");
    while let Ok(record) = Record::split_from(&mut rest) {
        assert!(str::from_utf8(record.parts().properties).is_ok());
        let _ = (record.crc_matches(), record.offset_id().to_string());
        assert!(record.unpack().unwrap_or_default().len() * batch::OVERHEAD <= record.body().len());
        if let Ok(Some(codec)) = Codec::of(record.sys_flag()) {
            assert!(codec.decompress(record.body(), BODY_LIMIT).unwrap_or_default().len() <= BODY_LIMIT);
        }
    }
}

/// Every byte of a batch is accounted for.
pub fn batches(bytes: &[u8]) {
    if let Ok(items) = batch::decode(&Bytes::copy_from_slice(bytes)) {
        let sizes = items.iter().map(|item| batch::OVERHEAD + item.body.len() + item.properties.len());
        assert_eq!(sizes.sum::<usize>(), bytes.len());
    }
}

/// Looking a name up agrees with listing, and setting one property disturbs no other.
pub fn properties(bytes: &[u8]) {
    let _ = (properties::get(bytes, "TAGS"), properties::iter(bytes).count());
    let text = String::from_utf8_lossy(bytes);
    let mut changed = text.to_string();
    properties::set(&mut changed, "TAGS", "new");
    assert_eq!(properties::get(changed.as_bytes(), "TAGS"), Some("new"));
    for (name, _) in properties::iter(text.as_bytes()).take(4) {
        let last =
            properties::iter(text.as_bytes()).rfind(|(other, _)| *other == name).map(|(_, value)| value);
        assert_eq!(properties::get(text.as_bytes(), name), last);
        assert!(name == "TAGS" || properties::get(changed.as_bytes(), name) == last);
    }
}

/// POP's checkpoints and offset tables, and the other short texts that servers send.
pub fn checkpoints(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).into_owned();
    if let Ok(checkpoint) = text.parse::<Checkpoint>() {
        assert_eq!(checkpoint.to_string().parse(), Ok(checkpoint));
    }
    let _ = (text.parse::<OffsetId>(), text.parse::<Address>());
    let _ = PopInfo::parse(&PopReply { start_offsets: text.clone(), ..PopReply::default() });
    let _ = PopInfo::parse(&PopReply { order_counts: text, ..PopReply::default() });
}
