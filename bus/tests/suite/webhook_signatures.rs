//! Standard Webhooks, as its own library sees them, beside the older scheme.

use std::time::Duration;

use liftmq_bus::ErrorKind;
use liftmq_bus::webhooks::{NewWebhook, generate_secret};
use liftmq_tests::*;

use crate::endpoint::{Endpoint, Post, settings};
use crate::rig::*;
use crate::webhook_delivery::node;

behaviour!(each_webhook_has_its_own_scheme, a_rotation_signs_with_both_secrets);

async fn each_webhook_has_its_own_scheme(cluster: Cluster) {
    let (rig, endpoint, secret) = (Rig::new(&cluster), Endpoint::start().await, generate_secret());
    let bus = node(&rig, "a", settings()).await;
    let (webhooks, hook) = (bus.webhooks().unwrap(), |path| NewWebhook::new(endpoint.url(path), "**"));
    let old = webhooks.create(hook("/old").secret(&secret)).await.unwrap();
    let standard = webhooks.create(hook("/flaky").standard_secret(&secret)).await.unwrap();
    assert!(standard.is_standard && standard.has_secret && !old.is_standard);
    bus.fire("/vm/1", "é\u{1}").await.unwrap();

    eventually_eq("the posts", 3, async || endpoint.posts.count()).await;
    for post in endpoint.posts.all() {
        assert!(post.is_signed_with(&secret) && !post.is_standard_with(&generate_secret()));
        assert_eq!(post.is_standard_with(&secret), post.target == "/flaky");
    }
    assert_fails(
        webhooks.create(hook("/").standard_secret("s3cret")).await,
        ErrorKind::InvalidInput,
        "whsec_",
    );
    let rotated = webhooks.rotate_secret(&old.id, &secret, Duration::ZERO).await;
    assert_fails(rotated, ErrorKind::InvalidInput, "only a standard webhook");
}

async fn a_rotation_signs_with_both_secrets(cluster: Cluster) {
    const HOUR: Duration = Duration::from_secs(3600);
    let (rig, endpoint, secrets) =
        (Rig::new(&cluster), Endpoint::start().await, [(); 3].map(|()| generate_secret()));
    let first = node(&rig, "a", settings()).await;
    let hook = NewWebhook::new(endpoint.url("/"), "**").standard_secret(&secrets[0]);
    let id = first.webhooks().unwrap().create(hook).await.unwrap().id;
    assert!(first.webhooks().unwrap().rotate_secret(&id, &secrets[1], HOUR).await.unwrap());
    first.shutdown().await.unwrap();

    let bus = node(&rig, "b", settings()).await;
    let webhooks = bus.webhooks().unwrap();
    let accepted = async || {
        bus.fire("/vm/1", &()).await.unwrap();
        let post: Post = endpoint.posts.next().await;
        assert!(secrets.iter().all(|secret| post.is_signed_with(secret) == post.is_standard_with(secret)));
        secrets.each_ref().map(|secret| post.is_standard_with(secret))
    };
    assert_eq!(accepted().await, [true, true, false]);
    webhooks.rotate_secret(&id, &secrets[2], HOUR).await.unwrap();
    assert_eq!(accepted().await, [false, true, true]);
    webhooks.rotate_secret(&id, &secrets[0], Duration::from_millis(1)).await.unwrap();
    eventually_eq("the secrets that are accepted", [true, false, false], accepted).await;

    assert!(!webhooks.rotate_secret("nobody", &secrets[0], HOUR).await.unwrap());
    assert_fails(webhooks.rotate_secret(&id, "short", HOUR).await, ErrorKind::InvalidInput, "whsec_");
    assert_fails(
        webhooks.rotate_secret(&id, &secrets[0], Duration::MAX).await,
        ErrorKind::InvalidInput,
        "`overlap`",
    );
}
