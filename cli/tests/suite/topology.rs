//! Topics and groups as a file. Each test has a namespace, which keeps it apart on a shared cluster.

use liftmq_tests::*;
use serde_json::json;

use crate::common::*;

behaviour!(a_file_is_applied_once_and_exported_again, nothing_is_deleted_unless_asked);
behaviour!([mock] a_bad_file_changes_nothing, a_silent_broker_is_not_taken_for_an_empty_one);

/// Every later release must go on reading this.
const VERSION_1: &str = include_str!("topology-version-1.toml");

struct Space(Liftmq, String);

impl Space {
    fn new(cluster: &Cluster) -> Self {
        Self(Liftmq::at(cluster.name_server()), cluster.unique("n"))
    }

    async fn run(&self, line: &str, input: &str) -> Ended {
        self.0.feed(&format!("{line} --namespace {}", self.1), input).await
    }

    async fn export(&self) -> String {
        self.run("topology export", "").await.ok().text()
    }
}

async fn a_file_is_applied_once_and_exported_again(cluster: Cluster) {
    let (space, other) = (Space::new(&cluster), Space::new(&cluster));
    let planned = space.run("topology diff - --json --exit-code", VERSION_1).await.exits(1).json();
    let expected = json!([
        ["create topic", "audit|eu", [BROKER_B]],
        ["create topic", "orders", [BROKER_A]],
        ["create topic", "orders", [BROKER_B]],
        ["create group", "billing", [BROKER_A, BROKER_B]],
    ]);
    assert_eq!(columns(&planned, &["change", "name", "brokers"]), expected);
    space.run("topology apply -", VERSION_1).await.exits(2).complains(&format!("namespace {}", space.1));
    assert_eq!(space.export().await, "version = 1\n");

    space.run("topology apply - -y", VERSION_1).await.ok();
    assert_eq!(space.export().await, VERSION_1);
    assert_eq!(cluster.queues(&format!("{}%orders", space.1)).await.len(), 6);
    assert_eq!(space.run("topology apply -", VERSION_1).await.ok().complains("nothing to change").text(), "");

    let typed = "version = 1\n[topics.orders]\ntype = 'fifo'\nattributes.'reserve.time' = '5'\n[groups.g]\norderly = true";
    let applied = other.run("topology apply - -y", typed).await;
    if cluster.target().is_v4() {
        applied.exits(1).complains("need RocketMQ 5");
    } else if !cluster.target().is_before([5, 3, 0]) {
        applied.ok();
        other.run("topology diff - --exit-code", typed).await.ok();
        other.run("topology diff - --exit-code", &other.export().await).await.ok();
        other.run("topic describe orders", "").await.ok().prints("FIFO");
    }
}

async fn nothing_is_deleted_unless_asked(cluster: Cluster) {
    let space = Space::new(&cluster);
    space.run("topology apply - -y", VERSION_1).await.ok();
    let smaller = "version = 1\n[topics.orders]\nqueues = 1\n[groups.billing]\nenabled = false";
    space.run("topology apply - -y", smaller).await.exits(1).complains("orders would lose queues");
    assert_eq!(space.export().await, VERSION_1);

    let larger = smaller.replace("queues = 1", "queues = 5");
    let applied = space.run("topology apply - -y", &larger).await.ok();
    applied.complains("and kept: topic audit|eu").prints("queues: 4 -> 5").prints("enabled: true -> false");
    let exported = space.export().await;
    assert!(
        ["audit|eu", "max_retries = 5", "permission = \"r\""].iter().all(|kept| exported.contains(kept)),
        "{exported}"
    );

    let pruned =
        space.run("topology apply - -y --prune", "version = 1\n[topics.orders]\nqueues = 1").await.ok();
    pruned.complains("deletes the messages of audit|eu").complains("deletes the offsets of billing");
    assert_eq!(space.run("topic list", "").await.ok().lines(), ["orders"]);
    assert_eq!(space.run("group list", "").await.ok().text(), "");
}

async fn a_bad_file_changes_nothing(cluster: Cluster) {
    let (space, good) = (Space::new(&cluster), "version = 1\n[topics.a]\n");
    for (text, cause) in [
        ("[topics.z]\nqeues = 1", "line 4: unknown field `qeues`"),
        ("[topics.z]\nqueues = 'many'", "line 4: invalid type"),
        ("[topics.z]\nqueues = 5000", "1 to 1024 queues"),
        ("[topics.z]\nqueues = 2\nwrite_queues = 3", "strands messages"),
        ("[topics.z]\npermission = 'x'", "none of rw"),
        ("[topics.z]\nattributes.a = 'b,+c=d'", "letters, digits"),
        ("[topics.z]\nbrokers = []", "at least one"),
        ("[topics.z]\non.broker-a.brokers = ['broker-b']", "only settings"),
        ("[topics.'a b']", "is not valid"),
        ("[topics.TBW102]", "RocketMQ's own"),
        ("[groups.z]\nmax_retries = 4000000000", "at most"),
        ("[topics.a]", "duplicate"),
        (&format!("x = {}", "[".repeat(100_000)), "line 3"),
        (&"#".repeat(16 << 20), "limit of 16 MiB"),
    ] {
        space.run("topology apply - -y", &format!("{good}{text}")).await.exits(2).complains(cause);
    }
    space.run("topology apply - -y --prune", "").await.exits(2).complains("needs `version = 1`");
    space.run("topology apply - -y", "version = 2\nnew = 1").await.exits(2).complains("has version 2");
    space
        .run("topology apply - -y", &format!("{good}brokers = ['c']"))
        .await
        .exits(1)
        .complains("only broker-a");
    let mistyped = space.run("topology apply - -y", &format!("{good}[topics.z]\ntype = 'FIFI'")).await;
    mistyped.exits(2).complains("FIFI is none of");
    assert_eq!(space.export().await, "version = 1\n");
    space
        .run("topology apply - -y", &format!("\u{feff}{good}permission = 'RW'\n").replace('\n', "\r\n\r\n"))
        .await
        .ok();
}

async fn a_silent_broker_is_not_taken_for_an_empty_one(cluster: Cluster) {
    let net = cluster.interpose().await;
    net.broker(BROKER_B).refuse().await;
    assert_eq!(
        Liftmq::at(net.address()).run("topology export").await.exits(1).complains(BROKER_B).text(),
        ""
    );
}
