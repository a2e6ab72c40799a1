//! Webhooks' definitions: shared, checked, secret and lasting.

use std::time::Duration;

use liftmq_bus::webhooks::{NewWebhook, Query, Webhook, WebhookSettings, Webhooks};
use liftmq_bus::{Bus, Error, ErrorKind};
use liftmq_tests::*;

use crate::endpoint::{Endpoint, KEY, settings, with_key};
use crate::rig::*;

behaviour!(definitions_are_shared_and_outlive_a_restart, a_file_outlives_the_topic);
behaviour!([mock] live_nodes_keep_definitions_ahead_of_retention, a_key_can_be_changed, a_damaged_file_is_left_alone);
behaviour!([mock] a_topic_of_a_later_format_fails_the_start);

async fn node(rig: &Rig, name: &str, settings: WebhookSettings) -> Result<(Bus, Webhooks), Error> {
    let bus = rig.builder("hooks", name).webhooks(settings).start().await?;
    Ok((bus.clone(), bus.webhooks()?))
}

/// No event is fired in the tests that use this, and the name would resolve to loopback.
async fn create(webhooks: &Webhooks, name: &str) -> Webhook {
    let hook = NewWebhook::new(format!("http://hooks.test/{name}"), format!("/{name}/**")).name(name);
    webhooks.create(hook).await.unwrap()
}

async fn definitions_are_shared_and_outlive_a_restart(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let ((a, at_a), (b, at_b)) =
        tokio::try_join!(node(&rig, "a", settings()), node(&rig, "b", settings())).unwrap();
    let (vm, host, gone) =
        (create(&at_a, "vm").await, create(&at_b, "host").await, create(&at_a, "gone").await);
    assert_eq!(at_b.get(&gone.id).await.unwrap().as_ref(), Some(&gone));
    assert!(at_b.delete(&gone.id).await.unwrap() && !at_a.delete(&gone.id).await.unwrap());
    for (query, expected) in [
        (Query::new().name("vm"), vec![&vm]),
        (Query::new().matching("/host/7/down"), vec![&host]),
        (Query::new().url_prefix("http://hooks.test/"), vec![&vm, &host]),
        (Query::new().name("vm").matching("/host"), vec![]),
    ] {
        assert_eq!(Vec::from_iter(&at_a.query(&query).await.unwrap()), expected);
    }
    for (bad, text) in [
        (NewWebhook::new("hooks.test", "**"), "URL"),
        (NewWebhook::new("http://hooks.test", ""), "pattern"),
        (NewWebhook::new("http://hooks.test", "**").secret(""), "secret"),
    ] {
        assert_fails(at_a.create(bad).await, ErrorKind::InvalidInput, text);
    }

    tokio::try_join!(a.shutdown(), b.shutdown()).unwrap();
    assert_fails(
        node(&rig, "a", with_key([8; 32])).await,
        ErrorKind::InvalidInput,
        "a key that this node lacks",
    );
    assert_fails(node(&rig, "a", with_key("short")).await, ErrorKind::InvalidInput, "at least 32");
    assert_eq!(node(&rig, "a", settings()).await.unwrap().1.list().await.unwrap(), [vm, host]);
}

async fn a_file_outlives_the_topic(cluster: Cluster) {
    let (rig, endpoint, folder) = (Rig::new(&cluster), Endpoint::start().await, tempfile::tempdir().unwrap());
    let (file, stale) = (folder.path().join("webhooks.json"), folder.path().join("stale.json"));
    let (first, webhooks) = node(&rig, "a", settings().file(&file)).await.unwrap();
    let kept = webhooks.create(NewWebhook::new(endpoint.url("/kept"), "**").secret("s3cret")).await.unwrap();
    let gone = webhooks.create(NewWebhook::new(endpoint.url("/gone"), "/never")).await.unwrap();
    std::fs::copy(&file, &stale).unwrap();
    webhooks.delete(&gone.id).await.unwrap();
    first.shutdown().await.unwrap();

    let topic = rig.topic("webhooks");
    for text in
        cluster.stored_texts(&topic).await.into_iter().chain([std::fs::read_to_string(&file).unwrap()])
    {
        use base64::Engine;
        let record: serde_json::Value = serde_json::from_str(&text).unwrap();
        let sealed = base64::prelude::BASE64_STANDARD.decode(record["sealed"].as_str().unwrap()).unwrap();
        let readable = text + &String::from_utf8_lossy(&sealed);
        assert!(record["v"] == 1 && !readable.contains("s3cret") && !readable.contains("127.0.0.1"));
    }

    rig.admin().await.delete_topic(&topic).await.unwrap();
    let (second, _) = node(&rig, "a", settings().file(&file)).await.unwrap();
    assert_eq!(
        node(&rig, "stale", settings().file(&stale)).await.unwrap().1.list().await.unwrap(),
        std::slice::from_ref(&kept)
    );
    assert_eq!(node(&rig, "fileless", settings()).await.unwrap().1.list().await.unwrap(), [kept]);
    second.fire("/vm/1", &()).await.unwrap();
    assert!(endpoint.posts.next().await.is_signed_with("s3cret"));
}

async fn live_nodes_keep_definitions_ahead_of_retention(setup: Setup) {
    let cluster = setup.mock(|mock| mock.retention(256 * 1024)).start().await;
    let rig = Rig::new(&cluster);
    let (topic, filler) = (rig.topic("webhooks"), cluster.topic(1).await);
    let (first, webhooks) =
        node(&rig, "a", settings().refresh_interval(Duration::from_millis(300))).await.unwrap();
    let hook = create(&webhooks, "vm").await;
    let written = cluster.max_offset(&queue(&topic, BROKER_A, 0)).await;
    eventually("it is stored again with age", async || {
        cluster.max_offset(&queue(&topic, BROKER_A, 0)).await > written
    })
    .await;
    first.shutdown().await.unwrap();

    // With an hour between refreshes, it is the loss itself that is noticed.
    let _second = node(&rig, "b", settings()).await.unwrap();
    let written = cluster.max_offset(&queue(&topic, BROKER_A, 0)).await;
    cluster.fill(&queue(&filler, BROKER_A, 0), vec![vec![0; 100_000]; 3]).await;
    let admin = rig.admin().await;
    assert!(admin.queue_ranges(&topic).await.unwrap().value[0].first >= written as u64);
    let (_third, webhooks) = node(&rig, "c", settings()).await.unwrap();
    eventually_eq("the webhooks", [hook], async || webhooks.list().await.unwrap()).await;
}

async fn a_key_can_be_changed(cluster: Cluster) {
    let (rig, new_key) = (Rig::new(&cluster), [8; 32]);
    let (old, webhooks) = node(&rig, "a", settings()).await.unwrap();
    let hook = create(&webhooks, "vm").await;
    old.shutdown().await.unwrap();
    node(&rig, "a", with_key(new_key).also_read(KEY)).await.unwrap().0.shutdown().await.unwrap();
    assert_eq!(node(&rig, "a", with_key(new_key)).await.unwrap().1.list().await.unwrap(), [hook]);
}

async fn a_damaged_file_is_left_alone(cluster: Cluster) {
    let (rig, folder) = (Rig::new(&cluster), tempfile::tempdir().unwrap());
    let file = folder.path().join("webhooks.json");
    for (content, text) in [("{", "cannot be read"), (r#"{"v":2}"#, "format version 2")] {
        std::fs::write(&file, content).unwrap();
        assert_fails(node(&rig, "a", settings().file(&file)).await, ErrorKind::Decode, text);
        assert_eq!(std::fs::read_to_string(&file).unwrap(), content);
    }
    let nowhere = settings().file(folder.path().join("no/such/folder"));
    assert_fails(node(&rig, "a", nowhere).await, ErrorKind::Io, "cannot write");
}

async fn a_topic_of_a_later_format_fails_the_start(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let topic = rig.topic("webhooks");
    cluster.put_topic(&topic, &[BROKER_A, BROKER_B], 1).await;
    cluster.fill(&queue(&topic, BROKER_A, 0), [r#"{"v":2}"#]).await;
    assert_fails(node(&rig, "a", settings()).await, ErrorKind::Decode, "format version 2");
}
