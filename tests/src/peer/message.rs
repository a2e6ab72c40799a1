//! Messages as the peers take and report them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

/// A message for a peer to send.
#[derive(Clone, Debug, Serialize)]
pub struct Outgoing(Value);

impl Outgoing {
    pub fn new(body: impl AsRef<[u8]>) -> Self {
        Self(json!({ "body": STANDARD.encode(body) }))
    }

    pub fn tag(self, tag: &str) -> Self {
        self.with("tag", tag)
    }

    pub fn keys(self, keys: &[&str]) -> Self {
        self.with("keys", keys)
    }

    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.0["properties"][name] = value.into();
        self
    }

    pub fn to(self, broker: &str, queue: i32) -> Self {
        self.with("to", json!({ "broker": broker, "queue": queue }))
    }

    /// Sets any other member, such as `flag`, `delay_level` or `hash_key`.
    pub fn with(mut self, member: &str, value: impl Serialize) -> Self {
        self.0[member] = json!(value);
        self
    }
}

/// The gRPC peer's has only the id.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PeerReceipt {
    pub broker: String,
    pub queue: i32,
    pub offset: i64,
    pub msg_id: String,
    pub status: String,
}

/// A message that a peer received or looked up. Members that a peer does not report are empty.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PeerMessage {
    pub topic: String,
    #[serde(deserialize_with = "from_base64")]
    pub body: Vec<u8>,
    pub tag: Option<String>,
    pub keys: Vec<String>,
    /// RocketMQ's own as well as the user's.
    pub properties: BTreeMap<String, String>,
    pub message_group: Option<String>,
    pub lite_topic: Option<String>,
    pub priority: Option<i32>,
    pub flag: i32,
    pub broker: Option<String>,
    pub queue: i32,
    pub offset: i64,
    pub msg_id: String,
    pub offset_msg_id: String,
    pub sys_flag: i32,
    pub reconsume_times: i32,
    pub born_at_ms: i64,
    pub stored_at_ms: i64,
    pub received_at_ms: i64,
    /// Whether the peer's handler failed this delivery.
    pub failed: bool,
}

impl PeerMessage {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).expect("the body is text")
    }
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
