//! Consumers on brokers that are set up differently, or killed.

use liftmq::{ErrorKind, Filter};
use liftmq_remoting::protocol::command::{GetMaxOffset, PutTopic};
use liftmq_tests::consuming::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;

behaviour!([mock, apache] within 400:
    a_replica_is_read_while_its_master_is_down,
    a_plain_broker_refuses_sql_at_start_and_is_read_again_after_a_crash,
    consumers_of_two_clusters_with_one_topic_stay_apart,
);

async fn a_replica_is_read_while_its_master_is_down(setup: Setup) {
    let setup = setup.mock(|mock| mock.replicas(true)).apache_broker(["slaveReadEnable=true"]);
    let mut cluster = setup.start().await;
    let topic = cluster.topic(1).await;
    let first = queue(&topic, BROKER_A, 0);
    if cluster.target().is_mock() {
        cluster.fill(&first, texts(0..10)).await;
    } else {
        let replica = cluster.add_broker("replica", BROKER_A, &["brokerId=1", "brokerRole=SLAVE"]).await;
        if !cluster.target().is_v4() {
            // 5.x copies topics only after a minute.
            let (topic, filter_type) = (topic.clone(), "SINGLE_TAG".into());
            let put = PutTopic {
                topic,
                read_queues: 1,
                write_queues: 1,
                perm: 6,
                filter_type,
                ..Default::default()
            };
            cluster
                .call_address(&replica, &PutTopic { default_topic: "TBW102".into(), ..put })
                .await
                .unwrap();
        }
        cluster.fill(&first, texts(0..10)).await;
        let end = GetMaxOffset { topic: topic.clone(), queue_id: 0, broker_name: BROKER_A.into() };
        eventually_eq("the replica's end", 10, async || {
            cluster.call_address(&replica, &end).await.unwrap().offset
        })
        .await;
    }
    let (running, fresh) = (Seen::default(), Seen::default());
    let member = |seen: &Seen| {
        patient_push(&cluster.group(), cluster.name_server()).subscribe(&topic, "*").handler(seen.accepting())
    };
    // With no room to pull ahead, it has to fetch the rest from the replica.
    let (early, late) = (member(&running).max_buffered_bytes(1).build().unwrap(), member(&fresh));
    early.start().await.unwrap();
    early.pause().unwrap();

    cluster.kill(BROKER_A).await;
    eventually("the master leaves the route", async || {
        cluster.route(&topic).await.is_some_and(|route| !route.broker_datas[0].broker_addrs.contains_key(&0))
    })
    .await;
    early.resume().unwrap();
    let _late = late.started().await;
    assert_eq!(fresh.await_sorted(10).await, texts(0..10));
    running.await_distinct(10).await;
}

async fn a_plain_broker_refuses_sql_at_start_and_is_read_again_after_a_crash(setup: Setup) {
    let setup = setup.mock(|mock| mock.sql_filters(false));
    let mut cluster = setup.apache_broker(["enablePropertyFilter=false"]).start().await;
    let stage = Stage::with(&cluster, ["before"]).await;
    let error = stage.push_of(Filter::sql("amount > 1")).try_started().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, &["enablePropertyFilter=true"]);

    let _consumer = stage.push().orderly().started().await;
    stage.await_committed(1).await;
    cluster.kill(BROKER_A).await;
    cluster.restart(BROKER_A).await;
    stage.fill(["after"]).await;
    stage.await_committed(2).await;
    assert_eq!(stage.seen.count_of("after"), 1);
}

async fn consumers_of_two_clusters_with_one_topic_stay_apart(setup: Setup) {
    let (first, second) = tokio::join!(setup.another().start(), setup.start());
    let mut readers = Vec::new();
    for (cluster, name) in [(&first, "first"), (&second, "second")] {
        cluster.put_topic("orders", &[BROKER_A], 1).await;
        let (seen, builder) = (Seen::default(), patient_push("billing", cluster.name_server()));
        readers.push((
            builder.subscribe("orders", "*").handler(seen.accepting()).started().await,
            seen,
            name,
        ));
        cluster.fill(&queue("orders", BROKER_A, 0), [name; 2]).await;
    }
    for (consumer, seen, name) in readers {
        seen.await_texts(2).await;
        consumer.shutdown().await.unwrap();
        assert_eq!(seen.texts(), [name; 2]);
    }
}
