//! Delays, timers, transactions and request-reply.

use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::properties::{self, key};
use liftmq_remoting::protocol::sys_flag::{TRANSACTION_COMMIT, TRANSACTION_PREPARED, TRANSACTION_ROLLBACK};
use liftmq_tests::*;

use crate::wire::*;

behaviour!([mock, apache5]
    a_delay_level_is_clamped_and_erases_timers,
    a_timer_fires_unless_it_is_past_spent_or_recalled,
    every_commit_delivers_a_copy,
    an_open_transaction_is_checked_under_new_offsets,
    a_reply_is_pushed_to_a_requester_that_has_heartbeated,
);

async fn a_delay_level_is_clamped_and_erases_timers(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    line.ok(line.message("a", &[(key::DELAY_LEVEL, "99"), (key::TIMER_DELAY_SEC, "3600")])).await;
    let record = line.read(&line.topic, 0).await;
    assert_eq!(property_names(&record), "CLUSTER DELAY MSG_REGION REAL_QID REAL_TOPIC TRACE_ON UNIQ_KEY");
    assert_eq!(record.property(key::DELAY_LEVEL), Some("18"));
    assert!(record.store_timestamp() - record.born_timestamp() >= 1000);
}

async fn a_timer_fires_unless_it_is_past_spent_or_recalled(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    for at_once in
        [&[(key::TIMER_DELIVER_MS, "1")][..], &[(key::TIMER_DELAY_SEC, "3600"), ("TIMER_OUT_MS", "1")]]
    {
        assert_eq!(line.ok(line.message("at once", at_once)).await.recall_handle, "");
    }
    let recall = |handle: &str| RecallMessage {
        topic: line.topic.clone(),
        handle: handle.into(),
        ..Default::default()
    };
    let recalled =
        line.ok(line.message("recalled", &[(key::TIMER_DELAY_MS, "4000"), (key::UNIQUE_ID, "ID")])).await;
    assert_eq!(line.ok(recall(&recalled.recall_handle)).await.message_id, "ID");
    let kept = line.ok(line.message("kept", &[(key::TIMER_DELAY_MS, "4500")])).await;

    let record = line.read(&line.topic, 2).await;
    assert_eq!(record.body(), b"kept");
    assert!(record.store_timestamp() - record.born_timestamp() >= 4400);
    assert_eq!(
        property_names(&record),
        "CLUSTER MSG_REGION REAL_QID REAL_TOPIC TIMER_DELAY_MS TIMER_DEQUEUE_MS TIMER_ENQUEUE_MS TIMER_OUT_MS TRACE_ON UNIQ_KEY"
    );
    let cases = [
        ("late", recall(&kept.recall_handle), ILLEGAL_OPERATION),
        ("no handle", recall("AAAA"), ILLEGAL_OPERATION),
    ];
    assert_codes(&line, cases).await;
}

/// Sends a half message, and returns the request that commits it.
async fn prepare(line: &Line, body: &'static str) -> EndTransaction {
    let properties = [(key::TRANSACTION, "true"), (key::PRODUCER_GROUP, &line.group), (key::UNIQUE_ID, body)];
    let half = line
        .ok(SendMessage { sys_flag: Some(TRANSACTION_PREPARED), ..line.message(body, &properties) })
        .await;
    EndTransaction {
        group: line.group.clone(),
        queue_offset: half.queue_offset,
        commit_log_offset: half.offset_ids.parse::<OffsetId>().unwrap().commit_log_offset,
        decision: TRANSACTION_COMMIT,
        message_id: body.into(),
        ..EndTransaction::default()
    }
}

async fn every_commit_delivers_a_copy(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let (twice, undone) = (prepare(&line, "twice").await, prepare(&line, "undone").await);
    let cases = [
        ("another group", EndTransaction { group: "other".into(), ..twice.clone() }, SYSTEM_ERROR),
        ("another offset", EndTransaction { queue_offset: -1, ..twice.clone() }, SYSTEM_ERROR),
        ("no message", EndTransaction { commit_log_offset: 1 << 50, ..twice.clone() }, SYSTEM_ERROR),
        ("rollback", EndTransaction { decision: TRANSACTION_ROLLBACK, ..undone.clone() }, SUCCESS),
        ("commit", twice.clone(), SUCCESS),
        ("second commit", twice.clone(), SUCCESS),
        ("commit after rollback", undone, SUCCESS),
    ];
    assert_codes(&line, cases).await;

    line.read(&line.topic, 2).await;
    assert_eq!(texts(&line.ok(line.pull(0)).await.records), ["twice", "twice", "undone"]);
    let record = line.read(&line.topic, 0).await;
    assert_eq!((record.sys_flag(), record.prepared_offset()), (TRANSACTION_COMMIT, twice.commit_log_offset));
    assert_eq!(
        property_names(&record),
        "CLUSTER MSG_REGION PGROUP TRACE_ON TRAN_MSG UNIQ_KEY __transactionId__"
    );
}

async fn an_open_transaction_is_checked_under_new_offsets(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    line.join("producer", line.subscription()).await;
    let end = prepare(&line, "open").await;

    let request = line.next_request(CheckTransaction::CODE).await;
    let check = CheckTransaction::read(&request).unwrap();
    let half = records(check.record).remove(0);
    assert!(request.header.is_oneway());
    assert_eq!(request.header.fields.get("topic"), Some("RMQ_SYS_TRANS_HALF_TOPIC"));
    assert_eq!((half.topic(), half.property("TRANSACTION_CHECK_TIMES")), (&*line.topic, Some("1")));
    assert_eq!((&*check.message_id, &*check.transaction_id), ("open", "open"));
    assert!(check.commit_log_offset > end.commit_log_offset && check.queue_offset > end.queue_offset);

    let CheckTransaction { queue_offset, commit_log_offset, .. } = check;
    line.ok(EndTransaction { queue_offset, commit_log_offset, from_check: true, ..end }).await;
    assert_eq!(line.read(&line.topic, 0).await.body(), b"open");
}

async fn a_reply_is_pushed_to_a_requester_that_has_heartbeated(cluster: Cluster) {
    let requester = Line::open(&cluster).await;
    let (replier, client_id) = (requester.another(), cluster.unique("requester"));
    let message = replier.message("pong", &[(key::REPLY_TO, &client_id), (key::CORRELATION_ID, "7")]);
    let mut reply = SendMessage { topic: "DefaultCluster_REPLY_TOPIC".into(), ..message }.to_request();
    reply.header.code = SendMessage::CODE_REPLY;

    let unheard = replier.exchange(reply.clone()).await.header;
    assert_eq!((unheard.code, unheard.fields.get("msgId").map(str::len)), (SYSTEM_ERROR, Some(32)));
    requester.join(&client_id, requester.subscription()).await;
    assert_eq!(replier.exchange(reply).await.header.code, SUCCESS);

    let push = PushReply::read(&requester.next_request(PushReply::CODE).await).unwrap();
    assert_eq!((&push.body[..], &*push.store_host), (&b"pong"[..], &**requester.connection.address()));
    assert_eq!(properties::get(push.properties.as_bytes(), key::CORRELATION_ID), Some("7"));
}
