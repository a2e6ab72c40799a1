//! Records of format version 1, which every later release must read. Never write these files anew.
//!
//! `webhooks.json` is sealed for the bus `bus` under the tests' key. It defines the webhooks `kept` and
//! `gone`, and deletes `gone`. `standard.json` has a standard webhook `kept` during a rotation, and a disabled
//! one, `off`.

mod later_fields;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use liftmq::{Lookup, Resolver};
use liftmq_bus::webhooks::{WebhookSettings, verify};
use liftmq_tests::*;
use serde_json::json;

use crate::endpoint::{Endpoint, settings};
use crate::rig::*;

behaviour!([mock] a_file_is_read, a_topic_is_read, a_standard_webhook_is_read);

const WEBHOOKS: &str = include_str!("webhooks.json");
const DELIVERY: &str = include_str!("delivery.json");

/// Finds every host at this port on loopback, which the stored URL cannot name.
struct AtPort(u16);

impl Resolver for AtPort {
    fn resolve<'a>(&'a self, _: &'a str, _: u16) -> Lookup<'a, SocketAddr> {
        Box::pin(async move { Ok(vec![SocketAddr::from((Ipv4Addr::LOCALHOST, self.0))]) })
    }
}

async fn a_file_is_read(cluster: Cluster) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("webhooks.json");
    std::fs::write(&file, WEBHOOKS).unwrap();
    assert_delivers(&cluster, settings().file(file)).await;
}

async fn a_topic_is_read(cluster: Cluster) {
    cluster.put_topic("bus--webhooks", &[BROKER_A, BROKER_B], 1).await;
    cluster.fill(&queue("bus--webhooks", BROKER_A, 0), [WEBHOOKS]).await;
    assert_delivers(&cluster, settings()).await;
}

async fn a_standard_webhook_is_read(cluster: Cluster) {
    cluster.put_topic("bus--webhooks", &[BROKER_A, BROKER_B], 1).await;
    cluster.fill(&queue("bus--webhooks", BROKER_A, 0), [include_str!("standard.json")]).await;
    let endpoint = Endpoint::start().await;
    let settings = settings().resolver(Arc::new(AtPort(endpoint.port)));
    let bus = patient(cluster.name_server(), "bus", "hooks", "a").webhooks(settings).start().await.unwrap();
    let off = bus.webhooks().unwrap().get("off").await.unwrap().unwrap();
    assert_eq!((off.is_standard, off.disabled.as_deref()), (false, Some("it answered 410 Gone")));

    bus.fire("/vm/42/state", "running").await.unwrap();
    let post = endpoint.posts.next().await;
    assert!(["AQEB", "AgIC"].iter().all(|key| post.is_standard_with(&format!("whsec_{}", key.repeat(8)))));
}

async fn assert_delivers(cluster: &Cluster, settings: WebhookSettings) {
    let endpoint = Endpoint::start().await;
    let settings = settings.resolver(Arc::new(AtPort(endpoint.port)));
    let bus = patient(cluster.name_server(), "bus", "hooks", "a").webhooks(settings).start().await.unwrap();
    let listed = bus.webhooks().unwrap().list().await.unwrap();
    let [hook] = &listed[..] else { panic!("{listed:?}") };
    assert_eq!((&*hook.id, &*hook.url, hook.name.as_deref()), ("kept", "http://hooks.test/vms", Some("ops")));
    assert_eq!(hook.created_at, UNIX_EPOCH + Duration::from_secs(1_700_000_000));

    cluster.fill(&queue("bus--webhook-retries", BROKER_A, 0), [DELIVERY]).await;
    let post = endpoint.posts.next().await;
    let [id, timestamp, signature, attempt] = ["id", "timestamp", "signature", "attempt"]
        .map(|name| post.headers[&format!("webhook-{name}")].as_str());
    assert!(verify("s3cret", id, timestamp, signature, &post.body));
    assert_eq!((id, attempt), ("7f-kept", "3"));
    let expected = json!({
        "v": 1, "id": "7f", "webhook": "kept", "path": "/vm/42/state", "variables": { "id": "42" },
        "app": "compute", "node": "host-1", "fired_at": 1_700_000_003_000_u64, "trace": "9b", "data": "running",
    });
    assert_eq!(post.json(), expected);
}
