//! One POST on one connection, which is opened here so that the policy sees its very address.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use liftmq::Resolver;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::{DestinationPolicy, WebhookSettings};
use crate::BoxError;
use crate::error::{Error, Result};

const MAX_URL_BYTES: usize = 2048;
const MAX_RESPONSE_HEAD_BYTES: usize = 64 * 1024;
const MAX_ADDRESSES: usize = 4;

/// A checked URL.
pub(super) struct Endpoint {
    is_tls: bool,
    host: ServerName<'static>,
    port: u16,
    authority: String,
    path_and_query: String,
}

impl Endpoint {
    /// An error does not quote the URL, which may hold a token.
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |flaw: &str| Error::invalid(format!("the webhook's URL is not valid: {flaw}"));
        if url.len() > MAX_URL_BYTES || !url.is_ascii() {
            return Err(invalid("it must be ASCII, of at most 2,048 bytes"));
        }
        let uri: Uri = url.parse().map_err(|error| invalid(&format!("{error}")))?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(invalid("it must start with http:// or https://"));
        };
        if authority.as_str().contains('@') {
            return Err(invalid("it must hold no user or password; use a secret"));
        }
        let port = match &authority.as_str()[authority.host().len()..] {
            "" if scheme == "https" => Some(443),
            "" => Some(80),
            _ => authority.port_u16().filter(|port| *port > 0),
        };
        let host = authority.host().trim_start_matches('[').trim_end_matches(']').to_ascii_lowercase();
        Ok(Self {
            is_tls: scheme == "https",
            host: host.try_into().map_err(|_| invalid("its host is neither a name nor an address"))?,
            port: port.ok_or_else(|| invalid("its port must be from 1 to 65535"))?,
            authority: authority.to_string(),
            path_and_query: uri
                .query()
                .map_or_else(|| uri.path().to_owned(), |query| format!("{}?{query}", uri.path())),
        })
    }

    /// The host's address, where that needs no look-up.
    pub fn address(&self) -> Option<IpAddr> {
        match &self.host {
            ServerName::IpAddress(address) => Some((*address).into()),
            name => (name.to_str() == "localhost").then_some(Ipv4Addr::LOCALHOST.into()),
        }
    }
}

pub(super) struct Http {
    tls: TlsConnector,
    policy: DestinationPolicy,
    resolver: Option<Arc<dyn Resolver>>,
    timeout: Duration,
}

impl Http {
    pub fn new(settings: &WebhookSettings) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for pem in &settings.roots {
            if roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten()).0 == 0 {
                return Err(Error::invalid(
                    "what was given to `extra_ca_certificate` holds no certificate in PEM",
                ));
            }
        }
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::invalid)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let (policy, resolver) = (settings.policy.clone(), settings.resolver.clone());
        Ok(Self { tls: Arc::new(config).into(), policy, resolver, timeout: settings.timeout })
    }

    /// Only a 2xx status is a success. The response's body is not read, and a redirect is not followed.
    pub async fn post(
        &self,
        to: &Endpoint,
        headers: &[(&str, String)],
        body: String,
    ) -> Result<(), BoxError> {
        let request = Request::post(&to.path_and_query)
            .header(HOST, &to.authority)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("liftmq-bus/", env!("CARGO_PKG_VERSION")))
            .header(CONNECTION, "close");
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, value)).body(body)?;
        let attempt = async {
            let socket = self.connect(to).await?;
            match to.is_tls {
                true => exchange(self.tls.connect(to.host.clone(), socket).await?, request).await,
                false => exchange(socket, request).await,
            }
        };
        match timeout(self.timeout, attempt)
            .await
            .map_err(|_| format!("no answer within {:?}", self.timeout))??
        {
            status if status.is_success() => Ok(()),
            status if status.is_redirection() => {
                Err(format!("it answered {status}, and redirects are not followed").into())
            }
            status => Err(format!("it answered {status}").into()),
        }
    }

    async fn connect(&self, to: &Endpoint) -> Result<TcpStream, BoxError> {
        let host = to.host.to_str();
        let resolved: Vec<SocketAddr> = match &self.resolver {
            Some(resolver) => resolver.resolve(&host, to.port).await?,
            None => tokio::net::lookup_host((&*host, to.port)).await?.collect(),
        };
        let mut failure = match resolved.first() {
            Some(address) => format!("the destination policy does not allow {}", address.ip()),
            None => "its host has no address".to_owned(),
        };
        let permitted: Vec<_> = resolved
            .into_iter()
            .filter(|address| self.policy.permits(address.ip()))
            .take(MAX_ADDRESSES)
            .collect();
        for address in &permitted {
            // A silent address leaves the others their share of the time.
            match timeout(self.timeout / permitted.len() as u32, TcpStream::connect(address)).await {
                Ok(Ok(socket)) => return Ok(socket.set_nodelay(true).map(|()| socket)?),
                Ok(Err(error)) => failure = format!("cannot connect to {address}: {error}"),
                Err(_) => failure = format!("cannot connect to {address} in time"),
            }
        }
        Err(failure.into())
    }
}

/// The application's provider if it has installed one.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn provider() -> Arc<crypto::CryptoProvider> {
    crypto::CryptoProvider::get_default().cloned().unwrap_or_else(|| crypto::ring::default_provider().into())
}

async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
) -> Result<StatusCode, BoxError> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        builder.max_buf_size(MAX_RESPONSE_HEAD_BYTES).handshake(TokioIo::new(socket)).await?;
    // However the connection ends, the request hears of it once the connection is dropped.
    let driven = async move {
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        response = sender.send_request(request) => Ok(response?.status()),
        never = driven => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_taken_apart() {
        for (url, expected) in [
            ("https://Hooks.test", (true, "hooks.test", 443, "/")),
            ("http://hooks.test?a=b#c", (false, "hooks.test", 80, "/?a=b")),
            ("http://[::1]:8080/a/b", (false, "::1", 8080, "/a/b")),
        ] {
            let to = Endpoint::parse(url).unwrap();
            assert_eq!((to.is_tls, &*to.host.to_str(), to.port, &*to.path_and_query), expected);
        }
    }

    #[test]
    fn bad_urls_are_refused() {
        let long = format!("http://hooks.test/{}", "a".repeat(2048));
        let bad = [
            "",
            "hooks.test",
            "/path",
            "ftp://hooks.test",
            "file:///tmp/a",
            "http://",
            "http://:80",
            "http://a b",
            "http://hooks.test:0",
            "http://hooks.test:65536",
            "http://hooks.test:x",
            "http://u:p@hooks.test",
            "http://hooks.test/a\r\nX: y",
            "http://hooks.test/é",
            "http://2130706433",
            "http://127.1",
            &long,
        ];
        for url in bad {
            assert!(Endpoint::parse(url).is_err(), "{url:?}");
        }
    }
}
