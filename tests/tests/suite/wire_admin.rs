//! Operators' requests.

use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, fastjson};
use liftmq_tests::*;
use serde_json::{Value, json};

use crate::wire::*;

behaviour!([mock, apache5]
    settings_are_checked_and_listed,
    a_deleted_topic_keeps_its_route_until_that_is_deleted,
    progress_and_members_are_reported,
    a_reset_is_told_once_and_blocks_commits_until_then,
    messages_are_found_by_key_and_id,
    questions_are_passed_on_to_members,
);

async fn json_of(line: &Line, request: Frame) -> Value {
    fastjson::from_slice(&line.exchange(request).await.body).unwrap()
}

async fn settings_are_checked_and_listed(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let (topic, group) = (cluster.unique("t"), cluster.group());
    let put = |topic: &str, attributes: &str| PutTopic {
        topic: topic.into(),
        default_topic: "TBW102".into(),
        read_queues: 3,
        write_queues: 2,
        perm: 6,
        filter_type: "SINGLE_TAG".into(),
        attributes: attributes.into(),
        ..PutTopic::default()
    };
    let cases = [
        ("an illegal name", put("a b", ""), INVALID_PARAMETER),
        ("a system topic", put("TBW102", ""), INVALID_PARAMETER),
        ("an unknown type", put(&topic, "+message.type=ODD"), SYSTEM_ERROR),
        ("no sign", put(&topic, "message.type=FIFO"), SYSTEM_ERROR),
        ("valid", put(&topic, "+message.type=FIFO"), SUCCESS),
    ];
    assert_codes(&line, cases).await;
    let config =
        |name: &str| GroupConfig { group_name: name.into(), retry_max_times: Some(3), ..Default::default() };
    let cases = [
        ("illegal", PutGroup { config: config("a b") }, INVALID_PARAMETER),
        ("valid", PutGroup { config: config(&group) }, SUCCESS),
    ];
    assert_codes(&line, cases).await;

    let listed = json_of(&line, untyped(21, &[])).await["topicConfigTable"][&topic].take();
    for found in [listed, json_of(&line, untyped(351, &[("topic", &topic)])).await] {
        let summary =
            json!([found["topicName"], found["readQueueNums"], found["writeQueueNums"], found["attributes"]]);
        assert_eq!(summary, json!([topic, 3, 2, { "message.type": "FIFO" }]));
    }
    let listed = async || json_of(&line, untyped(201, &[])).await["subscriptionGroupTable"][&group].take();
    for found in [listed().await, json_of(&line, untyped(352, &[("group", &group)])).await] {
        assert_eq!(
            json!([found["retryMaxTimes"], found["retryQueueNums"], found["consumeEnable"]]),
            json!([3, 1, true])
        );
    }
    line.ok(DeleteGroup { group: group.clone(), ..DeleteGroup::default() }).await;
    assert_eq!(
        listed().await["retryMaxTimes"],
        16,
        "a group whose offsets are kept comes back with defaults"
    );
    line.ok(DeleteGroup { group: group.clone(), clean_offsets: true, ..DeleteGroup::default() }).await;
    assert_eq!(listed().await, Value::Null);
    let runtime = &json_of(&line, untyped(28, &[])).await["table"];
    assert_eq!((runtime["brokerVersionDesc"].as_str(), runtime.get("brokerVersion")), (Some("V5_5_0"), None));
}

async fn a_deleted_topic_keeps_its_route_until_that_is_deleted(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    line.store("old", &[]).await;
    line.ok(line.commit(1)).await;
    line.ok(DeleteTopic { topic: line.topic.clone() }).await;
    assert_eq!((line.code(line.pull(0)).await, line.committed().await), (TOPIC_NOT_EXIST, None));
    assert!(cluster.route(&line.topic).await.is_some());

    // A registration that was already on its way can bring the route back.
    eventually("the route is gone", async || {
        cluster
            .call_name_server(&DeleteRoute { topic: line.topic.clone(), ..Default::default() })
            .await
            .unwrap();
        cluster.route(&line.topic).await.is_none()
    })
    .await;
    cluster.put_topic(&line.topic, &[BROKER_A], 1).await;
    assert_eq!(line.store("new", &[]).await.queue_offset(), 0);
}

async fn progress_and_members_are_reported(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let (topic, group) = line.names();
    let times = [line.store("a", &[]).await.store_timestamp(), line.store("b", &[]).await.store_timestamp()];
    let range = QueueRange { min_offset: 0, max_offset: 2, last_update_timestamp: times[1] };
    assert_eq!(
        line.ok(GetTopicStats { topic: topic.clone() }).await.0.offset_table.0,
        [(line.queue(), range)]
    );
    assert_eq!(line.code(GetTopicStats { topic: "absent".into() }).await, TOPIC_NOT_EXIST);

    let lag = async |topic: &str| {
        line.ok(GetConsumeStats { group: group.clone(), topic: topic.into() }).await.0.offset_table.0
    };
    let at = |consumer_offset, last_timestamp| {
        [(line.queue(), QueueLag { broker_offset: 2, consumer_offset, last_timestamp })]
    };
    assert_eq!((lag("").await, lag(&topic).await), (vec![], at(0, 0).into()));
    line.ok(line.commit(1)).await;
    assert_eq!(lag("").await, at(1, times[0]));
    assert_eq!(line.ok(GetTopicGroups { topic: topic.clone() }).await.0.group_list, [&*group]);

    let connections = GetGroupConnections { group, ..GetGroupConnections::default() };
    assert_eq!(line.code(connections.clone()).await, CONSUMER_NOT_ONLINE);
    line.join("member", line.subscription()).await;
    let Json(found) = line.ok(connections).await;
    let members: Vec<_> =
        found.connection_set.iter().map(|member| (&*member.client_id, &*member.language)).collect();
    assert_eq!((members, &*found.consume_type), (vec![("member", "RUST")], consume_type::PUSH));
    assert_eq!(found.subscription_table[&topic], line.subscription());
}

async fn a_reset_is_told_once_and_blocks_commits_until_then(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    cluster.fill(&line.queue(), ["a", "b", "c"]).await;
    let (topic, group) = line.names();
    let to_end = ResetOffsets { topic, group, timestamp: -1, queue_id: Some(-1), ..ResetOffsets::default() };
    let to = |offset| ResetOffsets { queue_id: Some(0), offset: Some(offset), ..to_end.clone() };
    assert_eq!(line.code(to_end.clone()).await, GROUP_NOT_EXIST);
    line.ok(line.pull(0)).await;
    assert_eq!(line.code(to(9)).await, SYSTEM_ERROR);
    for (reset, offset) in
        [(to_end.clone(), 3), (ResetOffsets { timestamp: 0, ..to_end.clone() }, 0), (to(1), 1)]
    {
        assert_eq!(line.ok(reset).await.0.offset_table.0, [(line.queue(), offset)]);
    }
    line.ok(line.commit(3)).await;
    assert_eq!(line.committed().await, Some(1));

    let sys_flag = pull_flag::INLINE_SUBSCRIPTION | pull_flag::COMMIT;
    let told = line.ok(Pull { sys_flag, commit_offset: 2, ..line.pull(3) }).await;
    assert_eq!((told.code, told.next_offset, line.committed().await), (PULL_OFFSET_MOVED, 1, Some(2)));
    assert_eq!(line.code(line.pull(3)).await, PULL_NOT_FOUND);
}

async fn messages_are_found_by_key_and_id(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let first = line.store("a", &[("KEYS", "k1 k2"), ("UNIQ_KEY", "ID")]).await;
    line.store("b", &[("KEYS", "k2")]).await;
    line.store("c", &[("KEYS", "k2")]).await;
    let query = |key: &str, max_messages| QueryByKey {
        topic: line.topic.clone(),
        key: key.into(),
        max_messages,
        begin_timestamp: 0,
        end_timestamp: i64::MAX,
    };
    let found = async |query: QueryByKey| texts(&line.exchange(query.to_request()).await.body).concat();
    eventually_eq("the indexed messages", "abc", async || found(query("k2", 32)).await).await;
    assert_eq!(
        [found(query("k2", 2)).await, found(query("k1", 32)).await, found(query("ID", 32)).await],
        ["bc", "a", "a"]
    );
    let early = QueryByKey { end_timestamp: first.store_timestamp() - 60_000, ..query("k2", 32) };
    assert_codes(&line, [("no key", query("k", 32), QUERY_NOT_FOUND), ("early", early, QUERY_NOT_FOUND)])
        .await;

    let view = |commit_log_offset| ViewMessage { topic: line.topic.clone(), commit_log_offset };
    assert_eq!(line.code(view(1 << 50)).await, SYSTEM_ERROR);
    assert_eq!(records(line.ok(view(first.commit_log_offset())).await), [first]);
}

async fn questions_are_passed_on_to_members(cluster: Cluster) {
    let operator = Line::open(&cluster).await;
    let (member, (topic, group)) = (operator.another(), operator.names());
    let record = operator.store("a", &[]).await;
    let info = GetRunningInfo { group: group.clone(), client_id: "member".into(), stack_traces: false };
    let status = untyped(223, &[("topic", &topic), ("group", &group)]);
    for unanswerable in [info.to_request(), status.clone()] {
        assert_eq!(operator.exchange(unanswerable).await.header.code, SYSTEM_ERROR);
    }
    member.join("member", member.subscription()).await;

    assert_eq!(operator.exchange(info.to_request()).await.body, ANSWER);
    assert_eq!(GetRunningInfo::read(&member.next_request(GetRunningInfo::CODE).await).unwrap(), info);

    let message_id = record.offset_id().to_string();
    let consume = ConsumeDirectly { group, client_id: "member".into(), message_id, ..Default::default() };
    assert_eq!(operator.ok(consume).await.0.consume_result, "CR_SUCCESS");
    let passed_on = ConsumeDirectly::read(&member.next_request(ConsumeDirectly::CODE).await).unwrap();
    assert_eq!((&*passed_on.broker_name, records(passed_on.record)), (BROKER_A, vec![record]));

    assert_eq!(json_of(&operator, status).await["consumerTable"], json!({ "member": {} }));
    assert_eq!(
        GetConsumerStatus::read(&member.next_request(GetConsumerStatus::CODE).await).unwrap().topic,
        topic
    );
}
