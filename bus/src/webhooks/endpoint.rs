use std::net::{IpAddr, Ipv4Addr};

use hyper::Uri;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::model::{Error, Result};

const MAX_URL_BYTES: usize = 2048;

/// A checked URL.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub uri: Uri,
    pub host: ServerName<'static>,
    pub port: u16,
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
            host: host.try_into().map_err(|_| invalid("its host is neither a name nor an address"))?,
            port: port.ok_or_else(|| invalid("its port must be from 1 to 65535"))?,
            uri,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_taken_apart() {
        for (url, expected) in [
            ("https://Hooks.test", ("hooks.test", 443)),
            ("http://hooks.test?a=b#c", ("hooks.test", 80)),
            ("http://[::1]:8080/a/b", ("::1", 8080)),
        ] {
            let to = Endpoint::parse(url).unwrap();
            assert_eq!((&*to.host.to_str(), to.port), expected);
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
