//! TLS for a client that begins with a handshake, as on a broker in its permissive mode.

use std::net::TcpStream;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use rcgen::{CertifiedKey, KeyPair};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned, crypto,
};

/// A frame that began with this byte would be far over the limit of size.
const HANDSHAKE: u8 = 0x16;

static IDENTITY: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).expect("the name is valid"));

/// In PEM.
pub fn certificate() -> String {
    IDENTITY.cert.pem()
}

/// The bare socket's side. `certificate` is a file with the sink's.
#[allow(deprecated, reason = "it is the provider that the client uses")]
pub fn connect_securely(
    socket: TcpStream,
    certificate: &Path,
) -> Result<StreamOwned<ClientConnection, TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&std::fs::read(certificate)?)?)?;
    let config = ClientConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(StreamOwned::new(ClientConnection::new(Arc::new(config), socket.peer_addr()?.ip().into())?, socket))
}

pub fn is_wanted(socket: &TcpStream) -> Result<bool> {
    let mut first = [0];
    socket.peek(&mut first)?;
    Ok(first == [HANDSHAKE])
}

#[allow(deprecated, reason = "it is the provider that the client uses")]
pub fn accept(socket: TcpStream) -> Result<StreamOwned<ServerConnection, TcpStream>> {
    let key = PrivateKeyDer::Pkcs8(IDENTITY.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![IDENTITY.cert.der().clone()], key)?;
    Ok(StreamOwned::new(ServerConnection::new(Arc::new(config))?, socket))
}
