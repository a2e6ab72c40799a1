//! Messages between liftmq and Apache's Java and Go clients.

mod batching;
mod fields;
mod from_java;
mod over_grpc;
mod to_java;
mod with_go;

use std::collections::BTreeMap;

use liftmq_tests::producing::noise;

/// A message as an application sees it, in any language.
#[derive(Clone, PartialEq)]
struct Sample {
    body: Vec<u8>,
    tag: Option<String>,
    keys: Vec<String>,
    properties: BTreeMap<String, String>,
}

impl std::fmt::Debug for Sample {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes, {:?}, {:?}, {:?}", self.body.len(), self.tag, self.keys, self.properties)
    }
}

impl Sample {
    fn new(body: impl Into<Vec<u8>>) -> Self {
        let properties = [("货币", "€ 😀"), ("quoted", "\"a\"\n\\ = b;")];
        Self {
            body: body.into(),
            tag: Some("欧洲".into()),
            keys: vec!["订单-17".into(), "o-17".into()],
            properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
        }
    }

    /// Text, binary, bare, and ones that each codec shrinks and fails to shrink.
    fn assortment() -> Vec<Self> {
        vec![
            Self::new("已付款 😀"),
            Self::new(Vec::from_iter(0..=255)),
            Self { body: vec![0], tag: None, keys: Vec::new(), properties: BTreeMap::new() },
            Self::new("RocketMQ 火箭 ".repeat(20_000)),
            Self::new(noise(1000).repeat(70)),
            Self::new(noise(9000)),
        ]
    }

    fn nearly_4_mebibytes() -> Self {
        Self::new(noise((4 << 20) - 4096))
    }
}
