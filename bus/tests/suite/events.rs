//! Broadcasts, and events by path.

use std::future::Ready;
use std::time::Duration;

use liftmq_bus::{ErrorKind, Event};
use liftmq_tests::*;

use crate::rig::*;

behaviour!(every_live_node_gets_a_broadcast, listeners_get_what_their_patterns_match);
behaviour!([mock] a_bad_listener_holds_up_no_other, a_listener_that_falls_too_far_behind_is_told, a_broker_that_was_away_replays_nothing);

fn paths(seen: &Seen) -> impl Fn(Event) -> Ready<()> + use<> {
    let seen = seen.clone();
    move |event| seen.note(event.path())
}

async fn every_live_node_gets_a_broadcast(cluster: Cluster) {
    let (rig, seen) = (Rig::new(&cluster), Seen::new());
    let sender = rig.node("api", "sender").await;
    sender.broadcast(&ask("before")).await.unwrap();
    cluster.await_stored(&rig.topic("broadcasts"), 1).await;
    let (a, b) = tokio::join!(rig.node("vms", "a"), rig.node("vms", "b"));
    for node in [&sender, &a, &b] {
        let seen = seen.clone();
        let hear = move |Ask(text), context: liftmq_bus::Context| {
            seen.note(format!("{} {text} {}", context.origin().node(), context.bus().origin().node()))
        };
        node.on_broadcast(hear).unwrap().detach();
    }
    a.broadcast(&Other("unwanted".into())).await.unwrap();
    a.broadcast(&ask("to")).await.unwrap();
    sender.broadcast(&ask("to")).await.unwrap();
    seen.becomes(&["a to a", "a to b", "a to sender", "sender to a", "sender to b", "sender to sender"])
        .await;
}

async fn listeners_get_what_their_patterns_match(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (here, there) = tokio::join!(rig.node("api", "here"), rig.node("vms", "there"));
    let [states, all, local, once, dropped] = [(); 5].map(|()| Seen::new());
    let (noting, first) = (states.clone(), once.clone());
    let _listeners = [
        here.listen("/vm/{id}/state", move |event| {
            let (id, state) = (event.variable("id").unwrap(), event.data::<String>().unwrap());
            noting.note(format!("{id} {state} at {}", event.origin().node()))
        }),
        here.listen("**", paths(&all)),
        here.listen_local("/vm/*/**", paths(&local)),
        here.listen("**", move |event| {
            event.stop_listening();
            first.note(event.path())
        }),
    ]
    .map(Result::unwrap);
    let guard = here.listen("**", paths(&dropped)).unwrap();

    here.fire("/vm/1/state", "running").await.unwrap();
    dropped.becomes(&["/vm/1/state"]).await;
    drop(guard);
    there.fire("/vm/2/state", "stopped").await.unwrap();
    there.fire("/host/3", &3).await.unwrap();

    // Every event is stored a second time, as after a retried send, and a last one follows in each queue.
    let (topic, producer) = (rig.topic("events"), producing::started(cluster.producer()).await);
    let stored = cluster.await_stored(&topic, 3).await;
    let template = stored.iter().find(|event| event.text().contains("/host/3")).unwrap();
    for queue in producer.queues(&topic).await.unwrap() {
        let mut last: serde_json::Value = serde_json::from_slice(&template.payload()).unwrap();
        (last["id"], last["to"]) = (queue.broker().into(), "/last".into());
        for body in stored.iter().map(Stored::text).chain(["junk".to_owned(), last.to_string()]) {
            producer.send(liftmq::Message::new(&topic, body).queue(queue.clone())).await.unwrap();
        }
    }
    all.becomes(&["/vm/1/state", "/vm/2/state", "/host/3", "/last", "/last"]).await;
    states.becomes(&["1 running at here", "2 stopped at there"]).await;
    for seen in [local, once, dropped] {
        assert_eq!(seen.all(), ["/vm/1/state"]);
    }

    let (states, expected) = (Seen::<u32>::new(), Vec::from_iter(0..30));
    let noting = states.clone();
    let _ordered = here.listen("/disk", move |event| noting.note(event.data::<u32>().unwrap())).unwrap();
    for number in &expected {
        there.fire("/disk", number).await.unwrap();
    }
    eventually_eq("one path's events", expected, async || states.all()).await;

    assert_fails(here.fire("vm", &0).await, ErrorKind::InvalidInput, "must start with /");
    assert_fails(here.listen("/vm-*", paths(&all)), ErrorKind::InvalidInput, "whole segment");
}

async fn a_bad_listener_holds_up_no_other(cluster: Cluster) {
    let (rig, good, panicking) = (Rig::new(&cluster), Seen::new(), Seen::new());
    let (here, there) = tokio::join!(rig.node("api", "here"), rig.node("vms", "there"));
    let noting = panicking.clone();
    let _slow = here.listen("**", |_| std::future::pending()).unwrap();
    let _panicking = here.listen("**", move |event| -> Ready<()> {
        noting.push(event.path());
        panic!("on purpose")
    });
    let _good = here.listen("**", paths(&good)).unwrap();
    for (node, path) in [(&there, "/1"), (&here, "/2"), (&there, "/3")] {
        node.fire(path, &()).await.unwrap();
    }
    good.becomes(&["/1", "/2", "/3"]).await;
    panicking.becomes(&["/1", "/2", "/3"]).await;
}

async fn a_listener_that_falls_too_far_behind_is_told(cluster: Cluster) {
    let (rig, good) = (Rig::new(&cluster), Seen::new());
    // The bulk is added on delivery, which spares the brokers. Half of it is in a header.
    let half = "x".repeat(1_500_000);
    let body = serde_json::value::to_raw_value(&half).unwrap();
    let inflate = move |stage, envelope: &mut liftmq_bus::Envelope| match stage {
        liftmq_bus::Stage::Delivery => {
            envelope.set_header("bulk", &half);
            Ok(envelope.set_body(&body)?)
        }
        _ => Ok(()),
    };
    let bus = rig.builder("api", "a").interceptor(inflate).start().await.unwrap();
    let (slow, quick) =
        (bus.listen("**", |_| std::future::pending()).unwrap(), bus.listen("**", paths(&good)).unwrap());
    for _ in 0..25 {
        bus.fire("/big", &()).await.unwrap();
        good.next().await;
    }
    assert_eq!((slow.missed(), quick.missed()), (2, 0));
}

async fn a_broker_that_was_away_replays_nothing(cluster: Cluster) {
    let (rig, seen, broker) = (Rig::new(&cluster), Seen::new(), cluster.mock().broker(BROKER_B));
    let early = rig.node("vms", "early").await;
    for number in 0..8 {
        early.fire(&format!("/old/{number}"), &()).await.unwrap();
    }
    early.shutdown().await.unwrap();
    broker.stop();
    let late = rig.builder("api", "late").lease(Duration::from_secs(4)).start().await.unwrap();
    let _listener = late.listen("**", paths(&seen)).unwrap();

    broker.restart().unwrap();
    let next = rig.node("vms", "next").await;
    let new: Vec<_> = (0..8).map(|number| format!("/new/{number}")).collect();
    for path in &new {
        next.fire(path, &()).await.unwrap();
    }
    let on_it = cluster.read_queue(&queue(&rig.topic("events"), BROKER_B, 0)).await;
    assert!(["/old", "/new"].iter().all(|path| on_it.iter().any(|event| event.text().contains(path))));
    seen.becomes(&new).await;
    eventually_eq("the live nodes", 2, async || late.nodes().len()).await;
}
