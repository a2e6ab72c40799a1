//! The forms in which a name server can be given.

use liftmq_remoting::transport::Address;

use crate::model::{Error, Result};

/// Hosted services start a name server's host with the name of the customer's instance.
const INSTANCE_PREFIX: &str = "MQ_INST_";

pub(crate) enum Given {
    /// `HOST:PORT`, which may have come after `http://`. It speaks remoting all the same.
    NameServer(String),
    /// A URL with a path, which answers with a list of name servers.
    AddressServer(String),
    /// The gRPC port of a proxy, after `grpc://` or, with TLS, `grpcs://`.
    Proxy { address: Address, is_secure: bool },
}

impl Given {
    pub fn parse(text: &str) -> Result<Self> {
        if text.contains('@') {
            // It is not quoted, as it may hold a password.
            return Err(Error::invalid("a name server's address cannot hold a user or a password"));
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let has_path = text.contains("://") && rest.contains('/');
        let is_secure = scheme.eq_ignore_ascii_case("grpcs");
        if is_secure || scheme.eq_ignore_ascii_case("grpc") {
            let lacked = match (cfg!(feature = "grpc"), cfg!(feature = "tls") || !is_secure) {
                (true, true) => {
                    let address =
                        rest.parse::<Address>().map_err(|error| Error::invalid(error.to_string()))?;
                    return Ok(Self::Proxy { address, is_secure });
                }
                (true, false) => "tls",
                (false, _) => "grpc",
            };
            let text = format!("{text:?} needs the cargo feature `{lacked}`, which liftmq was built without");
            return Err(Error::invalid(text));
        }
        if !scheme.eq_ignore_ascii_case("http") {
            let remedy = match has_path {
                true => "an address server's URL starts with http://",
                false => {
                    "write HOST:PORT or http://HOST:PORT, and turn on TLS if the servers use it; for a proxy's \
                     gRPC port, write grpc://HOST:PORT"
                }
            };
            return Err(Error::invalid(format!("{text:?} is not an address: {remedy}")));
        }
        if has_path {
            return check_url(text).map(|()| Self::AddressServer(text.to_owned()));
        }
        rest.parse::<Address>().map_err(|error| Error::invalid(error.to_string()))?;
        Ok(Self::NameServer(rest.to_owned()))
    }
}

#[cfg(feature = "address-server")]
fn check_url(url: &str) -> Result<()> {
    let uri: hyper::Uri =
        url.parse().map_err(|error| Error::invalid(format!("{url:?} is not a URL: {error}")))?;
    // The parser takes a port that is out of range for none, which would mean port 80.
    match uri
        .authority()
        .is_some_and(|authority| authority.as_str() == authority.host() || authority.port().is_some())
    {
        true => Ok(()),
        false => Err(Error::invalid(format!("the port of {url:?} is not a number up to 65535"))),
    }
}

#[cfg(not(feature = "address-server"))]
fn check_url(url: &str) -> Result<()> {
    Err(Error::invalid(format!(
        "{url:?} is an address server's URL, but liftmq was built without its `address-server` feature"
    )))
}

/// The namespace that Java infers from a host such as `MQ_INST_17_eu.example.com`.
pub(super) fn instance_namespace(addresses: &[String]) -> Result<Option<&str>> {
    let mut instances = addresses.iter().filter_map(|address| {
        let (label, _) = address.split_once('.')?;
        let id = label.strip_prefix(INSTANCE_PREFIX)?;
        let has_two_parts = id.match_indices('_').any(|(at, _)| at > 0 && at + 1 < id.len());
        (has_two_parts && !id.contains('-')).then_some(label)
    });
    let first = instances.next();
    match first.zip(instances.find(|other| Some(*other) != first)) {
        Some((one, other)) => {
            Err(Error::invalid(format!("the name servers belong to two instances, {one} and {other}")))
        }
        None => Ok(first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_instance_id_of_two_parts_is_a_namespace() {
        let inferred = |address: &str| instance_namespace(&[address.into()]).unwrap().map(str::to_owned);
        assert_eq!(inferred("MQ_INST_1_a_b.mq:80").as_deref(), Some("MQ_INST_1_a_b"));
        for address in
            ["MQ_INST_1.mq:80", "MQ_INST_1_.mq:80", "MQ_INST_1_a:80", "MQ_INST_1_a-b.mq:80", "mq.x:80"]
        {
            assert_eq!(inferred(address), None, "{address}");
        }
    }

    #[cfg(not(feature = "grpc"))]
    #[test]
    fn a_proxy_names_its_feature() {
        assert!(Given::parse("grpc://mq.invalid:8081").err().unwrap().to_string().contains("feature `grpc`"));
    }

    #[cfg(not(feature = "address-server"))]
    #[test]
    fn an_address_server_names_its_feature() {
        let error = Given::parse("http://mq.invalid/rocketmq/nsaddr").err().unwrap();
        assert!(error.to_string().contains("`address-server` feature"));
    }
}
