//! The harness's own tests.

use std::time::Duration;

use liftmq_remoting::protocol::command::GetMaxOffset;
use liftmq_tests::*;

behaviour!([mock, apache] within 300: own_broker_freezes_dies_and_restarts);

async fn own_broker_freezes_dies_and_restarts(setup: Setup) {
    let mut cluster = setup.apache_broker(["flushDiskType=SYNC_FLUSH"]).start().await;
    let topic = cluster.topic(1).await;
    cluster.fill(&queue(&topic, BROKER_A, 0), ["kept"]).await;

    cluster.freeze(BROKER_A).await;
    let query = GetMaxOffset { topic: topic.clone(), ..GetMaxOffset::default() };
    assert!(tokio::time::timeout(Duration::from_millis(300), cluster.call(BROKER_A, &query)).await.is_err());
    cluster.thaw(BROKER_A).await;
    cluster.call(BROKER_A, &query).await.unwrap();

    cluster.kill(BROKER_A).await;
    eventually("the route goes", async || cluster.route(&topic).await.is_none()).await;
    cluster.restart(BROKER_A).await;
    assert_eq!(cluster.await_stored(&topic, 1).await[0].text(), "kept");
}
