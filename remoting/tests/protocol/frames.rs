use bytes::Bytes;
use liftmq_remoting::protocol::command::{Command, Pop, QueryOffset, SendMessage, Wire};
use liftmq_remoting::protocol::{DecodeError, Encoding, Frame, Header, MAX_FRAME_SIZE};

use crate::samples::{JAVA_BINARY, JAVA_JSON, hex, json_frame};

fn java_frame(encoding: Encoding) -> Frame {
    let fields = [("topic", "订单")].into_iter().collect();
    let header = Header {
        encoding,
        code: 17,
        language: 0,
        version: 513,
        opaque: 258,
        flag: 1,
        remark: "né".into(),
        fields,
    };
    Frame { header, body: "hi".into() }
}

pub fn encode(frame: &Frame) -> Vec<u8> {
    let mut out = Vec::new();
    frame.encode(&mut out);
    out
}

pub fn decode(bytes: &[u8]) -> Result<Frame, DecodeError> {
    Frame::decode(Bytes::copy_from_slice(&bytes[4..]))
}

#[test]
fn binary_header_is_javas_byte_for_byte() {
    assert_eq!(decode(&hex(JAVA_BINARY)), Ok(java_frame(Encoding::Binary)));
    assert_eq!(encode(&java_frame(Encoding::Binary)), hex(JAVA_BINARY));
}

#[test]
fn json_header_is_javas() {
    assert_eq!(decode(&json_frame(JAVA_JSON, "hi")), Ok(java_frame(Encoding::Json)));
    assert_eq!(encode(&java_frame(Encoding::Json)), json_frame(JAVA_JSON, "hi"));
}

#[test]
fn json_header_may_have_nulls_escapes_and_an_unknown_language() {
    let text =
        r#"{"code":0,"remark":null,"language":"ZIG","new":[{}],"extFields":{"a":null,"i":"k\u0001v\u0002"}}"#;
    let header = decode(&json_frame(text, "")).unwrap().header;
    assert_eq!(header.fields.iter().collect::<Vec<_>>(), [("i", "k\u{1}v\u{2}")]);
    assert_eq!((header.language_name(), header.remark.as_str()), ("OTHER", ""));
}

#[test]
fn codes_too_wide_for_the_binary_header_go_as_json() {
    let header = decode(&encode(&Pop::default().to_request())).unwrap().header;
    assert_eq!((header.code, header.encoding), (200_050, Encoding::Json));
}

#[test]
fn empty_fields_are_left_out() {
    let fields = QueryOffset { group: "g".into(), ..QueryOffset::default() }.to_request().header.fields;
    assert_eq!(fields.iter().collect::<Vec<_>>(), [("consumerGroup", "g"), ("queueId", "0")]);
}

#[test]
fn sends_are_read_under_letters_and_long_names() {
    for fields in [[("b", "orders"), ("d", "4")], [("topic", "orders"), ("defaultTopicQueueNums", "4")]] {
        let mut frame = Frame::new(SendMessage::CODE);
        frame.header.fields = fields.into_iter().collect();
        let send = SendMessage::read(&frame).unwrap();
        assert_eq!((send.topic.as_str(), send.default_queue_count), ("orders", 4));
    }
}

#[test]
fn a_missing_or_malformed_field_is_named() {
    let mut frame = Frame::new(QueryOffset::CODE);
    assert_eq!(QueryOffset::read(&frame), Err(DecodeError::MissingField("queueId")));
    frame.header.fields.push("queueId", "seven");
    assert!(QueryOffset::read(&frame).unwrap_err().to_string().contains(r#"queueId="seven""#));
}

#[test]
fn the_frame_limit_counts_the_prefix() {
    let length = |len: usize| Frame::length((len as u32).to_be_bytes());
    assert_eq!(length(MAX_FRAME_SIZE - 4), Ok(MAX_FRAME_SIZE - 4));
    for len in [MAX_FRAME_SIZE - 3, i32::MAX as usize, u32::MAX as usize] {
        assert!(matches!(length(len), Err(DecodeError::TooLarge { limit: MAX_FRAME_SIZE, .. })));
    }
}

#[test]
fn every_lying_length_is_refused() {
    let lengths = [("header", 5, 3), ("remark", 21, 4), ("fields", 28, 4), ("key", 32, 2), ("value", 39, 4)];
    for (what, at, width) in lengths {
        for first_byte in [0x7F, 0xFF] {
            let mut bytes = hex(JAVA_BINARY);
            bytes[at..at + width].fill(0xFF);
            bytes[at] = first_byte;
            assert!(matches!(decode(&bytes), Err(DecodeError::Truncated(_))), "{what}");
        }
    }
}

#[test]
fn a_header_cut_anywhere_is_refused() {
    for bytes in [hex(JAVA_BINARY), json_frame(JAVA_JSON, "hi")] {
        for len in 4..bytes.len() - "hi".len() {
            assert!(decode(&bytes[..len]).is_err(), "{len} bytes");
        }
    }
}

#[test]
fn an_unknown_encoding_is_refused() {
    let mut bytes = hex(JAVA_BINARY);
    bytes[4] = 2;
    assert_eq!(decode(&bytes).unwrap_err().to_string(), "invalid header encoding: 2");
}

#[test]
fn nesting_in_a_json_header_uses_no_stack() {
    let nested = "[".repeat(200_000) + &"]".repeat(200_000);
    let header = |member: &str| decode(&json_frame(&format!(r#"{{"code":7,{member}}}"#), ""));
    assert_eq!(header(&format!(r#""unknown":{nested}"#)).unwrap().header.code, 7);
    assert!(header(&format!(r#""extFields":{{"a":{nested}}}"#)).is_err());
}
