//! Starting, shutting down, limits, and the format on the wire.

use std::time::Duration;

use futures_util::FutureExt;
use liftmq_bus::webhooks::{NewWebhook, generate_secret};
use liftmq_bus::{ErrorKind, Trace};
use liftmq_nameserver_mock::MockCluster;
use liftmq_tests::*;
use serde_json::{Value, json};

use crate::endpoint::{Endpoint, settings};
use crate::rig::*;
use crate::services::holding;
use crate::topics::CREATE_TOPIC;

behaviour!(missing_topics_are_named, a_shutdown_finishes_what_it_has_taken);
behaviour!([mock] bad_settings_are_refused, a_stuck_handler_is_dropped_at_the_deadline, a_node_leaves_no_task_behind, the_envelope_is_as_documented);

async fn missing_topics_are_named(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let start = || rig.builder("api", "a").create_topics(false).start();
    let topics = ["presence", "requests", "replies", "broadcasts", "events"].map(|kind| rig.topic(kind));
    assert_fails(start().await, ErrorKind::MissingTopic, &topics.join(", "));

    net.on([CREATE_TOPIC]).answer(16);
    let refused = patient(&net.address(), &rig.name, "api", "a").start().await;
    assert_fails(refused, ErrorKind::MissingTopic, &format!("{} (cannot create topic", topics.join(", ")));

    for topic in &topics {
        cluster.put_topic(topic, &[BROKER_B], 2).await;
    }
    let bus = start().await.unwrap();
    assert_fails(bus.produce(&ask("")).await, ErrorKind::MissingTopic, &rig.topic("job--test|Ask"));
    assert!(cluster.route(&rig.topic("job--test|Ask")).await.is_none());

    // An operator puts the topics on the other broker too, and a node that uses both is still heard.
    for topic in &topics {
        cluster.put_topic(topic, &[BROKER_A], 1).await;
    }
    let other = rig.node("api", "b").await;
    bus.register(who("vm")).await.unwrap();
    for _ in 0..6 {
        assert_eq!(other.call("vm", &ask("")).await.unwrap(), "a");
    }
}

/// Being spawned, it also shows that every future is `Send`.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn it_runs_in_a_namespace_on_brokers_that_create_nothing() {
    let strict =
        MockCluster::builder().auto_create_topics(false).auto_create_groups(false).sql_filters(false);
    let cluster = strict.user("operator", "operator-secret").start().await.unwrap();
    let client = liftmq::Client::builder()
        .name_server(cluster.name_server())
        .request_timeout(PATIENCE)
        .namespace("eu");
    let client = client.credentials(liftmq::Credentials::new("operator", "operator-secret")).build().unwrap();
    let (seen, endpoint) = (Seen::new(), Endpoint::start().await);
    let (name_server, noting, url) = (cluster.name_server(), seen.clone(), endpoint.url("/"));
    let work = async move {
        let node =
            |name| patient(&name_server, "bus", "vms", name).client(&client).webhooks(settings()).start();
        let (a, b) = (node("a").await?, node("b").await?);
        let note = move |Ask(text), _| noting.note(text).map(Ok);
        b.consume(note.clone()).await?.detach();
        b.subscribe(note.clone()).await?.detach();
        b.on_broadcast(move |message, context| note(message, context).map(drop))?.detach();
        b.register(who("vm")).await?;
        a.produce(&ask("job")).await?;
        a.publish(&ask("publication")).await?;
        a.broadcast(&ask("broadcast")).await?;
        a.send("vm", &ask("")).await?;
        assert_eq!(a.call_all([("vm", ask(""))], 1).await.remove(0)?, "b");

        a.webhooks()?.create(NewWebhook::new(url, "**")).await?;
        b.fire("/vm/1", &()).await.map(|()| (a, b))
    };
    let _nodes = within("the work", tokio::spawn(work)).await.unwrap().unwrap();
    seen.becomes(&["job", "publication", "broadcast"]).await;
    endpoint.posts.next().await;
    assert_eq!(cluster.messages("eu%bus--job--test|Ask").len(), 1);
}

async fn bad_settings_are_refused(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let builder = || rig.builder("api", "a");
    for (builder, text) in [
        (rig.builder("", "a"), "application name"),
        (builder().node("a||b"), "node name"),
        (builder().name("a--b"), "bus name"),
        (builder().lease(Duration::ZERO), "`lease`"),
        (builder().call_timeout(Duration::MAX), "`call_timeout`"),
        (builder().queues(0), "`queues`"),
        (builder().name_server("no port"), "no port"),
    ] {
        assert_fails(builder.start().await, ErrorKind::InvalidInput, text);
    }
    let bus = builder().start().await.unwrap();
    let for_ever = liftmq_bus::Address::any("vm").timeout(Duration::MAX);
    assert_fails(bus.call(for_ever, &ask("")).await, ErrorKind::InvalidInput, "`timeout`");
    assert_fails(bus.webhooks(), ErrorKind::InvalidInput, "built without");
}

async fn a_shutdown_finishes_what_it_has_taken(cluster: Cluster) {
    let (rig, held, results) = (Rig::new(&cluster), Seen::new(), Seen::new());
    let (api, host) = tokio::try_join!(
        rig.builder("api", "api").max_waiting_calls(2).start(),
        rig.builder("vms", "host").start()
    )
    .unwrap();
    host.register(holding("vm", &held)).await.unwrap();
    let mut responders = Vec::new();
    for _ in 0..2 {
        let results = results.clone();
        api.call_then("vm", &ask(""), move |result: Result<String, _>| results.push(result));
        responders.push(held.next().await);
    }
    assert_fails(api.call("vm", &ask("")).await, ErrorKind::Full, "max_waiting_calls");

    let finish = async {
        await_offers(&api, "vm", 0).await;
        responders.remove(0).reply("finished".into());
        let result: Result<String, liftmq_bus::Error> = results.next().await;
        assert_eq!(result.unwrap(), "finished");
        api.shutdown().await.unwrap();
        assert_fails(results.next().await, ErrorKind::ShutDown, "");
        responders.clear();
    };
    tokio::join!(host.shutdown(), finish).0.unwrap();
    host.shutdown().await.unwrap();
    assert_fails(host.register(who("vm")).await, ErrorKind::ShutDown, "");
    assert_fails(host.fire("/a", &()).await, ErrorKind::ShutDown, "");
    assert_fails(host.send("vm", &ask("")).await, ErrorKind::ShutDown, "");
    assert_fails(host.listen("/a", |_| async {}), ErrorKind::ShutDown, "");
}

async fn a_stuck_handler_is_dropped_at_the_deadline(cluster: Cluster) {
    let (rig, held) = (Rig::new(&cluster), Seen::new());
    let host =
        rig.builder("vms", "host").lease(Duration::from_secs(300)).shutdown_timeout(Duration::from_secs(3));
    let (host, api) = (host.start().await.unwrap(), rig.node("api", "api").await);
    host.register(holding("vm", &held)).await.unwrap();
    let (request, stop) = (ask(""), async { (held.next().await, host.shutdown().await) });
    let (result, (_responder, stopped)) = tokio::join!(api.call("vm", &request), stop);
    assert_fails(stopped, ErrorKind::Timeout, "1 handlers did not end");
    assert_fails(result, ErrorKind::NodeDied, "node host");
}

async fn a_node_leaves_no_task_behind(cluster: Cluster) {
    let (rig, endpoint) = (Rig::new(&cluster), Endpoint::start().await);
    on_own_runtime(async move || {
        for is_dropped in [false, true] {
            let bus = rig.builder("vms", "a").webhooks(settings()).on_event(drop).start().await.unwrap();
            bus.register(who("vm")).await.unwrap();
            bus.consume(|_: Ask, _| async { Ok(()) }).await.unwrap().detach();
            bus.listen("**", |_| async {}).unwrap().detach();
            bus.call("vm", &ask("")).await.unwrap();
            let hook = NewWebhook::new(endpoint.url("/"), "**").standard_secret(generate_secret());
            let id = bus.webhooks().unwrap().create(hook).await.unwrap().id;
            bus.fire("/vm/1", &()).await.unwrap();
            while endpoint.posts.next().await.json()["webhook"] != id {}
            if is_dropped {
                drop(bus)
            } else {
                bus.shutdown().await.unwrap()
            }
            eventually_eq("the tasks", 0, async || alive_tasks()).await;
        }
        for millis in [0, 2, 10, 30] {
            let _ =
                tokio::time::timeout(Duration::from_millis(millis), rig.builder("vms", "a").start()).await;
            eventually_eq("the tasks", 0, async || alive_tasks()).await;
        }
    })
    .await;
}

async fn the_envelope_is_as_documented(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (bus, job) = (rig.node("api", "a").await, ask("text"));
    Trace::with_id("t-1").with("user", "ada").scope(bus.produce(&job)).await.unwrap();
    let stored = &cluster.stored(&rig.topic("job--test|Ask")).await[0];
    let envelope: Value = serde_json::from_slice(&stored.payload()).unwrap();
    let expected = json!({
        "v": 1,
        "id": stored.property("KEYS"),
        "model": "job",
        "type": "test.Ask",
        "from": { "app": "api", "node": "a", "run": envelope["from"]["run"].as_str().unwrap() },
        "sent_at": envelope["sent_at"].as_u64().unwrap(),
        "trace": { "id": "t-1", "fields": { "user": "ada" } },
        "body": "text",
    });
    assert_eq!(envelope, expected);
}
