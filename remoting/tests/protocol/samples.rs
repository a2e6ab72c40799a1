//! Bytes as Apache writes them.

use liftmq_remoting::protocol::compression::Codec;

/// From `RemotingCommand.encode` in 5.5.0.
pub const JAVA_BINARY: &str = "0000002f 01000029 0011 00 0201 00000102 00000001 00000003 6ec3a9
    00000011 0005 746f706963 00000006 e8aea2e58d95 6869";
pub const JAVA_JSON: &str = r#"{"code":17,"extFields":{"topic":"订单"},"flag":1,"language":"JAVA","opaque":258,"remark":"né","serializeTypeCurrentRPC":"JSON","version":513}"#;

/// These three are from `MessageDecoder` in 5.5.0.
pub const JAVA_V4: &str = "0000006d daa320a7 7d8eab38 00000003 00000007 000000000000002a 0000000000001f40
    00000000 0000018bcfe56800 0a000001 0000c350 0000018bcfe5687b 0a000001 00002a9f 00000002
    0000000000000009 00000004 70616964 06 6f7264657273 0008 5441475301657502";
pub const JAVA_V6: &str = "00000085 daa320a7 7d8eab38 00000003 00000007 000000000000002a 0000000000001f40
    00000030 0000018bcfe56800 00000000000000000000000000000001 0000c350
    0000018bcfe5687b 00000000000000000000000000000001 00002a9f 00000002
    0000000000000009 00000004 70616964 06 6f7264657273 0008 5441475301657502";
pub const JAVA_BATCH: &str =
    "00000029 00000000 00000000 00000001 00000001 61 0012 574149540174727565025441475301657502
    00000029 00000000 00000000 00000000 00000002 6263 0011 4b455953016b0257414954017472756502";

pub const CODECS: [Codec; 3] = [Codec::Zlib, Codec::Lz4, Codec::Zstd];

/// `RocketMQ ` a thousand times, from the compressors of the 5.5.0 Java client, in the order of [`CODECS`].
pub const JAVA_COMPRESSED: [&str; 3] = [
    "785eedc6310d00200c00302b33c4b159205c1c7be63ff820edd5ea7dcfac8c1211111111111111111111111111111111f9370f8bd14d25",
    "04224d18607073360000009f526f636b65744d51200900ffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff2a5065744d512000000000",
    "28b52ffd00588c000048526f636b65744d512001001c837c3902010000",
];

pub const BARE_KEYS: &str = r#"{"brokerDatas":[{"brokerAddrs":{0:"10.0.0.1:10911", 1 :"::1:10921"},"brokerName":"a","cluster":"c","enableActingMaster":false}],"filterServerTable":{},"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":4,"topicSysFlag":0,"writeQueueNums":4}]}"#;
pub const OBJECT_KEYS: &str = r#"{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"t"}:42,{"brokerName":"b:\"}","queueId":1,"topic":"t"}:-1}}"#;

pub fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

pub fn json_frame(header: &str, body: &str) -> Vec<u8> {
    let lengths = [4 + header.len() + body.len(), header.len()].map(|len| (len as u32).to_be_bytes());
    [lengths.as_flattened(), header.as_bytes(), body.as_bytes()].concat()
}
