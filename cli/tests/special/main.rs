//! The `liftmq` binary on clusters with a set-up of their own.

#[path = "../common/mod.rs"]
mod common;

mod operations;

use common::*;
use liftmq_tests::acl::{ADMIN, with_acl};
use liftmq_tests::*;

behaviour!([mock, apache] within 300: credentials_come_from_anywhere_and_wrong_ones_are_named);
behaviour!([mock, apache5] within 300: an_unreachable_advertised_address_is_named);
behaviour!([apache] within 300: tls_verifies_the_server);

async fn credentials_come_from_anywhere_and_wrong_ones_are_named(setup: Setup) {
    let (cluster, folder) = (with_acl(setup).start().await, tempfile::tempdir().unwrap());
    let (liftmq, (key, secret), path) = (Liftmq::at(cluster.name_server()), ADMIN, folder.path().display());
    let with_secret = async |line: &str, secret: &str| {
        let mut command = liftmq.command(line);
        Running::spawn(command.env("ROCKETMQ_ACCESS_KEY", key).env("ROCKETMQ_SECRET_KEY", secret)).end().await
    };
    liftmq.run("doctor --json").await.finds("wrong-credentials", BROKER_A);
    let wrong = with_secret("doctor --json", "mistyped-secret").await;
    assert!(!wrong.text().contains("mistyped-secret"));
    wrong.finds("wrong-credentials", BROKER_A);

    std::fs::write(folder.path().join("secret"), format!("{secret}\r\n")).unwrap();
    let profile = format!("[prod]\naccess_key = '{key}'\nsecret_file = 'secret'");
    std::fs::write(folder.path().join("profiles.toml"), profile).unwrap();
    liftmq.run(&format!("topic create orders -q 1 --config {path}/profiles.toml --profile prod")).await.ok();
    liftmq
        .feed(&format!("produce orders -k k --access-key {key} --secret-file {path}/secret"), "paid")
        .await
        .ok();
    for line in ["consume orders -g billing -c 1", "consume orders --last 1 -e", "message find orders -k k"] {
        with_secret(line, secret).await.ok().prints("paid");
    }
    for line in [
        "doctor",
        "group describe billing",
        "group reset billing -t orders --to first -y",
        "dlq list billing",
    ] {
        with_secret(line, secret).await.ok();
    }
}

/// The broker listens on 127.0.0.1 and advertises another address. 4.9 would listen on both.
async fn an_unreachable_advertised_address_is_named(setup: Setup) {
    let setup =
        setup.mock(|mock| mock.advertise([127, 0, 0, 77].into())).apache_broker(["brokerIP1=127.0.0.77"]);
    let cluster = setup.start().await;
    let actual = |address: &str| address.replace("127.0.0.77", "127.0.0.1");
    let liftmq = Liftmq::at(actual(cluster.name_server()));
    let advertised =
        liftmq.run("cluster --json").await.exits(1).json()[0]["address"].as_str().unwrap().to_owned();
    liftmq.run("doctor --json").await.finds("unreachable-broker", "broker-a advertises 127.0.0.77");
    liftmq.run(&format!("doctor --map-address {advertised}={}", actual(&advertised))).await.ok();
}

async fn tls_verifies_the_server(setup: Setup) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=mq.test -keyout key.pem \
                   -out cert.pem -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:mq.test";
    let issued =
        Process::command("openssl").args(request.split(' ')).current_dir(&folder).output().await.unwrap();
    assert!(issued.status.success());
    let flags = [
        "-Dtls.test.mode.enable=false".to_owned(),
        format!("-Dtls.server.certPath={path}/cert.pem"),
        format!("-Dtls.server.keyPath={path}/key.pem"),
    ];
    let cluster = setup.apache_name_server(flags.clone()).apache_broker(flags).start().await;
    let liftmq = Liftmq::at(cluster.name_server());
    let trusting = format!("cluster --tls-ca-file {path}/cert.pem --tls-server-name");
    liftmq.run(&format!("{trusting} mq.test")).await.ok().prints(BROKER_A);
    liftmq.run(&format!("{trusting} other.test")).await.exits(1).complains("certificate");
    liftmq.run("cluster --tls").await.exits(1).complains("certificate");
}
