//! The ranges that settings must lie in.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Error, Result};

pub(crate) const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(86_400);
pub(crate) const LEASES: RangeInclusive<Duration> = Duration::from_millis(200)..=Duration::from_secs(300);

pub(crate) fn within<T: PartialOrd + Debug>(name: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::invalid(format!("`{name}` is {value:?}, and must be from {least:?} to {most:?}")))
}
