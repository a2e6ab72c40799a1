//! From an event to a POST, a retry or a dead letter.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use liftmq_bus::webhooks::{DestinationPolicy, NewWebhook, WebhookSettings};
use liftmq_bus::{Bus, ErrorKind};
use liftmq_tests::*;
use serde_json::{Value, json};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::endpoint::{Endpoint, KEY, settings};
use crate::rig::*;

behaviour!(a_matching_event_is_posted_and_signed, a_failing_delivery_is_retried_and_dead_lettered);
behaviour!([mock] requests_share_connections, an_address_in_a_stored_url_must_pass_the_policy);
behaviour!([mock] an_event_whose_retry_the_broker_refuses_comes_again);
behaviour!([mock] a_replayed_dead_letter_gets_one_more_attempt, a_dead_endpoint_delays_no_other, the_policy_judges_resolved_addresses, https_verifies_the_server, a_delivery_outlives_its_node);

pub async fn node(rig: &Rig, name: &str, settings: WebhookSettings) -> Bus {
    rig.builder("hooks", name).webhooks(settings).start().await.unwrap()
}

pub async fn create(bus: &Bus, url: String) -> String {
    bus.webhooks().unwrap().create(NewWebhook::new(url, "**")).await.unwrap().id
}

/// Waits for this many, and gives each one's webhook, attempts and last error.
pub async fn dead_letters(rig: &Rig, count: usize) -> Vec<(String, u64, String)> {
    let read = |letter: &Stored| {
        let letter: Value = serde_json::from_slice(&letter.payload()).unwrap();
        let text = |key: &str| letter[key].as_str().unwrap().to_owned();
        assert_eq!((&letter["v"], &letter["event"]["model"]), (&json!(1), &json!("event")));
        (text("webhook"), letter["attempts"].as_u64().unwrap(), text("last_error"))
    };
    rig.cluster.await_stored(&rig.topic("webhook-dead-letters"), count).await.iter().map(read).collect()
}

async fn a_matching_event_is_posted_and_signed(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let (a, b, plain) =
        tokio::join!(node(&rig, "a", settings()), node(&rig, "b", settings()), rig.node("vms", "plain"));
    rig.await_balance(&rig.topic("webhook-events"), 1).await;
    let hook = NewWebhook::new(endpoint.url("/vms?token=1"), "/vm/{id}/state").secret("s3cret");
    let hook = a.webhooks().unwrap().create(hook).await.unwrap();

    plain.fire("/host/1/state", "ignored").await.unwrap();
    for id in 0..6 {
        plain.fire(&format!("/vm/{id}/state"), &json!({ "state": "running" })).await.unwrap();
    }
    let mut ids = BTreeSet::new();
    for _ in 0..6 {
        let post = endpoint.posts.next().await;
        let (header, body) = (|name: &str| post.headers[name].as_str(), post.json());
        assert!(post.is_signed_with("s3cret") && !post.is_signed_with("other"));
        assert_eq!((&*post.target, header("content-type")), ("/vms?token=1", "application/json"));
        let id = body["variables"]["id"].as_str().unwrap();
        let expected = json!({
            "v": 1, "id": body["id"], "webhook": hook.id, "path": format!("/vm/{id}/state"), "variables": { "id": id },
            "app": "vms", "node": "plain", "fired_at": body["fired_at"], "trace": body["trace"], "data": { "state": "running" },
        });
        assert_eq!(body, expected);
        assert!(ids.insert(id.to_owned()), "{id} came twice");
    }

    assert!(b.webhooks().unwrap().delete(&hook.id).await.unwrap());
    create(&b, endpoint.url("/unsigned")).await;
    plain.fire("/vm/9/state", &()).await.unwrap();
    eventually("the last event is posted", async || {
        endpoint.posts.all().iter().any(|post| post.json()["path"] == "/vm/9/state")
    })
    .await;
    assert!(
        endpoint
            .posts
            .all()
            .iter()
            .all(|post| post.target == "/unsigned" && !post.headers.contains_key("webhook-signature"))
    );
}

async fn an_event_whose_retry_the_broker_refuses_comes_again(cluster: Cluster) {
    let (rig, net, endpoint) = (Rig::new(&cluster), cluster.interpose().await, Endpoint::start().await);
    let bus = patient(&net.address(), &rig.name, "hooks", "a").webhooks(settings()).start().await.unwrap();
    create(&bus, endpoint.url("/flaky")).await;
    let retries = net.on(SENDS).topic(&rig.topic("webhook-retries")).times(1);
    let refused = retries.answer(liftmq_remoting::protocol::code::MESSAGE_ILLEGAL);
    bus.fire("/vm/1", &()).await.unwrap();
    refused.await_hits(1).await;
    eventually("it is posted again", async || endpoint.posts_to("/flaky").len() > 1).await;
}

async fn a_failing_delivery_is_retried_and_dead_lettered(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let bus = node(&rig, "a", settings().max_attempts(2).timeout(Duration::from_secs(2))).await;
    let mut ids = Vec::new();
    for path in ["/broken", "/moved", "/hang", "/flaky"] {
        ids.push(create(&bus, endpoint.url(path)).await);
    }
    bus.fire("/vm/1", &()).await.unwrap();

    let letters = dead_letters(&rig, 3).await;
    for (id, cause) in ids.iter().zip(["500", "redirects are not followed", "no answer within 2s"]) {
        let is_it = |(webhook, attempts, error): &(String, u64, String)| {
            webhook == id && *attempts == 2 && error.contains(cause)
        };
        assert!(letters.iter().any(is_it), "{cause}: {letters:?}");
    }
    let flaky = endpoint.posts_to("/flaky");
    assert_eq!((flaky.len(), letters.len(), endpoint.posts_to("/elsewhere").len()), (2, 3, 0));
    assert_eq!(
        (&flaky[0].headers["webhook-id"], &flaky[0].body),
        (&flaky[1].headers["webhook-id"], &flaky[1].body)
    );
}

async fn a_replayed_dead_letter_gets_one_more_attempt(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let bus = node(&rig, "a", settings().max_attempts(1)).await;
    create(&bus, endpoint.url("/flaky")).await;
    bus.fire("/vm/1", &()).await.unwrap();
    let letter = &cluster.await_stored(&rig.topic("webhook-dead-letters"), 1).await[0];
    assert_eq!(letter.text().lines().count(), 1);
    let producer = producing::started(cluster.producer()).await;
    producer.send(liftmq::Message::new(rig.topic("webhook-retries"), letter.payload())).await.unwrap();
    for attempt in ["1", "2"] {
        assert_eq!(endpoint.posts.next().await.headers["webhook-attempt"], attempt);
    }
}

async fn a_dead_endpoint_delays_no_other(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let bus = node(&rig, "a", settings().timeout(Duration::from_secs(3600))).await;
    let dead = create(&bus, endpoint.url("/hang")).await;
    create(&bus, endpoint.url("/ok")).await;
    try_join_all((0..200).map(|_| bus.fire("/vm/1", &()))).await.unwrap();

    eventually_eq("the good endpoint's posts", 200, async || endpoint.posts_to("/ok").len()).await;
    assert_eq!(endpoint.posts_to("/hang").len(), 8);
    let waiting = async || {
        let retries = cluster.stored_texts(&rig.topic("webhook-retries")).await;
        let event = |retry: &String| serde_json::from_str::<Value>(retry).unwrap()["event"]["id"].to_string();
        retries.iter().filter(|retry| retry.contains(&dead)).map(event).collect::<BTreeSet<_>>().len()
    };
    eventually_eq("the deliveries that wait on the brokers", 192, waiting).await;
}

async fn the_policy_judges_resolved_addresses(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let bus = node(&rig, "a", settings().policy(DestinationPolicy::new()).max_attempts(1)).await;
    let (webhooks, url) = (bus.webhooks().unwrap(), |host: &str| format!("http://{host}:{}/", endpoint.port));
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"] {
        assert_fails(
            webhooks.create(NewWebhook::new(url(host), "**")).await,
            ErrorKind::InvalidInput,
            "policy",
        );
    }
    for host in ["harmless.test", "mapped.test"] {
        create(&bus, url(host)).await;
    }
    bus.fire("/vm/1", &()).await.unwrap();
    let letters = dead_letters(&rig, 2).await;
    assert!(letters.iter().all(|(_, _, error)| error.contains("policy does not allow")), "{letters:?}");
    assert_eq!(endpoint.posts.count(), 0);
}

/// Another node's policy, or an earlier one, may have let it be created.
async fn an_address_in_a_stored_url_must_pass_the_policy(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let lenient = node(&rig, "a", settings()).await;
    for host in ["127.0.0.1", "[::ffff:127.0.0.1]"] {
        create(&lenient, format!("http://{host}:{}/", endpoint.port)).await;
    }
    lenient.shutdown().await.unwrap();

    let strict = node(&rig, "a", WebhookSettings::new(KEY).max_attempts(1)).await;
    strict.fire("/vm/1", &()).await.unwrap();
    let letters = dead_letters(&rig, 2).await;
    assert!(letters.iter().all(|(_, _, error)| error.contains("policy does not allow")), "{letters:?}");
    assert_eq!(endpoint.posts.count(), 0);
}

async fn requests_share_connections(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let bus = node(&rig, "a", settings().concurrency(2).max_attempts(1)).await;
    let pooled = create(&bus, format!("http://hooks.test:{}?a=b#c", endpoint.port)).await;
    try_join_all((0..40).map(|_| bus.fire("/vm/1", &()))).await.unwrap();
    eventually_eq("the posts", 40, async || endpoint.posts_to("/?a=b").len()).await;
    let connections = BTreeSet::from_iter(endpoint.posts.all().iter().map(|post| post.connection));
    assert!(connections.len() <= 10, "{connections:?}");
    assert_eq!(endpoint.posts.all()[0].headers["host"], format!("hooks.test:{}", endpoint.port));

    // A body that never ends spoils only its connection.
    bus.webhooks().unwrap().delete(&pooled).await.unwrap();
    create(&bus, endpoint.url("/long")).await;
    try_join_all((0..3).map(|_| bus.fire("/vm/1", &()))).await.unwrap();
    eventually_eq("the posts", 3, async || endpoint.posts_to("/long").len()).await;
    assert_eq!(cluster.stored(&rig.topic("webhook-dead-letters")).await.len(), 0);
}

async fn https_verifies_the_server(cluster: Cluster) {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
        -subj /CN=hooks -days 2 -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:hooks.test";
    let made =
        Process::command("openssl").args(arguments.split_whitespace()).current_dir(&folder).output().await;
    assert!(made.unwrap().status.success());
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| std::fs::read(folder.path().join(name)).unwrap());
    #[allow(deprecated, reason = "it is the provider that the bus uses")]
    let config = ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_slice(&certificate).unwrap()],
            PrivateKeyDer::from_pem_slice(&key).unwrap(),
        );
    let (rig, endpoint) =
        (Rig::new(&cluster), Endpoint::start_with(Some(Arc::new(config.unwrap()).into())).await);

    let bus = node(&rig, "a", settings().extra_ca_certificate(&certificate).max_attempts(1)).await;
    create(&bus, format!("https://hooks.test:{}/right", endpoint.port)).await;
    let wrong = create(&bus, format!("https://other.test:{}/wrong", endpoint.port)).await;
    bus.fire("/vm/1", &()).await.unwrap();
    assert_eq!(endpoint.posts.next().await.target, "/right");
    let (webhook, _, error) = dead_letters(&rig, 1).await.remove(0);
    assert!(webhook == wrong && error.contains("certificate"), "{error}");
}

async fn a_delivery_outlives_its_node(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let (first, plain) = (node(&rig, "first", settings()).await, rig.node("vms", "plain").await);
    create(&first, endpoint.url("/hang")).await;
    plain.fire("/under-way", &()).await.unwrap();
    endpoint.posts.next().await;
    first.shutdown().await.unwrap();
    plain.fire("/meanwhile", &()).await.unwrap();

    let _second = node(&rig, "second", settings()).await;
    let path = async || endpoint.posts.next().await.json()["path"].as_str().unwrap().to_owned();
    assert_eq!(
        BTreeSet::from([path().await, path().await]),
        ["/under-way", "/meanwhile"].map(String::from).into()
    );
}
