//! The broker's id for one stored copy of a message.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use super::DecodeError;

/// Where one copy of a message is stored. It changes whenever the message is stored again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetId {
    pub store_host: SocketAddr,
    pub commit_log_offset: i64,
}

impl fmt::Display for OffsetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.store_host.ip() {
            IpAddr::V4(ip) => write!(f, "{:08X}", ip.to_bits())?,
            IpAddr::V6(ip) => write!(f, "{:032X}", ip.to_bits())?,
        }
        write!(f, "{:08X}{:016X}", self.store_host.port(), self.commit_log_offset)
    }
}

impl FromStr for OffsetId {
    type Err = DecodeError;

    fn from_str(text: &str) -> Result<Self, DecodeError> {
        let parse = || {
            if !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                return None;
            }
            let (ip, rest) = text.split_at_checked(text.len().checked_sub(24)?)?;
            let ip = match ip.len() {
                8 => IpAddr::V4(u32::from_str_radix(ip, 16).ok()?.into()),
                32 => IpAddr::V6(u128::from_str_radix(ip, 16).ok()?.into()),
                _ => return None,
            };
            Some(Self {
                store_host: SocketAddr::new(ip, u16::from_str_radix(&rest[..8], 16).ok()?),
                commit_log_offset: i64::from_str_radix(&rest[8..], 16).ok()?,
            })
        };
        parse().ok_or_else(|| DecodeError::invalid("offset id", format!("{text:?}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offset_ids_of_both_widths_round_trip() {
        let text = "7F00000100002A9F0000000000001F40";
        let id: OffsetId = text.parse().unwrap();
        assert_eq!((id.store_host.to_string().as_str(), id.commit_log_offset), ("127.0.0.1:10911", 8000));
        assert_eq!(id.to_string(), text);

        let v6 = OffsetId { store_host: "[::1]:10911".parse().unwrap(), ..id };
        assert_eq!(v6.to_string().len(), 56);
        assert_eq!(v6.to_string().parse(), Ok(v6));
        assert!("0".parse::<OffsetId>().is_err());
    }
}
