use std::time::Duration;

use liftmq_nameserver_mock::{MockCluster, RequestKind};
use liftmq_remoting::protocol::code as rc;
use liftmq_remoting::protocol::command::*;

use crate::client::*;

fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

#[tokio::test]
async fn delays_and_timers_fall_due_in_order_as_the_clock_advances() {
    let (cluster, client) = start(MockCluster::builder()).await;
    client.call(message("3 h", &[("TIMER_DELAY_SEC", "10800")])).await.unwrap();
    client.call(message("2 h", &[("DELAY", "18")])).await.unwrap();
    client.call(message("1 h", &[("DELAY", "17")])).await.unwrap();

    cluster.advance_clock(minutes(59));
    assert!(cluster.messages(TOPIC).is_empty());
    cluster.advance_clock(minutes(61));
    assert_eq!(stored(&cluster, TOPIC), ["1 h", "2 h"]);
    cluster.advance_clock(minutes(60));
    assert_eq!(stored(&cluster, TOPIC), ["1 h", "2 h", "3 h"]);
}

#[tokio::test]
async fn what_falls_due_on_a_stopped_broker_is_delivered_after_its_restart() {
    let (cluster, client) = start(MockCluster::builder()).await;
    client.call(message("late", &[("DELAY", "17")])).await.unwrap();
    cluster.broker("broker-a").stop();
    cluster.advance_clock(minutes(60));
    assert!(cluster.messages(TOPIC).is_empty());
    cluster.broker("broker-a").restart().unwrap();
    until("it is delivered", || stored(&cluster, TOPIC) == ["late"]).await;
}

#[tokio::test]
async fn advancing_ends_locks_and_long_polls_but_not_membership() {
    let (cluster, client) = start(MockCluster::builder().lock_expiry(minutes(10))).await;
    client.call(heartbeat("member")).await.unwrap();
    assert!(client.lock("member").await);
    let sys_flag = pull_flag::INLINE_SUBSCRIPTION | pull_flag::LONG_POLL;
    let held = client.call(Pull { sys_flag, suspend_millis: 600_000, ..pull_from(0) });

    let (reply, ()) = tokio::join!(held, async {
        assert!(!client.lock("rival").await);
        cluster.advance_clock(minutes(11));
    });
    assert_eq!(reply.unwrap().code, rc::PULL_NOT_FOUND);
    assert!(client.lock("rival").await);
    assert_eq!(cluster.broker("broker-a").members(GROUP), ["member"]);
}

#[tokio::test]
async fn a_popped_message_comes_back_after_each_invisible_time() {
    let (cluster, client) = start(MockCluster::builder()).await;
    client.send("a").await.unwrap();
    let (group, topic) = (GROUP.into(), TOPIC.into());
    let pop = Pop { group, topic, queue_id: -1, max_messages: 1, invisible_time: 600_000, ..Pop::default() };
    for _ in 0..3 {
        assert_eq!(bodies(client.call(pop.clone()).await.unwrap().records), ["a"]);
        assert_eq!(code(client.call(pop.clone()).await), rc::POLLING_TIMEOUT);
        cluster.advance_clock(minutes(10));
    }
    let retries = cluster.messages("%RETRY%billing_orders");
    assert_eq!(retries.iter().map(|retry| retry.reconsume_times()).collect::<Vec<_>>(), [1, 2, 3]);
}

#[tokio::test]
async fn a_transaction_is_abandoned_after_fifteen_checks() {
    let (cluster, client) = start(MockCluster::builder().transaction_check_interval(minutes(10))).await;
    client.call(heartbeat("producer")).await.unwrap();
    client.call(message("open", &[("TRAN_MSG", "true"), ("PGROUP", GROUP)])).await.unwrap();
    for _ in 0..20 {
        cluster.advance_clock(minutes(10));
    }
    let checks =
        cluster.requests().iter().filter(|request| request.kind() == RequestKind::TransactionCheck).count();
    assert_eq!((checks, cluster.messages(TOPIC).len()), (15, 0));
    assert_eq!(stored(&cluster, "TRANS_CHECK_MAX_TIME_TOPIC"), ["open"]);
}
