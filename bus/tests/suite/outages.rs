//! Starting and shutting down while brokers are away.

use std::time::{Duration, Instant};

use liftmq_bus::webhooks::{NewWebhook, generate_secret};
use liftmq_bus::{Bus, BusBuilder, ErrorKind};
use liftmq_tests::*;

use crate::endpoint::{Endpoint, settings};
use crate::queues::noting;
use crate::rig::*;

behaviour!(a_new_bus_starts_beside_a_dead_broker, a_node_joins_beside_a_silent_broker);
behaviour!(a_shutdown_has_one_deadline_when_brokers_are_silent);
behaviour!([mock] a_start_fails_if_no_broker_answers, a_subscriber_comes_back_beside_a_silent_broker);

/// Has a node use every model, with another that offers `vm`.
async fn assert_works(bus: &Bus, other: &Bus) {
    let (seen, endpoint) = (Seen::new(), Endpoint::start().await);
    let hearing = seen.clone();
    let _listener = bus.listen("**", move |event| hearing.note(event.path())).unwrap();
    let _worker = bus.consume(noting::<Ask>(&seen)).await.unwrap();
    let hook = NewWebhook::new(endpoint.url("/"), "**");
    for hook in [hook.clone(), hook.standard_secret(generate_secret())] {
        bus.webhooks().unwrap().create(hook).await.unwrap();
    }
    bus.register(who("dns")).await.unwrap();
    assert_eq!(bus.call("vm", &ask("")).await.unwrap(), other.origin().node());
    assert_eq!(other.call("dns", &ask("")).await.unwrap(), bus.origin().node());
    other.produce(&ask("job")).await.unwrap();
    other.fire("/event", &()).await.unwrap();
    seen.becomes(&["job", "/event"]).await;
    eventually_eq("the posts", 2, async || endpoint.posts.count()).await;
    assert!(bus.health().is_live());
}

/// With the client's own limit for a request, as these tests are about waiting that out.
fn node(address: &str, rig: &Rig, name: &str) -> BusBuilder {
    patient(address, &rig.name, "vms", name).name_server(address).lease(Duration::from_secs(10))
}

async fn a_new_bus_starts_beside_a_dead_broker(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    net.broker(BROKER_B).refuse().await;
    let bus = node(&net.address(), &rig, "a").webhooks(settings()).start().await.unwrap();
    let other = node(&net.address(), &rig, "b").start().await.unwrap();
    other.register(who("vm")).await.unwrap();
    assert_works(&bus, &other).await;

    // Its creator finishes a topic once the broker is back, and then that broker alone is enough.
    net.broker(BROKER_B).resume();
    for kind in ["presence", "requests", "replies", "broadcasts", "events"] {
        eventually_eq("the topic's queues", 2, async || cluster.queues(&rig.topic(kind)).await.len()).await;
    }
    net.broker(BROKER_A).refuse().await;
    eventually("calls go through the other broker", async || bus.call("vm", &ask("")).await.is_ok()).await;
}

async fn a_node_joins_beside_a_silent_broker(cluster: Cluster) {
    let (rig, net, seen) = (Rig::new(&cluster), cluster.interpose().await, Seen::new());
    let other = node(&net.address(), &rig, "b").start().await.unwrap();
    other.register(who("vm")).await.unwrap();
    for number in 0..8 {
        other.fire(&format!("/old/{number}"), &()).await.unwrap();
    }
    cluster.await_stored(&rig.topic("events"), 8).await;
    // Webhooks allow for 5 s between clocks, so their events must be older than that.
    let fired = Instant::now();
    net.broker(BROKER_A).silence();
    let bus = node(&net.address(), &rig, "a").webhooks(settings()).start().await.unwrap();
    tokio::time::sleep_until((fired + Duration::from_secs(6)).into()).await;
    assert_works(&bus, &other).await;

    let hearing = seen.clone();
    let _listener = bus.listen("**", move |event| hearing.note(event.path())).unwrap();
    net.broker(BROKER_A).resume();
    let (fresh, new) =
        (rig.node("vms", "c").await, Vec::from_iter((0..8).map(|number| format!("/new/{number}"))));
    for path in &new {
        fresh.fire(path, &()).await.unwrap();
    }
    seen.becomes(&new).await;
}

async fn a_subscriber_comes_back_beside_a_silent_broker(cluster: Cluster) {
    let (rig, seen) = (Rig::new(&cluster), Seen::new());
    let first = rig.node("vms", "a").await;
    first.subscribe(noting::<Ask>(&seen)).await.unwrap().stop().await.unwrap();
    cluster.mock().broker(BROKER_A).silence();
    let bus = node(cluster.name_server(), &rig, "b").start().await.unwrap();
    let _subscription = bus.subscribe(noting::<Ask>(&seen)).await.unwrap();
    bus.publish(&ask("heard")).await.unwrap();
    assert_eq!(seen.next().await, "heard");
}

async fn a_start_fails_if_no_broker_answers(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let start = || node(&net.address(), &rig, "a").send_timeout(Duration::from_secs(2)).start();
    for broker in [BROKER_A, BROKER_B] {
        net.broker(broker).refuse().await;
    }
    assert_fails(start().await, ErrorKind::MissingTopic, "no broker had taken them within 2s");
    rig.node("vms", "b").await;
    assert_fails(start().await, ErrorKind::Transport, "on any broker");
}

/// It took four times its limit, so the slack for a starved machine does not hide that.
async fn a_shutdown_has_one_deadline_when_brokers_are_silent(cluster: Cluster) {
    const LIMIT: Duration = Duration::from_secs(4);
    let (rig, net, taken) = (Rig::new(&cluster), cluster.interpose().await, Seen::<()>::new());
    let bus = patient(&net.address(), &rig.name, "vms", "a").webhooks(settings()).shutdown_timeout(LIMIT);
    let (bus, taking) = (bus.start().await.unwrap(), taken.clone());
    let hang = move |_: Ask, _| {
        taking.push(());
        std::future::pending()
    };
    bus.consume(hang).await.unwrap().detach();
    bus.register(liftmq_bus::Service::new("vm").on(|_: Ask, _| std::future::pending())).await.unwrap();
    bus.produce(&ask("")).await.unwrap();
    bus.send("vm", &ask("")).await.unwrap();
    taken.next().await;

    [net.broker(BROKER_A), net.broker(BROKER_B), net.name_server()].iter().for_each(Server::silence);
    let (began, job) = (Instant::now(), ask(""));
    let (unsent, stopped) = tokio::join!(biased; bus.produce(&job), bus.shutdown());
    assert!(began.elapsed() < 2 * LIMIT, "{:?}", began.elapsed());
    assert_fails(stopped, ErrorKind::Timeout, "1 handlers did not end within 4s");
    assert!(unsent.is_err());
}
