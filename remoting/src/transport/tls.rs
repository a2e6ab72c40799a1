//! TLS for clients, configured from PEM.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::Socket;

/// Wraps sockets in TLS, always verifying the server.
#[derive(Clone, Debug)]
pub struct TlsClient(Arc<ClientConfig>);

impl TlsClient {
    /// Trusts the certificates in `roots`, or the system's if there are none. `identity` is a
    /// certificate chain and its key.
    pub fn new(roots: &[Vec<u8>], identity: Option<(&[u8], &[u8])>) -> io::Result<Self> {
        let mut trusted = RootCertStore::empty();
        if roots.is_empty() {
            trusted.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if trusted.is_empty() {
                return Err(invalid("the system's trust store", "it is empty, so give a CA certificate"));
            }
        }
        for pem in roots {
            for certificate in certificates(pem, "the CA certificate")? {
                trusted.add(certificate).map_err(|error| invalid("the CA certificate", error))?;
            }
        }
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(trusted);
        let config = match identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                // The parser's own error could quote the key.
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| invalid("the client key", "it holds no unencrypted private key in PEM"))?;
                builder
                    .with_client_auth_cert(certificates(chain, "the client certificate")?, key)
                    .map_err(|error| invalid("the client certificate", error))?
            }
        };
        Ok(Self(Arc::new(config)))
    }

    /// Asks the server for HTTP/2, as gRPC must.
    pub fn for_grpc(self) -> Self {
        let mut config = Arc::unwrap_or_clone(self.0);
        config.alpn_protocols = vec![b"h2".to_vec()];
        Self(Arc::new(config))
    }

    pub async fn handshake(&self, server_name: &str, stream: TcpStream) -> io::Result<Box<dyn Socket>> {
        let name = ServerName::try_from(server_name.to_owned())
            .map_err(|error| invalid("the server name", error))?;
        let secured = TlsConnector::from(self.0.clone()).connect(name, stream).await;
        let explain = |error: io::Error| io::Error::new(error.kind(), format!("TLS handshake: {error}"));
        Ok(Box::new(secured.map_err(explain)?))
    }
}

/// The application's provider if it has installed one.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn provider() -> Arc<crypto::CryptoProvider> {
    crypto::CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| Arc::new(crypto::ring::default_provider()))
}

fn certificates(pem: &[u8], what: &str) -> io::Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(invalid(what, "it holds no certificate in PEM")),
    }
}

fn invalid(what: &str, why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("{what} cannot be used: {why}"))
}
