//! Waits on a broker that has only delay levels.

use std::time::Duration;

/// A stock broker's levels, in seconds.
const LEVELS: [u64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];

pub(crate) const LAST_LEVEL: u8 = LEVELS.len() as u8;
pub(crate) const LONGEST: Duration = Duration::from_secs(LEVELS[LEVELS.len() - 1]);

/// The first level that waits at least this long, or else the last.
///
/// A broker's levels may be shorter than the stock ones, so whoever reads the message checks the time.
pub(crate) fn level_for(wait: Duration) -> u8 {
    let shorter = LEVELS.partition_point(|seconds| Duration::from_secs(*seconds) < wait);
    (shorter as u8 + 1).min(LAST_LEVEL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_rounded_up() {
        let levels =
            [0, 1000, 1001, 3_600_000, u64::MAX].map(|millis| level_for(Duration::from_millis(millis)));
        assert_eq!(levels, [1, 1, 2, 17, 18]);
    }
}
