use liftmq::{Queue, Received, StartFrom, allocator};
use liftmq_tests::inbox::{Inbox, reader};
use liftmq_tests::*;

use crate::common::*;

behaviour!(
    a_sound_group_has_no_fault,
    missing_topics_and_groups_are_named,
    different_subscriptions_are_named
);
behaviour!(a_duplicate_client_id_is_named, queues_without_an_owner_are_named, a_stuck_offset_is_named);

async fn examine(cluster: &Cluster, flags: &str) -> Ended {
    Liftmq::at(cluster.name_server()).run(&format!("doctor --json --wait 300ms {flags}")).await
}

async fn a_sound_group_has_no_fault(cluster: Cluster) {
    let (topic, group) = (cluster.topic(2).await, cluster.group());
    let member = async |tags| {
        let builder = liftmq::PushConsumer::builder(&group).name_server(cluster.name_server());
        Inbox::start(builder.request_timeout(PATIENCE).subscribe(&topic, tags)).await
    };
    let members = [member("eu || us").await, member("us||eu").await];
    eventually("a rebalance", async || members.iter().all(|member| member.consumer.assignment().len() == 2))
        .await;
    // The members want none of these, and commit past them only when their long polls end.
    cluster.fill(&queue(&topic, BROKER_A, 0), ["untagged"]).await;
    examine(&cluster, &format!("--topic {topic}")).await.ok().prints(&format!("group {group} has 2 members"));
}

async fn missing_topics_and_groups_are_named(cluster: Cluster) {
    let (topic, group) = (cluster.unique("t"), cluster.group());
    examine(&cluster, &format!("--topic {topic}")).await.finds("missing-topic", &topic);
    examine(&cluster, &format!("--group {group}")).await.finds("missing-group", &group);
    examine(&cluster, &format!("--topic {topic}|x")).await.prints(&format!("topic create '{topic}|x'"));
    let member = Inbox::start(reader(&group, cluster.name_server(), &topic)).await;
    cluster.put_topic(&topic.to_uppercase(), &[BROKER_A], 1).await;
    examine(&cluster, &format!("--topic {topic}")).await.prints(&topic.to_uppercase());
    member.consumer.shutdown().await.unwrap();

    let (topic, group) = (cluster.unique("t"), cluster.group());
    let member = cluster.stand_in("waiting", &group, &topic, "*").await;
    examine(&cluster, &format!("--group {group}")).await.finds("missing-topic", &topic);
    drop(member);
    eventually("it to leave", async || cluster.members(&group, BROKER_B).await.is_empty()).await;
    eventually("it to leave", async || cluster.members(&group, BROKER_A).await.is_empty()).await;
    examine(&cluster, &format!("--group {group}")).await.finds("no-members", &group);
}

async fn different_subscriptions_are_named(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let _all = Inbox::start(reader(&group, cluster.name_server(), &topic)).await;
    let some = Inbox::start(reader(&group, cluster.name_server(), &topic)).await;
    some.consumer.subscribe(&topic, "eu").await.unwrap();
    let side = format!("[{topic} (eu)] by {}", some.consumer.client_id().unwrap());
    examine(&cluster, &format!("--group {group}")).await.finds("different-subscriptions", &side);
}

async fn a_duplicate_client_id_is_named(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let twin = async || cluster.stand_in("172.17.0.1@DEFAULT", &group, &topic, "*").await;
    let _twins = (twin().await, twin().await);
    examine(&cluster, &format!("--group {group}"))
        .await
        .finds("duplicate-client-id", "172.17.0.1@DEFAULT on 2");
}

async fn queues_without_an_owner_are_named(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let only_a = allocator::Fixed::new([Queue::new(&topic, BROKER_A, 0)]);
    let _member = Inbox::start(reader(&group, cluster.name_server(), &topic).allocator(only_a)).await;
    let orphan = format!("reads {topic}/broker-b/0");
    examine(&cluster, &format!("--group {group}")).await.finds("unowned-queues", &orphan);
}

async fn a_stuck_offset_is_named(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let target = queue(&topic, BROKER_B, 0);
    cluster.fill(&target, ["fine", "hangs", "fine"]).await;
    let builder = reader(&group, cluster.name_server(), &topic).start_from(StartFrom::First);
    let consumer = builder.handler(async |message: Received| {
        if message.body() == b"hangs" {
            message.cancelled().await;
        }
        Ok(())
    });
    let consumer = consumer.build().unwrap();
    consumer.start().await.unwrap();
    eventually_eq("the first commit", 1, async || cluster.committed(&group, &target).await).await;
    let place = format!("offset 1 of {topic}/broker-b/0 (read by {})", consumer.client_id().unwrap());
    examine(&cluster, &format!("--group {group}")).await.finds("stuck-offset", &place);
}
