use liftmq_remoting::protocol::command::{OffsetTable, TopicRoute, TopicStats};
use liftmq_remoting::protocol::fastjson::{
    MAX_CONTAINERS, MAX_DEPTH, from_slice, to_vec, to_vec_with_bare_keys,
};
use liftmq_remoting::protocol::{DecodeError, MessageQueue, QueueMap};
use serde_json::Value;

use crate::samples::{BARE_KEYS, OBJECT_KEYS};

const PAIRS: &str = r#"{"offsetTable":[[{"brokerName":"a","queueId":0,"topic":"t"},42],[{"brokerName":"b:\"}","queueId":1,"topic":"t"},-1]]}"#;

fn offsets() -> OffsetTable {
    let queue =
        |broker: &str, queue_id| MessageQueue { topic: "t".into(), broker_name: broker.into(), queue_id };
    OffsetTable { offset_table: QueueMap(vec![(queue("a", 0), 42), (queue("b:\"}", 1), -1)]) }
}

#[test]
fn integer_keys_are_read_bare_or_quoted() {
    let route: TopicRoute = from_slice(BARE_KEYS.as_bytes()).unwrap();
    let addresses = [(0, "10.0.0.1:10911".to_owned()), (1, "::1:10921".to_owned())];
    assert_eq!(route.broker_datas[0].broker_addrs, addresses.into());

    let (quoted, bare) = (to_vec(&route), to_vec_with_bare_keys(&route));
    assert_eq!(serde_json::from_slice::<TopicRoute>(&quoted).unwrap(), route);
    assert!(str::from_utf8(&bare).unwrap().contains(r#"{0:"10.0.0.1:10911",1:"#));
    assert_eq!([from_slice(&quoted), from_slice(&bare)], [Ok(route.clone()), Ok(route)]);
}

#[test]
fn queue_maps_are_read_from_object_keys_or_pairs() {
    assert_eq!(from_slice(OBJECT_KEYS.as_bytes()), Ok(offsets()));
    assert_eq!(from_slice(PAIRS.as_bytes()), Ok(offsets()));
}

#[test]
fn queue_maps_are_written_with_object_keys() {
    let expected = r#"{"offsetTable":{{"topic":"t","brokerName":"a","queueId":0}:42,{"topic":"t","brokerName":"b:\"}","queueId":1}:-1}}"#;
    assert_eq!(str::from_utf8(&to_vec(&offsets())).unwrap(), expected);
}

#[test]
fn object_keys_may_have_object_values() {
    let text = r#"{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"t"}:{"maxOffset":9,"minOffset":2}},"topicPutTps":0.0}"#;
    let stats: TopicStats = from_slice(text.as_bytes()).unwrap();
    assert_eq!((stats.offset_table.0[0].1.min_offset, stats.offset_table.0[0].1.max_offset), (2, 9));
}

#[test]
fn a_body_cut_anywhere_is_refused() {
    for text in [OBJECT_KEYS, PAIRS] {
        for len in 0..text.len() {
            assert!(from_slice::<OffsetTable>(&text.as_bytes()[..len]).is_err(), "{}", &text[..len]);
        }
    }
    assert!(from_slice::<OffsetTable>(b"{}").is_err());
}

#[test]
fn a_reference_is_refused_rather_than_read_as_empty() {
    let error = from_slice::<TopicRoute>(br#"{"brokerDatas":[{"$ref":"$.other[0]"}]}"#).unwrap_err();
    assert!(error.to_string().contains("`$ref`"), "{error}");
}

#[test]
fn oddities_inside_strings_stay_text() {
    let text = br#"{"a":"$ref","b":"{0:1,{2:3}:4}\\","c":["$ref",1,{"d":-2}]}"#;
    assert_eq!(from_slice::<Value>(text).unwrap(), serde_json::from_slice::<Value>(text).unwrap());
}

#[test]
fn nesting_is_limited() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(from_slice::<Value>(nested(MAX_DEPTH).as_bytes()).is_ok());
    for depth in [MAX_DEPTH + 1, 1_000_000] {
        let result = from_slice::<Value>(nested(depth).as_bytes());
        assert!(matches!(result, Err(DecodeError::TooLarge { limit: MAX_DEPTH, .. })));
    }
    let deep_key = format!(r#"{{"offsetTable":{{{}{}:1}}}}"#, "{".repeat(100_000), "}".repeat(100_000));
    assert!(from_slice::<OffsetTable>(deep_key.as_bytes()).is_err());
}

#[test]
fn the_number_of_arrays_and_objects_is_limited() {
    let containers = |count: usize| format!("[{}0]", "{},".repeat(count - 1));
    assert!(from_slice::<Value>(containers(MAX_CONTAINERS).as_bytes()).is_ok());
    let result = from_slice::<Value>(containers(MAX_CONTAINERS + 1).as_bytes());
    assert!(matches!(result, Err(DecodeError::TooLarge { limit: MAX_CONTAINERS, .. })));
}
