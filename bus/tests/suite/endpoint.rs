//! A web server on loopback for webhooks to reach, and settings under which they reach nothing else.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use liftmq::{Lookup, Resolver};
use liftmq_bus::webhooks::{DestinationPolicy, WebhookSettings, verify};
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
    pub at: Instant,
    /// Which of the endpoint's connections it came on.
    pub connection: usize,
}

impl Post {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// By the bus's own `verify`.
    pub fn is_signed_with(&self, secret: &str) -> bool {
        let [id, timestamp, signature] =
            ["id", "timestamp", "signature"].map(|name| &self.headers[&format!("webhook-{name}")]);
        verify(secret, id, timestamp, signature, &self.body)
    }

    /// By the library of Standard Webhooks.
    pub fn is_standard_with(&self, secret: &str) -> bool {
        let library = standardwebhooks::Webhook::new(secret).unwrap();
        library.verify(&self.body, &(&self.headers).try_into().unwrap()).is_ok()
    }
}

/// Answers by the path: `/hang` never, `/broken` 500, `/flaky` 503 to a first attempt, `/moved` 307, `/long`
/// 200 with a body that never ends, and `/told` whatever is next in `answers`, or else 200.
#[derive(Clone)]
pub struct Endpoint {
    pub port: u16,
    pub posts: Seen<Post>,
    /// Each is a status, and any headers.
    pub answers: Seen,
}

impl Endpoint {
    pub async fn start() -> Self {
        Self::start_with(None).await
    }

    pub async fn start_with(tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let endpoint =
            Self { port: listener.local_addr().unwrap().port(), posts: Seen::new(), answers: Seen::new() };
        let serving = endpoint.clone();
        tokio::spawn(async move {
            for connection in 0.. {
                let Ok((socket, _)) = listener.accept().await else { return };
                let (tls, serving) = (tls.clone(), serving.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => serving.serve(tls.accept(socket).await?, connection).await,
                        None => serving.serve(socket, connection).await,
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

    async fn serve(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        connection: usize,
    ) -> std::io::Result<()> {
        let mut socket = BufReader::new(socket);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if socket.read_line(&mut head).await? == 0 {
                    return Ok(());
                }
            }
            let target = head.strip_prefix("POST ").unwrap().split(' ').next().unwrap().to_owned();
            let pairs = head.lines().filter_map(|line| line.split_once(": "));
            let headers: HashMap<_, _> =
                pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
            let mut body = vec![0; headers["content-length"].parse().unwrap()];
            socket.read_exact(&mut body).await?;
            let told = (target == "/told").then(|| self.answers.take()).flatten();
            let status = match target.as_str() {
                "/broken" => "500 Internal Server Error",
                "/flaky" if headers["webhook-attempt"] == "1" => "503 Service Unavailable",
                "/moved" => "307 Temporary Redirect\r\nlocation: /elsewhere",
                _ => told.as_deref().unwrap_or("200 OK"),
            };
            let answer = match target.as_str() {
                "/hang" => String::new(),
                "/long" => format!("HTTP/1.1 {status}\r\ncontent-length: 1000000000\r\n\r\n"),
                _ => format!("HTTP/1.1 {status}\r\ncontent-length: 2\r\n\r\nok"),
            };
            self.posts.push(Post { target, headers, body, at: Instant::now(), connection });
            socket.write_all(answer.as_bytes()).await?;
        }
    }
}
