//! For checking that a client leaves nothing behind.

use tokio::runtime::{Builder, Handle};

use crate::{BROKER_A, BROKER_B, Interposer, Server, eventually_eq};

/// Runs `work` on a runtime that has no other tasks, and ends that runtime.
pub async fn on_own_runtime<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    let run = || Builder::new_current_thread().enable_all().build().unwrap().block_on(work());
    tokio::task::spawn_blocking(run).await.unwrap()
}

pub fn alive_tasks() -> usize {
    Handle::current().metrics().num_alive_tasks()
}

pub async fn await_no_connection(net: &Interposer) {
    let servers = [net.name_server(), net.broker(BROKER_A), net.broker(BROKER_B)];
    eventually_eq("open connections", [0; 3], async || servers.each_ref().map(Server::open_connections))
        .await;
}
