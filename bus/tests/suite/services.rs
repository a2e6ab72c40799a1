//! Request and response between live nodes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use liftmq_bus::{Address, ErrorKind, Failure, Message, Request, Responder, Service, Trace};
use liftmq_tests::*;
use opentelemetry::trace::{FutureExt, SpanContext, TraceContextExt, TraceFlags, TraceState};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Semaphore, oneshot};

use crate::rig::*;

behaviour!(
    every_address_reaches_its_node,
    each_failure_has_its_own_error,
    a_handler_replies_later_or_forwards,
    what_is_expired_or_late_is_dropped,
    calls_come_in_several_forms,
);
behaviour!([mock] the_callers_trace_reaches_the_handler, a_reply_that_cannot_be_pushed_goes_by_topic, withdrawing_a_service_fails_no_call);

const REPLY_SENDS: [i32; 2] = [324, 325];

async fn every_address_reaches_its_node(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (a, b, c) = tokio::join!(rig.node("vms", "a"), rig.node("vms", "b"), rig.node("api", "c"));
    a.register(who("vm")).await.unwrap();
    assert_eq!(c.call("vm", &ask("")).await.unwrap(), "a");
    b.register(who("vm")).await.unwrap();
    assert_eq!(c.call(Address::node("vm", "b"), &ask("")).await.unwrap(), "b");
    assert_eq!(a.call(Address::local("vm"), &ask("")).await.unwrap(), "a");

    let answers = c.call_all((0..64).map(|_| ("vm", ask(""))), 64).await;
    assert_eq!(answers.into_iter().map(Result::unwrap).collect::<BTreeSet<_>>().len(), 2);

    let ids = || (0..200).map(|id| format!("vm-{id}"));
    let owners = async || -> Vec<String> {
        let calls = ids().map(|id| (Address::owner("vm", id), ask("")));
        c.call_all(calls, 32).await.into_iter().map(Result::unwrap).collect()
    };
    let before = owners().await;
    await_offers(&a, "vm", 2).await;
    assert_eq!(ids().map(|id| a.owner("vm", &id).unwrap()).collect::<Vec<_>>(), before);

    c.register(who("vm")).await.unwrap();
    let after = owners().await;
    let moved: Vec<_> = before.iter().zip(&after).filter(|(old, new)| old != new).collect();
    assert!(moved.iter().all(|(_, new)| *new == "c") && (45..90).contains(&moved.len()), "{moved:?}");
    assert!(c.unregister("vm").await.unwrap());
    assert_eq!(owners().await, before);
    assert!(!c.unregister("vm").await.unwrap());
    let listed: Vec<_> =
        c.nodes().iter().map(|node| format!("{} {} {:?}", node.name, node.app, node.services)).collect();
    assert_eq!(listed, [r#"a vms ["vm"]"#, r#"b vms ["vm"]"#, "c api []"]);
}

/// An [`Ask`] by name, but not by shape.
#[derive(Serialize, Deserialize)]
struct Impostor<T>(T);

impl<T: Serialize + serde::de::DeserializeOwned + Send + Sync + 'static> Message for Impostor<T> {
    const NAME: &str = Ask::NAME;
}

impl<T: Serialize + serde::de::DeserializeOwned + Send + Sync + 'static> Request for Impostor<T> {
    type Reply = u32;
}

async fn each_failure_has_its_own_error(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (host, api) = tokio::join!(rig.node("vms", "host"), rig.node("api", "api"));
    let service = Service::new("vm").on_deferred(|Ask(text), responder: Responder<Ask>| async move {
        match text.as_str() {
            "panic" => panic!("out of\ndisks"),
            "fail" => responder.fail(Failure::new("no_capacity", "all hosts are full")),
            "drop" => {}
            "huge" => responder.reply("x".repeat(4 << 20)),
            _ => responder.reply(text),
        }
    });
    host.register(service).await.unwrap();

    // The time-out is beyond the test's own, so each of these is prompt.
    let to = |address: Address| address.timeout(Duration::from_secs(3600));
    let call = async |address, text: &str| api.call(to(address), &ask(text)).await;
    let vm = || Address::any("vm");
    assert_fails(
        call(Address::any("dns"), "").await,
        ErrorKind::NoSuchService,
        "no live node offers service dns",
    );
    assert_fails(call(Address::local("vm"), "").await, ErrorKind::NoSuchService, "this node");
    assert_fails(call(Address::node("vm", "api"), "").await, ErrorKind::NoSuchService, "node api");
    assert_fails(call(Address::node("vm", "ghost"), "").await, ErrorKind::NoSuchNode, "ghost");
    assert_fails(api.call(to(vm()), &Other(String::new())).await, ErrorKind::UnknownType, "test.Other");
    assert_fails(call(vm(), "panic").await, ErrorKind::Panicked, "out of disks");
    assert_fails(call(vm(), "drop").await, ErrorKind::NoReply, "service vm");
    assert_fails(call(vm(), "huge").await, ErrorKind::InvalidInput, "the reply to a test.Ask");
    assert_fails(call(vm(), &"x".repeat(4 << 20)).await, ErrorKind::InvalidInput, "the limit is 3145728");
    assert_fails(call(Address::any("v m"), "").await, ErrorKind::InvalidInput, "service name");
    assert_fails(api.call(to(vm()), &Impostor(7)).await, ErrorKind::Decode, "is not a suite::rig::Ask");
    assert_fails(api.call(to(vm()), &Impostor("7".to_owned())).await, ErrorKind::Decode, "is not a u32");
    let error = call(vm(), "fail").await.unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Remote, Some("no_capacity")));
    assert_eq!(error.to_string(), "all hosts are full");

    let large = "é\u{1}\"".repeat(200_000);
    assert!(call(vm(), &large).await.unwrap() == large);
    assert_fails(host.register(who("vm")).await, ErrorKind::InvalidInput, "already offers");
    let twice = who("twice").on(|Ask(text), _| async { Ok(text) });
    assert_fails(host.register(twice).await, ErrorKind::InvalidInput, "two handlers");
}

/// Leaves each request's responder in `held`.
pub fn holding(service: &str, held: &Seen<Responder<Ask>>) -> Service {
    let held = held.clone();
    Service::new(service).on_deferred(move |_: Ask, responder| held.note(responder))
}

async fn a_handler_replies_later_or_forwards(cluster: Cluster) {
    let (rig, held) = (Rig::new(&cluster), Seen::new());
    let (api, front, back) =
        tokio::join!(rig.node("api", "api"), rig.node("vms", "front"), rig.node("vms", "back"));
    let forwarder = Service::new("front")
        .on_deferred(|Ask(to), responder: Responder<Ask>| async { responder.forward(to) });
    front.register(forwarder).await.unwrap();
    back.register(holding("back", &held)).await.unwrap();

    assert_fails(api.call("front", &ask("nowhere")).await, ErrorKind::NoSuchService, "front cannot forward");
    assert_fails(api.call("front", &ask("front")).await, ErrorKind::InvalidInput, "forwarded 8 times");

    let answer = async {
        let responder = held.next().await;
        assert_eq!(responder.context().origin(), api.origin());
        eventually_eq("who has the call", "back", async || api.waiting_calls()[0].node.clone()).await;
        let call = &api.waiting_calls()[0];
        assert_eq!((&*call.message_type, &*call.service), ("test.Ask", "front"));
        assert_eq!(call.id, responder.context().envelope().id());

        front.shutdown().await.unwrap();
        eventually_eq("the live nodes", 2, async || api.nodes().len()).await;
        std::thread::spawn(|| responder.reply("later".into())).join().unwrap();
    };
    let request = ask("back");
    assert_eq!(tokio::join!(api.call("front", &request), answer).0.unwrap(), "later");
    assert_eq!(api.waiting_calls(), []);
}

async fn what_is_expired_or_late_is_dropped(cluster: Cluster) {
    let (rig, ran, gate) = (Rig::new(&cluster), Seen::new(), Arc::new(Semaphore::new(0)));
    let (api, host) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    let (running, waiting) = (ran.clone(), gate.clone());
    let service = Service::new("vm").concurrency(1).on(move |Ask(text), _| {
        running.push(&*text);
        let gate = waiting.clone();
        async move { Ok(gate.acquire().await.map(|_| text)?) }
    });
    host.register(service).await.unwrap();
    host.register(who("dns")).await.unwrap();

    let (abandoned, brief) = (ask("abandoned"), Address::any("vm").timeout(Duration::from_millis(300)));
    tokio::select! {
        result = api.call("vm", &abandoned) => panic!("{result:?}"),
        () = ran.becomes(&["abandoned"]) => {}
    }
    assert_eq!(api.waiting_calls(), []);
    assert_fails(api.call(brief, &ask("expired")).await, ErrorKind::Timeout, "");
    eventually_eq("expired requests", 1, async || {
        host.stats().get(Ask::NAME).map_or(0, |stats| stats.expired)
    })
    .await;
    assert_eq!(api.call("dns", &ask("")).await.unwrap(), "host");

    gate.add_permits(1);
    assert_eq!(api.call("vm", &ask("next")).await.unwrap(), "next");
    assert_eq!(ran.all(), ["abandoned", "next"]);
    let stats = &api.stats()[Ask::NAME];
    assert_eq!((stats.sent, stats.calls, stats.failed_calls, stats.timeouts), (4, 3, 1, 1));
    assert!(!stats.median_latency.is_zero() && stats.median_latency <= stats.max_latency);

    // A request that a broker has twice is answered twice, and one that it held too long not at all.
    let requests = cluster.await_stored(&rig.topic("requests"), 4).await;
    let producer = producing::started(cluster.producer()).await;
    for text in ["expired", "next"] {
        let stored = requests.iter().find(|stored| stored.text().contains(&format!("\"{text}\""))).unwrap();
        let copy = liftmq::Message::new(rig.topic("requests"), stored.payload());
        producer.send(copy.tag(stored.property("TAGS").unwrap())).await.unwrap();
    }
    ran.becomes(&["abandoned", "next", "next"]).await;
    eventually_eq("expired requests", 2, async || host.stats()[Ask::NAME].expired).await;
    assert_eq!(api.call("vm", &ask("last")).await.unwrap(), "last");
    assert_eq!(api.stats()[Ask::NAME].calls, 4);
}

async fn calls_come_in_several_forms(cluster: Cluster) {
    let (rig, seen) = (Rig::new(&cluster), Seen::new());
    let (api, host) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    let [running, most] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let (peak, together, noting) = (most.clone(), Arc::new(tokio::sync::Barrier::new(3)), seen.clone());
    let service = Service::new("vm")
        .on(move |Ask(text), _| {
            let (running, together) = (running.clone(), together.clone());
            peak.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            async move {
                together.wait().await;
                running.fetch_sub(1, SeqCst);
                if text == "4" { Err("not four".into()) } else { Ok(text) }
            }
        })
        .on(move |Other(text), _| {
            noting.push(&*text);
            async { Ok(text) }
        });
    host.register(service).await.unwrap();

    let results = api.call_all((0..9).map(|number| ("vm", ask(number))), 3).await;
    let shown: Vec<_> =
        results.into_iter().map(|result| result.unwrap_or_else(|error| error.to_string())).collect();
    assert_eq!(shown, ["0", "1", "2", "3", "not four", "5", "6", "7", "8"]);
    assert_eq!(most.load(SeqCst), 3);
    assert_fails(api.call_all([("vm", ask(0))], 0).await.remove(0), ErrorKind::InvalidInput, "parallelism");

    let call_then = async |service: &str| {
        let (done, result) = oneshot::channel();
        api.call_then(service, &Other("called".into()), |reply| drop(done.send(reply)));
        result.await.unwrap()
    };
    assert_eq!(call_then("vm").await.unwrap(), "called");
    assert_fails(call_then("").await, ErrorKind::InvalidInput, "service name");

    api.send("vm", &Other("sent".into())).await.unwrap();
    host.send(Address::local("vm"), &Other("local".into())).await.unwrap();
    assert_fails(api.send("dns", &ask("")).await, ErrorKind::NoSuchService, "dns");
    seen.becomes(&["called", "sent", "local"]).await;
}

async fn the_callers_trace_reaches_the_handler(cluster: Cluster) {
    opentelemetry::global::set_text_map_propagator(
        opentelemetry_sdk::propagation::TraceContextPropagator::new(),
    );
    let rig = Rig::new(&cluster);
    let (api, host) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    let outer = Service::new("outer")
        .on(|request: Ask, context| async move { Ok(context.bus().call("inner", &request).await?) });
    let inner = Service::new("inner").on(|_: Ask, _| async {
        tokio::task::yield_now().await;
        let (trace, otel) = (Trace::current().unwrap(), opentelemetry::Context::current());
        Ok(json!([trace.id(), trace.field("user"), otel.span().span_context().trace_id().to_string()])
            .to_string())
    });
    tokio::try_join!(host.register(outer), api.register(inner)).unwrap();

    let span = SpanContext::new(0xabc.into(), 1.into(), TraceFlags::SAMPLED, false, TraceState::default());
    let (request, otel) = (ask(""), opentelemetry::Context::new().with_remote_span_context(span));
    let call =
        Trace::with_id("t-17").with("user", "ada").scope(api.call("outer", &request)).with_context(otel);
    assert_eq!(call.await.unwrap(), json!(["t-17", "ada", format!("{:032x}", 0xabc)]).to_string());

    let heavy = Trace::new().with("notes", "x".repeat(17_000)).scope(api.call("outer", &request));
    assert_fails(heavy.await, ErrorKind::InvalidInput, "the limit is 16384");
}

async fn a_reply_that_cannot_be_pushed_goes_by_topic(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let host = patient(&net.address(), &rig.name, "vms", "host").start().await.unwrap();
    let api = rig.node("api", "api").await;
    host.register(who("vm")).await.unwrap();
    assert_eq!(api.call("vm", &ask("")).await.unwrap(), "host");
    assert_eq!(cluster.stored(&rig.topic("replies")).await.len(), 0);

    net.on(REPLY_SENDS).answer(3);
    assert_eq!(api.call("vm", &ask("")).await.unwrap(), "host");
    assert_eq!(cluster.stored(&rig.topic("replies")).await.len(), 1);
}

async fn withdrawing_a_service_fails_no_call(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let api = patient(&net.address(), &rig.name, "api", "api").start().await.unwrap();
    let (old, new) = tokio::join!(rig.node("vms", "old"), rig.node("vms", "new"));
    old.register(who("vm")).await.unwrap();
    assert_eq!(api.call("vm", &ask("")).await.unwrap(), "old");

    let on_its_way = net.on(SENDS).topic(&rig.topic("requests")).hold_request();
    let hand_over = async {
        on_its_way.await_hits(1).await;
        new.register(who("vm")).await.unwrap();
        old.unregister("vm").await.unwrap();
        on_its_way.lift();
    };
    let request = ask("");
    assert_eq!(tokio::join!(api.call("vm", &request), hand_over).0.unwrap(), "new");
}
