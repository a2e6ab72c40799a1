use std::fmt;
use std::io;
use std::net::Ipv6Addr;
use std::str::FromStr;

/// A server's host and port. Routes give IPv6 hosts both with and without brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let invalid = |why: &str| {
            let message = format!("{text:?} is not an address: {why}; write HOST:PORT, as in 127.0.0.1:9876");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        };
        let (host, port) = text.rsplit_once(':').ok_or_else(|| invalid("it has no port"))?;
        let port = port.parse().ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| invalid("its port is not a number from 1 to 65535"))?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
        let without_zone = host.split('%').next().unwrap_or(host);
        if host.is_empty() || !(host.chars().all(is_name) || without_zone.parse::<Ipv6Addr>().is_ok()) {
            return Err(invalid("its host is neither a name nor an IP address"));
        }
        Ok(Self { host: host.to_owned(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_names_and_both_spellings_of_ipv6() {
        for (text, shown) in
            [("mq-1.svc:9876", "mq-1.svc:9876"), ("::1:10911", "[::1]:10911"), ("[::1]:1", "[::1]:1")]
        {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, cause) in
            [("mq", "no port"), ("mq:0", "1 to 65535"), (":1", "host"), ("http://mq:1", "host")]
        {
            assert!(text.parse::<Address>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
