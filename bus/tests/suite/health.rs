//! What a node says of itself: `health` and `on_event`.

use std::sync::Arc;
use std::time::Duration;

use liftmq_bus::{Failure, NodeEvent, Problem};
use liftmq_tests::*;
use tokio::sync::Semaphore;

use crate::rig::*;

behaviour!(a_stuck_queue_and_a_dead_letter_are_reported);
behaviour!([mock] a_node_knows_when_it_is_off_the_bus, a_listener_that_panics_hears_the_next_event);

async fn a_stuck_queue_and_a_dead_letter_are_reported(cluster: Cluster) {
    let (rig, events, gate) = (Rig::new(&cluster), Seen::new(), Arc::new(Semaphore::new(0)));
    let (bus, waiting) =
        (rig.builder("vms", "a").on_event(events.listener()).start().await.unwrap(), gate.clone());
    let work = move |_: Ask, _| {
        let gate = waiting.clone();
        async move { gate.acquire().await.map(|_| Err(Failure::new("invalid", "no such VM").permanent()))? }
    };
    let worker = bus.consume(work).await.unwrap();
    assert!(bus.health().is_ready(), "{:?}", bus.health());

    bus.produce(&ask("")).await.unwrap();
    let stuck = |event| {
        if let NodeEvent::QueueStuck { group, queue, .. } = event { Some((group, queue)) } else { None }
    };
    let (group, queue) = events.until(stuck).await;
    assert_eq!((&*group, queue.topic()), (worker.group(), worker.group()));
    let health = bus.health();
    let is_it =
        |problem: &Problem| matches!(problem, Problem::StuckQueue { queue: listed, .. } if *listed == queue);
    assert!(health.is_live() && health.problems().iter().any(is_it), "{health:?}");

    gate.add_permits(1);
    let letter = |event| if let NodeEvent::DeadLettered { reason, .. } = event { Some(reason) } else { None };
    assert!(events.until(letter).await.to_string().contains("no such VM"));
    eventually("it is ready again", async || bus.health().is_ready()).await;
    bus.shutdown().await.unwrap();
    assert!(matches!(bus.health().problems(), [Problem::ShutDown]) && !bus.health().is_live());
}

async fn a_node_knows_when_it_is_off_the_bus(cluster: Cluster) {
    let (rig, net, events) = (Rig::new(&cluster), cluster.interpose().await, Seen::new());
    let builder = patient(&net.address(), &rig.name, "vms", "a").lease(Duration::from_secs(4));
    let bus = builder.on_event(events.listener()).start().await.unwrap();
    let change = |event| match event {
        NodeEvent::NodeJoined { node, .. } => Some(format!("+{}", node.node())),
        NodeEvent::NodeLeft { node, .. } => Some(format!("-{}", node.node())),
        NodeEvent::OffTheBus { cause, .. } => Some(format!("{cause:?}")),
        _ => None,
    };
    assert_eq!(events.until(change).await, "+a");
    let other = rig.node("vms", "b").await;
    assert_eq!(events.until(change).await, "+b");
    other.shutdown().await.unwrap();
    assert_eq!(events.until(change).await, "-b");

    let problems = async || Vec::from_iter(bus.health().problems().iter().map(ToString::to_string));
    net.broker(BROKER_A).refuse().await;
    eventually("the broker is listed", async || {
        problems().await.contains(&"broker broker-a does not answer".into())
    })
    .await;
    assert!(bus.health().is_live());
    net.broker(BROKER_B).refuse().await;
    assert_eq!(events.until(change).await, "CutOff");
    assert!(!bus.health().is_live());

    [BROKER_A, BROKER_B].iter().for_each(|broker| net.broker(broker).resume());
    assert_eq!(events.until(change).await, "+a");
    eventually_eq("the problems", [""; 0], problems).await;
    let _successor = rig.node("vms", "a").await;
    assert_eq!(events.until(change).await, "Replaced");
    assert!(matches!(bus.health().problems(), [Problem::Replaced]));
}

async fn a_listener_that_panics_hears_the_next_event(cluster: Cluster) {
    let (rig, events) = (Rig::new(&cluster), Seen::new());
    let note = events.listener();
    let listener = move |event| {
        note(event);
        std::panic::resume_unwind(Box::new("on purpose"))
    };
    let _bus = rig.builder("vms", "a").on_event(listener).start().await.unwrap();
    cluster.fill(&queue(&rig.topic("events"), BROKER_A, 0), ["junk"]).await;
    let error = |event| if let NodeEvent::BackgroundError { error, .. } = event { Some(error) } else { None };
    assert!(events.until(error).await.to_string().contains("dropped a message"));
}
