//! Finds a time in a queue exactly. A 4.9 broker gives only the nearest message, which may be an
//! earlier one, and any one of a millisecond's.

use std::ops::Range;

use liftmq_remoting::protocol::Record;

use crate::error::Result;

/// The first of `offsets` that was stored at or after `timestamp`, or else their end.
///
/// A binary search that first tries the broker's answer, `near`, and its neighbours, which nearly
/// always settles it.
pub(crate) async fn first_stored_from<F: Future<Output = Result<Option<Record>>>>(
    timestamp: i64,
    offsets: Range<u64>,
    near: u64,
    peek: impl Fn(u64) -> F,
) -> Result<u64> {
    let mut guesses = [near, near.saturating_sub(1), near + 1].into_iter();
    let Range { start: mut low, end: mut high } = offsets;
    while low < high {
        let middle = guesses.find(|guess| (low..high).contains(guess)).unwrap_or(low + (high - low) / 2);
        match peek(middle).await? {
            Some(record) if record.store_timestamp() < timestamp => low = middle + 1,
            _ => high = middle,
        }
    }
    Ok(low)
}
