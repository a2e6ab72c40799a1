use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

use crate::model::{Error, Result};

/// The special-purpose ranges within IPv4 and within IPv6's global unicast space.
const NOT_PUBLIC: [&str; 17] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    "2001::/23",
    "2001:db8::/32",
    "3fff::/20",
];

/// Which addresses webhooks may be delivered to: public ones, and the networks that are allowed.
///
/// It judges the very address that a connection is opened to, so a name cannot pass with one answer and
/// be reached with another.
///
/// ```
/// let policy = liftmq_bus::webhooks::DestinationPolicy::new().allow("10.20.0.0/16")?;
/// assert!(policy.permits("10.20.3.4".parse()?));
/// assert!(!policy.permits("10.21.3.4".parse()?));
/// assert!(!policy.permits("::ffff:127.0.0.1".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DestinationPolicy {
    allowed: Vec<IpNet>,
}

impl DestinationPolicy {
    /// Refuses private, loopback, link-local, multicast and reserved addresses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also permits a network such as `10.20.0.0/16`, or a single address.
    pub fn allow(mut self, network: &str) -> Result<Self, Error> {
        let single = |_| network.parse::<IpAddr>().map(|address| address.to_canonical().into());
        let invalid = |_| Error::invalid(format!("{network:?} is neither an address nor ADDRESS/LENGTH"));
        self.allowed.push(network.parse().or_else(single).map_err(invalid)?);
        Ok(self)
    }

    /// Whether a delivery may go to `address`. An IPv4 address within an IPv6 one is judged as itself.
    pub fn permits(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        is_public(address) || self.allowed.iter().any(|network| network.contains(&address))
    }
}

fn is_public(address: IpAddr) -> bool {
    static RANGES: LazyLock<[IpNet; 17]> =
        LazyLock::new(|| NOT_PUBLIC.map(|range| range.parse().expect("the ranges are well formed")));
    if let IpAddr::V6(v6) = address {
        match translated(v6) {
            Some(v4) => return is_public(v4.into()),
            None if v6.segments()[0] >> 13 != 1 => return false,
            None => {}
        }
    }
    !RANGES.iter().any(|range| range.contains(&address))
}

/// Where a NAT64 or 6to4 gateway would take a packet for `address`.
fn translated(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_verdict(policy: &DestinationPolicy, is_permitted: bool, addresses: &str) {
        for address in addresses.split_whitespace() {
            assert_eq!(policy.permits(address.parse().unwrap()), is_permitted, "{address}");
        }
    }

    #[test]
    fn only_public_addresses_pass_by_default() {
        let refused =
            "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 127.255.0.1 169.254.1.1 172.16.0.1 172.31.255.255
            192.0.0.8 192.168.1.1 198.18.0.1 224.0.0.1 255.255.255.255
            :: ::1 fe80::1 fc00::1 fd12::1 fec0::1 ff02::1 2001::1 2001:db8::1 64:ff9b:1::1";
        assert_verdict(&DestinationPolicy::new(), false, refused);
        assert_verdict(
            &DestinationPolicy::new(),
            true,
            "11.0.0.1 172.15.255.255 172.32.0.1 100.128.0.1 2a00::1",
        );
    }

    #[test]
    fn an_ipv4_address_cannot_hide_in_an_ipv6_one() {
        let refused =
            "::ffff:127.0.0.1 ::ffff:169.254.1.1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::";
        assert_verdict(&DestinationPolicy::new(), false, refused);
        assert_verdict(&DestinationPolicy::new(), true, "::ffff:11.0.0.1 64:ff9b::11.0.0.1 2002:b00:1::");
    }

    #[test]
    fn allowing_a_network_allows_no_other() {
        let policy = DestinationPolicy::new().allow("10.20.0.0/16").unwrap().allow("::1").unwrap();
        assert_verdict(&policy, true, "10.20.0.1 ::ffff:10.20.0.1 ::1");
        assert_verdict(&policy, false, "10.21.0.1 127.0.0.1 169.254.1.1");
        for bad in ["", "intranet", "10.0.0.0/33"] {
            assert!(DestinationPolicy::new().allow(bad).is_err(), "{bad:?}");
        }
    }
}
