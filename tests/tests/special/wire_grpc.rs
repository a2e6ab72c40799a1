//! A proxy's exact answers where they depend on its set-up: credentials, a second proxy, and a restart.

use liftmq_remoting::grpc::status::*;
use liftmq_remoting::grpc::*;
use liftmq_tests::acl::{ADMIN, with_acl};
use liftmq_tests::grpc::*;
use liftmq_tests::*;

behaviour!([mock, apache5] within 400: each_proxy_checks_signatures_and_keeps_its_own_state);

const PROXY_WITH_ACL: [&str; 4] = [
    "authenticationEnabled=true",
    "authenticationMetadataProvider=org.apache.rocketmq.proxy.auth.ProxyAuthenticationMetadataProvider",
    "enableAclRpcHookForClusterMode=true",
    r#"innerClientAuthenticationCredentials={"accessKey":"administrator","secretKey":"admin-secret"}"#,
];

async fn each_proxy_checks_signatures_and_keeps_its_own_state(setup: Setup) {
    let mut cluster = with_acl(setup).proxies(2).apache_proxy(PROXY_WITH_ACL).start().await;
    let topic = cluster.topic_of("TRANSACTION", 1).await;
    let connect = async |address: String| BareClient::connect(&address).await.with(header::CLIENT_ID, "till");
    let unsigned = connect(cluster.grpc_address()).await;
    for (client, text) in [
        (unsigned.clone(), "username cannot be null."),
        (unsigned.signed("nobody", ADMIN.1), "User:nobody is not found."),
        (unsigned.signed(ADMIN.0, "guess"), "check signature failed."),
    ] {
        let expected = Some(Status::new(UNAUTHORIZED, text));
        assert_eq!(
            client.call(&QueryRoute { topic: resource(&topic), endpoints: None }).await.status,
            expected
        );
        assert_eq!(client.try_announce(producer_settings(&topic)).await.unwrap().1.status, expected);
    }

    let first = unsigned.signed(ADMIN.0, ADMIN.1);
    let second = connect(cluster.proxy_address("proxy-1")).await.signed(ADMIN.0, ADMIN.1);
    let half =
        first.send([message(&topic, "paid", |own| own.set_message_type(MessageType::Transaction))]).await;
    let mut commit =
        EndTransaction { topic: resource(&topic), transaction_id: half.transaction_id, ..Default::default() };
    commit.set_resolution(Resolution::Commit);
    assert_eq!(second.status(&commit).await, INTERNAL_SERVER_ERROR);
    first.ok(&commit).await;

    let _telemetry = first.announce(producer_settings(&topic)).await;
    let beat = Heartbeat::default();
    assert_eq!((first.status(&beat).await, second.status(&beat).await), (OK, UNKNOWN_CLIENT));
    cluster.kill("proxy-0").await;
    cluster.restart("proxy-0").await;
    assert_eq!(
        connect(cluster.grpc_address()).await.signed(ADMIN.0, ADMIN.1).status(&beat).await,
        UNKNOWN_CLIENT
    );
}
