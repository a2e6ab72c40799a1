//! The other end of the webhook: just enough of a web server, on loopback.

use std::collections::HashMap;

use liftmq_bus::{BoxError, webhooks};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

pub const SECRET: &str = "known to the receiver";

/// Takes one request, checks its signature, and returns its body.
pub async fn receive(listener: &TcpListener) -> Result<serde_json::Value, BoxError> {
    let (mut socket, mut head) = (BufReader::new(listener.accept().await?.0), String::new());
    while socket.read_line(&mut head).await? > "\r\n".len() {}
    let headers: HashMap<_, _> = head.lines().filter_map(|line| line.split_once(": ")).collect();
    let header = |name| headers.get(name).copied().unwrap_or_default();
    let mut body = vec![0; header("content-length").parse()?];
    socket.read_exact(&mut body).await?;
    if !webhooks::verify(
        SECRET,
        header("webhook-id"),
        header("webhook-timestamp"),
        header("webhook-signature"),
        &body,
    ) {
        return Err("the signature is wrong".into());
    }
    socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await?;
    Ok(serde_json::from_slice(&body)?)
}
