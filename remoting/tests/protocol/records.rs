use bytes::Bytes;
use liftmq_remoting::protocol::batch::{self, BatchWriter};
use liftmq_remoting::protocol::{DecodeError, Record, RecordParts, sys_flag};

use crate::samples::{JAVA_BATCH, JAVA_V4, JAVA_V6, hex};

fn java_parts(ip: &str) -> RecordParts<'static> {
    RecordParts {
        topic: "orders",
        queue_id: 3,
        flag: 7,
        queue_offset: 42,
        commit_log_offset: 8000,
        sys_flag: if ip.contains(':') { 0x30 } else { 0 },
        born_timestamp: 1_700_000_000_000,
        born_host: format!("{ip}:50000").parse().unwrap(),
        store_timestamp: 1_700_000_000_123,
        store_host: format!("{ip}:10911").parse().unwrap(),
        reconsume_times: 2,
        prepared_offset: 9,
        body: b"paid",
        properties: b"TAGS\x01eu\x02",
    }
}

fn decode(bytes: Vec<u8>) -> Result<Record, DecodeError> {
    Record::split_from(&mut bytes.into())
}

fn encode(parts: &RecordParts<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    parts.encode(&mut out);
    out
}

#[test]
fn records_of_both_host_widths_are_javas_byte_for_byte() {
    for (bytes, ip) in [(JAVA_V4, "10.0.0.1"), (JAVA_V6, "[::1]")] {
        let record = decode(hex(bytes)).unwrap();
        assert_eq!(record.parts(), java_parts(ip));
        assert!(record.crc_matches());
        assert_eq!(record.property("TAGS"), Some("eu"));
        assert_eq!(encode(&java_parts(ip)), hex(bytes));
    }
}

#[test]
fn the_second_magic_has_a_two_byte_topic_length() {
    let wide = JAVA_V4.replace("0000006d daa320a7", "0000006e daa320ab").replace(" 06 ", " 0006 ");
    assert_eq!(decode(hex(&wide)).unwrap().parts(), java_parts("10.0.0.1"));

    let topic = "%RETRY%".repeat(30);
    let bytes = encode(&RecordParts { topic: &topic, ..java_parts("10.0.0.1") });
    assert_eq!(bytes[4..8], hex("daa320ab"));
    assert_eq!(decode(bytes).unwrap().topic(), topic);
}

#[test]
fn records_are_views_of_their_reply() {
    let reply = Bytes::from([hex(JAVA_V6), hex(JAVA_V4)].concat());
    let mut rest = reply.clone();
    let records = [(); 2].map(|()| Record::split_from(&mut rest).unwrap());
    assert!(rest.is_empty());
    assert!(records.iter().all(|record| reply.as_ptr_range().contains(&record.shared_body().as_ptr())));
}

#[test]
fn a_flipped_body_bit_fails_the_crc() {
    assert!(!decode(hex(&JAVA_V4.replace("70616964", "70616965"))).unwrap().crc_matches());
}

#[test]
fn a_damaged_record_is_refused_and_left_in_place() {
    let damages = [
        ("daa320a7", "cbd43194"),
        ("0000006d", "ffffffff"),
        ("0000006d", "00000000"),
        ("0000006d", "0000006c"),
        ("0000006d", "0000006e"),
        ("00000004 7061", "7fffffff 7061"),
        ("00000004 7061", "80000000 7061"),
        (" 06 ", " ff "),
        (" 0008 ", " 8000 "),
    ];
    for (good, bad) in damages {
        let reply = Bytes::from([hex(&JAVA_V4.replace(good, bad)), hex(JAVA_V4)].concat());
        let mut rest = reply.clone();
        assert!(Record::split_from(&mut rest).is_err(), "{bad}");
        assert_eq!(rest, reply);
    }
}

#[test]
fn properties_that_are_not_utf8_are_read_lossily() {
    let mut reply = Bytes::from([hex(&JAVA_V4.replace("01657502", "0165ff02")), hex(JAVA_V4)].concat());
    assert_eq!(Record::split_from(&mut reply).unwrap().property("TAGS"), Some("e\u{FFFD}"));
    assert_eq!(reply, hex(JAVA_V4));
}

#[test]
fn a_batch_is_javas_byte_for_byte() {
    let mut writer = BatchWriter::new(Vec::new());
    writer.push(1, &"a".into(), [b"WAIT\x01true\x02", b"TAGS\x01eu\x02"]);
    writer.push(0, &"bc".into(), [b"KEYS\x01k\x02WAIT\x01true\x02"]);
    assert_eq!(writer.finish(Into::into).concat(), hex(JAVA_BATCH));
}

#[test]
fn a_lying_length_in_a_batch_is_refused() {
    let lies = [
        ("00000001 61", "7fffffff 61"),
        ("00000001 61", "ffffffff 61"),
        (" 0011 ", " 7fff "),
        (" 0011 ", " ffff "),
    ];
    for (good, bad) in lies {
        let result = batch::decode(&hex(&JAVA_BATCH.replace(good, bad)).into());
        assert!(matches!(result, Err(DecodeError::Truncated(_))), "{bad}: {result:?}");
    }
}

fn packed(topic: &str, body: &[u8]) -> Record {
    RecordParts { topic, sys_flag: sys_flag::PACKED_BATCH, body, ..java_parts("10.0.0.1") }
        .to_record()
        .unwrap()
}

#[test]
fn a_packed_batch_unpacks_into_consecutive_records() {
    let record = packed("orders", &hex(JAVA_BATCH));
    assert!(record.is_packed_batch());
    let records = record.unpack().unwrap();
    let seen: Vec<_> = records
        .iter()
        .map(|item| (item.queue_offset(), item.body(), item.flag(), item.property("TAGS")))
        .collect();
    assert_eq!(seen, [(42, &b"a"[..], 1, Some("eu")), (43, b"bc", 0, None)]);
    assert!(records.iter().all(|item| item.commit_log_offset() == 8000 && !item.is_packed_batch()));
    assert!(packed("orders", &hex(JAVA_BATCH)[..50]).unpack().is_err());
}

/// Each unpacked record repeats the topic, so a small reply could otherwise take gigabytes.
#[test]
fn a_packed_batch_cannot_multiply_itself() {
    let empty_messages = |count| vec![0; count * batch::OVERHEAD];
    for record in [
        packed(&"t".repeat(30_000), &empty_messages(100)),
        packed("t", &empty_messages(batch::MAX_MESSAGES + 1)),
    ] {
        assert!(matches!(record.unpack().map(|records| records.len()), Err(DecodeError::TooLarge { .. })));
    }
}
