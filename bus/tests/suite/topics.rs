//! Which topics a node creates, and which it leaves alone.

use liftmq_bus::{ErrorKind, NodeEvent};
use liftmq_remoting::protocol::command::perm;
use liftmq_tests::*;

use crate::queues::noting;
use crate::rig::*;

behaviour!(
    a_drained_broker_stays_drained,
    a_deleted_topic_is_made_again,
    a_slow_creation_holds_no_other_type
);
behaviour!([mock] topics_stay_within_the_buss_cluster, a_topic_whose_broker_is_unlisted_is_not_made_elsewhere);

pub const CREATE_TOPIC: i32 = 17;
const LIST_BROKERS: i32 = 106;
const JOBS: &str = "job--test|Ask";

async fn hosts(rig: &Rig, kind: &str) -> Vec<String> {
    let route = rig.cluster.route(&rig.topic(kind)).await.unwrap_or_default();
    let mut hosts = Vec::from_iter(route.queue_datas.into_iter().map(|data| data.broker_name));
    hosts.sort();
    hosts
}

async fn a_drained_broker_stays_drained(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    for kind in ["presence", "requests", "replies", "broadcasts", "events", JOBS] {
        cluster.put_topic(&rig.topic(kind), &[BROKER_A], 3).await;
    }
    cluster.put_topic_with(&rig.topic("presence"), &[BROKER_B], 1, |put| put.perm = perm::READ).await;
    let bus = patient(&net.address(), &rig.name, "vms", "a").start().await.unwrap();
    bus.produce(&ask("")).await.unwrap();
    assert_eq!(net.requests([CREATE_TOPIC]).len(), 0);

    bus.produce(&Other(String::new())).await.unwrap();
    assert_eq!(hosts(&rig, "job--test|Other").await, [BROKER_A]);
}

async fn a_deleted_topic_is_made_again(cluster: Cluster) {
    let (rig, seen, events) = (Rig::new(&cluster), Seen::new(), Seen::new());
    let api = rig.builder("api", "api").on_event(events.listener()).start().await.unwrap();
    let (admin, topic) = (rig.admin().await, rig.topic(JOBS));
    let await_creation = async || {
        events
            .until(|event| {
                matches!(event, NodeEvent::TopicCreated { topic: made, .. } if made == topic).then_some(())
            })
            .await
    };
    api.produce(&ask("lost")).await.unwrap();
    await_creation().await;

    // By a sender.
    admin.delete_topic(&topic).await.unwrap();
    api.produce(&ask("first")).await.unwrap();
    await_creation().await;
    let _worker = api.consume(noting::<Ask>(&seen)).await.unwrap();
    assert_eq!(seen.next().await, "first");

    // By a worker, and by a reader.
    let host = rig.node("vms", "host").await;
    host.register(who("vm")).await.unwrap();
    for kind in [JOBS, "requests"] {
        admin.delete_topic(&rig.topic(kind)).await.unwrap();
        eventually_eq("its brokers", [BROKER_A, BROKER_B], async || hosts(&rig, kind).await).await;
    }
    host.produce(&ask("second")).await.unwrap();
    eventually("the job is done", async || seen.all().contains(&"second".into())).await;
    assert_eq!(api.call("vm", &ask("")).await.unwrap(), "host");
}

async fn a_slow_creation_holds_no_other_type(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let bus = patient(&net.address(), &rig.name, "vms", "a").start().await.unwrap();
    let held = net.on([CREATE_TOPIC]).topic(&rig.topic(JOBS)).hold_request();
    let other = async {
        held.await_hits(2).await;
        bus.produce(&Other(String::new())).await.unwrap();
        held.lift();
    };
    let job = ask("");
    let (produced, ()) =
        tokio::join!(futures_util::future::try_join_all((0..100).map(|_| bus.produce(&job))), other);
    produced.unwrap();
    assert_eq!(held.hits(), 2);
}

async fn topics_stay_within_the_buss_cluster(cluster: Cluster) {
    let (rig, net) = (Rig::new(&cluster), cluster.interpose().await);
    let _other_cluster = net.on([LIST_BROKERS]).edit_reply(|_, reply| {
        // It is not JSON, as a broker's id is a bare number. Brokers are listed by name.
        let text = String::from_utf8(reply.body.to_vec()).unwrap();
        let (first, second) = text.split_at(text.find(BROKER_B).unwrap());
        reply.body = (first.to_owned() + &second.replacen("DefaultCluster", "Other", 1)).into();
    });
    let node = |name| patient(&net.address(), &rig.name, "vms", name);
    assert_fails(
        node("a").cluster("Typo").start().await,
        ErrorKind::MissingTopic,
        "no broker of cluster \"Typo\"",
    );
    node("a").cluster("Other").start().await.unwrap();
    node("b").start().await.unwrap().produce(&ask("")).await.unwrap();
    for kind in ["presence", "events", JOBS] {
        assert_eq!(hosts(&rig, kind).await, [BROKER_B]);
    }
}

/// A name server that has restarted looks the same.
async fn a_topic_whose_broker_is_unlisted_is_not_made_elsewhere(cluster: Cluster) {
    let (rig, seen) = (Rig::new(&cluster), Seen::new());
    cluster.put_topic(&rig.topic(JOBS), &[BROKER_B], 1).await;
    let bus = rig.node("vms", "a").await;
    let _worker = bus.consume(noting::<Ask>(&seen)).await.unwrap();
    cluster.mock().broker(BROKER_B).stop();
    stays("no broker has it", std::time::Duration::from_secs(7), async || hosts(&rig, JOBS).await.is_empty())
        .await;
    cluster.mock().broker(BROKER_B).restart().unwrap();
    bus.produce(&ask("job")).await.unwrap();
    assert_eq!(seen.next().await, "job");
}
