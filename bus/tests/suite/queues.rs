//! Jobs and publications.

use std::future::{Ready, ready};

use futures_util::future::try_join_all;
use liftmq_bus::{Context, Envelope, ErrorKind, Failure, Message, SubscriptionSettings};
use liftmq_tests::*;
use serde::{Deserialize, Serialize};

use crate::rig::*;

behaviour!(
    one_worker_gets_each_job,
    a_failing_job_is_retried_and_dead_lettered,
    one_node_of_each_application_gets_a_publication,
    a_backlog_in_one_model_delays_no_other,
);

#[derive(Serialize, Deserialize)]
struct Started {
    zone: String,
    id: u32,
}

impl Message for Started {
    const NAME: &str = "Started";

    fn label(&self) -> Option<&str> {
        Some(&self.zone)
    }
}

pub fn noting<M: Serialize>(seen: &Seen) -> impl Fn(M, Context) -> Ready<Result<(), Failure>> + use<M> {
    let seen = seen.clone();
    move |message, _| {
        let value = serde_json::to_value(message).unwrap();
        seen.push(value.as_str().map_or_else(|| value["id"].to_string(), str::to_owned));
        ready(Ok(()))
    }
}

async fn one_worker_gets_each_job(cluster: Cluster) {
    let (rig, first, second) = (Rig::new(&cluster), Seen::new(), Seen::new());
    let (a, b) = tokio::join!(rig.node("vms", "a"), rig.node("backups", "b"));
    a.produce(&ask("early")).await.unwrap();
    let worker = a.consume(noting::<Ask>(&first)).await.unwrap();
    assert_eq!(first.next().await, "early");
    worker.stop().await.unwrap();

    let (worker, _other) =
        tokio::try_join!(a.consume(noting::<Ask>(&first)), b.consume(noting::<Ask>(&second))).unwrap();
    rig.await_balance(worker.group(), 2).await;
    for number in 0..20 {
        a.produce(&ask(number)).await.unwrap();
    }
    eventually_eq("the jobs done", 20, async || first.count() + second.count()).await;
    let mut all: Vec<u32> =
        [first.all(), second.all()].concat().iter().map(|text| text.parse().unwrap()).collect();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..20));
    assert!(first.count() > 0 && second.count() > 0);

    assert_fails(a.consume(noting::<Ask>(&first)).await, ErrorKind::InvalidInput, "already consumes");
    let labelled = a.consume_with(SubscriptionSettings::new().label("eu"), noting::<Other>(&first));
    assert_fails(labelled.await, ErrorKind::InvalidInput, "for publications");
}

async fn a_failing_job_is_retried_and_dead_lettered(cluster: Cluster) {
    let (rig, tries) = (Rig::new(&cluster), Seen::new());
    let (bus, trying) = (rig.node("vms", "a").await, tries.clone());
    let work = move |Ask(text), context: Context| {
        trying.push(format!("{text} {}", context.attempt()));
        async move {
            match (text.as_str(), context.attempt()) {
                ("flaky", 1) => panic!("not yet"),
                ("hopeless", _) => Err("never".into()),
                ("invalid", _) => Err(Failure::new("invalid", "no such VM").permanent()),
                _ => Ok(()),
            }
        }
    };
    let worker = bus.consume_with(SubscriptionSettings::new().max_retries(2), work).await.unwrap();
    for text in ["flaky", "hopeless", "invalid"] {
        bus.produce(&ask(text)).await.unwrap();
    }
    let (producer, unreadable) = (producing::started(cluster.producer()).await, ["not JSON", r#"{"v":2}"#]);
    for body in unreadable {
        producer.send(liftmq::Message::new(rig.topic("job--test|Ask"), body)).await.unwrap();
    }

    tries.becomes(&["flaky 1", "flaky 2", "hopeless 1", "hopeless 2", "hopeless 3", "invalid 1"]).await;
    let letters = cluster.await_stored(&format!("%DLQ%{}", worker.group()), 4).await;
    let read = |letter: &Stored| {
        Envelope::parse(&letter.payload()).map_or_else(|_| letter.text(), |job| job.json().to_owned())
    };
    let mut bodies: Vec<_> = letters.iter().map(read).collect();
    bodies.sort();
    assert_eq!(bodies, [r#""hopeless""#, r#""invalid""#, unreadable[0], unreadable[1]]);
    assert_fails(Envelope::parse(unreadable[1].as_bytes()), ErrorKind::Decode, "format version 2");
    let stats = &bus.stats()[Ask::NAME];
    assert_eq!((stats.sent, stats.handled, stats.handler_failures), (3, 1, 5));
}

async fn one_node_of_each_application_gets_a_publication(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let (a, b, c) = tokio::join!(rig.node("billing", "a"), rig.node("billing", "b"), rig.node("audit", "c"));
    let [billing, audit, european, again, others] = [(); 5].map(|()| Seen::new());
    let publish = async |ids: std::ops::Range<u32>| {
        for id in ids {
            c.publish(&Started { zone: if id % 2 == 0 { "eu" } else { "us" }.into(), id }).await.unwrap();
        }
    };
    publish(100..101).await;
    cluster.await_stored(&rig.topic("pub--Started"), 1).await;
    let shared = a.subscribe(noting::<Started>(&billing)).await.unwrap();
    b.subscribe(noting::<Started>(&billing)).await.unwrap().detach();
    let auditor = c.subscribe(noting::<Started>(&audit)).await.unwrap();
    // Further listeners on one node of an application leave the other node's share as it is.
    b.subscribe_with(SubscriptionSettings::new().label("eu"), noting::<Started>(&european))
        .await
        .unwrap()
        .detach();
    b.subscribe_with(SubscriptionSettings::new().name("again"), noting::<Started>(&again))
        .await
        .unwrap()
        .detach();
    b.subscribe(noting::<Other>(&others)).await.unwrap().detach();
    rig.await_balance(shared.group(), 2).await;

    publish(0..8).await;
    c.publish(&Other("other".into())).await.unwrap();
    for seen in [&billing, &audit, &again] {
        seen.becomes(&Vec::from_iter(0..8)).await;
    }
    european.becomes(&[0, 2, 4, 6]).await;
    others.becomes(&["other"]).await;
    // A proxy keeps its groups' members to itself.
    if rig.address == cluster.name_server() {
        let group = rig.topic("sub--billing--Started--is--eu");
        assert_eq!(rig.admin().await.members(&group).await.unwrap().value.subscriptions[0].tags, ["eu"]);
    }

    auditor.stop().await.unwrap();
    publish(8..10).await;
    let _back = c.subscribe(noting::<Started>(&audit)).await.unwrap();
    audit.becomes(&Vec::from_iter(0..10)).await;
    assert_fails(
        c.publish(&Started { zone: "eu || us".into(), id: 0 }).await,
        ErrorKind::InvalidInput,
        "label",
    );
}

async fn a_backlog_in_one_model_delays_no_other(cluster: Cluster) {
    let (rig, seen) = (Rig::new(&cluster), Seen::new());
    let (api, host) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    let stuck = |_: Ask, _| std::future::pending();
    let _stuck = tokio::try_join!(host.consume(stuck), host.subscribe(stuck)).unwrap();
    host.register(liftmq_bus::Service::new("stuck").on(|_: Ask, _| std::future::pending())).await.unwrap();
    let _stuck = host.on_broadcast(|_: Ask, _| std::future::pending()).unwrap();
    let (request, api) = (&ask("backlog"), &api);
    let flood = |_| async move {
        tokio::try_join!(
            api.produce(request),
            api.publish(request),
            api.send("stuck", request),
            api.broadcast(request)
        )
    };
    try_join_all((0..1000).map(flood)).await.unwrap();

    let _free =
        tokio::try_join!(host.consume(noting::<Other>(&seen)), host.subscribe(noting::<Other>(&seen)))
            .unwrap();
    let hearing = seen.clone();
    let _free = host.on_broadcast(move |Other(text), _| hearing.note(text)).unwrap();
    host.register(who("vm")).await.unwrap();
    assert_eq!(api.call("vm", request).await.unwrap(), "host");
    api.produce(&Other("job".into())).await.unwrap();
    api.publish(&Other("publication".into())).await.unwrap();
    api.broadcast(&Other("broadcast".into())).await.unwrap();
    seen.becomes(&["job", "publication", "broadcast"]).await;
}
