//! Commands that need no cluster but their own.

use crate::common::*;

#[tokio::test]
async fn the_demo_checks_what_it_consumed_and_prints_rates() {
    let demo = Running::spawn(&mut command("demo --count 2000")).end().await.ok();
    let rounds: Vec<_> = demo.lines().into_iter().filter(|line| line.ends_with("msg/s")).collect();
    let names: Vec<_> = rounds.iter().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["sync", "async", "oneway", "custom", "consume"]);
    demo.prints("ok: all 6,020 messages");
}

#[tokio::test]
async fn a_served_cluster_carries_messages_until_ctrl_c() {
    let mut server = Running::spawn(&mut command("serve --port 0 --brokers 3"));
    let liftmq = Liftmq::at(server.line().await);
    liftmq.feed("produce new-topic", "hello\n").await.ok();
    assert_eq!(liftmq.run("consume new-topic --count 1").await.ok().text(), "hello\n");

    let port = liftmq.0.rsplit(':').next().unwrap();
    Running::spawn(&mut command(&format!("serve --port {port}"))).end().await.exits(1).complains("--port");
    let proxy = server.line().await;
    let sent = [liftmq_tests::grpc::message("new-topic", "over gRPC", |_| {})];
    liftmq_tests::grpc::BareClient::connect(&proxy).await.send(sent).await;
    let taken = format!("serve --port 0 --grpc-port {}", proxy.rsplit(':').next().unwrap());
    Running::spawn(&mut command(&taken)).end().await.exits(1).complains("proxy-0 cannot listen");
    server.interrupt().await.ok().complains("broker-c");
}

#[tokio::test]
async fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        Running::spawn(&mut command(&format!("completions {shell}"))).end().await.ok().prints("idle-exit");
    }
}
