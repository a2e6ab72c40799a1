//! One client's HTTP/2 connection, in plain text or in TLS.

use std::error::Error;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use liftmq_remoting::transport::Socket;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_util::sync::CancellationToken;

use super::{Process, Proxy};
use crate::server::Link;

const TLS_HANDSHAKE_RECORD: u8 = 22;
/// These two are grpc-java's.
const WINDOW_BYTES: u32 = 1 << 20;
const MAX_METADATA_BYTES: u32 = 8192;
const MAX_STREAMS: u32 = 10_000;

/// The cluster's certificate, made when it is first needed.
pub(super) struct Tls {
    ip: IpAddr,
    made: OnceLock<(String, TlsAcceptor)>,
}

impl Tls {
    pub fn new(ip: IpAddr) -> Self {
        Self { ip, made: OnceLock::new() }
    }

    pub fn certificate(&self) -> &str {
        &self.made().0
    }

    fn made(&self) -> &(String, TlsAcceptor) {
        self.made.get_or_init(|| self.make().expect("the system has random numbers for a key"))
    }

    fn make(&self) -> Result<(String, TlsAcceptor), Box<dyn Error>> {
        let made = rcgen::generate_simple_self_signed(["localhost".into(), self.ip.to_string()])?;
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
        )]
        let mut config = ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], made.signing_key.into())?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok((made.cert.pem(), Arc::new(config).into()))
    }
}

pub(super) struct Connection {
    pub proxy: Arc<Proxy>,
    pub process: Arc<Process>,
    pub link: Arc<Link>,
    /// The proxy's own.
    pub port: u16,
    pub hang_up: CancellationToken,
    /// Wakes the replies that wait to be overtaken.
    pub replied: Notify,
}

impl Connection {
    pub async fn serve(
        self: &Arc<Self>,
        socket: Box<dyn Socket>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let mut socket = BufReader::new(socket);
        let socket: Box<dyn Socket> = match socket.fill_buf().await?.first() {
            Some(&TLS_HANDSHAKE_RECORD) => Box::new(self.proxy.tls.made().1.accept(socket).await?),
            _ => Box::new(socket),
        };
        let mut http = h2::server::Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_header_list_size(MAX_METADATA_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            // After a silence, every call that timed out meanwhile arrives with its reset.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
            // h2 times this on the real clock, which would keep a seeded run from replaying.
            .reset_stream_duration(Duration::from_secs(86_400))
            .handshake(socket)
            .await?;
        while let Some((request, respond)) = http.accept().await.transpose()? {
            self.process.spawn(self.clone().serve_call(request, respond));
        }
        Ok(())
    }
}
