use liftmq_nameserver_mock::{MockCluster, RequestKind};
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::compression::Codec;
use tokio::time::Instant;

use crate::client::*;

#[tokio::test]
async fn stored_messages_are_shown_decompressed() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let send = message("", &[("TAGS", "eu"), ("KEYS", "k1 k2"), ("UNIQ_KEY", "ID"), ("own", "1")]);
    let body = Codec::Zstd.compress(b"paid").unwrap().into();
    client.call(SendMessage { body, sys_flag: Some(Codec::Zstd.sys_flag()), ..send }).await.unwrap();

    let [found] = &cluster.messages(TOPIC)[..] else { panic!("one was sent") };
    assert_eq!((found.broker(), found.topic(), found.queue_id(), found.offset()), ("broker-a", TOPIC, 0, 0));
    assert_eq!((found.body(), found.is_compressed()), ("paid".into(), true));
    assert_eq!((found.id(), found.tag(), found.property("own")), (Some("ID"), Some("eu"), Some("1")));
    assert_eq!(found.keys().collect::<Vec<_>>(), ["k1", "k2"]);
    assert_eq!(found.properties().collect::<Vec<_>>(), [("own", "1")]);
    assert!(found.system_properties().any(|property| property == ("TAGS", "eu")));
}

#[tokio::test]
async fn offsets_and_lag_follow_commits() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let broker = cluster.broker("broker-a");
    for client in [&client, &client, &Client::of(&cluster.broker("broker-b"))] {
        client.send("a").await.unwrap();
    }
    assert_eq!((broker.committed_offset(GROUP, TOPIC, 0), cluster.lag(GROUP, TOPIC)), (None, 3));
    let sys_flag = pull_flag::INLINE_SUBSCRIPTION | pull_flag::COMMIT;
    client.call(Pull { sys_flag, commit_offset: 2, ..pull_from(2) }).await.unwrap();
    assert_eq!((broker.committed_offset(GROUP, TOPIC, 0), cluster.lag(GROUP, TOPIC)), (Some(2), 1));
}

#[tokio::test]
async fn the_log_keeps_the_latest_requests_without_their_bodies() {
    let (cluster, client) = start(MockCluster::builder()).await;
    Client::of(&cluster.name_servers()[0]).route().await.unwrap();
    client.send("four").await.unwrap();
    let log = cluster.requests();
    let summary: Vec<_> =
        log.iter().map(|r| (r.server(), r.kind(), r.topic(), r.body_size(), r.body().len())).collect();
    assert_eq!(
        summary,
        [
            ("name-server-0", RequestKind::Route, Some(TOPIC), 0, 0),
            ("broker-a", RequestKind::Send, Some(TOPIC), 4, 0)
        ]
    );

    for _ in 0..10_000 {
        client.0.oneway(GetMaxOffset::default().to_request(), Instant::now() + PATIENCE);
    }
    client.call(pull_from(0)).await.unwrap();
    let log = cluster.requests();
    assert_eq!((log.len(), log[0].is_oneway(), log[9999].kind()), (10_000, true, RequestKind::Pull));
    cluster.clear_requests();
    assert!(cluster.requests().is_empty());
}
