//! The commands that change brokers, or need a cluster of a certain shape. On Apache, `mqadmin` is their witness.

use std::time::Duration;

use liftmq::{Received, Reject, StartFrom};
use liftmq_tests::acl::{ADMIN, with_acl};
use liftmq_tests::*;
use serde_json::{Value, json};

use crate::common::*;

behaviour!([mock, apache] within 400: one_of_several_clusters_is_chosen, users_and_policies_are_managed);
behaviour!([mock, apache] within 400: settings_are_compared_and_changed, a_broker_is_drained_and_opened_again);
behaviour!([mock, apache] within 400: retries_that_are_not_yet_due_are_counted, a_replicas_distance_is_shown);
behaviour!([apache] within 400: elected_masters_show_their_replicas, daily_jobs_agree_with_mqadmin);

/// Checks that `mqadmin` prints a line with each of these lists of words. It has nothing to say about the mock.
async fn witness(cluster: &Cluster, line: &str, expected: &[&[&str]]) {
    if cluster.target().is_mock() {
        return;
    }
    let output = mqadmin(cluster, line).await;
    let is_part = |character: char| character.is_alphanumeric() || "-_.:|%@#/".contains(character);
    for words in expected {
        let has_all =
            |line: &str| words.iter().all(|word| line.split(|c| !is_part(c)).any(|found| found == *word));
        assert!(output.lines().any(has_all), "no {words:?} from `{line}`:\n{output}");
    }
}

async fn rows(liftmq: &Liftmq, line: &str, names: &[&str]) -> Value {
    columns(&liftmq.run(&format!("{line} --json")).await.ok().json(), names)
}

async fn one_of_several_clusters_is_chosen(setup: Setup) {
    let is_mock = setup.target().is_mock();
    let mut cluster =
        setup.brokers(1 + usize::from(is_mock)).mock(|mock| mock.cluster(BROKER_B, "west")).start().await;
    if !is_mock {
        cluster.add_broker(BROKER_B, BROKER_B, &["brokerClusterName=west"]).await;
    }
    let liftmq = Liftmq::at(cluster.name_server());
    let hosts =
        async |topic| Vec::from_iter(cluster.queues(topic).await.into_iter().map(|queue| queue.broker_name));
    liftmq
        .run("topic create both -q 1")
        .await
        .ok()
        .complains("all clusters of")
        .complains("DefaultCluster, west");
    assert!(!liftmq.run("topic create both --cluster *").await.ok().stderr.contains("warning"));
    liftmq.run("topic create one -q 1 --cluster west").await.ok();
    liftmq.run("topic create slip --cluster east").await.exits(1).complains("only DefaultCluster, west");
    liftmq.on_terminal("topic create asked -q 1", "1\n").await.ok().prints("2  west");
    liftmq.on_terminal("topic create slip", "\n").await.exits(2);
    assert_eq!(
        [hosts("one").await, hosts("asked").await, hosts("slip").await],
        [&[BROKER_B][..], &[BROKER_A], &[]]
    );
    witness(&cluster, "topicClusterList -t one", &[&["west"]]).await;
    assert_eq!(liftmq.run("topic list --cluster west").await.ok().lines(), ["both", "one"]);
    assert_eq!(rows(&liftmq, "cluster --cluster west", &["broker"]).await, json!([[BROKER_B]]));
    liftmq.run("doctor -t both").await.ok().prints("split-topic");

    for topic in ["both", "fresh"] {
        liftmq.feed(&format!("produce {topic} --cluster west --mode sync"), "a\nb\nc\nd").await.ok();
        assert!(
            cluster.await_stored(topic, 4).await.iter().all(|stored| stored.queue.broker_name == BROKER_B)
        );
    }
    assert_eq!(liftmq.run("consume both -e --cluster DefaultCluster").await.ok().text(), "");
    liftmq
        .run("topic copy both both --cluster west --to-cluster DefaultCluster")
        .await
        .ok()
        .complains("copied 4");

    let mut delete = liftmq.command("topic delete both");
    let asked = Running::spawn(delete.env("ROCKETMQ_CLUSTER", "west")).end().await.exits(2);
    asked
        .complains(&format!("On name server {}, cluster west, no namespace.", liftmq.0))
        .complains("4 messages");
    liftmq.run("topic delete both --cluster west -y").await.ok();
    assert_eq!((hosts("both").await, cluster.stored("both").await.len()), (vec![BROKER_A.to_owned()], 4));
}

async fn users_and_policies_are_managed(setup: Setup) {
    const SECRETS: [&str; 3] = ["first-secret", "second-secret", ADMIN.1];
    let cluster = with_acl(setup).brokers(2).start().await;
    let (liftmq, is_v4) = (Liftmq::at(cluster.name_server()), cluster.target().is_v4());
    let signed = async |(key, secret): (&str, &str), line: &str, input: &str| {
        let mut command = liftmq.command(line);
        let mut running =
            Running::spawn(command.env("ROCKETMQ_ACCESS_KEY", key).env("ROCKETMQ_SECRET_KEY", secret));
        if !input.is_empty() {
            running.write(input).await;
        }
        let ended = running.end().await;
        assert!(
            SECRETS.iter().all(|secret| !ended.text().contains(secret) && !ended.stderr.contains(secret))
        );
        ended
    };
    let admin = async |line: &str| signed(ADMIN, line, "").await;
    let sends = async |secret: &str, topic: &str| {
        signed(("checkout", secret), &format!("produce {topic} --mode sync"), "x\n").await.code == Some(0)
    };
    let policies = async || {
        columns(
            &admin("acl policies checkout --json").await.ok().json(),
            &["resource", "decision", "actions"],
        )
    };
    for topic in ["orders", "audit"] {
        cluster.put_topic(topic, &[BROKER_A, BROKER_B], 1).await;
    }
    let create = "acl create checkout --new-secret-file -";
    signed(ADMIN, create, "\n").await.exits(2).complains("a secret is one line");
    signed(ADMIN, create, "first-secret\r\n").await.ok();
    signed(ADMIN, create, "second-secret").await.exits(1).complains("exists");
    let mut users = admin("acl users --json").await.ok().json();
    users.retain(|user| user["user"] == "checkout");
    assert_eq!(
        columns(&users, &["super", "enabled", "servers"]),
        json!([[false, true, [BROKER_A, BROKER_B]]])
    );
    assert!(!sends(SECRETS[0], "orders").await);

    admin("acl allow checkout -t orders -a pub").await.exits(2).complains("Topic:orders");
    admin("acl allow nobody -t orders -a pub -y").await.exits(1).complains("does not exist");
    admin("acl allow checkout -t orders -g billing -a pub,sub -y").await.ok();
    let both = |resource| json!([resource, "allow", ["Pub", "Sub"]]);
    assert_eq!(policies().await, json!([both("Group:billing"), both("Topic:orders")]));
    assert!(sends(SECRETS[0], "orders").await && !sends(SECRETS[0], "audit").await);
    let address = cluster.broker_address(BROKER_B).await;
    match is_v4 {
        true => {
            witness(&cluster, &format!("getAclConfig -b {address}"), &[&["topicPerms", "orders", "PUB|SUB"]])
                .await
        }
        false => {
            witness(
                &cluster,
                &format!("listAcl -b {address}"),
                &[&["User:checkout", "Topic:orders", "Pub", "Allow"]],
            )
            .await
        }
    }

    admin("acl allow checkout -t * -a all -y").await.ok();
    admin("acl deny checkout -t orders -a all -y").await.ok();
    eventually("the denial", async || !sends(SECRETS[0], "orders").await && sends(SECRETS[0], "audit").await)
        .await;
    admin("acl revoke checkout -t orders -g billing -t unknown -y").await.ok();
    assert_eq!(policies().await.as_array().unwrap().len(), 1);
    signed(ADMIN, "acl update checkout --new-secret-file - -y", "second-secret").await.ok();
    eventually("the new secret", async || {
        sends(SECRETS[1], "orders").await && !sends(SECRETS[0], "orders").await
    })
    .await;

    if is_v4 {
        admin("acl allow checkout -t ord* -a pub -y").await.exits(1).complains("no prefix");
        admin("acl update checkout --enabled false -y").await.exits(1).complains("cannot disable");
        signed(ADMIN, "acl create tiny --new-secret-file -", SECRETS[0])
            .await
            .exits(1)
            .complains("7 characters");
    } else {
        admin("acl deny checkout -t ord* -a pub --source 127.0.0.0/8 -y").await.ok().prints("127.0.0.0/8");
        eventually("the prefix", async || !sends(SECRETS[1], "orders").await).await;
        signed(("checkout", SECRETS[1]), "acl update checkout --super true -y", "").await.exits(1);
        admin("acl update checkout --enabled false -y").await.ok();
        eventually("the lock-out", async || !sends(SECRETS[1], "audit").await).await;
        witness(&cluster, &format!("listUser -b {address}"), &[&["checkout", "Normal", "disable"]]).await;
    }
    admin("broker config").await.ok();
    admin("acl delete checkout -y").await.ok();
    assert!(!admin("acl users").await.ok().text().contains("checkout"));
    eventually("the deletion", async || !sends(SECRETS[1], "audit").await).await;
}

async fn settings_are_compared_and_changed(setup: Setup) {
    let cluster = setup.brokers(2).start().await;
    let (liftmq, address) = (Liftmq::at(cluster.name_server()), cluster.broker_address(BROKER_B).await);
    let differing = async || rows(&liftmq, "broker config filereserved --diff", &["broker", "value"]).await;
    let set = async |flags: &str| liftmq.run(&format!("broker set {flags}")).await;
    set("fileReservedTime=48 -b broker-b --dry-run").await.ok().prints("72").prints("48");
    set("fileReservedTime=48 -b broker-b").await.exits(2).complains("1 server");
    set("fileReservedTime=48 filereservedtime=1 -y").await.exits(2).complains("there is fileReservedTime");
    set("enablePropertyFilter=yes -y").await.exits(2).complains("true or false");
    set("brokerId=3 -y").await.exits(2).complains("name one by its address");
    set("fileReservedTime=1 -b broker-z -y").await.exits(1).complains("only broker-a, broker-b");
    set("fileReservedTime=soon -y").await.exits(1).complains("did not take \"soon\"");
    assert_eq!(differing().await, json!([]));

    set(&format!("fileReservedTime=48 -b {address} -y")).await.ok();
    assert_eq!(differing().await, json!([[BROKER_B, "48"], [BROKER_A, "72"]]));
    witness(&cluster, &format!("getBrokerConfig -b {address}"), &[&["fileReservedTime", "48"]]).await;
    assert_eq!(rows(&liftmq, "broker set fileReservedTime=48 -y", &["broker"]).await, json!([[BROKER_A]]));
    set("fileReservedTime=48").await.ok().complains("nothing to change");
    if !cluster.target().is_mock() {
        set(r"regionId=东\n=x -y").await.ok();
        liftmq.run("broker config regionId").await.ok().prints(r"东\n=x");
    }

    let status = rows(&liftmq, "broker status brokerVersionDesc -b broker-b", &["value"]).await;
    let version = [status[0][0].as_str().unwrap()];
    witness(&cluster, &format!("brokerStatus -b {address}"), &[&version]).await;
    liftmq.run("broker status nonsense").await.exits(1).complains("no name contains");
    liftmq.run("acl users").await.exits(1).complains("its ACL is off");
}

async fn a_broker_is_drained_and_opened_again(setup: Setup) {
    let cluster = setup.brokers(2).start().await;
    let (liftmq, topic, lone) =
        (Liftmq::at(cluster.name_server()), cluster.topic(1).await, cluster.topic_on(&[BROKER_B], 1).await);
    let leaving = queue(&topic, BROKER_B, 0);
    cluster.fill(&leaving, numbered(0..5)).await;
    for (group, offset) in [("billing", 2), ("abandoned", 0)] {
        cluster.put_group(group).await;
        cluster.commit(group, &leaving, offset).await;
    }
    liftmq.run("broker drain broker-b").await.exits(2).complains(&format!("Sends to {lone} will fail"));
    assert_eq!(
        rows(&liftmq, "broker drain broker-b --dry-run", &["closed", "left"]).await,
        json!([[false, 8]])
    );

    let mut draining = liftmq.spawn("broker drain broker-b -y --settle 1s --ignore-group abandoned");
    assert!(
        draining.line().await.ends_with(&format!("3 messages left: 3 of {topic} for billing (no members)"))
    );
    let address = cluster.broker_address(BROKER_B).await;
    witness(&cluster, &format!("getBrokerConfig -b {address}"), &[&["brokerPermission", "4"]]).await;
    liftmq.feed(&format!("produce {topic} --mode sync"), "a\nb\nc\nd").await.ok();
    assert_eq!(cluster.max_offset(&leaving).await, 5);
    liftmq.run(&format!("consume {topic} -g billing -e")).await.ok();
    draining.end().await.ok().prints("has 0 messages left").complains("is drained");

    liftmq.run("doctor").await.prints("broker-b is closed");
    liftmq.run("broker undrain broker-b -y").await.ok();
    eventually("the route", async || liftmq.feed(&format!("produce {lone}"), "back").await.code == Some(0))
        .await;
}

/// With a stock broker's delays, a group that fails on everything soon has no lag at all.
async fn retries_that_are_not_yet_due_are_counted(setup: Setup) {
    let levels = format!("messageDelayLevel={}", ["1h"; 18].join(" "));
    let cluster = setup
        .apache_broker([levels])
        .mock(|mock| mock.delay_levels([Duration::from_secs(3600); 18]))
        .start()
        .await;
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(4).await);
    liftmq.feed(&format!("produce {topic}"), numbered(0..600).join("\n")).await.ok();
    liftmq.feed(&format!("produce {topic} --delay-level 3"), "no retry").await.ok();
    let builder = inbox::reader("billing", cluster.name_server(), &topic).start_from(StartFrom::First);
    let consumer = builder.handler(async |_: Received| Err(Reject::retry())).build().unwrap();
    consumer.start().await.unwrap();
    eventually_eq("the commits", 600, async || cluster.committed_total("billing", &topic).await).await;
    eventually_eq("the count", json!([[0, 600]]), async || {
        rows(&liftmq, "group lag", &["lag", "retries"]).await
    })
    .await;
    liftmq.run("doctor --json --wait 100ms").await.finds("failing-group", "600 retries waiting");

    consumer.shutdown().await.unwrap();
    let finding =
        async || liftmq.run("doctor -g billing").await.text().contains("0 members, and 600 messages waiting");
    eventually("it to leave", finding).await;
    let mut held = 601;
    if !cluster.target().is_v4() {
        liftmq.feed(&format!("produce {topic} --delay 1h"), "timed").await.ok();
        held += 1;
    }
    let producer =
        producing::started(cluster.producer().transaction_checker(async |_| Ok(liftmq::Verdict::NotYet)))
            .await;
    let open = producer.begin(liftmq::Message::new(&topic, "half")).await.unwrap();
    let left = async || rows(&liftmq, "broker drain broker-a --dry-run", &["delayed", "transactions"]).await;
    eventually_eq("what is held back", json!([[held, 1]]), left).await;
    open.rollback().await.unwrap();
    eventually_eq("the transaction's end", json!([[held, 0]]), left).await;
}

async fn a_replicas_distance_is_shown(setup: Setup) {
    let mut cluster = setup.mock(|mock| mock.replicas(true)).start().await;
    let (liftmq, target) = (Liftmq::at(cluster.name_server()), queue(&cluster.topic(1).await, BROKER_A, 0));
    let (master, is_mock) = (cluster.broker_address(BROKER_A).await, cluster.target().is_mock());
    if !is_mock {
        cluster.add_broker("replica", BROKER_A, &["brokerId=1", "brokerRole=SLAVE"]).await;
    }
    cluster.fill(&target, ["copied"]).await;
    let replicas =
        async || rows(&liftmq, "broker replicas", &["id", "mode", "bytes_behind", "in_sync"]).await;
    eventually_eq("the replica", json!([[0, "async", 0, true], [1, "async", 0, true]]), replicas).await;
    if is_mock {
        return;
    }
    let end = rows(&liftmq, "broker replicas", &["log_end"]).await[0][0].to_string();
    match cluster.target().is_v4() {
        true => {
            witness(&cluster, &format!("brokerStatus -b {master}"), &[&["commitLogMaxOffset", &end]]).await
        }
        false => {
            witness(
                &cluster,
                &format!("haStatus -b {master}"),
                &[&["#MasterCommitLogMaxOffset", &end], &["OK"]],
            )
            .await
        }
    }

    // A replica that copies from nowhere falls behind, by more than this master allows.
    let limit = if cluster.target().is_v4() { "haSlaveFallbehindMax" } else { "haMaxGapNotInSync" };
    liftmq.run(&format!("broker set {limit}=10 -y")).await.ok();
    cluster
        .add_broker("stray", BROKER_A, &["brokerId=2", "brokerRole=SLAVE", "haMasterAddress=127.0.0.1:12001"])
        .await;
    let stray =
        async || rows(&liftmq, "broker replicas", &["id", "bytes_behind", "in_sync"]).await[2].clone();
    eventually_eq("the stray", json!([2, end.parse::<u64>().unwrap(), false]), stray).await;
}

async fn elected_masters_show_their_replicas(setup: Setup) {
    let replication = if setup.target().is_v4() { Replication::DLedger } else { Replication::Controller };
    let mut cluster = setup.start_replicated(replication).await;
    let (liftmq, topic) = (Liftmq::at(cluster.name_server()), cluster.topic(1).await);
    liftmq.feed(&format!("produce {topic} --timeout 40s"), "a").await.ok();
    let replicas = async || {
        columns(
            &liftmq.run("broker replicas --json").await.json(),
            &["mode", "up", "bytes_behind", "in_sync"],
        )
    };
    if replication == Replication::DLedger {
        return eventually_eq("three", json!(vec![json!(["dledger", true, 0, null]); 3]), replicas).await;
    }
    eventually_eq("both in sync", json!(vec![json!(["controller", true, 0, true]); 2]), replicas).await;
    let master = cluster.await_master().await;
    cluster.kill(replication.labels().iter().find(|label| **label != master).unwrap()).await;
    let expected = json!([["controller", true, 0, true], ["controller", false, null, false]]);
    eventually_eq("the set to shrink", expected, replicas).await;
    let controller = rows(&liftmq, "broker config controllerAddr", &["value"]).await[0][0].clone();
    let addresses = rows(&liftmq, "broker replicas", &["address"]).await;
    let [up, down] = [0, 1].map(|index| addresses[index][0].as_str().unwrap());
    let line = format!("getSyncStateSet -a {} -b {BROKER_A}", controller.as_str().unwrap());
    witness(&cluster, &line, &[&["InSyncReplica:", up], &["NotInSyncReplica:", down]]).await;
}

async fn daily_jobs_agree_with_mqadmin(setup: Setup) {
    let cluster = setup.start().await;
    let (liftmq, java) = (Liftmq::at(cluster.name_server()), cluster.java());
    let file = "version = 1\n[topics.orders]\nqueues = 1\n[topics.spare]\nqueues = 3\nwrite_queues = 2\npermission = 'r'\n\
                [groups.billing]\nmax_retries = 7";
    liftmq.feed("topology apply - -y", file).await.ok();
    witness(
        &cluster,
        "topicRoute -t spare",
        &[&["readQueueNums", ":3"], &["writeQueueNums", ":2"], &["perm", ":4"]],
    )
    .await;
    witness(&cluster, "getConsumerConfig -g billing", &[&["retryMaxTimes", "7"]]).await;
    mqadmin(&cluster, "updateTopic -c DefaultCluster -t spare -r 5 -w 5").await;
    liftmq.feed("topology diff -", file).await.ok().prints("permission: rw -> r, queues: 5 -> 3");

    let producer = java.producer(json!({ "group": "checkout" })).await;
    producer.send("orders", &["a", "b", "c"].map(|body| Outgoing::new(body).tag("eu"))).await;
    let listed = async || {
        rows(&liftmq, "producers", &["client_id", "address", "language"]).await[0].as_array().cloned()
    };
    let listed = eventually_some("its heartbeat", listed).await;
    let words = Vec::from_iter(listed.iter().map(|word| word.as_str().unwrap()));
    witness(&cluster, "producerConnection -g checkout -t orders", &[&words]).await;

    liftmq.run("topic copy orders copy").await.ok();
    let id = cluster.stored("orders").await[1].id().to_owned();
    witness(&cluster, "queryMsgByOffset -t copy -b broker-a -i 0 -o 1", &[&[&id, "TAGS", "eu"]]).await;

    liftmq.run("consume orders -g billing -c 2").await.ok();
    liftmq.run("group copy-offsets billing second -y").await.ok();
    cluster.put_topic("%RETRY%second", &[BROKER_A], 1).await;
    witness(&cluster, "consumerProgress -g second", &[&["orders", "3", "2", "1"]]).await;
    liftmq.run("group reset second --all-topics --to last -y").await.ok();
    witness(&cluster, "consumerProgress -g second", &[&["Diff", "Total:", "0"]]).await;
    if !cluster.target().is_v4() {
        mqadmin(&cluster, "setConsumeMode -c DefaultCluster -t orders -g second -m POP -q 3").await;
        assert_eq!(
            rows(&liftmq, "group mode second", &["topic", "mode", "shared"]).await,
            json!([["orders", "pop", 3]])
        );
    }

    // Java reports its figures only from its second sample on, which takes up to 20 s.
    let options = json!({ "fail_first": 1000, "max_reconsume_times": 1000 });
    let _failing = java.consumer("failing", "orders", options).await;
    eventually_eq("Java's figures", json!(100.0), async || {
        rows(&liftmq, "group lag failing -t orders", &["fail_percent"]).await[0][0].clone()
    })
    .await;
    liftmq
        .run("doctor --json --wait 2s -g failing -t orders")
        .await
        .finds("failing-group", "100% of deliveries");
}
