use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::names;
use liftmq_tests::*;

use crate::common::*;

behaviour!(reading_alone_joins_and_commits_nothing, a_group_commits_exactly_what_was_written);
behaviour!(
    a_different_subscription_needs_force,
    filters_and_times_narrow_what_is_read,
    a_namespace_keeps_topics_apart
);
behaviour!([mock] ctrl_c_commits_and_leaves, a_closed_pipe_ends_quietly, a_terminal_gets_control_characters_escaped);
behaviour!(it_can_start_near_the_end_and_exit_there, it_counts_the_queues_that_are_read);
behaviour!([mock] the_last_messages_of_a_compacted_topic_are_counted_without_its_gaps);
behaviour!(queues_that_are_added_later_are_read);
behaviour!([mock] an_unwritable_stdout_commits_nothing, one_request_to_stop_may_come_as_two_signals);
behaviour!([mock] a_queue_that_is_not_listed_is_not_taken_as_read, it_follows_until_a_time_that_is_yet_to_come);

async fn reading_alone_joins_and_commits_nothing(cluster: Cluster) {
    let (topic, net) = (cluster.topic(2).await, cluster.interpose().await);
    cluster.fill(&queue(&topic, BROKER_A, 0), numbered(0..40)).await;
    cluster.fill(&queue(&topic, BROKER_B, 1), numbered(40..50)).await;
    let liftmq = Liftmq::at(net.address());
    assert_eq!(liftmq.run(&format!("consume {topic} --count 50")).await.ok().sorted_lines(), numbered(0..50));
    assert_eq!(
        liftmq.run(&format!("consume {topic} -q broker-b/1 -c 10")).await.ok().lines(),
        numbered(40..50)
    );
    assert_eq!(liftmq.run(&format!("consume {topic} --from last --idle-exit 300ms")).await.ok().text(), "");

    assert!(net.requests([CommitOffset::CODE, LockQueues::CODE]).is_empty());
    assert_eq!(cluster.route(&names::retry_topic("TOOLS_CONSUMER")).await, None);
    liftmq.run("consume no-such-topic -g g").await.exits(1).complains("no-such-topic does not exist");
    liftmq.run("consume no-such-topic").await.exits(1).complains("no-such-topic does not exist");
}

async fn a_group_commits_exactly_what_was_written(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    cluster.fill(&queue(&topic, BROKER_A, 0), numbered(0..50)).await;
    for flag in ["", "--orderly"] {
        let group = cluster.group();
        for (from, to) in [(0, 3), (3, 43)] {
            let line = format!("consume {topic} --group {group} {flag} --count {}", to - from);
            assert_eq!(liftmq.run(&line).await.ok().lines(), numbered(from..to));
            assert_eq!(cluster.committed_total(&group, &topic).await, i64::from(to));
        }
    }
}

async fn a_different_subscription_needs_force(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let _member = cluster.stand_in("other", &group, &topic, "eu").await;
    let line = format!("consume {topic} --group {group} --idle-exit 100ms");
    liftmq.run(&line).await.exits(1).complains("--force");
    liftmq.run(&format!("{line} --filter eu")).await.ok();
    liftmq.run(&format!("{line} --force")).await.ok();
}

async fn filters_and_times_narrow_what_is_read(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    for (body, flags) in [("a", "-t eu -p n=1"), ("b", "-t us -p n=2"), ("c", "-t asia -p n=3")] {
        liftmq.feed(&format!("produce {topic} -q broker-a/0 {flags}"), body).await.ok();
    }
    let read = async |flags: &str| liftmq.run(&format!("consume {topic} -c 2 {flags}")).await.ok().lines();
    assert_eq!(read("--filter eu||asia").await, ["a", "c"]);
    assert_eq!(
        read(r"--sql n~>~1 -f {{{offset}}}\t{tag}~{property.n}~{body}").await,
        ["{1}\tus 2 b", "{2}\tasia 3 c"]
    );
    let second = read("-f {stored_at}").await.remove(1);
    assert_eq!(read(&format!("--from {second}")).await, ["b", "c"]);

    liftmq.run(&format!("consume {topic} --sql n~>")).await.exits(2);
    liftmq.run(&format!("consume {topic} -f {{bdy}}")).await.exits(2).complains("none of body");
}

async fn a_namespace_keeps_topics_apart(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    cluster.put_topic(&format!("eu%{topic}"), &[BROKER_A], 1).await;
    liftmq.feed(&format!("produce {topic} --namespace eu"), "inside").await.ok();
    let consumed = liftmq.run(&format!("consume {topic} --namespace eu -c 1 -f {{topic}}:{{body}}")).await;
    assert_eq!(consumed.ok().lines(), [format!("{topic}:inside")]);
    assert!(cluster.stored(&topic).await.is_empty());
    assert_eq!(cluster.route(&names::retry_topic("eu%TOOLS_CONSUMER")).await, None);
}

async fn ctrl_c_commits_and_leaves(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    cluster.fill(&queue(&topic, BROKER_A, 0), ["a", "b"]).await;
    let mut consumer = Liftmq::at(cluster.name_server()).spawn(&format!("consume {topic} -g {group}"));
    assert_eq!([consumer.line().await, consumer.line().await], ["a", "b"]);
    consumer.interrupt().await.ok();
    assert_eq!(cluster.committed_total(&group, &topic).await, 2);
    assert!(cluster.members(&group, BROKER_A).await.is_empty());
}

async fn a_closed_pipe_ends_quietly(cluster: Cluster) {
    let (liftmq, topic, group) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.group());
    let target = queue(&topic, BROKER_A, 0);
    cluster.fill(&target, ["read"]).await;
    let mut consumer = liftmq.spawn(&format!("consume {topic} -g {group}"));
    assert_eq!(consumer.line().await, "read");
    consumer.stdout = None;
    cluster.fill(&target, ["never written"]).await;
    assert_eq!(consumer.end().await.ok().stderr, "");
    assert_eq!(cluster.committed(&group, &target).await, 1);
}

async fn a_terminal_gets_control_characters_escaped(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    cluster.fill(&queue(&topic, BROKER_A, 0), [&b"\x1b[2J\xff\xc3\xa9"[..]]).await;
    let line = format!("consume {topic} -c 1");
    assert_eq!(Liftmq::at(cluster.name_server()).run(&line).await.ok().stdout, b"\x1b[2J\xff\xc3\xa9\n");
    assert_eq!(
        Liftmq::at(cluster.name_server()).on_terminal(&line, "").await.ok().lines(),
        [r"\x1b[2J\xffé"]
    );
}

async fn it_can_start_near_the_end_and_exit_there(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(2).await);
    let read =
        async |flags: &str| liftmq.run(&format!("consume {topic} -e {flags}")).await.ok().sorted_lines();
    assert!(read("").await.is_empty());
    for (broker, numbers) in [(BROKER_A, 0..40), (BROKER_B, 40..45), (BROKER_A, 45..80)] {
        next_millisecond().await;
        cluster.fill(&queue(&topic, broker, 0), numbered(numbers)).await;
    }
    cluster.await_stored(&topic, 80).await;

    assert_eq!(read("").await, numbered(0..80));
    assert_eq!(read("--last 38").await, numbered(42..80));
    assert_eq!(read("--last 2 -q broker-b/0").await, numbered(43..45));
    assert_eq!(read("--last 999").await, numbered(0..80));
    for flags in
        ["--last 0", "--from last", "--filter none", &format!("--filter none -g {}", cluster.group())]
    {
        assert!(read(flags).await.is_empty(), "{flags}");
    }
    let group = cluster.group();
    assert_eq!(read(&format!("-g {group}")).await, numbered(0..80));
    assert!(read(&format!("-g {group}")).await.is_empty());
}

async fn it_counts_the_queues_that_are_read(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 4).await);
    let read =
        async |flags: &str| liftmq.run(&format!("consume {topic} -e {flags}")).await.ok().sorted_lines();
    for id in 0..4 {
        next_millisecond().await;
        cluster.fill(&queue(&topic, BROKER_A, id as i32), numbered(id * 100..(id + 1) * 100)).await;
    }
    cluster.put_topic_with(&topic, &[BROKER_A], 4, |put| put.write_queues = 2).await;
    assert_eq!(read("").await, numbered(0..400));
    assert_eq!(read(&format!("-g {}", cluster.group())).await, numbered(0..400));
    assert_eq!(read("--last 1").await, numbered(399..400));

    cluster.put_topic_with(&topic, &[BROKER_A], 4, |put| put.read_queues = 2).await;
    assert_eq!(read("--last 1").await, numbered(199..200));
}

async fn the_last_messages_of_a_compacted_topic_are_counted_without_its_gaps(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.unique("t"));
    let compact = |put: &mut PutTopic| put.attributes = "+cleanup.policy=COMPACTION".into();
    cluster.put_topic_with(&topic, &[BROKER_A], 1, compact).await;
    for (body, number) in numbered(0..500).into_iter().zip(0..) {
        let key = if number < 3 { body.clone() } else { "the same".to_owned() };
        cluster.send_raw(&queue(&topic, BROKER_A, 0), body, &[("KEYS", &key)]).await;
    }
    cluster.mock().broker(BROKER_A).expire_messages();
    assert_eq!(
        liftmq.run(&format!("consume {topic} -e --last 3")).await.ok().lines(),
        [numbered(1..3), numbered(499..500)].concat()
    );
    assert_eq!(
        liftmq.run(&format!("consume {topic} -e")).await.ok().lines(),
        [numbered(0..3), numbered(499..500)].concat()
    );
}

async fn an_unwritable_stdout_commits_nothing(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    cluster.fill(&queue(&topic, BROKER_A, 0), ["a", "b"]).await;
    let mut command = Liftmq::at(cluster.name_server()).command(&format!("consume {topic} -g {group} -e"));
    command.stdout(std::fs::File::open("/dev/null").unwrap());
    Running::spawn(&mut command).end().await.exits(1).complains("cannot write to stdout");
    assert_eq!(cluster.committed_total(&group, &topic).await, 0);
}

async fn one_request_to_stop_may_come_as_two_signals(cluster: Cluster) {
    let (topic, group, net) = (cluster.topic(1).await, cluster.group(), cluster.interpose().await);
    cluster.fill(&queue(&topic, BROKER_A, 0), ["a"]).await;
    let mut consumer = Liftmq::at(net.address()).spawn(&format!("consume {topic} -g {group}"));
    consumer.line().await;
    net.on([Unregister::CODE]).delay_reply(std::time::Duration::from_millis(500));
    let twice = format!("kill -TERM {0}; sleep 0.05; kill -TERM {0}", consumer.process.child.id().unwrap());
    isolated("sh").args(["-c", &twice]).status().await.unwrap();
    consumer.end().await.ok();
    assert_eq!(cluster.committed_total(&group, &topic).await, 1);
}

async fn queues_that_are_added_later_are_read(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic_on(&[BROKER_A], 1).await);
    cluster.fill(&queue(&topic, BROKER_A, 0), ["old"]).await;
    let mut consumers = ["", "--last 1"].map(|flags| liftmq.spawn(&format!("consume {topic} {flags}")));
    for consumer in &mut consumers {
        assert_eq!(consumer.line().await, "old");
    }
    cluster.put_topic(&topic, &[BROKER_A, BROKER_B], 2).await;
    cluster.fill(&queue(&topic, BROKER_A, 1), ["a"]).await;
    cluster.fill(&queue(&topic, BROKER_B, 0), ["b"]).await;
    for mut consumer in consumers {
        assert_eq!(sorted(vec![consumer.line().await, consumer.line().await]), ["a", "b"]);
        assert_eq!(consumer.interrupt().await.ok().text(), "");
    }
}

async fn a_queue_that_is_not_listed_is_not_taken_as_read(cluster: Cluster) {
    let (topic, group, net) = (cluster.topic(1).await, cluster.group(), cluster.interpose().await);
    cluster.fill(&queue(&topic, BROKER_B, 0), ["late"]).await;
    let held = net.on([Pull::CODE]).hold_request();
    let emptied = net.on([GetConsumeStats::CODE]).edit_reply(|_, frame| frame.body = "{}".into());
    let consumer = Liftmq::at(net.address()).spawn(&format!("consume {topic} -g {group} -e"));
    emptied.await_hits(10).await;
    emptied.lift();
    held.lift();
    assert_eq!(consumer.end().await.ok().complains("no longer listed").lines(), ["late"]);
}

async fn it_follows_until_a_time_that_is_yet_to_come(cluster: Cluster) {
    let (topic, until) = (cluster.topic(1).await, jiff::Timestamp::now() + std::time::Duration::from_secs(2));
    cluster.fill(&queue(&topic, BROKER_A, 0), ["early"]).await;
    let ended = Liftmq::at(cluster.name_server()).run(&format!("consume {topic} --until {until}")).await.ok();
    assert!(ended.lines() == ["early"] && jiff::Timestamp::now() >= until);
}
