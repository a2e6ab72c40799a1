//! Definitions among nodes of several releases. The records are opened here as the manual describes.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use liftmq_bus::webhooks::{NewWebhook, generate_secret};
use liftmq_tests::*;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce};
use ring::hkdf;
use serde_json::{Value, json};

use crate::endpoint::{Endpoint, KEY, settings};
use crate::rig::*;
use crate::webhook_delivery::node;

behaviour!([mock] unknown_fields_are_stored_again);
behaviour!(a_first_release_node_neither_sees_nor_starves_a_standard_webhook);

fn key(rig: &Rig) -> LessSafeKey {
    let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"liftmq-bus webhooks").extract(&KEY);
    LessSafeKey::new(secret.expand(&[rig.name.as_bytes()], &CHACHA20_POLY1305).unwrap().into())
}

fn open(rig: &Rig, record: &[u8]) -> Value {
    let record: Value = serde_json::from_slice(record).unwrap();
    let [nonce, mut sealed] =
        ["nonce", "sealed"].map(|name| BASE64_STANDARD.decode(record[name].as_str().unwrap()).unwrap());
    assert_eq!(record["v"], 1);
    let text =
        key(rig).open_in_place(Nonce::try_assume_unique_for_key(&nonce).unwrap(), Aad::empty(), &mut sealed);
    serde_json::from_slice(text.unwrap()).unwrap()
}

fn seal(rig: &Rig, changes: &Value) -> String {
    let (nonce, mut text) = (rand::random::<[u8; 12]>(), changes.to_string().into_bytes());
    key(rig).seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text).unwrap();
    json!({ "v": 1, "nonce": BASE64_STANDARD.encode(nonce), "sealed": BASE64_STANDARD.encode(text) })
        .to_string()
}

async fn unknown_fields_are_stored_again(cluster: Cluster) {
    let (rig, folder) = (Rig::new(&cluster), tempfile::tempdir().unwrap());
    let (topic, file) = (rig.topic("webhooks"), folder.path().join("webhooks.json"));
    let bare = json!({ "id": "w", "url": "http://hooks.test", "pattern": "/never", "name": null, "secret": null, "created_at": 1 });
    let mut later = bare.clone();
    later["headers"] = json!({ "tenant": ["a", 1.5, null] });
    // The second copy is what a node of 0.1.0 makes of the first.
    let records =
        [&later, &bare].map(|definition| seal(&rig, &json!({ "webhooks": [definition], "deleted": {} })));
    cluster.put_topic(&topic, &[BROKER_A], 1).await;
    cluster.fill(&queue(&topic, BROKER_A, 0), records).await;

    let _bus = node(&rig, "a", settings().file(&file).refresh_interval(Duration::from_millis(100))).await;
    let stored_again = cluster.await_stored(&topic, 3).await[2].payload();
    for record in [&stored_again[..], &std::fs::read(file).unwrap()] {
        assert_eq!(open(&rig, record)["webhooks"], json!([later]));
    }
}

/// Such a node reads a record's `webhooks`, and takes its share of the events and of the retries.
async fn a_first_release_node_neither_sees_nor_starves_a_standard_webhook(cluster: Cluster) {
    let (rig, endpoint, secret) = (Rig::new(&cluster), Endpoint::start().await, generate_secret());
    let bus = node(&rig, "a", settings()).await;
    let mut old_node = Vec::new();
    for (group, topic) in [("webhook-events", "events"), ("webhook-retries", "webhook-retries")] {
        let member = liftmq::PushConsumer::builder(rig.topic(group)).client(&client(&rig.address));
        let member = member.subscribe(rig.topic(topic), "*").handler(|_| async { Ok(()) }).build().unwrap();
        member.start().await.unwrap();
        eventually_eq("its share", 1, async || member.assignment().len()).await;
        old_node.push(member);
    }
    let hook = NewWebhook::new(endpoint.url("/flaky"), "**").standard_secret(&secret);
    let id = bus.webhooks().unwrap().create(hook).await.unwrap().id;
    for number in 0..8 {
        bus.fire(&format!("/vm/{number}"), &()).await.unwrap();
    }
    eventually_eq("the attempts", 16, async || endpoint.posts.count()).await;
    assert!(endpoint.posts.all().iter().all(|post| post.is_standard_with(&secret)));

    let records = Vec::from_iter(
        cluster.stored(&rig.topic("webhooks")).await.iter().map(|it| open(&rig, &it.payload())),
    );
    assert!(records.iter().all(|record| record["webhooks"] == json!([])));
    assert!(records.iter().any(|record| record["standard_webhooks"][0]["id"] == id));
}
