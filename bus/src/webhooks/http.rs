//! POSTs over hyper's pooled client, which connects only where the destination policy allows.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Limited};
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER, USER_AGENT};
use hyper::{Request, StatusCode, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::rt::{TokioIo, TokioTimer};
use liftmq::BoxError;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use tower_service::Service;

use super::WebhookSettings;
use super::endpoint::Endpoint;
use crate::model::{Error, Result, clock};
use crate::transport::Transport;

/// For a response's head, and again for its body.
const MAX_RESPONSE_BYTES: usize = 64 * 1024;
/// A body is read only so that its connection can be used again.
const LONGEST_BODY_WAIT: Duration = Duration::from_secs(1);
/// Many servers close an idle connection after 5 s, and a request that crosses that loses an attempt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ADDRESSES: usize = 4;

/// One webhook's pool.
pub(super) struct Connections(Client<HttpsConnector<Connector>, String>);

pub(super) struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
}

pub(super) struct Http {
    transport: Arc<Transport>,
    settings: Arc<WebhookSettings>,
    tls: Arc<ClientConfig>,
}

impl Http {
    pub fn new(transport: &Arc<Transport>, settings: &Arc<WebhookSettings>) -> Result<Self> {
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
        Ok(Self { transport: transport.clone(), settings: settings.clone(), tls: Arc::new(config) })
    }

    pub fn connections_to(&self, endpoint: &Endpoint) -> Connections {
        let mut tcp = HttpConnector::new_with_resolver(Permitted(self.settings.clone(), endpoint.clone()));
        // It is shared among the addresses, so a silent one leaves the others their part.
        tcp.set_connect_timeout(Some(self.settings.timeout));
        tcp.set_nodelay(true);
        let mut builder = Client::builder(Executor(self.transport.clone()));
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        builder.pool_max_idle_per_host(self.settings.concurrency).http1_max_buf_size(MAX_RESPONSE_BYTES);
        Connections(builder.build(HttpsConnector::from((Connector(tcp), self.tls.clone()))))
    }

    /// A redirect is not followed. An error does not quote the URL.
    pub async fn post(
        &self,
        (connections, to): (&Connections, &Endpoint),
        headers: &[(&str, String)],
        body: String,
    ) -> Result<Answer, BoxError> {
        let request = Request::post(&to.uri)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("liftmq-bus/", env!("CARGO_PKG_VERSION")));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let limit = self.settings.timeout;
        let response = timeout(limit, connections.0.request(request.body(body)?)).await;
        let response =
            response.map_err(|_| format!("no answer within {limit:?}"))?.map_err(|error| causes(&error))?;
        let (head, body) = response.into_parts();
        let _ = timeout(LONGEST_BODY_WAIT, Limited::new(body, MAX_RESPONSE_BYTES).collect()).await;
        Ok(Answer { status: head.status, retry_after: head.headers.get(RETRY_AFTER).and_then(retry_after) })
    }
}

/// The client's own text says only which step has failed.
fn causes(error: &dyn std::error::Error) -> String {
    let causes = Vec::from_iter(
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string),
    );
    if causes.is_empty() { error.to_string() } else { causes.join(": ") }
}

/// Seconds, or a date.
fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(Duration::from_secs(text.parse().unwrap_or(u64::MAX)));
    }
    httpdate::parse_http_date(text).ok().map(|time| clock::until(clock::epoch_millis(time)))
}

/// The application's provider if it has installed one.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn provider() -> Arc<crypto::CryptoProvider> {
    crypto::CryptoProvider::get_default().cloned().unwrap_or_else(|| crypto::ring::default_provider().into())
}

/// Runs the pool's tasks as the node's, so that they end with it.
#[derive(Clone)]
struct Executor(Arc<Transport>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        self.0.tasks.spawn(task);
    }
}

/// Hyper would not resolve an address that is written in the URL, and so not show it to the policy. It is
/// given a name in place of every URL, so that it knows no address but those from [`Permitted`].
#[derive(Clone)]
struct Connector(HttpConnector<Permitted>);

impl Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = <HttpConnector<Permitted> as Service<Uri>>::Error;
    type Future = <HttpConnector<Permitted> as Service<Uri>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        self.0.call(Uri::from_static("http://webhook.invalid"))
    }
}

/// Resolves any name to those of one endpoint's addresses that pass the policy.
#[derive(Clone)]
struct Permitted(Arc<WebhookSettings>, Endpoint);

impl Service<Name> for Permitted {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Name) -> Self::Future {
        let Self(settings, Endpoint { host, port, .. }) = self.clone();
        Box::pin(async move {
            let host = host.to_str();
            let mut addresses: Vec<SocketAddr> = match &settings.resolver {
                Some(resolver) => resolver.resolve(&host, port).await?,
                None => tokio::net::lookup_host((&*host, port)).await?.collect(),
            };
            let first = addresses.first().ok_or("its host has no address")?.ip();
            addresses.retain(|address| settings.policy.permits(address.ip()));
            addresses.truncate(MAX_ADDRESSES);
            if addresses.is_empty() {
                return Err(format!("the destination policy does not allow {first}").into());
            }
            Ok(addresses.into_iter())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let read = |text: &str| retry_after(&text.parse().unwrap()).map(|wait| wait.as_secs());
        assert_eq!(
            ["3600", " 7 ", "99999999999999999999999"].map(read),
            [Some(3600), Some(7), Some(u64::MAX)]
        );
        assert_eq!(["", "-1", "1.5", "soon"].map(read), [None; 4]);
        assert_eq!(read("Sun, 06 Nov 1994 08:49:37 GMT"), Some(0));
        let later = httpdate::fmt_http_date(clock::time(clock::now() + 3_600_000));
        assert!(read(&later).is_some_and(|seconds| (3500..=3600).contains(&seconds)));
    }
}
