//! Servers that insist on TLS, on client certificates and on ACL.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use liftmq::{ErrorKind, Message, Outcome, Tls};
use liftmq_remoting::transport::tls::TlsClient;
use liftmq_remoting::transport::{BoxFuture, Dial, Socket};
use liftmq_tests::acl::{ADMIN, OPEN, READER, with_acl};
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use serde_json::json;

use crate::acl::{add_reader, credentials};

behaviour!([apache] within 300: servers_that_enforce_tls);
behaviour!([apache5] within 300: a_proxy_that_enforces_tls_and_acl);

/// The name server's certificate is also good for its address; the broker's only for this.
const SERVER_NAME: &str = "mq.test";

struct Certificates(tempfile::TempDir);

impl Certificates {
    async fn issue() -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        let (name_only, with_address) =
            (format!("DNS:{SERVER_NAME}"), format!("DNS:{SERVER_NAME},IP:127.0.0.1"));
        for (name, issuer) in [
            ("ca", None),
            ("other-ca", None),
            ("namesrv", Some(("ca", &with_address))),
            ("broker", Some(("ca", &name_only))),
            ("client", Some(("ca", &name_only))),
            ("stranger", Some(("other-ca", &name_only))),
        ] {
            let mut arguments = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
                 -keyout {name}.key -out {name}.pem"
            );
            if let Some((ca, names)) = issuer {
                arguments += &format!(
                    " -CA {ca}.pem -CAkey {ca}.key -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
                );
            }
            let mut openssl = Process::command("openssl");
            let output = openssl.args(arguments.split(' ')).current_dir(&this.0).output().await.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        this
    }

    fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.path(file)).unwrap()
    }

    fn trusting(&self, ca: &str) -> Tls {
        Tls::new().ca_certificate(self.read(&format!("{ca}.pem")))
    }

    fn presenting(&self, tls: Tls, name: &str) -> Tls {
        tls.client_certificate(self.read(&format!("{name}.pem")), self.read(&format!("{name}.key")))
    }

    fn java_client_flags(&self) -> Vec<String> {
        vec![
            "-Dtls.test.mode.enable=false".into(),
            "-Dtls.client.authServer=true".into(),
            format!("-Dtls.client.trustCertPath={}", self.path("ca.pem")),
            format!("-Dtls.client.certPath={}", self.path("client.pem")),
            format!("-Dtls.client.keyPath={}", self.path("client.key")),
        ]
    }

    fn server_flags(&self, name: &str) -> Vec<String> {
        let mut flags = self.java_client_flags();
        flags.extend([
            "-Dtls.server.mode=enforcing".into(),
            "-Dtls.server.need.client.auth=require".into(),
            "-Dtls.server.authClient=true".into(),
            format!("-Dtls.server.trustCertPath={}", self.path("ca.pem")),
            format!("-Dtls.server.certPath={}", self.path(&format!("{name}.pem"))),
            format!("-Dtls.server.keyPath={}", self.path(&format!("{name}.key"))),
        ]);
        flags
    }
}

struct HarnessDial(TlsClient);

impl Dial for HarnessDial {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            self.0.handshake(SERVER_NAME, tokio::net::TcpStream::connect(address).await?).await
        })
    }
}

async fn servers_that_enforce_tls(setup: Setup) {
    let files = Certificates::issue().await;
    let (chain, key) = (files.read("client.pem"), files.read("client.key"));
    let dial = HarnessDial(TlsClient::new(&[files.read("ca.pem")], Some((&chain, &key))).unwrap());
    let setup = with_acl(setup).dial(Arc::new(dial)).apache_name_server(files.server_flags("namesrv"));
    let cluster = setup.apache_broker(files.server_flags("broker")).start().await;

    messages_pass_both_ways_with_java(&cluster, &files).await;
    a_bad_certificate_on_either_side_is_refused(&cluster, &files).await;
    the_example_runs(&cluster, &files).await;
}

async fn a_proxy_that_enforces_tls_and_acl(setup: Setup) {
    let files = Certificates::issue().await;
    let mut cluster = with_acl(setup).start().await;
    cluster.put_topic_with(OPEN, &[BROKER_A], 1, |put| put.attributes = "+message.type=NORMAL".into()).await;
    let closed = cluster.topic(1).await;
    add_reader(&cluster).await;
    let mut settings = files.server_flags("broker");
    settings.extend([
        // It now speaks TLS to the servers behind it too, whose certificates are self-signed.
        "-Dtls.client.authServer=false".into(),
        "tlsTestModeEnable=false".into(),
        format!("tlsCertPath={}", files.path("broker.pem")),
        format!("tlsKeyPath={}", files.path("broker.key")),
        "authenticationEnabled=true".into(),
        "authorizationEnabled=true".into(),
        "authenticationMetadataProvider=org.apache.rocketmq.proxy.auth.ProxyAuthenticationMetadataProvider"
            .into(),
        "authorizationMetadataProvider=org.apache.rocketmq.proxy.auth.ProxyAuthorizationMetadataProvider"
            .into(),
        "enableAclRpcHookForClusterMode=true".into(),
        format!(
            "innerClientAuthenticationCredentials={}",
            json!({ "accessKey": ADMIN.0, "secretKey": ADMIN.1 })
        ),
    ]);
    let proxy = cluster.add_proxy(&Vec::from_iter(settings.iter().map(String::as_str))).await;
    let anonymous = files.trusting("ca").server_name(SERVER_NAME);
    let tls = files.presenting(anonymous.clone(), "client");
    let producing =
        |tls: &Tls, user| patient(&cluster.group(), &proxy).tls(tls.clone()).credentials(credentials(user));

    let group = cluster.group();
    let inbox =
        Inbox::start(reader(&group, &proxy, OPEN).tls(tls.clone()).credentials(credentials(READER))).await;
    let producer = started(producing(&tls, READER)).await;
    send_all(&producer, numbered(OPEN, 0..50).chain([Message::new(OPEN, "retried").tag("flaky")])).await;
    assert_eq!(inbox.await_sorted(52).await[50..], ["retried", "retried"]);
    inbox.consumer.shutdown().await.unwrap();
    eventually_eq("the commit", 51, async || cluster.committed_total(&group, OPEN).await).await;

    for (tls, user, topic, kind) in [
        (&tls, READER, &*closed, ErrorKind::PermissionDenied),
        (&tls, (READER.0, "wrong-secret"), OPEN, ErrorKind::Authentication),
        (&tls, ("nobody", READER.1), OPEN, ErrorKind::Authentication),
        (&anonymous, READER, OPEN, ErrorKind::NoNameServer),
    ] {
        let error = producing(tls, user).topic(topic).build().unwrap().start().await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
    }
    let error = producer.send(Message::new(&closed, "x")).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::PermissionDenied, Outcome::NotStored), "{error}");
    let address = cluster.proxy_address("proxy").replace("grpc:", "grpcs:");
    let reading = |topic: &str, user| {
        let builder = consuming::grpc_push(&group, &address).tls(tls.clone()).credentials(credentials(user));
        builder.subscribe(topic, "*")
    };
    let inbox = Inbox::start(reading(OPEN, READER)).await;
    let over_grpc =
        |tls: &Tls, user| patient(&group, &address).tls(tls.clone()).credentials(credentials(user));
    let producer = started(over_grpc(&tls, READER)).await;
    send_all(&producer, numbered(OPEN, 0..50).chain([Message::new(OPEN, "retried").tag("flaky")])).await;
    assert_eq!(inbox.await_sorted(52).await[50..], ["retried", "retried"]);
    for (tls, user, topic, kind) in [
        (&tls, READER, &*closed, ErrorKind::PermissionDenied),
        (&tls, (READER.0, "wrong-secret"), OPEN, ErrorKind::Authentication),
        (&tls, ("nobody", READER.1), OPEN, ErrorKind::Authentication),
    ] {
        let error = started(over_grpc(tls, user)).await.send(Message::new(topic, "x")).await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (kind, Outcome::NotStored), "{error}");
        let consumer = reading(topic, user).handler(|_| async { Ok(()) }).build().unwrap();
        assert_eq!(consumer.start().await.unwrap_err().kind(), kind, "{user:?}");
    }
    // This port asks for no client certificate, whatever the settings say.
    started(over_grpc(&anonymous, READER).topic(OPEN)).await;
    let distrustful = files.trusting("other-ca").server_name(SERVER_NAME);
    let error = over_grpc(&distrustful, READER).topic(OPEN).build().unwrap().start().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoNameServer, "{error}");
    assert!(cluster.stored(&closed).await.is_empty());
}

async fn messages_pass_both_ways_with_java(cluster: &Cluster, files: &Certificates) {
    let (topic, flags) = (cluster.topic(2).await, files.java_client_flags());
    let flags: Vec<_> = flags.iter().map(String::as_str).chain(["-Dtls.enable=true"]).collect();
    let java = cluster.java_with(cluster.name_server(), &flags);
    let signed = json!({ "access_key": ADMIN.0, "secret_key": ADMIN.1 });
    let theirs = java.consumer(&cluster.group(), &topic, signed.clone()).await;
    java.producer(signed).await.send(&topic, &[Outgoing::new("from Java")]).await;

    let tls = files.presenting(files.trusting("ca"), "client").server_name(SERVER_NAME);
    let ours = Inbox::start(cluster.reader(&topic).tls(tls.clone()).credentials(credentials(ADMIN))).await;
    let producer = started(cluster.producer().tls(tls).credentials(credentials(ADMIN))).await;
    // Many TLS records long, and more than the socket takes at once.
    let large = noise(3 << 20);
    send_all(&producer, numbered(&topic, 0..200).chain([Message::new(&topic, large.clone())])).await;

    assert!(theirs.await_received(202).await.iter().any(|message| message.body == large));
    let received = ours.await_received(202).await;
    for body in [&large[..], b"from Java"] {
        assert!(received.iter().any(|message| message.body() == body));
    }
}

async fn a_bad_certificate_on_either_side_is_refused(cluster: &Cluster, files: &Certificates) {
    let topic = cluster.topic(1).await;
    let named = |tls: Tls| Some(tls.server_name(SERVER_NAME));
    let trusted = files.presenting(files.trusting("ca"), "client");
    for (tls, kind, cause) in [
        (
            named(files.presenting(files.trusting("other-ca"), "client")),
            ErrorKind::NoNameServer,
            "UnknownIssuer",
        ),
        (named(files.presenting(Tls::new(), "client")), ErrorKind::NoNameServer, "UnknownIssuer"),
        (Some(trusted.clone().server_name("other.test")), ErrorKind::NoNameServer, "not valid for name"),
        (Some(trusted.clone()), ErrorKind::Connection, "not valid for name"),
        (named(files.trusting("ca")), ErrorKind::NoNameServer, "TLS"),
        (named(files.presenting(files.trusting("ca"), "stranger")), ErrorKind::NoNameServer, "TLS"),
        (None, ErrorKind::NoNameServer, "TLS"),
    ] {
        let builder = cluster.producer().credentials(credentials(ADMIN)).topic(&topic);
        let producer = tls.into_iter().fold(builder, |builder, tls| builder.tls(tls)).build().unwrap();
        let error = producer.start().await.unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(cause),
            "not {kind:?} for {cause}: {error:?}"
        );
    }

    let producer = started(cluster.producer().credentials(credentials(ADMIN)).tls(trusted)).await;
    producer.queues(&topic).await.unwrap();
    let error = producer.send(Message::new(&topic, "x").timeout(Duration::from_secs(3))).await.unwrap_err();
    assert!(error.to_string().contains("not valid for name"), "{error}");
    assert!(cluster.stored(&topic).await.is_empty());
}

async fn the_example_runs(cluster: &Cluster, files: &Certificates) {
    cluster.put_topic("orders", &[BROKER_A], 1).await;
    let test_binary = std::env::current_exe().unwrap();
    let example: PathBuf = test_binary.ancestors().nth(2).unwrap().join("examples/tls_acl");
    assert!(example.exists(), "build it first: cargo build -p liftmq --features tls --example tls_acl");
    let output = Process::command(example)
        .env("NAMESRV_ADDR", cluster.name_server())
        .envs([("ROCKETMQ_ACCESS_KEY", ADMIN.0), ("ROCKETMQ_SECRET_KEY", ADMIN.1)])
        .envs([("ROCKETMQ_TLS_SERVER_NAME", SERVER_NAME), ("ROCKETMQ_REQUEST_TIMEOUT", "45s")])
        .env("ROCKETMQ_TLS_CA_FILE", files.path("ca.pem"))
        .env("ROCKETMQ_TLS_CERTIFICATE_FILE", files.path("client.pem"))
        .env("ROCKETMQ_TLS_KEY_FILE", files.path("client.key"))
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains(cluster.stored("orders").await[0].id()));
}
