//! A web server on loopback for webhooks to reach, and settings under which they reach nothing else.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use liftmq::{Lookup, Resolver};
use liftmq_bus::webhooks::{DestinationPolicy, WebhookSettings};
use liftmq_tests::PATIENCE;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::rig::Seen;

pub const KEY: [u8; 32] = [7; 32];

/// Finds every name on loopback, and `mapped.test` at its IPv4-mapped address.
struct Loopback;

impl Resolver for Loopback {
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> Lookup<'a, SocketAddr> {
        let address = match host {
            "mapped.test" => (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), port).into(),
            _ => (Ipv4Addr::LOCALHOST, port).into(),
        };
        Box::pin(async move { Ok(vec![address]) })
    }
}

pub fn with_key(key: impl AsRef<[u8]>) -> WebhookSettings {
    let policy = DestinationPolicy::new().allow("127.0.0.1").unwrap();
    WebhookSettings::new(key).policy(policy).resolver(Arc::new(Loopback)).timeout(PATIENCE)
}

pub fn settings() -> WebhookSettings {
    with_key(KEY)
}

#[derive(Clone, Debug)]
pub struct Post {
    pub target: String,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Post {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// Answers by the path: `/hang` never, `/broken` 500, `/flaky` 503 to a first attempt, `/moved` 307.
pub struct Endpoint {
    pub port: u16,
    pub posts: Seen<Post>,
}

impl Endpoint {
    pub async fn start() -> Self {
        Self::start_with(None).await
    }

    pub async fn start_with(tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let endpoint = Self { port: listener.local_addr().unwrap().port(), posts: Seen::new() };
        let posts = endpoint.posts.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, posts) = (tls.clone(), posts.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => serve(tls.accept(socket).await?, posts).await,
                        None => serve(socket, posts).await,
                    }
                });
            }
        });
        endpoint
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn posts_to(&self, target: &str) -> Vec<Post> {
        self.posts.all().into_iter().filter(|post| post.target == target).collect()
    }
}

async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin, posts: Seen<Post>) -> std::io::Result<()> {
    let (mut socket, mut head) = (BufReader::new(socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        if socket.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    let target = head.strip_prefix("POST ").unwrap().split(' ').next().unwrap().to_owned();
    let pairs = head.lines().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    socket.read_exact(&mut body).await?;
    let status = match target.as_str() {
        "/hang" => None,
        "/broken" => Some("500 Internal Server Error"),
        "/flaky" if headers["webhook-attempt"] == "1" => Some("503 Service Unavailable"),
        "/moved" => Some("307 Temporary Redirect\r\nlocation: /elsewhere"),
        _ => Some("200 OK"),
    };
    posts.push(Post { target, headers, body });
    match status {
        Some(status) => {
            socket.write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").as_bytes()).await?
        }
        None => drop(socket.read_u8().await),
    }
    socket.shutdown().await
}
