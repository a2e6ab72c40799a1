use liftmq_remoting::protocol::code;
use liftmq_remoting::protocol::compression::Codec;
use liftmq_tests::*;

use crate::common::*;

behaviour!(every_mode_stores_every_line, flags_set_each_part_of_a_message, json_survives_a_round_trip);
behaviour!([mock] a_huge_field_is_refused_by_its_limit);
behaviour!([mock] bad_lines_are_named_and_the_rest_are_sent, a_line_that_the_broker_refuses_is_named);
behaviour!([mock] saved_files_give_the_clean_result, a_delimiter_or_a_whole_file_keeps_line_ends);
behaviour!([mock] ctrl_c_drains_what_was_read, a_failing_cluster_ends_the_input_early, bad_usage_sends_nothing);
behaviour!([mock] ctrl_c_that_leaves_piped_lines_unsent_is_a_failure);
behaviour!([mock] within 300: memory_does_not_grow_with_the_input);
behaviour!([mock, apache5] a_delay_holds_a_message_back);
behaviour!([apache4] a_timer_is_refused_where_brokers_have_none);

async fn every_mode_stores_every_line(cluster: Cluster) {
    let (liftmq, lines) = (Liftmq::at(cluster.name_server()), numbered(0..100));
    for mode in ["sync", "async", "oneway"] {
        let topic = cluster.topic(2).await;
        let ended = liftmq.feed(&format!("produce {topic} --mode {mode}"), lines.join("\n")).await;
        assert_eq!(ended.ok().complains("sent 100 messages").text(), "");
        cluster.await_stored(&topic, 100).await;
        assert_eq!(sorted(cluster.stored_texts(&topic).await), lines);
    }
}

async fn flags_set_each_part_of_a_message(cluster: Cluster) {
    let (liftmq, topic, body) = (Liftmq::at(cluster.name_server()), cluster.topic(2).await, "ab".repeat(200));
    let flags =
        "--tag eu --key k1 --key k2 --order-key o-1 --property a=b=c --compress zstd --queue broker-b/1";
    liftmq.feed(&format!("produce {topic} {flags}"), &body).await.ok();

    let stored = cluster.await_stored(&topic, 1).await.remove(0);
    let properties =
        ["TAGS", "KEYS", "__SHARDINGKEY", "a"].map(|name| stored.property_map()[name].to_owned());
    assert_eq!(properties, ["eu", "k1 k2", "o-1", "b=c"]);
    assert_eq!((stored.text(), stored.codec()), (body, Some(Codec::Zstd)));
    assert_eq!(stored.queue, queue(&topic, BROKER_B, 1));
}

async fn json_survives_a_round_trip(cluster: Cluster) {
    let (liftmq, first, second) =
        (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.topic(1).await);
    let input = r#"{"body":"订单\n\u001b\u009b","tag":"eu","keys":["a","b"],"order_key":"o","properties":{"n":7}}
        {"body_base64":"AP8K","order_key":"o"}"#;
    liftmq.feed(&format!("produce {first} --json"), input).await.ok();
    let exported = liftmq.run(&format!("consume {first} --json --count 2")).await.ok().prints(r"\u009b");
    liftmq.feed(&format!("produce {second} --json"), &exported.stdout).await.ok();
    let copied = liftmq.run(&format!("consume {second} --json --count 2")).await.ok().json();

    let parts = |message: &serde_json::Value| {
        serde_json::json!(
            ["body", "body_base64", "tag", "keys", "order_key", "properties"].map(|name| &message[name])
        )
    };
    assert_eq!(
        parts(&copied[0]),
        serde_json::json!(["订单\n\u{1b}\u{9b}", null, "eu", ["a", "b"], "o", {"n": "7"}])
    );
    assert_eq!(parts(&copied[1]), serde_json::json!([null, "AP8K", null, [], "o", {}]));
    let stored = cluster.stored(&second).await;
    assert_eq!((&copied[1]["id"], &copied[1]["offset"]), (&stored[1].id().into(), &1.into()));
    assert_eq!(copied[1]["broker"], stored[1].queue.broker_name);
    assert_eq!(copied[1]["system"]["UNIQ_KEY"], stored[1].id());
    assert!(copied[1]["stored_at"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
}

async fn bad_lines_are_named_and_the_rest_are_sent(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    let lines = [
        (r#"{"body":"first"}"#, ""),
        ("", ""),
        ("plain", "not a JSON object"),
        (r#"{"body":"cut"#, "column 12"),
        (r#"{"id":7}"#, "no `body`"),
        (r#"{"body":""}"#, "empty"),
        (r#"{"body":"x","tags":"eu"}"#, "`tags`"),
        (r#"{"body":"x","properties":{"DELAY":"3"}}"#, "reserved"),
        (r#"{"body":"0123456789x"}"#, "limit"),
        (r#"{"body_base64":"!"}"#, "base64"),
        (r#"{"body":"last"}"#, ""),
    ];
    let input = lines.map(|(line, _)| line).join("\n");
    let ended = liftmq.feed(&format!("produce {topic} --json --max-size 10"), input).await.exits(1);
    for (index, (_, cause)) in lines.iter().enumerate() {
        let report = ended.stderr.lines().find(|line| line.starts_with(&format!("line {}: ", index + 1)));
        assert!(
            report.map_or(cause.is_empty(), |line| !cause.is_empty() && line.contains(cause)),
            "{index}: {report:?}"
        );
    }
    ended.complains("8 lines failed; sent 2 messages");
    assert_eq!(sorted(cluster.stored_texts(&topic).await), ["first", "last"]);
}

async fn a_line_that_the_broker_refuses_is_named(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    net.on(SENDS).when(|frame| frame.body.ends_with(b"bad")).answer(code::MESSAGE_ILLEGAL);
    let liftmq = Liftmq::at(net.address());
    liftmq
        .feed(&format!("produce {topic} --mode sync"), "a\n\nbad\nb")
        .await
        .exits(1)
        .complains("line 3: not stored");
    for mode in ["async", "oneway"] {
        liftmq
            .feed(&format!("produce {topic} --mode {mode}"), "\nbad")
            .await
            .exits(1)
            .complains("line 2: not stored");
    }
    assert_eq!(sorted(cluster.stored_texts(&topic).await), ["a", "b"]);
}

async fn saved_files_give_the_clean_result(cluster: Cluster) {
    let (liftmq, file) = (Liftmq::at(cluster.name_server()), tempfile::NamedTempFile::new().unwrap());
    let windows = "\u{feff}café\r\n\r\n订单";
    for bytes in [windows.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        let topic = cluster.topic(1).await;
        std::fs::write(&file, bytes).unwrap();
        liftmq.run(&format!("produce {topic} {} --order-key k", file.path().display())).await.ok();
        assert_eq!(cluster.stored_texts(&topic).await, ["café", "订单"]);
    }
    let topic = cluster.topic(1).await;
    liftmq
        .feed(&format!("produce {topic}"), b"\xff\xfea\0\n\0\0\xdc")
        .await
        .exits(1)
        .complains("line 2: its UTF-16");
    liftmq.run(&format!("produce {topic} no-such-file")).await.exits(1).complains("no-such-file");
}

async fn a_delimiter_or_a_whole_file_keeps_line_ends(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    liftmq.feed(&format!(r"produce {topic} --order-key k --delimiter \0"), "a\0b\0c\nd\0").await.ok();
    liftmq.feed(&format!("produce {topic} --order-key k --whole"), b"\xff\xfe\r\n\n").await.ok();
    let consumed = liftmq.run(&format!("consume {topic} --count 4 --delimiter |")).await.ok();
    assert_eq!(consumed.stdout, b"a|b|c\nd|\xff\xfe\r\n\n|");
    liftmq
        .feed(&format!("produce {topic} --whole --max-size 3"), "abcd")
        .await
        .exits(1)
        .complains("limit of 3");
}

async fn ctrl_c_drains_what_was_read(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let held = net.on(SENDS).hold_request();
    let mut producer = Liftmq::at(net.address()).spawn(&format!("produce {topic} --timeout 100s"));
    producer.write("in flight\n").await;
    held.await_hits(1).await;
    producer.process.signal("INT").await;
    held.lift();
    let _open = producer.stdin.take();
    producer.end().await.ok().complains("sent 1 message");
    assert_eq!(cluster.stored_texts(&topic).await, ["in flight"]);
}

async fn ctrl_c_that_leaves_piped_lines_unsent_is_a_failure(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let held = net.on(SENDS).hold_request();
    let mut producer =
        Liftmq::at(net.address()).spawn(&format!("produce {topic} --mode sync --timeout 100s"));
    producer.write("x\n".repeat(20_000)).await;
    held.await_hits(1).await;
    producer.process.signal("INT").await;
    held.lift();
    let ended = producer.end().await.exits(1);
    ended.complains(&format!("interrupted after line {};", cluster.stored(&topic).await.len()));
}

async fn a_failing_cluster_ends_the_input_early(cluster: Cluster) {
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    net.on(SENDS).answer(code::NO_PERMISSION);
    let ended =
        Liftmq::at(net.address()).feed(&format!("produce {topic} --mode sync"), "x\n".repeat(5000)).await;
    ended.exits(1).complains("line 20: not stored").complains("read nothing after line 2");

    net.name_server().refuse().await;
    let ended = Liftmq::at(net.address()).feed(&format!("produce {topic}"), "x").await;
    ended.exits(1).complains("no name server answered").complains(&net.address());
}

async fn bad_usage_sends_nothing(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    for (flags, cause) in [
        ("--mode fast", "possible values"),
        ("--property a", "both sides"),
        ("--property TAGS=x", "reserved"),
        ("--key a~b", "space"),
        ("--queue 0", "broker-a/0, broker-b/0"),
        ("--deliver-at 01/02/2030", "year first"),
        ("--delay 1s --delay-level 1", "cannot be used"),
        ("--max-size 18446744073709551615", "max_body_size"),
    ] {
        liftmq.feed(&format!("produce {topic} {flags}"), "x").await.exits(2).complains(cause);
    }
    liftmq.feed("produce a.b", "x").await.exits(2).complains("not valid");
    assert!(cluster.stored(&topic).await.is_empty());
}

async fn memory_does_not_grow_with_the_input(cluster: Cluster) {
    let topic = cluster.topic(2).await;
    let mut producer =
        Liftmq::at(cluster.name_server()).spawn(&format!("produce {topic} -z none --timeout 100s"));
    let mut megabyte = vec![b'x'; 1 << 20];
    for _ in 0..200 {
        producer.write(&megabyte).await;
    }
    megabyte.iter_mut().step_by(1 << 14).for_each(|byte| *byte = b'\n');
    for _ in 0..200 {
        producer.write(&megabyte).await;
    }
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", producer.process.child.id().unwrap())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<u64>().unwrap() < 128 * 1024, "{peak} kB");
    producer
        .end()
        .await
        .exits(1)
        .complains("line 1: not stored: it is longer")
        .complains("sent 12,800 messages");
}

async fn a_delay_holds_a_message_back(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    liftmq.feed(&format!("produce {topic} --delay 1h"), "late").await.ok();
    liftmq.feed(&format!("produce {topic} --delay-level 1"), "soon").await.ok();
    assert_eq!(cluster.await_stored(&topic, 1).await[0].property_map()["DELAY"], "1");
    assert_eq!(cluster.stored_texts(&topic).await, ["soon"]);
}

async fn a_timer_is_refused_where_brokers_have_none(cluster: Cluster) {
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    liftmq
        .feed(&format!("produce {topic} --delay 1h"), "late")
        .await
        .exits(1)
        .complains("line 1: not stored");
    assert!(cluster.stored(&topic).await.is_empty());
}

async fn a_huge_field_is_refused_by_its_limit(cluster: Cluster) {
    let topic = cluster.topic(1).await;
    let many = |count: usize, item: fn(usize) -> String| Vec::from_iter((0..count).map(item)).join(",");
    let (key, member): (fn(_) -> _, fn(_) -> _) = (|n| format!("\"{n}\""), |n| format!("\"{n}\":\"v\""));
    let lines = [
        (format!("\"keys\":[{}]", many(1_000_000, key)), "`keys` has 8888891 bytes, and the limit is 262144"),
        (format!("\"keys\":[{}]", many(20_000, key)), "the limit is 32767"),
        (format!("\"properties\":{{{}}}", many(15_000, member)), "the limit is 32767"),
        (format!("\"system\":[{}0]", "0,".repeat(2_000_000)), "`system` has"),
        (format!("\"properties\":{{\"a\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000)), "not an object"),
        (many(100_000, member), "the field `0`"),
        ("\"body\":\"y\"".into(), "twice"),
    ];
    let input: String = lines.iter().map(|(field, _)| format!("{{\"body\":\"x\",{field}}}\n")).collect();
    for flag in ["", "--restore"] {
        let ended =
            Liftmq::at(cluster.name_server()).feed(&format!("produce {topic} --json {flag}"), &input).await;
        assert_eq!(ended.stderr.lines().count(), lines.len() + 1, "{}", ended.stderr);
        ended
            .stderr
            .lines()
            .zip(&lines)
            .for_each(|(report, (_, cause))| assert!(report.contains(cause), "{report}"));
        ended.exits(1);
    }
}
