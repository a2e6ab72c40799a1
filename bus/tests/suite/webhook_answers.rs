//! What an endpoint can ask for: to be left alone for a while, or for good.

use std::time::Duration;

use liftmq_bus::{ErrorKind, NodeEvent};
use liftmq_tests::*;

use crate::endpoint::{Endpoint, settings};
use crate::rig::*;
use crate::webhook_delivery::{create, dead_letters, node};

behaviour!(retry_after_holds_the_whole_webhook, gone_disables_the_webhook);
behaviour!([mock] an_hours_wait_passes_on_the_broker, retry_after_has_a_limit);

const WAIT: Duration = Duration::from_secs(4);

/// The test clusters' delay levels are all 1 s, so this also shows that a short level makes nothing early.
async fn retry_after_holds_the_whole_webhook(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let bus = node(&rig, "a", settings().concurrency(1)).await;
    create(&bus, endpoint.url("/told")).await;
    endpoint.answers.push("429 Too Many Requests\r\nretry-after: 4");
    bus.fire("/first", &()).await.unwrap();
    let refused = endpoint.posts.next().await;
    bus.fire("/second", &()).await.unwrap();

    for _ in 0..2 {
        let post = endpoint.posts.next().await;
        assert!(post.at - refused.at + Duration::from_millis(2) >= WAIT, "{:?}", post.at - refused.at);
        assert_eq!(post.headers["webhook-attempt"], if post.json()["path"] == "/first" { "2" } else { "1" });
    }
}

async fn an_hours_wait_passes_on_the_broker(cluster: Cluster) {
    let (rig, net, endpoint) = (Rig::new(&cluster), cluster.interpose().await, Endpoint::start().await);
    let first = patient(&net.address(), &rig.name, "hooks", "a").webhooks(settings()).start().await.unwrap();
    create(&first, endpoint.url("/told")).await;
    endpoint.answers.push("429 Too Many Requests\r\nretry-after: 3600");
    let retries = net.on(SENDS).topic(&rig.topic("webhook-retries")).delay_request(Duration::ZERO);
    first.fire("/vm/1", &()).await.unwrap();
    retries.await_hits(1).await;
    let is_an_hour =
        |send: &Exchange| send.request.header.fields.get("i").is_some_and(|it| it.contains("DELAY\u{1}17"));
    assert!(net.requests(SENDS).iter().any(is_an_hour));
    first.shutdown().await.unwrap();

    let _heir = node(&rig, "b", settings()).await;
    stays("there is one attempt", Duration::from_secs(3), async || endpoint.posts.count() == 1).await;
}

async fn retry_after_has_a_limit(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    let too_long =
        rig.builder("hooks", "a").webhooks(settings().max_retry_after(Duration::MAX)).start().await;
    assert_fails(too_long, ErrorKind::InvalidInput, "`max_retry_after`");
    let bus = node(&rig, "a", settings().max_retry_after(WAIT / 2)).await;
    create(&bus, endpoint.url("/told")).await;
    endpoint.answers.push("503 Service Unavailable\r\nretry-after: Fri, 31 Dec 9999 23:59:59 GMT");
    endpoint.answers.push("500 Internal Server Error\r\nretry-after: nonsense");
    bus.fire("/vm/1", &()).await.unwrap();
    let [first, second, third] =
        [endpoint.posts.next().await, endpoint.posts.next().await, endpoint.posts.next().await];
    assert!(second.at - first.at + Duration::from_millis(2) >= WAIT / 2);
    assert_eq!(third.headers["webhook-attempt"], "3");
}

async fn gone_disables_the_webhook(cluster: Cluster) {
    let (rig, endpoint, events) = (Rig::new(&cluster), Endpoint::start().await, Seen::new());
    let first =
        rig.builder("hooks", "a").webhooks(settings()).on_event(events.listener()).start().await.unwrap();
    let id = create(&first, endpoint.url("/told")).await;
    endpoint.answers.push("429 Too Many Requests\r\nretry-after: 0");
    endpoint.answers.push("410 Gone");
    first.fire("/vm/1", &()).await.unwrap();

    let disabled =
        |event| if let NodeEvent::WebhookDisabled { webhook, .. } = event { Some(webhook) } else { None };
    assert_eq!(events.until(disabled).await, id);
    let letter =
        |event| if let NodeEvent::WebhookDeadLettered { reason, .. } = event { Some(reason) } else { None };
    assert_eq!(events.until(letter).await, "it answered 410 Gone");
    assert_eq!(dead_letters(&rig, 1).await, [(id.clone(), 2, "it answered 410 Gone".into())]);
    first.shutdown().await.unwrap();

    // Another node sends it neither a new event nor a retry.
    let bus = node(&rig, "b", settings()).await;
    let webhooks = bus.webhooks().unwrap();
    assert_eq!(webhooks.get(&id).await.unwrap().unwrap().disabled.as_deref(), Some("it answered 410 Gone"));
    create(&bus, endpoint.url("/other")).await;
    bus.fire("/meanwhile", &()).await.unwrap();
    let letter = cluster.stored(&rig.topic("webhook-dead-letters")).await.remove(0);
    cluster.fill(&queue(&rig.topic("webhook-retries"), BROKER_A, 0), [letter.payload()]).await;
    assert!(dead_letters(&rig, 2).await.iter().any(|(.., error)| error.contains("its webhook is disabled")));
    eventually("the other webhook has it", async || !endpoint.posts_to("/other").is_empty()).await;
    assert_eq!(endpoint.posts_to("/told").len(), 2);

    assert!(webhooks.enable(&id).await.unwrap() && !webhooks.enable("nobody").await.unwrap());
    bus.fire("/again", &()).await.unwrap();
    eventually_eq("its posts", 3, async || endpoint.posts_to("/told").len()).await;
    assert_eq!(endpoint.posts_to("/told")[2].json()["path"], "/again");
}
