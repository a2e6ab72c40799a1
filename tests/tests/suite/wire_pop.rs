//! POP, plain and ordered.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::pop::{Checkpoint, ORDERED, Source};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::transport::parse_reply;
use liftmq_tests::*;

use crate::wire::*;

behaviour!([mock, apache5]
    pops_and_acks_are_refused_with_the_cause,
    a_held_pop_wakes_on_a_matching_message,
    only_unacknowledged_messages_come_back,
    an_ordered_pop_blocks_its_queue,
);

const LONG: i64 = 600_000;

fn pop(line: &Line, invisible_time: i64) -> Pop {
    let (topic, group) = line.names();
    Pop { topic, group, queue_id: -1, max_messages: 32, invisible_time, ..Pop::default() }
}

async fn pop_some(line: &Line, request: Pop) -> PopReply {
    let popped = async || parse_reply::<Pop>(&line.exchange(request.to_request()).await).ok();
    eventually_some("a pop finds messages", popped).await
}

/// For a message of a pop that began at offset 0 of the topic itself.
fn checkpoint(reply: &PopReply, offset: i64) -> Checkpoint {
    let PopReply { pop_time, invisible_time, revive_queue, .. } = *reply;
    let (source, broker_name) = (Source::Topic, BROKER_A.into());
    Checkpoint { start: 0, pop_time, invisible_time, revive_queue, source, broker_name, queue_id: 0, offset }
}

fn ack(line: &Line, checkpoint: &Checkpoint) -> Ack {
    let (group, topic) = (line.group.clone(), checkpoint.source.topic(&line.group, &line.topic));
    Ack { group, topic, offset: checkpoint.offset, checkpoint: checkpoint.to_string(), ..Ack::default() }
}

async fn hide_for(line: &Line, checkpoint: &Checkpoint, invisible_time: i64) -> InvisibleTimeReply {
    let Ack { group, topic, offset, checkpoint, .. } = ack(line, checkpoint);
    line.ok(ChangeInvisibleTime { group, topic, offset, checkpoint, invisible_time, ..Default::default() })
        .await
}

async fn pops_and_acks_are_refused_with_the_cause(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let plain = || pop(&line, LONG);
    let sql = expression_type::SQL92.into();
    let cases = [
        ("nothing there", plain(), POLLING_TIMEOUT),
        ("nothing comes", Pop { poll_time: 100, ..plain() }, POLLING_TIMEOUT),
        ("too many", Pop { max_messages: 33, ..plain() }, INVALID_PARAMETER),
        ("no queue", Pop { queue_id: 1, ..plain() }, INVALID_PARAMETER),
        ("no topic", Pop { topic: "absent".into(), ..plain() }, TOPIC_NOT_EXIST),
        ("an illegal group", Pop { group: "a b".into(), ..plain() }, GROUP_NOT_EXIST),
        (
            "bad SQL",
            Pop { expression_type: sql, expression: "n =".into(), ..plain() },
            SUBSCRIPTION_PARSE_FAILED,
        ),
    ];
    assert_codes(&line, cases).await;

    line.store("a", &[]).await;
    assert_eq!(line.code(Pop { born_time: now() - 60_000, ..plain() }).await, POLLING_TIMEOUT);
    let valid = ack(&line, &checkpoint(&pop_some(&line, plain()).await, 0));
    let cases = [
        ("no topic", Ack { topic: "absent".into(), ..valid.clone() }, TOPIC_NOT_EXIST),
        ("no queue", Ack { queue_id: 1, ..valid.clone() }, MESSAGE_ILLEGAL),
        ("no message", Ack { offset: 2, ..valid.clone() }, NO_MESSAGE),
        ("no checkpoint", Ack { checkpoint: "x".into(), ..valid.clone() }, SYSTEM_ERROR),
        ("valid", valid.clone(), SUCCESS),
        ("again", valid, SUCCESS),
    ];
    assert_codes(&line, cases).await;
}

async fn a_held_pop_wakes_on_a_matching_message(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let held = Pop { poll_time: 40_000, expression: "eu".into(), ..pop(&line, LONG) };
    let (reply, _) = tokio::join!(line.ok(held), async {
        eventually_eq("the offset", Some(0), async || line.committed().await).await;
        line.store("skipped", &[("TAGS", "us")]).await;
        line.store("wanted", &[("TAGS", "eu")]).await
    });
    assert_eq!((texts(&reply.records), &*reply.message_offsets), (vec!["wanted".to_owned()], "0 0 1"));
}

async fn only_unacknowledged_messages_come_back(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    cluster.fill(&line.queue(), ["acked", "batch", "extended", "outdated", "later"]).await;
    let reply = pop_some(&line, Pop { max_messages: 4, init_mode: 1, ..pop(&line, 4000) }).await;
    assert_eq!(
        (&*reply.start_offsets, &*reply.message_offsets, reply.remaining),
        ("0 0 0", "0 0 0,1,2,3", 1)
    );

    let PopReply { pop_time, invisible_time, revive_queue, .. } = reply;
    let ((topic, group), bits) = (line.names(), STANDARD.encode([0b10]));
    let source = "0".into();
    let range = AckRange {
        group,
        topic,
        source,
        start: 0,
        queue_id: 0,
        revive_queue,
        pop_time,
        invisible_time,
        bits,
    };
    let batch = AckBatch { broker_name: BROKER_A.into(), acks: vec![range] };
    line.ok(BatchAck { batch, ..BatchAck::default() }).await;
    line.ok(ack(&line, &checkpoint(&reply, 0))).await;
    hide_for(&line, &checkpoint(&reply, 2), LONG).await;
    assert!(hide_for(&line, &checkpoint(&reply, 3), 5000).await.pop_time >= pop_time);
    line.ok(ack(&line, &checkpoint(&reply, 3))).await;
    assert_eq!(texts(&pop_some(&line, pop(&line, LONG)).await.records), ["later"]);

    let again = pop_some(&line, pop(&line, LONG)).await;
    assert_eq!((texts(&again.records), &*again.start_offsets), (vec!["outdated".to_owned()], "1 0 0"));
    let record = records(again.records.clone()).remove(0);
    assert_eq!((record.topic(), record.reconsume_times()), (&*line.topic, 1));
    assert_eq!(
        property_names(&record),
        "1ST_POP_TIME CLUSTER MSG_REGION ORIGIN_GROUP POP_CK TRACE_ON UNIQ_KEY"
    );
    assert_eq!(record.property("ORIGIN_GROUP"), Some(&*line.group));
    let made: Checkpoint = record.property(key::POP_CHECKPOINT).unwrap().parse().unwrap();
    assert_eq!(made, Checkpoint { source: Source::RetryV1, ..checkpoint(&again, 0) });
    line.ok(ack(&line, &made)).await;
}

async fn an_ordered_pop_blocks_its_queue(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    cluster.fill(&line.queue(), ["a", "b", "c"]).await;
    let attempt =
        |id: &str| Pop { ordered: true, max_messages: 2, attempt_id: id.into(), ..pop(&line, LONG) };
    let first = line.ok(attempt("1")).await;
    assert_eq!((first.revive_queue, &*first.order_counts), (ORDERED, "0 0 0"));
    assert_eq!(line.code(attempt("2")).await, POLLING_TIMEOUT);
    let repeated = line.ok(attempt("1")).await;
    assert_eq!((texts(&repeated.records).concat(), &*repeated.order_counts), ("ab".into(), "0 0 0"));

    line.ok(ack(&line, &checkpoint(&repeated, 0))).await;
    assert_eq!((line.code(attempt("2")).await, line.committed().await), (POLLING_TIMEOUT, Some(1)));
    assert_eq!(hide_for(&line, &checkpoint(&repeated, 1), 300).await.pop_time, repeated.pop_time);
    let next = pop_some(&line, Pop { poll_time: 5000, ..attempt("2") }).await;
    assert_eq!((texts(&next.records).concat(), &*next.order_counts), ("bc".into(), "0 qo0%1 1;0 0 0"));

    for (offset, position) in [(2, 1), (1, 3)] {
        line.ok(ack(&line, &checkpoint(&next, offset))).await;
        assert_eq!(line.committed().await, Some(position));
    }
}
