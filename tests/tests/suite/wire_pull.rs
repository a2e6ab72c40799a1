//! Pulls, filters and offsets.

use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::java;
use liftmq_tests::*;

use crate::wire::*;

behaviour!([mock, apache5]
    a_pull_returns_at_most_32_messages_or_256_kib,
    a_pull_outside_the_queue_is_pointed_back,
    pulls_are_refused_with_the_cause,
    a_held_pull_commits_at_once_and_wakes_on_a_matching_message,
    tag_filters_compare_only_hashes,
    sql_filters_select_the_same_messages,
    a_group_without_an_offset_is_told_zero,
    offsets_are_found_by_time,
);

async fn a_pull_returns_at_most_32_messages_or_256_kib(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let sizes = [1; 40].into_iter().chain([100 << 10, 100 << 10, 300 << 10, 1]);
    cluster.fill(&line.queue(), sizes.map(|size| vec![b'x'; size])).await;

    for (offset, wanted, next) in [(0, 100, 32), (0, 5, 5), (32, 32, 42), (42, 32, 43)] {
        let reply = line.ok(Pull { max_messages: wanted, ..line.pull(offset) }).await;
        assert_eq!((reply.next_offset, reply.min_offset, reply.max_offset), (next, 0, 44));
        assert_eq!(records(reply.records).len() as i64, next - offset);
    }
    let mut lite = line.pull(43).to_request();
    lite.header.code = Pull::CODE_LITE;
    assert_eq!(texts(&line.exchange(lite).await.body), ["x"]);
}

async fn a_pull_outside_the_queue_is_pointed_back(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let outcome = async |offset| {
        let reply = line.ok(line.pull(offset)).await;
        (reply.code, reply.next_offset)
    };
    assert_eq!([outcome(0).await, outcome(5).await], [(PULL_NOT_FOUND, 0), (PULL_OFFSET_MOVED, 0)]);
    line.store("a", &[]).await;
    let outcomes = [outcome(-1).await, outcome(1).await, outcome(2).await];
    assert_eq!(outcomes, [(PULL_OFFSET_MOVED, 0), (PULL_NOT_FOUND, 1), (PULL_OFFSET_MOVED, 1)]);
}

async fn pulls_are_refused_with_the_cause(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let (write_only, barred) = (cluster.unique("t"), cluster.group());
    cluster.put_topic_with(&write_only, &[BROKER_A], 1, |put| put.perm = perm::WRITE).await;
    let config =
        GroupConfig { group_name: barred.clone(), consume_enable: Some(false), ..GroupConfig::default() };
    line.ok(PutGroup { config }).await;
    line.join("member", line.subscription()).await;
    let (inline, registered) = (|| line.pull(0), || Pull { sys_flag: 0, ..line.pull(0) });
    let cases = [
        ("no topic", Pull { topic: "absent".into(), ..inline() }, TOPIC_NOT_EXIST),
        ("no queue", Pull { queue_id: 1, ..inline() }, INVALID_PARAMETER),
        ("write-only", Pull { topic: write_only, ..inline() }, NO_PERMISSION),
        ("a barred group", Pull { group: barred, ..inline() }, NO_PERMISSION),
        ("an illegal group", Pull { group: "a b".into(), ..inline() }, GROUP_NOT_EXIST),
        ("a long group", Pull { group: "g".repeat(121), ..inline() }, GROUP_NOT_EXIST),
        ("no tags", Pull { subscription: "||".into(), ..inline() }, SUBSCRIPTION_PARSE_FAILED),
        ("registered", registered(), PULL_NOT_FOUND),
        ("no heartbeat", Pull { group: cluster.group(), ..registered() }, SUBSCRIPTION_NOT_EXIST),
        ("not subscribed", Pull { topic: "TBW102".into(), ..registered() }, SUBSCRIPTION_NOT_EXIST),
        ("newer", Pull { subscription_version: 2, ..registered() }, SUBSCRIPTION_NOT_LATEST),
    ];
    assert_codes(&line, cases).await;
}

async fn a_held_pull_commits_at_once_and_wakes_on_a_matching_message(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let sys_flag = pull_flag::INLINE_SUBSCRIPTION | pull_flag::LONG_POLL | pull_flag::COMMIT;
    let held = Pull {
        sys_flag,
        commit_offset: 7,
        suspend_millis: 40_000,
        subscription: "eu".into(),
        ..line.pull(0)
    };
    let (woken, _) = tokio::join!(line.ok(held.clone()), async {
        eventually_eq("the offset", Some(7), async || line.committed().await).await;
        line.store("wanted", &[("TAGS", "eu")]).await
    });
    assert_eq!(texts(&woken.records), ["wanted"]);

    let start = now();
    assert_eq!(line.code(Pull { offset: 1, suspend_millis: 300, ..held }).await, PULL_NOT_FOUND);
    assert!(now() - start >= 290);
}

async fn tag_filters_compare_only_hashes(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    for tag in ["Aa", "BB", "eu", ""] {
        line.store(format!("<{tag}>"), &[("TAGS", tag)]).await;
    }
    let inline = async |tags: &str| line.ok(Pull { subscription: tags.into(), ..line.pull(0) }).await;
    assert_eq!(texts(&inline(" Aa || us").await.records), ["<Aa>", "<BB>"]);
    let none = inline("us").await;
    assert_eq!((none.code, none.next_offset), (PULL_RETRY_IMMEDIATELY, 4));

    let claims = |tag, sub_version| SubscriptionData {
        sub_string: "us".into(),
        code_set: vec![java::string_hash(tag)],
        sub_version,
        ..line.subscription()
    };
    for (subscription, expected) in [(claims("eu", 5), 1), (claims("Aa", 5), 1), (claims("Aa", 6), 2)] {
        line.join("member", subscription).await;
        assert_eq!(texts(&line.ok(Pull { sys_flag: 0, ..line.pull(0) }).await.records).len(), expected);
    }
}

/// Each expression, and the bodies that it selects; `None` if it is invalid.
const SQL: &[(&str, Option<&str>)] = &[
    ("n = 5", Some("a")),
    ("n <> 5", Some("b")),
    ("n > 1.25", Some("ac")),
    ("5 >= n", Some("ab")),
    ("n < -1", Some("b")),
    ("n < 3000000000", Some("ab")),
    ("n BETWEEN 1.0 AND 5.0", Some("ac")),
    ("n not between 0 and 9", Some("b")),
    ("n > m", Some("a")),
    ("n = '5'", Some("a")),
    ("n IS NULL", Some("d")),
    ("n IS NOT NULL AND s IN ('eu', 'it''s')", Some("ab")),
    ("s NOT IN ('eu')", Some("bc")),
    ("TAGS = 'new' OR n = 5", Some("ad")),
    ("n = 5 OR s = 'europe'", Some("a")),
    ("s = 'europe' OR n = 5", Some("ac")),
    ("NOT (s = 'eu')", Some("bc")),
    ("NOT s = 'eu'", Some("")),
    ("s CONTAINS 'u'", Some("ac")),
    ("s NOT CONTAINS 'u'", Some("b")),
    ("s STARTSWITH 'eu' AND s NOT ENDSWITH 'u'", Some("c")),
    ("s CONTAINS ''", Some("")),
    ("ok = TRUE", Some("a")),
    ("ok = false", Some("b")),
    ("ok", Some("")),
    ("TRUE", Some("abcd")),
    ("n = 5 whatever", Some("a")),
    ("s LIKE 'eu'", Some("")),
    ("n != 5", None),
    ("n =", None),
    ("(n = 5", None),
    ("s = 'eu", None),
    ("s > 'a'", None),
    ("n = NULL", None),
    ("n IN (5)", None),
    ("n BETWEEN 9 AND 1", None),
    ("5", None),
];

async fn sql_filters_select_the_same_messages(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    line.store("a", &[("n", "5"), ("m", "4.5"), ("s", "eu"), ("ok", "True")]).await;
    line.store("b", &[("n", "-3"), ("m", "10"), ("s", "it's"), ("ok", "no")]).await;
    line.store("c", &[("n", "1.5"), ("s", "europe")]).await;
    line.store("d", &[("TAGS", "new")]).await;

    let mut wrong = Vec::new();
    for (expression, expected) in SQL {
        let (sub_string, expression_type) = (expression.to_string(), expression_type::SQL92.to_owned());
        let pull = Pull {
            subscription: sub_string.clone(),
            expression_type: expression_type.clone(),
            ..line.pull(0)
        };
        let subscription_data = SubscriptionData { sub_string, expression_type, ..line.subscription() };
        let check =
            SubscriptionCheck { client_id: "member".into(), group: line.group.clone(), subscription_data };
        let verdict = line.code(CheckSubscription { check, ..CheckSubscription::default() }).await;
        let found = (verdict, texts(&line.ok(pull).await.records).concat());
        // A pull with an invalid expression gets every message.
        if (found.0, &*found.1)
            != expected.map_or((SUBSCRIPTION_PARSE_FAILED, "abcd"), |bodies| (SUCCESS, bodies))
        {
            wrong.push((expression, found));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

async fn a_group_without_an_offset_is_told_zero(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let (topic, group) = line.names();
    let query = QueryOffset { topic, group, ..QueryOffset::default() };
    assert_eq!(line.code(query.clone()).await, QUERY_NOT_FOUND);
    cluster.fill(&line.queue(), ["a", "b"]).await;
    assert_eq!((line.ok(query.clone()).await.offset, line.committed().await), (0, None));

    assert_eq!(line.code(line.commit(1)).await, GROUP_NOT_EXIST);
    line.ok(line.pull(0)).await;
    assert_eq!(line.code(CommitOffset { topic: "absent".into(), ..line.commit(1) }).await, TOPIC_NOT_EXIST);
    for offset in [99, 1] {
        line.ok(line.commit(offset)).await;
        assert_eq!(line.ok(query.clone()).await.offset, offset);
    }
}

async fn offsets_are_found_by_time(cluster: Cluster) {
    let line = Line::open(&cluster).await;
    let first = line.store("a", &[]).await.store_timestamp();
    eventually("time has passed", async || now() > first + 5).await;
    let second = line.store("b", &[]).await.store_timestamp();

    let mut found = Vec::new();
    for boundary in ["LOWER", "UPPER"] {
        for timestamp in [0, first, first + 1, second, second + 1] {
            let mut search =
                SearchOffset { topic: line.topic.clone(), timestamp, ..Default::default() }.to_request();
            search.header.fields.set("boundaryType", boundary);
            found.push(OffsetReply::read(&line.exchange(search).await).unwrap().offset);
        }
    }
    assert_eq!(found, [0, 0, 1, 1, 2, 0, 0, 0, 1, 1]);
    assert_eq!(line.ok(GetMinOffset { topic: line.topic.clone(), ..Default::default() }).await.offset, 0);
    assert_eq!(line.ok(GetMaxOffset { topic: "absent".into(), ..Default::default() }).await.offset, 0);
}
