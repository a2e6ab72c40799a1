//! Membership, locks, retries and dead letters.

use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, names};
use liftmq_tests::*;

use crate::wire::*;

behaviour!([mock, apache5]
    a_member_is_a_connection_and_others_hear_of_it,
    a_lock_belongs_to_a_client_id_and_outlives_its_connection,
    a_message_sent_back_is_retried_and_then_dead_lettered,
    send_backs_are_refused_or_discarded,
    a_send_to_the_retry_topic_is_dead_lettered_past_the_limit_or_under_a_lock,
);

async fn a_member_is_a_connection_and_others_hear_of_it(cluster: Cluster) {
    let first = Line::open(&cluster).await;
    let (second, stranger) = (first.another(), first.another());
    let members = async || cluster.members(&first.group, BROKER_A).await;
    let notice =
        async || MembersChanged::read(&first.next_request(MembersChanged::CODE).await).unwrap().group;
    for line in [&first, &second] {
        line.join("twin", line.subscription()).await;
        assert_eq!(notice().await, first.group);
    }
    assert_eq!(members().await, ["twin", "twin"]);
    let retries = names::retry_topic(&first.group);
    eventually_eq("the retry queues", 1, async || cluster.queues(&retries).await.len()).await;

    let leave =
        Unregister { client_id: "twin".into(), consumer_group: first.group.clone(), ..Default::default() };
    stranger.ok(leave.clone()).await;
    assert_eq!(members().await.len(), 2);
    drop(second);
    notice().await;
    assert_eq!(members().await, ["twin"]);
    first.ok(leave).await;
    assert_eq!(
        first.code(GetMembers { group: first.group.clone(), ..Default::default() }).await,
        SYSTEM_ERROR
    );
}

fn locks(line: &Line, client_id: &str) -> QueueLocks {
    QueueLocks { consumer_group: line.group.clone(), client_id: client_id.into(), mq_set: vec![line.queue()] }
}

async fn lock(line: &Line, client_id: &str) -> bool {
    line.ok(LockQueues { locks: locks(line, client_id), ..Default::default() }).await.0.granted
        == [line.queue()]
}

async fn a_lock_belongs_to_a_client_id_and_outlives_its_connection(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    assert!(lock(&line.another(), "owner").await);
    assert_eq!([lock(&line, "rival").await, lock(&line, "owner").await], [false, true]);
    for (unlocker, is_free) in [("rival", false), ("owner", true)] {
        line.ok(UnlockQueues { locks: locks(&line, unlocker), ..Default::default() }).await;
        assert_eq!(lock(&line, "rival").await, is_free);
    }
}

fn send_back(line: &Line, record: &Record) -> SendBack {
    SendBack {
        group: line.group.clone(),
        commit_log_offset: record.commit_log_offset(),
        origin_message_id: "ignored".into(),
        origin_topic: line.topic.clone(),
        max_reconsume_times: Some(1),
        ..SendBack::default()
    }
}

async fn a_message_sent_back_is_retried_and_then_dead_lettered(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let original = line.store("a", &[(key::UNIQUE_ID, "ID")]).await;
    line.ok(send_back(&line, &original)).await;
    let retried = line.read(&names::retry_topic(&line.group), 0).await;
    line.ok(send_back(&line, &retried)).await;
    let dead = line.read(&names::dead_letter_topic(&line.group), 0).await;

    for (copy, times, level) in [(retried, 1, "3"), (dead, 2, "0")] {
        assert_eq!(
            property_names(&copy),
            "CLUSTER DELAY MSG_REGION ORIGIN_MESSAGE_ID REAL_QID REAL_TOPIC RETRY_TOPIC TRACE_ON UNIQ_KEY WAIT"
        );
        assert_eq!((copy.body(), copy.reconsume_times()), (&b"a"[..], times));
        assert_eq!(
            [key::UNIQUE_ID, key::RETRY_TOPIC, key::ORIGIN_MESSAGE_ID, key::DELAY_LEVEL]
                .map(|k| copy.property(k).unwrap()),
            ["ID", &line.topic, &original.offset_id().to_string(), level]
        );
    }
}

async fn send_backs_are_refused_or_discarded(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let plain = send_back(&line, &line.store("a", &[]).await);
    let group = cluster.group();
    let config =
        GroupConfig { group_name: group.clone(), retry_queue_nums: Some(0), ..GroupConfig::default() };
    line.ok(PutGroup { config }).await;
    let nowhere = || SendBack { commit_log_offset: 1 << 50, ..plain.clone() };
    let cases = [
        ("no such message", nowhere(), SYSTEM_ERROR),
        ("no retry queues", SendBack { group, ..nowhere() }, SUCCESS),
        (
            "no origin",
            SendBack { delay_level: -1, origin_topic: String::new(), ..plain.clone() },
            SYSTEM_ERROR,
        ),
        ("a negative level", SendBack { delay_level: -1, ..plain.clone() }, SUCCESS),
        ("Java's default limit", SendBack { max_reconsume_times: Some(-1), ..plain.clone() }, SUCCESS),
    ];
    assert_codes(&line, cases).await;
    assert_eq!(line.read(&names::dead_letter_topic(&line.group), 1).await.reconsume_times(), 1);
}

async fn a_send_to_the_retry_topic_is_dead_lettered_past_the_limit_or_under_a_lock(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let (retries, dead) = (names::retry_topic(&line.group), names::dead_letter_topic(&line.group));
    let retry = |body: &'static str, times| SendMessage {
        topic: retries.clone(),
        reconsume_times: Some(times),
        max_reconsume_times: Some(2),
        ..line.message(body, &[(key::DELAY_LEVEL, "1")])
    };
    line.ok(retry("at the limit", 2)).await;
    line.ok(retry("past it", 3)).await;
    assert!(lock(&line, "orderly").await);
    line.ok(retry("locked", 1)).await;

    assert_eq!(line.read(&retries, 0).await.body(), b"at the limit");
    assert_eq!(line.read(&dead, 0).await.body(), b"past it");
    let locked = line.read(&dead, 1).await;
    assert_eq!((locked.body(), locked.property(key::DELAY_LEVEL)), (&b"locked"[..], Some("-1")));
}
