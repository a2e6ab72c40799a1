//! Runs the README's example.

use std::process::Stdio;

use liftmq_tests::*;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

// One test, as the example has fixed names.
behaviour!([mock, apache5] the_example_runs_on_remoting_and_on_grpc);

async fn the_example_runs_on_remoting_and_on_grpc(cluster: Cluster) {
    // The first run also creates the topic, which a send over gRPC would not.
    for address in [cluster.name_server().to_owned(), cluster.grpc_address()] {
        let mut example = Command::new(env!("CARGO_BIN_EXE_liftmq-manual"));
        example.arg(&address).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut example = example.spawn().unwrap();
        let mut lines = BufReader::new(example.stdout.take().unwrap()).lines();
        assert_eq!(lines.next_line().await.unwrap().as_deref(), Some("paid"), "{address}");
        eventually("the topic has a route", async || cluster.route("orders").await.is_some()).await;
    }
}
