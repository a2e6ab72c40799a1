//! A service that has more than it can handle stops only itself.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use liftmq_bus::{Address, Bus, Error, ErrorKind, NodeEvent, Problem, Service};
use liftmq_tests::*;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::rig::*;

behaviour!(a_saturated_service_stops_no_other, sends_to_a_busy_service_outlive_their_sender);
behaviour!([mock] a_call_to_any_node_passes_over_a_busy_one, callers_that_keep_trying_send_little);
behaviour!([mock] a_nodes_own_requests_have_the_same_limit, a_send_that_cannot_be_put_off_is_sent_again);
behaviour!([mock] a_send_that_cannot_be_put_off_and_whose_sender_has_left_is_reported);

/// Its handlers wait for a permit of the gate. `ran` gets each request's first word once it is through.
fn gated(name: &str, ran: &Seen) -> (Service, Arc<Semaphore>) {
    let (gate, ran) = (Arc::new(Semaphore::new(0)), ran.clone());
    let waiting = gate.clone();
    let service = Service::new(name).on(move |Ask(text), _| {
        let (gate, ran) = (waiting.clone(), ran.clone());
        async move {
            drop(gate.acquire().await?);
            ran.push(text.split(' ').next().unwrap());
            Ok(String::new())
        }
    });
    (service, gate)
}

/// Registers a service with one handler and no backlog, and occupies it.
async fn busy(host: &Bus, name: &str, ran: &Seen) -> Arc<Semaphore> {
    let (service, gate) = gated(name, ran);
    host.register(service.concurrency(1).max_backlog_bytes(0)).await.unwrap();
    host.send(Address::local(name), &ask("first")).await.unwrap();
    gate
}

async fn a_saturated_service_stops_no_other(cluster: Cluster) {
    let (rig, ran, events, results) =
        (Rig::new(&cluster), Seen::new(), Seen::new(), Seen::<Result<String, Error>>::new());
    let (api, host) =
        tokio::join!(rig.node("api", "api"), rig.builder("vms", "host").on_event(events.listener()).start());
    let (host, (hung, gate)) = (host.unwrap(), gated("hung", &ran));
    tokio::try_join!(host.register(hung), host.register(who("dns"))).unwrap();

    for number in 0..600 {
        let (results, to) = (results.clone(), Address::any("hung").timeout(Duration::from_secs(3600)));
        api.call_then(to, &ask(format!("{number} {}", "x".repeat(100_000))), move |result| {
            results.push(result)
        });
    }
    // 256 run, and 167 make the backlog's 16 MiB.
    eventually_eq("the calls that were turned away", 600 - 256 - 167, async || results.count()).await;
    while let Some(result) = results.take() {
        assert_fails(result, ErrorKind::Busy, "service hung on node host is busy");
    }
    for _ in 0..20 {
        assert_eq!(api.call("dns", &ask("")).await.unwrap(), "host");
    }
    let health = host.health();
    assert!(
        matches!(health.problems(), [Problem::BusyService { service, .. }] if service == "hung"),
        "{health:?}"
    );
    assert!(health.is_live() && !health.is_ready());
    let busy = |event| if let NodeEvent::ServiceBusy { service, .. } = event { Some(service) } else { None };
    assert_eq!(events.until(busy).await, "hung");

    gate.add_permits(1);
    eventually_eq("the calls that had waited", 256 + 167, async || results.count()).await;
    assert!(results.all().iter().all(Result::is_ok) && ran.count() == 256 + 167);
    api.call("hung", &ask("")).await.unwrap();
    assert!(host.health().is_ready(), "{:?}", host.health());
}

async fn sends_to_a_busy_service_outlive_their_sender(cluster: Cluster) {
    let (rig, ran) = (Rig::new(&cluster), Seen::new());
    let (api, host) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    let gate = busy(&host, "vm", &ran).await;
    let requests = [ask(0), ask(1), ask(2)];
    try_join_all(requests.iter().map(|request| api.send("vm", request))).await.unwrap();
    api.shutdown().await.unwrap();

    cluster.await_stored(&rig.topic("requests"), 2 * requests.len()).await;
    gate.add_permits(1);
    ran.becomes(&["first", "0", "1", "2"]).await;
}

/// A proxy refuses a delayed message on a topic of the type `NORMAL`.
async fn a_send_that_cannot_be_put_off_is_sent_again(cluster: Cluster) {
    let (rig, net, ran) = (Rig::new(&cluster), cluster.interpose().await, Seen::new());
    let (api, host) = (
        rig.node("api", "api").await,
        patient(&net.address(), &rig.name, "vms", "host").start().await.unwrap(),
    );
    let gate = busy(&host, "vm", &ran).await;
    let refused =
        net.on(SENDS).topic(&rig.topic("requests")).answer(liftmq_remoting::protocol::code::MESSAGE_ILLEGAL);
    api.send("vm", &ask("sent")).await.unwrap();
    refused.await_hits(2).await;
    gate.add_permits(1);
    ran.becomes(&["first", "sent"]).await;
}

async fn a_send_that_cannot_be_put_off_and_whose_sender_has_left_is_reported(cluster: Cluster) {
    let (rig, net, events) = (Rig::new(&cluster), cluster.interpose().await, Seen::new());
    let host = patient(&net.address(), &rig.name, "vms", "host").on_event(events.listener());
    let (api, host) = (rig.node("api", "api").await, host.start().await.unwrap());
    let _gate = busy(&host, "vm", &Seen::new()).await;
    api.send("vm", &ask("sent")).await.unwrap();
    api.shutdown().await.unwrap();
    events.until(|event| matches!(event, NodeEvent::NodeLeft { .. }).then_some(())).await;

    net.on(SENDS).topic(&rig.topic("requests")).answer(liftmq_remoting::protocol::code::MESSAGE_ILLEGAL);
    let is_report = |event| matches!(event, NodeEvent::BackgroundError { error, .. } if error.to_string().contains("dropped send"));
    events.until(|event| is_report(event).then_some(())).await;
}

async fn a_call_to_any_node_passes_over_a_busy_one(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (api, full, free) =
        tokio::join!(rig.node("api", "api"), rig.node("vms", "full"), rig.node("vms", "free"));
    let _gate = busy(&full, "vm", &Seen::new()).await;
    free.register(who("vm")).await.unwrap();
    await_offers(&api, "vm", 2).await;
    for result in api.call_all((0..64).map(|_| ("vm", ask(""))), 64).await {
        assert_eq!(result.unwrap(), "free");
    }
    assert_fails(api.call(Address::node("vm", "full"), &ask("")).await, ErrorKind::Busy, "node full");

    // What is stored is a kind that version 0.1.0 knows to mean that nothing has run.
    let replies = cluster.mock().messages("DefaultCluster_REPLY_TOPIC").into_iter().map(|reply| reply.body());
    let replies = Vec::from_iter(replies.map(|reply| serde_json::from_slice::<Value>(&reply).unwrap()));
    let refusals = Vec::from_iter(replies.iter().filter_map(|reply| reply["error"]["kind"].as_str()));
    assert!(!refusals.is_empty() && refusals.iter().all(|kind| *kind == "full"), "{refusals:?}");
}

async fn callers_that_keep_trying_send_little(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (api, host) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    let gate = busy(&host, "vm", &Seen::new()).await;
    let keep_trying = |_| async {
        for _ in 0..10 {
            assert_fails(api.call("vm", &ask("")).await, ErrorKind::Busy, "is busy");
        }
    };
    join_all((0..50).map(keep_trying)).await;
    let sent = cluster.stored(&rig.topic("requests")).await.len();
    assert!(sent < 250, "{sent} of 500 calls were sent");

    gate.add_permits(1);
    eventually("the service is called again", async || api.call("vm", &ask("")).await.is_ok()).await;
}

async fn a_nodes_own_requests_have_the_same_limit(cluster: Cluster) {
    let (rig, ran) = (Rig::new(&cluster), Seen::new());
    let host = rig.node("vms", "host").await;
    let gate = busy(&host, "vm", &ran).await;
    assert_fails(host.call("vm", &ask("call")).await, ErrorKind::Busy, "is busy");
    host.send("vm", &ask("send")).await.unwrap();
    gate.add_permits(1);
    ran.becomes(&["first", "send"]).await;
    assert_eq!(cluster.stored(&rig.topic("requests")).await.len(), 0);
}
