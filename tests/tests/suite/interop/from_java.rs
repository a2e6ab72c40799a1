//! Java's producer, as our consumer sees it.

use liftmq::Received;
use liftmq_remoting::protocol::compression::Codec;
use liftmq_tests::*;
use serde_json::json;

use super::Sample;

behaviour!([apache] within 240: every_kind_of_message_from_java_arrives_intact);

pub fn outgoing(sample: &Sample) -> Outgoing {
    let message = Outgoing::new(&sample.body).with("tag", &sample.tag).with("keys", &sample.keys);
    message.with("properties", &sample.properties).with("flag", -7)
}

pub fn sample(received: &Received) -> Sample {
    Sample {
        body: received.body().into(),
        tag: received.tag().map(String::from),
        keys: received.keys().map(String::from).collect(),
        properties: received.properties().map(|(name, value)| (name.into(), value.into())).collect(),
    }
}

async fn every_kind_of_message_from_java_arrives_intact(cluster: Cluster) {
    let topic = cluster.topic(2).await;
    let producer = cluster.java().producer(json!({})).await;
    let mut sent = Vec::new();
    for (samples, options) in [
        (Sample::assortment(), json!({ "codec": "zlib" })),
        (Sample::assortment(), json!({ "codec": "lz4" })),
        (Sample::assortment(), json!({ "codec": "zstd" })),
        (Sample::assortment(), json!({ "batch": true })),
        (vec![Sample::nearly_4_mebibytes()], json!({})),
    ] {
        let messages: Vec<_> = samples.iter().map(outgoing).collect();
        sent.extend(producer.send_with(&topic, &messages, options).await.into_iter().zip(samples));
    }
    let codecs: Vec<_> = cluster.stored(&topic).await.iter().filter_map(Stored::codec).collect();
    assert!([Codec::Zlib, Codec::Lz4, Codec::Zstd].iter().all(|codec| codecs.contains(codec)));

    let received = Inbox::of(&cluster, &topic).await.await_received(sent.len()).await;
    for (receipt, expected) in &sent {
        let message = received.iter().find(|message| message.id() == receipt.msg_id).expect("it arrived");
        assert_eq!((&sample(message), message.flag()), (expected, -7));
        assert_eq!((message.queue().broker(), message.offset() as i64), (&*receipt.broker, receipt.offset));
    }
}
